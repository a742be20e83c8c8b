"""Runs the program inside the model: its selectors stand in for the attention of all the circuit's heads at once.

1. Fit one gain for each selector of each head. The rest of the head's attention rests on the first token.
2. Impose those patterns, with the rest of the model on, and measure the KL from the model's own output.
3. Do the same for two baselines: all attention on the first token, and the mean pattern of the row's template.
   Check that the heads' own patterns, put back, change nothing.
4. Also replace the circuit's MLPs by tables, against their mean outputs.

Patterns grow with the square of a prompt's length, so only a few rows' are held at a time.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from scipy.optimize import nnls

from glassbox.backends.registry import lacking
from glassbox.core import stats
from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Intervention, Variant
from glassbox.core.sites import Head, Mlp, Site
from glassbox.core.tokenizer import Tokens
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
_CHECKED_ROWS = 4
_TABLE_SAMPLE = 16
_MOST_NUMBERS = 2**26
_PREFERENCE = 2
"""A head follows a selector if it gives the chosen keys this many times the attention that it gives another."""
_EVEN = 0.7
_UNCHANGED = 0.01
"""With the heads' own patterns, the KL may be this share of that with all attention on the first token."""
_MODEL, _PROGRAM, _FIRST_TOKEN, _MEAN_PATTERN = range(4)
_OWN_PATTERN, _TABLES, _MEAN_OUTPUTS = range(3)


@dataclass(frozen=True)
class _Row:
    example: Example
    run: Run | None
    selections: dict[str, Array] | None
    """This is None where the program or a selector failed."""
    real: Array
    """This is `[head, query, key]`."""


class _RealPatterns:
    """Reads the heads' own attention. If that of all the given rows fits in memory, it is read once."""

    def __init__(self, context: ExperimentContext, heads: Sequence[Site], examples: Sequence[Example]) -> None:
        self.heads = heads
        self._context = context
        self._kept: dict[Tokens, Array] = {}
        if len(heads) * sum(len(example.prompt) ** 2 for example in examples) <= _MOST_NUMBERS:
            prompts = (example.prompt for example in examples)
            self._kept = dict(zip(prompts, real_patterns(context, examples, heads), strict=True))

    def of(self, examples: Sequence[Example]) -> Iterator[Array]:
        if self._kept:
            return (self._kept[example.prompt] for example in examples)
        return real_patterns(self._context, examples, self.heads)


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
    patterns = _RealPatterns(context, heads, [*fitting[:_PATTERN_ROWS], *rows])
    gains = _gains(model, heads, _read(runner, fitting[:_PATTERN_ROWS], patterns))
    table_runs = runner.runs(fitting[:_TABLE_ROWS])
    mlps = [site for site in circuit if isinstance(site, Mlp)] if table_runs else []
    tables = fit_tables(context, rows, model, mlps, table_runs)

    def imposed(chunk: Sequence[_Row], *kinds: Sequence[Array]) -> tuple[Prompts, list[Variant]]:
        """Return the rows' prompts, and the variants with the program's patterns and with each of these kinds."""
        prompts = Prompts.clean(rows.with_examples(row.example for row in chunk))
        of_program = [_program_pattern(model, heads, gains, row) for row in chunk]
        return prompts, [_imposing(context, prompts, heads, kind) for kind in (of_program, *kinds)]

    # The heads' own patterns only check the backend, and the tables decide nothing, so a sample serves for both.
    count = min(len(rows), _TABLE_SAMPLE if tables else _CHECKED_ROWS)
    sample = random.Random(0).sample(rows.examples, count)
    sampled = {row.prompt for row in sample}
    kl_of: dict[Tokens, Array] = {}
    sampled_kl_of: dict[Tokens, Array] = {}
    is_same: dict[Tokens, bool] = {}
    fits = {(selector.name, head): _Fit() for head in heads for selector in _selectors_of(model, head)}
    for chunk, mean_patterns in _chunks(context, runner, rows.examples, fitting[:_PATTERN_ROWS], patterns):
        prompts, variants = imposed(chunk, [0 * row.real for row in chunk], mean_patterns)
        behavior = measure_behavior(context, prompts, [(), *variants], "replacement")
        said = behavior.choices if rows.dataset.spec.candidates else behavior.top.tolist()
        for number, row in enumerate(chunk):
            kl_of[row.example.prompt] = behavior.kl[:, number]
            is_same[row.example.prompt] = row.selections is not None and said[_MODEL][number] == said[_PROGRAM][number]
            for (name, head), fit in fits.items() if row.selections else ():
                fit.add(row.real[heads.index(head)], _weights(model.selectors[name], head, row.selections or {}))

        few = [row for row in chunk if row.example.prompt in sampled]
        if few:
            prompts, (program, own) = imposed(few, [row.real for row in few])
            runs = [row.run or Run(row.example, "", None, {}) for row in few]
            variants = [own]
            for use_keys in (True, False) if tables else ():
                variants.append((*program, *(table.intervention(prompts, runs, use_keys) for table in tables)))
            of_few = measure_behavior(context, prompts, variants, "replacement").kl
            sampled_kl_of.update(zip((row.example.prompt for row in few), of_few.T, strict=True))
    kl = np.stack([kl_of[row.prompt] for row in rows], axis=1).clip(np.finfo(np.float32).eps)
    sampled_kl = np.stack([sampled_kl_of[row.prompt] for row in sample], axis=1).clip(np.finfo(np.float32).eps)
    strays = {
        name: [head for head in heads if (name, head) in fits and not fits[name, head].follows]
        for name in model.selectors
    }
    if sampled_kl[_OWN_PATTERN].mean() > _UNCHANGED * kl[_FIRST_TOKEN].mean() + max(1e-5, context.backend.epsilon):
        raise GlassboxError(
            "unsupported",
            "Putting the heads' own patterns back changes the output, so this backend cannot replace this model's "
            "attention, which may be gated. Use local-full, or leave out selectors.",
        )

    by_tables = None
    if tables:
        by_tables = stats.ratio(sampled_kl[_MEAN_OUTPUTS] - sampled_kl[_TABLES], sampled_kl[_MEAN_OUTPUTS])
    return ReplacementResult(
        recovered=stats.ratio(kl[_FIRST_TOKEN] - kl[_PROGRAM], kl[_FIRST_TOKEN]),
        beyond_mean_pattern=stats.ratio(kl[_MEAN_PATTERN] - kl[_PROGRAM], kl[_FIRST_TOKEN]),
        same_output=stats.proportion([is_same[row.prompt] for row in rows]),
        kl={
            "program": stats.mean(kl[_PROGRAM]),
            "first_token": stats.mean(kl[_FIRST_TOKEN]),
            "mean_pattern": stats.mean(kl[_MEAN_PATTERN]),
        },
        tables=by_tables,
        table_keys={mlp.name: table.keys for mlp, table in zip(mlps, tables, strict=True)},
        gains={head.name: of_head for head, of_head in zip(heads, gains, strict=True)},
        faults=list(_faults(runner, heads, runner.runs(rows.examples), strays)),
        strays=[head.name for of_selector in strays.values() for head in of_selector],
    )


