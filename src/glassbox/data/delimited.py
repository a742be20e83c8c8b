"""Reads CSV, TSV, and text with one prompt a line."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from glassbox.data.names import WHOLE_LINE, Header
from glassbox.data.table import TITLE_LINES, Line, Table, refusal, table_of

_SEPARATORS = ",\t;|"
_TAB = "\t"
_INNER_QUOTE = re.compile(r'[^\t\r\n"]"[^\t\r\n"]')
"""Matches a lone quote inside a cell, which a program that quotes its cells never writes."""
_WHOLE_LINES = f'For one prompt a line, use columns: {{"prompt": "{WHOLE_LINE}"}}.'


def delimited_table(path: Path, text: str, header: Header) -> Table:
    with _cells_up_to(len(text)):
        separator, header_line = _header_in(path, text, header)
        separator = separator or _separator_without_header(path, text, header)
        if separator is None:
            lines = (line.rstrip("\r\n") for line in io.StringIO(text, newline=""))
            return Table([{WHOLE_LINE: line} for line in lines if line.strip()], typed=False)

        is_padded = any(cell.startswith(" ") for cell in header_line.cells[1:])
        lines_of = _tab_separated if separator == _TAB else _quoted
        remedy = f"Put a text that holds {separator!r} in double quotes."
        parsed = lines_of(path, text, header_line.number, delimiter=separator, skipinitialspace=is_padded)
    table = table_of(path, parsed, header, remedy if header_line.cells else f"{remedy} {_WHOLE_LINES}")
    if not (header_line.cells or header.chosen) and path.suffix.lower() == ".txt":
        table.notes.append(f"Each line was split at {separator!r}. {_WHOLE_LINES}")
    if is_padded:
        table.notes.append("The header has spaces after its separators, so such spaces were dropped from every row.")
    return table


@contextmanager
def _cells_up_to(size: int) -> Iterator[None]:
    limit = csv.field_size_limit(max(size, csv.field_size_limit()))
    try:
        yield
    finally:
        csv.field_size_limit(limit)


def _parsed(text: str, **dialect: Any) -> Iterator[Line]:
    """Yield the lines of cells, each with the number of the file's line on which it starts."""
    reader, number = csv.reader(io.StringIO(text, newline=""), **dialect), 1
    for cells in reader:
        yield Line(number, cells)
        number = reader.line_num + 1


def _separators(path: Path) -> list[str]:
    """List the possible separators, starting with the one that the file's extension suggests."""
    return sorted(_SEPARATORS, key=lambda separator: separator != ("," if path.suffix.lower() == ".csv" else _TAB))


def _header_in(path: Path, text: str, header: Header) -> tuple[str | None, Line]:
    """Return the separator under which the header comes first, and the header."""
    found = []
    for separator in _separators(path):
        lines = list(islice((line for line in _parsed(text, delimiter=separator) if not line.is_blank), TITLE_LINES))
        index = header.index_among([[cell.strip(' "') for cell in line.cells] for line in lines])
        if index is not None:
            found.append((separator, lines[index]))
    # A title such as "Text" is a header of one column under every separator but the file's own.
    wide = [(separator, line) for separator, line in found if len(line.cells) > 1]
    return min(wide or found, key=lambda pair: (pair[1].number, -len(pair[1].cells)), default=(None, Line(0, [])))


def _separator_without_header(path: Path, text: str, header: Header) -> str | None:
    """Return the separator that gives all lines the same cells, or None if each line is one prompt."""
    if header.chosen.get("prompt") == WHOLE_LINE:
        return None
    is_a_table = path.suffix.lower() in (".csv", ".tsv") or bool(header.chosen)
    for separator in _separators(path):
        lines = [line.cells for line in _parsed(text, delimiter=separator) if not line.is_blank]
        is_even = len({len(cells) for cells in lines}) == 1 and len(lines[0]) > 1
        if is_even and (is_a_table or separator == _TAB or _has_answers(path, lines, separator)):
            return separator
    return _separators(path)[0] if is_a_table else None


def _has_answers(path: Path, lines: list[list[str]], separator: str) -> bool:
    """Return whether the lines are prompts with answers, rather than prompts that all happen to
    contain the separator.
    """
    later = [cell for cells in lines for cell in cells[1:]]
    if len(lines) == 1 or any(len(cell.split()) != 1 for cell in later) or " " not in lines[0][0].strip():
        return False
    if any(cell.startswith(" ") and cell.islower() for cell in later):
        raise refusal(
            path,
            f"the word behind each line's {separator!r} may be its answer, or the end of its prompt. {_WHOLE_LINES} "
            'For answers, use columns: {"prompt": "#1", "answer": "#2"}.',
        )
    return True


def _quoted(path: Path, text: str, start: int, **dialect: Any) -> list[Line]:
    """Parse strictly, from the line `start` on. The titles above it may hold any quotes."""
    source = io.StringIO(text, newline="")
    titles = [Line(number, [title]) for number, title in enumerate(islice(source, max(0, start - 1)), 1)]
    lines: list[Line] = []
    reader, skipped = csv.reader(source, strict=True, **dialect), len(titles)
    number = skipped + 1
    try:
        for cells in reader:
            lines.append(Line(number, cells))
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise refusal(path, f"line {number} is not valid CSV ({error}). Check its double quotes.") from None
    return titles + lines


def _tab_separated(path: Path, text: str, start: int, **dialect: Any) -> list[Line]:
    """Excel and pandas put quotes around some cells of a TSV file. Other writers do not, and their quotes are text."""
    as_written = list(_parsed(text, quoting=csv.QUOTE_NONE, **dialect))
    try:
        quoted = list(_parsed(text, strict=True, **dialect))
    except csv.Error:
        return as_written
    if [len(line.cells) for line in quoted] == [len(line.cells) for line in as_written]:
        return as_written if _INNER_QUOTE.search(text) else quoted
    widths = {len(line.cells) for line in as_written if line.number >= start and not line.is_blank}
    if len(widths) == 1 and widths != {1}:
        number = next(line.number for line in quoted if re.search("[\t\r\n]", "".join(line.cells)))
        raise refusal(
            path,
            f"the double quote in line {number} may be text, or may open a cell that goes on over several lines. Save "
            "the rows as CSV or JSON Lines, which are unambiguous.",
        )
    return quoted
