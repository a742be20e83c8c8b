"""Completes a dataset of one prompt with what experiments need: an answer, a counterfactual and a wrong answer."""

import re
from dataclasses import replace

from glassbox.core.errors import GlassboxError
from glassbox.core.tokenizer import Tokens
from glassbox.data.dataset import Dataset
from glassbox.data.rows import DEFAULT_CORRUPTION, Example, Row, is_ids
from glassbox.edits.importance import word_importance
from glassbox.edits.substitutes import WordProber
from glassbox.edits.word_edits import WordSequence
from glassbox.execution.context import ExperimentContext
from glassbox.execution.datasets import ResolvedDataset
from glassbox.methods.generation import generate

_LONGEST_REPLY = 24
_ENDS_A_SENTENCE = re.compile(r"[.!?。]\W*$|\n")


def completed(context: ExperimentContext, resolved: ResolvedDataset) -> ResolvedDataset:
    """Fill in a missing answer and, where possible, a counterfactual and a wrong answer, with a note for each.

    Only a text prompt can get a counterfactual, and only a single-token answer a wrong answer.
    """
    dataset = resolved.dataset
    (row,), (example,) = dataset.rows, dataset.working
    prober, decode = WordProber(context, dataset), context.tokenizer.decode
    notes = ["This is one prompt, so a result holds for it alone and has no interval."]
    if not example.answers:
        example = example.model_copy(update={"answers": (own_answer(context, dataset, example),)})
        notes.append(f"The answer is the model's own: {decode(example.answers[0])!r}.")

    wording = words_of(context, dataset, row)
    answer = example.answers[0]
    other = None
    if wording and not example.corrupt:
        other = word_importance(prober, wording, answer[0]).counterfactual()
    if other:
        row = row.model_copy(update={"corrupt": other.wording.prompt})
        example = example.model_copy(update={"corrupt": {DEFAULT_CORRUPTION: other.ids}})
        notes.append(f"The lab chose the counterfactual {other.wording.text[-200:]!r}. Give corrupt for another.")

    if not example.wrongs and all(len(member) == 1 for member in example.answers):
        likeliest = prober.likeliest(next(iter(example.corrupt.values()), example.prompt))
        others = [token for token in likeliest if (token,) not in example.answers]
        if others:
            # Prefer a word of the answer's shape and class. The blank prompt allows words that the real one has.
            alike = prober.like(prober.piece(answer[0]).strip(), others, WordSequence.of(" ")) if wording else []
            wrong = next((token for token in others if prober.piece(token).strip() in alike), others[0])
            row = row.model_copy(update={"wrong": wrong})
            example = example.model_copy(update={"wrongs": ((wrong,),)})
            where = " on the counterfactual" if example.corrupt else ""
            notes.append(f"The wrong answer is {prober.piece(wrong)!r}, which the model finds likely{where}.")
    changes = {"rows": [row], "working": [example], "notes": [*dataset.notes, *notes]}
    return replace(resolved, dataset=dataset.model_copy(update=changes))


def own_answer(context: ExperimentContext, dataset: Dataset, example: Example) -> Tokens:
    """Return the model's next token or, in a chat, the first sentence of its reply."""
    prompt = dataset.as_chat(dataset.rows[example.row].prompt)
    reply: Tokens = ()
    if not isinstance(prompt, str) and isinstance(prompt[0], dict):
        (reply,) = generate(context, [example.prompt], lambda length: (), _LONGEST_REPLY)
    ends = (at + 1 for at, token in enumerate(reply) if at and _ENDS_A_SENTENCE.search(context.tokenizer.piece(token)))
    answer = reply[: next(ends, len(reply))] or (WordProber(context, dataset).likeliest(example.prompt)[0],)
    if max(answer) >= context.architecture.d_vocab:
        raise GlassboxError("bad_dataset", "The model's own answer is not a token that it can read. Give an answer.")
    return answer


def words_of(context: ExperimentContext, dataset: Dataset, row: Row) -> WordSequence | None:
    """Return a row's words, or None if it is given as token ids."""
    if not context.tokenizer.has_text or is_ids(row.prompt):
        return None
    prompt = dataset.as_chat(row.prompt)
    # The dataset may have moved a space from the end of the prompt to its answer.
    is_moved = isinstance(prompt, str) and all(
        example.text != prompt for example in (*dataset.working, *dataset.sealed)
    )
    return WordSequence.of(prompt.removesuffix(" ") if isinstance(prompt, str) and is_moved else prompt)
