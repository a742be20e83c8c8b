"""Turns records with their authors' column names into rows. A doubt is asked about, never guessed."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from glassbox.core.errors import GlassboxError, listed, suggest
from glassbox.core.schema import Json, parse
from glassbox.core.text import counted, has_half_a_character
from glassbox.data.cells import Numbers, spell_numbers, structured, type_cells
from glassbox.data.names import FURTHER, USUAL, WHOLE_LINE, plain
from glassbox.data.rows import Row
from glassbox.data.table import Table

_LONGEST_CLASS = 200
_DEEPEST = 4
_PLACEHOLDER = re.compile(r"\{(subject)?\}")
_BY_NUMBER = ("prompt", "answer", "wrong")
_LONGEST_ANSWER = 2
"""Without a header, a cell of more words than this may as well be a second prompt."""


def to_rows(table: Table, chosen: Mapping[str, str], numbers: Numbers | None, mark: Mapping[str, str]) -> list[Row]:
    """Return the rows, and add to the table's notes what was renamed and what was left out.

    A record that holds half a character gives a row with an empty prompt, which is then set aside.
    """
    if not table.records:
        raise GlassboxError("bad_dataset", "The dataset has no rows. Give at least one, with a prompt.")
    wanted = [*chosen.values(), *mark.values()]
    wholes = [{} if has_half_a_character(record) else _flat(record, wanted) for record in table.records]
    if not any(wholes) and any(table.records):
        return [Row(prompt="")] * len(wholes)
    names = list(dict.fromkeys(name for whole in wholes for name in whole))
    columns = _match(names, chosen, wholes)
    marked = {position: _column(names, name, "mark") for position, name in mark.items()}

    records = [{field: whole.get(name) for field, name in columns.items()} for whole in wholes]
    if not table.typed:
        type_cells(records, columns, numbers)
    elif numbers == "text":
        spell_numbers(records)
    subject = _subject_column(names, columns["prompt"])
    marked = _fill_subjects(records, wholes, subject, table.notes) | marked
    table.notes += _notes(names, columns, [*columns.values(), *marked.values()])

    others = [name for name in names if name not in columns.values()]
    rows = []
    for number, (record, whole) in enumerate(zip(records, wholes, strict=True)):
        places = {position: whole[name] for position, name in marked.items() if whole.get(name) not in (None, "")}
        if places and isinstance(record.get("positions") or {}, dict):
            record["positions"] = {**(record.get("positions") or {}), **places}
        record["columns"] = {name: whole[name] for name in others if _is_a_class(whole.get(name))} or None
        given = {field: value for field, value in record.items() if value is not None}
        is_broken = not whole or has_half_a_character(given)
        rows.append(Row(prompt="") if is_broken else parse(Row, given, f"Row {number}", "bad_dataset"))
    return rows


def _flat(record: Json, wanted: Sequence[str]) -> Json:
    """Add the fields of nested objects, under names with dots. A list's item is added only if it is `wanted`."""
    flat = dict(record)
    inner = {name: value for name, value in record.items() if plain(name) not in ("positions", "corrupt")}
    for _ in range(_DEEPEST):
        parents, inner = inner, {}
        for name, value in parents.items():
            is_wanted = any(each.startswith(f"{name}.") for each in wanted)
            value = structured(value) if is_wanted and isinstance(value, str) else value
            value = dict(enumerate(value)) if is_wanted and isinstance(value, list) else value
            if isinstance(value, dict):
                inner |= {f"{name}.{key}": child for key, child in value.items()}
        flat |= {name: value for name, value in inner.items() if name not in flat}
    return flat


def _is_a_class(cell: object) -> bool:
    """Say whether rows could be grouped by such a cell."""
    if isinstance(cell, str):
        return 0 < len(cell) <= _LONGEST_CLASS
    return isinstance(cell, int) or (isinstance(cell, float) and math.isfinite(cell))


def _notes(names: Sequence[str], columns: Mapping[str, str], used: Sequence[str]) -> list[str]:
    notes = []
    renamed = [f"'{name}' as {field}" for field, name in columns.items() if plain(name) != field]
    if columns["prompt"] == WHOLE_LINE:
        notes.append("No line names the columns, so each line is one prompt.")
    elif renamed:
        headerless = "No line names the columns, so they go by number. " if columns["prompt"].startswith("#") else ""
        notes.append(f"{headerless}Read {listed(renamed)}.")
    parents = {name.rpartition(".")[0] for name in names}
    unused = [f"'{name}'" for name in names if name not in parents and {name, name.partition(".")[0]}.isdisjoint(used)]
    if unused:
        notes.append(f"Not used: {listed(unused)}. Name a column in columns to use it, or in by to split by it.")
    return notes


# Which column holds which field


def _column(names: Sequence[str], name: str, option: str) -> str:
    matching = [name] if name in names else [column for column in names if plain(column) == plain(name)]
    if matching:
        return matching[0]
    raise GlassboxError("bad_dataset", f"{option}: there is no column '{name}'. {suggest(name, names)}")


