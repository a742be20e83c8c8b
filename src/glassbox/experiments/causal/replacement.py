"""Runs the program inside the model: its selectors stand in for the attention of all the circuit's heads at once.

1. Fit one gain for each selector of each head. The rest of the head's attention rests on the first token.
2. Impose those patterns, with the rest of the model on, and measure the KL from the model's own output.
3. Do the same for two baselines: all attention on the first token, and the mean pattern of the row's template.
   Check that the heads' own patterns, put back, change nothing.
4. Also replace the circuit's MLPs by tables, against their mean outputs.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import nnls

from glassbox.backends.registry import lacking
from glassbox.core import stats
from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Intervention, Variant
from glassbox.core.sites import Head, Mlp, Site
from glassbox.data.rows import Example
from glassbox.experiments.causal.selectors import real_patterns, remembers, selection
from glassbox.experiments.causal.tables import fit_tables
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.methods.behavior import measure_behavior
from glassbox.experiments.programs.causal_model import CausalModel, Selector
from glassbox.experiments.programs.runs import ProgramRunner, Run
from glassbox.experiments.programs.sandbox import Failure
from glassbox.experiments.running.context import ExperimentContext
from glassbox.records.verification import ReplacementResult

_PATTERN_ROWS = 64
_TABLE_ROWS = 256
_MEMORY_ROWS = 4
_MOST_NUMBERS = 2**26
_PREFERENCE = 2
"""A head follows a selector if it gives the chosen keys this many times the attention that it gives another."""
_EVEN = 0.7
_UNCHANGED = 0.01
"""With the heads' own patterns, the KL may be this share of that with all attention on the first token."""
_MODEL, _PROGRAM, _FIRST_TOKEN, _MEAN_PATTERN, _OWN_PATTERN, _TABLES, _MEAN_OUTPUTS = range(7)


@dataclass(frozen=True)
class _Row:
    example: Example
    run: Run | None
    selections: dict[str, Array] | None
    """This is None where the program or a selector failed."""
    real: Array
    """This is `[head, query, key]`."""


def circuit_heads(context: ExperimentContext, model: CausalModel, circuit: Sequence[Site]) -> list[Site]:
    """Return the heads to replace, or refuse selectors that do not suit the circuit."""
    if "patterns" not in context.backend.offers:
        raise lacking(context.backend.stamp.backend, "replace attention patterns", ["patterns"])
    heads = list(dict.fromkeys(single for site in circuit if isinstance(site, Head) for single in site.singles()))
    for selector in model.selectors.values():
        for head in selector.heads:
            if head.at(None) not in heads:
                raise GlassboxError(
                    "bad_site", f"Selector {selector.name} stands for {head.stem}. List that head in the circuit."
                )
    for head in heads:
        if not context.architecture.units(HookPoint("pattern", head.layer)):
            raise GlassboxError("bad_site", f"'{head.name}' has no attention pattern to replace. Leave out selectors.")
    return heads


