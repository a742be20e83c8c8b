"""Gives cells their types, and says where a number may be either a text or a token id."""

import ast
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.core.tokenizer import IDS_IN_DOUBT, Tokenizer
from glassbox.data.names import plain
from glassbox.data.rows import Row

Numbers = Literal["text", "ids"]

_ID_COLUMN = re.compile(r"(_|^)(idx|ids?)$")
_NUMBER = re.compile(r"0|[1-9][0-9]{0,8}")
_STRING = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
_TUPLE = re.compile(rf"\((?:(?:{_STRING.pattern}), ?)+(?:{_STRING.pattern})?\)")
_SHOWN_IDS = 8


def type_cells(records: Sequence[Json], columns: Mapping[str, str], numbers: Numbers | None) -> None:
    """Give text cells their types. An empty cell is missing, a list or an object is itself, and all else is text."""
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
                "bad_dataset",
                f"Column '{columns[field]}' holds only numbers, such as {cells[0]}. "
                'Say whether they are text or token ids, with numbers: "text" or numbers: "ids".',
            )
        for record in records if meaning == "ids" else ():
            record[field] = None if record[field] is None else int(record[field])


def spell_numbers(records: Sequence[Json]) -> None:
    """Turn the answers that are numbers into text."""

    def spelled(answer: Any) -> Any:
        return str(answer) if type(answer) in (int, float) else answer

    for record in records:
        for field in record.keys() & {"answer", "wrong"}:
            answer = record[field]
            record[field] = list(map(spelled, answer)) if isinstance(answer, list) else spelled(answer)


def ids_in_doubt(rows: Sequence[Row], typed: bool, tokenizer: Tokenizer, size: int) -> list[str]:
    """Show what the first ids spell that stand beside a text. Among prompts of ids, other ids are no surprise."""
    texts = [row for row in rows if not _are_ids(row.prompt)]
    beside_text = [
        [answer] if isinstance(answer, int) else answer for row in texts for answer in (row.answer, row.wrong)
    ]
    # In a table, a list to be sorted looks just like a prompt of ids.
    in_cells = [] if typed else [row.prompt for row in rows]
    for ids in (*in_cells, *beside_text):
        if tokenizer.has_text and isinstance(ids, list) and _are_ids(ids):
            known = [token for token in ids[:_SHOWN_IDS] if isinstance(token, int) and 0 <= token < size]
            spelling = ", ".join(f"{token} is {tokenizer.piece(token)!r}" for token in known) or "some are too large"
            return [f"Numbers were read as token ids, though they may be text: {spelling}. {IDS_IN_DOUBT}"]
    return []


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
