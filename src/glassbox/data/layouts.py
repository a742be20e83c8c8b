"""Expresses common layouts of research files as ordinary rows, each with a prompt, an answer and a wrong answer.

Each function changes the records in place. Where a layout can be read in several ways, it asks for the option.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from glassbox.core.errors import GlassboxError, listed, suggest
from glassbox.core.schema import Json, Schema
from glassbox.core.text import counted
from glassbox.data.choices import ChoiceKey
from glassbox.data.matching import column_named
from glassbox.data.names import SUBJECT, SUBJECT_NAMES, placeholders_in, plain
from glassbox.data.positions import can_name_a_position
from glassbox.data.rows import Span, members

_NAMED_BLANK = (
    r"(?<![\w\])])\[(?:MASK|BLANK|mask|blank|Y)\]|<(?:mask|MASK|blank|extra_id_0)>|\{(?:mask|blank)\}|"
    r"\b(?:BLANK|XXXXX)\b"
)
_BLANK = re.compile(rf"(?:{_NAMED_BLANK}|(?<![\n_])_{{3,}}|(?<= )__(?=[.,!?]))(?: ?(?:\[MASK\]|<mask>|_{{3,}}))*")
"""Matches a blank. Consecutive ones count as one, and underscores that start a line are a horizontal rule."""
_BLANK_OR_UNDERSCORE = re.compile(rf"{_BLANK.pattern}|(?<!\S)_(?=[ .,!?])")
"""Code has lone underscores too, so one is a blank only beside choices, or if the option `blank` is set."""


class LayoutOptions(Schema):
    """The options that turn other layouts, such as cloze or multiple choice, into prompts and answers."""

    prompt_template: str | None = Field(
        None,
        description='One prompt for all of a file\'s rows, filled from its columns: "The capital of {country} is".',
    )
    blank: Literal["cut", "fill", "text"] | None = Field(
        None,
        description="For a blank such as [MASK] or ___: cut ends the prompt there; fill also scores the text after it "
        "as part of each answer; text leaves it in the prompt.",
    )
    choices: Literal["text", "letters"] | None = Field(
        None,
        description="For multiple choice: text scores each choice after the prompt; letters lists the choices in the "
        "prompt and scores their letters.",
    )
    choice_key: ChoiceKey | None = Field(
        None,
        description="Whether an answer is a choice's text, or its position from 0 or from 1, if it could be either.",
    )
    separator: str | None = Field(None, description='Splits an answer into a set, as ";". "" keeps each whole.')


def split_sentence_pairs(records: Sequence[Json], notes: list[str]) -> None:
    """Make the words with which both sentences start the prompt. They cancel in the sentences' logit difference."""
    for record in records:
        good, bad = record.get("answer"), record.get("wrong")
        record["prompt"] = ""
        if isinstance(good, str) and isinstance(bad, str):
            shared = os.path.commonprefix([good, bad])  # noqa: RUF071
            end = len(shared[: max(0, shared.rfind(" "))].rstrip())
            record |= {"prompt": good[:end], "answer": good[end:], "wrong": bad[end:]}
        else:
            record |= {"answer": None, "wrong": None}
    notes.append(
        "Each row compares two whole sentences. The words with which both start are its prompt, and logit_diff is "
        "the difference of the sentences' log-probabilities."
    )


