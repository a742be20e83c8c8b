"""The built-in scientist. It needs no language model, and knows no task, model or head by name.

1. Run a baseline, and stop if the model does not do the task.
2. Measure the flow of information: which tokens decide the output, and which stages carry them to the logits.
3. Try each kind of explanation in turn. The first that fits proposes a program, the sites of its steps and a circuit.
   If no kind fits, the flow is the result.
4. Verify that, and ask for another circuit if only the circuit failed. No second program is verified: among several,
   a wrong one could pass by luck.

Given one prompt or a few, it first builds a family of rows around them (`one_prompt.py`).
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain

from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Say
from glassbox.core.schema import Json
from glassbox.core.thresholds import MAX_SEED_ROWS, MIN_VERDICT_ROWS, Thresholds
from glassbox.records.primitives import BaselineRecord, TokensRecord, behavior_rate
from glassbox.records.verification import VerificationRecord
from glassbox.scientist import fourier, reading, symbolic
from glassbox.scientist.account import as_docstring
from glassbox.scientist.client import LabClient, listed
from glassbox.scientist.constants import (
    CUE_PAIRS,
    MAJORITY,
    OBSERVED_ROWS,
    PASSES,
    RESERVE_AFTER_RULE,
    SECONDS_BESIDE_THE_MODEL,
)
from glassbox.scientist.flow import measure_flow
from glassbox.scientist.one_prompt import covers, explain_alone, first_row, grow_family
from glassbox.scientist.request import Outcome, Request, close_on_own_attempt, open_case
from glassbox.scientist.study import Hypothesis, Study
from glassbox.tools.lab import Lab

EXPLANATIONS: tuple[Callable[[Study], Iterator[Hypothesis]], ...] = (
    fourier.waves,
    symbolic.computed_from_the_cue,
    reading.entry_like_the_cue,
    reading.class_of_the_cue,
    symbolic.other_rule,
    reading.other_entry,
    symbolic.rule_with_exceptions,
)
"""The kinds of explanation, in order of preference. One that fits yields hypotheses with one circuit after another."""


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
        _investigate(on_family, on_family.tokens(OBSERVED_ROWS), first_row(seeds))
    elif request.data:
        _investigate(client, tokens)
    if not on_family or not any(attempt.explains for attempt in on_family.attempts()):
        explain_alone(seeds, family)


def _investigate(client: LabClient, tokens: TokensRecord, own_row: Json | None = None) -> None:
    """A program must cover `own_row`, which is the prompt that the user asked about."""
    client.say("Running the baseline")
    for note in tokens.notes:
        client.say(f"  {note}")
    baseline = client.run(BaselineRecord, rows=client.rows(OBSERVED_ROWS))
    if baseline and _does_a_part_of_the_task(tokens, baseline):
        text = (
            f"The model is right on only {_rate(baseline)} of rows. That is more than a guess would be, so only those "
            "rows are investigated, and nothing here holds for the others."
        )
        client.write("finding", text)
        client = client.with_options("correct", only_correct=True)
        tokens = client.tokens(OBSERVED_ROWS)
        baseline = client.run(BaselineRecord, rows=client.rows(OBSERVED_ROWS))
    if not baseline:
        client.say("  The budget allows no experiment. Raise --budget.")
    elif _does_the_task(client, baseline):
        _explain(client, tokens, baseline, own_row)


def _explain(client: LabClient, tokens: TokensRecord, baseline: BaselineRecord, own_row: Json | None) -> None:
    if _is_a_choice(tokens, baseline):
        text = "Its top token is often no answer, so the behavior is taken as its choice between answer and wrong."
        client.write("finding", text, [baseline.id])
        client = client.with_options("candidates", candidates=True)
        tokens = client.tokens(OBSERVED_ROWS)

    study = Study(client, tokens, baseline, measure_flow(client))
    for explanation in EXPLANATIONS:
        if _verify_each(explanation(study), own_row):
            return
    text = "No program of the kinds that the scientist knows fits the model."
    if study.flow:
        client.write("finding", f"{text} The result is the measured flow of information.", [study.flow.id])
    else:
        client.write("finding", text, [baseline.id])


def _verify_each(hypotheses: Iterator[Hypothesis], own_row: Json | None) -> bool:
    """Verify hypotheses until one needs no other circuit. Return whether there was any."""
    first = next(hypotheses, None)
    if not first or (own_row and not covers(first, own_row)):
        return False
    for hypothesis in chain([first], hypotheses):
        attempt = _verify(hypothesis)
        if not attempt or not _needs_another_circuit(attempt) or not hypothesis.client.has_rows_for_an_attempt:
            break
    return True


def _rate(baseline: BaselineRecord) -> str:
    return f"{{{baseline.id}.summary.{'top1' if baseline.summary.prefers is None else 'prefers'}:%}}"


def _does_a_part_of_the_task(tokens: TokensRecord, baseline: BaselineRecord) -> bool:
    """Return whether the model fails the rows as a whole, but beats a guess, on enough of them for a verdict."""
    rate = behavior_rate(baseline)
    if not rate or not rate.interval or rate.value >= Thresholds().behavior or tokens.summary.draws_fresh_rows:
        return False
    answers = Counter(map(str, tokens.per_row.answer))
    guess = max(answers.values()) / answers.total() if len(answers) > 1 else 0
    guess = guess if baseline.summary.prefers is None else max(guess, MAJORITY)
    return rate.interval[0] > guess and rate.interval[0] * tokens.summary.sealed >= MIN_VERDICT_ROWS


def _does_the_task(client: LabClient, baseline: BaselineRecord) -> bool:
    top1, rate = f"{{{baseline.id}.summary.top1:%}}", _rate(baseline)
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


def _verify(hypothesis: Hypothesis) -> VerificationRecord | None:
    client, circuit, account = hypothesis.client, hypothesis.circuit, hypothesis.account
    client.say("Verifying on held-out rows")
    program = "\n\n\n".join(filter(None, [as_docstring(account), hypothesis.program]))
    client.write("hypothesis", f"The circuit is {listed(circuit)}.\n{program}", statements=account)
    try:
        attempt = client.verify(program, circuit, hypothesis.variables, hypothesis.selectors, hypothesis.ablation)
    except GlassboxError as error:
        if error.code != "no_sealed_rows":
            raise
        client.say(f"  {error.message}")
        return None
    if attempt:
        failed = attempt.checks.failed()
        client.say(f"  {attempt.worded}; failed: {', '.join(sorted(failed))}" if failed else f"  {attempt.worded}")
    return attempt


def _needs_another_circuit(attempt: VerificationRecord) -> bool:
    """Only a circuit is revised. The program and its steps stay as they were tested."""
    checks = attempt.checks
    is_right = checks.agreement.passed and "shifted" not in checks.failed()
    return checks.behavior.passed and is_right and not checks.circuit_passed


def expected_duration(client: LabClient, record: TokensRecord) -> str:
    """Return a line for the user, from a timed run of tokens."""
    assert record.tokens_per_second
    one_pass = client.rows(CUE_PAIRS) * client.longest / record.tokens_per_second
    low, high = ((SECONDS_BESIDE_THE_MODEL + passes * one_pass) / 60 for passes in PASSES)
    unit = "minutes"
    if low > 90:
        low, high, unit = low / 60, high / 60, "hours"
    least = max(1, round(low))
    return (
        f"The model runs {record.tokens_per_second:,.0f} tokens a second here, so a whole investigation should take "
        f"{least} to {max(least + 1, math.ceil(high))} {unit}."
    )
