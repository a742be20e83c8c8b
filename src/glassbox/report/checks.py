"""Writes a report's section on the checks of one attempt."""

from collections.abc import Iterator

from glassbox.core.estimate import Estimate
from glassbox.core.text import counted, format_number
from glassbox.records.verification import VerificationRecord
from glassbox.report.blocks import Block, Item
from glassbox.report.case import Case
from glassbox.report.words import estimate


def checks_of(case: Case) -> Iterator[Block]:
    attempt = case.attempt
    yield Block("heading" if case.leads else "subheading", "The checks", id=case.anchor("checks"))
    requirements = _requirements(attempt)
    rows = [
        [name, estimate(check), requirements[name], check.outcome] for name, check in attempt.checks.by_name().items()
    ]
    yield Block("table", rows=[["Check", "Value [95% interval]", "Required", "Result"], *rows])
    yield Block("plot", "The checks against their thresholds and controls", id=attempt.id)
    yield Block("items", items=list(map(Item, _evidence(attempt))))


def _requirements(attempt: VerificationRecord) -> dict[str, str]:
    checks = attempt.checks
    behavior, agreement, alone, control = checks.behavior, checks.agreement, checks.alone, checks.control
    requirements = {
        "behavior": f"the model prefers the answer on at least {behavior.threshold} of rows, and the empty circuit "
        f"({format_number(behavior.empty)}) does so seldom or clearly less strongly",
        "agreement": f"the program matches the model on at least {agreement.threshold} of clear rows, and beats a "
        f"constant ({format_number(agreement.best_constant)})",
        "alone": f"faithfulness, the share that the circuit keeps alone, is {alone.threshold} to "
        f"{alone.upper_threshold}",
        "ablated": f"a share of at most {checks.ablated.threshold} is left when the circuit is ablated",
        "control": f"p is at most {control.threshold} against {control.sets} random sets, whose median faithfulness "
        f"({format_number(control.median)}) would fail",
    }
    if checks.size:
        requirements["size"] = (
            f"the program's logit differences overlap the model's by at least {checks.size.threshold}"
        )
    if checks.features:
        requirements["features"] = (
            f"on {checks.features.threshold} of edits, the program's answer comes from the edited token's features"
        )
    if checks.shifted:
        requirements["shifted"] = (
            f"on no kind of shifted row is agreement surely below {checks.shifted.threshold}; the worst is "
            f"{checks.shifted.part or 'unknown'}"
        )
    if checks.mechanism:
        total = attempt.steps.total if attempt.steps else len(attempt.variables)
        requirements["mechanism"] = (
            f"no aligned step ({len(attempt.variables)} of {counted(total, 'step')}) is surely below "
            f"{checks.mechanism.threshold} under interchange"
        )
    if checks.table:
        requirements["table"] = (
            "since the program looks up the model's own answers, an informative step is confirmed with a share of at "
            f"least {checks.table.threshold}"
        )
    if checks.ignores:
        requirements["ignores"] = (
            f"changing {', '.join(checks.ignores.effects)} moves the logit difference by at most "
            f"{checks.ignores.threshold} of it"
        )
    if checks.replacement:
        replacement = checks.replacement
        requirements["replacement"] = (
            f"for explains alone: the selectors recover {replacement.threshold} of the KL, beat the mean pattern, and "
            f"give the same output on {replacement.same_output_threshold} ({format_number(replacement.same_output)})"
        )
    return requirements


def _evidence(attempt: VerificationRecord) -> Iterator[str]:
    evidence = attempt.evidence
    means = {"model": evidence.model, "alone": evidence.alone, "ablated": evidence.ablated, "empty": evidence.empty}
    yield f"Ablation: {attempt.served} (corruption: {attempt.corruption or 'none'})."
    yield f"{attempt.metric}: {_listed_estimates(means)}."
    yield (
        f"Top-1 accuracy: the model {estimate(evidence.model_top1)}, "
        f"the circuit alone {estimate(evidence.circuit_top1)}."
    )
    yield f"KL from the model to the circuit alone: {estimate(evidence.circuit_kl)} nats."
    other, worst = evidence.other_ablation, evidence.worst_template
    if other:
        shares = f"alone {estimate(other.alone)}, ablated {estimate(other.ablated)}"
        yield f"Under {other.mode} ablation, the shares are: {shares}."
    if worst:
        yield f"The worst template, with faithfulness {estimate(worst.alone)} on {worst.rows} rows: {worst.template}"


def _listed_estimates(estimates: dict[str, Estimate]) -> str:
    return "; ".join(f"{name} {estimate(value)}" for name, value in estimates.items())
