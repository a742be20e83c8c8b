"""The built-in scientist needs no language model, and knows no task, model or head by name.

1. Run a baseline. Stop if the model does not do the task.
2. Find the shortest programs that match the model.
3. Find a circuit: screen, confirm exactly, look for backups, grow it until it is faithful, and prune it.
4. Give each member a role, and trace the paths between the roles. If the program wraps numbers around, look for a
   circuit of Fourier components.
5. Decide between the programs by which of their steps the circuit carries.
6. Verify, revise what failed, and report.
"""

from typing import get_args

from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Say
from glassbox.core.thresholds import FEWEST_ROWS, Thresholds
from glassbox.records.primitives import BaselineRecord, BaselineSummary, TokensRecord, TokensSummary, behavior_rate
from glassbox.records.verification import Checks
from glassbox.scientist.circuits import Circuit, accept_if_faithful, drop_if_faithful, grow_until_faithful
from glassbox.scientist.client import LabClient, names
from glassbox.scientist.fourier import find_fourier_circuit
from glassbox.scientist.request import Outcome, Request, close_case, open_case
from glassbox.scientist.stages import UNEXPLAINED, Clause, Stage, find_stages
from glassbox.scientist.survey import Group, Survey, locate, positions_to_screen, run_survey
from glassbox.scientist.theory import Theory, find_rules, find_theory
from glassbox.scientist.wiring import check_copying, trace_paths, weigh_mlps
from glassbox.tools.lab import Lab

_BASELINE_ROWS = 256
_ATTEMPTS = 3
_MAJOR = 0.1
_UNPLACED = "have an effect too, but their place in this account is not known"


def run(lab: Lab, request: Request, say: Say = lambda line: None) -> Outcome:
    """Run a whole investigation, and write its report."""
    case = open_case(lab, request, say, needs_rows=True)
    assert case.dataset
    _investigate(LabClient(lab, case.investigation, case.dataset, say))
    say("Writing the report")
    return close_case(lab, case)


def _investigate(client: LabClient) -> None:
    client.say("Running the baseline")
    tokens = client.tokens(_BASELINE_ROWS)
    for note in tokens.notes:
        client.say(f"  {note}")
    baseline = client.run(BaselineRecord, rows=_BASELINE_ROWS)
    if not baseline:
        client.say("  The budget allows no experiment. Raise --budget.")
        return
    if not _does_the_task(client, baseline):
        return

    fits = find_rules(client, tokens, baseline)

    positions = positions_to_screen(tokens)
    circuit_and_survey = _find_circuit(client, tokens, positions, baseline.summary)
    if not circuit_and_survey:
        client.say("  No circuit could be looked for, on these rows and with this budget.")
        return
    circuit, survey = circuit_and_survey
    locate(client, survey, circuit.sites, positions)

    stages, mlps = _explain(client, circuit, survey, tokens, baseline.summary)
    account = sorted(stages, key=lambda stage: (stage.role == UNEXPLAINED, stage.depth))
    if fits[0].fits:
        fourier = find_fourier_circuit(client, fits[0].rule, baseline.summary, mlps.sites[0] if mlps else None)
        if fourier:
            circuit, stages = fourier
            embedding = [stage for stage in stages if stage.sites]
            heads = [stage for stage in account if stage is not mlps]
            readout = [stage for stage in stages if not stage.sites]
            account = embedding + heads + readout

    theory = find_theory(client, fits, stages)
    _verify(client, circuit, theory, account, tokens.summary)


