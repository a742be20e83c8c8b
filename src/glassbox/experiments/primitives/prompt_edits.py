"""The `prompt_edits` primitive: makes small edits to the prompts, and records the model's output on each."""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.edits.influence import most_influential
from glassbox.edits.token_edits import Slot, TokenEditor
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result
from glassbox.methods.model_output import choice_tokens, likeliest_tokens, task_outputs
from glassbox.records.primitives import EditedPrompt

_TOP_K = 6
_SWAPS = 1
_CONTINUATIONS = 3
_CUTS = 1
_PLOTTED = 24

Says = dict[int, float]
"""The probabilities of the likeliest next tokens, with the likeliest first."""


class PromptEditParams(Params):
    places: int = Field(12, ge=1, le=64, description="At most how many of a prompt's tokens to replace, in turn.")


@dataclass(frozen=True)
class _Edit:
    base: Example
    kind: Literal["none", "replaced", "swapped", "continued", "cut"]
    prompt: Tokens
    slot: str | None = None


def prompt_edits(context: ExperimentContext, rows: Rows, params: PromptEditParams) -> Result:
    """Finds which tokens matter, without corrupt prompts.

    Each token that varies among the rows is replaced with that of a row with another answer, and a position's effect is
    the share of the output's probability that is lost. In a long prompt, gradients choose the tokens. It also swaps two
    tokens, truncates the prompt, and extends it with the model's answers. The record's prompts has each edit with its
    likeliest next tokens.
    """
    editor, generator = TokenEditor(rows, context.tokenizer), random.Random(0)
    unedited = [_Edit(row, "none", row.prompt) for row in rows]
    says = dict(zip((row.prompt for row in rows), _says(context, rows, unedited), strict=True))

    edits: list[_Edit] = []
    for row in rows:
        slots = {slot.index: slot for slot in editor.every_slot(row)}
        weights = {next(iter(says[row.prompt])): 1.0}
        chosen = most_influential(context, row.prompt, list(slots), weights, params.places, generator)
        edits += _replacements(editor, rows, row, [slots[index] for index in chosen], generator)
        reordered = editor.reorderings(row)
        edits += [_Edit(row, "swapped", new.prompt) for new in generator.sample(reordered, min(_SWAPS, len(reordered)))]
    edits = [edit for edit in edits if editor.allows(edit.prompt)]
    says.update(zip((edit.prompt for edit in edits), _says(context, rows, edits), strict=True))
    edits += _other_lengths(context, rows, editor, says)

    losses: dict[str, list[float]] = defaultdict(list)
    for edit in edits:
        if edit.slot:
            output, probability = next(iter(says[edit.base.prompt].items()))
            losses[edit.slot].append(1 - says[edit.prompt].get(output, 0) / probability)
    if not losses:
        raise GlassboxError("bad_dataset", "No token varies among these rows, so none can be replaced. Add rows.")
    effects = {slot: stats.mean(np.array(of_slot)) for slot, of_slot in losses.items()}
    strongest = sorted(effects, key=lambda slot: -effects[slot].value)[:_PLOTTED]
    return Result(
        rows,
        {"edits": len(edits)},
        charts.bars("Which tokens matter", "share of the probability lost", {at: effects[at] for at in strongest}),
        effects,
        details={"prompts": [_recorded(context, edit, says[edit.prompt]) for edit in (*unedited, *edits)]},
        spent=sorted({rows.dataset.key(edit.prompt) for edit in edits}),
    )


def _replacements(
    editor: TokenEditor, rows: Rows, row: Example, slots: Sequence[Slot], generator: random.Random
) -> Iterator[_Edit]:
    """Prefer a token that is new to the prompt, from a like row with another answer."""
    alike = [other for other in rows if (other.template, len(other.prompt)) == (row.template, len(row.prompt))]
    others = [other for other in alike if other.answers != row.answers]
    for slot in slots:
        theirs = [other.prompt[slot.index] for other in others if other.prompt[slot.index] != row.prompt[slot.index]]
        tokens = [token for token in theirs if token not in row.prompt] or editor.values(row, slot) or theirs
        if tokens:
            prompt = (*row.prompt[: slot.index], generator.choice(tokens), *row.prompt[slot.index + 1 :])
            yield _Edit(row, "replaced", prompt, slot.name)


def _other_lengths(
    context: ExperimentContext, rows: Rows, editor: TokenEditor, says: dict[Tokens, Says]
) -> list[_Edit]:
    """Return the cut and the continued prompts after which the model still gives some row's answer."""
    outputs = {tokens[0] for tokens in task_outputs(rows)}

    def on_task(tried: Sequence[_Edit]) -> list[_Edit]:
        tried = [edit for edit in tried if 0 < len(edit.prompt) <= context.architecture.n_ctx]
        tried = [edit for edit in tried if editor.allows(edit.prompt)]
        of_tried = _top_tokens(context, [edit.prompt for edit in tried])
        says.update({edit.prompt: said for edit, said in zip(tried, of_tried, strict=True) if edit.prompt not in says})
        return [edit for edit, said in zip(tried, of_tried, strict=True) if next(iter(said)) in outputs]

    edits = on_task([_Edit(row, "cut", row.prompt[:-cut]) for row in rows for cut in range(1, _CUTS + 1)])
    going_on = [_Edit(row, "none", row.prompt) for row in rows]
    for _ in range(_CONTINUATIONS):
        longer = [_Edit(edit.base, "continued", (*edit.prompt, next(iter(says[edit.prompt])))) for edit in going_on]
        going_on = on_task(longer)
        edits += going_on
    return edits


def _says(context: ExperimentContext, rows: Rows, edits: Sequence[_Edit]) -> list[Says]:
    """In a dataset of candidates, the probabilities are among the task's answers and wrong answers."""
    prompts = [edit.prompt for edit in edits]
    is_temporary = any(edit.kind != "none" for edit in edits)
    return _top_tokens(context, prompts, choice_tokens(rows), is_temporary)


def _top_tokens(
    context: ExperimentContext, prompts: Sequence[Tokens], among: list[int] | None = None, is_temporary: bool = True
) -> list[Says]:
    tops = likeliest_tokens(context, prompts, _TOP_K, among, is_temporary=is_temporary)
    return [{token: math.exp(logprob) for token, logprob in top.items()} for top in tops]


def _recorded(context: ExperimentContext, edit: _Edit, says: Says) -> EditedPrompt:
    piece, base = context.tokenizer.piece, edit.base.prompt
    by_text: dict[str, float] = {}
    for token, probability in says.items():
        by_text.setdefault(piece(token), probability)  # Parts of a character all have one text.
    return EditedPrompt(
        row=edit.base.row,
        edit=edit.kind,
        length=len(edit.prompt),
        tokens={at: piece(token) for at, token in enumerate(edit.prompt) if base[at : at + 1] != (token,)},
        says=by_text,
    )


PRIMITIVE = Primitive(prompt_edits, PromptEditParams, needs=(), example={"places": 4}, spends_prompts=True)
