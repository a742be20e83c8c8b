"""Reads Parquet files and Excel workbooks. A workbook's cells are read as their number formats display them."""

import datetime
import re
import zipfile
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.data.names import Header
from glassbox.data.table import TITLE_LINES, Line, Table, refusal, table_of

_MAX_UNPACKED = 10**9
_MAX_LINES = 10**6


def parquet_records(path: Path) -> list[Json]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            if file.metadata.num_rows > _MAX_LINES or sum(group.total_byte_size for group in groups) > _MAX_UNPACKED:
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
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED:
                raise refusal(path, "it unpacks to over 1 GB. Use a sample of its rows.")
        with path.open("rb") as file:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheets = {}
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs state them wrongly.
                sheets[sheet.title] = [list(map(shown, line)) for line in islice(sheet.iter_rows(), _MAX_LINES)]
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


_LITERAL = r'(?:"[^"]*"|\\.|[_*].|\[[^\]]*\]|[^0#?"\\_*\[/Ee@])*'
_NUMBER = re.compile(rf"(?P<before>{_LITERAL})(?P<whole>[#,]*[0,]*)(?:\.(?P<fraction>0*#*))?(?P<after>{_LITERAL})")
_PART = re.compile(r'"([^"]*)"|\\(.)|[_*].|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|(.)')
_DATE_PARTS = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "mm": "%m", "dddd": "%A", "ddd": "%a", "dd": "%d"}
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")


class Cell(NamedTuple):
    text: str
    doubt: str = ""
    """The kind of cell, if its text may differ from what its author saw."""


def shown(cell: Any) -> Cell:
    value = cell.value
    if isinstance(value, str | None):
        text = _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value or "")
        return Cell(text, "errors" if cell.data_type == "e" else "")
    if isinstance(value, bool):
        return Cell(str(value), "truth values")
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    return Cell(_date(value, cell.number_format), "dates or times")


def _number(value: float, number_format: str) -> Cell:
    exact = Decimal(f"{value:.15g}" if isinstance(value, float) else value)  # A sheet shows no more digits.
    general = Cell(f"{exact:f}")
    if number_format in ("General", "@"):
        return general
    sections = number_format.split(";")
    has_own_sign = value < 0 and len(sections) > 1
    match = _NUMBER.fullmatch(sections[1] if has_own_sign else sections[0])
    if not match or not match["whole"] or match["whole"].endswith(",") or re.search(r"\[[<>=]", number_format):
        return general._replace(doubt="numbers in an unusual format")

    fraction = match["fraction"] or ""
    is_percent = any(part[4] == "%" for part in _PART.finditer(match["before"] + match["after"]))
    with localcontext(rounding=ROUND_HALF_UP):
        digits = format(abs(exact) * (100 if is_percent else 1), f"{',' * (',' in match['whole'])}.{len(fraction)}f")
    whole, _, decimals = digits.partition(".")
    whole = whole.lstrip("0").zfill(match["whole"].count("0"))
    decimals = decimals.rstrip("0").ljust(fraction.count("0"), "0")
    sign = "-" if value < 0 and not has_own_sign else ""
    return Cell(
        f"{sign}{_literal(match['before'])}{whole}{'.' if fraction else ''}{decimals}{_literal(match['after'])}"
    )


def _literal(part_of_format: str) -> str:
    """Return the text among a format's quotes, escapes, colours and padding."""
    return "".join("".join(groups) for groups in _PART.findall(part_of_format))


def _date(value: Any, number_format: str) -> str:
    """Spell a date by its format. A time of day is spelled in one way, since formats of those vary by country."""
    pattern = _literal(number_format.split(";")[0]).lower()
    if not isinstance(value, datetime.date) or re.search("[hs]", pattern):
        return str(value)
    parts = {name: value.strftime(code) for name, code in _DATE_PARTS.items()} | {"m": value.month, "d": value.day}
    return re.sub("y+|m+|d+", lambda match: str(parts.get(match[0], match[0])), pattern)