def cut_at_blanks(records: Sequence[Json], mode: str | None, has_choices: bool, notes: list[str]) -> None:
    """End each prompt at its blank. Without a mode, do so only if nothing but punctuation follows the blanks."""
    pattern = _BLANK_OR_UNDERSCORE if mode or has_choices else _BLANK
    answered = [record for record in records if isinstance(record["prompt"], str) and record.get("answer") is not None]
    blanks = [(record, blank) for record in answered if (blank := _last_blank(record["prompt"], pattern))]
    inner = [blank for _, blank in blanks if not _is_final(blank)]
    if mode is None and inner:
        # In a few rows of ordinary text, underscores are just text.
        if len(inner) == len(blanks) <= len(answered) / 2 and all("_" in blank[0] for blank in inner):
            return
        raise GlassboxError(
            "bad_dataset",
            f"The prompt {inner[0].string[-80:]!r} has words after the blank {inner[0][0]}, and the model reads "
            'only from left to right. Use blank: "cut" to end each prompt at its blank, blank: "fill" to score the '
            'rest of the sentence with each answer, or blank: "text" if the blank is part of the prompt.',
        )
    if mode == "text" or not blanks:
        return
    for record, blank in blanks:
        before, rest = blank.string[: blank.start()], blank.string[blank.end() :] if mode == "fill" else ""
        record["prompt"], space = before.removesuffix(" "), " " * before.endswith(" ")
        for field in ("answer", "wrong"):
            texts = [
                space + each.strip() + rest if isinstance(each, str) else each for each in members(record.get(field))
            ]
            record[field] = texts or None
        record["corrupt"] = _cut(record.get("corrupt"), pattern)
        after = [name for name, (_, end) in record.get("spans", {}).items() if end > len(record["prompt"])]
        for name in after:
            del record["spans"][name], record["positions"][name]
    notes.append(f"In {counted(len(blanks), 'row')}, the answer is scored in the blank {blanks[0][1][0]}.")


