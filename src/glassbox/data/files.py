"""Reads a dataset file into plain records.

It detects the format, and reads JSON and JSON Lines in any common layout.
"""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from glassbox.core.errors import GlassboxError, listed
from glassbox.core.schema import Json
from glassbox.data.delimited import delimited_table
from glassbox.data.names import SUBJECT, WHOLE_LINE, Header, is_template
from glassbox.data.sheets import parquet_records, sheet_table
from glassbox.data.table import Table, numbered, refusal

MAX_BYTES = 200 * 10**6

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_FENCE = re.compile(r"\A\s*```\w*(\r?\n.*)```\s*\Z", re.DOTALL)
_OPENS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*[\[{"]|\[[\d,\s]+\]\s*$)', re.MULTILINE)


def read_table(path: Path, header: Header, encoding: str | None = None) -> Table:
    data, suffix = _bytes(path), path.suffix.lower()
    if (data.startswith(b"PAR1") and data.endswith(b"PAR1")) or suffix == ".parquet":
        return Table(parquet_records(path), typed=True)
    if data.startswith(b"PK\x03\x04"):
        return sheet_table(path, header)
    text = _FENCE.sub(r"\1", _decoded(path, data, encoding))
    may_be_json = suffix != ".csv" and header.chosen.get("prompt") != WHOLE_LINE
    if suffix in (".json", ".jsonl", ".ndjson") or (may_be_json and _OPENS_AS_JSON.match(text)):
        return Table(json_records(path, text, header), typed=True)
    return delimited_table(path, text, header)


def _bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise GlassboxError("bad_file", f"There is no file '{path}'. Paths start from the working folder.")
        if path.name.startswith("~$"):
            raise refusal(path, f"it is the lock that Excel keeps beside an open workbook. Use '{path.name[2:]}'.")
        if path.stat().st_size > MAX_BYTES:
            raise refusal(path, f"it is over {MAX_BYTES // 10**6} MB. Use a sample of its rows.")
        return path.read_bytes()
    except OSError as error:
        raise refusal(path, f"{error.strerror}. Check its path and its permissions.") from None


def _decoded(path: Path, data: bytes, encoding: str | None) -> str:
    """Decode by the byte-order mark, or else by `encoding`, or else as UTF-8."""
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), encoding or "utf-8")
    if encoding == "utf-8" and b"\0" in data[:4]:
        raise refusal(
            path, 'it is not text, or is UTF-16 without a byte-order mark, which needs encoding: "utf-16-le" or -be.'
        )
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise refusal(
            path,
            f"line {line} is not {encoding}. Save the file as UTF-8, or name its encoding. Excel usually writes "
            'encoding: "cp1252", or for other languages one such as cp1250, cp1251 or gbk.',
        ) from None
    except (LookupError, ValueError):
        raise refusal(path, f"there is no encoding '{encoding}'. Use one such as utf-8, cp1252 or gbk.") from None


def json_records(path: Path, text: str, header: Header) -> list[Json]:
    """Read JSON Lines, or one value that holds all the rows, whatever the file is called."""
    values = _values(path, text)
    if len(values) == 1 and isinstance(values[0], dict):
        values = _rows_in(path, values[0], header)
    elif len(values) == 1 and isinstance(values[0], list) and not _is_one_prompt(values[0]):
        values = values[0]
    return [_record(path, number, value) for number, value in enumerate(values)]


def _values(path: Path, text: str) -> list[Any]:
    values = []
    decoder, at = json.JSONDecoder(), 0
    try:
        while (at := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
            value, at = decoder.raw_decode(text, at)
            values.append(value)
    except json.JSONDecodeError as error:
        raise refusal(path, f"line {error.lineno} is not JSON ({error.msg}). Fix or remove it.") from None
    except (RecursionError, ValueError):
        raise refusal(path, "it is nested too deeply or holds an endless number. Give one flat object a row.") from None
    return values


def _record(path: Path, number: int, value: Any) -> Json:
    if isinstance(value, dict):
        return value
    if isinstance(value, str) or _is_one_prompt(value):
        return {"prompt": value}
    if isinstance(value, list):
        return numbered(value)
    raise refusal(path, f'row {number} is not an object, list or text. Write each row as {{"prompt": ...}}.')


def _is_one_prompt(value: Any) -> bool:
    """Return whether a value is a list of token ids, or a chat."""
    if not (isinstance(value, list) and value):
        return False
    are_messages = all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in value)
    return are_messages or all(type(item) is int for item in value)


def _rows_in(path: Path, whole: Json, header: Header) -> list[Any]:
    """Return the rows that a file's only object holds. If it holds none, it is one itself."""
    names, data = whole.get("columns"), whole.get("data")
    if isinstance(names, list) and isinstance(data, list) and all(isinstance(row, list) for row in data):
        return [dict(zip(map(str, names), row, strict=False)) for row in data]  # This is pandas's "split".

    if whole and all(key.isdecimal() for key in whole):  # pandas writes its index as the keys.
        return list(whole.values())

    def is_a_row(value: Any) -> bool:
        return isinstance(value, dict) and header.index_among([list(value)]) == 0

    lists = [name for name, child in whole.items() if isinstance(child, list) and child and isinstance(child[0], dict)]
    of_rows = [name for name in lists if is_a_row(whole[name][0])]
    templates = {name: value for name, value in whole.items() if is_template(value)}
    if templates and len(lists) == 1 and not of_rows and SUBJECT not in whole:
        return [templates | row if isinstance(row, dict) else row for row in whole[lists[0]]]
    prompts = None if of_rows else next((value for name, value in whole.items() if is_a_row({name: value})), None)
    if isinstance(prompts, dict) and all(isinstance(column, dict) for column in whole.values()):
        return [{name: column.get(key) for name, column in whole.items()} for key in prompts]
    if isinstance(prompts, list) and prompts and not isinstance(prompts[0], dict | int):
        return _by_columns(path, whole, len(prompts))
    if isinstance(prompts, str) or _is_one_prompt(prompts):
        return [whole]
    if len(lists := of_rows or lists) > 1:
        raise refusal(path, f"it holds several lists of rows: {listed(lists)}. Save the one that you mean alone.")
    if lists:
        return list(whole[lists[0]])
    return list(whole.values()) if all(map(is_a_row, whole.values())) else [whole]


def _by_columns(path: Path, whole: Json, count: int) -> list[Json]:
    columns = {name: column for name, column in whole.items() if isinstance(column, list)}
    for name, column in columns.items():
        if len(column) != count:
            raise refusal(path, f"'{name}' has {len(column)} items for {count} prompts. Give it one for each.")
    shared = {name: value for name, value in whole.items() if name not in columns}
    return [shared | {name: column[row] for name, column in columns.items()} for row in range(count)]
