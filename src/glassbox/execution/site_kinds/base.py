"""The interface of a kind of site, and its implementation for whole components such as heads and MLPs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np

from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, GradientAttribution, Intervention, PathPatch, SourceRuns, Where
from glassbox.core.sites import Component, Position, Site, every_component, positions_by_single
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows

S = TypeVar("S", bound=Site)
Interventions = Iterator[Intervention | PathPatch]
Extract = Callable[[S, Array], Array]
"""Selects one site's values `[sequence]` from a gradient read `[sequence, unit, ...]`."""


class SiteKind(ABC, Generic[S]):
    """Builds the interventions and reads for one class of sites.

    A `source` is what replaces the sites' activations on `prompts`: other runs, or None for zero.
    """

    ablations_compose = True
    """Whether ablating one more site on top of a circuit's complement gives the complement of the smaller circuit."""

    def __init__(self, context: ExperimentContext) -> None:
        self.context = context

    def resolve(self, site: S) -> list[S]:
        """Check a parsed site against the saved artifacts, and return the sites that it stands for."""
        return [site]

    @abstractmethod
    def peers(self, site: S, rows: Rows) -> Sequence[Site]:
        """List all sites of the same family, such as all heads, from which random controls are drawn."""

    @abstractmethod
    def interventions(self, sites: Sequence[S], prompts: Prompts, source: SourceRuns | None) -> Interventions:
        """Yield the interventions that give these sites the source's activations."""

    @abstractmethod
    def complement(
        self, circuit: Sequence[S], kept: Sequence[S], prompts: Prompts, source: SourceRuns | None
    ) -> Interventions:
        """Yield the interventions that ablate everything in the circuit's families except `kept`, a part of the
        circuit.
        """

    def values(self, sites: Sequence[S], activations: Mapping[HookPoint, Array]) -> list[Array]:
        """Return each site's `[..., d]`, from its hook point's `[..., unit, d]`."""
        by_unit = [activations[site.point][..., site.units, :] for site in sites]
        return [value.reshape(*value.shape[:-2], -1) for value in by_unit]

    def restrict(self, intervention: Intervention, site: S) -> Intervention:
        """Narrow an intervention on the site's whole units to the site itself."""
        return intervention

    def gradient_read(self, sites: Sequence[S], whole: GradientAttribution) -> tuple[GradientAttribution, Extract[S]]:
        """Narrow a gradient read of a whole hook point to these sites, which are of one family."""
        raise GlassboxError("bad_site", f"'{sites[0].name}' has no gradient estimate. Use activation_patching.")


class PositionSet(NamedTuple):
    """Some positions or, if `inverted`, all but those."""

    positions: frozenset[Position]
    inverted: bool

    def mask(self, prompts: Prompts) -> Where:
        if None in self.positions or not self.positions:
            return None
        marked: Array = np.logical_or.reduce(np.array([prompts.mask(position) for position in self.positions]))
        return ~marked if self.inverted else marked


class PartitionKind(SiteKind[S]):
    """A kind whose sites partition their family, so the complement of some sites is all the others."""

    def __init__(self, context: ExperimentContext) -> None:
        super().__init__(context)
        self._peers: dict[object, Sequence[Site]] = {}

    @abstractmethod
    def merged(self, singles: Mapping[S, PositionSet], prompts: Prompts, source: SourceRuns | None) -> Interventions:
        """Yield as few interventions as cover these single sites at their positions."""

    def interventions(self, sites: Sequence[S], prompts: Prompts, source: SourceRuns | None) -> Interventions:
        singles = {
            cast(S, single): PositionSet(frozenset(positions), inverted=False)
            for single, positions in positions_by_single(sites).items()
        }
        return self.merged(singles, prompts, source)

    def complement(
        self, circuit: Sequence[S], kept: Sequence[S], prompts: Prompts, source: SourceRuns | None
    ) -> Interventions:
        kept_at = positions_by_single(kept)
        singles = {}
        for family, member in {site.family: site for site in circuit}.items():
            if family not in self._peers:
                self._peers[family] = self.peers(member, prompts.rows)
            for peer in self._peers[family]:
                positions = kept_at.get(peer, ())
                if None not in positions:
                    singles[cast(S, peer)] = PositionSet(frozenset(positions), inverted=True)
        return self.merged(singles, prompts, source)


class Components(PartitionKind[Component]):
    def peers(self, site: Component, rows: Rows) -> Sequence[Site]:
        return every_component(self.context.architecture, site.point.kind)

    def merged(
        self, singles: Mapping[Component, PositionSet], prompts: Prompts, source: SourceRuns | None
    ) -> Interventions:
        units_at: dict[tuple[HookPoint, PositionSet], list[int]] = defaultdict(list)
        for site, positions in singles.items():
            units_at[site.point, positions] += site.units
        for (point, positions), units in units_at.items():
            yield Intervention(point, source, tuple(sorted(units)), positions.mask(prompts))

    def gradient_read(
        self, sites: Sequence[Component], whole: GradientAttribution
    ) -> tuple[GradientAttribution, Extract[Component]]:
        return whole, lambda site, by_unit: by_unit[:, site.units].sum(-1)
