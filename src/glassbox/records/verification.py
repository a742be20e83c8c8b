"""The record of one verification attempt, with its checks and its worked example."""

from collections.abc import Sequence
from typing import Literal

from glassbox.core.estimate import Estimate, Interval
from glassbox.core.text import counted
from glassbox.core.thresholds import Thresholds
from glassbox.data.rows import Example, SetAside
from glassbox.records.base import Grade, Record, Versioned, omitted_if_false, omitted_if_none
from glassbox.records.experiment import PerRow


class Change(Record):
    """An interchange in the worked example: a step's sites were patched from a prompt on which it has this value."""

    source: str
    value: str
    predicted: str
    says: str
    probability: float
    follows: bool


class WalkedStep(Record):
    name: str
    value: str | None
    """None for a step that has a value at every position."""
    values: list[str] | None
    tokens: dict[str, list[int]]
    """The tokens at which each of its sites stands."""
    change: Change | None


class Walkthrough(Record):
    row: int
    tokens: list[str]
    positions: dict[str, int]
    """The names that the dataset and the program give to positions."""
    says: str
    probability: float
    choice: str | None
    """In a dataset of candidates, the model prefers this one."""
    predicted: str | None
    steps: list[WalkedStep]


Verdict = Literal["verified", "screening-pass", "relaxed-pass", "partial", "failed"]
Status = Literal["confirmed", "refuted", "untested"]
Explains = Literal["outputs", "variables", "circuit"]
AblationMode = Literal["mean", "resample"]

PASSES: tuple[Verdict, ...] = ("verified", "screening-pass", "relaxed-pass")
UNVERIFIED = "unverified"
"""Shown in place of a verdict when there has been no attempt."""


class Check(Record):
    value: float | None
    """None where there was nothing to measure. The check then fails."""
    interval: Interval
    threshold: float
    passed: bool
    """For `shifted` and `mechanism`, which only sure evidence fails, this is true while they are inconclusive."""
    inconclusive: bool = omitted_if_false()
    """Whether the evidence neither passes nor fails it, though the check has gathered all that it may."""

    @property
    def outcome(self) -> str:
        return "inconclusive" if self.inconclusive else "passed" if self.passed else "FAILED"


class BehaviorCheck(Check):
    empty: float
    """The empty circuit prefers the answer on this share of rows."""


class AgreementCheck(Check):
    best_constant: float
    unclear_rows: int = 0
    """How many rows were left out because the model has no clear preference on them."""
    on_counterfactuals: bool = omitted_if_false()
    """In a behavior with a single answer, a row counts only if the program is right on its counterfactual too."""


class SizeCheck(Check):
    """Its value is the overlap of the program's logit differences with the model's."""

    scale: float
    """The model's differences are this many times the program's, on average."""


class ShiftedCheck(Check):
    """Its value is the agreement on `part`, the shifted rows on which the program does worst.

    Its interval is corrected for the number of parts, as its test is.
    """

    part: str | None


class IgnoresCheck(Check):
    """Its value is the largest of these effects on the model's logit difference, as a share of that."""

    effects: dict[str, Estimate | None]


class FaithfulnessCheck(Check):
    upper_threshold: float


class ControlCheck(Check):
    """Its value is the p-value against random sets, and `median` is their median faithfulness."""

    sets: int
    sets_ahead: int | None = omitted_if_none()
    median: float | None
    looks: int = 1
    """The p-value is multiplied by this many looks, which the test was allowed."""


class MechanismCheck(Check):
    """Its value is the lowest share of its sites' effect that any step accounts for."""

    status: Status


class ReplacementPerRow(Record):
    """The KL from the model under each pattern, and whether the program's leaves the output as it was."""

    program: list[float]
    first_token: list[float]
    mean_pattern: list[float]
    same_output: list[bool]


