"""Matches a table's columns to the fields of a row. If that is ambiguous, it asks the user instead of guessing."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from glassbox.core.errors import GlassboxError, listed, suggest
from glassbox.core.schema import Json
from glassbox.core.text import counted
from glassbox.data.names import FURTHER, SENTENCES, SUBJECT_NAMES, USUAL, WHOLE_LINE, is_known, is_template, plain

_BY_NUMBER = ("prompt", "answer", "wrong")
_NUMBERED = 'columns: {"prompt": "#1", "answer": "#2"}'
_PAIRS = 'columns: {"prompt": "", "answer": "GOOD", "wrong": "BAD"}'
_PARTS_OF_A_PROMPT = (("instruction", "input"), ("context", "question"))
_LOOSE_NAMES = ("attribute", "output", "completion", "continuation", "response")
"""Column names that, beside a label, usually do not mean the answer."""
_LONGEST_ANSWER = 200
_MAX_WORDS = 2
"""Without a header, a cell of more words than this could be a second prompt."""


def column_named(names: Sequence[str], name: str, option: str) -> str:
    matching = [name] if name in names else [column for column in names if plain(column) == plain(name)]
    if matching:
        return matching[0]
    raise GlassboxError("bad_dataset", f"{option}: there is no column '{name}'. {suggest(name, names)}")


def columns_of_fields(names: Sequence[str], chosen: Mapping[str, str], records: Sequence[Json]) -> dict[str, str]:
    """Return each field's column. A field that is `chosen` as "" gets none, and whole sentences have no prompt."""
    for field in chosen.keys() - USUAL.keys():
        raise GlassboxError("bad_dataset", f"columns: '{field}' is not a field of a row. {suggest(field, USUAL)}")
    columns = {field: column_named(names, name, "columns") for field, name in chosen.items() if name}
    records = [record for record in records if record]
    if chosen.get("prompt") == "":
        columns = _sentence_columns(names) | columns | {"prompt": ""}
        if not columns.keys() >= SENTENCES.keys():
            raise GlassboxError("bad_dataset", f"Without a prompt, name both sentences' columns, as in {_PAIRS}.")
    if "prompt" not in columns and names[:1] in (["#1"], [WHOLE_LINE]):
        return _by_number(names, records) | columns

    # The prompt may be inside an object, and the other fields then stand beside it.
    for parent in dict.fromkeys(["", *map(_parent, names)]):
        if "prompt" not in columns and (prompt := _known("prompt", _inside(parent, names, columns), records)):
            columns["prompt"] = prompt
    if "prompt" not in columns and len(sentences := _sentence_columns(names)) == len(SENTENCES):
        columns = sentences | columns | {"prompt": ""}
    if "prompt" not in columns:
        raise _no_prompt(names, records[0] if records else {})
    for parent in dict.fromkeys([_parent(columns["prompt"]), ""]):
        for field in USUAL:
            if field not in columns and field not in chosen:
                name = _known(field, _inside(parent, names, columns), records, has_answers="answer" in columns)
                columns |= {field: name} if name else {}
    return columns


def _sentence_columns(names: Sequence[str]) -> dict[str, str]:
    return {field: name for field, known in SENTENCES.items() for name in names if plain(name) in known}


def _parent(name: str) -> str:
    return name[: name.rfind(".") + 1]


def _inside(parent: str, names: Sequence[str], columns: Mapping[str, str]) -> dict[str, str]:
    """Return the free columns of an object, each with its plain name there."""
    taken = {part for name in columns.values() for part in (name, name.removesuffix(".str"), *name.split("+"))}
    return {name: plain(name.removeprefix(parent)) for name in names if name.startswith(parent) and name not in taken}


def _known(field: str, spellings: Mapping[str, str], records: Sequence[Json], has_answers: bool = False) -> str | None:
    """Return the column that has one of a field's names."""
    usual = [name for name, spelling in spellings.items() if spelling in USUAL[field].split()]
    matching = [name for name in usual if spellings[name] == field] or usual
    if field == "prompt" and all(spellings[name] == "input" for name in matching):
        whole = _with_parts(spellings, records)
        matching = [whole] if whole else matching
    if len(matching) > 1:
        raise GlassboxError(
            "bad_dataset",
            f"Each of {listed(matching)} could be the {field}. Choose with {_option(field, matching[0])}.",
        )
    if matching or (field == "wrong" and not has_answers):
        return next(iter(matching), None)
    has_labels = "label" in spellings.values()
    further = (known for known in FURTHER.get(field, "").split() if not (has_labels and known in _LOOSE_NAMES))
    named = (name for known in further for name, spelling in spellings.items() if spelling == known)
    return next((name for name in named if all(_fits(field, record.get(name)) for record in records)), None)


