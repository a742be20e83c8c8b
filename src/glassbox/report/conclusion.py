"""Finds an investigation's overall verdict: that of one attempt, by default the last, and never a scientist's own."""

from dataclasses import dataclass, field, replace

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.text import counted, format_number
from glassbox.core.thresholds import MIN_VERDICT_ROWS, Thresholds
from glassbox.notebook.investigation import Investigation
from glassbox.records.entries import DatasetEntry, ExperimentEntry, VerificationEntry
from glassbox.records.one_prompt import AttributionGraphRecord
from glassbox.records.primitives import BaselineRecord, behavior_rate
from glassbox.records.verification import UNVERIFIED, Explains, Status, StepCount, VerificationRecord


@dataclass(frozen=True)
class Conclusion:
    verdict: str
    mechanism: Status = "untested"
    circuit: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    attempt: VerificationRecord | None = None
    label: str = ""
    """This stands in the verdict's own line."""

    @property
    def explains(self) -> Explains | None:
        return self.attempt.explains if self.attempt else None

    @property
    def steps(self) -> StepCount | None:
        return self.attempt.steps if self.attempt else None


def conclusion_of(investigation: Investigation, id: str | None = None) -> Conclusion:
    """Without an attempt, an investigation has failed if it has baselines and none shows the behavior."""
    attempts = investigation.entries(VerificationEntry)
    ids = [attempt.id for attempt in attempts]
    if id is not None and id not in ids:
        raise GlassboxError("not_found", f"There is no attempt '{id}'. {suggest(id, ids)}")
    if attempts:
        index = ids.index(id) if id else len(ids) - 1
        chosen = investigation.record(attempts[index])
        later = [f"The later attempt {attempt.id} was {attempt.worded}." for attempt in attempts[index + 1 :]]
        label = f"This is attempt {index + 1} of {len(ids)}, and not the last." if later else ""
        return Conclusion(chosen.verdict, chosen.mechanism, chosen.circuit, [*later, *chosen.caveats], chosen, label)

    conclusion = _of_baselines(investigation)
    if any(entry.primitive == AttributionGraphRecord.PRIMITIVE for entry in investigation.entries(ExperimentEntry)):
        caveats = [*conclusion.caveats, "The attribution graph holds for its prompt alone."]
        return replace(conclusion, caveats=caveats, label="This is about this prompt alone.")
    return conclusion


def _of_baselines(investigation: Investigation) -> Conclusion:
    baselines = [
        entry for entry in investigation.entries(ExperimentEntry) if entry.primitive == BaselineRecord.PRIMITIVE
    ]
    rates = [(rate, entry.rows) for entry in baselines if (rate := behavior_rate(entry))]
    if not rates:
        return Conclusion(UNVERIFIED)
    best, rows = max(rates, key=lambda rate: rate[0].value)
    measured = {entry.dataset for entry in baselines}
    datasets = [entry for entry in investigation.entries(DatasetEntry) if entry.name in measured]
    if best.value >= Thresholds().behavior:
        are_few = not any(entry.draws_fresh_rows or entry.sealed >= MIN_VERDICT_ROWS for entry in datasets)
        too_few = (
            f"The held-out rows are too few for a verdict, which needs {MIN_VERDICT_ROWS}. So this is inconclusive."
        )
        return Conclusion(UNVERIFIED, caveats=[too_few] if are_few else [])
    if any("ambiguous_ids" in entry.note_codes for entry in datasets):
        doubt = "Numbers were read as token ids, and may have been meant as text. Give the rows under a new name."
        return Conclusion(UNVERIFIED, caveats=[f"Whether the model does the task is inconclusive. {doubt}"])
    share = f"it prefers the answer on {format_number(best.value)} of"
    if rows < MIN_VERDICT_ROWS and not best.is_surely_below(Thresholds().behavior):
        caveat = f"Whether the model does the task is inconclusive: {share} only {counted(rows, 'row')}. Add rows."
        return Conclusion(UNVERIFIED, caveats=[caveat])
    return Conclusion("failed", caveats=[f"The model does not do the task: {share} {counted(rows, 'row')}."])
