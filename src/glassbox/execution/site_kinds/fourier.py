"""Fourier components of the number embeddings as sites, and the Fourier analysis that finds them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from glassbox.core.architecture import EMBEDDING
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Intervention, SourceRuns, Weights
from glassbox.core.sites import FourierComponent, Site, every_frequency
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds.base import Interventions, PartitionKind, PositionSet

MIN_SPECTRUM_ROWS = 24
"""A regression needs this many rows, since a frequency in two variables has nine coefficients."""


def number_tokens(context: ExperimentContext, rows: Rows, period: int, as_output: bool = False) -> Tokens:
    """Return the ids of the numbers below `period`, with or without a space, as the prompts or answers mostly have
    them.
    """
    examples = rows.dataset.working or rows.examples
    if as_output:
        used = Counter(token for row in examples for answer in row.answers for token in answer)
    else:
        used = Counter(token for row in examples for token in row.prompt)
    d_vocab = context.architecture.d_vocab_out if as_output else context.architecture.d_vocab
    spellings = []
    for space in ("", " "):
        encoded = [context.tokenizer.encode(f"{space}{number}") for number in range(period)]
        if all(len(ids) == 1 and ids[0] < d_vocab for ids in encoded):
            spellings.append(tuple(ids[0] for ids in encoded))
    if not spellings:
        raise GlassboxError("bad_argument", f"Not every number below {period} is one token here. Use a shorter period.")
    return max(spellings, key=lambda tokens: sum(used[token] for token in tokens))


def spectrum(table: Array) -> Array:
    """Return the share of the variance of `[number, d]` at each frequency from 1 up."""
    power = np.square(np.abs(np.fft.rfft(table.astype(np.float64), axis=0))).sum(1)[1:]
    if len(table) % 2 == 0:
        power[-1] /= 2  # Every other frequency has a mirror image.
    return power / power.sum()


def fourier_basis(numbers: Array, frequency: int, period: int) -> Array:
    """Turn `[variable, row]` into `[row, term]`: cos and sin of each variable, and for two, also cc, ss, sc and cs."""
    angles = 2 * np.pi * (frequency * numbers % period) / period
    cos, sin = np.cos(angles), np.sin(angles)
    products = [cos[0] * cos[1], sin[0] * sin[1], sin[0] * cos[1], cos[0] * sin[1]] if len(numbers) == 2 else []
    return np.stack([*cos, *sin, *products], 1)


def regress(inputs: Array, values: Array) -> tuple[Array, Array]:
    """Return the coefficients, and the squared residuals, scaled up so that fitting noise explains nothing."""
    inputs = inputs - inputs.mean(0)
    values = values - values.mean(0)
    coefficients, _, rank, _ = np.linalg.lstsq(inputs, values, rcond=1e-8)
    return coefficients, np.square(values - inputs @ coefficients) * (len(values) - 1) / (len(values) - 1 - rank)


def band(table: Array, frequencies: list[int]) -> Array:
    """Return the part of `[number, d]` that lies at these frequencies."""
    transform = np.fft.rfft(table, axis=0)
    in_band = np.isin(np.arange(len(transform)), frequencies)
    return np.fft.irfft(transform * in_band[:, None], len(table), axis=0)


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
        numbers = number_tokens(self.context, prompts.rows, period)
        embeddings = self.context.backend.weights(Weights("embedding", tokens=numbers))
        part_of = dict(zip(numbers, band(embeddings, frequencies), strict=True))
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
