"""Judges an attempt's measurements against the thresholds, as named checks.

`docs/architecture.md` lists the steps that add a check.
"""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import TypedDict

from glassbox.core import stats
from glassbox.core.estimate import Interval
from glassbox.core.sequential import Outcome, Sample, combined, decide, deciding_bounds
from glassbox.core.stats import Ratio
from glassbox.core.thresholds import (
    FROM_THE_CUE,
    LOGIT_SIZE,
    MAJORITY,
    MAX_EMPTY_CIRCUIT_RATE,
    MAX_IGNORED_EFFECT,
    SHIFTED_AGREEMENT,
    Thresholds,
)
from glassbox.methods.circuits import ENOUGH_SETS
from glassbox.records.verification import (
    AgreementCheck,
    BehaviorCheck,
    Check,
    Checks,
    ControlCheck,
    FaithfulnessCheck,
    IgnoresCheck,
    MechanismCheck,
    ShiftedCheck,
    SizeCheck,
)
from glassbox.verify.circuit import EMPTY, MODEL, CircuitEvidence
from glassbox.verify.evidence import Evidence
from glassbox.verify.mechanism import Step, overall_status
from glassbox.verify.replacement import replacement_check
from glassbox.verify.shifted import Shifted

_MIN_GAP_SHARE = 0.2
"""Where the empty circuit prefers the answer too, the circuit's kinds must add this share of the metric."""


def checks(evidence: Evidence, thresholds: Thresholds) -> Checks:
    circuit, agreement, size = evidence.circuit, evidence.agreement, evidence.agreement.size
    (alone, ablated), (behavior, of_alone, of_ablated) = circuit.shares, circuit.outcomes(thresholds)
    return Checks(
        behavior=BehaviorCheck(
            **_judged(circuit.prefers, thresholds.behavior, behavior if _kinds_matter(circuit) else "failed"),
            empty=circuit.empty_prefers,
        ),
        agreement=AgreementCheck(
            **_judged(agreement.tally, thresholds.agreement, agreement.outcome(thresholds.agreement)),
            best_constant=agreement.best_constant,
            unclear_rows=agreement.is_clear.count(False),
            on_counterfactuals=agreement.on_counterfactuals,
        ),
        size=SizeCheck(**_judged(size.overlap, LOGIT_SIZE), scale=size.scale) if size else None,
        features=Check(**_judged(evidence.from_the_cue, FROM_THE_CUE)) if evidence.from_the_cue else None,
        shifted=_shifted(evidence.shifted) if evidence.shifted else None,
        alone=FaithfulnessCheck(**_judged(alone, thresholds.alone, of_alone), upper_threshold=thresholds.alone_max),
        ablated=Check(**_judged(ablated, thresholds.ablated, of_ablated)),
        control=_control(circuit, thresholds),
        mechanism=_mechanism(evidence.steps, thresholds) if evidence.has_mechanism else None,
        table=_table(evidence.steps, thresholds) if evidence.tables else None,
        ignores=_ignores(evidence.ignored) if evidence.ignored else None,
        replacement=replacement_check(evidence.replacement, evidence.earlier_replacements)
        if evidence.replacement
        else None,
    )


def is_faithful(share: float, thresholds: Thresholds) -> bool:
    return thresholds.alone <= share <= thresholds.alone_max


def _kinds_matter(circuit: CircuitEvidence) -> bool:
    """An empty circuit may prefer the answer from a prior. That is no fault, if the metric still falls without them."""
    metric = circuit.metric
    gap = stats.mean(metric[MODEL] - metric[EMPTY])
    is_real = gap.excludes_zero and gap.value >= _MIN_GAP_SHARE * abs(metric[[MODEL, EMPTY]].mean(1)).max()
    return circuit.has_gap and (circuit.empty_prefers < MAX_EMPTY_CIRCUIT_RATE or bool(is_real))