class ReplacementResult(Record):
    """How the model fares when the program's selectors stand in for the circuit's attention."""

    recovered: Estimate
    """This share of the KL is recovered, against all attention on the first token."""
    beyond_mean_pattern: Estimate
    """How much more of it the program recovers than the template's mean pattern does."""
    same_output: Estimate
    kl: dict[str, Estimate]
    tables: Estimate | None
    """When tables also stand in for the circuit's MLPs, this share of the KL is recovered, against their means."""
    table_keys: dict[str, list[str]]
    """The variables by which each MLP's table is looked up."""
    gains: dict[str, dict[str, float]]
    """The share of each head's attention that goes by each selector."""
    faults: list[str]
    """Why the selectors do not explain the heads, however much they recover."""
    strays: Sequence[str] = ()
    """These heads do not attend where their selectors say."""
    doubtful: Sequence[tuple[str, str]] = ()
    """Each selector and head that are a stray, or so nearly that they may be on other rows."""
    per_row: ReplacementPerRow | None = omitted_if_none()


class ReplacementCheck(Check):
    """Its value is the share of the KL that is recovered."""

    same_output: float
    same_output_threshold: float
    beyond_mean_pattern: float
    faults: list[str]


class Checks(Record):
    behavior: BehaviorCheck
    agreement: AgreementCheck
    size: SizeCheck | None = omitted_if_none()
    """Only a program that returns logits has this check."""
    features: Check | None = omitted_if_none()
    """Only a program that reads features has this check."""
    shifted: ShiftedCheck | None = omitted_if_none()
    """This is measured unless `agreement` fails."""
    alone: FaithfulnessCheck
    ablated: Check
    control: ControlCheck
    mechanism: MechanismCheck | None = omitted_if_none()
    """Only a hypothesis with variables has this check."""
    table: Check | None = omitted_if_none()
    """Only a program that looks up a table has this check. Its value is the share of the best confirmed step."""
    ignores: IgnoresCheck | None = omitted_if_none()
    replacement: ReplacementCheck | None = omitted_if_none()
    """Only a hypothesis with selectors has this check. It bears on `explains`, and not on the verdict."""

    def by_name(self) -> dict[str, Check]:
        return {name: check for name, check in self if isinstance(check, Check)}

    @property
    def circuit_passed(self) -> bool:
        return self.alone.passed and self.ablated.passed and self.control.passed

    def failed(self) -> list[str]:
        """List the checks that keep the verdict from being a pass, the inconclusive ones included."""
        return [name for name, check in self.by_name().items() if not check.passed and check is not self.replacement]


class Count(Record):
    hits: int
    count: int


class FinerVariableResult(Record):
    """The step together with one token, which accounts for much more of the sites' effect."""

    name: str
    share: float


class VariableResult(Record):
    """How one step of the program fared under interchange interventions."""

    sites: list[str]
    status: Status
    reason: str
    share: Estimate | None = None
    """The share of its sites' effect that it accounts for, with the pairs of the attempts `pooled_with`."""
    changed: Estimate | None
    unchanged: Estimate | None
    control: Estimate | None
    pairs: tuple[int, int]
    claim: str
    """Identifies this step of this program at these sites of these weights, across attempts."""
    informative: bool | None = None
    """None unless the model's output follows the step."""
    counts: dict[str, Count]
    """For each kind of pair in this attempt, how many there were and on how many the model followed."""
    pooled_with: list[str] | None = omitted_if_none()
    """The status also rests on the pairs of these earlier attempts."""
    size: Estimate | None = omitted_if_none()
    """For a graded program, this is how far the model's logits move, as a share of the prediction."""
    finer: FinerVariableResult | None = omitted_if_none()
    from_the_cue: Estimate | None = omitted_if_none()
    """For heads that write the output, the share of their effect that they read from the step's token."""
    per_row: tuple[list[float], list[float]] | None = omitted_if_none()
    """Each row's squared effect that the step accounts for, and its whole squared effect."""
    idle: list[str] | None = omitted_if_none()
    """Redundant sites: the others carry the step as well without them."""

    @property
    def needed(self) -> list[str]:
        return [site for site in self.sites if site not in (self.idle or ())]


class StepRecord(Record):
    """One variable of the causal model. One without sites is untested."""

    parents: list[str]
    at_every_position: bool
    sites: list[str]
    status: Status


class SelectorRecord(Record):
    heads: list[str]
    reads: list[str]


class CausalModelRecord(Record):
    """The hypothesis as the lab compiled it."""

    steps: dict[str, StepRecord]
    output_parents: list[str]
    selectors: dict[str, SelectorRecord]


class StepCount(Record):
    confirmed: int
    total: int

    def __str__(self) -> str:
        return f"{self.confirmed} of {counted(self.total, 'step')} confirmed"


