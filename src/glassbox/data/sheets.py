"""Reads the formats that are not text: Parquet, and the first sheet of a workbook that has a prompt column."""

import zipfile
from itertools import islice
from pathlib import Path
from typing import Any

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.data.cell_formats import shown
from glassbox.data.grids import TITLE_LINES, Line, table_of
from glassbox.data.names import Header
from glassbox.data.table import Table, refusal

_MOST_UNPACKED = 10**9
_MOST_LINES = 10**6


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


def sheet_table(path: Path, header: Header) -> Table:
    """Read the cells as the text that they show."""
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
                sheets[sheet.title] = [list(map(shown, line)) for line in islice(sheet.iter_rows(), _MOST_LINES)]
    except GlassboxError:
        raise
    except Exception as error:  # openpyxl lets the errors of zipfile and of the XML parser through.
        raise refusal(
            path, f"it is not a whole xlsx workbook ({str(error)[:100]}). Save it again, or as CSV."
        ) from None
    texts = {title: [[cell.text for cell in line] for line in lines] for title, lines in sheets.items()}
    with_header = [title for title, lines in texts.items() if header.index_among(lines[:TITLE_LINES]) is not None]
    name = next(iter(with_header or sheets), None)
    if not name:
        raise refusal(path, "it has no sheet of cells. Save the rows as CSV.")
    # A sheet leaves out the empty cells that end a line.
    width = max(map(len, texts[name]), default=0)
    lines = [Line(number, cells + [""] * (width - len(cells))) for number, cells in enumerate(texts[name], 1)]
    table = table_of(path, lines, header, remedy="")
    if len(sheets) > 1:
        table.notes.append(f"Of {len(sheets)} sheets, only '{name}' was read.")
    for doubt in sorted({cell.doubt for line in sheets[name] for cell in line} - {""}):
        table.notes.append(f"Some cells are {doubt}, so their text may not be what was typed. Check them with tokens.")
    return table
