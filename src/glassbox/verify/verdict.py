"""Turns measurements into checks, and checks into the verdict. It runs nothing."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypedDict

from glassbox.core import stats
from glassbox.core.estimate import Estimate, Interval
from glassbox.core.thresholds import FEWEST_ROWS, Thresholds
from glassbox.records.verification import (
    AgreementCheck,
    BehaviorCheck,
    Check,
    Checks,
    ControlCheck,
    FaithfulnessCheck,
    MechanismCheck,
    Verdict,
)
from glassbox.verify.agreement import Agreement
from glassbox.verify.circuit import CONTROLS, EMPTY, MODEL, CircuitEvidence
from glassbox.verify.mechanism import Variable, overall_status


@dataclass(frozen=True)
class Evidence:
    """This is all that an attempt measured."""

    circuit: CircuitEvidence
    agreement: Agreement
    variables: Sequence[Variable]
    rows: int
    quantized: bool


def verdict(evidence: Evidence, thresholds: Thresholds) -> Verdict:
    checked = checks(evidence, thresholds)
    passed = [name for name, check in checked.by_name().items() if check.passed]
    if not checked.behavior.passed or passed == ["behavior"]:
        return "failed"
    if checked.failed() or evidence.rows < FEWEST_ROWS:
        return "partial"
    if checks(evidence, Thresholds()).failed():
        return "relaxed-pass"
    return "screening-pass" if evidence.quantized else "verified"


def checks(evidence: Evidence, thresholds: Thresholds) -> Checks:
    circuit = evidence.circuit
    return Checks(
        behavior=_behavior(circuit, thresholds),
        agreement=_agreement(evidence.agreement, thresholds),
        alone=FaithfulnessCheck(
            **_measured(circuit.alone),
            threshold=thresholds.alone,
            upper_threshold=thresholds.alone_max,
            passed=circuit.alone is not None and is_faithful(circuit.alone.value, thresholds),
        ),
        ablated=Check(
            **_measured(circuit.ablated),
            threshold=thresholds.ablated,
            passed=circuit.ablated is not None and circuit.ablated.value <= thresholds.ablated,
        ),
        control=_control(circuit, thresholds),
        mechanism=_mechanism(evidence.variables, thresholds) if evidence.variables else None,
    )


def is_faithful(share: float, thresholds: Thresholds) -> bool:
    return thresholds.alone <= share <= thresholds.alone_max


def _behavior(circuit: CircuitEvidence, thresholds: Thresholds) -> BehaviorCheck:
    """Check that the model does the task, and that the empty circuit does not."""
    model = stats.proportion(circuit.behavior.prefers[MODEL])
    empty = stats.proportion(circuit.behavior.prefers[EMPTY])
    passed = model.value >= thresholds.behavior > empty.value and circuit.alone is not None
    return BehaviorCheck(**_measured(model), threshold=thresholds.behavior, passed=passed, empty=empty.value)


def _agreement(agreement: Agreement, thresholds: Thresholds) -> AgreementCheck:
    share = agreement.share.value
    return AgreementCheck(
        **_measured(agreement.share),
        threshold=thresholds.agreement,
        passed=share >= thresholds.agreement and share > agreement.best_constant,
        best_constant=agreement.best_constant,
    )


def _control(circuit: CircuitEvidence, thresholds: Thresholds) -> ControlCheck:
    """Run a permutation test. A random set is ahead if its share is as near to 1, so overshooting is no advantage.

    A random subspace is also ahead if projecting it out does as much harm.
    """
    if circuit.alone is None or circuit.ablated is None or not circuit.controls:
        return ControlCheck(**_measured(None), threshold=thresholds.control, passed=False, sets=0, median=None)
    is_ahead = [abs(share - 1) <= abs(circuit.alone.value - 1) for share in circuit.controls]
    for index, share in enumerate(circuit.controls_ablated):
        is_ahead[index] |= share <= circuit.ablated.value
    p_value = (1 + sum(is_ahead)) / (1 + len(is_ahead))
    # A small model may have too few sets for that p-value. Then all were tried, and the circuit must lead.
    leads_all = len(is_ahead) < CONTROLS and not any(is_ahead)
    typical = median(circuit.controls)
    return ControlCheck(
        value=p_value,
        interval=stats.proportion([True, *is_ahead]).interval,
        threshold=thresholds.control,
        passed=(p_value <= thresholds.control or leads_all) and not is_faithful(typical, thresholds),
        sets=len(is_ahead),
        sets_ahead=sum(is_ahead),
        median=typical,
    )


def _mechanism(variables: Sequence[Variable], thresholds: Thresholds) -> MechanismCheck:
    """Check that every variable is confirmed. The value is the worst accuracy of any."""
    shares = [share for variable in variables for share in (variable.accuracy.changed, variable.accuracy.unchanged)]
    worst = min(filter(None, shares), key=lambda share: share.value, default=None)
    status = overall_status(variables, thresholds.mechanism)
    return MechanismCheck(
        **_measured(worst), threshold=thresholds.mechanism, passed=status == "confirmed", status=status
    )


class _Measured(TypedDict):
    value: float | None
    interval: Interval


def _measured(estimate: Estimate | None) -> _Measured:
    if estimate is None:
        return {"value": None, "interval": None}
    return {"value": estimate.value, "interval": estimate.interval}
