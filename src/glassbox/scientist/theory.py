"""Finding the program: search for rules that match the model, then ask which steps the circuit carries."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from glassbox.core.schema import Json
from glassbox.core.thresholds import Thresholds
from glassbox.scientist.circuits import ROWS
from glassbox.scientist.desk import Desk
from glassbox.scientist.rules.search import Fit, Observation, search
from glassbox.scientist.stages import Stage

_RIVALS = 3
_INTERCHANGES = 8
_CARRIES = 0.3
"""The least effect of a stage that might carry a step."""
_LEAST_PAIRS = 0.4
"""Of the rows, for each kind of pair. With fewer here, verification may not find enough."""


@dataclass
class Theory:
    fit: Fit
    variables: dict[str, list[str]] = field(default_factory=dict)
    guarded: bool = False

    @property
    def source(self) -> str:
        return self.fit.rule.source(self.guarded or self.fit.fails)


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
    else:
        desk.write(
            "finding", f"No rule in the search's language fits the model. The nearest matches {hits}.", [baseline["id"]]
        )
    return fits


def find_theory(desk: Desk, fits: Sequence[Fit], stages: Sequence[Stage]) -> Theory:
    """The shortest rule with a step that some stage carries, or else the shortest rule."""
    carriers = [stage for stage in stages if stage.effect >= _CARRIES and not stage.writes]
    if not fits[0].fits or not carriers:
        return Theory(fits[0])
    desk.say("Testing the rule's steps by interchange")
    rivals = [Theory(fit) for fit in fits[:_RIVALS] if fit.agreement >= fits[0].agreement]
    trials = [
        (theory, step, stage)
        for theory in rivals
        for term, step in reversed(theory.fit.rule.steps.items())
        if term.operation.result != "positions"
        for stage in carriers
    ]
    for theory, step, stage in trials[:_INTERCHANGES]:
        tested = desk.attempt("interchange", predict=theory.source, step=step, sites=stage.sites, rows=ROWS)
        if tested and _holds(tested["summary"], desk.read(tested["id"], "rows")):
            shares = {name: f"{{{tested['id']}.summary.{name}}}" for name in ("changed", "unchanged")}
            desk.write(
                "finding",
                f"On working rows, {', '.join(stage.sites)} carry the step {step}: under interchange the model follows "
                f"it on {shares['changed']} of the pairs that should change, and {shares['unchanged']} of the others.",
            )
            return Theory(theory.fit, {step: stage.sites})
        if tested:
            desk.say(f"  {step} does not hold at {', '.join(stage.sites)}")
    return Theory(fits[0])


def _holds(summary: Json, rows: int) -> bool:
    bar = Thresholds().mechanism
    if min(summary["pairs"]) < _LEAST_PAIRS * rows:
        return False
    return bool(min(summary["changed"], summary["unchanged"]) >= bar > (summary["control"] or 0))
