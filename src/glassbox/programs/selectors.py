"""Evaluates a program's selectors, and compares them with where the heads really attend.

A selector is a function of (query, key), called for each key up to the query. It sees their tokens, their positions and
the steps that it names, and nothing else of the prompt. The keys with the highest score share the attention equally.
False or None means no attention.
"""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Activations, Array, Plan
from glassbox.core.sites import Site
from glassbox.core.stats import Tally
from glassbox.data.rows import Example
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.programs.causal_model import Selector
from glassbox.programs.pair_patching import PairPatcher
from glassbox.programs.pairs import MIN_PAIRS, PairFinder, has_same_value, value_from
from glassbox.programs.runner import ProgramRunner, Run
from glassbox.programs.sandbox import Failure
from glassbox.programs.values import is_number

_SOURCES_TRIED = 4
_SHORT = 64
"""Weights are cached for prompts of up to this many tokens."""
_MAX_WEIGHTS = 2**24
"""How many attention weights are fetched from the model at a time."""
_MAX_RESIDUAL_ATTENTION = 0.5
"""Heads attend to no key if none after the first token gets this share of what the old keys got."""


def selection(
    runner: ProgramRunner, selector: Selector, example: Example, values: Mapping[str, Any], backwards: bool = False
) -> Array | Failure:
    """Return the selector's weights `[query, key]`. A step of the whole prompt is known at its last token alone."""
    missing = [name for name in selector.reads if name not in values]
    if missing:
        return Failure(f"the step {missing[0]} fails")
    variables = runner.model.variables
    length = len(example.prompt)

    def held_at(position: int, reads: Sequence[str]) -> dict[str, Any]:
        steps = {name: values[name][position] if variables[name].at_every_position else values[name] for name in reads}
        return {"token": runner.piece(example.prompt[position]), "position": position, **steps}

    needs_whole_prompt = not all(variables[name].at_every_position for name in selector.query_reads)
    only_last = needs_whole_prompt or all(head.position == -1 for head in selector.heads)
    first = length - 1 if only_last else 0
    queries = [held_at(position, selector.query_reads) for position in range(first, length)]
    keys = [held_at(position, selector.key_reads) for position in range(length)]
    if length > _SHORT:
        return _weights(runner, selector, queries, keys, backwards)
    shown = selector.name, repr(queries), repr(keys), backwards
    if shown not in runner.selections:
        runner.selections[shown] = _weights(runner, selector, queries, keys, backwards)
    return runner.selections[shown]


def _weights(
    runner: ProgramRunner,
    selector: Selector,
    queries: Sequence[Mapping[str, Any]],
    keys: Sequence[Mapping[str, Any]],
    backwards: bool,
) -> Array | Failure:
    length, first = len(keys), len(keys) - len(queries)
    returned = runner.sandbox.scores(selector.name, queries, keys, backwards)
    if isinstance(returned, Failure):
        return returned

    scores = np.full((length, length), -np.inf)
    for query, of_query in enumerate(returned, first):
        for key, score in enumerate(of_query):
            if score is None or score is False:
                continue
            if not is_number(score):
                return Failure(f"{selector.name} returned {str(score)[:40]}, not a number, True, False or None")
            scores[query, key] = score
    chosen = np.isfinite(scores) & (scores == scores.max(1, keepdims=True))
    return chosen / chosen.sum(1, keepdims=True).clip(1)


def require_selectors_run(runner: ProgramRunner, examples: Sequence[Example]) -> None:
    """Refuse a selector that fails on one of these rows."""
    for run in runner.runs(examples):
        for selector in runner.model.selectors.values():
            weights = selection(runner, selector, run.example, run.values)
            if isinstance(weights, Failure):
                raise GlassboxError(
                    "bad_program",
                    f"Selector {selector.name}: {weights.message}, on row {run.example.row}. It sees its query and its "
                    "key alone. Fix it; nothing was spent.",
                )


def is_stateful(runner: ProgramRunner, selector: Selector, runs: Sequence[Run]) -> bool:
    """Return whether a selector's scores depend on the order of its calls, which would let it
    reconstruct the prompt.
    """
    for run in runs:
        forwards, backwards = (selection(runner, selector, run.example, run.values, order) for order in (False, True))
        if isinstance(forwards, np.ndarray) and not np.array_equal(forwards, backwards):  # type: ignore[arg-type]
            return True
    return False