def _with_parts(spellings: Mapping[str, str], records: Sequence[Json]) -> str | None:
    """Raise if two columns are parts of one prompt and a non-empty one would be dropped."""
    name_of = {spelling: name for name, spelling in spellings.items()}
    for parts in _PARTS_OF_A_PROMPT:
        filled = [name_of[part] for part in parts if part in name_of and any(row.get(name_of[part]) for row in records)]
        if len(filled) > 1:
            raise GlassboxError(
                "bad_dataset",
                f"{listed(filled)} may each be a part of the prompt. Join them with "
                f"{_option('prompt', '+'.join(filled))}, or name one alone.",
            )
        if filled and name_of.keys() >= set(parts):
            return filled[0]
    return None


def _fits(field: str, cell: Any) -> bool:
    """Return whether a cell could be this field. A column with one of the `FURTHER` names might hold anything."""
    if field == "label":
        return not isinstance(cell, list | dict)
    if field not in ("answer", "wrong"):
        return True
    cell = cell.get("str") if isinstance(cell, dict) else cell
    members = cell if isinstance(cell, list) else [cell]
    return all(
        isinstance(each, int) or (isinstance(each, str) and 0 < len(each) <= _LONGEST_ANSWER) for each in members
    )


def _option(field: str, name: str) -> str:
    return f"columns: {json.dumps({field: name}, ensure_ascii=False)}"


def _no_prompt(names: Sequence[str], first: Json) -> GlassboxError:
    unknown = [name for name in names if not is_known(name)]
    if template := next((name for name in names if is_template(first.get(name))), None):
        others = [name for name in unknown if name != template and plain(name) not in SUBJECT_NAMES]
        columns = {"prompt": f"{template}.0" if isinstance(first[template], list) else template}
        columns |= {"answer": others[0]} if len(others) == 1 else {}
        option = f"columns: {json.dumps(columns, ensure_ascii=False)}"
        return GlassboxError("bad_dataset", f"No column holds the prompt. To fill it from '{template}', use {option}.")
    longest = max(unknown, key=lambda name: len(str(first.get(name))), default="...")
    remedies = [
        f"If those are names, give the prompt's with {_option('prompt', longest)}.",
        'To fill one prompt from the columns, use prompt_template: "Some text with {COLUMN}".',
        f"To compare two whole sentences, use {_PAIRS}.",
    ]
    if not any(map(is_known, names)):
        numbered = _NUMBERED if len(names) > 1 else _option("prompt", "#1")
        remedies.insert(0, f"If those are a table's first row, number its columns, as in {numbered}.")
    return GlassboxError("bad_dataset", f"No column holds the prompt among {listed(names)}. {' '.join(remedies)}")


def _by_number(names: Sequence[str], records: Sequence[Json]) -> dict[str, str]:
    """Treat unnamed columns as the prompt, the answer and the wrong answer, if the last two are short."""
    filled = [name for name in names if any(record.get(name) not in (None, "") for record in records)]
    are_short = all(_is_short(record.get(name), record.get(filled[0])) for record in records for name in filled[1:])
    are_indices = len(filled) > 1 and all(str(record.get(filled[0])).isdecimal() for record in records)
    if not filled or len(filled) > len(_BY_NUMBER) or not are_short or are_indices:
        raise GlassboxError(
            "bad_dataset",
            f"The {counted(len(filled), 'column')} have no names, and may be prompts or answers. Say which, as in "
            f"{_NUMBERED}, or with corrupt in the place of answer.",
        )
    return dict(zip(_BY_NUMBER, filled, strict=False))


def _is_short(cell: Any, prompt: Any) -> bool:
    """Return whether a cell is short. Length matters too, since a sentence in a script without spaces is one word."""
    if not isinstance(cell, str):
        return True
    is_as_long = not cell.isascii() and " " not in str(prompt) and len(cell) >= len(str(prompt)) - 1
    return len(cell.split()) <= _MAX_WORDS and not is_as_long
