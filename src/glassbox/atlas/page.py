"""Writes the atlas as one web page that needs no network."""

from collections.abc import Sequence
from pathlib import Path

from glassbox.atlas.index import AtlasEntry
from glassbox.notebook.folder import write_whole
from glassbox.report.page import template


def write_page(entries: Sequence[AtlasEntry], index: Path) -> Path:
    """Write the page beside the index. An entry links to its report, where that is there."""
    listed = []
    for entry in entries:
        report = f"./{entry.investigation}/report.html"
        link = report if (index.parent / report).is_file() else None
        listed.append(entry.model_dump(mode="json") | {"sites": sorted(entry.sites), "report": link})
    page = template("glassbox.atlas", "atlas.html").render(entries=listed)
    return write_whole(index.with_suffix(".html"), page.encode())