def real_patterns(context: ExperimentContext, examples: Sequence[Example], heads: Sequence[Site]) -> Iterator[Array]:
    """Yield each example's `[head, query, key]`."""
    points = [HookPoint("pattern", head.layer) for head in heads]
    for chunk, values in context.activations([example.prompt for example in examples], list(dict.fromkeys(points))):
        for row, example in enumerate(examples[chunk]):
            size = len(example.prompt)
            yield np.stack(
                [values[point][row, :size, head.units[0], :size] for point, head in zip(points, heads, strict=True)]
            )


def attention_follows(finder: PairFinder, selector: Selector) -> list[Tally]:
    """Patch a variable that a selector reads, and count how often the heads' attention changes as predicted.

    The heads should prefer the newly selected keys to the old ones. If the selector now selects no key, the heads
    should attend to none either; otherwise the selector is stricter than they are.
    """
    moves = _attention(finder, selector, _changes(finder, selector, to_nothing=False))
    tallies = [Tally.of([(after * (change.new - change.old)).sum() > 0 for change, _, after in moves])]
    if finder.variable.name in selector.query_reads:
        losses = _attention(finder, selector, _changes(finder, selector, to_nothing=True))
        rests = [
            after[change.old.any(1), 1:].max(1, initial=0).sum() < _MAX_RESIDUAL_ATTENTION * (before * change.old).sum()
            for change, before, after in losses
        ]
        tallies += [Tally.of(rests)] if len(rests) >= MIN_PAIRS else []
    return tallies


class _Change(NamedTuple):
    """A selector's weights before and after a patch, at the queries whose selected keys all change."""

    base: Example
    source: Example
    old: Array
    new: Array


def _changes(finder: PairFinder, selector: Selector, to_nothing: bool) -> Iterator[_Change]:
    """Yield for each base a source that moves some queries to other keys, or else to none."""
    generator = random.Random(0)
    for base in finder.bases:
        others = [other for other in finder.bases if other.example.template == base.example.template]
        sources: Iterable[Run] = generator.sample(others, min(len(others), _SOURCES_TRIED))
        for source in sources if to_nothing else chain(sources, finder.edits_of(base, generator)):
            old, new = _selections(finder, selector, base, source)
            is_changed = (old.any(1) & (new.any(1) != to_nothing) & ~(old * new).any(1)).reshape(-1, 1)
            if is_changed.any():
                finder.made |= finder.editor.prompts_made([source.example])
                yield _Change(base.example, source.example, old * is_changed, new * is_changed)
                break


def _selections(finder: PairFinder, selector: Selector, base: Run, source: Run) -> tuple[Array, Array]:
    """Return the weights on the base, without and with the source's value. Both are empty if that is no pair."""
    variable, runner = finder.variable, finder.runner
    if finder.can_be_source(base, source) and not has_same_value(variable, base, source):
        trace = runner.forced(base.example, {variable.name: value_from(variable, base, source)})
        if not isinstance(trace, Failure):
            old, new = (selection(runner, selector, base.example, values) for values in (base.values, trace.values))
            if not isinstance(old, Failure) and not isinstance(new, Failure):
                return old, new
    return np.zeros((0, 0)), np.zeros((0, 0))


def _attention(
    finder: PairFinder, selector: Selector, changes: Iterator[_Change]
) -> Iterator[tuple[_Change, Array, Array]]:
    """Yield each change with the heads' summed `[query, key]`, before the patch and after it."""
    context, variable = finder.context, finder.variable
    points = list(dict.fromkeys(HookPoint("pattern", head.layer) for head in selector.heads))
    longest = max((len(base.example.prompt) for base in finder.bases), default=1)
    step = max(1, _MAX_WEIGHTS // (2 * longest**2 * sum(map(context.architecture.units, points))))
    while chunk := list(islice(changes, step)):
        prompts = Prompts.clean(finder.rows.with_examples(change.base for change in chunk), tails=False)
        patching = PairPatcher(context, prompts, [change.source for change in chunk], variable.positions)
        plan = Plan(prompts.sequences, list(map(Activations, points)), [(), patching.patch(variable.sites)])
        results = context.run(plan, f"attention of {selector.name}")
        by_layer = {point.layer: result for point, result in zip(points, results, strict=True)}
        before, after = np.sum([by_layer[head.layer][:, :, :, head.units[0]] for head in selector.heads], axis=0)
        for row, change in enumerate(chunk):
            size = len(change.base.prompt)
            yield change, before[row, :size, :size], after[row, :size, :size]