class ShiftedMiss(Record):
    shift: str
    prompt: str
    model: str
    predict: str | list[str] | None


class ShiftedResult(Record):
    """How often the program matches the model on shifted (out-of-distribution) rows."""

    agreement: Estimate | None
    """None where the program made no prediction, or no such row could be made."""
    threshold: float
    passed: bool
    by_shift: dict[str, Count]
    """Of each kind of shift, the rows on which the program makes a prediction."""
    abstained: dict[str, int] = {}
    """How many more of each kind are outside the program's scope."""
    parts: dict[str, Count] = {}
    """The parts that were judged one by one, such as the unseen values at one position."""
    first_misses: list[ShiftedMiss]


class OtherAblation(Record):
    """The circuit's shares under the other kind of ablation, which does not affect the verdict."""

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
    is_clear: list[bool] | None = omitted_if_none()
    """Whether the model has a clear preference. Only those rows count for `agreement`."""
    model: list[float | None]
    """This and the next three are None on a row on which this attempt did not measure the circuit."""
    empty: list[float | None]
    alone: list[float | None]
    ablated: list[float | None]


class VerificationHeadline(Record):
    """The fields of an attempt's record that its notebook entry repeats."""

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
    """The model's alias, or None for the investigation's first."""
    checks: Checks
    caveats: list[str]
    program: str
    """A hash of the program that comments, layout and renaming leave the same."""
    refuted: dict[str, str]
    """Maps each refuted step to its claim."""
    explains: Explains | None = None
    """How much a pass has shown."""
    steps: StepCount | None = None
    """None in a notebook entry of the first release. Its record has the count."""
    next: str | None = omitted_if_none()
    """What blocks the next level, and what to try."""
    protocol: int

    @property
    def worded(self) -> str:
        return worded(self.verdict, self.explains, self.steps)


class VerificationRecord(VerificationHeadline, Versioned):
    """All that is stored of one attempt: the hypothesis, the verdict, and every number behind it."""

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
    """The faithfulness that the circuit loses without each member."""
    templates: dict[str, TemplateResult]
    controls: list[float]
    """Each random set's faithfulness."""
    controls_ablated: list[float]
    """For directions, this is the share that is left when each random one is projected out."""
    served: str
    """What replaced an ablated site."""
    set_aside: list[SetAside]
    per_row: VerificationPerRow
    examples: list[Example]
    spent: list[list[int]]
    """These prompts can no longer be held out."""
    causal_model: CausalModelRecord
    shifted: ShiftedResult | None = omitted_if_none()
    replacement: ReplacementResult | None = omitted_if_none()
    padding: list[str] | None = omitted_if_none()
    """Redundant members, without all of which the circuit is as faithful. None if they were not sought."""
    pooled_with: dict[str, list[str]] | None = omitted_if_none()
    """The checks of the `program` and of the `circuit` also rest on the rows of these earlier attempts."""
    control_rows: list[int] | None = omitted_if_none()
    """Each random set ran on this many rows. In a record without this, each ran on all."""
    circuit_measured_in: str | None = omitted_if_none()
    """The earlier attempt from which all measurements of the circuit were reused."""
    ignores: list[str] = []
    details: bool = True
    """Whether the attempt was asked for the evidence that decides nothing."""
    looks: list[int] | None = omitted_if_none()
    """How many of the examples the checks had at first, and each time that one was in doubt."""
    walkthrough: Walkthrough | None = omitted_if_none()


def worded(verdict: str, explains: Explains | None, steps: StepCount | None) -> str:
    """Word a verdict with how much it has shown, as "verified, explains variables (1 of 2 steps confirmed)"."""
    text = f"{verdict}, explains {explains}" if explains else verdict
    return f"{text} ({steps})" if steps and steps.total else text


def headline(verdict: str, mechanism: Status, explains: Explains | None, steps: StepCount | None) -> str:
    """Word the line that opens a report. Scripts may look for its first two sentences, so they stay as they are."""
    sentences = [f"Verdict: {verdict}.", f"Mechanism: {mechanism}."]
    if explains:
        sentences.append(f"Explains: {explains}.")
    if steps and steps.total:
        sentences.append(f"{steps}.")
    return " ".join(sentences)
