"""Declares the record of one attempt at verification."""

from typing import Literal

from glassbox.core.estimate import Estimate, Interval
from glassbox.core.thresholds import Thresholds
from glassbox.data.rows import Example, SetAside
from glassbox.records.base import Grade, Record, Versioned, omitted_if_none
from glassbox.records.experiment import PerRow

Verdict = Literal["verified", "screening-pass", "relaxed-pass", "partial", "failed"]
Status = Literal["confirmed", "refuted", "untested"]
AblationMode = Literal["mean", "resample"]


class Check(Record):
    value: float | None
    """This is None where there was nothing to measure. The check then fails."""
    interval: Interval
    threshold: float
    passed: bool


class BehaviorCheck(Check):
    empty: float
    """The empty circuit prefers the answer on this share of rows."""


class AgreementCheck(Check):
    best_constant: float


class FaithfulnessCheck(Check):
    upper_threshold: float


class ControlCheck(Check):
    """Its value is the p-value against random sets, and `median` is their median faithfulness."""

    sets: int
    sets_ahead: int | None = omitted_if_none()
    median: float | None


class MechanismCheck(Check):
    status: Status | None = omitted_if_none()
    """The earliest records lack this."""


class Checks(Record):
    behavior: BehaviorCheck
    agreement: AgreementCheck
    alone: FaithfulnessCheck
    ablated: Check
    control: ControlCheck
    mechanism: MechanismCheck | None = omitted_if_none()
    """Only a hypothesis with variables has this check."""

    def by_name(self) -> dict[str, Check]:
        return {name: check for name, check in self if isinstance(check, Check)}

    def failed(self) -> list[str]:
        return [name for name, check in self.by_name().items() if not check.passed]


class VariableResult(Record):
    """This is how one step of the program fared under interchange interventions."""

    sites: list[str]
    status: Status
    reason: str
    changed: Estimate | None
    unchanged: Estimate | None
    control: Estimate | None
    pairs: tuple[int, int]
    claim: str
    """This identifies the step of this program at these sites of these weights, across attempts."""


class OtherAblation(Record):
    """These are the circuit's shares under the kind of ablation that does not decide."""

    mode: AblationMode
    rows: int
    alone: Estimate
    ablated: Estimate


class TemplateResult(Record):
    rows: int
    alone: Estimate
    top1: float


class WorstTemplate(TemplateResult):
    template: str


class CircuitSummary(Record):
    """The first four fields are the metric's means."""

    model: Estimate
    empty: Estimate
    alone: Estimate
    ablated: Estimate
    model_top1: Estimate
    circuit_top1: Estimate
    circuit_kl: Estimate
    other_ablation: OtherAblation | None
    worst_template: WorstTemplate | None


class VerificationPerRow(PerRow):
    text: list[str]
    said: list[str]
    predicted: list[str | list[str] | None]
    agrees: list[bool]
    model: list[float]
    empty: list[float]
    alone: list[float]
    ablated: list[float]


class VerificationHeadline(Record):
    """An attempt's entry in the notebook repeats these fields of its record."""

    attempt: int
    verdict: Verdict
    mechanism: Status
    dataset: str
    rows: int
    backend: str
    precision: str
    grade: Grade
    provenance: str
    model: str | None
    """This is the model's alias, or None for the investigation's first."""
    checks: Checks
    caveats: list[str]
    program: str
    """This is a hash of the program that comments, layout and renaming leave the same."""
    refuted: dict[str, str]
    """This maps each refuted step to its claim."""


class VerificationRecord(VerificationHeadline, Versioned):
    """This is all that is stored of one attempt: the hypothesis, the verdict, and every number behind it."""

    corruption: str | None
    metric: str
    fingerprint: str
    predict: str
    circuit: list[str]
    named: list[str]
    ablation: AblationMode
    thresholds: Thresholds
    variables: dict[str, VariableResult]
    evidence: CircuitSummary
    members: dict[str, Estimate] | None
    """This is the faithfulness that the circuit loses without each member."""
    templates: dict[str, TemplateResult]
    controls: list[float]
    """This is each random set's faithfulness."""
    controls_ablated: list[float]
    """For directions, this is the share that is left when each random one is projected out."""
    served: str
    """This says in words what stood in for an ablated site."""
    set_aside: list[SetAside]
    per_row: VerificationPerRow
    examples: list[Example]
    spent: list[list[int]]
    """These prompts can no longer be held out."""
