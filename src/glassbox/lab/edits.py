"""From sites of any kind to a plan's edits: those that replace the sites, and those that replace all around them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from glassbox.core.architecture import EMBEDDING, Point
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Donors, Edit, Reroute, Variant, Where
from glassbox.core.sites import Edge, Feature, Position, Site, Span, Wave, every_edge, every_site, every_wave
from glassbox.lab import waves
from glassbox.lab.bench import Bench
from glassbox.lab.features import FeatureEditor, active_features
from glassbox.lab.prompts import Prompts

_WITHIN_SITES = ("direction", "feature")


class _Mask(NamedTuple):
    """Some positions, or all but those."""

    positions: frozenset[Position]
    inverted: bool


def peers(bench: Bench, like: Site) -> list[Site]:
    """Every site of the model that is of this one's kind. Directions have no such list."""
    if isinstance(like.part, Feature):
        return active_features(bench, like.part.sae)
    if isinstance(like.part, Wave):
        return every_wave(like.part.period)
    return every_edge(bench.architecture) if like.part else every_site(bench.architecture, like.point.kind)


def placed(sites: Iterable[Site]) -> dict[Site, set[Position]]:
    """Each single component that the sites cover, with its positions. So one that is named twice is edited once."""
    positions: dict[Site, set[Position]] = defaultdict(set)
    for site in sites:
        for single in site.singles():
            positions[single].add(site.position)
    return dict(positions)


class Editor:
    """Gives sites on one side of the rows the activations of a source: other prompts, or None for zero."""

    def __init__(self, bench: Bench, side: Prompts, source: Donors | None) -> None:
        self._bench, self._side, self._source = bench, side, source
        self._peers: dict[str, list[Site]] = {}
        self._features = FeatureEditor(bench, side, source)

    def of(self, sites: Iterable[Site]) -> Variant:
        places = placed(sites := list(sites))
        masks = {site: _Mask(frozenset(at), False) for site, at in places.items() if site.kind not in _WITHIN_SITES}
        return (*self._features.edits(sites, places, False), *self._edits(masks), *self._spans(sites, outside=False))

    def around(self, circuit: Sequence[Site]) -> Variant:
        """All else of the circuit's kinds. Around a direction, that is the rest of its site."""
        return (*self._others(circuit, placed(circuit)), *self._spans(circuit, outside=True))

    def around_all_but_one(self, circuit: Sequence[Site], alone: Variant) -> tuple[list[Variant], Variant]:
        """A variant for each member that leaves it out, and the edits to hold beneath them. `alone` is `around`'s."""
        if not any(site.kind == "feature" for site in circuit):
            return [self.of([site]) for site in circuit], alone
        return [tuple(self._others(circuit, placed(s for s in circuit if s != member))) for member in circuit], ()

    def empty(self, circuit: Sequence[Site]) -> Variant:
        """Everything of the circuit's kinds, the circuit included."""
        wholes = [Site(site.point, site.units, site.position) for site in circuit if site.kind == "direction"]
        return (*self._others(circuit, {}), *self.of(wholes))

    def _others(self, circuit: Sequence[Site], spared: dict[Site, set[Position]]) -> Iterator[Edit | Reroute]:
        masks: dict[Site, _Mask] = {}
        yield from self._features.edits(circuit, spared, outside=True)
        for kind, like in {site.kind: site for site in circuit if site.kind not in _WITHIN_SITES}.items():
            if kind not in self._peers:
                self._peers[kind] = peers(self._bench, like)
            masks |= {
                site: _Mask(frozenset(at), True)
                for site in self._peers[kind]
                if None not in (at := spared.get(site, ()))
            }
        yield from self._edits(masks)

    def _edits(self, masks: dict[Site, _Mask]) -> Iterator[Edit | Reroute]:
        """As few edits as cover the single sites."""
        units: dict[tuple[Point, _Mask], list[int]] = defaultdict(list)
        senders: dict[tuple[Point, _Mask, int], list[Edge]] = defaultdict(list)
        frequencies: dict[tuple[int, _Mask], list[int]] = defaultdict(list)
        for site, mask in masks.items():
            if isinstance(site.part, Edge):
                senders[site.point, mask, site.units[0]].append(site.part)
            elif isinstance(site.part, Wave):
                frequencies[site.part.period, mask].append(site.part.frequency)
            else:
                units[site.point, mask] += site.units
        for (period, mask), own in frequencies.items():
            yield Edit(EMBEDDING, self._wave_change(period, own), where=self._where(mask), operation="add")
        for (point, mask), own in units.items():
            yield Edit(point, self._source, tuple(sorted(own)), self._where(mask))
        # Heads with the same senders share one view of the stream.
        receivers: dict[tuple[Point, _Mask, frozenset[Edge]], list[int]] = defaultdict(list)
        for (point, mask, unit), edges in senders.items():
            receivers[point, mask, frozenset(edges)].append(unit)
        for (point, mask, shared), own in receivers.items():
            yield self._reroute(point, own, shared, self._where(mask))

    def _reroute(self, point: Point, units: list[int], edges: Collection[Edge], where: Where) -> Reroute:
        if self._source is None:
            raise GlassboxError("bad_argument", "An edge cannot be zero-ablated. Use mean or resample.")
        by_sender: dict[Point, list[int]] = defaultdict(list)
        for edge in sorted(edges, key=lambda edge: (edge.sender.order, edge.units)):
            by_sender[edge.sender] += edge.units
        wholes = {sender.layer for sender in by_sender if sender.kind == "attn"}
        senders = tuple((p, tuple(own)) for p, own in by_sender.items() if p.kind != "head" or p.layer not in wholes)
        return Reroute(point, self._source, senders, tuple(units), where)

    def _spans(self, sites: Sequence[Site], outside: bool) -> Iterator[Edit]:
        spans: dict[tuple[Point, Position], list[Span]] = defaultdict(list)
        for site in sites:
            if isinstance(site.part, Span):
                spans[site.point, site.position].append(site.part)
        for (point, at), own in spans.items():
            if at is not None and (point, None) in spans:
                raise GlassboxError(
                    "bad_site", f"{Site.of(point).name} has directions with and without a position. Give each one."
                )
            basis = self._bench.saved.basis(point, own)
            yield Edit(point, self._source, where=self._side.where(at), basis=basis, outside=outside)

    def _wave_change(self, period: int, frequencies: list[int]) -> Array:
        """`[row, pos, d]`: the source tokens' part at these frequencies, less the row's own tokens' part."""
        parts, source = waves.embedded(self._bench, period, frequencies), self._source
        zero = np.zeros(self._bench.architecture.width)

        def part(sequence: Sequence[int]) -> Array:
            return np.array([parts.get(token, zero) for token in sequence])

        donated = [np.mean([part(each) for each in group], 0) for group in source.groups] if source else []
        change = np.zeros((len(self._side.sequences), max(map(len, self._side.sequences)), len(zero)), np.float32)
        for row, sequence in enumerate(self._side.sequences):
            change[row, : len(sequence)] = -part(sequence)
            if source:
                aligned = source.aligned[row]
                change[row] = (change[row] + donated[source.group_of[row]][aligned]) * (aligned >= 0)[:, None]
        return change

    def _where(self, mask: _Mask) -> Where:
        if None in mask.positions or not mask.positions:
            return None
        marked: Array = np.logical_or.reduce(np.array([self._side.where(at) for at in mask.positions]))
        return ~marked if mask.inverted else marked
