"""Finding the program: search for rules that match the model, then ask which steps the circuit carries."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field

from glassbox.core.schema import Json
from glassbox.core.thresholds import Thresholds
from glassbox.scientist.desk import Desk
from glassbox.scientist.rules.search import Fit, Observation, search
from glassbox.scientist.stages import Stage
from glassbox.scientist.survey import ROWS

_RIVALS = 2
_INTERCHANGES = 8
_CARRIES = 0.3
"""The least effect of a stage that might carry a step."""
_LEAST_PAIRS = 0.3
"""Of the rows, for each kind of pair. With fewer here, verification may not find enough."""


@dataclass
class Theory:
    fit: Fit
    variables: dict[str, list[str]] = field(default_factory=dict)
    tests: dict[str, str] = field(default_factory=dict)
    """The experiment behind each variable."""
    guarded: bool = False

    def source(self, stages: Sequence[Stage] = ()) -> str:
        """The program, under an account of the stages, which are in the order of the forward pass."""
        remarks = {step: f"Carried by {', '.join(at)} ({self.tests[step]})." for step, at in self.variables.items()}
        program = self.fit.rule.source(self.guarded or self.fit.fails, remarks)
        if not (lines := [_summary(stage) for stage in stages if stage.deeds]):
            return program
        steps = (textwrap.fill(f"{n}. {line}", 96, subsequent_indent="   ") for n, line in enumerate(lines, 1))
        return "\n".join(['"""', *steps, '"""', "", "", program])


def _summary(stage: Stage) -> str:
    *clauses, last = (f"{deed} ({', '.join(ids)})" for deed, ids in stage.deeds)
    members = f" {', '.join(stage.members)}" * bool(stage.sites)
    return f"{stage.role[0].upper()}{stage.role[1:]}{members} {', '.join(clauses)}{', and ' * bool(clauses)}{last}."


def find_rules(desk: Desk, tokens: Json, baseline: Json) -> list[Fit]:
    desk.say("Searching for the rule")
    number, words, answers, wrongs = (
        desk.read(tokens["id"], f"per_row.{f}") for f in ("row", "tokens", "answer", "wrong")
    )
    column = "choice" if tokens["summary"]["candidates"] else "top"
    said = dict(
        zip(desk.read(baseline["id"], "per_row.row"), desk.read(baseline["id"], f"per_row.{column}"), strict=True)
    )
    rows = [
        Observation(own, said[row], frozenset(map("".join, wrong)), len(answer))
        for row, own, answer, wrong in zip(number, words, answers, wrongs, strict=True)
        if row in said
    ]
    fits = search(rows, Thresholds().agreement)
    hits = f"{round(fits[0].agreement * len(rows))} of {len(rows)} working rows"
    if fits[0].fits:
        desk.say(f"  The shortest rule matches the model on {hits}")
        return fits
    text = f"No rule in the search's language fits the model. The nearest matches {hits}."
    if column == "top" and baseline["summary"]["top1"] < Thresholds().agreement and "prefers" in baseline["summary"]:
        text += " Its top token is often not the answer; --candidates asks only which of the two it prefers."
    desk.write("finding", text, [baseline["id"]])
    return fits


def find_theory(desk: Desk, fits: Sequence[Fit], stages: Sequence[Stage]) -> Theory:
    """The shortest rule with steps that some stages carry, or else the shortest rule."""
    carriers = [stage for stage in stages if stage.effect >= _CARRIES and not stage.writes]
    if not fits[0].fits or not carriers:
        return Theory(fits[0])
    desk.say("Testing the rule's steps by interchange")
    left = _INTERCHANGES
    rivals = [fit for fit in fits[1:] if fit.agreement >= fits[0].agreement]
    rivals = [fit for fit in rivals if fits[0].rule.term not in fit.rule.term.parts()]  # Those only dress it up.
    for fit in (fits[0], *rivals[:_RIVALS]):
        theory = Theory(fit)
        steps = [step for term, step in reversed(fit.rule.steps.items()) if term.operation.result != "positions"]
        for stage in carriers[:2]:
            for step in [step for step in steps if step not in theory.variables]:
                tested = left and desk.attempt(
                    "interchange", predict=Theory(fit).source(), step=step, sites=stage.sites, rows=ROWS
                )
                if not tested:
                    steps.remove(step)
                    continue
                left -= 1
                if _holds(tested["summary"], desk.read(tested["id"], "rows")):
                    _record(desk, theory, step, stage, tested["id"])
                    break
                desk.say(f"  {step} does not hold at {', '.join(stage.sites)}")
        if theory.variables:
            return theory
    return Theory(fits[0])


def _record(desk: Desk, theory: Theory, step: str, stage: Stage, id: str) -> None:
    theory.variables[step], theory.tests[step] = stage.sites, id
    desk.write(
        "finding",
        f"On working rows, {', '.join(stage.sites)} carry the step {step}: under interchange the model follows it on "
        f"{{{id}.summary.changed}} of the pairs that should change, and {{{id}.summary.unchanged}} of the others.",
    )


def _holds(summary: Json, rows: int) -> bool:
    bar = Thresholds().mechanism
    if min(summary["pairs"]) < _LEAST_PAIRS * rows:
        return False
    return bool(min(summary["changed"], summary["unchanged"]) >= bar > (summary["control"] or 0))
