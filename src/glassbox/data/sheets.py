"""Reads the formats that are not text: Parquet, and the first sheet of a workbook that has a prompt column."""

import zipfile
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json

_MOST_UNPACKED = 10**9
_MOST_LINES = 10**6


def refusal(path: Path, message: str) -> GlassboxError:
    return GlassboxError("bad_file", f"{path.name}: {message}")


def parquet_records(path: Path) -> list[Json]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if file.metadata.num_rows > _MOST_LINES or sum(group.total_byte_size for group in groups) > _MOST_UNPACKED:
                raise refusal(path, "it holds over a million rows or 1 GB. Use a sample of its rows.")
            twice = [name for name in file.schema_arrow.names if file.schema_arrow.names.count(name) > 1]
            if twice:
                raise refusal(path, f"two columns are called '{twice[0]}'. Rename one.")
            return [_plain(record) for record in file.read().to_pylist(maps_as_pydicts="strict")]
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        raise refusal(path, f"it is not a whole Parquet file ({str(error)[:100]}). Save it again.") from None


def _plain(value: Any) -> Any:
    """Undo Parquet's padding.

    It gives every row every field of an object, and pandas stores a column with gaps as floats.
    """
    if isinstance(value, dict):
        children = {key: _plain(child) for key, child in value.items()}
        return {key: child for key, child in children.items() if child is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, float):
        return None if value != value else int(value) if value.is_integer() else value
    return value


def sheet_lines(path: Path, is_header: Callable[[Sequence[str]], bool], notes: list[str]) -> list[list[str]]:
    """Return the cells as the text that they show, from the header on."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MOST_UNPACKED:
                raise refusal(path, "it unpacks to over 1 GB. Use a sample of its rows.")
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {}
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs state them wrongly.
                sheets[sheet.title] = [list(map(_Cell, line)) for line in islice(sheet.iter_rows(), _MOST_LINES)]
    except GlassboxError:
        raise
    except Exception as error:  # openpyxl lets the errors of zipfile and of the XML parser through.
        raise refusal(
            path, f"it is not a whole xlsx workbook ({str(error)[:100]}). Save it again, or as CSV."
        ) from None
    headers = {}
    for title, lines in sheets.items():
        candidates = [at for at, line in enumerate(lines[:30]) if is_header([cell.text for cell in line])]
        if candidates:
            filled = {at: sum(bool(cell.text) for cell in lines[at]) for at in candidates}
            headers[title] = max(filled, key=filled.__getitem__)
    name = next(iter(headers or sheets), None)
    if not name:
        raise refusal(path, "it has no sheet of cells. Save the rows as CSV.")
    if len(sheets) > 1:
        notes.append(f"Of {len(sheets)} sheets, only '{name}' was read.")
    lines = sheets[name][headers.get(name, 0) :]
    for doubt in sorted({cell.doubt for line in lines for cell in line} - {""}):
        notes.append(f"Some cells are {doubt}, so their text may not be what was typed. Check them with tokens.")
    return [[cell.text for cell in line] for line in lines]


class _Cell:
    def __init__(self, cell: Any) -> None:
        value, self.doubt = cell.value, ""
        if isinstance(value, bool):
            self.text, self.doubt = str(value), "truth values"
        elif isinstance(value, int | float):
            # A format such as 000 shows leading zeros.
            digits = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
            self.text = str(int(value)).zfill(digits) if value == int(value) else str(value)
        else:
            self.text = "" if value is None else str(value)
            self.doubt = (
                "errors" if cell.data_type == "e" else "" if isinstance(value, str | None) else "dates or times"
            )
