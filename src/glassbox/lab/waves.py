"""Numbers as tokens, and Fourier components over them."""

from collections import Counter

import numpy as np

from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Weights
from glassbox.core.tokenizer import Tokens
from glassbox.lab.bench import Bench

FEWEST_ROWS = 24
"""A frequency in two variables has nine coefficients."""


def number_tokens(bench: Bench, period: int, said: bool = False) -> Tokens:
    """The ids of the numbers below `period`, with or without a space, as the prompts (or answers) mostly have them."""
    tokenizer, architecture = bench.backend.tokenizer, bench.architecture
    rows = bench.dataset.working or bench.rows
    used = Counter(token for row in rows for ids in (row.answers if said else [row.prompt]) for token in ids)
    limit = architecture.outputs if said else architecture.vocabulary
    spellings = [[tokenizer.encode(f"{space}{number}") for number in range(period)] for space in ("", " ")]
    whole = [tuple(ids[0] for ids in each) for each in spellings if all(len(i) == 1 and i[0] < limit for i in each)]
    if not whole:
        raise GlassboxError("bad_argument", f"Not every number below {period} is one token here. Use a shorter period.")
    return max(whole, key=lambda tokens: sum(used[token] for token in tokens))


def spectrum(table: Array) -> Array:
    """The share of the variance of `[number, d]` at each frequency from 1 up."""
    power = np.square(np.abs(np.fft.rfft(table.astype(np.float64), axis=0))).sum(1)[1:]
    if len(table) % 2 == 0:
        power[-1] /= 2  # Every other frequency has a mirror image.
    return power / power.sum()


def features(numbers: Array, frequency: int, period: int) -> Array:
    """`[row, feature]` from `[variable, row]`: cos and sin of each; for two, also cc, ss, sc and cs."""
    angles = 2 * np.pi * (frequency * numbers % period) / period
    cos, sin = np.cos(angles), np.sin(angles)
    products = [cos[0] * cos[1], sin[0] * sin[1], sin[0] * cos[1], cos[0] * sin[1]] if len(numbers) == 2 else []
    return np.stack([*cos, *sin, *products], 1)


def regress(inputs: Array, values: Array) -> tuple[Array, Array]:
    """The coefficients, and the squared residuals, scaled up so that fitting noise explains nothing."""
    inputs, values = inputs - inputs.mean(0), values - values.mean(0)
    coefficients, _, rank, _ = np.linalg.lstsq(inputs, values, rcond=1e-8)
    return coefficients, np.square(values - inputs @ coefficients) * (len(values) - 1) / (len(values) - 1 - rank)


def band(table: Array, frequencies: list[int]) -> Array:
    """The part of `[number, d]` that lies at these frequencies."""
    spectrum = np.fft.rfft(table, axis=0)
    return np.fft.irfft(spectrum * np.isin(np.arange(len(spectrum)), frequencies)[:, None], len(table), axis=0)


def embedded(bench: Bench, period: int, frequencies: list[int]) -> dict[int, Array]:
    """For each number's token, the part of its embedding at these frequencies."""
    tokens = number_tokens(bench, period)
    return dict(zip(tokens, band(bench.backend.weights(Weights("embedding", tokens=tokens)), frequencies), strict=True))
