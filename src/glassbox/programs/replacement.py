"""Replaces the attention patterns of all the circuit's heads with the program's selectors, and measures the damage.

1. Fit one gain for each selector of each head. The remaining attention goes to the first token.
2. Impose those patterns, leaving the rest of the model intact, and measure the KL divergence from its own output.
3. Compare with two baselines: all attention on the first token, and the mean pattern of the row's template. Also check
   that imposing the heads' own patterns changes nothing.
4. Replace the circuit's MLPs with lookup tables over the program's variables, and compare with their mean outputs.

Patterns are quadratic in the prompt's length, so only a few rows are in memory at a time.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from scipy.optimize import nnls

from glassbox.backends.registry import lacking
from glassbox.core import stats
from glassbox.core.architecture import Architecture, HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Intervention, Variant
from glassbox.core.sites import Head, Mlp, Position, Site
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.methods.activations import site_vectors
from glassbox.methods.model_output import measure_behavior
from glassbox.programs.causal_model import CausalModel, Selector, Variable
from glassbox.programs.outputs import TextOutput
from glassbox.programs.runner import ProgramRunner, Run
from glassbox.programs.sandbox import Failure
from glassbox.programs.selectors import is_stateful, real_patterns, selection
from glassbox.programs.step_status import StepStatus
from glassbox.programs.values import StepValue, step_value
from glassbox.records.verification import ReplacementPerRow, ReplacementResult

_PATTERN_ROWS = 64
_TABLE_ROWS = 256
_MEMORY_ROWS = 4
_CHECKED_ROWS = 4
_TABLE_SAMPLE = 16
_MAX_NUMBERS = 2**26
_PREFERENCE = 2
"""A head follows a selector if it gives the selected keys this multiple of the attention that other keys get."""
_EVEN = 0.7
_SAFE_MARGIN = 1.5
_UNCHANGED = 0.01
"""The KL allowed with the heads' own patterns, as a share of the KL with all attention on the first token."""
_MODEL, _PROGRAM, _FIRST_TOKEN, _MEAN_PATTERN = range(4)
_OWN_PATTERN, _TABLES, _MEAN_OUTPUTS = range(3)


@dataclass(frozen=True)
class _Row:
    example: Example
    run: Run | None
    selections: dict[str, Array] | None
    """None where the program or a selector failed."""
    real: Array
    """The heads' own attention, as `[head, query, key]`."""


