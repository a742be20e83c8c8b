"""Runs a program's selectors, and compares them with where the heads really attend.

A selector is called on a query and each key up to it. It sees their tokens, their positions and the variables that it
names, and nothing else of the prompt. The keys with the highest score share the attention, and False or None is none.
"""

import random
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Activations, Array, Plan
from glassbox.core.sites import Site
from glassbox.core.stats import Tally
from glassbox.data.rows import Example
from glassbox.experiments.causal.following import Patching
from glassbox.experiments.causal.pairs import PairFinder, has_same_value, value_from
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.programs.causal_model import Selector
from glassbox.experiments.programs.runs import ProgramRunner, Run
from glassbox.experiments.programs.sandbox import Failure, is_number
from glassbox.experiments.running.context import ExperimentContext

_SOURCES_TRIED = 4
_MOST_PAIRS = 64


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
    pairs = [(query, key) for query in range(length - 1 if only_last else 0, length) for key in range(query + 1)]
    pairs = pairs[::-1] if backwards else pairs
    queries = [held_at(position, selector.query_reads) for position in range(length)]
    keys = [held_at(position, selector.key_reads) for position in range(length)]
    returned = runner.sandbox.scores(selector.name, queries, keys, pairs)
    if isinstance(returned, Failure):
        return returned

    scores = np.full((length, length), -np.inf)
    for pair, score in zip(pairs, returned, strict=True):
        if score is not None and not is_number(score):
            return Failure(f"{selector.name} returned {str(score)[:40]}, not a number, True, False or None")
        if score is not None and score is not False:
            scores[pair] = score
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
                    "key alone. Mend it; nothing was spent.",
                )


def remembers(runner: ProgramRunner, selector: Selector, runs: Sequence[Run]) -> bool:
    """Say whether a selector's scores depend on the order of the calls. It could piece the prompt together that way."""
    for run in runs:
        forwards, backwards = (selection(runner, selector, run.example, run.values, order) for order in (False, True))
        if isinstance(forwards, np.ndarray) and not np.array_equal(forwards, backwards):  # type: ignore[arg-type]
            return True
    return False


def real_patterns(context: ExperimentContext, examples: Sequence[Example], heads: Sequence[Site]) -> list[Array]:
    """Return each example's `[head, query, key]`."""
    points = [HookPoint("pattern", head.layer) for head in heads]
    patterns = []
    for chunk, values in context.activations([example.prompt for example in examples], list(dict.fromkeys(points))):
        for row, example in enumerate(examples[chunk]):
            size = len(example.prompt)
            of_heads = [
                values[point][row, :size, head.units[0], :size] for point, head in zip(points, heads, strict=True)
            ]
            patterns.append(np.stack(of_heads))
    return patterns


def attention_follows(finder: PairFinder, selector: Selector) -> Tally:
    """Patch a variable that a selector reads, and count how often the heads then prefer the new keys to the old."""
    generator = random.Random(0)
    moves = []
    for base in finder.bases[:_MOST_PAIRS]:
        others = [other for other in finder.bases if other.example.template == base.example.template]
        sources = chain(generator.sample(others, min(len(others), _SOURCES_TRIED)), finder.edits_of(base, generator))
        for source in sources:
            move = _predicted_move(finder, selector, base, source)
            if move is not None:
                moves.append((base.example, source.example, move))
                break
    finder.made |= finder.editor.prompts_made([source for _, source, _ in moves])

    points = {head.layer: HookPoint("pattern", head.layer) for head in selector.heads}
    follows = []
    for base_example, source_example, move in moves:
        prompts = Prompts.clean(finder.rows.with_examples([base_example]), tails=False)
        patch = Patching(finder.context, prompts, [source_example], finder.variable.positions).patch
        plan = Plan(prompts.sequences, list(map(Activations, points.values())), [patch(finder.variable.sites)])
        patterns = dict(zip(points, finder.context.run(plan, f"attention of {selector.name}"), strict=True))
        attention = sum(patterns[head.layer][0, 0, :, head.units[0]] for head in selector.heads)
        follows.append((attention * move).sum() > 0)
    return Tally.of(follows)


def _predicted_move(finder: PairFinder, selector: Selector, base: Run, source: Run) -> Array | None:
    """Return the new selection less the old, at the queries that leave all their keys for others. None means none."""
    variable, runner = finder.variable, finder.runner
    if not finder.can_be_source(base, source) or has_same_value(variable, base, source):
        return None
    trace = runner.forced(base.example, {variable.name: value_from(variable, base, source)})
    if isinstance(trace, Failure):
        return None
    old, new = (selection(runner, selector, base.example, values) for values in (base.values, trace.values))
    if isinstance(old, Failure) or isinstance(new, Failure):
        return None
    is_moved: Array = np.asarray(old.any(1) & new.any(1) & ~(old * new).any(1))
    return (new - old) * is_moved[:, None] if is_moved.any() else None
