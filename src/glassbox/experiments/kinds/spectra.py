"""Finds the tokens of numbers, and does Fourier analysis over them."""

from collections import Counter

import numpy as np

from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array
from glassbox.core.tokenizer import Tokens
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.running.context import ExperimentContext

FEWEST_ROWS = 24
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
