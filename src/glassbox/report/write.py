"""Writes `report.md` and `report.html`."""

from glassbox.notebook.investigation import Investigation
from glassbox.report.circuit import circuit_of
from glassbox.report.contents import blocks
from glassbox.report.diagram import to_svg
from glassbox.report.exports import exported
from glassbox.report.markdown import to_markdown
from glassbox.report.page import to_html

MARKDOWN, HTML = "report.md", "report.html"


def write_reports(investigation: Investigation, title: str | None) -> None:
    """A record that is missing or was changed stops the report, so no claim stands without its evidence."""
    entries = {entry["id"]: entry for entry in investigation.entries("experiment", "verification")}
    records = {id: investigation.record(entry) for id, entry in entries.items()}
    contents, diagram = list(blocks(investigation, title, records)), ""
    for block in contents:
        if block.kind == "plot":
            exported(investigation, entries[block.id], "png")
        elif block.kind == "diagram":
            diagram = to_svg(circuit_of(records[block.id], records.values(), investigation.model()["architecture"]))
            investigation.write(f"plots/{block.id}-circuit.svg", diagram.encode())
    investigation.write(MARKDOWN, to_markdown(contents).encode())
    investigation.write(HTML, to_html(contents, records, diagram).encode())