def _shifted(shifted: Shifted) -> ShiftedCheck:
    worst = shifted.tally(shifted.worst) if shifted.worst else stats.Tally()
    judged = _judged(worst, SHIFTED_AGREEMENT, shifted.outcome(shifted.worst) if shifted.worst else "inconclusive")
    judged["passed"] = not shifted.has_failed
    judged["interval"] = deciding_bounds(worst, len(shifted.parts)) if worst.count else None
    judged["inconclusive"] &= not worst.count or worst.hits < worst.count  # A few rows without a miss raise no doubt.
    return ShiftedCheck(**judged, part=shifted.worst)


def _control(circuit: CircuitEvidence, thresholds: Thresholds) -> ControlCheck:
    """Return the permutation test against random circuits.

    A circuit with every site of its kinds has no control, and passes if at least half of its members are needed.
    """
    controls = circuit.controls
    sets, ahead = len(controls.shares), controls.ahead
    if not sets:
        passed = not circuit.is_mostly_redundant
        return ControlCheck(value=None, interval=None, threshold=thresholds.control, passed=passed, sets=0, median=None)
    # A small model may have too few sets for that p-value. Then all were tried, and the circuit must lead.
    leads_all = sets < ENOUGH_SETS and not ahead
    typical = median(controls.shares)
    low, high = stats.Tally(1 + ahead, 1 + sets).share.interval or (0, 1)
    return ControlCheck(
        value=controls.p_value,
        interval=(min(1, controls.looks * low), min(1, controls.looks * high)),
        threshold=thresholds.control,
        passed=(controls.p_value <= thresholds.control or leads_all) and not is_faithful(typical, thresholds),
        sets=sets,
        sets_ahead=ahead,
        median=typical,
        looks=controls.looks,
    )


def _mechanism(steps: Sequence[Step], thresholds: Thresholds) -> MechanismCheck:
    """Check that no step is refuted."""
    pooled = [step.evidence.pooled for step in steps]
    shares = [share for each in pooled for share in (each.accounted_for, each.accuracy("attention")) if share]
    worst = min(shares, key=lambda share: share.value, default=None)
    status = overall_status(steps, thresholds.mechanism)
    return MechanismCheck(
        value=worst.value if worst else None,
        interval=worst.interval if worst else None,
        threshold=MAJORITY,
        passed=status != "refuted",
        inconclusive=status == "untested",
        status=status,
    )


def _table(steps: Sequence[Step], thresholds: Thresholds) -> Check:
    """A table replays the model's own answers, so agreement is circular. Such a program needs an informative step."""
    shares = (step.evidence.pooled.accounted_for for step in steps if step.judge(thresholds.mechanism).informative)
    best = max(filter(None, shares), key=lambda share: share.value, default=None)
    value, interval = (best.value, best.interval) if best else (None, None)
    return Check(value=value, interval=interval, threshold=thresholds.mechanism, passed=best is not None)


def _ignores(effects: Mapping[str, Ratio]) -> IgnoresCheck:
    largest = max(effects.values(), key=lambda effect: effect.share.value)
    outcome = combined(decide(effect, high=MAX_IGNORED_EFFECT) for effect in effects.values())
    by_step = {name: effect.share if effect.count else None for name, effect in effects.items()}
    return IgnoresCheck(**_judged(largest, MAX_IGNORED_EFFECT, outcome), effects=by_step)


class _Judged(TypedDict):
    value: float | None
    interval: Interval
    threshold: float
    passed: bool
    inconclusive: bool


def _judged(sample: Sample, threshold: float, outcome: Outcome | None = None) -> _Judged:
    """Without an outcome, the sample must reach the threshold."""
    outcome = outcome or decide(sample, threshold)
    return {
        "value": sample.share.value if sample.count else None,
        "interval": sample.share.interval if sample.count else None,
        "threshold": threshold,
        "passed": outcome == "passed",
        "inconclusive": outcome == "inconclusive",
    }
