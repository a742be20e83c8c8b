"""Handles Fourier components, whose interventions add a difference to the embeddings of numbers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from glassbox.core.architecture import EMBEDDING
from glassbox.core.plan import Array, Intervention, SourceRuns, Weights
from glassbox.core.sites import FourierComponent, Site, every_frequency
from glassbox.core.tokenizer import Tokens
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.kinds import spectra
from glassbox.experiments.kinds.base import Interventions, PartitionKind, PositionSet


class Frequencies(PartitionKind[FourierComponent]):
    def peers(self, site: FourierComponent, rows: Rows) -> Sequence[Site]:
        return every_frequency(site.period)

    def merged(
        self, singles: Mapping[FourierComponent, PositionSet], prompts: Prompts, source: SourceRuns | None
    ) -> Interventions:
        together: dict[tuple[int, PositionSet], list[int]] = defaultdict(list)
        for site, positions in singles.items():
            together[site.period, positions].append(site.frequency)
        for (period, positions), frequencies in together.items():
            change = self._change(period, frequencies, prompts, source)
            yield Intervention(EMBEDDING, change, where=positions.mask(prompts), operation="add")

    def _change(self, period: int, frequencies: list[int], prompts: Prompts, source: SourceRuns | None) -> Array:
        """Return the source tokens' part at these frequencies, less the base tokens' part: `[row, pos, d_model]`."""
        numbers = spectra.number_tokens(self.context, prompts.rows, period)
        embeddings = self.context.backend.weights(Weights("embedding", tokens=numbers))
        part_of = dict(zip(numbers, spectra.band(embeddings, frequencies), strict=True))
        zero = np.zeros(self.context.architecture.d_model)

        def part(sequence: Tokens) -> Array:
            return np.array([part_of.get(token, zero) for token in sequence])

        change = np.zeros((len(prompts.sequences), prompts.longest, len(zero)), np.float32)
        for row, sequence in enumerate(prompts.sequences):
            change[row, : len(sequence)] = -part(sequence)
        if source is None:
            return change
        means = [np.mean([part(sequence) for sequence in group], 0) for group in source.groups]
        for row, (group, aligned) in enumerate(zip(source.group_of, source.aligned, strict=True)):
            change[row] = (change[row] + means[group][aligned]) * (aligned >= 0)[:, None]
        return change