def _read(runner: ProgramRunner, examples: Sequence[Example], patterns: _RealPatterns) -> Iterator[_Row]:
    outcomes = runner.outcomes(examples)
    for example, run, real in zip(examples, outcomes, patterns.of(examples), strict=True):
        if isinstance(run, Failure):
            yield _Row(example, None, None, real)
            continue
        chosen = {name: selection(runner, each, example, run.values) for name, each in runner.model.selectors.items()}
        selections = {name: weights for name, weights in chosen.items() if not isinstance(weights, Failure)}
        yield _Row(example, run, selections if len(selections) == len(chosen) else None, real)


def _selectors_of(model: CausalModel, head: Site) -> list[Selector]:
    return [each for each in model.selectors.values() if any(head == named.at(None) for named in each.heads)]


def _weights(selector: Selector, head: Site, selections: dict[str, Array]) -> Array:
    """Return a selector's weights for one head, which may follow it at the last token alone."""
    weights = selections[selector.name]
    if head in selector.heads:
        return weights
    return weights * (np.arange(len(weights)) == len(weights) - 1)[:, None]


def _gains(model: CausalModel, heads: Sequence[Site], rows: Iterable[_Row]) -> list[dict[str, float]]:
    """Fit each head's real pattern by its selectors' weights, with least squares and no negative gain."""
    selectors = [_selectors_of(model, head) for head in heads]
    # The last column is the target. The triangle of a QR decomposition has the same solution as all the equations.
    equations = [np.zeros((1, len(of_head) + 1)) for of_head in selectors]
    for row in rows:
        for index, head in enumerate(heads):
            if row.selections and selectors[index]:
                weights = np.stack([_weights(selector, head, row.selections) for selector in selectors[index]])
                is_chosen = weights.any(0)
                of_row = np.column_stack([*weights[:, is_chosen], row.real[index][is_chosen]])
                equations[index] = np.asarray(np.linalg.qr(np.concatenate([equations[index], of_row]), mode="r"))
    gains = [nnls(each[:, :-1], each[:, -1])[0] if each.shape[1] > 1 else () for each in equations]
    return [
        {selector.name: float(gain) for selector, gain in zip(*of_head, strict=True)}
        for of_head in zip(selectors, gains, strict=True)
    ]