class _RealPatterns:
    """Reads the heads' own attention. If that of all the given rows fits in memory, it is read once."""

    def __init__(self, context: ExperimentContext, heads: Sequence[Site], examples: Sequence[Example]) -> None:
        self.heads = heads
        self._context = context
        self._kept: dict[Tokens, Array] = {}
        if len(heads) * sum(len(example.prompt) ** 2 for example in examples) <= _MAX_NUMBERS:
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
    context: ExperimentContext,
    rows: Rows,
    fitting: Sequence[Example],
    runner: ProgramRunner,
    circuit: Sequence[Site],
    with_tables: bool = True,
) -> ReplacementResult:
    """Fit on some rows and measure on the others. A row on which the program or a selector fails is a miss."""
    model = runner.model
    heads = circuit_heads(context, model, circuit)
    patterns = _RealPatterns(context, heads, [*fitting[:_PATTERN_ROWS], *rows])
    gains = _gains(model, heads, _read(runner, fitting[:_PATTERN_ROWS], patterns))
    table_runs = runner.runs(fitting[:_TABLE_ROWS] if with_tables else ())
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
            runs = [row.run or Run(row.example, TextOutput(""), {}) for row in few]
            variants = [own]
            for use_keys in (True, False) if tables else ():
                variants.append((*program, *(table.intervention(prompts, runs, use_keys) for table in tables)))
            of_few = measure_behavior(context, prompts, variants, "replacement").kl
            sampled_kl_of.update(zip((row.example.prompt for row in few), of_few.T, strict=True))
    kl = np.stack([kl_of[row.prompt] for row in rows], axis=1).clip(np.finfo(np.float32).eps)
    sampled_kl = np.stack([sampled_kl_of[row.prompt] for row in sample], axis=1).clip(np.finfo(np.float32).eps)
    strays = {
        name: [head for head in heads if (name, head) in fits and fits[name, head].margin < 1]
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
        per_row=ReplacementPerRow(
            program=kl[_PROGRAM].tolist(),
            first_token=kl[_FIRST_TOKEN].tolist(),
            mean_pattern=kl[_MEAN_PATTERN].tolist(),
            same_output=[is_same[row.prompt] for row in rows],
        ),
        table_keys={mlp.name: table.keys for mlp, table in zip(mlps, tables, strict=True)},
        gains={head.name: of_head for head, of_head in zip(heads, gains, strict=True)},
        faults=list(_faults(runner, heads, runner.runs(rows.examples), strays)),
        strays=[head.name for of_selector in strays.values() for head in of_selector],
        doubtful=[(name, head.name) for (name, head), fit in fits.items() if fit.margin < _SAFE_MARGIN],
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
    step = max(1, _MAX_NUMBERS // (units * max(len(example.prompt) for example in measured) ** 2))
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
    """Yield each reason why the selectors do not explain the heads, however much they recover."""
    model = runner.model
    unexplained = [head.name for head in heads if not _selectors_of(model, head)]
    if unexplained:
        yield f"no selector stands for {', '.join(unexplained)}"
    for selector in model.selectors.values():
        if is_stateful(runner, selector, runs[:_MEMORY_ROWS]):
            yield f"{selector.name} remembers its earlier calls"
        if strays[selector.name]:
            names = ", ".join(head.name for head in strays[selector.name])
            yield f"the attention of {names} does not go where {selector.name} says"


@dataclass
class _Fit:
    """Compares a head's attention on selected keys with that on others, ignoring the first token, an attention sink.

    If a selector selects every key, the head must spread its attention about as evenly.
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
    def margin(self) -> float:
        """The head follows the selector if this is at least 1."""
        if self.on_chosen:
            return float(np.mean(self.on_chosen) / max(_PREFERENCE * np.mean(self.on_others), np.finfo(np.float32).eps))
        return float(np.mean(self.overlaps) / _EVEN) if self.overlaps else 0


class MlpTable:
    """Replaces an MLP's output at one position with its mean output for each combination of upstream variables."""

    def __init__(self, site: Site, keys: list[str], runs: Sequence[Run], outputs: Array) -> None:
        self._site = site
        self.keys = keys
        by_key = defaultdict(list)
        for run, output in zip(runs, outputs, strict=True):
            by_key[self._key(run)].append(output)
        self._entries: dict[StepValue, Array] = {key: np.mean(of_key, 0) for key, of_key in by_key.items()}
        self._mean: Array = outputs.mean(0)

    def intervention(self, prompts: Prompts, runs: Sequence[Run], use_keys: bool) -> Intervention:
        """Write the table's entries, or its mean alone. The mean also serves for values that no fitted row had."""
        entries = np.stack([self._entries.get(self._key(run), self._mean) if use_keys else self._mean for run in runs])
        source = np.broadcast_to(entries[prompts.row_of, None], (len(prompts.row_of), prompts.longest, len(self._mean)))
        return Intervention(self._site.point, source, where=prompts.mask(self._site.position))

    def _key(self, run: Run) -> StepValue:
        return step_value([run.values.get(name) for name in self.keys])


def fit_tables(
    context: ExperimentContext, rows: Rows, model: CausalModel, mlps: Sequence[Site], runs: Sequence[Run]
) -> list[MlpTable]:
    """Fit a table for each MLP, at its position or else at the last token. Those with the same rows share a pass."""
    sites = [mlp.at(-1) if mlp.position is None else mlp for mlp in mlps]
    sites_on: dict[tuple[int, ...], list[Site]] = defaultdict(list)
    for site in sites:
        assert site.position is not None
        having = (index for index, run in enumerate(runs) if run.example.index(site.position) is not None)
        sites_on[tuple(having)].append(site)
    tables = {}
    for indices, alike in sites_on.items():
        fitted_on = [runs[index] for index in indices]
        prompts = Prompts.clean(rows.with_examples(run.example for run in fitted_on), tails=False)
        for site, outputs in zip(alike, site_vectors(context, prompts, alike), strict=True):
            tables[site] = MlpTable(site, _upstream(context, model, site), fitted_on, outputs)
    return [tables[site] for site in sites]


def _upstream(context: ExperimentContext, model: CausalModel, mlp: Site) -> list[str]:
    reader = HookPoint("mlp_in", mlp.layer)
    return [
        variable.name
        for variable in model.aligned
        if not variable.at_every_position
        and all(context.architecture.feeds(site.point, reader) for site in variable.sites)
    ]


def unsupported_reads(
    architecture: Architecture, rows: Rows, model: CausalModel, statuses: Mapping[str, StepStatus]
) -> Iterator[str]:
    """Yield each case of a selector reading a step that was not confirmed upstream, which would
    solve the task for it.
    """
    for selector in model.selectors.values():
        first_reader = HookPoint("q", min(head.layer for head in selector.heads))
        for name in selector.reads:
            variable = model.variables[name]
            reading = f"{selector.name} reads {name}"
            if not variable.sites:
                yield f"{reading}, which is aligned with no sites"
            elif not all(architecture.feeds(site.point, first_reader) for site in variable.sites):
                yield f"{reading}, whose sites are not all upstream of its heads"
            elif not all(_is_where_it_is_read(variable, position, rows) for position in variable.positions):
                yield f"{reading}, whose sites are not at the positions where it is read"
            elif statuses[name].status != "confirmed":
                yield f"{reading}, which is {statuses[name].status}"
            elif not statuses[name].moves_attention:
                yield f"{reading}, but too few pairs could show that it moves the heads' attention"


def _is_where_it_is_read(variable: Variable, position: Position, rows: Rows) -> bool:
    """A step at every position is read everywhere, and any other at the last token."""
    if position is None:
        return True
    return not variable.at_every_position and all(row.index(position) in (None, len(row.prompt) - 1) for row in rows)