def _cut(corrupt: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(corrupt, dict):
        return {name: _cut(prompt, pattern) for name, prompt in corrupt.items()}
    blank = _last_blank(corrupt, pattern) if isinstance(corrupt, str) else None
    return corrupt[: blank.start()].removesuffix(" ") if blank else corrupt


def _last_blank(prompt: str, pattern: re.Pattern[str]) -> re.Match[str] | None:
    return max(pattern.finditer(prompt), key=lambda match: match.start(), default=None)


def _is_final(blank: re.Match[str]) -> bool:
    return not re.search(r"\w", blank.string[blank.end() :])


def split_answers(records: Sequence[Json], columns: Mapping[str, str], separator: str | None, notes: list[str]) -> None:
    """Split answers that are joined in one cell."""
    for field in ("answer", "wrong"):
        joined = [record for record in records if isinstance(record.get(field), str)]
        if separator is None and joined:
            notes += _check_single_answers(columns.get(field, field), [record[field] for record in joined])
        for record in joined if separator else ():
            record[field] = [part.strip() for part in record[field].split(separator) if part.strip()]


def _check_single_answers(column: str, texts: Sequence[str]) -> list[str]:
    """Refuse cells that look like lists in a column with a plural name. In any other column, return a note."""
    is_plural = plain(column).endswith("s")
    for separator in ";|,/":
        lists = [text for text in texts if re.search(rf"\w\W*{re.escape(separator)}\W*\w", text)]
        is_unusual, is_everywhere = separator in ";|", 2 * len(lists) > len(texts)
        if lists and (is_unusual or is_everywhere):
            doubt = (
                f"Column '{column}' holds {lists[0][:60]!r}, which may be several answers. Use separator: "
                f'"{separator}" to split them'
            )
            if is_plural:
                raise GlassboxError("bad_dataset", f'{doubt}, or separator: "" to score each cell whole.')
            return [f"{doubt}. Each cell was scored whole."]
    return []


_CORRUPT_PREFIXES = ("corrupted_", "corrupt_")


def subject_column(names: Sequence[str], prompt: str, chosen: str | None) -> str | None:
    if chosen is not None:
        return column_named(names, chosen, "columns") if chosen else None
    beside = prompt[: prompt.rfind(".") + 1]
    return next((name for name in names if plain(name) in (plain(beside + SUBJECT), *SUBJECT_NAMES)), None)


def require_columns(template: str, column_of: Mapping[str, str]) -> None:
    """Refuse a `prompt_template` that the file's columns cannot fill."""
    wanted = [name for _, _, name in placeholders_in(template, is_a_template=True)]
    if not wanted:
        raise GlassboxError("bad_dataset", "prompt_template has no placeholder. Write a column's name as {name}.")
    for name in wanted:
        if name not in column_of:
            raise GlassboxError(
                "bad_dataset", f"prompt_template: no column fills {{{name}}}. {suggest(name, column_of)}"
            )


def fill_placeholders(
    records: Sequence[Json], wholes: Sequence[Json], column_of: Mapping[str, str], is_a_template: bool, notes: list[str]
) -> list[str]:
    """Fill the prompts in place, and return the columns that were used. Each placeholder names a position."""

    def placeholders(prompt: Any) -> list[str]:
        return [name for _, _, name in placeholders_in(prompt, is_a_template)]

    def has_placeholder(record: Json) -> bool:
        return any(name == SUBJECT or name in column_of for name in placeholders(record["prompt"]))

    def holds_subject(record: Json, whole: Json) -> bool:
        return SUBJECT in column_of and str(whole.get(column_of[SUBJECT])) in str(record["prompt"])

    rows = [(record, whole) for record, whole in zip(records, wholes, strict=True) if whole]
    templates = [record for record, _ in rows if has_placeholder(record)]
    # A subject such as "algebra" is a topic. Then most prompts neither hold it nor have a place for it.
    if not templates or 2 * sum(has_placeholder(row[0]) or holds_subject(*row) for row in rows) <= len(rows):
        return []
    used = {name: None for record in templates for name in placeholders(record["prompt"]) if name in column_of}
    if not used:
        notes.append('Most prompts hold {}, which is run as it stands. To fill it, use columns: {"subject": "NAME"}.')
        return []

    for record, whole in rows:
        clean = {name: whole.get(column_of[name]) for name in used}
        other = {name: value for name in used for value in _corrupt_values(whole, column_of[name])}
        if other and record.get("corrupt") is None and is_a_template:
            record["corrupt"] = record["prompt"]
        if isinstance(record.get("corrupt"), str):
            is_the_same = record["corrupt"] == record["prompt"] and not other
            record["corrupt"] = (
                None if is_the_same else _filled(record["corrupt"], clean | other, is_a_template)[0] or None
            )
        spans: dict[str, Span] = {}
        if isinstance(record["prompt"], str):
            record["prompt"], spans = _filled(record["prompt"], clean, is_a_template)
        if isinstance(given := record.get("positions") or {}, dict):
            texts = {
                name: str(value)
                for name, value in clean.items()
                if value not in (None, "") and can_name_a_position(name)
            }
            record |= {
                "positions": {**texts, **given},
                "spans": {n: s for n, s in spans.items() if n in texts.keys() - given},
            }
    columns = [column_of[name] for name in used]
    if not is_a_template:
        notes.append(
            f"In {counted(len(templates), 'row')}, placeholders were filled from {listed(map(repr, columns))}, and "
            'name positions. To keep the braces, use columns: {"subject": ""}.'
        )
    return [*columns, *(prefix + column for prefix in _CORRUPT_PREFIXES for column in columns)]


def _corrupt_values(whole: Json, column: str) -> list[Any]:
    values = (whole.get(prefix + column) for prefix in _CORRUPT_PREFIXES)
    return [value for value in values if value not in (None, "")]


def _filled(template: str, values: Mapping[str, Any], is_a_template: bool) -> tuple[str, dict[str, Span]]:
    """Return the text and where each value last stands in it. If a value is missing, the text is empty."""

    def literal(text: str) -> str:
        return re.sub(r"([{}])\1", r"\1", text) if is_a_template else text

    text, spans, done = "", {}, 0
    for start, end, name in placeholders_in(template, is_a_template):
        if name in values:
            if values[name] in (None, ""):
                return "", {}
            text += literal(template[done:start])
            spans[name] = len(text), len(text := text + str(values[name]))
            done = end
    return text + literal(template[done:]), spans
