"""Gives an investigation's verdict. It is the last attempt's: never the best one's, and never the scientist's."""

from dataclasses import dataclass, field

from glassbox.core.text import format_number
from glassbox.core.thresholds import Thresholds
from glassbox.notebook.investigation import Investigation
from glassbox.records.entries import ExperimentEntry, VerificationEntry
from glassbox.records.primitives import BaselineRecord, BaselineSummary
from glassbox.records.verification import Status, VerificationRecord

UNVERIFIED = "unverified"


@dataclass(frozen=True)
class Conclusion:
    verdict: str
    mechanism: Status = "untested"
    circuit: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    attempt: VerificationRecord | None = None


def conclusion_of(investigation: Investigation) -> Conclusion:
    """Without an attempt, an investigation has failed if it has baselines and none shows the behavior."""
    attempts = investigation.entries(VerificationEntry)
    if attempts:
        last = investigation.record(attempts[-1])
        return Conclusion(last.verdict, last.mechanism, last.circuit, last.caveats, last)

    baselines = [
        entry for entry in investigation.entries(ExperimentEntry) if entry.primitive == BaselineRecord.PRIMITIVE
    ]
    summaries = [BaselineSummary.model_validate(entry.summary.dump()) for entry in baselines]
    rates = [summary.behavior_rate for summary in summaries if summary.behavior_rate is not None]
    if rates and max(rates) < Thresholds().behavior:
        caveat = f"The model does not do the task: it prefers the answer on {format_number(max(rates))} of rows."
        return Conclusion("failed", caveats=[caveat])
    return Conclusion(UNVERIFIED)
