"""Reads files, as people save them, into plain records.

It knows the file formats, and nothing of what the columns mean.
"""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.data.sheets import parquet_records, refusal, sheet_lines

MOST_BYTES = 200 * 10**6

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SEPARATORS = ",\t;|"
_TITLE_LINES = 30
_FENCE = re.compile(r"\A\s*```\w*(\r?\n.*)```\s*\Z", re.DOTALL)

IsHeader = Callable[[Sequence[str]], bool]


@dataclass
class Table:
    records: list[Json]
    typed: bool
    """This is false where every cell is text, as in CSV."""
    notes: list[str] = field(default_factory=list)


def read_table(path: Path, is_header: IsHeader) -> Table:
    """Read a file. `is_header` tells column names from other cells, so that title lines can be passed over."""
    notes: list[str] = []
    data = _bytes(path)
    if (data.startswith(b"PAR1") and data.endswith(b"PAR1")) or path.suffix.lower() == ".parquet":
        return Table(parquet_records(path), True, notes)
    if data.startswith(b"PK\x03\x04"):
        return Table(
            _records(path, enumerate(sheet_lines(path, is_header, notes), 1), "Name every column."), False, notes
        )
    text = _FENCE.sub(r"\1", _text(path, data, notes))
    first_character = text.lstrip()[:1]
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or (
        first_character in ("{", "[") and path.suffix.lower() != ".csv"
    ):
        return Table(_json_records(path, text), True, notes)
    return Table(_csv_records(path, text, is_header, notes), False, notes)


def _bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise GlassboxError("bad_file", f"There is no file '{path}'. Paths start from the working folder.")
        if path.stat().st_size > MOST_BYTES:
            raise refusal(path, f"it is over {MOST_BYTES // 10**6} MB. Use a sample of its rows.")
        return path.read_bytes()
    except OSError as error:
        raise refusal(path, f"{error.strerror}. Check its permissions.") from None


def _text(path: Path, data: bytes, notes: list[str]) -> str:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in data:
        raise refusal(path, "it is not text, or is UTF-16 without a byte-order mark. Save it as UTF-8 CSV, or xlsx.")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        pass
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        raise refusal(path, "its encoding is unknown. Save it as UTF-8.") from None
    notes.append(f"{path.name} is not UTF-8, and was read as Windows-1252. Check its accented letters with tokens.")
    return text


def _json_records(path: Path, text: str) -> list[Json]:
    """Read JSON Lines, a list, or an object that holds one list of rows, whatever the file is called."""
    values: list[Any] = []
    decoder, at = json.JSONDecoder(), 0
    try:
        while (at := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
            value, at = decoder.raw_decode(text, at)
            values.append(value)
    except json.JSONDecodeError as error:
        raise refusal(path, f"line {error.lineno} is not JSON ({error.msg}). Mend or remove it.") from None
    except (RecursionError, ValueError):
        raise refusal(path, "it is nested too deeply or holds an endless number. Give one flat object a row.") from None
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    elif len(values) == 1 and isinstance(values[0], dict):
        lists = [
            child for child in values[0].values() if isinstance(child, list) and child and isinstance(child[0], dict)
        ]
        if len(lists) == 1 and "role" not in lists[0][0]:
            values = lists[0]
    for number, value in enumerate(values):
        if not isinstance(value, dict):
            raise refusal(path, f'row {number} is not an object. Write each row as {{"prompt": ...}}.')
    return values


def _csv_records(path: Path, text: str, is_header: IsHeader, notes: list[str]) -> list[Json]:
    separator, skipped, padded = _layout(text, is_header)
    if padded:
        notes.append("The header has spaces after its separators, so such spaces were dropped from every row.")
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, strict=separator != "\t", skipinitialspace=padded
    )
    lines = ((reader.line_num, cells) for cells in reader if reader.line_num > skipped)
    try:
        return _records(path, lines, f"Put a text that holds {separator!r} in double quotes.")
    except csv.Error as error:
        raise refusal(path, f"line {reader.line_num} is not valid CSV ({error}). Check its double quotes.") from None


def _records(path: Path, lines: Iterable[tuple[int, list[str]]], remedy: str) -> list[Json]:
    """Make records from numbered lines of cells. `remedy` is for a line that is wider than the header."""
    records, header = [], None
    for number, cells in lines:
        if not any(cell.strip() for cell in cells):
            continue
        if header is None:
            header = [cell.strip() for cell in cells]
            twice = [name for name in header if name and header.count(name) > 1]
            if twice:
                raise refusal(path, f"two columns are called '{twice[0]}'. Rename one.")
        elif any(cell.strip() for cell in cells[len(header) :]):
            raise refusal(path, f"line {number} has {len(cells)} cells, but the header has {len(header)}. {remedy}")
        elif [cell.strip() for cell in cells] != header:
            records.append({name: cell for name, cell in zip(header, cells, strict=False) if name})
    return records


def _layout(text: str, is_header: IsHeader) -> tuple[str, int, bool]:
    """Find the separator, the number of lines above the header, and whether spaces follow its separators.

    The header is the widest line that names a prompt column.
    """
    lines = [line for line, _ in zip(io.StringIO(text, newline=""), range(_TITLE_LINES), strict=False)]
    options = []
    for number, line in enumerate(lines):
        for separator in _SEPARATORS:
            cells = [cell.strip().strip('"') for cell in line.split(separator)]
            options.append(
                ((is_header(cells), is_header(cells) and sum(map(bool, cells)), -number, len(cells)), separator)
            )
    if not options:
        return ",", 0, False
    (_, _, number, _), separator = max(options, key=lambda option: option[0])
    return separator, -number, f"{separator} " in lines[-number]
