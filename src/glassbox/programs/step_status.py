"""Turns a step's interchange measurements into its status: confirmed, refuted or untested.

A step is refuted only if a whole confidence interval is below the threshold. One that merely misses the threshold is
untested, and needs more pairs.
"""

from dataclasses import dataclass

from glassbox.core.stats import Tally
from glassbox.programs.interchange import PairKind, StepEvidence
from glassbox.programs.pairs import MIN_PAIRS
from glassbox.records.verification import Status

_PAIRS: dict[PairKind, str] = {
    "changed": "where the output should change",
    "unchanged": "where the output should stay",
    "apart": "where the output should be neither the base's nor the source's",
    "held": "where a later step is held",
    "attention": "where a head should attend elsewhere",
}
_MAJORITY = 0.5
_SIZES = (0.5, 2.0)
"""A graded program's logits must be right within these factors."""

MAY_BE_THE_OUTPUT = (
    "the step's value may be simply the output; align a later step that it feeds, or use rows in which a second input "
    "changes the output too"
)


@dataclass(frozen=True)
class StepStatus:
    status: Status
    reason: str
    holds: bool = False
    """Whether the model follows the step. That confirms it only if it is also informative."""
    informative: bool | None = None
    moves_attention: bool = False
    """Whether patching it moves the attention of the heads whose selectors read it, as predicted."""


def step_status(evidence: StepEvidence, threshold: float) -> StepStatus:
    if evidence.untestable:
        return StepStatus("untested", evidence.untestable)
    refutation = _refutation(evidence, threshold)
    if refutation:
        return StepStatus("refuted", refutation)
    doubt = _doubt(evidence, threshold)
    if doubt:
        return StepStatus("untested", doubt)
    if evidence.uninformative:
        reason = f"the model follows it, but that shows nothing, since {evidence.uninformative}"
        return StepStatus("untested", reason, holds=True, informative=False)
    if evidence.unused and not evidence.depends_on_one_token:
        return StepStatus("untested", holds_too_much(evidence.unused))
    if evidence.may_be_the_output and evidence.tallies.get("held", Tally()).count < MIN_PAIRS:
        return StepStatus("untested", MAY_BE_THE_OUTPUT, holds=True)
    moves_attention = "attention" in _decisive(evidence)
    if "changed" not in evidence.tallies:
        return StepStatus(
            "confirmed", "the heads that read it follow it under interchange", True, None, moves_attention
        )
    return StepStatus("confirmed", "the model follows it under interchange", True, True, moves_attention)


def holds_too_much(unused: str) -> str:
    return f"its value holds more than predict uses: {unused}; return just the part that is used"


def too_few_pairs(pairs: tuple[int, int]) -> str:
    needs = f"it needs {MIN_PAIRS} pairs that change the output and as many that do not"
    return f"{needs}, and has {pairs}; ask for more rows"


def _decisive(evidence: StepEvidence) -> dict[PairKind, Tally]:
    return {kind: tally for kind, tally in evidence.tallies.items() if tally.count >= MIN_PAIRS}


def _refutation(evidence: StepEvidence, threshold: float) -> str | None:
    for kind, tally in _decisive(evidence).items():
        if tally.is_surely_below(threshold):
            return f"the model follows it on {tally.share.value:.2f} of the pairs {_PAIRS[kind]}"
    size, finer = evidence.size, evidence.finer
    if size and (size.is_surely_below(_SIZES[0]) or size.is_surely_above(_SIZES[1])):
        return f"the model's logits move {size.value:.2f} times as far as the program's"
    if finer and finer.moves.share.is_surely_above(_MAJORITY):
        return (
            f"it is too coarse: {finer.name} moves the model on {finer.moves.share.value:.2f} of the pairs where the "
            "step says that nothing should change"
        )
    return None


def _doubt(evidence: StepEvidence, threshold: float) -> str | None:
    if "changed" in evidence.tallies and min(evidence.pairs) < MIN_PAIRS:
        return too_few_pairs(evidence.pairs)
    if not _decisive(evidence):
        return f"it needs {MIN_PAIRS} pairs {_PAIRS['attention']}; ask for more rows"
    for kind, tally in _decisive(evidence).items():
        if not tally.reaches(threshold):
            share = f"{tally.share.value:.2f} of {tally.count} pairs {_PAIRS[kind]}"
            return f"the model follows it on {share}, which is inconclusive; ask for more rows"
    size, finer = evidence.size, evidence.finer
    if size and not _SIZES[0] <= size.value <= _SIZES[1]:
        return f"the model's logits move {size.value:.2f} times as far as the program's, which is inconclusive"
    if finer and finer.moves.share.value > _MAJORITY:
        share = f"{finer.moves.share.value:.2f} of {finer.moves.count} pairs"
        return f"it may be too coarse: {finer.name} moves the model on {share} where nothing should change"
    if evidence.control and evidence.control.value >= threshold:
        return "other sites do as well, so the test does not single these out"
    return None
