"""The built-in scientist. It needs no language model, and knows no task, model or head by name.

1. Run a baseline, and stop if the model does not do the task.
2. Synthesize the shortest programs (*rules*) that match the model on the rows, their edits and counterexamples.
3. If a rule is a table over tokens, look for latent variables instead. If it is modular addition, look for Fourier
   components.
4. Align each step with the sites that carry it, which decides between rules that no prompt distinguishes.
5. Prune the model to a circuit of heads and MLPs at the rule's positions, and give its heads selectors.
6. Give each member a role from what it reads and writes, and trace the paths between the roles.
7. Verify, revise a circuit that failed, and write the report.

Given one prompt or a few, it first builds a family of rows around them (`one_prompt.py`).
"""

import math
from dataclasses import replace

from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Say
from glassbox.core.sites import Site
from glassbox.core.thresholds import MAX_SEED_ROWS, MIN_VERDICT_ROWS, Thresholds
from glassbox.records.claims import Statement
from glassbox.records.primitives import BaselineRecord, TokensRecord, behavior_rate
from glassbox.records.verification import VerificationRecord
from glassbox.scientist.account import Stage, as_docstring, statements_of
from glassbox.scientist.carriers import align_steps
from glassbox.scientist.circuits import Writers, find_circuit, find_writers
from glassbox.scientist.client import LabClient, names
from glassbox.scientist.constants import (
    FAITHFULNESS_MARGIN,
    OBSERVED_ROWS,
    PASSES,
    RESERVE_AFTER_RULE,
    ROUNDS,
    ROWS,
    SECONDS_BESIDE_THE_MODEL,
)
from glassbox.scientist.fourier import find_fourier_account
from glassbox.scientist.latents import with_latent_variables
from glassbox.scientist.one_prompt import explain_alone, grow_family
from glassbox.scientist.request import Outcome, Request, close_on_own_attempt, open_case
from glassbox.scientist.rivals import Rivals, find_rivals, state_limits
from glassbox.scientist.roles import check_copying, find_stages, operand_stages, read_attention, trace_paths
from glassbox.scientist.selectors import with_selectors
from glassbox.scientist.theory import Theory
from glassbox.tools.lab import Lab


def run(lab: Lab, request: Request, say: Say = lambda line: None) -> Outcome:
    """Run a whole investigation, and write its report."""
    case = open_case(lab, request, say, needs_rows=True)
    assert case.opened
    client, tokens = case.opened
    say(expected_duration(client, tokens))
    if request.data and _held_out_prompts(tokens) < MIN_VERDICT_ROWS:
        say(
            f"Too few rows: a verdict needs {MIN_VERDICT_ROWS} distinct held-out prompts, and they give at most "
            f"{_held_out_prompts(tokens)}. Whatever is found on them alone is inconclusive."
        )
    if request.prompt is not None or _is_a_handful(request, tokens):
        _investigate_around(client, request, tokens)
    else:
        _investigate(client, tokens)
    say("Writing the report")
    return close_on_own_attempt(lab, case, client)


def _held_out_prompts(tokens: TokensRecord) -> int:
    return min(tokens.summary.sealed, tokens.summary.distinct_prompts or 0)


def _is_a_handful(request: Request, tokens: TokensRecord) -> bool:
    has_options = request.of_dataset.keys() & {"candidates", "split_by", "pair", "holdout"}
    has_text = not all(token.isdecimal() for row in tokens.per_row.tokens for token in row)
    return (
        bool(request.data) and has_text and not has_options and (tokens.summary.distinct_prompts or 0) <= MAX_SEED_ROWS
    )


def _investigate_around(client: LabClient, request: Request, tokens: TokensRecord) -> None:
    """Investigate a family that is grown around the rows. Without one, explain the first row alone."""
    seeds = client.with_options("seeds", holdout=0) if request.data else client
    family, on_family = grow_family(seeds, request.model, reserve=RESERVE_AFTER_RULE if request.data else 0)
    if on_family:
        _investigate(on_family, on_family.tokens(OBSERVED_ROWS))
    elif request.data:
        _investigate(client, tokens)
    if not on_family or not any(attempt.explains for attempt in on_family.attempts()):
        explain_alone(seeds, family)


def _investigate(client: LabClient, tokens: TokensRecord) -> None:
    client.say("Running the baseline")
    for note in tokens.notes:
        client.say(f"  {note}")
    baseline = client.run(BaselineRecord, rows=client.rows(OBSERVED_ROWS))
    if not baseline:
        client.say("  The budget allows no experiment. Raise --budget.")
        return
    if not _does_the_task(client, baseline):
        return
    if _is_a_choice(tokens, baseline):
        text = "Its top token is often no answer, so the behavior is taken as its choice between answer and wrong."
        client.write("finding", text, [baseline.id])
        client = client.with_options("candidates", candidates=True)
        tokens = client.tokens(OBSERVED_ROWS)

    rivals = find_rivals(client, tokens, baseline)
    if client.is_brief and not rivals.fits:
        return  # The prompt's own graph says more than a stand-in would.
    fourier = find_fourier_account(client, rivals.theories[0]) if rivals.fits else None
    if fourier:
        heads = _attention_to_operands(client, rivals.theories[0])
        account = statements_of([*fourier.stages, *heads], fourier.theory.places)
        _verify(client, fourier.theory, fourier.circuit, account)
        return
    theory = _choose(client, rivals)
    if rivals.fits and not client.is_brief:
        state_limits(client, theory)
    _find_and_verify_circuit(client, theory, tokens)


