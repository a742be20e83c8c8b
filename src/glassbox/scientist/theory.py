"""Finds the program: searches for rules that match the model, and asks which of their steps the circuit carries."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field

from glassbox.core.sites import Site
from glassbox.core.thresholds import Thresholds
from glassbox.records.primitives import BaselineRecord, InterchangeRecord, TokensRecord
from glassbox.scientist.client import LabClient, names
from glassbox.scientist.rules.search import Fit, Observation, search
from glassbox.scientist.stages import Stage
from glassbox.scientist.survey import ROWS

_RIVALS = 2
_INTERCHANGES = 8
_CARRIES = 0.3
"""A stage needs this effect to be tried as the carrier of a step."""


@dataclass
class Theory:
    fit: Fit
    variables: dict[str, list[Site]] = field(default_factory=dict)
    evidence: dict[str, str] = field(default_factory=dict)
    """This names the experiment behind each variable."""
    guarded: bool = False

    def source(self, stages: Sequence[Stage] = ()) -> str:
        """Write the program, under an account of the stages, which are in the order of the forward pass."""
        remarks = {
            step: f"Carried by {', '.join(names(sites))} ({self.evidence[step]})."
            for step, sites in self.variables.items()
        }
        program = self.fit.rule.source(self.guarded or self.fit.fails, remarks)
        sentences = [_sentence(stage) for stage in stages if stage.clauses]
        if not sentences:
            return program
        steps = [
            textwrap.fill(f"{number}. {sentence}", 96, subsequent_indent="   ")
            for number, sentence in enumerate(sentences, 1)
        ]
        return "\n".join(['"""', *steps, '"""', "", "", program])


def _sentence(stage: Stage) -> str:
    *clauses, last = (f"{clause.text} ({clause.evidence})" for clause in stage.clauses)
    subject = f"{stage.role.title} {', '.join(names(stage.members))}".rstrip()
    return f"{subject} {', '.join(clauses)}, and {last}." if clauses else f"{subject} {last}."


def find_rules(client: LabClient, tokens: TokensRecord, baseline: BaselineRecord) -> list[Fit]:
    client.say("Searching for the rule")
    is_choice = tokens.summary.candidates
    outputs = baseline.per_row.choice if is_choice else baseline.per_row.top
    said = dict(zip(baseline.per_row.row, outputs or [], strict=True))
    table = tokens.per_row
    rows = [
        Observation(prompt, said[row], frozenset(map("".join, wrong)), len(answer))
        for row, prompt, answer, wrong in zip(table.row, table.tokens, table.answer, table.wrong, strict=True)
        if row in said
    ]
    fits = search(rows, Thresholds().agreement)
    hits = f"{round(fits[0].agreement * len(rows))} of {len(rows)} working rows"
    if fits[0].fits:
        client.say(f"  The shortest rule matches the model on {hits}")
        return fits
    text = f"No rule in the search's language fits the model. The nearest matches {hits}."
    seldom_says_it = (baseline.summary.top1 or 0) < Thresholds().agreement
    if not is_choice and seldom_says_it and baseline.summary.prefers is not None:
        text += " Its top token is often not the answer; --candidates asks only which of the two it prefers."
    client.write("finding", text, [baseline.id])
    return fits


def find_theory(client: LabClient, fits: Sequence[Fit], stages: Sequence[Stage]) -> Theory:
    """Return the shortest rule with steps that some stages carry, or else the shortest rule."""
    shortest = fits[0]
    carriers = [stage for stage in stages if stage.effect >= _CARRIES and not stage.writes]
    if not shortest.fits or not carriers:
        return Theory(shortest)
    client.say("Testing the rule's steps by interchange")
    tests_left = _INTERCHANGES
    rivals = [fit for fit in fits[1:] if fit.agreement >= shortest.agreement]
    rivals = [fit for fit in rivals if shortest.rule.term not in fit.rule.term.parts()]  # Those only dress it up.
    for fit in (shortest, *rivals[:_RIVALS]):
        theory = Theory(fit)
        program = theory.source()
        steps = [step for term, step in reversed(fit.rule.steps.items()) if term.operation.result != "positions"]
        for stage in carriers[:2]:
            for step in [step for step in steps if step not in theory.variables]:
                record = None
                if tests_left:
                    record = client.try_to_run(
                        InterchangeRecord, predict=program, step=step, sites=stage.sites, rows=ROWS
                    )
                if not record:
                    steps.remove(step)
                    continue
                tests_left -= 1
                if record.summary.is_confirmed:
                    _tie(client, theory, step, stage, record)
                    break
                client.say(f"  {step} does not hold at {', '.join(names(stage.sites))}")
        if theory.variables:
            return theory
    return Theory(shortest)


def _tie(client: LabClient, theory: Theory, step: str, stage: Stage, record: InterchangeRecord) -> None:
    id = record.id
    sites = theory.variables[step] = [site for site in stage.sites if site.name not in (record.summary.idle or ())]
    theory.evidence[step] = id
    client.write(
        "finding",
        f"On working rows, {', '.join(names(sites))} carry the step {step}: under interchange the model follows "
        f"it on {{{id}.summary.changed}} of the pairs that should change, and {{{id}.summary.unchanged}} of the "
        "others.",
    )
