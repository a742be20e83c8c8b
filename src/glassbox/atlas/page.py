"""The atlas as one web page that needs no network."""

from collections.abc import Sequence
from pathlib import Path

from glassbox.atlas.index import Entry
from glassbox.notebook.investigation import write_whole
from glassbox.report.page import template


def write_page(entries: Sequence[Entry], index: Path) -> Path:
    """Beside the index. An entry links to its report, where that is there."""
    listed = [
        entry.model_dump() | {"sites": sorted(entry.sites), "report": (index.parent / report).is_file() and report}
        for entry in entries
        for report in [f"./{entry.investigation}/report.html"]
    ]
    page = template("glassbox.atlas", "atlas.html").render(entries=listed)
    return write_whole(index.with_suffix(".html"), page.encode())
