"""Turns a step's interchange measurements into its status.

refuted     it surely accounts for less than half of its sites' effect
confirmed   it accounts for the threshold's share, its sites move the model on most pairs, and it is informative
untested    anything else, with the reason and what to try
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from glassbox.core.estimate import Estimate
from glassbox.core.sequential import Sample, decide
from glassbox.core.sites import Site
from glassbox.core.stats import Ratio, Tally
from glassbox.core.thresholds import MAJORITY
from glassbox.core.tokenizer import Tokens
from glassbox.programs.granularity import FinerVariable
from glassbox.programs.pairs import MIN_PAIRS
from glassbox.records.verification import Status


@dataclass(frozen=True)
class Interchanges:
    """The results of some pairs. Those of several attempts can be added."""

    share: Ratio = field(default_factory=Ratio)
    tallies: Mapping[str, Tally] = field(default_factory=dict)
    """How often the model follows the program, by the kind of pair: changed, unchanged, apart or attention."""

    def __add__(self, other: "Interchanges") -> "Interchanges":
        kinds = {**self.tallies, **other.tallies}
        return Interchanges(self.share + other.share, {kind: self.tally(kind) + other.tally(kind) for kind in kinds})

    def tally(self, kind: str) -> Tally:
        return self.tallies.get(kind, Tally())

    def accuracy(self, kind: str) -> Estimate | None:
        return self.tally(kind).share if self.tally(kind).count else None

    @property
    def accounted_for(self) -> Estimate | None:
        """Return the share, limited to the range from 0 to 1."""
        if not self.share.count:
            return None
        share = self.share.share
        low, value, high = (min(1, max(0, each)) for each in sorted([share.value, *(share.interval or (0, 1))]))
        return Estimate(value, (low, high))

    @property
    def pairs(self) -> tuple[int, int]:
        """Count the pairs that should change, and the others."""
        return self.tally("changed").count, self.tally("unchanged").count


@dataclass(frozen=True)
class StepEvidence:
    own: Interchanges = field(default_factory=Interchanges)
    earlier: Interchanges = field(default_factory=Interchanges)
    untestable: str | None = None
    """Why the step cannot be tested, if it cannot."""
    control: Estimate | None = None
    """The accuracy on changing pairs at matched control sites."""
    size: Estimate | None = None
    """For a graded program, how far the model's logit difference moves, as a share of the predicted change."""
    finer: FinerVariable | None = None
    obstacle: str | None = None
    """Why passing would show nothing."""
    from_the_cue: Ratio | None = None
    unused: str | None = None
    """Set if the step's values make distinctions that the program never uses, which no pair can test."""
    idle: Sequence[Site] = ()
    """Redundant sites: the others carry the step as well without them."""
    made: frozenset[Tokens] = frozenset()
    """The edited prompts that were shown to the model."""

    @property
    def pooled(self) -> Interchanges:
        pooled = self.own + self.earlier
        return Interchanges(pooled.share, {kind: pooled.tally(kind) for kind in self.own.tallies})


@dataclass(frozen=True)
class StepStatus:
    status: Status
    reason: str
    holds: bool = False
    """Whether the model follows the step. That confirms it only if it is also informative."""
    informative: bool | None = None
    moves_attention: bool = False
    """Whether patching it moves the attention of the heads whose selectors read it, as predicted."""
    is_in_doubt: bool = False
    """Whether more rows could change the status."""


def step_status(evidence: StepEvidence, threshold: float) -> StepStatus:
    if evidence.untestable:
        return StepStatus("untested", evidence.untestable)
    pooled = evidence.pooled
    share, attention = pooled.accounted_for, pooled.tally("attention")
    moves_attention = attention.count >= MIN_PAIRS
    if share and min(pooled.pairs) < MIN_PAIRS:
        return StepStatus("untested", too_few_pairs(pooled.pairs), is_in_doubt=True)
    if not share and not moves_attention:
        reason = f"it needs {MIN_PAIRS} pairs on which a head should attend elsewhere; add rows"
        return StepStatus("untested", reason, is_in_doubt=True)

    findings: dict[str, Sample] = {}
    if share:
        findings[f"it accounts for {share.value:.2f} of its sites' effect"] = pooled.share
    if moves_attention:
        findings[f"the heads that read it attend as predicted on {attention.share.value:.2f} of pairs"] = attention
    shortfall = _shortfall(findings, evidence, threshold)
    if shortfall:
        return shortfall

    found = ", and ".join(findings)
    if evidence.unused:
        return StepStatus("untested", evidence.unused)
    if evidence.obstacle:
        reading = evidence.from_the_cue
        is_in_doubt = reading is not None and reading.count > 0 and decide(reading, MAJORITY) == "inconclusive"
        reason = f"{found}, but that shows nothing, since {evidence.obstacle}"
        return StepStatus("untested", reason, holds=True, informative=False, is_in_doubt=is_in_doubt)
    if evidence.from_the_cue:
        found += f", and they take {evidence.from_the_cue.share.value:.2f} of that from the token that the step reads"
    return StepStatus("confirmed", found, True, True if share else None, moves_attention)


def too_few_pairs(pairs: tuple[int, int]) -> str:
    return f"it needs {MIN_PAIRS} pairs that change the output and as many that do not, and has {pairs}; add rows"


def _shortfall(findings: Mapping[str, Sample], evidence: StepEvidence, threshold: float) -> StepStatus | None:
    """Return the status of a step that the model was not shown to follow, or None if it was."""
    finer = evidence.finer
    advice = f"; a finer variable, {finer.name}, accounts for about {finer.share:.2f}" if finer else ""
    for finding, sample in findings.items():
        if decide(sample, MAJORITY) == "failed":
            return StepStatus("refuted", f"{finding}, which is surely less than half{advice}")
    changed = evidence.pooled.tally("changed")
    moves = decide(changed, MAJORITY) if changed.count else "passed"
    accuracy = changed.share.value if changed.count else 0
    too_weak = f"its sites move the model as predicted on only {accuracy:.2f} of pairs; add sites that carry it"
    for finding, sample in findings.items():
        outcome = decide(sample, threshold)
        if outcome != "passed":
            is_settled = outcome == "failed" and decide(sample, MAJORITY) == "passed"
            judged = f"less than the {threshold} that confirms it" if outcome == "failed" else "inconclusive"
            # Sites that hardly move the model are the fault to name, since a share of so small an effect says little.
            reason = too_weak if moves == "failed" else f"{finding}, which is {judged}{advice}"
            return StepStatus("untested", reason, is_in_doubt=not is_settled)
    if moves != "passed":
        return StepStatus("untested", too_weak, is_in_doubt=moves == "inconclusive")
    if evidence.control and evidence.control.value >= threshold * accuracy:
        return StepStatus("untested", "other sites do as well, so the test does not single these out")
    return None
