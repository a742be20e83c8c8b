"""The built-in scientist. It needs no language model, and knows no task, model or head by name.

1. Baseline. Stop if the model does not do the task.
2. Find a circuit: screen, confirm exactly, and grow it until it does the task alone.
3. Find the shortest program that matches the model, and the sites that carry its steps.
4. Verify, revise what failed, and report.
"""

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.core.thresholds import FEWEST_ROWS, Thresholds, behavior_rate
from glassbox.scientist.circuits import Circuit, find_circuit
from glassbox.scientist.desk import Desk
from glassbox.scientist.request import Request, Say, open_case
from glassbox.scientist.stages import find_stages
from glassbox.scientist.theory import Theory, find_rules, find_theory
from glassbox.tools.lab import Lab

_BASELINE_ROWS = 256
_ATTEMPTS = 3


def run(lab: Lab, request: Request, say: Say = lambda line: None) -> Json:
    """Returns write_report's reply, with the investigation's name."""
    case = open_case(lab, request, say, needs_rows=True)
    assert case.dataset
    _investigate(Desk(lab, case.investigation, case.dataset, say))
    say("Writing the report")
    return {"investigation": case.investigation, **lab.write_report(investigation=case.investigation)}


def _investigate(desk: Desk) -> None:
    desk.say("Running the baseline")
    tokens = desk.tokens(_BASELINE_ROWS)
    for note in tokens["notes"]:
        desk.say(f"  {note}")
    if not (baseline := desk.run("baseline", rows=_BASELINE_ROWS)):
        return desk.say("  The budget allows no experiment. Raise --budget.")
    summary, id = baseline["summary"], baseline["id"]
    rate = f"{{{id}.summary.{'prefers' if 'prefers' in summary else 'top1'}:%}}"
    if (behavior_rate(summary) or 0) < Thresholds().behavior:
        return desk.write("finding", f"The model does not do the task: it prefers the answer on only {rate} of rows.")
    desk.write(
        "finding",
        f"The model does the task: it prefers the answer on {rate} of rows, and says it on {{{id}.summary.top1:%}}.",
    )
    if not (circuit := find_circuit(desk, tokens["summary"]["corruptions"], summary)):
        return desk.say("  No circuit could be looked for, on these rows and with this budget.")
    theory = find_theory(desk, find_rules(desk, tokens, baseline), find_stages(desk, circuit))
    return _verify(desk, circuit, theory, tokens["summary"])


def _verify(desk: Desk, circuit: Circuit, theory: Theory, dataset: Json) -> None:
    """Tries again only with another hypothesis, and only on enough rows to verify it."""
    sealed = dataset["sealed"]
    for _ in range(_ATTEMPTS):
        desk.say("Verifying on sealed rows")
        desk.write("hypothesis", f"The circuit is {', '.join(circuit.sites)}.\n{theory.source}")
        try:
            reply = desk.verify(theory.source, circuit.sites, theory.variables)
        except GlassboxError as error:
            if error.code != "bad_program" or theory.guarded:
                raise
            theory.guarded = True  # It met a working row that the search had not been shown.
            continue
        if not reply:
            return
        failed = {name for name, check in reply["checks"].items() if not check["passed"]}
        desk.say(f"  {reply['verdict']}" + (f"; failed: {', '.join(sorted(failed))}" if failed else ""))
        sealed -= reply["rows"]
        if (
            not failed
            or failed & {"behavior", "agreement"}
            or not (dataset["draws_fresh_rows"] or sealed >= FEWEST_ROWS)
        ):
            return
        if "mechanism" in failed:
            theory.variables = {}
        if not (failed & {"alone", "ablated"} and circuit.grow()) and "mechanism" not in failed:
            return
