"""Aligns each step of a theory with the sites that carry it, by interchange interventions.

It looks where the variable can first be computed, and at the last token: in heads, then in MLPs, then in a subspace of
the residual stream. A step that is not found or is refuted stays in the program, and a finding says so.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low

from glassbox.core.sites import Head, Site
from glassbox.records.primitives import AttentionRecord
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import (
    NEARLY_ALL,
    PATTERN_SCORE,
    RESERVE_AFTER_DETAIL,
    SMALL_SET,
)
from glassbox.scientist.rules.language import END, MATCHING_STEPS, TOKEN, VALUE
from glassbox.scientist.rules.terms import Term
from glassbox.scientist.sites import (
    StepAlignment,
    confirmed,
    find_at_the_end,
    find_subspaces,
    find_together,
    layers_for_tokens,
)
from glassbox.scientist.theory import Theory, home_of


def align_steps(client: LabClient, theory: Theory) -> Theory:
    """Find the sites of each step, and then test them all as verification will."""
    variables = theory.variables
    for variable in variables:
        theory = _with_variable(client, theory, variable)
    theory = _with_shared_heads(client, theory)
    theory = _with_output(client, theory)
    for name in (name for part in theory.rule.term.parts() for name in part.operation.token_steps):
        if name in MATCHING_STEPS:
            theory = with_previous_tokens(client, theory, name)

    # The output's step is there to be held. Its sites write the output, so it could not be confirmed.
    first_steps = [theory.name_of(variable) for variable in variables]
    for name in [name for name in theory.alignments if name != theory.name_of(theory.rule.term) or name in first_steps]:
        theory = tested(client, theory, name)
    for name in first_steps:
        if name not in theory.alignments:
            client.say(f"  No sites were found to carry {name}")
    return theory


def with_fetched_output(client: LabClient, theory: Theory) -> Theory:
    """Align the output itself with the heads that fetch it, which is all there is to a rule of one hop."""
    name = theory.name_of(theory.rule.term)
    alignment = find_together(client, theory.draft, name, "head", -1)
    return tested(client, theory.aligned(name, alignment), name) if alignment else theory


def _with_variable(client: LabClient, theory: Theory, variable: Term) -> Theory:
    name, home = theory.name_of(variable), theory.places.of(home_of(variable))
    is_raw = variable.operation in (TOKEN, VALUE)
    client.say(f"Looking for the step {name}")
    if name not in theory.alignments and home not in (None, -1) and not is_raw:
        if variable.result == "position":
            alignment = None if client.is_brief else find_together(client, theory.draft, name, "head", home)
        else:
            layers = [layer.at(home) for layer in layers_for_tokens(client)]
            alignment = next(iter(find_subspaces(client, theory.draft, name, layers)), None)
        theory = theory.aligned(name, alignment) if alignment else theory
    if name in theory.alignments:
        first, moved = theory.alignments[name], find_together(client, theory.draft, theory.moved(variable), "head", -1)
        # Two steps claim more than one, so the first must be safe. Else the variable is aligned where it is surest.
        if moved and first.accuracy < min(NEARLY_ALL, moved.accuracy) and variable.result == "position":
            return replace(theory.aligned(name, moved), helpers=[*theory.helpers, *first.sites])
        return theory.aligned(theory.moved(variable), moved) if moved else theory

    # Heads that bring a value's inputs would pass for that value too.
    is_computed = any(
        theory.name_of(part) in theory.alignments for part in theory.variables if part in variable.parts()
    )
    is_computed &= len(variable.arguments[0].arguments) > 1 or len(variable.arguments) > 1
    alignment = (
        None if is_computed and home_of(variable) == END else find_together(client, theory.draft, name, "head", -1)
    )
    if not alignment and home_of(variable) == END:
        alignment = find_together(client, theory.draft, name, "mlp", -1)
    if not alignment and 1 < theory.places.count_values(variable) <= SMALL_SET:
        alignment = find_at_the_end(client, theory.draft, name)
    return theory.aligned(name, alignment) if alignment else theory


def _with_shared_heads(client: LabClient, theory: Theory) -> Theory:
    """The same heads may bring several tokens. Each is then tried on pairs in which the others stay as they are."""
    read = [theory.name_of(each) for each in theory.variables if each.operation in (TOKEN, VALUE)]
    lacking = [name for name in read if name not in theory.alignments]
    if len(lacking) < 2:
        return theory
    others = {name: ["heads@end"] for name in lacking[1:]}
    alignment = find_together(client, theory.draft, lacking[0], "head", -1, variables=others)
    for name in lacking if alignment else ():
        assert alignment
        theory = theory.aligned(name, alignment)
    return theory


def _with_output(client: LabClient, theory: Theory) -> Theory:
    """Where heads bring the one variable that fixes the output, later MLPs may turn it into that."""
    term = theory.rule.term
    last = [name for variable in theory.variables[-1:] for name in (theory.moved(variable), theory.name_of(variable))]
    brought = next((theory.alignments[name] for name in last if name in theory.alignments), None)
    if theory.rule.is_copy or not term.operation.keeps_all or not brought or not isinstance(brought.sites[0], Head):
        return theory
    first = median_low(site.layer for site in brought.sites)
    alignment = find_together(client, theory.draft, theory.name_of(term), "mlp", -1, first)
    return theory.aligned(theory.name_of(term), alignment) if alignment else theory


def with_previous_tokens(client: LabClient, theory: Theory, name: str, readers: Sequence[Site] = ()) -> Theory:
    """Align a step with the previous-token heads that come before the heads that match on it."""
    looks_back = pattern_heads(client, "previous_token")
    readers = readers or list(pattern_heads(client, "induction"))
    if not looks_back:
        return theory
    strongest = max(looks_back, key=lambda head: looks_back[head][0])
    first_reader = min((head.layer for head in readers if head.layer > strongest.layer), default=None)
    heads = [head for head in looks_back if first_reader is not None and head.layer < first_reader]
    return theory.aligned(name, StepAlignment(heads, looks_back[strongest][1], is_assumed=True)) if heads else theory


def pattern_heads(client: LabClient, score: str) -> dict[Site, tuple[float, str]]:
    """Return the heads that follow a pattern on repeated random tokens, each with its score and the experiment."""
    record = (
        client.try_to_run(AttentionRecord, reserve=RESERVE_AFTER_DETAIL, score=score)
        if client.offers(AttentionRecord)
        else None
    )
    scores = client.effects(record) if record else {}
    return {head: (value, record.id) for head, value in scores.items() if record and value >= PATTERN_SCORE}


def tested(client: LabClient, theory: Theory, name: str) -> Theory:
    """Test a step's alignment. If the sites are refuted, the step stays in the program without them."""
    alignment = theory.alignments[name]
    others = {other: sites for other, sites in theory.aligned_sites.items() if other != name}
    result = confirmed(client, theory.source(), name, alignment, variables=others, selectors=theory.selector_heads)
    return theory.aligned(name, result) if result else theory.unaligned(name)
