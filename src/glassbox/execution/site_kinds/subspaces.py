"""Subspaces as sites. An intervention changes only the projection onto saved directions."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, GradientAttribution, Intervention, SourceRuns
from glassbox.core.sites import Position, Site, Subspace, component
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds.base import Components, Extract, Interventions, SiteKind


class Subspaces(SiteKind[Subspace]):
    def resolve(self, site: Subspace) -> list[Subspace]:
        self.context.artifacts.basis([site])  # This refuses a direction that was not saved here.
        return [site]

    def peers(self, site: Subspace, rows: Rows) -> Sequence[Site]:
        """Return none, since subspaces cannot be listed. A control is the same site with a seed."""
        return []

    def interventions(self, sites: Sequence[Subspace], prompts: Prompts, source: SourceRuns | None) -> Interventions:
        return self._projections(sites, prompts, source, outside=False)

    def complement(
        self, circuit: Sequence[Subspace], kept: Sequence[Subspace], prompts: Prompts, source: SourceRuns | None
    ) -> Interventions:
        """Intervene on the orthogonal complement, at the circuit's hook points and positions alone."""
        spared = {(site.point, site.position) for site in kept}
        wholes = [
            component(site.point).at(site.position) for site in circuit if (site.point, site.position) not in spared
        ]
        yield from Components(self.context).interventions(wholes, prompts, source)
        yield from self._projections(kept, prompts, source, outside=True)

    def values(self, sites: Sequence[Subspace], activations: Mapping[HookPoint, Array]) -> list[Array]:
        """Return each site's coordinates."""
        wholes = super().values(sites, activations)
        return [whole @ self.context.artifacts.axes(site).T for site, whole in zip(sites, wholes, strict=True)]

    def restrict(self, intervention: Intervention, site: Subspace) -> Intervention:
        return replace(intervention, basis=self.context.artifacts.axes(site))

    def gradient_read(
        self, sites: Sequence[Subspace], whole: GradientAttribution
    ) -> tuple[GradientAttribution, Extract[Subspace]]:
        return replace(whole, basis=self.context.artifacts.basis(sites[:1])), lambda site, by_unit: by_unit[:, 0]

    def _projections(
        self, sites: Sequence[Subspace], prompts: Prompts, source: SourceRuns | None, outside: bool
    ) -> Interventions:
        together: dict[tuple[HookPoint, Position], list[Subspace]] = defaultdict(list)
        for site in sites:
            together[site.point, site.position].append(site)
        for (point, position), subspaces in together.items():
            if position is not None and (point, None) in together:
                raise GlassboxError(
                    "bad_site", f"{component(point).name} has directions with and without a position. Give each one."
                )
            basis = self.context.artifacts.basis(subspaces)
            yield Intervention(point, source, where=prompts.mask(position), basis=basis, outside=outside)
