"""Writes `report.md` and `report.html`."""

from pathlib import Path

from glassbox.notebook.investigation import Investigation
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.verification import VerificationRecord
from glassbox.report.circuit import circuit_of
from glassbox.report.contents import blocks
from glassbox.report.diagram import to_svg
from glassbox.report.exports import exported
from glassbox.report.markdown import to_markdown
from glassbox.report.page import to_html


def write_reports(investigation: Investigation, title: str | None) -> tuple[Path, Path]:
    """Return the two reports' paths.

    A missing or changed record stops them, so no claim stands without its evidence.
    """
    entries = {entry.id: entry for entry in investigation.results()}
    records = {id: investigation.record(entry) for id, entry in entries.items()}
    experiments = [record for record in records.values() if isinstance(record, ExperimentRecord)]
    contents = list(blocks(investigation, title, experiments))
    diagram = ""
    for block in contents:
        if block.kind == "plot":
            exported(investigation, entries[block.id], "png")
        elif block.kind == "diagram":
            attempt = records[block.id]
            assert isinstance(attempt, VerificationRecord)
            diagram = to_svg(circuit_of(attempt, experiments, investigation.model().architecture))
            investigation.write(f"plots/{block.id}-circuit.svg", diagram.encode())
    return (
        investigation.write("report.md", to_markdown(contents).encode()),
        investigation.write("report.html", to_html(contents, records, diagram).encode()),
    )
