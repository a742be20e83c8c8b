"""Reads what the model has memorised of the tokens at one position, and groups those that have the same effect."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.site_names import ARTIFACT_NAME, parse_position
from glassbox.data.encode import without_bos
from glassbox.edits.naturalness import ordinary_text
from glassbox.execution.artifacts import Artifact
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result
from glassbox.methods.model_output import choice_tokens, model_outputs
from glassbox.programs.lookups import filled, read_table
from glassbox.records.primitives import Frame, SavedTable

_MAX_FRAMES = 16
_TRIED_FRAMES = 4
_FEW = 0.25
_SHOWN = 8


class TableParams(Params):
    at: int | str = Field(description="The position whose token is the key.")
    by: int | str | None = Field(None, description="The position of a second key, such as a fact's relation.")
    name: str | None = Field(
        None,
        pattern=f"^{ARTIFACT_NAME}$",
        description='Saves lookup("NAME", token): the entry of any token. With by, it is a dict by the second key.',
    )

    @property
    def grouping(self) -> None:
        """A table splits itself, by its second key."""


class _Reading(NamedTuple):
    table: SavedTable
    entries: dict[str, str | dict[str, str]]
    agrees: list[bool]


def table(context: ExperimentContext, rows: Rows, params: TableParams) -> Result:
    """Puts each token that the rows have at one position into one fixed prompt, and reads what the model says. Of a few
    such prompts, the one that gives most rows' outputs is kept. With by, there is one such prompt for each token at
    that position. agreement is the share of rows on which the entry is the model's own output, and so shows whether the
    rest of the prompt matters. Tokens with the same entries form a class: a few large classes suggest a latent
    variable, such as number, and many small ones a memorised table."""
    if params.name:
        context.artifacts.require_new(params.name)
    at, by = parse_position(params.at), None if params.by is None else parse_position(params.by)
    is_choice = rows.dataset.spec.candidates
    rows = (rows.scorable() if is_choice else rows).having([at, by])
    piece = context.tokenizer.piece
    keys = [None if by is None else piece(row.prompt[row.index_of(by)]) for row in rows]
    if len(set(keys)) > _MAX_FRAMES:
        raise GlassboxError("bad_argument", f"by has over {_MAX_FRAMES} different tokens. Name one with fewer.")

    choices = model_outputs(context, rows)
    tokens = sorted({row.prompt[row.index_of(at)] for row in rows})
    rows_of = defaultdict(list)
    for index in sorted(range(len(rows)), key=lambda index: -choices[index].confidence):
        rows_of[keys[index]].append(rows[index])

    def reading(turn: int) -> _Reading:
        """Take as each key's frame a row from the surer half."""
        taken = {key: of_key[turn * len(of_key) // (2 * _TRIED_FRAMES)] for key, of_key in rows_of.items()}
        frames = [Frame(key=key, prompt=list(row.prompt), blank=row.index_of(at)) for key, row in taken.items()]
        if _are_the_rows(rows, frames, tokens):
            frames = [_behind_a_sentence(context, frame) for frame in frames]
        saved = SavedTable(frames=frames, among=choice_tokens(rows), tokens=tokens)
        entries = dict(zip(map(piece, tokens), read_table(context, saved, tokens), strict=True))
        agrees = []
        for row, key, choice in zip(rows, keys, choices, strict=True):
            entry = entries[piece(row.prompt[row.index_of(at)])]
            agrees.append(piece(choice.tokens[0]) == (entry if isinstance(entry, str) else entry[key or ""]))
        return _Reading(saved, entries, agrees)

    readings = list(map(reading, range(_TRIED_FRAMES)))
    saved, entries, agrees = max(readings, key=lambda each: sum(each.agrees))
    frames = [frame for each in readings for frame in each.table.frames]
    classes = defaultdict(list)
    for token, entry in entries.items():
        classes[entry if isinstance(entry, str) else " /".join(entry.values())].append(token)
    largest = sorted(classes, key=lambda name: -len(classes[name]))[:_SHOWN]
    summary = {
        "agreement": stats.proportion(agrees),
        "size": len(entries) * len(saved.frames),
        "classes": len(classes),
        "largest": {name: classes[name][:_SHOWN] for name in largest},
    }
    sizes = {repr(name): Estimate(len(classes[name]), None) for name in largest}
    return Result(
        rows,
        summary,
        charts.bars("Tokens with the same entries", "tokens", sizes),
        per_row={"agrees": agrees},
        details={"table": saved, "entries": entries},
        spent=sorted({rows.dataset.key(filled(frame, token)) for frame in frames for token in tokens}),
    )


def _are_the_rows(rows: Rows, frames: Sequence[Frame], tokens: Sequence[int]) -> bool:
    """Return whether the filled frames would often be the dataset's own prompts, on which an entry cannot be wrong."""
    prompts = {row.prompt for row in (*rows.dataset.working, *rows.dataset.sealed)}
    overlap = prompts.intersection(filled(frame, token) for frame in frames for token in tokens)
    return len(overlap) > _FEW * len(prompts)


def _behind_a_sentence(context: ExperimentContext, frame: Frame) -> Frame:
    """Prefix the frame with a line of ordinary text, so that it differs from every row."""
    tokenizer = context.tokenizer
    opening = (*ordinary_text(context)[0][0], *tokenizer.encode("\n")) if tokenizer.has_text else ()
    rest = without_bos(tuple(frame.prompt), tokenizer.bos)
    prompt = [*frame.prompt[: len(frame.prompt) - len(rest)], *opening, *rest]
    if not opening or len(prompt) > context.architecture.n_ctx:
        raise GlassboxError(
            "bad_dataset", "The rows differ in little but the keys, so they cannot test a table. Add other wordings."
        )
    return Frame(key=frame.key, prompt=prompt, blank=frame.blank + len(opening))


PRIMITIVE = Primitive(
    table,
    TableParams,
    needs=(),
    example={"at": 1},
    saves=lambda params: Artifact("table", params["name"]) if params.get("name") else None,
    spends_prompts=True,
    on_other_model=lambda params: params | {"name": None},
)
