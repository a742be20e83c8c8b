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

_WORTH_IT = 1.4
"""A product must be this many times quicker, since the checks and the baseline's own pass take some of that back."""
_TIMED_TOKENS = {"cpu": 512, "cuda": 4096}


def _in_bfloat16(module: Any) -> Product:
    """Weights that are in bfloat16 already serve as they are, with no copy."""
    weight = weight_of(module)
    weight = weight if weight.dtype == torch.bfloat16 else weight.bfloat16().contiguous()
    return lambda differences, outputs: outputs.add_(nn.functional.linear(differences.bfloat16(), weight))


def _in_int8(module: Any) -> Product:
    """Use oneDNN's product of bytes, with a scale for each token and for each column of the weights."""
    weight = weight_of(module).float()
    # Without VNNI, the processor adds pairs of products in 16 bits, which full bytes would overflow.
    largest = 127 if torch.cpu._is_vnni_supported() else 63
    scales = weight.abs().amax(1).clamp_min(1e-30) / largest
    integers = (weight / scales[:, None]).round()
    packed = torch.ops.onednn.qlinear_prepack(integers.to(torch.int8).contiguous(), None)
    zero_points = torch.zeros(len(scales), dtype=torch.int64)
    bias = -128 * integers.sum(1) * scales  # The differences come as unsigned bytes around 128.
    middle = torch.tensor(128.5)

    def product(differences: Tensor, outputs: Tensor) -> Tensor:
        sizes = torch.maximum(differences.amax(1, keepdim=True), -differences.amin(1, keepdim=True))
        steps = sizes.clamp_min_(1e-30) / 127
        unsigned = torch.addcmul(middle, differences, 1 / steps, out=differences).to(torch.uint8)
        scaled = torch.ops.onednn.qlinear_pointwise(
            unsigned, 1.0, 0, packed, scales, zero_points, bias, 1.0, 0, torch.float32, "none", [], ""
        )
        return outputs.addcmul_(scaled, steps)

    return product


PRODUCTS: dict[Arithmetic, Callable[[Any], Product]] = {"int8": _in_int8, "bfloat16": _in_bfloat16}


def quicker_kinds(module: Any, exact: Forward, kinds: Sequence[Arithmetic]) -> list[Arithmetic]:
    """Time one linear map, and list the kinds of arithmetic that beat its exact product, the quickest first."""
    x = torch.randn(_TIMED_TOKENS.get(module.weight.device.type, 512), inputs(module), generator=torch.Generator())
    x = x.to(module.weight.device)
    outputs = exact(x)
    gains = {}
    for kind in kinds:
        with suppress(AttributeError, RuntimeError):  # This build of torch, or this device, has no such product.
            if kind == "bfloat16" and x.is_cpu and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
                continue  # Emulating it is so slow that the timing alone would take seconds.
            cheaper = partial(_cloned, PRODUCTS[kind](module), outputs)
            of_exact, of_cheaper = seconds_of([exact, cheaper], x)
            gains[kind] = of_exact / of_cheaper
    return sorted((kind for kind in gains if gains[kind] >= _WORTH_IT), key=lambda kind: -gains[kind])


def _cloned(product: Product, outputs: Tensor, x: Tensor) -> Tensor:
    return product(x.clone(), outputs.clone())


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
