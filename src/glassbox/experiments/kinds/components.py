"""Handles whole components: the residual stream, heads, attention layers, MLPs, neurons, and their inputs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from glassbox.core.architecture import HookPoint
from glassbox.core.plan import GradientAttribution, Intervention, SourceRuns
from glassbox.core.sites import Component, Site, every_component
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.kinds.base import Extract, Interventions, PartitionKind, PositionSet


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
