"""Writes `report.md` and `report.html`."""

from pathlib import Path

from glassbox.notebook.investigation import Investigation
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.verification import VerificationRecord
from glassbox.report.case import Case
from glassbox.report.circuit import circuit_of
from glassbox.report.conclusion import conclusion_of
from glassbox.report.contents import blocks
from glassbox.report.diagram import to_svg
from glassbox.report.exports import exported
from glassbox.report.groups import groups_of
from glassbox.report.markdown import to_markdown
from glassbox.report.page import to_html


class Report:
    """Gathers a report. A missing or changed record stops it, so no claim stands without its evidence."""

    def __init__(self, investigation: Investigation, title: str | None = None, attempt: str | None = None) -> None:
        self._investigation = investigation
        self.conclusion = conclusion_of(investigation, attempt)
        self._entries = {entry.id: entry for entry in investigation.results()}
        self._records = {id: investigation.record(entry) for id, entry in self._entries.items()}
        experiments = [record for record in self._records.values() if isinstance(record, ExperimentRecord)]
        lead = self.conclusion.attempt
        cases = [
            Case(investigation, record, experiments, leads=bool(lead and lead.id == record.id))
            for record in self._records.values()
            if isinstance(record, VerificationRecord)
        ]
        architecture = investigation.model().architecture
        self._circuits = {case.attempt.id: circuit_of(case.attempt, experiments, architecture) for case in cases}
        self._groups = {case.attempt.id: groups_of(case, self._circuits[case.attempt.id]) for case in cases}
        self._blocks = list(blocks(investigation, title, experiments, cases, self._groups))

    def html(self) -> bytes:
        """Return the page, which needs no other file."""
        diagrams = {id: self._diagram(id) + self._diagram(id, is_narrow=True) for id in self._circuits}
        return to_html(self._blocks, self._records, diagrams).encode()

    def write(self) -> tuple[Path, Path]:
        """Write both reports, with the pictures that the Markdown needs, and return their paths."""
        investigation = self._investigation
        for block in self._blocks:
            if block.kind == "plot":
                exported(investigation, self._entries[block.id], "png")
            elif block.kind == "diagram":
                investigation.write(f"plots/{block.id}-circuit.svg", self._diagram(block.id).encode())
        markdown = investigation.write("report.md", to_markdown(self._blocks).encode())
        return markdown, investigation.write("report.html", self.html())

    def _diagram(self, id: str, is_narrow: bool = False) -> str:
        return to_svg(self._circuits[id], self._groups[id], is_narrow)
