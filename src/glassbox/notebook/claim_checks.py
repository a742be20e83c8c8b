"""Checks whether an experiment's record supports a claim about a site.

Each check returns None if it does, and otherwise says what the record lacks. To add a kind of claim, declare it in
`records/claims.py` and enter its check in `CHECKS`.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from glassbox.core.architecture import Architecture, Kind
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.site_names import parse_position, parse_sites
from glassbox.core.sites import Edge, Position, Site
from glassbox.core.thresholds import MIN_ATTENTION, MIN_COPY_SCORE
from glassbox.records.claims import EVERY_TOKEN, INPUTS, Claim, ClaimKind
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.flow import InformationFlowRecord
from glassbox.records.primitives import (
    AlignmentRecord,
    AttentionRecord,
    InterchangeRecord,
    LogitAttributionRecord,
    PathPatchingRecord,
    minimum_effect,
)
from glassbox.records.verification import VerificationRecord

OWNERS: dict[Kind, Kind] = {"q": "head", "k": "head", "v": "head", "mlp_in": "mlp"}
"""The kind of component that each kind of input belongs to."""


@dataclass(frozen=True)
class Cited:
    """A cited record, with the architecture in which its sites are named."""

    record: ExperimentRecord | VerificationRecord
    architecture: Architecture

    def parsed(self, names: Sequence[str] | str) -> list[Site]:
        """Parse those of some names that are sites."""
        sites = []
        for name in [names] if isinstance(names, str) else names:
            with suppress(GlassboxError):
                sites += parse_sites(name, self.architecture)
        return sites

    def effects_of(self, site: Site) -> dict[Site, Estimate]:
        """Return a site's effects. One that is named without a position has those at every position."""
        return {measured: effect for measured, effect in self._effects.items() if _covers(site, measured)}

    def has_tested(self, site: Site) -> bool:
        return any(_is_same_part(site, other) for other in self._tested)

    @cached_property
    def _effects(self) -> dict[Site, Estimate]:
        by_name = self.record.effect_estimates() if isinstance(self.record, ExperimentRecord) else {}
        return {site: effect for name, effect in by_name.items() for site in self.parsed(name)}

    @cached_property
    def _tested(self) -> list[Site]:
        record = self.record
        names = [*record.named]
        if isinstance(record, ExperimentRecord):
            names += record.effects
        else:
            names += [name for result in record.variables.values() for name in result.sites]
        tested = self.parsed(names)
        return tested + [edge.sender for edge in tested if isinstance(edge, Edge)]


def _covers(claimed: Site, measured: Site) -> bool:
    return claimed.at(None) == measured.at(None) and claimed.position in (None, measured.position)


def _is_same_part(one: Site, other: Site) -> bool:
    """Return whether two sites are the same head or MLP, or one is the other's input."""
    same_kind = OWNERS.get(one.point.kind, one.point.kind) == OWNERS.get(other.point.kind, other.point.kind)
    return same_kind and one.layer == other.layer and not set(one.units).isdisjoint(other.units)


def _attends(cited: Cited, site: Site, claim: Claim) -> str | None:
    record = cited.record
    if not isinstance(record, AttentionRecord) or record.attends is None or record.relations is None:
        return "does not show where heads attend"
    default = record.params.get("query", "end")
    queries: list[Position] = [] if site.position is None else [site.position]
    if claim.position:
        queries.append(None if claim.position == EVERY_TOKEN else _position(claim.position))
    for measured in cited.effects_of(site.at(None)):
        own = measured.position if measured.position is not None or default == "all" else parse_position(default)
        if any(query != own for query in queries):
            continue
        weights = [record.attends[measured.name].get(key, 0) for key in claim.keys]
        if claim.relation:
            weights.append(record.relations[measured.name].get(claim.relation, 0))
        if min(weights, default=1) >= MIN_ATTENTION:
            return None
    return "does not show that attention"


def _position(word: str) -> int | str:
    """Parse a position. A word that is none stays as it is, and matches nothing."""
    with suppress(GlassboxError):
        return parse_position(word)
    return word


def _copies(cited: Cited, site: Site, claim: Claim) -> str | None:
    if not isinstance(cited.record, AttentionRecord) or cited.record.params.get("score") != "copy":
        return "does not score copying"
    return (
        None if any(score.value >= MIN_COPY_SCORE for score in cited.effects_of(site).values()) else "shows no copying"
    )


