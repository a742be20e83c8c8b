"""Sparse autoencoder (SAE) features as sites. Their formulas need torch, so they are imported on first use."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, GradientAttribution, Intervention, SourceRuns
from glassbox.core.sae import Sae, SaeFeatures
from glassbox.core.sites import ERROR, EVERY_FEATURE, SaeFeature, Site
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds.base import Extract, Interventions, SiteKind

_MAX_MEAN_FLOATS = 2**29
"""The most floats that one experiment may allocate for the mean ablation of features."""


class Features(SiteKind[SaeFeature]):
    """SAE features.

    Patching one changes what the SAE reads, so all of a token's features are patched together.
    """

    ablations_compose = False

    def __init__(self, context: ExperimentContext) -> None:
        super().__init__(context)
        self._source_inputs: dict[tuple[Sae, SourceRuns], dict[Tokens, Array]] = {}
        self._mean_floats = 0

    def resolve(self, site: SaeFeature) -> list[SaeFeature]:
        sae = self.context.artifacts.sae_of(site)
        if site.index != EVERY_FEATURE:
            return [site]
        return [SaeFeature.of(sae.point, site.sae, index).at(site.position) for index in (*range(sae.size), ERROR)]

    def peers(self, site: SaeFeature, rows: Rows) -> Sequence[Site]:
        """List the features that fire on some row. Inactive features would make a random control trivially weak."""
        from glassbox.backends.saes import feature_values

        sae = self.context.artifacts.sae(site.sae)
        all_features = sae.select(range(sae.size))
        fires = np.zeros(sae.size, bool)
        for inputs in sae_inputs(self.context, sae, [row.prompt for row in rows]):
            fires |= feature_values(all_features, inputs).any(0)
        return [SaeFeature.of(sae.point, site.sae, index) for index in np.flatnonzero(fires).tolist()]

    def interventions(self, sites: Sequence[SaeFeature], prompts: Prompts, source: SourceRuns | None) -> Interventions:
        for name, sae in self._saes(sites).items():
            for where, indices in _tokens_by_features([site for site in sites if site.sae == name], prompts):
                yield from self._patch_features(sae, indices, where, source)

    def complement(
        self, circuit: Sequence[SaeFeature], kept: Sequence[SaeFeature], prompts: Prompts, source: SourceRuns | None
    ) -> Interventions:
        """Intervene on all other features of the circuit's SAEs. The error term stays on."""
        for name, sae in self._saes(circuit).items():
            for where, indices in _tokens_by_features([site for site in kept if site.sae == name], prompts):
                yield from self._patch_features(sae, np.setdiff1d(np.arange(sae.size), indices).tolist(), where, source)

    def values(self, sites: Sequence[SaeFeature], activations: Mapping[HookPoint, Array]) -> list[Array]:
        from glassbox.backends.saes import feature_values

        columns: dict[tuple[str, int], Array] = {}
        for name in dict.fromkeys(site.sae for site in sites):
            sae = self.context.artifacts.sae(name)
            indices = list(dict.fromkeys(site.index for site in sites if site.sae == name))
            values = feature_values(sae.select(indices), activations[sae.point][..., 0, :])  # The only unit
            columns |= {(name, index): values[..., [column]] for column, index in enumerate(indices)}
        return [columns[site.sae, site.index] for site in sites]

    def restrict(self, intervention: Intervention, site: SaeFeature) -> Intervention:
        return replace(intervention, features=self.context.artifacts.sae(site.sae).select([site.index]))

    def gradient_read(
        self, sites: Sequence[SaeFeature], whole: GradientAttribution
    ) -> tuple[GradientAttribution, Extract[SaeFeature]]:
        indices = list(dict.fromkeys(site.index for site in sites))
        column_of = {index: column for column, index in enumerate(indices)}
        features = self.context.artifacts.sae(sites[0].sae).select(indices)
        return replace(whole, features=features), lambda site, by_unit: by_unit[:, column_of[site.index]]

    def _saes(self, sites: Sequence[SaeFeature]) -> dict[str, Sae]:
        saes = {name: self.context.artifacts.sae(name) for name in dict.fromkeys(site.sae for site in sites)}
        if len({sae.point for sae in saes.values()}) < len(saes):
            raise GlassboxError("bad_site", "Two SAEs of one site cannot be patched together. Use only one of them.")
        return saes

    def _patch_features(self, sae: Sae, indices: list[int], where: Array, source: SourceRuns | None) -> Interventions:
        """Set the features to zero, to their values in one source run, or to their mean over several runs."""
        if not indices:
            return
        features = sae.select(indices)
        if source is None or all(len(group) == 1 for group in source.groups):
            yield Intervention(sae.point, source, where=where, features=features)
            return
        # The mean of the features is not the features of the mean. So take them out, and add their mean output.
        self._mean_floats += where.size * self.context.architecture.d_model
        if self._mean_floats > _MAX_MEAN_FLOATS:
            raise GlassboxError(
                "bad_argument", "These features' means would take over 2 GB. Name fewer, or use resample ablation."
            )
        where = where & (source.aligned >= 0)
        yield Intervention(sae.point, None, where=where, features=features)
        yield Intervention(sae.point, self._mean_writes(sae, features, source), where=where, operation="add")

    def _mean_writes(self, sae: Sae, features: SaeFeatures, source: SourceRuns) -> Array:
        """Return what the features write on average over each row's group, as `[row, pos, d_model]`."""
        from glassbox.backends.saes import feature_writes

        if (sae, source) not in self._source_inputs:
            sequences = list(dict.fromkeys(sequence for group in source.groups for sequence in group))
            self._source_inputs[sae, source] = dict(
                zip(sequences, sae_inputs(self.context, sae, sequences), strict=True)
            )
        inputs = self._source_inputs[sae, source]
        means = [
            feature_writes(features, np.stack([inputs[sequence] for sequence in group])).mean(0)
            for group in source.groups
        ]
        return np.stack([means[group][aligned] for group, aligned in zip(source.group_of, source.aligned, strict=True)])


def _tokens_by_features(sites: Sequence[SaeFeature], prompts: Prompts) -> Iterator[tuple[Array, list[int]]]:
    """Partition the tokens by the features that `sites` select there. Yield each part's mask and its features."""
    positions = list(dict.fromkeys([None, *(site.position for site in sites)]))  # None means every position.
    everywhere = np.ones((len(prompts.sequences), prompts.longest), bool)
    masks = [prompts.mask(position) for position in positions]
    is_at = np.stack([everywhere if mask is None else mask for mask in masks], -1)  # [row, token, position]
    for combination in np.unique(is_at.reshape(-1, len(positions)), axis=0):
        here = {position for position, is_here in zip(positions, combination, strict=True) if is_here}
        indices = dict.fromkeys(site.index for site in sites if site.position in here)
        yield (is_at == combination).all(-1), list(indices)


def sae_inputs(context: ExperimentContext, sae: Sae, sequences: Sequence[Tokens]) -> Iterator[Array]:
    """Yield what the SAE reads of each sequence, as `[pos, d_model]`."""
    for chunk, activations in context.activations(sequences, [sae.point]):
        for padded, sequence in zip(activations[sae.point], sequences[chunk], strict=True):
            yield padded[: len(sequence), 0]  # The only unit
