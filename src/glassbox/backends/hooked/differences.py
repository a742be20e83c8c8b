"""Computes only the differences from a float32 baseline in fewer bits.

A linear map gives W(x + d) = Wx + Wd. Wx is kept from the row's base run, and Wd is computed in bfloat16 or int8. The
error is then a share of the change, and not of the activation. Norms, attention and activations stay in float32.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from glassbox.backends.hooked.kernels import Forward, inputs, seconds_of, weight_of
from glassbox.backends.hooked.schedule import PADDING, Batch
from glassbox.core.plan import Arithmetic, Array

Product = Callable[[Tensor, Tensor], Tensor]
"""This adds the product of the differences `[token, in]` to the baseline's outputs, and may overwrite both."""

_WORTH_IT = 2
"""A product must be this many times quicker. Below that, the checks and the baseline take all of the gain back."""
_TIMED_TOKENS = {"cpu": 512, "cuda": 4096}


def _in_bfloat16(module: Any) -> Product:
    """Weights that are in bfloat16 already serve as they are, with no copy."""
    weight = weight_of(module)
    weight = weight if weight.dtype == torch.bfloat16 else weight.bfloat16().contiguous()
    return lambda differences, outputs: outputs.add_(nn.functional.linear(differences.bfloat16(), weight))


def _in_int8(module: Any) -> Product:
    """Multiply bytes, with a scale for each token and for each output's weights."""
    weights, scales = _as_bytes(weight_of(module).to(torch.float32, copy=True))

    def product(differences: Tensor, outputs: Tensor) -> Tensor:
        integers, steps = _as_bytes(differences)
        return outputs.addcmul_(torch._int_mm(integers, weights.T).float().mul_(scales.T), steps)

    return product


def _as_bytes(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Round each row to multiples of its own step, and return those multiples and the steps. This overwrites it."""
    sizes = torch.maximum(vectors.amax(1, keepdim=True), -vectors.amin(1, keepdim=True))
    steps = sizes.clamp_min_(1e-30) / 127
    return vectors.mul_(1 / steps).round_().to(torch.int8), steps


PRODUCTS: dict[Arithmetic, Callable[[Any], Product]] = {"int8": _in_int8, "bfloat16": _in_bfloat16}


def quicker_kinds(module: Any, exact: Forward, kinds: Sequence[Arithmetic]) -> list[Arithmetic]:
    """Time one linear map, and list the kinds of arithmetic that beat its exact product, the quickest first."""
    x = torch.randn(_TIMED_TOKENS.get(module.weight.device.type, 512), inputs(module), generator=torch.Generator())
    x = x.to(module.weight.device)
    outputs = exact(x)
    gains = {}
    for kind in kinds:
        with suppress(AttributeError, RuntimeError):  # This build of torch, or this device, has no such product.
            if x.is_cpu and not _has_instructions(kind):
                continue  # Emulating it is so slow that the timing alone would take seconds.
            cheaper = partial(_added_to, outputs, PRODUCTS[kind](module))
            of_exact, of_cheaper = seconds_of([exact, cheaper], x)
            gains[kind] = of_exact / of_cheaper
    return sorted((kind for kind in gains if gains[kind] >= _WORTH_IT), key=lambda kind: -gains[kind])


def _has_instructions(kind: Arithmetic) -> bool:
    return bool(torch.cpu._is_vnni_supported() if kind == "int8" else torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _added_to(outputs: Tensor, product: Product, x: Tensor) -> Tensor:
    return product(x, outputs)


class Baseline:
    """Holds each linear map's input and output in some rows' base runs, from each row's first changed position on.

    The identity holds for any input with its output. So a token that lacks its own is less accurate, and never wrong.
    """

    def __init__(self, exact: Mapping[nn.Module, Forward], starts: Array, lengths: Array) -> None:
        self._exact = exact
        counts = lengths - starts
        self._offsets = counts.cumsum() - lengths
        self._tokens = int(counts.sum())
        self._kept: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._last: tuple[Batch, Tensor] | None = None

    def recording(self, module: nn.Module, batch: Callable[[], Batch], x: Tensor) -> Tensor:
        """Run a map exactly, and keep what went in and came out."""
        output = self._exact[module](x)
        if x.shape[:-1] == batch().variant.shape:
            if module not in self._kept:
                nothing = x.new_zeros(self._tokens + 1, x.shape[-1])
                self._kept[module] = nothing, self._exact[module](nothing[:1]).repeat(len(nothing), 1)
            for kept, value in zip(self._kept[module], (x, output), strict=True):
                real = torch.from_numpy(batch().variant != PADDING).to(x.device)
                kept[self._indices(batch()).to(x.device)[real.flatten()]] = value[real]
        return output

    def differing(self, module: nn.Module, product: Product, batch: Callable[[], Batch], x: Tensor) -> Tensor:
        """Run a map on the differences alone. A call that is not on the batch's slots is exact."""
        if module not in self._kept or x.shape[:-1] != batch().variant.shape:
            return self._exact[module](x)
        indices = self._indices(batch()).to(x.device)
        before, outputs = (kept.index_select(0, indices) for kept in self._kept[module])
        return product(torch.sub(x.flatten(0, 1), before, out=before), outputs).unflatten(0, x.shape[:2])

    def _indices(self, batch: Batch) -> Tensor:
        if not (self._last and self._last[0] is batch):
            indices = np.where(batch.variant == PADDING, self._tokens, self._offsets[batch.rows, None] + batch.position)
            self._last = batch, torch.from_numpy(indices.ravel())
        return self._last[1]
