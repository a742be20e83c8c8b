"""Aligns each step of a theory with the sites that carry it, by interchange interventions.

It looks where the variable can first be computed, and at the last token: in heads, then in MLPs, then in a subspace of
the residual stream. A step that is not found or is refuted stays in the program, and a finding says so.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low
from typing import Any

from glassbox.core.architecture import HookPoint, Kind
from glassbox.core.sites import Head, ResidualStream, Site, component, every_component
from glassbox.core.thresholds import Thresholds
from glassbox.records.primitives import AlignmentRecord, AttentionRecord, InterchangeRecord
from glassbox.scientist.client import LabClient, names
from glassbox.scientist.constants import (
    EXPENSIVE_SWEEP_FLOPS,
    MAJORITY,
    NEARLY_ALL,
    OBSERVED_ROWS,
    PATTERN_SCORE,
    RESERVE_AFTER_DETAIL,
    RESERVE_AFTER_SITES,
    ROWS,
    SHOWN_SITES,
    SMALL_SET,
    TOKEN_DEPTHS,
)
from glassbox.scientist.rules.language import END, MATCHING_STEPS, TOKEN, VALUE
from glassbox.scientist.rules.terms import Term
from glassbox.scientist.theory import StepAlignment, Theory, home_of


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


def _with_variable(client: LabClient, theory: Theory, variable: Term) -> Theory:
    name, home = theory.name_of(variable), theory.places.of(home_of(variable))
    is_raw = variable.operation in (TOKEN, VALUE)
    client.say(f"Looking for the step {name}")
    if name not in theory.alignments and home not in (None, -1) and not is_raw:
        if variable.result == "position":
            alignment = None if client.is_brief else _find_together(client, theory, name, "head", home)
        else:
            alignment = alignment_of(
                client, find_subspace(client, theory, name, [at.at(home) for at in layers_for_tokens(client)])
            )
        theory = theory.aligned(name, alignment) if alignment else theory
    if name in theory.alignments:
        first, moved = theory.alignments[name], _find_together(client, theory, theory.moved(variable), "head", -1)
        # Two steps claim more than one, so the first must be safe. Else the variable is aligned where it is surest.
        if moved and first.accuracy < min(NEARLY_ALL, moved.accuracy) and variable.result == "position":
            return replace(theory.aligned(name, moved), helpers=[*theory.helpers, *first.sites])
        return theory.aligned(theory.moved(variable), moved) if moved else theory

    # Heads that bring a value's inputs would pass for that value too.
    is_computed = any(
        theory.name_of(part) in theory.alignments for part in theory.variables if part in variable.parts()
    )
    is_computed &= len(variable.arguments[0].arguments) > 1 or len(variable.arguments) > 1
    alignment = None if is_computed and home_of(variable) == END else _find_together(client, theory, name, "head", -1)
    if not alignment and home_of(variable) == END:
        alignment = _find_together(client, theory, name, "mlp", -1)
    if not alignment and 1 < theory.places.count_values(variable) <= SMALL_SET:
        alignment = _find_at_the_end(client, theory, name)
    return theory.aligned(name, alignment) if alignment else theory


def _find_at_the_end(client: LabClient, theory: Theory, name: str) -> StepAlignment | None:
    """Seek a subspace at the last token, in the later layers. If none is safe, the whole residual stream may serve.

    That says less of where the value lies. But nothing is fitted, and the pairs show that it is not the output.
    """
    layers = [site.at(-1) for site in every_component(client.model.architecture, "resid")[1:-1]]
    later = layers[len(layers) // 2 :]
    record = probe(client, theory, name, later)
    if not record or (record.summary.accuracy or 0) >= NEARLY_ALL:
        return alignment_of(client, record)
    found = find_subspace(client, theory, name, later)
    if found:
        return alignment_of(client, found)
    whole, accuracy = next(iter(client.strongest(record).items()))
    return StepAlignment([whole], record.id, accuracy) if accuracy >= Thresholds().mechanism else None


def _with_shared_heads(client: LabClient, theory: Theory) -> Theory:
    """The same heads may bring several tokens. Each is then tried on pairs in which the others stay as they are."""
    read = [theory.name_of(each) for each in theory.variables if each.operation in (TOKEN, VALUE)]
    lacking = [name for name in read if name not in theory.alignments]
    if len(lacking) < 2:
        return theory
    others = {name: ["heads@end"] for name in lacking[1:]}
    alignment = _find_together(client, theory, lacking[0], "head", -1, variables=others)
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
    alignment = _find_together(client, theory, theory.name_of(term), "mlp", -1, first)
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
    params: dict[str, Any] = {"variables": others, "selectors": theory.selector_heads}
    record = client.try_to_run(
        InterchangeRecord,
        reserve=RESERVE_AFTER_DETAIL,
        predict=theory.source(),
        step=name,
        sites=list(alignment.sites),
        rows=client.rows(ROWS, least=ROWS // 2),  # Fewer rows would give too few pairs to decide.
        **{key: value for key, value in params.items() if value},
    )
    if not record:
        return theory.unaligned(name)
    sites, id = _listed(alignment.sites), record.id
    if record.summary.status == "refuted":
        client.write("finding", f"The step {name} is not at {sites}. {record.notes[0]}", [id])
        return theory.unaligned(name)
    if record.summary.status == "confirmed" and record.summary.changed is not None:
        kept = _listed([site for site in alignment.sites if site.name not in (record.summary.idle or ())])
        client.write(
            "finding",
            f"On working rows, {kept} carry the step {name}: under interchange the model follows it on "
            f"{{{id}.summary.changed}} of the pairs that should change, and {{{id}.summary.unchanged}} of the others.",
        )
    else:
        client.say(f"  {name} at {sites}: {record.notes[0] if record.notes else record.summary.status}")
    if record.summary.status != "confirmed":
        return theory
    needed = [site for site in alignment.sites if site.name not in (record.summary.idle or ())]
    return theory.aligned(name, replace(alignment, evidence=id, is_confirmed=True, needed=needed))


def _listed(sites: Sequence[Site]) -> str:
    return ", ".join(names(sites)) if len(sites) <= SHOWN_SITES else f"{len(sites)} {sites[0].plural}"


def layers_for_tokens(client: LabClient) -> list[Site]:
    """List the residual streams in which what a token means is sought, before attention has moved it."""
    layers = client.model.architecture.n_layers
    depths = dict.fromkeys(min(layers - 1, max(1, round(depth * layers))) for depth in TOKEN_DEPTHS)
    return [component(HookPoint("resid", depth)) for depth in depths]


def probe(client: LabClient, theory: Theory, name: str, sites: list[Site]) -> AlignmentRecord | None:
    """Try the difference of means at each site alone. The record is returned whether or not that is enough."""
    record = _align(client, theory, name, sites, das=False, name=name[:40]) if sites else None
    return record if record and record.summary.site else None


def find_subspace(
    client: LabClient, theory: Theory, name: str, sites: list[Site], rank: int = 0
) -> AlignmentRecord | None:
    """Try methods from the cheapest until one is accurate: one site's means, the means of several layers, then DAS.

    A large model's later layers mostly undo a patch of one layer, so there several layers are tried first.
    """
    layers = every_component(client.model.architecture, "resid")[min(site.layer for site in sites) : -1]

    def in_layers() -> AlignmentRecord | None:
        run = [layer.at(sites[0].position) for layer in layers]
        return _align(client, theory, name, run, together=True, name=name[:40]) if len(layers) > 1 else None

    def accuracy(record: AlignmentRecord) -> float:
        return record.summary.accuracy or 0

    first = in_layers() if client.is_large else None
    if first and first.summary.found:
        return first
    means = probe(client, theory, name, sites)
    if not means:
        return None
    records = [means]
    if accuracy(means) < NEARLY_ALL and not client.is_large:
        records += filter(None, [in_layers()])
    # One direction is soon trained. Many are worth that only where their means came near.
    enough = Thresholds().mechanism if client.is_large else NEARLY_ALL
    if rank and max(map(accuracy, records)) < enough and (rank == 1 or accuracy(means) >= MAJORITY):
        (best,) = client.parsed([means.summary.site or ""])
        at_best = [site for site in sites if site.point == best.point]
        records += filter(None, [_align(client, theory, name, at_best, rank=rank, name=name[:40])])
    return max((record for record in records if record.summary.found), key=accuracy, default=None)


def alignment_of(client: LabClient, record: AlignmentRecord | None) -> StepAlignment | None:
    if not record or not record.summary.found:
        return None
    accuracy = record.summary.accuracy or 0
    return StepAlignment(client.parsed(record.summary.carriers or [record.summary.site or ""]), record.id, accuracy)


def _find_together(
    client: LabClient, theory: Theory, name: str, kind: Kind, position: int | str | None, first: int = 0, **params: Any
) -> StepAlignment | None:
    sites = [site.at(position) for site in every_component(client.model.architecture, kind) if site.layer >= first]
    if kind == "head" and len(sites) * client.model.architecture.flops_per_token >= EXPENSIVE_SWEEP_FLOPS:
        params["screen"] = True
    return alignment_of(client, _align(client, theory, name, sites, together=True, **params)) if sites else None


def _align(client: LabClient, theory: Theory, step: str, sites: list[Site], **params: Any) -> AlignmentRecord | None:
    """A subspace is fitted, so it takes more rows than a choice of heads does."""
    predict = replace(theory, alignments={}).source(sites, also=step)
    for_a_choice = ROWS // 2 if client.is_brief else ROWS
    rows = client.rows(OBSERVED_ROWS if isinstance(sites[0], ResidualStream) else for_a_choice)
    record = client.try_to_run(
        AlignmentRecord, reserve=RESERVE_AFTER_SITES, predict=predict, step=step, sites=sites, rows=rows, **params
    )
    if record and record.summary.accuracy is not None:
        where = ", ".join(record.summary.carriers or [record.summary.site or ""])
        client.say(f"  {step} at {where}: {record.summary.accuracy:.2f}")
    return record