def _feeds(cited: Cited, site: Site, claim: Claim) -> str | None:
    record = cited.record
    if not isinstance(record, PathPatchingRecord):
        return "patches no path"
    kind = claim.receiver
    receivers = cited.parsed(record.receivers)
    if kind and any(kind not in (each.point.kind, OWNERS.get(each.point.kind)) for each in receivers):
        return f"does not patch just {INPUTS.get(kind) or claim.receiver_role}"
    named = cited.parsed(claim.receiver_sites)
    if not all(any(_is_input(each, receiver) for receiver in receivers) for each in named):
        return "does not patch those receivers"
    if named and not all(any(_is_input(each, receiver) for each in named) for receiver in receivers):
        return "patches other receivers together with those"
    positions = {receiver.position for receiver in receivers}
    sender = site.at(None) if positions == {site.position} else site
    return None if _has_effect(cited, sender, abs) else "shows no effect along that path"


def _is_input(named: Site, receiver: Site) -> bool:
    """Return whether a patched receiver is the named one, or an input of the named head or MLP."""
    is_same_input = named.point.kind not in OWNERS or named.point == receiver.point
    return _is_same_part(named, receiver) and is_same_input and named.position in (None, receiver.position)


def _has_effect(cited: Cited, site: Site, size: Callable[[float], float]) -> bool:
    least = minimum_effect(cited.record) if isinstance(cited.record, ExperimentRecord) else None
    return bool(least) and any(size(effect.value) >= (least or 0) for effect in cited.effects_of(site).values())


def _writes(cited: Cited, site: Site, claim: Claim) -> str | None:
    record = cited.record
    sign = -1 if claim.is_negative else 1
    is_path_to_logits = isinstance(record, PathPatchingRecord) and record.receivers == ["logits"]
    if not isinstance(record, ExperimentRecord) or not (
        is_path_to_logits or isinstance(record, LogitAttributionRecord)
    ):
        return "does not measure what is written to the logits"
    if claim.is_backup and not record.held:
        return "ablates nothing"
    writer = site.at(None) if site.position == -1 else site  # Only the last token's writes reach the logits.
    has_effect = any(_has_effect(cited, each, lambda effect: sign * effect) for each in (site, writer))
    return None if has_effect else "shows no direct effect of that sign"


def _carries(cited: Cited, site: Site, claim: Claim) -> str | None:
    record = cited.record
    carriers: dict[str, Sequence[str] | str] = {}
    if isinstance(record, VerificationRecord):
        confirmed = {name: each for name, each in record.variables.items() if each.status == "confirmed"}
        carriers = {name: [at for at in each.sites if at not in (each.idle or ())] for name, each in confirmed.items()}
    elif isinstance(record, InterchangeRecord) and record.summary.status == "confirmed":
        carriers = {
            record.step: [
                at.name for at in cited.parsed(record.params["sites"]) if at.name not in (record.summary.idle or ())
            ]
        }
    elif isinstance(record, AlignmentRecord) and record.summary.found and record.summary.site:
        carriers = {record.params["step"]: record.summary.site}
    tested = [each for name, names in carriers.items() if claim.step in (None, name) for each in cited.parsed(names)]
    return None if any(_covers(site, each) for each in tested) else "does not confirm that step there"


def _flows(cited: Cited, site: Site, claim: Claim) -> str | None:
    if not isinstance(cited.record, InformationFlowRecord):
        return "does not follow the flow of information"
    claimed = claim.position, claim.keys, claim.is_negative
    for stage in cited.record.stages:
        is_same = (stage.at, [stage.source] if stage.source else [], stage.effect.value < 0) == claimed
        if is_same and stage.is_confirmed and site.stem in stage.sites:
            return None
    return "confirms no such stage"


def _matters(cited: Cited, site: Site, claim: Claim) -> str | None:
    has_effect = _has_effect(cited, site.at(_position(claim.position)) if claim.position else site, abs)
    return None if has_effect else "shows no such effect"


CHECKS: dict[ClaimKind, Callable[[Cited, Site, Claim], str | None]] = {
    "attends": _attends,
    "copies": _copies,
    "feeds": _feeds,
    "writes": _writes,
    "carries": _carries,
    "flows": _flows,
    "matters": _matters,
}
