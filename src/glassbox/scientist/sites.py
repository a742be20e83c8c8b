"""Seeks the sites that carry one step of any program, and tests them by interchange interventions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from glassbox.core.architecture import HookPoint, Kind
from glassbox.core.sites import ResidualStream, Site, component, every_component
from glassbox.core.thresholds import Thresholds
from glassbox.records.primitives import AlignmentRecord, InterchangeRecord
from glassbox.scientist.client import LabClient, listed
from glassbox.scientist.constants import (
    EXPENSIVE_SWEEP_FLOPS,
    MAJORITY,
    NEARLY_ALL,
    OBSERVED_ROWS,
    RESERVE_AFTER_DETAIL,
    RESERVE_AFTER_SITES,
    ROWS,
    TOKEN_DEPTHS,
)

Source = Callable[[Sequence[Site], str], str]
"""Writes a program that has a given step, and the functions that locate some sites."""


@dataclass(frozen=True)
class StepAlignment:
    """The sites that carry a step, and the experiment that shows it."""

    sites: Sequence[Site]
    evidence: str
    accuracy: float = 0
    is_confirmed: bool = False
    needed: Sequence[Site] = ()
    """Once it is confirmed, these are the sites that are not idle."""
    is_assumed: bool = False
    """The experiment only suggests the sites, and made no interchange."""

    @property
    def members(self) -> Sequence[Site]:
        """List the sites that an interchange has shown to matter for the step."""
        return self.needed or (() if self.is_assumed else self.sites)


def confirmed(
    client: LabClient, predict: str, name: str, alignment: StepAlignment, **params: Any
) -> StepAlignment | None:
    """Test a step's alignment. Return it, marked if it is confirmed, or None if it is refuted or untestable."""
    record = client.try_to_run(
        InterchangeRecord,
        reserve=RESERVE_AFTER_DETAIL,
        predict=predict,
        step=name,
        sites=list(alignment.sites),
        rows=client.rows(ROWS, least=ROWS // 2),  # Fewer rows would give too few pairs to decide.
        **{key: value for key, value in params.items() if value},
    )
    if not record:
        return None
    sites, id = listed(alignment.sites), record.id
    reason = next(note for note in record.notes if note.startswith("The step is"))
    if record.summary.status == "refuted":
        client.write("finding", f"The step {name} is not at {sites}. {reason}", [id])
        return None
    if record.summary.status == "confirmed" and record.summary.changed is not None:
        kept = listed([site for site in alignment.sites if site.name not in (record.summary.idle or ())])
        client.write(
            "finding",
            f"On working rows, {kept} carry the step {name}: under interchange the model follows it on "
            f"{{{id}.summary.changed}} of the pairs that should change, and {{{id}.summary.unchanged}} of the others.",
        )
    else:
        client.say(f"  {name} at {sites}: {reason}")
    if record.summary.status != "confirmed":
        return replace(alignment, is_confirmed=False)
    needed = [site for site in alignment.sites if site.name not in (record.summary.idle or ())]
    return replace(alignment, evidence=id, accuracy=record.summary.share or 1, is_confirmed=True, needed=needed)


def layers_for_tokens(client: LabClient) -> list[Site]:
    """List the residual streams in which what a token means is sought, before attention has moved it."""
    layers = client.model.architecture.n_layers
    depths = dict.fromkeys(min(layers - 1, max(1, round(depth * layers))) for depth in TOKEN_DEPTHS)
    return [component(HookPoint("resid", depth)) for depth in depths]


def probe(client: LabClient, source: Source, name: str, sites: list[Site]) -> AlignmentRecord | None:
    """Try the difference of means at each site alone. The record is returned whether or not that is enough."""
    record = _align(client, source, name, sites, das=False, name=name[:40]) if sites else None
    return record if record and record.summary.site else None


def find_subspaces(
    client: LabClient, source: Source, name: str, sites: list[Site], rank: int = 0
) -> list[StepAlignment]:
    """Try methods from the cheapest until one is accurate: one site's means, the means of several layers, then DAS.

    The most accurate comes first. A large model's later layers mostly undo a patch of one layer, so there several
    layers are tried first.
    """
    layers = every_component(client.model.architecture, "resid")[min(site.layer for site in sites) : -1]

    def in_layers() -> AlignmentRecord | None:
        run = [layer.at(sites[0].position) for layer in layers]
        return _align(client, source, name, run, together=True, name=name[:40]) if len(layers) > 1 else None

    def accuracy(record: AlignmentRecord) -> float:
        return record.summary.accuracy or 0

    first = in_layers() if client.is_large else None
    if found := alignment_of(client, first):
        return [found]
    means = probe(client, source, name, sites)
    if not means:
        return []
    records = [means]
    if accuracy(means) < NEARLY_ALL and not client.is_large:
        records += filter(None, [in_layers()])
    # One direction is soon trained. Many are worth that only where their means came near.
    enough = Thresholds().mechanism if client.is_large else NEARLY_ALL
    if rank and max(map(accuracy, records)) < enough and (rank == 1 or accuracy(means) >= MAJORITY):
        (best,) = client.parsed([means.summary.site or ""])
        at_best = [site for site in sites if site.point == best.point]
        records += filter(None, [_align(client, source, name, at_best, rank=rank, name=name[:40])])
    return [each for record in sorted(records, key=accuracy, reverse=True) if (each := alignment_of(client, record))]


def alignment_of(client: LabClient, record: AlignmentRecord | None) -> StepAlignment | None:
    if not record or not record.summary.found:
        return None
    accuracy = record.summary.accuracy or 0
    return StepAlignment(client.parsed(record.summary.carriers or [record.summary.site or ""]), record.id, accuracy)


def find_together(
    client: LabClient, source: Source, name: str, kind: Kind, position: int | str | None, first: int = 0, **params: Any
) -> StepAlignment | None:
    sites = [site.at(position) for site in every_component(client.model.architecture, kind) if site.layer >= first]
    if kind == "head" and len(sites) * client.model.architecture.flops_per_token >= EXPENSIVE_SWEEP_FLOPS:
        params["screen"] = True
    return alignment_of(client, _align(client, source, name, sites, together=True, **params)) if sites else None


def _align(client: LabClient, source: Source, step: str, sites: list[Site], **params: Any) -> AlignmentRecord | None:
    """A subspace is fitted, so it takes more rows than a choice of heads does."""
    predict = source(sites, step)
    for_a_choice = ROWS // 2 if client.is_brief else ROWS
    rows = client.rows(OBSERVED_ROWS if isinstance(sites[0], ResidualStream) else for_a_choice)
    record = client.try_to_run(
        AlignmentRecord, reserve=RESERVE_AFTER_SITES, predict=predict, step=step, sites=sites, rows=rows, **params
    )
    if record and record.summary.accuracy is not None:
        where = ", ".join(record.summary.carriers or [record.summary.site or ""])
        client.say(f"  {step} at {where}: {record.summary.accuracy:.2f}")
    return record


def find_at_the_end(client: LabClient, source: Source, name: str) -> StepAlignment | None:
    """Seek a subspace at the last token, in the later layers. If none is safe, the whole residual stream may serve.

    That says less of where the value lies. But nothing is fitted, and the pairs show that it is not the output.
    """
    layers = [site.at(-1) for site in every_component(client.model.architecture, "resid")[1:-1]]
    later = layers[len(layers) // 2 :]
    record = probe(client, source, name, later)
    if not record or (record.summary.accuracy or 0) >= NEARLY_ALL:
        return alignment_of(client, record)
    if found := find_subspaces(client, source, name, later):
        return found[0]
    whole, accuracy = next(iter(client.strongest(record).items()))
    return StepAlignment([whole], record.id, accuracy) if accuracy >= Thresholds().mechanism else None
