"""Writes a reply's `next`: what blocks the next level, and what to try."""

from collections.abc import Iterator

from glassbox.core.errors import listed
from glassbox.core.text import format_number
from glassbox.core.thresholds import MIN_VERDICT_ROWS, Thresholds
from glassbox.records.verification import Checks, Explains, Verdict
from glassbox.verify.evidence import Evidence
from glassbox.verify.verdict import has_too_few_rows, short_of_circuit, short_of_variables


def next_step(
    evidence: Evidence, checks: Checks, thresholds: Thresholds, verdict: Verdict, explains: Explains | None
) -> str:
    if has_too_few_rows(evidence, thresholds):
        return f"A verdict needs {MIN_VERDICT_ROWS} held-out rows, not {evidence.rows}. Raise rows, or add more data."
    if verdict == "relaxed-pass":
        return (
            "It passes only because a threshold was loosened. Improve the hypothesis until it passes at the defaults."
        )
    if explains is None:
        return next(_blockers(evidence, checks, thresholds))
    reasons = short_of_variables(evidence) if explains == "outputs" else short_of_circuit(evidence, checks)
    advice = next(reasons, "Nothing blocks a higher level. Try the program on your own prompts with glassbox try.")
    shifted = checks.shifted
    if shifted and shifted.value is not None and shifted.value < shifted.threshold:
        return (
            f"{advice} Read counterexamples too: the program matches the model on only {format_number(shifted.value)} "
            f"of shifted rows with {shifted.part}, which are too few to be sure."
        )
    return advice


def _blockers(evidence: Evidence, checks: Checks, thresholds: Thresholds) -> Iterator[str]:
    """Yield a sentence or two for each check that does not pass, with the sure failures first."""
    by_name = checks.by_name()
    for name in sorted(checks.failed(), key=lambda name: by_name[name].inconclusive):
        check = by_name[name]
        if not check.inconclusive:
            yield _failure(name, evidence, checks, thresholds)
        elif name == "ignores" and checks.ignores and None in checks.ignores.effects.values():
            yield (
                "The check ignores is inconclusive: it needs edits that change only the step, and others that change "
                "only the output. Add rows that separate the two, or drop the claim."
            )
        elif check.value is None:
            yield f"The check {name} is inconclusive, since no edit of a row could test it. Add more varied rows."
        else:
            yield (
                f"The check {name} is inconclusive: {format_number(check.value)} is too near its threshold of "
                f"{check.threshold} for these rows. Improve the hypothesis, or repeat it on more held-out rows."
            )


def _failure(name: str, evidence: Evidence, checks: Checks, thresholds: Thresholds) -> str:
    check = checks.by_name()[name]
    value = format_number(check.value)
    if name == "behavior" and (check.value or 0) < check.threshold:
        return f"The model prefers the answer on only {value} of rows. Choose rows on which it does the task."
    if name == "behavior":
        return (
            "The behavior survives with every site of the circuit's kinds ablated. List other kinds of site, or give "
            "the rows corrupt prompts with another answer."
        )
    if name == "agreement" and (check.value or 0) >= check.threshold:
        return "A constant guess does as well as the program. Add rows or corrupt prompts with other answers."
    if name == "agreement" and checks.agreement.on_counterfactuals:
        return (
            f"The program matches the model on only {value} of rows together with their corrupt prompts. The rows have "
            "one answer, so it must stop giving that where the cue is gone."
        )
    if name == "agreement":
        return f"The program matches the model on only {value} of rows. Read first_misses, and fix it."
    if name == "size" and checks.size:
        scale = f", and the model's are {checks.size.scale:.2f} times as large on average" if checks.size.scale else ""
        return (
            f"The program's logit differences overlap the model's by only {value}{scale}. Fit their sizes, or return a "
            "token."
        )
    if name == "features":
        return (
            "The program reads the model's answer off a feature, and not off the token that decides it. Read the "
            "feature at that token, or in an earlier layer."
        )
    if name == "table":
        return (
            "The program looks up the model's own answers and has no confirmed step, so its agreement is circular. "
            "Confirm a step that computes the table's key, or replace the table with a rule or a class lookup."
        )
    if name == "shifted" and checks.shifted:
        circuit = "The circuit passed, but the" if checks.circuit_passed else "The"
        return (
            f"{circuit} program matches the model on only {value} of shifted rows with {checks.shifted.part}. Read "
            "counterexamples, and fix how it finds its tokens or let it return None there."
        )
    if name == "alone" and (check.value or 0) > check.threshold:
        return (
            f"The circuit alone overshoots, with {value} of the behavior. Add the heads that write against the answer."
        )
    if name == "alone":
        return f"The circuit alone keeps only {value} of the behavior. Add members; pruning finds them."
    if name == "ablated":
        return f"Without the circuit, {value} of the behavior is left. Add the backup heads that take over."
    if name == "control":
        return "Random sets of the same size do about as well as the circuit. Make it smaller, with pruning."
    if name == "ignores" and checks.ignores:
        moving = [step for step, effect in checks.ignores.effects.items() if effect and effect.value > check.threshold]
        return (
            f"The model does not ignore {listed(moving)}, which moves its logit difference by {value}. Drop that claim."
        )
    step = next(step for step in evidence.steps if step.is_refuted)
    reason = step.judge(thresholds.mechanism).reason
    return f"Step {step.name} is refuted: {reason}. Change the step, or find its sites with alignment."