def _match(names: Sequence[str], chosen: Mapping[str, str], records: Sequence[Json]) -> dict[str, str]:
    columns = {}
    for field, name in chosen.items():
        if field not in USUAL:
            raise GlassboxError("bad_dataset", f"columns: '{field}' is not a field of a row. {suggest(field, USUAL)}")
        columns[field] = _column(names, name, "columns")
    if "prompt" not in columns and names[:1] in (["#1"], [WHOLE_LINE]):
        return _by_number(names, records) | columns

    # The fields stand beside the prompt, which may be inside an object.
    parents = list(dict.fromkeys(["", *(name[: name.rfind(".") + 1] for name in names)]))
    if "prompt" in columns:
        parents = list(dict.fromkeys([columns["prompt"][: columns["prompt"].rfind(".") + 1], ""]))
    for parent in parents:
        for field in (field for field in USUAL if field not in columns):
            free = [name for name in names if name.startswith(parent) and name not in columns.values()]
            known = _known(field, {name: plain(name.removeprefix(parent)) for name in free}, records)
            if known is not None:
                columns[field] = known
            elif field == "prompt":
                break
        if "prompt" in columns and "prompt" not in chosen:
            break
    if "prompt" not in columns:
        raise GlassboxError(
            "bad_dataset",
            f"No column holds the prompt among {listed(names)}. Name it with columns: "
            f"{json.dumps({'prompt': next(iter(names), '...')}, ensure_ascii=False)}. If those are no names but the "
            'first row, number the columns, as in columns: {"prompt": "#1", "answer": "#2"}.',
        )
    return columns


def _known(field: str, spellings: Mapping[str, str], records: Sequence[Json]) -> str | None:
    """Return the column that has one of a field's names. CounterFact keeps an answer's text under `str`."""
    spellings = {
        name: spelling.removesuffix(".str") for name, spelling in spellings.items() if f"{name}.str" not in spellings
    }
    usual = [name for name, spelling in spellings.items() if spelling in USUAL[field].split()]
    further = [name for known in FURTHER.get(field, "").split() for name in spellings if spellings[name] == known]
    matching = [name for name in usual if spellings[name] == field] or usual
    if field == "prompt" and [spellings[name] for name in matching] == ["input"]:
        # Beside an instruction, an input is only what some rows add to it.
        lacking = [not record.get(matching[0]) for record in records if record]
        if further and any(lacking):
            matching = further[:1] if all(lacking) else [*matching, further[0]]
    if len(matching) > 1:
        choice = json.dumps({field: matching[0]}, ensure_ascii=False)
        raise GlassboxError(
            "bad_dataset", f"Each of {listed(matching)} could be the {field}. Choose with columns: {choice}."
        )
    return next(iter(matching or further), None)


def _by_number(names: Sequence[str], records: Sequence[Json]) -> dict[str, str]:
    """Take columns without names for the prompt, the answer and the wrong answer, if the last two are short."""
    filled = [name for name in names if any(record.get(name) not in (None, "") for record in records)]
    cells = (record.get(name) for record in records for name in filled[1:])
    are_short = all(len(cell.split()) <= _LONGEST_ANSWER for cell in cells if isinstance(cell, str))
    are_indices = bool(filled) and all(str(record.get(filled[0])).isdecimal() for record in records)
    if not filled or len(filled) > len(_BY_NUMBER) or not are_short or (are_indices and len(filled) > 1):
        raise GlassboxError(
            "bad_dataset",
            f"The {counted(len(filled), 'column')} have no names, and may be prompts or answers. Say which, as in "
            'columns: {"prompt": "#1", "answer": "#2"}, or with corrupt in the place of answer.',
        )
    return dict(zip(_BY_NUMBER, filled, strict=False))


# Placeholders


def _subject_column(names: Sequence[str], prompt: str) -> str | None:
    beside = prompt[: prompt.rfind(".") + 1]
    return next((name for name in names if plain(name) in (plain(f"{beside}subject"), "subject")), None)


def _fill_subjects(
    records: Sequence[Json], wholes: Sequence[Json], column: str | None, notes: list[str]
) -> dict[str, str]:
    """Put each row's subject in the place of {}. If any was, return the position that then marks it."""

    def has_placeholder(prompt: Any) -> bool:
        return isinstance(prompt, str) and bool(_PLACEHOLDER.search(prompt))

    if column is None:
        if all(has_placeholder(record["prompt"]) for record in records):
            notes.append("Every prompt holds {}, which is run as it stands. A column called subject would fill it.")
        return {}
    count = 0
    for record, whole in zip(records, wholes, strict=True):
        subject = whole.get(column)
        if has_placeholder(record["prompt"]) and isinstance(subject, str) and subject:
            count += 1
            for field in (field for field in ("prompt", "corrupt") if has_placeholder(record.get(field))):
                record[field] = subject.join(_PLACEHOLDER.split(record[field])[::2])
    if not count:
        return {}
    notes.append(f"In {counted(count, 'row')}, '{column}' was put in the place of {{}}, and is the position subject.")
    return {"subject": column}
