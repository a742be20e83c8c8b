"""Edges as sites. An intervention on an edge is a path patch."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, GradientAttribution, PathPatch, SourceRuns
from glassbox.core.sites import Edge, Site, Subspace, every_edge
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds.base import Extract, Interventions, PartitionKind, PositionSet


class Edges(PartitionKind[Edge]):
    def resolve(self, site: Edge) -> list[Edge]:
        if isinstance(site.sender, Subspace):
            self.context.artifacts.basis([site.sender])  # This refuses a direction that was not saved here.
        return [site]

    def peers(self, site: Edge, rows: Rows) -> Sequence[Site]:
        return every_edge(self.context.architecture)

    def merged(self, singles: Mapping[Edge, PositionSet], prompts: Prompts, source: SourceRuns | None) -> Interventions:
        senders_into: dict[tuple[HookPoint, PositionSet, int], list[Site]] = defaultdict(list)
        for edge, positions in singles.items():
            senders_into[edge.point, positions, edge.units[0]].append(edge.sender)
        # Heads with the same senders share one copy of the residual stream.
        receivers_of: dict[tuple[HookPoint, PositionSet, frozenset[Site]], list[int]] = defaultdict(list)
        for (point, positions, unit), senders in senders_into.items():
            receivers_of[point, positions, frozenset(senders)].append(unit)
        for (point, positions, shared), units in receivers_of.items():
            if source is None:
                raise GlassboxError("bad_argument", "An edge cannot be zero-ablated. Use mean or resample.")
            where = positions.mask(prompts)
            wholes = [sender for sender in shared if not isinstance(sender, Subspace)]
            if wholes:
                yield PathPatch(point, source, _by_hook_point(wholes), tuple(units), where)
            subspaces = [sender for sender in shared if isinstance(sender, Subspace)]
            if subspaces and (wholes or len({sender.point for sender in subspaces}) > 1):
                raise GlassboxError(
                    "bad_site",
                    "A subspace may hold what another sender wrote, so it cannot send beside one. Name it alone.",
                )
            if subspaces:
                basis = self.context.artifacts.basis(subspaces)
                yield PathPatch(point, source, ((subspaces[0].point, (0,)),), tuple(units), where, basis)

    def gradient_read(
        self, sites: Sequence[Edge], whole: GradientAttribution
    ) -> tuple[GradientAttribution, Extract[Edge]]:
        if any(isinstance(edge.sender, Subspace) for edge in sites):
            raise GlassboxError("bad_site", "An edge from a subspace has no gradient estimate. Use path_patching.")
        senders = tuple(dict.fromkeys(edge.sender.point for edge in sites))
        # The read's last axis has all the senders' units, one sender after another.
        starts = accumulate(map(self.context.architecture.units, senders), initial=0)
        start_of = dict(zip(senders, starts, strict=False))

        def extract(edge: Edge, by_unit: Array) -> Array:
            columns = np.add(edge.sender.units, start_of[edge.sender.point])
            return by_unit[..., columns].sum(-1)[:, edge.units].sum(-1)

        return replace(whole, senders=senders), extract


def _by_hook_point(senders: Collection[Site]) -> tuple[tuple[HookPoint, tuple[int, ...]], ...]:
    """Gather the senders' units. A head is left out where its whole attention layer sends, or it would count twice."""
    whole_layers = {sender.layer for sender in senders if sender.point.kind == "attn"}
    units_at: dict[HookPoint, list[int]] = defaultdict(list)
    for sender in sorted(senders, key=lambda sender: (sender.point.order, sender.units)):
        if sender.point.kind != "head" or sender.layer not in whole_layers:
            units_at[sender.point] += sender.units
    return tuple((point, tuple(units)) for point, units in units_at.items())
