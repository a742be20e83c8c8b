"""The built-in scientist. It needs no language model, and knows no task, model or head by name.

1. Baseline. Stop if the model does not do the task.
2. Find the shortest programs that match the model.
3. Find a circuit: screen, confirm exactly, look for backups, grow it until it does the task alone, and prune it.
4. Give each member a role, and trace the paths between the roles. If the program wraps numbers, look for waves.
5. Decide between the programs by which of their steps the circuit carries.
6. Verify, revise what failed, and report.
"""

from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Say
from glassbox.core.schema import Json
from glassbox.core.thresholds import FEWEST_ROWS, Thresholds, behavior_rate
from glassbox.scientist.circuits import Circuit, adopt, settle, shed
from glassbox.scientist.desk import Desk
from glassbox.scientist.request import Request, open_case
from glassbox.scientist.stages import UNEXPLAINED, Stage, find_stages
from glassbox.scientist.survey import Survey, locate, places_of, survey
from glassbox.scientist.theory import Theory, find_rules, find_theory
from glassbox.scientist.waves import find_waves
from glassbox.scientist.wiring import trace_paths, try_copying, weigh_mlps
from glassbox.tools.lab import Lab

_BASELINE_ROWS = 256
_ATTEMPTS = 3
_MAJOR = 0.1
_LOOSE = "have an effect too, but their place in this account is not known"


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
    fits, places = find_rules(desk, tokens, baseline), places_of(desk, tokens)
    if not (best := _find_circuit(desk, tokens, places, summary)):
        return desk.say("  No circuit could be looked for, on these rows and with this budget.")
    circuit, found = best
    locate(desk, found, circuit.sites, places)
    stages, mlps = _explain(desk, circuit, found, summary)
    account, mlp = (
        sorted(stages, key=lambda stage: (stage.role == UNEXPLAINED, stage.depth)),
        mlps.sites[0] if mlps else None,
    )
    if fits[0].fits and (waves := find_waves(desk, fits[0].rule, summary, mlp)):
        circuit, stages = waves
        heads = [stage for stage in account if stage is not mlps]
        account = [*(s for s in stages if s.sites), *heads, *(s for s in stages if not s.sites)]
    return _verify(desk, circuit, find_theory(desk, fits, stages), account, tokens["summary"])


def _explain(desk: Desk, circuit: Circuit, found: Survey, baseline: Json) -> tuple[list[Stage], Stage | None]:
    """The stages, and the MLPs that matter. Heads without a place go, if they can. MLPs join where no head writes."""
    stages = find_stages(desk, circuit.sites, found)
    if found.group != "heads":
        return stages, None
    trace_paths(desk, stages)
    try_copying(desk, stages)
    is_traced = any(stage.feeds for stage in stages)
    known = [stage for stage in stages if stage.role != UNEXPLAINED]
    placed = [stage for stage in known if stage.writes or stage.feeds or stage.effect >= _MAJOR or not is_traced]
    loose = [site for site in circuit.ranking[: circuit.size] if not any(site in s.members for s in placed)]
    loose = shed(desk, circuit, loose, baseline)
    stages = [*placed, *([Stage(UNEXPLAINED, loose, deeds=[(_LOOSE, [found.ids["placed"]])])] if loose else [])]
    if (mlps := weigh_mlps(desk)) and not found.writers:
        adopt(desk, circuit, circuit.sites + mlps.sites, baseline)
        stages.append(mlps)
    return stages, mlps


def _find_circuit(desk: Desk, tokens: Json, places: list[str], baseline: Json) -> tuple[Circuit, Survey] | None:
    """Of heads or, where heads do not explain the behavior, of MLPs."""
    first = None
    for group in ("heads", "mlps"):
        if (found := survey(desk, group, tokens, places)).effects:
            if settle(desk, circuit := Circuit.of(found), baseline):
                return circuit, found
            first = first or (circuit, found)
    return first


def _verify(desk: Desk, circuit: Circuit, theory: Theory, account: list[Stage], dataset: Json) -> None:
    """Tries again only with another hypothesis, and only on enough rows to verify it."""
    sealed = dataset["sealed"]
    tried: list[object] = []
    while len(tried) < _ATTEMPTS and (circuit.sites, source := theory.source(account)) not in tried:
        tried.append((circuit.sites, source))
        desk.say("Verifying on sealed rows")
        desk.write("hypothesis", f"The circuit is {', '.join(circuit.sites)}.\n{source}")
        try:
            reply = desk.verify(source, circuit.sites, theory.variables)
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
        if not (dataset["draws_fresh_rows"] or sealed >= FEWEST_ROWS) or not _revised(circuit, theory, failed):
            return


def _revised(circuit: Circuit, theory: Theory, failed: set[str]) -> bool:
    if failed & {"behavior", "agreement"}:
        return False
    if "mechanism" in failed:
        theory.variables = {}
    if failed & {"alone", "ablated"}:
        return circuit.grow() or "mechanism" in failed
    return ("control" in failed and circuit.shrink()) or "mechanism" in failed
