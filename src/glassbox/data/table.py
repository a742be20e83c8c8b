"""The table that every file reader returns, and its construction from lines of cells."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.core.text import counted
from glassbox.data.names import Header


@dataclass
class Table:
    records: list[Json]
    typed: bool
    """False if every cell is text, as in CSV."""
    notes: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    """The column of each field of a row, once they have been matched."""


def numbered(cells: list[object] | list[str]) -> Json:
    """Make a record of a row without a header. Its columns are called #1, #2 and so on."""
    return {f"#{number}": cell for number, cell in enumerate(cells, 1)}


def refusal(path: Path, message: str) -> GlassboxError:
    return GlassboxError("bad_file", f"{path.name}: {message}")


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
    notes = [f"Skipped {counted(index, 'line')} above the header."] if index else []
    return Table(records, typed=False, notes=notes)


def _without_header(path: Path, lines: Sequence[Line], remedy: str) -> Table:
    for number, cells in lines:
        width = len(lines[0].cells)
        if len(cells) != width:
            raise refusal(path, f"it has no header, and line {number} has {len(cells)} cells, not {width}. {remedy}")
    return Table([numbered(line.cells) for line in lines], typed=False)
