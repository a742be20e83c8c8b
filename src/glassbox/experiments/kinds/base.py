"""Declares what every kind of site must be able to do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar, cast

import numpy as np

from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, GradientAttribution, Intervention, PathPatch, SourceRuns, Where
from glassbox.core.sites import Position, Site, positions_by_single
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.running.context import ExperimentContext

S = TypeVar("S", bound=Site)
Interventions = Iterator[Intervention | PathPatch]
Extract = Callable[[S, Array], Array]
"""This picks one site's `[sequence]` out of a gradient read's `[sequence, unit, ...]`."""


class SiteKind(ABC, Generic[S]):
    """A kind knows its sites' peers, their interventions and their complement, and how to read them.

    A `source` is what the sites get in place of their activations on `prompts`: other runs, or None for zero.
    """

    stacks = True
    """Ablating one more site on top of a complement gives the complement of the remaining sites."""

    def __init__(self, context: ExperimentContext) -> None:
        self.context = context

    def resolve(self, site: S) -> list[S]:
        """Check a parsed site against the saved artifacts, and return the sites that it stands for."""
        return [site]

    @abstractmethod
    def peers(self, site: S, rows: Rows) -> Sequence[Site]:
        """List the single sites of this one's family, from which random controls are drawn."""

    @abstractmethod
    def interventions(self, sites: Sequence[S], prompts: Prompts, source: SourceRuns | None) -> Interventions:
        """Yield the interventions that give these sites the source's activations."""

    @abstractmethod
    def complement(
        self, circuit: Sequence[S], kept: Sequence[S], prompts: Prompts, source: SourceRuns | None
    ) -> Interventions:
        """Yield the interventions on everything of the circuit's families but `kept`, which is part of the circuit."""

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
    """These are some positions or, if `inverted`, all but those."""

    positions: frozenset[Position]
    inverted: bool

    def mask(self, prompts: Prompts) -> Where:
        if None in self.positions or not self.positions:
            return None
        marked: Array = np.logical_or.reduce(np.array([prompts.mask(position) for position in self.positions]))
        return ~marked if self.inverted else marked


class PartitionKind(SiteKind[S]):
    """The sites of such a kind divide their family between them, so the complement of some is just all the others."""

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