def _program_pattern(model: CausalModel, heads: Sequence[Site], gains: Sequence[dict[str, float]], row: _Row) -> Array:
    pattern = np.zeros_like(row.real)
    if row.selections:
        for index, head in enumerate(heads):
            for name, gain in gains[index].items():
                pattern[index] += gain * _weights(model.selectors[name], head, row.selections)
    return pattern / pattern.sum(-1, keepdims=True).clip(1)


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


def _chunks(
    context: ExperimentContext,
    runner: ProgramRunner,
    measured: Sequence[Example],
    fitted: Sequence[Example],
    patterns: _RealPatterns,
) -> Iterator[tuple[list[_Row], list[Array]]]:
    """Yield some measured rows at a time, each with the mean pattern of the other rows that are like it."""

    def with_means() -> Iterator[tuple[_Row, Array]]:
        for examples, alike in _groups(measured, fitted):
            total = sum(pattern.astype(np.float64) for pattern in patterns.of(alike))
            for row in _read(runner, examples, patterns):
                yield row, (total - row.real) / max(1, len(alike) - 1)

    units = sum(context.architecture.layers[layer].n_heads for layer in {head.layer for head in patterns.heads})
    step = max(1, _MOST_NUMBERS // (units * max(len(example.prompt) for example in measured) ** 2))
    pairs = with_means()
    while chunk := list(islice(pairs, step)):
        yield [row for row, _ in chunk], [mean for _, mean in chunk]


def _groups(measured: Sequence[Example], fitted: Sequence[Example]) -> Iterator[tuple[list[Example], list[Example]]]:
    """Yield the measured rows in groups, each with all the rows of its template and length, its own included.

    A row that has no such other goes with all the rows of its length.
    """
    known = {example.prompt: example for example in (*fitted, *measured)}.values()
    counts = Counter((example.template, len(example.prompt)) for example in known)
    groups: dict[tuple[str | None, int], list[Example]] = defaultdict(list)
    for example in measured:
        length = len(example.prompt)
        groups[example.template if counts[example.template, length] > 1 else None, length].append(example)
    for (template, length), examples in groups.items():
        yield examples, [row for row in known if len(row.prompt) == length and template in (None, row.template)]


def _faults(
    runner: ProgramRunner, heads: Sequence[Site], runs: Sequence[Run], strays: dict[str, list[Site]]
) -> Iterator[str]:
    """Say where the selectors are not an account of the heads, whatever they recover."""
    model = runner.model
    unexplained = [head.name for head in heads if not _selectors_of(model, head)]
    if unexplained:
        yield f"no selector stands for {', '.join(unexplained)}"
    for selector in model.selectors.values():
        if remembers(runner, selector, runs[:_MEMORY_ROWS]):
            yield f"{selector.name} remembers its earlier calls"
        if strays[selector.name]:
            names = ", ".join(head.name for head in strays[selector.name])
            yield f"the attention of {names} does not go where {selector.name} says"


@dataclass
class _Fit:
    """Compares a head's attention on a chosen key with that on another, other than the first, where idle heads rest.

    A selector that chooses every key leaves no other. Its head must then spread its attention about as evenly.
    """

    on_chosen: list[float] = field(default_factory=list)
    on_others: list[float] = field(default_factory=list)
    overlaps: list[float] = field(default_factory=list)

    def add(self, real: Array, weights: Array) -> None:
        """Add one row's `[query, key]`, of the head and of the selector."""
        others = np.tril(weights == 0)
        others[:, 0] = False
        queries = weights.any(1) & others.any(1)
        self.on_chosen += (real * weights).sum(1)[queries].tolist()
        self.on_others += ((real * others).sum(1)[queries] / others.sum(1)[queries]).tolist()
        self.overlaps += np.minimum(real, weights).sum(1)[weights.any(1)].tolist()

    @property
    def follows(self) -> bool:
        if self.on_chosen:
            return bool(np.mean(self.on_chosen) >= _PREFERENCE * np.mean(self.on_others))
        return bool(self.overlaps) and bool(np.mean(self.overlaps) >= _EVEN)
