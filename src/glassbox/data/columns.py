"""Converts a table's records, with whatever column names they have, to rows."""

import math
from collections.abc import Mapping, Sequence

from glassbox.core.errors import GlassboxError, listed
from glassbox.core.schema import Json, parse
from glassbox.core.text import has_half_a_character
from glassbox.data import layouts
from glassbox.data.cells import Numbers, spell_answers, structured, type_cells
from glassbox.data.choices import ask_choices, choice_columns, picked_choices
from glassbox.data.layouts import LayoutOptions, fill_placeholders, require_columns, subject_column
from glassbox.data.matching import column_named, columns_of_fields
from glassbox.data.names import SUBJECT, WHOLE_LINE, plain
from glassbox.data.rows import Row
from glassbox.data.table import Table

_LONGEST_CLASS = 200
_MAX_DEPTH = 4
_TEMPLATE_COLUMN = "prompt_template"


def to_rows(
    table: Table,
    chosen: Mapping[str, str],
    numbers: Numbers | None,
    mark: Mapping[str, str],
    layout: LayoutOptions | None = None,
) -> list[Row]:
    """Return the rows, and note in the table which columns were renamed or unused.

    A record with a lone surrogate becomes a row with an empty prompt, which is later set aside.
    """
    if not table.records:
        raise GlassboxError("bad_dataset", "The dataset has no rows. Give at least one, with a prompt.")
    wanted = [*chosen.values(), *mark.values()]
    wholes = [{} if has_half_a_character(record) else _flat(record, wanted) for record in table.records]
    if not any(wholes) and any(table.records):
        return [Row(prompt="")] * len(wholes)
    layout = layout or LayoutOptions()
    of_fields = {field: name for field, name in chosen.items() if field not in (SUBJECT, "choices")}
    if layout.prompt_template:
        wholes = [whole and whole | {_TEMPLATE_COLUMN: layout.prompt_template} for whole in wholes]
        of_fields["prompt"] = _TEMPLATE_COLUMN
    names = list(dict.fromkeys(name for whole in wholes for name in whole))
    table.columns = columns = columns_of_fields([*names, *_join_columns(wholes, names, of_fields)], of_fields, wholes)
    marked = {position: column_named(names, name, "mark") for position, name in mark.items()}

    records = [{field: whole.get(name) for field, name in columns.items()} for whole in wholes]
    used = _read_cells(records, wholes, names, table, chosen, numbers, layout)
    table.notes += _notes(names, columns, [*"+".join(columns.values()).split("+"), *marked.values(), *used])

    others = [name for name in names if name not in columns.values()]
    rows = []
    for number, (record, whole) in enumerate(zip(records, wholes, strict=True)):
        places = {position: whole[name] for position, name in marked.items() if whole.get(name) not in (None, "")}
        if places and isinstance(own := record.get("positions") or {}, dict):
            spans = record.get("spans") or {}
            record["spans"] = {name: span for name, span in spans.items() if places.get(name, own[name]) == own[name]}
            record["positions"] = own | places
        record["columns"] = {name: whole[name] for name in others if _is_a_class(whole.get(name))} or None
        given = {field: value for field, value in record.items() if value is not None}
        is_broken = not whole or has_half_a_character(given)
        rows.append(Row(prompt="") if is_broken else parse(Row, given, f"Row {number}", "bad_dataset"))
    return rows


def _read_cells(
    records: Sequence[Json],
    wholes: Sequence[Json],
    names: Sequence[str],
    table: Table,
    chosen: Mapping[str, str],
    numbers: Numbers | None,
    layout: LayoutOptions,
) -> list[str]:
    """Turn each record's cells into a row's fields, in place. Return the further columns that this used."""
    columns, notes = table.columns, table.notes
    free = [name for name in names if name not in columns.values()]
    of_choices = choice_columns(free, chosen.get("choices"))
    choices = picked_choices(records, wholes, of_choices, layout.choices, layout.choice_key)
    for record in records if choices else ():
        record |= dict.fromkeys(record.keys() & {"answer", "wrong"})
    if not columns["prompt"]:
        layouts.split_sentence_pairs(records, notes)
        return []
    if not table.typed:
        type_cells(records, columns, numbers)
    for record in records:  # CounterFact keeps an answer's text in an object.
        record |= {field: cell["str"] for field, cell in record.items() if isinstance(cell, dict) and "str" in cell}
    spell_answers(records, numbers, notes)
    layouts.split_answers(records, columns, layout.separator, notes)

    subject = subject_column(names, columns["prompt"], chosen.get(SUBJECT))
    # A template that the user gives may name any column, even the answer's.
    fillers = [name for name in names if name != _TEMPLATE_COLUMN] if layout.prompt_template else free
    column_of = {spelling: name for name in fillers for spelling in (plain(name), name) if spelling != SUBJECT}
    column_of |= {SUBJECT: subject} if subject else {}
    if layout.prompt_template:
        require_columns(layout.prompt_template, column_of)
    fills = layout.prompt_template or chosen.get(SUBJECT) != ""
    used = fill_placeholders(records, wholes, column_of, bool(layout.prompt_template), notes) if fills else []
    originals = [record["prompt"] for record in records]
    for record, picked in zip(records, choices or (), strict=False):
        if picked:
            ask_choices(record, *picked, layout.choices)
    if layout.choices != "letters":
        layouts.cut_at_blanks(records, layout.blank, bool(choices), notes)
    for record, original in zip(records, originals, strict=True):
        record["original"] = None if record["prompt"] == original else original
    return [*used, *(of_choices if choices else ())]


def _flat(record: Json, wanted: Sequence[str]) -> Json:
    """Add the fields of nested objects, under names with dots. A list's item is added only if it is `wanted`."""
    flat = dict(record)
    inner = {name: value for name, value in record.items() if plain(name) not in ("positions", "corrupt")}
    for _ in range(_MAX_DEPTH):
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
    """Return whether rows could be grouped by such a cell."""
    if isinstance(cell, str):
        return 0 < len(cell) <= _LONGEST_CLASS
    return isinstance(cell, int) or (isinstance(cell, float) and math.isfinite(cell))


def _notes(names: Sequence[str], columns: Mapping[str, str], used: Sequence[str]) -> list[str]:
    notes = []
    renamed = [f"'{name}' as {field}" for field, name in columns.items() if name and plain(name) != field]
    if columns["prompt"] == WHOLE_LINE:
        notes.append("No line names the columns, so each line is one prompt.")
    elif renamed:
        headerless = "No line names the columns, so they go by number. " if columns["prompt"].startswith("#") else ""
        notes.append(f"{headerless}Read {listed(renamed)}.")
    parents = {name.rpartition(".")[0] for name in names}
    unused = [f"'{name}'" for name in names if name not in parents and {name, name.partition(".")[0]}.isdisjoint(used)]
    if unused:
        notes.append(
            f"Not part of any prompt or answer: {listed(unused)}. To use one, name it in columns, by or target."
        )
    return notes
