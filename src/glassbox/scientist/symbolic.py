"""Explains a behavior by a symbolic rule from the program search: copying, matching, arithmetic or memorised facts.

1. Align each step of the shortest rules with sites, which decides between rules that no prompt distinguishes.
2. Prune the model to a circuit at the rule's positions, and give its heads selectors.
3. Give each member a role from what it reads and writes, and trace the paths between the roles.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from glassbox.core.sites import Head, Site
from glassbox.core.thresholds import Thresholds
from glassbox.scientist.account import Stage, statements_of
from glassbox.scientist.carriers import align_steps, with_fetched_output
from glassbox.scientist.circuits import circuits_to_try, find_writers
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import NEARLY_ALL, ROWS
from glassbox.scientist.latents import with_kind_and_index
from glassbox.scientist.lexicon import state_table
from glassbox.scientist.rivals import counterexamples, refutes
from glassbox.scientist.roles import check_copying, find_stages, read_attention, trace_paths
from glassbox.scientist.selectors import with_selectors
from glassbox.scientist.study import Hypothesis, Study
from glassbox.scientist.theory import Theory


def computed_from_the_cue(study: Study) -> Iterator[Hypothesis]:
    """Explain answers that are like the cues, unless the rule looks its answer up or finds it by a landmark."""
    if _is_computed(study) and not study.rivals.is_refuted:
        yield from _hypotheses(study)


def other_rule(study: Study) -> Iterator[Hypothesis]:
    if not _is_computed(study) and not study.rivals.is_refuted:
        yield from _hypotheses(study)


def rule_with_exceptions(study: Study) -> Iterator[Hypothesis]:
    """A rule that computes the rows' answers but fails on some kind of prompt is the last resort."""
    if study.rivals.is_refuted and not _looks_up(study.rivals.theories[0]):
        yield from _hypotheses(study)


def _is_computed(study: Study) -> bool:
    return study.answers_are_like_cues and not any(
        _looks_up(theory) or _copies_by_a_landmark(theory) for theory in study.rivals.theories[:1]
    )


def _copies_by_a_landmark(theory: Theory) -> bool:
    """In text, a rule such as "the token after the second word" is likely to be a coincidence of the template."""
    counts = any(part.operation.counts_positions for part in theory.rule.term.parts())
    return theory.places.has_text and theory.rule.is_copy and counts


def _hypotheses(study: Study) -> Iterator[Hypothesis]:
    client = study.client
    theories = [theory for theory in study.rivals.theories if not _is_a_table_of_the_rows(theory)]
    if not theories:
        return
    theory = _choose(study, theories)
    if theory.sequences and not _support(theory):
        return  # Without a confirmed step, the sequences are only a table of the rows.
    if theory.table:
        state_table(client, theory.table)
    writers = find_writers(client, study.tokens)
    # Many heads fetch a little of the output. Pruning keeps those that the circuit needs.
    output = theory.name_of(theory.rule.term)
    carriers = [
        site
        for name, alignment in theory.alignments.items()
        for site in alignment.members
        if name != output or not isinstance(site, Head)
    ]
    spared = [*carriers, *theory.helpers, *(site.at(-1) for site in writers.backups)]
    stages: Sequence[Stage] = ()
    for circuit in circuits_to_try(client, theory.places.positions(), spared, ROWS // 2, **theory.places.program):
        if circuit.has_edges:
            yield replace(hypothesis_of(client.paired, theory, circuit.sites, stages), ablation="resample")
            return
        attention, proposed = read_attention(client, circuit, theory), theory
        if attention and not client.is_brief:
            proposed, circuit = with_selectors(client, theory, circuit, attention)
        stages = find_stages(client, proposed, circuit, writers, attention)
        if not client.is_brief:
            trace_paths(client, stages, proposed.places)
        check_copying(client, stages, proposed.places)
        yield hypothesis_of(client, proposed, circuit.sites, stages)


def hypothesis_of(client: LabClient, theory: Theory, circuit: list[Site], stages: Sequence[Stage]) -> Hypothesis:
    account = statements_of(stages, theory.places)
    return Hypothesis(client, theory.source(circuit), circuit, account, theory.aligned_sites, theory.selector_heads)


def _looks_up(theory: Theory) -> bool:
    """Return whether a rule ends in a table, other than one that only renames the values which it has computed."""
    table, keys = theory.rule.table, theory.rule.term.arguments
    if table is None:
        return False
    return any(key.result == "token" for key in keys) or len(set(table.values())) < len(table)


def _is_a_table_of_the_rows(theory: Theory) -> bool:
    """A table counts only if the model gives the same entries in a fixed prompt, and so for any token."""
    return _looks_up(theory) and not (theory.table and theory.table.summary.agreement >= Thresholds().agreement)


def _choose(study: Study, theories: Sequence[Theory]) -> Theory:
    """Return the shortest rule, or a rival whose steps the model follows better.

    A rival must survive counterexamples, and each of its variables must be confirmed. If no step of the chosen rule is,
    its output becomes a step.
    """

    def aligned(theory: Theory) -> Theory:
        return align_steps(study.client, with_kind_and_index(study.client, theory, study.rivals.working))

    best = aligned(theories[0])
    for theory in theories[1:]:
        if _support(best) >= NEARLY_ALL:
            break
        study.client.say("Trying a rival that no prompt has told apart")
        if not refutes(counterexamples(study.client, theory)) and all(_accuracies(rival := aligned(theory))):
            best = max(best, rival, key=_support)
    return best if _support(best) else with_fetched_output(study.client, best)


def _accuracies(theory: Theory) -> list[float]:
    """List the interchange accuracies of a rule's steps, in which an unconfirmed variable counts as 0."""
    confirmed = {name: each.accuracy for name, each in theory.alignments.items() if each.is_confirmed}
    return list((dict.fromkeys(map(theory.name_of, theory.variables), 0.0) | confirmed).values())


def _support(theory: Theory) -> float:
    return fmean(_accuracies(theory) or [0])
