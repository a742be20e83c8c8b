"""Finds each row's *cue*, the tokens that decide the model's output, from a counterfactual that changes little else.

The cue is found by running the model, and not from a program, since where a program looks is what is being tested.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from glassbox.core.plan import Array, Plan
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.edits.token_edits import TokenEditor, changed_positions
from glassbox.execution.context import ExperimentContext
from glassbox.execution.metrics import Metric
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.methods.model_output import model_outputs

SHORT_CUE = 3
_MOST = 0.7
_VALUES_TRIED = 2
_MAX_EDITS = 512


@dataclass(frozen=True)
class MinimalPair:
    """A row, and a counterfactual prompt after which the model says something else."""

    base: Example
    counterfactual: Tokens
    said: Tokens
    said_instead: Tokens
    gap: float
    """How far the counterfactual moves the logit difference between those two outputs."""

    @property
    def cue(self) -> list[int]:
        return changed_positions(self.base, self.counterfactual)


def minimal_pairs(
    context: ExperimentContext, rows: Rows, editor: TokenEditor, generator: random.Random
) -> list[MinimalPair]:
    """Prefer the rows' corrupt prompts if they change few tokens, and then edits of one slot.

    Where no single token has most of the corrupt prompts' effect, the evidence is spread, and all of it is the cue.
    """
    corrupt = [(row, prompt) for row in rows for prompt in row.corrupt.values() if changed_positions(row, prompt)]
    short = [(row, prompt) for row, prompt in corrupt if len(changed_positions(row, prompt)) <= SHORT_CUE]
    found = _strongest(context, rows, short)
    if 2 * len(found) >= len(rows):
        return list(found.values())
    edits = [
        (row, edit.prompt)
        for row in rows
        if row.row not in found
        for slot in editor.slots(row)
        for edit in editor.renamings(row, slot, generator, _VALUES_TRIED)
    ]
    found = _strongest(context, rows, edits[:_MAX_EDITS]) | found
    whole = _strongest(context, rows, corrupt)
    return list((found if _median_gap(found) >= _MOST * _median_gap(whole) else whole).values())


def _median_gap(pairs: Mapping[int, MinimalPair]) -> float:
    return median(pair.gap for pair in pairs.values()) if pairs else 0


def _strongest(
    context: ExperimentContext, rows: Rows, candidates: Sequence[tuple[Example, Tokens]]
) -> dict[int, MinimalPair]:
    """Return each row's best pair, by its number."""
    bases = [base for base, _ in candidates]
    others = [base.model_copy(update={"prompt": prompt}) for base, prompt in candidates]
    before = model_outputs(context, rows.with_examples(bases))
    after = model_outputs(context, rows.with_examples(others), is_temporary=True)
    pairs = [
        MinimalPair(base, prompt, said.tokens, instead.tokens, 0)
        for (base, prompt), said, instead in zip(candidates, before, after, strict=True)
        if said.tokens != instead.tokens
    ]
    gaps = gaps_of(context, rows, pairs, [(pair.base.prompt, pair.counterfactual) for pair in pairs])
    ranked = sorted(zip(gaps.tolist(), range(len(pairs)), pairs, strict=True))
    return {pair.base.row: replace(pair, gap=gap) for gap, _, pair in ranked}


def gaps_of(
    context: ExperimentContext, rows: Rows, pairs: Sequence[MinimalPair], prompts: Sequence[tuple[Tokens, Tokens]]
) -> Array:
    """Return how far the logit difference between each pair's outputs falls from one prompt to another."""
    examples = [
        pair.base.model_copy(update={"prompt": prompt, "answers": (pair.said,), "wrongs": (pair.said_instead,)})
        for pair, both in zip(pairs, prompts, strict=True)
        for prompt in both
    ]
    leads = np.array(leads_of(context, rows, examples))
    gaps: Array = leads[::2] - leads[1::2]
    return gaps


def leads_of(context: ExperimentContext, rows: Rows, examples: Sequence[Example]) -> list[float]:
    """Return each example's logit difference."""
    if not examples:
        return []
    prompts = Prompts.clean(rows.with_examples(examples))
    metric = Metric("logit_diff", prompts)
    (result,) = context.run(Plan(prompts.sequences, [metric.read], is_temporary=True), "changing the cue")
    return list(metric.values(result)[0].tolist())
