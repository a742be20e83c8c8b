"""Turns an attempt's checks into its verdict, and decides what a pass explains: the outputs, variables or circuit.

`explains` always uses the default thresholds, so that it means the same in every report.
"""

from collections.abc import Iterator

from glassbox.core.errors import listed
from glassbox.core.thresholds import MIN_VERDICT_ROWS, Thresholds
from glassbox.records.verification import PASSES, Checks, Explains, Verdict
from glassbox.verify.checks import checks
from glassbox.verify.evidence import Evidence
from glassbox.verify.mechanism import overall_status


def verdict(evidence: Evidence, thresholds: Thresholds) -> Verdict:
    checked = checks(evidence, thresholds)
    if has_too_few_rows(evidence, thresholds):
        return "partial"
    others = (checked.agreement, checked.alone, checked.ablated, checked.control)
    is_confirmed = checked.mechanism is not None and checked.mechanism.status == "confirmed"
    all_fail = not is_confirmed and all(check.outcome == "FAILED" for check in others)
    if checked.behavior.outcome == "FAILED" or all_fail:
        return "failed"
    if checked.failed():
        return "partial"
    if checks(evidence, Thresholds()).failed():
        return "relaxed-pass"
    return "screening-pass" if evidence.quantized else "verified"


def has_too_few_rows(evidence: Evidence, thresholds: Thresholds) -> bool:
    """Return whether the rows are too few to decide. Even few can show that the model does not do the task."""
    return evidence.rows < MIN_VERDICT_ROWS and evidence.circuit.outcomes(thresholds)[0] != "failed"


def explains(evidence: Evidence, checked: Checks, verdict: Verdict) -> Explains | None:
    if verdict not in PASSES:
        return None
    if any(short_of_variables(evidence)):
        return "outputs"
    return "variables" if any(short_of_circuit(evidence, checked)) else "circuit"


def short_of_variables(evidence: Evidence) -> Iterator[str]:
    """Yield each reason for which a pass does not explain the variables, with what to try."""
    threshold = Thresholds().mechanism
    if overall_status(evidence.steps, threshold) != "confirmed":
        for step in evidence.steps:
            if step.variable.sites and (judged := step.judge(threshold)).status != "confirmed":
                yield f"Step {step.name} is not confirmed: {judged.reason}."
        yield "No step of the output is confirmed. Find one's sites with alignment, and list them in variables."
    if evidence.shifted and evidence.shifted.out_of_scope:
        kinds = listed(evidence.shifted.out_of_scope)
        yield f"The program abstains on most shifted rows with {kinds}. Extend it; counterexamples makes such prompts."


def short_of_circuit(evidence: Evidence, checked: Checks) -> Iterator[str]:
    """Yield each further reason for which a pass does not explain the circuit, with what to try."""
    if evidence.reads_label:
        yield "The program reads each row's label. Compute that from the tokens, as the model does."
    for step in evidence.steps:
        judged = step.judge(Thresholds().mechanism)
        if step.name not in evidence.position_only_steps and not judged.holds:
            remedy = "" if step.variable.sites else " Find its sites with alignment, or make it a helper."
            yield f"The model was not shown to follow step {step.name}: {judged.reason}.{remedy}"
    replacement = checked.replacement
    if replacement is None:
        yield "No selectors stand in for the circuit's attention. Give every head one, and try them with replacement."
    elif not replacement.passed:
        found = f"they recover {replacement.value:.2f} of the KL, with the same output on {replacement.same_output:.2f}"
        remedy = "Add held-out rows, or improve them" if replacement.inconclusive else "Improve them"
        reason = "; ".join(replacement.faults) or found
        yield f"The selectors were not shown to explain the attention: {reason}. {remedy} with replacement."
    if evidence.circuit.is_mostly_redundant:
        yield "The circuit was not shown to need half of its members. Remove its padding, or prune it."