def measure_replacement(
    context: ExperimentContext, rows: Rows, fitting: Sequence[Example], runner: ProgramRunner, circuit: Sequence[Site]
) -> ReplacementResult:
    """Fit on some rows and measure on the others. A row on which the program or a selector fails is a miss."""
    model = runner.model
    heads = circuit_heads(context, model, circuit)
    fitted_rows = _read(context, runner, fitting[:_PATTERN_ROWS], heads)
    measured_rows = _read(context, runner, rows.examples, heads)
    gains = [_gains(model, head, index, fitted_rows) for index, head in enumerate(heads)]
    table_runs = runner.runs(fitting[:_TABLE_ROWS])
    mlps = [site for site in circuit if isinstance(site, Mlp)] if table_runs else []
    tables = fit_tables(context, rows, model, mlps, table_runs)
    mean_patterns = _MeanPatterns([*fitted_rows, *measured_rows])

    kl_parts, same_parts = [], []
    for chunk in _chunks(context, measured_rows, heads):
        prompts = Prompts.clean(rows.with_examples(row.example for row in chunk))
        program = _imposing(context, prompts, heads, [_program_pattern(model, heads, gains, row) for row in chunk])
        variants = [
            (),
            program,
            _imposing(context, prompts, heads, [0 * row.real for row in chunk]),
            _imposing(context, prompts, heads, list(map(mean_patterns.without, chunk))),
            _imposing(context, prompts, heads, [row.real for row in chunk]),
        ]
        runs = [row.run or Run(row.example, "", None, {}) for row in chunk]
        for use_keys in (True, False) if tables else ():
            variants.append((*program, *(table.intervention(prompts, runs, use_keys) for table in tables)))
        behavior = measure_behavior(context, prompts, variants, "replacement")
        said = behavior.choices if rows.dataset.spec.candidates else behavior.top.tolist()
        kl_parts.append(behavior.kl)
        same_parts += [
            row.selections is not None and own == replaced
            for row, own, replaced in zip(chunk, said[_MODEL], said[_PROGRAM], strict=True)
        ]
    kl = np.concatenate(kl_parts, axis=1).clip(np.finfo(np.float32).eps)
    if kl[_OWN_PATTERN].mean() > _UNCHANGED * kl[_FIRST_TOKEN].mean() + max(1e-5, context.backend.epsilon):
        raise GlassboxError(
            "unsupported",
            "Putting the heads' own patterns back changes the output, so this backend cannot replace this model's "
            "attention, which may be gated. Use local-full, or leave out selectors.",
        )

    return ReplacementResult(
        recovered=stats.ratio(kl[_FIRST_TOKEN] - kl[_PROGRAM], kl[_FIRST_TOKEN]),
        beyond_mean_pattern=stats.ratio(kl[_MEAN_PATTERN] - kl[_PROGRAM], kl[_FIRST_TOKEN]),
        same_output=stats.proportion(same_parts),
        kl={
            "program": stats.mean(kl[_PROGRAM]),
            "first_token": stats.mean(kl[_FIRST_TOKEN]),
            "mean_pattern": stats.mean(kl[_MEAN_PATTERN]),
        },
        tables=stats.ratio(kl[_MEAN_OUTPUTS] - kl[_TABLES], kl[_MEAN_OUTPUTS]) if tables else None,
        table_keys={mlp.name: table.keys for mlp, table in zip(mlps, tables, strict=True)},
        gains={head.name: of_head for head, of_head in zip(heads, gains, strict=True)},
        faults=list(_faults(runner, heads, measured_rows)),
        strays=[head.name for each in model.selectors.values() for head in _strays(model, each, heads, measured_rows)],
    )


def _read(
    context: ExperimentContext, runner: ProgramRunner, examples: Sequence[Example], heads: Sequence[Site]
) -> list[_Row]:
    rows = []
    outcomes = runner.outcomes(examples)
    for example, run, real in zip(examples, outcomes, real_patterns(context, examples, heads), strict=True):
        if isinstance(run, Failure):
            rows.append(_Row(example, None, None, real))
            continue
        chosen = {name: selection(runner, each, example, run.values) for name, each in runner.model.selectors.items()}
        selections = {name: weights for name, weights in chosen.items() if not isinstance(weights, Failure)}
        rows.append(_Row(example, run, selections if len(selections) == len(chosen) else None, real))
    return rows


def _selectors_of(model: CausalModel, head: Site) -> list[Selector]:
    return [each for each in model.selectors.values() if any(head == named.at(None) for named in each.heads)]


def _weights(selector: Selector, head: Site, selections: dict[str, Array]) -> Array:
    """Return a selector's weights for one head, which may follow it at the last token alone."""
    weights = selections[selector.name]
    if head in selector.heads:
        return weights
    return weights * (np.arange(len(weights)) == len(weights) - 1)[:, None]


def _gains(model: CausalModel, head: Site, index: int, rows: Sequence[_Row]) -> dict[str, float]:
    """Fit the head's real pattern by its selectors' weights, with least squares and no negative gain."""
    selectors = _selectors_of(model, head)
    columns, targets = [], []
    for row in rows:
        if row.selections and selectors:
            weights = np.stack([_weights(selector, head, row.selections) for selector in selectors], -1)
            is_chosen = weights.any(-1)
            columns.append(weights[is_chosen])
            targets.append(row.real[index][is_chosen])
    if not sum(map(len, targets)):
        return {selector.name: 0.0 for selector in selectors}
    gains, _ = nnls(np.concatenate(columns), np.concatenate(targets))
    return {selector.name: float(gain) for selector, gain in zip(selectors, gains, strict=True)}


def _program_pattern(model: CausalModel, heads: Sequence[Site], gains: Sequence[dict[str, float]], row: _Row) -> Array:
    pattern = np.zeros_like(row.real)
    if row.selections:
        for index, head in enumerate(heads):
            for name, gain in gains[index].items():
                pattern[index] += gain * _weights(model.selectors[name], head, row.selections)
    return pattern / pattern.sum(-1, keepdims=True).clip(1)


