"""Applies a function of single tokens only where it is needed, and once to each distinct input.

Batches repeat themselves: prompts open alike, variants agree up to their interventions, and around a circuit most
positions hold a template's means alone. Equal inputs are found by their values, so no intervention need be understood.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from glassbox.core.plan import Array

_WIDE = 256
"""For narrower inputs, the search costs more than the products that it saves."""
_WORTH_IT = 0.95
"""Picking tokens out pays if no more than this share of them is left."""


def tokenwise(function: Callable[[Tensor], Tensor], x: Tensor, needed: Array | None = None) -> Tensor:
    """Return `function(x)` for `[..., d]`. A token that is not `needed` may get another token's result."""
    tokens = x.reshape(-1, x.shape[-1])
    chosen = np.arange(len(tokens)) if needed is None else np.flatnonzero(needed)
    computed, answers = _distinct(tokens, chosen)
    if len(computed) > _WORTH_IT * len(tokens):
        return function(x)
    answer_of = np.zeros(len(tokens), np.int64)
    answer_of[chosen] = answers
    results = function(_picked(tokens, computed)[None])[0]
    return _picked(results, answer_of).unflatten(0, x.shape[:-1])


def is_worth_picking(x: Tensor) -> bool:
    """Say whether products of such vectors cost more than choosing among them. A GPU would have to wait for that."""
    return x.is_cpu and x.shape[-1] >= _WIDE


def _distinct(tokens: Tensor, chosen: Array) -> tuple[Array, Array]:
    """Return one of each set of equal tokens among the chosen, and which of those each chosen one equals."""
    as_they_are = chosen, np.arange(len(chosen))
    if tokens.requires_grad or not is_worth_picking(tokens):  # Equal tokens have gradients of their own.
        return as_they_are
    integers = tokens.contiguous().view(torch.int16 if tokens.element_size() == 2 else torch.int32).numpy()
    hashes = np.einsum("td,d->t", integers, _multipliers(integers.shape[-1]))[chosen]
    _, first, answers = np.unique(hashes, return_index=True, return_inverse=True)
    repeated = np.flatnonzero(first[answers] != np.arange(len(chosen)))
    are_equal = torch.equal(_picked(tokens, chosen[repeated]), _picked(tokens, chosen[first[answers[repeated]]]))
    return (chosen[first], answers) if are_equal else as_they_are


@cache
def _multipliers(width: int) -> Array:
    return np.random.default_rng(0).integers(2**30, size=width, dtype=np.int32) * 2 + 1


def _picked(tokens: Tensor, indices: Array) -> Tensor:
    return tokens.index_select(0, torch.from_numpy(indices).to(tokens.device))
