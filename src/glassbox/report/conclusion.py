"""Gives an investigation's verdict. It is the last attempt's: never the best one's, and never the scientist's."""

from dataclasses import dataclass, field

from glassbox.core.text import counted, format_number
from glassbox.core.thresholds import FEWEST_ROWS, Thresholds
from glassbox.notebook.investigation import Investigation
from glassbox.records.entries import ExperimentEntry, VerificationEntry
from glassbox.records.primitives import BaselineRecord, behavior_rate
from glassbox.records.verification import Explains, Status, StepCount, VerificationRecord

UNVERIFIED = "unverified"


@dataclass(frozen=True)
class Conclusion:
    verdict: str
    mechanism: Status = "untested"
    circuit: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    attempt: VerificationRecord | None = None

    @property
    def explains(self) -> Explains | None:
        return self.attempt.explains if self.attempt else None

    @property
    def steps(self) -> StepCount | None:
        return self.attempt.steps if self.attempt else None


def conclusion_of(investigation: Investigation) -> Conclusion:
    """Without an attempt, an investigation has failed if it has baselines and none shows the behavior."""
    attempts = investigation.entries(VerificationEntry)
    if attempts:
        last = investigation.record(attempts[-1])
        return Conclusion(last.verdict, last.mechanism, last.circuit, last.caveats, last)

    baselines = [
        entry for entry in investigation.entries(ExperimentEntry) if entry.primitive == BaselineRecord.PRIMITIVE
    ]
    rates = [(rate, entry.rows) for entry in baselines if (rate := behavior_rate(entry))]
    if not rates:
        return Conclusion(UNVERIFIED)
    best, rows = max(rates, key=lambda rate: rate[0].value)
    if best.value >= Thresholds().behavior:
        return Conclusion(UNVERIFIED)
    share = f"it prefers the answer on {format_number(best.value)} of"
    if rows < FEWEST_ROWS and not best.is_surely_below(Thresholds().behavior):
        caveat = f"Whether the model does the task is inconclusive: {share} only {counted(rows, 'row')}. Add rows."
        return Conclusion(UNVERIFIED, caveats=[caveat])
    return Conclusion("failed", caveats=[f"The model does not do the task: {share} rows."])
