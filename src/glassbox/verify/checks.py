"""Judges an attempt's measurements against the thresholds, as named checks.

`docs/architecture.md` lists the steps that add a check.
"""

from collections.abc import Sequence
from statistics import median
from typing import TypedDict

from glassbox.core import stats
from glassbox.core.estimate import Estimate, Interval
from glassbox.core.thresholds import MAX_EMPTY_CIRCUIT_RATE, Thresholds
from glassbox.records.verification import (
    AgreementCheck,
    BehaviorCheck,
    Check,
    Checks,
    ControlCheck,
    FaithfulnessCheck,
    MechanismCheck,
)
from glassbox.verify.agreement import Agreement
from glassbox.verify.circuit import EMPTY, MODEL, CircuitEvidence
from glassbox.verify.controls import CONTROLS
from glassbox.verify.evidence import Evidence
from glassbox.verify.explains import replacement_check
from glassbox.verify.mechanism import Step, overall_status

_MIN_GAP_SHARE = 0.2
"""Where the empty circuit prefers the answer too, the circuit's kinds must add this share of the metric."""


def checks(evidence: Evidence, thresholds: Thresholds) -> Checks:
    circuit = evidence.circuit
    return Checks(
        behavior=_behavior(circuit, thresholds),
        agreement=_agreement(evidence.agreement, thresholds),
        alone=FaithfulnessCheck(
            **_measured(evidence.alone),
            threshold=thresholds.alone,
            upper_threshold=thresholds.alone_max,
            passed=evidence.alone is not None and is_faithful(evidence.alone.value, thresholds),
        ),
        ablated=Check(
            **_measured(evidence.ablated),
            threshold=thresholds.ablated,
            passed=evidence.ablated is not None and evidence.ablated.value <= thresholds.ablated,
        ),
        control=_control(circuit, thresholds),
        mechanism=_mechanism(evidence.steps, thresholds) if evidence.has_mechanism else None,
        replacement=replacement_check(evidence.replacement) if evidence.replacement else None,
    )


def is_faithful(share: float, thresholds: Thresholds) -> bool:
    return thresholds.alone <= share <= thresholds.alone_max


def _behavior(circuit: CircuitEvidence, thresholds: Thresholds) -> BehaviorCheck:
    """Check that the model does the task, and that the circuit's kinds matter to it.

    An empty circuit may prefer the answer from a prior. That is no fault, if the metric still falls without them.
    """
    model, empty, metric = circuit.prefers, circuit.empty_prefers, circuit.metric
    gap = stats.mean(metric[MODEL] - metric[EMPTY])
    is_real = gap.excludes_zero and gap.value >= _MIN_GAP_SHARE * abs(metric[[MODEL, EMPTY]].mean(1)).max()
    kinds_matter = circuit.has_gap and (empty < MAX_EMPTY_CIRCUIT_RATE or bool(is_real))
    passed = model.value >= thresholds.behavior and kinds_matter
    return BehaviorCheck(**_measured(model), threshold=thresholds.behavior, passed=passed, empty=empty)


def _agreement(agreement: Agreement, thresholds: Thresholds) -> AgreementCheck:
    share = agreement.share.value
    lowest = share if agreement.with_working_rows is None else min(share, agreement.with_working_rows)
    return AgreementCheck(
        **_measured(agreement.share),
        threshold=thresholds.agreement,
        passed=lowest >= thresholds.agreement and share > agreement.best_constant,
        best_constant=agreement.best_constant,
        with_working_rows=agreement.with_working_rows,
    )


def _control(circuit: CircuitEvidence, thresholds: Thresholds) -> ControlCheck:
    """Return the permutation test against random circuits.

    A circuit with every site of its kinds has no control, and passes if at least half of its members are needed.
    """
    sets, ahead = len(circuit.controls.shares), circuit.controls.ahead
    if not sets:
        passed = not circuit.is_mostly_redundant
        return ControlCheck(**_measured(None), threshold=thresholds.control, passed=passed, sets=0, median=None)
    p_value = (1 + ahead) / (1 + sets)
    # A small model may have too few sets for that p-value. Then all were tried, and the circuit must lead.
    leads_all = sets < CONTROLS and not ahead
    typical = median(circuit.controls.shares)
    return ControlCheck(
        value=p_value,
        interval=stats.Tally(1 + ahead, 1 + sets).share.interval,
        threshold=thresholds.control,
        passed=(p_value <= thresholds.control or leads_all) and not is_faithful(typical, thresholds),
        sets=sets,
        sets_ahead=ahead,
        median=typical,
    )


def _mechanism(steps: Sequence[Step], thresholds: Thresholds) -> MechanismCheck:
    """Check that no step is refuted. The value is the worst accuracy of any."""
    shares = [step.pooled.share(kind) for step in steps for kind in ("changed", "unchanged")]
    worst = min(filter(None, shares), key=lambda share: share.value, default=None)
    status = overall_status(steps, thresholds.mechanism)
    return MechanismCheck(**_measured(worst), threshold=thresholds.mechanism, passed=status != "refuted", status=status)


class _Measured(TypedDict):
    value: float | None
    interval: Interval


def _measured(estimate: Estimate | None) -> _Measured:
    if estimate is None:
        return {"value": None, "interval": None}
    return {"value": estimate.value, "interval": estimate.interval}
