"""Parses the cells of a table, and detects numbers that could be either text or token ids."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.core.tokenizer import Tokenizer
from glassbox.data.names import plain
from glassbox.data.rows import Row, members
from glassbox.data.table import Table

Numbers = Literal["text", "ids"]

_ID_COLUMN = re.compile(r"(_|^)(idx|ids?)$")
_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")
_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
_TUPLE = re.compile(rf"\((?:(?:{_STRING.pattern}), ?)+(?:{_STRING.pattern})?\)")
_WHOLE_FLOAT = re.compile(r"\s*-?[0-9]+\.0")
_SHOWN_IDS = 8
_SAY_WHICH = 'Say whether they are text or token ids, with numbers: "text" or numbers: "ids".'


def type_cells(records: Sequence[Json], columns: Mapping[str, str], numbers: Numbers | None) -> None:
    """Parse text cells in place: an empty cell is missing, a list or an object is decoded, and all else stays text."""
    for record in records:
        for field, cell in record.items():
            value = structured(cell) if isinstance(cell, str) else cell
            is_prompt = field in ("prompt", "corrupt")
            if isinstance(value, str) and _is_named_for_ids(columns[field]):
                value = value.removesuffix(".0")  # pandas writes a column that has a gap as floats.
            elif isinstance(value, str) and not is_prompt and _TUPLE.fullmatch(value):
                value = structured(f"[{value[1:-1]}]")
            is_text = (
                (numbers == "text" and _are_ids(value) and not (is_prompt and _is_named_for_ids(columns[field])))
                or (is_prompt and isinstance(value, list) and not all(isinstance(item, int | dict) for item in value))
                or (isinstance(value, dict) and field not in ("corrupt", "positions") and "str" not in value)
            )
            record[field] = cell if is_text else None if cell == "" else value
        record["prompt"] = record["prompt"] or ""
    for field in ("answer", "wrong"):
        cells = [record[field] for record in records if record.get(field) is not None]
        if not cells or not all(isinstance(cell, str) and _NUMBER.fullmatch(cell) for cell in cells):
            continue
        meaning = numbers or ("ids" if _is_named_for_ids(columns[field]) else None)
        if meaning is None:
            raise GlassboxError(
                "bad_dataset", f"Column '{columns[field]}' holds only numbers, such as {cells[0]}. {_SAY_WHICH}"
            )
        for record in records if meaning == "ids" else ():
            record[field] = None if record[field] is None else int(record[field])


def spell_answers(records: Sequence[Json], numbers: Numbers | None, notes: list[str]) -> None:
    """Turn answers that are booleans into text, and those that are numbers into what `numbers` says they are."""
    answers: list[Any] = [
        each for record in records for field in ("answer", "wrong") for each in members(record.get(field))
    ]
    floats = [each for each in answers if isinstance(each, float)]
    are_whole = all(each.is_integer() for each in floats)  # pandas writes whole numbers so, if their column has a gap.
    if floats and not (numbers == "text" or (numbers and are_whole)):
        remedy = _SAY_WHICH if are_whole else 'To score them as text, use numbers: "text".'
        raise GlassboxError("bad_dataset", f"Some answers are numbers, such as {floats[0]}. {remedy}")
    if floats and are_whole:
        notes.append(f"The answers are all whole numbers, so {floats[0]} was read as {int(floats[0])}.")
    if any(isinstance(each, bool) for each in answers):
        notes.append("Answers that are booleans were read as the words true and false.")
    if answers and all(isinstance(each, str) and _WHOLE_FLOAT.fullmatch(each) for each in answers):
        notes.append(f"The answers are scored with their decimal point, as in {answers[0]!r}.")

    def spelled(answer: Any) -> Any:
        if isinstance(answer, bool):
            return json.dumps(answer)
        answer = int(answer) if isinstance(answer, float) and are_whole else answer
        return str(answer) if numbers == "text" and isinstance(answer, int | float) else answer

    for record in records:
        for field in record.keys() & {"answer", "wrong"}:
            answer = record[field]
            record[field] = list(map(spelled, answer)) if isinstance(answer, list) else spelled(answer)


def require_unambiguous_ids(rows: Sequence[Row], table: Table, tokenizer: Tokenizer, size: int) -> None:
    """Raise if numbers could be text: an answer to a text prompt, or a list in a cell, which may be a list to sort.

    Numbers are certainly token ids in a column named for ids, and beside a prompt of ids.
    """
    texts = [row for row in rows if not _are_ids(row.prompt)]
    cells: dict[str, Sequence[Any]] = {
        "prompt": []
        if table.typed or _is_named_for_ids(table.columns.get("answer", ""))
        else [row.prompt for row in rows],
        "answer": [members(row.answer) for row in texts],
        "wrong": [members(row.wrong) for row in texts],
    }
    for field, column in table.columns.items():
        ids = next(filter(_are_ids, cells.get(field, ())), None)
        if ids and tokenizer.has_text and not _is_named_for_ids(column):
            known = [token for token in ids[:_SHOWN_IDS] if isinstance(token, int) and 0 <= token < size]
            spelling = ", ".join(f"{token} is {tokenizer.piece(token)!r}" for token in known) or "some are too large"
            raise GlassboxError("bad_dataset", f"'{column}' holds numbers. As token ids, {spelling}. {_SAY_WHICH}")


def structured(cell: str) -> Any:
    """Return the list or the object that a cell holds, as JSON, pandas or NumPy writes it, or else the text."""
    if cell[:1] + cell[-1:] not in ("[]", "{}"):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(cell) or cell
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python warns of a backslash that escapes nothing.
        # NumPy writes no commas between items, and Python would join texts that have none.
        if re.fullmatch(r"\[(?:[\s,]|np\.str_\(\))*\]", _STRING.sub("", cell)):
            return list(map(ast.literal_eval, _STRING.findall(cell))) or cell
        if re.fullmatch(r"\[\s*[0-9]+(?:\s+[0-9]+)+\]", cell):
            return list(map(int, cell[1:-1].split()))
        with_commas = re.sub(r"\}\s*\n \{", "}, {", cell)
        value = ast.literal_eval(with_commas)
        if repr(value) == with_commas and isinstance(value, list | dict):
            return json.loads(json.dumps(value))
    return cell


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _is_named_for_ids(column: str) -> bool:
    return bool(_ID_COLUMN.search(plain(column)))
