"""Makes records of lines of cells, which a text file or a sheet gave."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from glassbox.core.text import counted
from glassbox.data.names import Header
from glassbox.data.table import Table, numbered, refusal

TITLE_LINES = 30
"""The header is looked for among this many lines."""


class Line(NamedTuple):
    number: int
    cells: list[str]

    @property
    def is_blank(self) -> bool:
        return not any(cell.strip() for cell in self.cells)


def table_of(path: Path, lines: Sequence[Line], header: Header, remedy: str) -> Table:
    """`remedy` is for a line that is wider than the header, or without one, than the first line."""
    lines = [line for line in lines if not line.is_blank]
    index = header.index_among([line.cells for line in lines[:TITLE_LINES]])
    if not lines or (index is None and not header.may_be(lines[0].cells)):
        return _without_header(path, lines, remedy)

    first, *rows = lines[index or 0 :]
    names = [cell.strip() for cell in first.cells]
    twice = [name for name in names if name and names.count(name) > 1]
    if twice:
        raise refusal(path, f"two columns are called '{twice[0]}'. Rename one.")
    records = []
    for number, cells in rows:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise refusal(path, f"line {number} has {len(cells)} cells, but the header has {len(names)}. {remedy}")
        if [cell.strip() for cell in cells] != names:
            records.append({name: cell for name, cell in zip(names, cells, strict=False) if name})
    notes = [f"Passed over {counted(index, 'line')} above the header."] if index else []
    return Table(records, typed=False, notes=notes)


def _without_header(path: Path, lines: Sequence[Line], remedy: str) -> Table:
    for number, cells in lines:
        width = len(lines[0].cells)
        if len(cells) != width:
            raise refusal(path, f"it has no header, and line {number} has {len(cells)} cells, not {width}. {remedy}")
    return Table([numbered(line.cells) for line in lines], typed=False)
