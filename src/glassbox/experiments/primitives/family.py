"""The `family` primitive: builds a dataset around one prompt or a few."""

import json
import math
from itertools import takewhile, zip_longest
from typing import NamedTuple

from pydantic import Field

from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.site_names import ARTIFACT_NAME
from glassbox.core.thresholds import MAX_SEED_ROWS, MIN_VERDICT_ROWS
from glassbox.core.tokenizer import joined
from glassbox.data.rows import Example, Row
from glassbox.data.spec import tasks
from glassbox.edits.family import Family, FamilyBuilder
from glassbox.edits.importance import IMPORTANCE_THRESHOLD, WordImportance, deciding_token, word_importance
from glassbox.edits.single_prompt import own_answer, words_of
from glassbox.edits.substitutes import WordProber
from glassbox.edits.word_edits import WordSequence
from glassbox.execution.artifacts import Artifact
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result
from glassbox.methods.generation import generate
from glassbox.records.entries import DatasetEntry
from glassbox.records.one_prompt import FamilySlot

_SHOWN_ROWS = 5
_SHOWN_VALUES = 8
_WORD_TOKENS = 5


class FamilyParams(Params):
    name: str = Field("family", pattern=f"^{ARTIFACT_NAME}$", description="The rows go to families/NAME.jsonl.")
    count: int = Field(160, ge=2 * MIN_VERDICT_ROWS, le=4096, description="How many rows to grow.")


def family(context: ExperimentContext, rows: Rows, params: FamilyParams) -> Result:
    """Builds a dataset around a single prompt or a few rows.

    It substitutes words, keeps the prompts on which the model stays confident, and uses the model's answers. Each row
    gets a counterfactual and a wrong answer, and name can then be used as a dataset. An effect is the share of the
    answer's probability lost by replacing that word of the first prompt. For an answer of several tokens, it uses the
    one that depends most on the prompt.
    """
    context.artifacts.require_new(params.name)
    if params.name in tasks():
        raise GlassboxError("bad_argument", f"'{params.name}' is a built-in task. Give the family another name.")
    if len(rows) > MAX_SEED_ROWS:
        raise GlassboxError(
            "bad_dataset", f"A family grows from at most {MAX_SEED_ROWS} rows. Set rows to that, or less."
        )
    prober = WordProber(context, rows.dataset)
    seeds = [_seed(prober, rows, row, params.answer_token) for row in rows]
    findings = [word_importance(prober, seed.wording, seed.token) for seed in seeds]
    first = findings[0]
    if not first.trials:
        raise GlassboxError("bad_dataset", "The prompt has no word that could be replaced. Use attribution_graph.")

    families = _grown(prober, findings, params.count)
    in_turn = (row for turn in zip_longest(*(each.rows for each in families)) for row in turn if row)
    grown = list({str(row.prompt): row for row in in_turn}.values())
    obstacle = None
    if len(grown) < 2 * MIN_VERDICT_ROWS:
        too_few = (
            f"only {len(grown)} prompts were found on which the model stays confident, of {2 * MIN_VERDICT_ROWS} needed"
        )
        obstacle = too_few if grown else families[0].obstacle or too_few
        grown = []

    words = first.seed.wording.words
    effects = {f"{words[index]} (word {index + 1})": Estimate(first.loss(index), None) for index in first.trials}
    subject = [prober.span(first.seed.wording, index) for index in first.subject()]
    matter = [words[index] for index in sorted(first.trials) if first.loss(index) >= IMPORTANCE_THRESHOLD]
    left_out = [
        f"Nothing was grown from {importance.seed.wording.text[-80:]!r}: {each.obstacle}."
        for importance, each in zip(findings, families, strict=True)
        if each.obstacle and len(rows) > 1
    ]
    notes = [f"No family could be grown: {obstacle}."] if obstacle else _swaps(findings, families)
    if grown and params.name in (entry.name for entry in context.model.investigation.entries(DatasetEntry)):
        notes.append(f"A stored dataset is called '{params.name}' too, and keeps that name. Give these rows by path.")
    shown = grown[:_SHOWN_ROWS]
    return Result(
        rows,
        summary={
            "found": not obstacle,
            **({"obstacle": obstacle} if obstacle else {}),
            "prompt": first.seed.wording.text[-300:],
            "answer": prober.piece(first.answer),
            **({"word": word} if (word := _whole_word(prober, first)) != prober.piece(first.answer) else {}),
            "answer_token": seeds[0].place,
            "answer_length": seeds[0].length,
            "matter": [word for word in matter if word not in first.function_words] or matter,
            "subject": (subject[0].start, subject[-1].stop - 1),
            "grown": len(grown),
            "with_openings": 0 if obstacle else sum(each.with_openings for each in families),
            "left_out": left_out,
            "slots": [] if obstacle else [slot for each in families for slot in _slots(each)],
            "examples": list(map(_shown, shown)),
        },
        chart=charts.bars("Which words matter", "share of the answer's probability lost", effects),
        effects=effects,
        notes=[*notes, *left_out],
        files={f"families/{params.name}.jsonl": _json_lines(grown)} if grown else {},
        spent=sorted(rows.dataset.keys(prober.encoder.examples(shown))) or None,
    )