class _MeanPatterns:
    def __init__(self, rows: Sequence[_Row]) -> None:
        self._groups: dict[tuple[str, int], dict[object, Array]] = defaultdict(dict)
        for row in rows:
            self._groups[row.example.template, len(row.example.prompt)][row.example.prompt] = row.real

    def without(self, row: _Row) -> Array:
        """Return the mean over the other rows of this one's template and length, or else of its length."""
        example = row.example
        same_length = [group for (_, length), group in self._groups.items() if length == len(example.prompt)]
        for groups in ([self._groups[example.template, len(example.prompt)]], same_length):
            others = [real for group in groups for prompt, real in group.items() if prompt != example.prompt]
            if others:
                mean: Array = np.mean(others, 0)
                return mean
        return 0 * row.real


def _imposing(
    context: ExperimentContext, prompts: Prompts, heads: Sequence[Site], patterns: Sequence[Array]
) -> Variant:
    """Impose each row's `[head, query, key]`. Whatever a query leaves of its attention goes to the first token."""
    size = prompts.longest
    interventions = []
    for layer in dict.fromkeys(head.layer for head in heads):
        point = HookPoint("pattern", layer)
        indices = [index for index, head in enumerate(heads) if head.layer == layer]
        units = [heads[index].units[0] for index in indices]
        source = np.zeros((len(prompts.sequences), context.architecture.units(point), size, size), np.float32)
        for sequence, row in enumerate(prompts.row_of.tolist()):
            length = patterns[row].shape[-1]
            source[sequence, units, :length, :length] = patterns[row][indices]
        source[..., 0] += 1 - source.sum(-1)
        interventions.append(Intervention(point, source.swapaxes(1, 2).reshape(len(source), size, -1), tuple(units)))
    return tuple(interventions)


def _chunks(context: ExperimentContext, rows: Sequence[_Row], heads: Sequence[Site]) -> Iterator[Sequence[_Row]]:
    longest = max(len(row.example.prompt) for row in rows)
    per_row = longest**2 * sum(context.architecture.layers[layer].n_heads for layer in {head.layer for head in heads})
    step = max(1, _MOST_NUMBERS // per_row)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _faults(runner: ProgramRunner, heads: Sequence[Site], rows: Sequence[_Row]) -> Iterator[str]:
    """Say where the selectors are not an account of the heads, whatever they recover."""
    model = runner.model
    unexplained = [head.name for head in heads if not _selectors_of(model, head)]
    if unexplained:
        yield f"no selector stands for {', '.join(unexplained)}"
    runs = [row.run for row in rows if row.run]
    for selector in model.selectors.values():
        if remembers(runner, selector, runs[:_MEMORY_ROWS]):
            yield f"{selector.name} remembers its earlier calls"
        strays = [head.name for head in _strays(model, selector, heads, rows)]
        if strays:
            yield f"the attention of {', '.join(strays)} does not go where {selector.name} says"


def _strays(model: CausalModel, selector: Selector, heads: Sequence[Site], rows: Sequence[_Row]) -> list[Site]:
    return [
        head
        for index, head in enumerate(heads)
        if selector in _selectors_of(model, head) and not _follows(selector, head, index, rows)
    ]


def _follows(selector: Selector, head: Site, index: int, rows: Sequence[_Row]) -> bool:
    """Compare the attention on a chosen key with that on another, other than the first, where idle heads rest.

    A selector that chooses every key leaves no other. Its head must then spread its attention about as evenly.
    """
    on_chosen, on_others, overlaps = [], [], []
    for row in rows:
        if row.selections:
            real, weights = row.real[index], _weights(selector, head, row.selections)
            others = np.tril(weights == 0)
            others[:, 0] = False
            queries = weights.any(1) & others.any(1)
            on_chosen += (real * weights).sum(1)[queries].tolist()
            on_others += ((real * others).sum(1)[queries] / others.sum(1)[queries]).tolist()
            overlaps += np.minimum(real, weights).sum(1)[weights.any(1)].tolist()
    if on_chosen:
        return bool(np.mean(on_chosen) >= _PREFERENCE * np.mean(on_others))
    return bool(overlaps) and bool(np.mean(overlaps) >= _EVEN)
