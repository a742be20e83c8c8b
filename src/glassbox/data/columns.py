"""Turns records with their authors' column names into rows."""

import math
from collections.abc import Mapping, Sequence

from glassbox.core.errors import GlassboxError, listed
from glassbox.core.schema import Json, parse
from glassbox.core.text import has_half_a_character
from glassbox.data.cells import Numbers, spell_numbers, structured, type_cells
from glassbox.data.matching import column_named, columns_of_fields
from glassbox.data.names import WHOLE_LINE, plain
from glassbox.data.rows import Row
from glassbox.data.subjects import fill_subjects, subject_column
from glassbox.data.table import Table

_LONGEST_CLASS = 200
_DEEPEST = 4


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
    of_fields = {field: name for field, name in chosen.items() if field != "subject"}
    columns = columns_of_fields([*names, *_join_columns(wholes, names, of_fields)], of_fields, wholes)
    marked = {position: column_named(names, name, "mark") for position, name in mark.items()}

    records = [{field: whole.get(name) for field, name in columns.items()} for whole in wholes]
    if not table.typed:
        type_cells(records, columns, numbers)
    for record in records:  # CounterFact keeps an answer's text in an object.
        record |= {field: cell["str"] for field, cell in record.items() if isinstance(cell, dict) and "str" in cell}
    if numbers == "text":
        spell_numbers(records)
    subject = subject_column(names, columns["prompt"], chosen.get("subject"))
    marked = fill_subjects(records, wholes, subject, table.notes) | marked
    table.notes += _notes(names, columns, [*"+".join(columns.values()).split("+"), *marked.values()])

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


def _join_columns(wholes: Sequence[Json], names: Sequence[str], chosen: Mapping[str, str]) -> list[str]:
    """Add the columns that `columns` spells as a+b, with a line for each part, and return their names."""
    joined = [name for name in chosen.values() if "+" in name and name not in names]
    for name in joined:
        parts = [column_named(names, part, "columns") for part in name.split("+")]
        for whole in filter(None, wholes):
            whole[name] = "\n".join(str(whole[part]) for part in parts if whole.get(part) not in (None, ""))
    return joined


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
