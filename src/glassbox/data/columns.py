"""Turns records with their authors' column names into rows. A doubt is asked about, never guessed."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from glassbox.core.errors import GlassboxError, listed, suggest
from glassbox.core.schema import Json, parse
from glassbox.data.files import Table
from glassbox.data.rows import Row

_KNOWN = {
    "prompt": "prompt clean clean_prompt clean_prefix one_prefix_prefix prefix messages input_ids text input sentence",
    "corrupt": "corrupt corrupted corrupt_prompt corrupted_prompt patch_prefix counterfactual",
    "answer": "answer answers correct correct_answer clean_answer one_prefix_word_good target correct_idx answer_id",
    "wrong": "wrong wrongs incorrect wrong_answer incorrect_answer patch_answer one_prefix_word_bad "
    "incorrect_idx wrong_id",
    "label": "label class",
    "positions": "positions",
    "template": "template",
}
_LONGEST_CLASS = 200
_ID_COLUMN = re.compile(r"(_|^)(idx|ids?)$")
_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")

Numbers = Literal["text", "ids"]


def _plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def names_prompt(cells: Iterable[str], chosen: Mapping[str, str]) -> bool:
    wanted = [_plain(chosen["prompt"])] if "prompt" in chosen else _KNOWN["prompt"].split()
    return any(_plain(cell) in wanted for cell in cells)


def to_rows(table: Table, chosen: Mapping[str, str], numbers: Numbers | None, mark: Mapping[str, str]) -> list[Row]:
    """Return the rows, and add to the table's notes what was renamed and what was left out."""
    if not table.records:
        raise GlassboxError("bad_dataset", "The dataset has no rows. Give at least one, with a prompt.")
    names = list(dict.fromkeys(name for record in table.records for name in record))
    columns, marked = _match(names, chosen), {position: _column(names, name, "mark") for position, name in mark.items()}
    renamed = [f"'{name}' as {field}" for field, name in columns.items() if _plain(name) != field]
    if renamed:
        table.notes.append(f"Read {listed(renamed)}.")
    unused = [f"'{name}'" for name in names if name not in (*columns.values(), *marked.values())]
    if unused:
        table.notes.append(f"Not used: {listed(unused)}. Name a column in columns to use it, or in by to split by it.")
    records = [{field: record.get(name) for field, name in columns.items()} for record in table.records]
    if not table.typed:
        _type_cells(records, columns, numbers)
    for record, whole in zip(records, table.records, strict=True) if marked else ():
        places = {position: whole[name] for position, name in marked.items() if whole.get(name) not in (None, "")}
        record["positions"] = {**(record.get("positions") or {}), **places}
    others = [name for name in names if name not in columns.values()]
    for record, whole in zip(records, table.records, strict=True):
        record["columns"] = {name: whole[name] for name in others if _is_a_class(whole.get(name))} or None
    return [
        parse(Row, {field: value for field, value in record.items() if value is not None}, f"Row {n}", "bad_dataset")
        for n, record in enumerate(records)
    ]


def _is_a_class(cell: object) -> bool:
    """Say whether rows could be grouped by such a cell."""
    if isinstance(cell, str):
        return 0 < len(cell) <= _LONGEST_CLASS
    return isinstance(cell, int) or (isinstance(cell, float) and math.isfinite(cell))


def _column(names: Sequence[str], name: str, option: str) -> str:
    matching = [name] if name in names else [column for column in names if _plain(column) == _plain(name)]
    if matching:
        return matching[0]
    raise GlassboxError("bad_dataset", f"{option}: there is no column '{name}'. {suggest(name, names)}")


def _match(names: Sequence[str], chosen: Mapping[str, str]) -> dict[str, str]:
    columns = {}
    for field, name in chosen.items():
        if field not in _KNOWN:
            raise GlassboxError("bad_dataset", f"columns: '{field}' is not a field of a row. {suggest(field, _KNOWN)}")
        columns[field] = _column(names, name, "columns")
    for field, known in _KNOWN.items():
        free = [name for name in names if _plain(name) in known.split() and name not in columns.values()]
        matching = [name for name in free if _plain(name) == field] or free
        if field not in columns and len(matching) > 1:
            raise GlassboxError(
                "bad_dataset",
                f"Each of {listed(matching)} could be the {field}. "
                f"Choose with columns: {json.dumps({field: matching[0]})}.",
            )
        if field not in columns and matching:
            columns[field] = matching[0]
    if "prompt" not in columns:
        raise GlassboxError(
            "bad_dataset",
            f'No column holds the prompt among {listed(names)}. Name it with columns: {{"prompt": "..."}}.',
        )
    return columns


def _type_cells(records: list[Json], columns: Mapping[str, str], numbers: Numbers | None) -> None:
    """Give text cells their types. An empty cell is missing, a JSON list or object is itself, and all else is text."""
    for record in records:
        record.update({field: _structured(cell) for field, cell in record.items()})
        record["prompt"] = record["prompt"] or ""
    for field in ("answer", "wrong"):
        cells = [record[field] for record in records if record.get(field) is not None]
        if not cells or not all(isinstance(cell, str) and _NUMBER.fullmatch(cell) for cell in cells):
            continue
        meaning = numbers or ("ids" if _ID_COLUMN.search(_plain(columns[field])) else None)
        if meaning is None:
            raise GlassboxError(
                "bad_dataset",
                f"Column '{columns[field]}' holds only numbers, such as {cells[0]}. "
                'Say whether they are text or token ids, with numbers: "text" or "ids".',
            )
        for record in records if meaning == "ids" else ():
            record[field] = None if record[field] is None else int(record[field])


def _structured(cell: str | None) -> Any:
    if cell and cell[0] + cell[-1] in ("[]", "{}"):
        try:
            return json.loads(cell) or cell
        except (ValueError, RecursionError):
            return cell
    return cell or None