def _does_the_task(client: LabClient, baseline: BaselineRecord) -> bool:
    top1 = f"{{{baseline.id}.summary.top1:%}}"
    rate = top1 if baseline.summary.prefers is None else f"{{{baseline.id}.summary.prefers:%}}"
    measured, least = behavior_rate(baseline), Thresholds().behavior
    if measured and measured.value < least and baseline.rows < FEWEST_ROWS and not measured.is_surely_below(least):
        client.write("finding", f"The rows are too few to say whether the model does the task: it does on {rate}.")
        return False
    if not measured or measured.value < least:
        client.write("finding", f"The model does not do the task: it prefers the answer on only {rate} of rows.")
        return False
    client.write("finding", f"The model does the task: it prefers the answer on {rate} of rows, and says it on {top1}.")
    return True


def _find_circuit(
    client: LabClient, tokens: TokensRecord, positions: list[str], baseline: BaselineSummary
) -> tuple[Circuit, Survey] | None:
    """Find a circuit of heads or, where heads do not explain the behavior, of MLPs. Failing both, keep the first."""
    first = None
    for group in get_args(Group):
        survey = run_survey(client, group, tokens, positions)
        if survey.effects:
            circuit = Circuit.of(survey)
            if grow_until_faithful(client, circuit, baseline):
                return circuit, survey
            first = first or (circuit, survey)
    return first


def _explain(
    client: LabClient, circuit: Circuit, survey: Survey, tokens: TokensRecord, baseline: BaselineSummary
) -> tuple[list[Stage], Stage | None]:
    """Return the stages, and the MLPs that matter. Heads with no part go, if they can. MLPs join if no head writes."""
    stages = find_stages(client, circuit.sites, survey)
    if survey.group != "heads":
        return stages, None
    trace_paths(client, stages, tokens)
    check_copying(client, stages)

    is_traced = any(stage.feeds for stage in stages)
    stages = [stage for stage in stages if stage.role != UNEXPLAINED]
    if is_traced:
        stages = [stage for stage in stages if stage.writes or stage.feeds or stage.effect >= _MAJOR]
    explained = {site for stage in stages for site in stage.members}
    others = [site for site in circuit.ranking[: circuit.size] if site not in explained]
    others = drop_if_faithful(client, circuit, others, baseline)
    if others:
        evidence = survey.evidence(others)
        stages.append(Stage(UNEXPLAINED, others, clauses=[Clause(_UNPLACED, evidence)] if evidence else []))

    mlps = weigh_mlps(client)
    if mlps and not survey.writers:
        accept_if_faithful(client, circuit, circuit.sites + mlps.sites, baseline)
        stages.append(mlps)
    return stages, mlps


def _verify(client: LabClient, circuit: Circuit, theory: Theory, account: list[Stage], dataset: TokensSummary) -> None:
    """Verify, and try again only with another hypothesis, and only on enough rows to verify it."""
    rows_left = dataset.sealed
    tried: list[object] = []
    while len(tried) < _ATTEMPTS:
        program = theory.source(account)
        if (circuit.sites, program) in tried:
            return
        tried.append((circuit.sites, program))
        client.say("Verifying on held-out rows")
        client.write("hypothesis", f"The circuit is {', '.join(names(circuit.sites))}.\n{program}")
        try:
            attempt = client.verify(program, circuit.sites, theory.variables)
        except GlassboxError as error:
            if error.code != "bad_program" or theory.guarded:
                raise
            theory.guarded = True  # It met a working row that the search had not been shown.
            continue
        if not attempt:
            return
        failed = attempt.checks.failed()
        client.say(f"  {attempt.worded}; failed: {', '.join(sorted(failed))}" if failed else f"  {attempt.worded}")
        rows_left -= attempt.rows
        has_rows = dataset.draws_fresh_rows or rows_left >= FEWEST_ROWS
        if not has_rows or not _revise(circuit, attempt.checks):
            return


def _revise(circuit: Circuit, checks: Checks) -> bool:
    """Change the circuit as the failed checks suggest, and return whether it changed. A refuted step stays."""
    if not (checks.behavior.passed and checks.agreement.passed):
        return False
    if not (checks.alone.passed and checks.ablated.passed):
        return circuit.grow()
    return not checks.control.passed and circuit.shrink()
