"""Writes the atlas as one web page that needs no network."""

from collections.abc import Sequence
from pathlib import Path

from glassbox.atlas.index import AtlasEntry
from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Progress, silent
from glassbox.notebook.folder import archive_of, write_whole
from glassbox.notebook.investigation import Investigation
from glassbox.report.page import template
from glassbox.report.write import Report


def write_page(entries: Sequence[AtlasEntry], index: Path, progress: Progress = silent) -> Path:
    """Write the page beside the index. An entry links to its report, if its folder or its archive is there."""
    listed = []
    for number, entry in enumerate(entries):
        progress("writing the reports", number / len(entries))
        link = _report(entry.investigation, index.parent) if entry.investigation else None
        listed.append(entry.model_dump(mode="json") | {"sites": sorted(entry.sites), "report": link})
    page = template("glassbox.atlas", "atlas.html").render(entries=listed)
    return write_whole(index.with_suffix(".html"), page.encode())


def _report(name: str, folder: Path) -> str | None:
    """Return the way to an investigation's report. That of an archive in `runs/` is written when it is first needed."""
    if (folder / name / "report.html").is_file():
        return f"./{name}/report.html"
    try:
        investigation = Investigation(folder / "runs", name)
        archive, page = archive_of(investigation.folder), folder / "reports" / f"{name}.html"
        if not archive.is_file():
            return None
        if not page.is_file() or page.stat().st_mtime < archive.stat().st_mtime:
            write_whole(page, Report(investigation).html())
    except GlassboxError:  # A damaged archive costs its entry the link, and no more.
        return None
    return f"./reports/{name}.html"
