"""Intervenes on the input: edits the prompts a little, and records what the model then says."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field
from scipy.special import softmax

from glassbox.core import stats
from glassbox.core.architecture import EMBEDDING
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Gradients, Objective, Plan, Scores, Top
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.experiments import charts
from glassbox.experiments.causal.edits import Editor, Slot
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.methods.choices import task_outputs
from glassbox.experiments.primitive import Params, Primitive, Result
from glassbox.experiments.running.context import ExperimentContext
from glassbox.records.primitives import EditedPrompt

_SAID = 6
_SWAPS = 1
_CONTINUATIONS = 3
_CUTS = 1
_PLOTTED = 24

Says = dict[int, float]
"""This gives the probabilities of the likeliest next tokens, with the likeliest first."""


class PromptEditParams(Params):
    places: int = Field(12, ge=1, le=64, description="At most how many of a prompt's tokens to replace, in turn.")


@dataclass(frozen=True)
class _Edit:
    base: Example
    kind: Literal["none", "replaced", "swapped", "continued", "cut"]
    prompt: Tokens
    slot: str | None = None


def prompt_edits(context: ExperimentContext, rows: Rows, params: PromptEditParams) -> Result:
    """Finds which tokens matter, with no corrupt prompts. Each token that varies among the rows is replaced by that of
    a row with another answer, and a position's effect is the share of the output's probability that this loses. In a
    long prompt, the gradient chooses the tokens. It also swaps two tokens, cuts the prompt short, and lets the model go
    on while it gives the task's answers. The record's prompts has each edit, with the likeliest next tokens."""
    editor, generator = Editor(rows, context.tokenizer), random.Random(0)
    unedited = [_Edit(row, "none", row.prompt) for row in rows]
    says = dict(zip((row.prompt for row in rows), _says(context, rows, unedited), strict=True))

    edits: list[_Edit] = []
    for row in rows:
        slots = _slots(context, editor, row, next(iter(says[row.prompt])), params.places, generator)
        edits += _replacements(editor, rows, row, slots, generator)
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


def _slots(
    context: ExperimentContext, editor: Editor, row: Example, output: int, count: int, generator: random.Random
) -> list[Slot]:
    """Choose the slots to replace. Of too many, take those at which the output's gradient is largest."""
    slots = editor.every_slot(row)
    if len(slots) <= count:
        return slots
    if "gradients" not in context.backend.offers:
        return generator.sample(slots, count)
    read = Scores(np.array([0]), np.array([len(row.prompt) - 1]), np.array([output]))
    at_slots = Gradients(EMBEDDING, np.array([[slot.index for slot in slots]]))
    (gradients,) = context.run(Plan([row.prompt], [at_slots], objective=Objective(read, np.ones((1, 1)))), "gradients")
    return [slots[index] for index in np.argsort(-np.linalg.norm(gradients[0, 0], axis=-1), kind="stable")[:count]]


def _replacements(
    editor: Editor, rows: Rows, row: Example, slots: Sequence[Slot], generator: random.Random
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


def _other_lengths(context: ExperimentContext, rows: Rows, editor: Editor, says: dict[Tokens, Says]) -> list[_Edit]:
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
    is_fleeting = any(edit.kind != "none" for edit in edits)
    if not rows.dataset.spec.candidates or not prompts:
        return _top_tokens(context, prompts, is_fleeting)
    options = np.unique([tokens[0] for tokens in task_outputs(rows)])
    numbers, ends = np.arange(len(prompts)), np.array([len(prompt) - 1 for prompt in prompts])
    read = Scores(numbers.repeat(len(options)), ends.repeat(len(options)), np.tile(options, len(prompts)), False)
    (logits,) = context.run(Plan(prompts, [read], is_fleeting=is_fleeting), "edited prompts")
    return [
        {int(options[index]): float(shares[index]) for index in np.argsort(-shares, kind="stable")[:_SAID]}
        for shares in softmax(logits.reshape(len(prompts), -1), axis=1)
    ]


def _top_tokens(context: ExperimentContext, prompts: Sequence[Tokens], is_fleeting: bool = True) -> list[Says]:
    if not prompts:
        return []
    ends = np.array([len(prompt) - 1 for prompt in prompts])
    read = Top(np.arange(len(prompts)), ends, min(_SAID, context.architecture.d_vocab_out))
    (top,) = context.run(Plan(prompts, [read], is_fleeting=is_fleeting), "edited prompts")
    return [{token: float(np.exp(logprob)) for token, logprob in of_prompt} for of_prompt in top[0].tolist()]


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