def _find_and_verify_circuit(client: LabClient, theory: Theory, tokens: TokensRecord) -> None:
    """Try again only with a larger circuit, and only on enough rows to verify it."""
    writers = find_writers(client, tokens)
    rows_left = tokens.summary.sealed
    tried: list[list[Site]] = []
    for number in range(1, ROUNDS + 1):
        circuit = find_circuit(client, theory, writers, FAITHFULNESS_MARGIN / number**3)
        if not circuit:
            client.say("  No circuit could be looked for, on these rows and with this budget.")
            return
        # If the model does well without the circuit, it has other ways, and those belong in it too.
        is_too_small = circuit.left > (1 - FAITHFULNESS_MARGIN) * Thresholds().ablated
        if circuit.sites in tried or (is_too_small and number < ROUNDS and client.affords(ROUNDS)):
            continue
        tried.append(circuit.sites)
        attention = read_attention(client, circuit, theory)
        hypothesis = theory
        if attention and not client.is_brief:
            hypothesis, circuit = with_selectors(client, theory, circuit, attention)
        stages = find_stages(client, hypothesis, circuit, writers, attention)
        if not client.is_brief:
            trace_paths(client, stages, hypothesis.places)
        check_copying(client, stages, hypothesis.places)

        attempt = _verify(client, hypothesis, circuit.sites, statements_of(stages, hypothesis.places))
        if not attempt or not _needs_a_larger_circuit(attempt):
            return
        rows_left -= attempt.rows
        if not tokens.summary.draws_fresh_rows and rows_left < MIN_VERDICT_ROWS:
            return


def _attention_to_operands(client: LabClient, theory: Theory) -> list[Stage]:
    """A circuit of frequencies leaves the heads on, so their part is told apart from it."""
    circuit = find_circuit(client, theory, Writers())
    attention = read_attention(client, circuit, theory) if circuit else None
    return operand_stages(client, theory, attention) if attention else []


def _does_the_task(client: LabClient, baseline: BaselineRecord) -> bool:
    top1 = f"{{{baseline.id}.summary.top1:%}}"
    rate = top1 if baseline.summary.prefers is None else f"{{{baseline.id}.summary.prefers:%}}"
    measured, least = behavior_rate(baseline), Thresholds().behavior
    if measured and measured.value < least and baseline.rows < MIN_VERDICT_ROWS and not measured.is_surely_below(least):
        client.write("finding", f"The rows are too few to say whether the model does the task: it does on {rate}.")
        return False
    if not measured or measured.value < least:
        client.write("finding", f"The model does not do the task: it prefers the answer on only {rate} of rows.")
        return False
    client.write("finding", f"The model does the task: it prefers the answer on {rate} of rows, and says it on {top1}.")
    return True


def _is_a_choice(tokens: TokensRecord, baseline: BaselineRecord) -> bool:
    """If the top token is often no answer, no program could give it, though one could give the choice."""
    summary = baseline.summary
    has_wrong_answers = summary.prefers is not None and all(tokens.per_row.wrong)
    return has_wrong_answers and not tokens.summary.candidates and (summary.top1 or 0) < Thresholds().agreement


def _choose(client: LabClient, rivals: Rivals) -> Theory:
    """Return the shortest rule with a confirmed step, or else the shortest rule."""
    if not rivals.fits:
        return rivals.theories[0]
    tested: list[Theory] = []
    for theory in rivals.theories:
        if tested:
            client.say("Trying a rival that no prompt has told apart")
        tested.append(align_steps(client, with_latent_variables(client, theory, rivals.working)))
        if any(alignment.is_confirmed for alignment in tested[-1].alignments.values()):
            return tested[-1]
    return tested[0]


def _verify(
    client: LabClient, theory: Theory, circuit: list[Site], account: list[Statement]
) -> VerificationRecord | None:
    client.say("Verifying on held-out rows")
    program = theory.source(circuit, account=as_docstring(account))
    client.write("hypothesis", f"The circuit is {', '.join(names(circuit))}.\n{program}", statements=account)
    try:
        attempt = client.verify(program, circuit, theory.aligned_sites, theory.selector_heads)
    except GlassboxError as error:
        if error.code == "no_sealed_rows":
            client.say(f"  {error.message}")
            return None
        if error.code != "bad_program" or theory.rule.fails:
            raise
        # It met a working row that the search had not been shown.
        return _verify(client, replace(theory, rule=replace(theory.rule, fails=True)), circuit, account)
    if attempt:
        failed = attempt.checks.failed()
        client.say(f"  {attempt.worded}; failed: {', '.join(sorted(failed))}" if failed else f"  {attempt.worded}")
    return attempt


def _needs_a_larger_circuit(attempt: VerificationRecord) -> bool:
    """Only a circuit is revised. The program and its steps stay as they were tested."""
    checks = attempt.checks
    return checks.behavior.passed and checks.agreement.passed and not checks.circuit_passed


def expected_duration(client: LabClient, record: TokensRecord) -> str:
    """Return a line for the user, from a timed run of tokens."""
    assert record.tokens_per_second
    one_pass = client.rows(ROWS) * client.longest / record.tokens_per_second
    low, high = ((SECONDS_BESIDE_THE_MODEL + passes * one_pass) / 60 for passes in PASSES)
    unit = "minutes"
    if low > 90:
        low, high, unit = low / 60, high / 60, "hours"
    least = max(1, round(low))
    return (
        f"The model runs {record.tokens_per_second:,.0f} tokens a second here, so a whole investigation should take "
        f"{least} to {max(least + 1, math.ceil(high))} {unit}."
    )
