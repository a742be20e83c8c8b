"""Writes `report.md` and `report.html`."""

from glassbox.notebook.investigation import Investigation
from glassbox.report.contents import blocks
from glassbox.report.markdown import to_markdown
from glassbox.report.page import to_html
from glassbox.report.plots import plot, specification

MARKDOWN, HTML = "report.md", "report.html"


def write_reports(investigation: Investigation, title: str | None) -> None:
    """A record that is missing or was changed stops the report, so no claim stands without its evidence."""
    contents = list(blocks(investigation, title))
    entries = {entry["id"]: entry for entry in investigation.entries("experiment", "verification")}
    records = {id: investigation.record(entry) for id, entry in entries.items()}
    charts = {block.id: specification(records[block.id]) for block in contents if block.kind == "plot"}
    for id in charts:
        plot(investigation, entries[id])
    investigation.write(MARKDOWN, to_markdown(contents).encode())
    investigation.write(HTML, to_html(contents, charts).encode())