class _Seed(NamedTuple):
    wording: WordSequence
    """The prompt, with the answer as far as the token that is to be explained."""
    token: int
    place: int
    length: int
    """The token has that place in an answer of this length."""


def _grown(prober: WordProber, findings: list[WordImportance], count: int) -> list[Family]:
    """Give each prompt an equal share of the rows. What some cannot fill goes to those that filled theirs."""
    share = math.ceil(count / len(findings))
    families = [FamilyBuilder(prober, importance).grow(share) for importance in findings]
    fertile = [index for index, each in enumerate(families) if 2 * len(each.rows) > share]
    lacking = count - sum(len(each.rows) for each in families)
    for index in fertile if len(fertile) < len(families) else ():
        families[index] = FamilyBuilder(prober, findings[index]).grow(share + math.ceil(lacking / len(fertile)))
    return families


def _seed(prober: WordProber, rows: Rows, row: Example, token: int | None) -> _Seed:
    context, dataset = prober.context, rows.dataset
    wording = words_of(context, dataset, dataset.rows[row.row])
    if not wording:
        raise GlassboxError("bad_dataset", "A family is grown from words, and these rows are token ids. Give text.")
    if (
        wording.roles
        and wording.roles[-1] != "assistant"
        and prober.ids(wording) != prober.encoder.prompt_ids(wording.prompt)
    ):
        # The answer follows an opening of the reply, such as an empty thought, which the grown rows must keep.
        wording = wording.with_empty_reply()
    whole = next(example for example in dataset.working if example.row == row.row)
    answers = whole.answers or (own_answer(context, dataset, whole),)
    top = prober.likeliest(whole.prompt)[0]
    answer = next((member for member in answers if member[0] == top), answers[0])
    index = deciding_token(prober, wording, answer) if token is None else token % len(answer)
    return _Seed(wording.continued(joined(map(prober.piece, answer[:index]))), answer[index], index, len(answer))


def _whole_word(prober: WordProber, importance: WordImportance) -> str:
    """Return the word that the model writes once it has started with the answer."""
    answer = prober.piece(importance.answer)
    if not answer[-1:].isalpha() or len(importance.seed.ids) >= prober.context.architecture.n_ctx:
        return answer
    (rest,) = generate(prober.context, [(*importance.seed.ids, importance.answer)], lambda length: (), _WORD_TOKENS)
    return answer + "".join(takewhile(str.isalpha, joined(map(prober.piece, rest))))


def _slots(grown: Family) -> list[FamilySlot]:
    return [
        FamilySlot(
            words=list(slot.words),
            part="decides" if slot.decides else "matters" if slot.is_key else "free",
            values=len(slot.answers),
            such_as=[" ".join(value) for value in list(slot.answers)[1 : 1 + _SHOWN_VALUES]],
        )
        for slot in grown.slots
    ]


def _swaps(findings: list[WordImportance], families: list[Family]) -> list[str]:
    return [
        f"{words[one]!r} and {words[other]!r} trade places in half of the rows."
        for words, grown in zip((importance.seed.wording.words for importance in findings), families, strict=True)
        for one, other in grown.swaps
    ]


def _shown(row: Row) -> dict[str, object]:
    texts = [WordSequence.of(prompt).text[-200:] for prompt in (row.prompt, *row.corruptions.values())]
    return {"prompt": texts[0], "answer": row.answer, "wrong": row.wrong, "corrupt": texts[1]}


def _json_lines(rows: list[Row]) -> bytes:
    return "".join(
        json.dumps(row.model_dump(exclude_defaults=True), ensure_ascii=False) + "\n" for row in rows
    ).encode()


PRIMITIVE = Primitive(
    family,
    FamilyParams,
    needs=(),
    example={"rows": 1},
    saves=lambda params: Artifact("family", params.get("name", "family")),
    spends_prompts=True,
)
