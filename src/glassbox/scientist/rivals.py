"""Finds the rules that match the model, and keeps all competing ones (*rivals*) that no prompt distinguishes.

1. Edit the rows, to see which tokens matter and what the model says off the task.
2. Search for rules.
3. Look for counterexamples to the shortest. If there are any, search again with them, until the rule stays the same.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from glassbox.core.stats import Tally
from glassbox.core.thresholds import SHIFTED_AGREEMENT
from glassbox.records.primitives import BaselineRecord, CounterexamplesRecord, PromptEditsRecord, TokensRecord
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import (
    EDITED_POSITIONS,
    MAJORITY,
    RESERVE_AFTER_RULE,
    RIVAL_COST,
    RIVALS,
    ROUNDS,
    ROWS,
)
from glassbox.scientist.latents import with_sequences
from glassbox.scientist.lexicon import with_memorised_table
from glassbox.scientist.observations import Observation, edited_prompts, shifted_prompts, working_rows
from glassbox.scientist.places import Places
from glassbox.scientist.rules.fits import Fit, Rule, Scorer
from glassbox.scientist.rules.language import DIFFERENCE, TOTAL
from glassbox.scientist.rules.search import search
from glassbox.scientist.rules.terms import Term
from glassbox.scientist.theory import Theory


@dataclass(frozen=True)
class Rivals:
    theories: list[Theory]
    """The shortest comes first. There are none if no rule fits."""
    working: list[Observation]
    is_refuted: bool = False
    """Whether the shortest surely fails on some kind of counterexample."""


def find_rivals(client: LabClient, tokens: TokensRecord, baseline: BaselineRecord) -> Rivals:
    client.say("Editing the prompts")
    places = client.rows(EDITED_POSITIONS)
    edits = client.try_to_run(
        PromptEditsRecord, reserve=RESERVE_AFTER_RULE, rows=client.rows(ROWS * 3 // 4), places=places
    )
    working = working_rows(tokens, baseline, edits)
    observations = [*working, *(edited_prompts(working, edits) if edits else ())]

    theory, attacked, attack = None, None, None
    for _ in range(ROUNDS):
        client.say(f"Searching for the rule, on {len(observations)} prompts")
        scorer = Scorer(observations)
        fits = search(scorer, client.say)
        if attack:
            fits.sort(key=partial(_survives, observations), reverse=True)
        if not fits or not fits[0].may_fit:
            client.say("  No rule in the search's language fits the model.")
            return Rivals([], working)
        rule = _with_operands_wrapped(fits[0].rule, scorer)
        if attacked == (rule.term, rule.opening):
            break
        attacked = rule.term, rule.opening
        theory = Theory(rule, Places([rule.term], working))
        if of_sequences := with_sequences(theory, observations):
            return Rivals([of_sequences], working)
        theory = with_memorised_table(client, theory)
        attack = counterexamples(client, theory)
        if not attack or all(prompt.agrees for prompt in attack.shifted or ()):
            break
        observations += shifted_prompts(attack)
    assert theory
    others = [Theory(fit.rule, Places([fit.rule.term], working)) for fit in _unseparated(scorer, fits, working)]
    return Rivals([theory, *others[: RIVALS - 1]], working, refutes(attack))


def _with_operands_wrapped(rule: Rule, scorer: Scorer) -> Rule:
    """A sum that wraps around needs only its operands' remainders, so those are the variables."""

    def reduced(whole: Term) -> Term:
        (inner,), period = whole.arguments, whole.operation.period or 0
        is_large = [scorer.batch.values(part)[scorer.is_working].max() >= period for part in inner.arguments]
        parts = [
            whole.operation(part) if large else part for part, large in zip(inner.arguments, is_large, strict=True)
        ]
        return whole.operation(inner.operation(*parts))

    wrapping = [part for part in rule.term.parts() if part.operation.period]
    sums = [part for part in wrapping if part.arguments[0].operation in (TOTAL, DIFFERENCE)]
    return replace(rule, term=rule.term.replaced(dict.fromkeys(sums, reduced)))


def counterexamples(client: LabClient, theory: Theory) -> CounterexamplesRecord | None:
    client.say("Looking for counterexamples")
    program, rows = replace(theory, alignments={}).source(), client.rows(ROWS // 2)
    record = client.try_to_run(
        CounterexamplesRecord, reserve=RESERVE_AFTER_RULE, predict=program, rows=rows, count=client.rows(rows)
    )
    if record:
        client.say(f"  The program agrees with the model on {record.summary.agreement:.2f} of the new prompts")
    return record


def refutes(attack: CounterexamplesRecord | None) -> bool:
    return _fails_a_kind((prompt.shift, bool(prompt.agrees)) for prompt in (attack and attack.shifted) or ())


def _survives(observations: Sequence[Observation], fit: Fit) -> bool:
    """Verification asks for every kind of prompt, so a rule that has failed none ranks before a shorter one.

    A table is fitted to these prompts, so its hits show nothing.
    """
    credits = zip(observations, fit.credits.tolist(), strict=True)
    hits = ((row.shift, credit > MAJORITY) for row, credit in credits if row.shift)
    return fit.rule.table is None and not _fails_a_kind(hits)


def _fails_a_kind(hits: Iterable[tuple[str, bool]]) -> bool:
    """Return whether a rule surely fails on some kind of prompt. Abstaining is a miss, since another may cover it."""
    by_kind = defaultdict(list)
    for kind, is_hit in hits:
        by_kind[kind].append(is_hit)
    return any(Tally.of(each).share.is_surely_below(SHIFTED_AGREEMENT) for each in by_kind.values())


def _unseparated(scorer: Scorer, fits: list[Fit], working: list[Observation]) -> Iterator[Fit]:
    """Yield the shortest rule with each other kind of steps."""
    best = fits[0]
    kinds = {_kind_of_steps(best.rule, working), frozenset()}
    for fit in fits[1:]:
        is_short = fit.rule.term.cost <= best.rule.term.cost + RIVAL_COST and fit.rule.table is None
        if is_short and not scorer.is_surely_worse(fit, best):
            kind = _kind_of_steps(fit.rule, working)
            if kind not in kinds:
                kinds.add(kind)
                yield fit


def _kind_of_steps(rule: Rule, working: list[Observation]) -> frozenset[str]:
    variables = Theory(rule, Places([], working[:1])).variables
    at_every_position = [name for part in rule.term.parts() for name in part.operation.token_steps]
    return frozenset([*(variable.operation.code for variable in variables), *at_every_position])
