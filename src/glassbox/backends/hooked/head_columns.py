"""Computes only the queries, keys and values of the heads that matter. Around a circuit, most heads are replaced.

No family's layout need be known. Each block of a projection's columns is set to NaN in turn, and the heads whose output
becomes NaN are those that it feeds.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from glassbox.backends.hooked.adapter import ModelAdapter
from glassbox.backends.hooked.attention import AttentionCall
from glassbox.backends.hooked.kernels import Forward, linear, outputs, with_forwards
from glassbox.backends.hooked.tokenwise import is_worth_picking, tokenwise
from glassbox.core.plan import Array

_MOST_COLUMNS = 0.6
"""Picking columns pays if no more than this share of them is left."""
_FEWEST_TOKENS = 24
"""Variants get columns of their own if they have this many tokens each, on average."""


class HeadColumns:
    def __init__(self, adapter: ModelAdapter, projections: Sequence[nn.Module]) -> None:
        """`projections` are the plain linear maps that make the attention layers' inputs."""
        self._adapter = adapter
        self._projections = set(projections)
        self._feeds = cache(self._find_feeds)

    def forwards(self, layer: int, heads: Array, variants: Array) -> dict[nn.Module, Forward]:
        """Return projections that serve the heads `[line, slot, head]`. A slot serves its variant's later ones too."""
        if not is_worth_picking(self._adapter.blocks[layer].attention.like):
            return {}
        numbers, variant_of = np.unique(variants.ravel(), return_inverse=True)
        by_slot = heads.reshape(len(variant_of), -1)
        by_variant = np.array([by_slot[variant_of == number].any(0) for number in range(len(numbers))])
        sets, set_of = np.unique(by_variant, axis=0, return_inverse=True)
        if len(variant_of) < _FEWEST_TOKENS * len(sets):
            sets, set_of = np.asarray(sets.any(0))[None], np.zeros_like(set_of)
        set_of_slot = set_of.ravel()[variant_of]
        if sets[set_of_slot].mean() > _MOST_COLUMNS:
            return {}
        slots = [np.flatnonzero(set_of_slot == number) for number in range(len(sets))]
        # A block that feeds no head may do something that was not seen, so it is always computed.
        return {
            module: partial(_of_some_blocks, module, slots, (sets @ feeds.T) | ~feeds.any(1), variants.shape)
            for module, feeds in self._feeds(layer).items()
        }

    @torch.no_grad()
    def _find_feeds(self, layer: int) -> dict[nn.Module, Array]:
        """Mark the heads that each block of each projection's columns feeds, as `[block, head]`."""
        sublayer, shape = self._adapter.blocks[layer].attention, self._adapter.architecture.layers[layer]
        feeds = {}
        for module in (child for child in sublayer.module.children() if child in self._projections):
            count, rest = divmod(outputs(module), shape.d_head)
            if rest:
                continue
            resid = torch.randn(count, 1, len(sublayer.like), generator=torch.Generator()).to(sublayer.like)
            positions = torch.zeros(count, 1, dtype=torch.long)
            arguments = {"attention_mask": None, **self._adapter.rotation(layer, resid, positions)}
            with with_forwards({module: partial(_with_a_nan_block, module.forward)}):
                heads = sublayer.units(resid, listener=_spelled_out, **arguments)
            feeds[module] = heads.view(count, shape.n_heads, -1).isnan().any(-1).numpy()
        return feeds


def _with_a_nan_block(forward: Forward, x: Tensor) -> Tensor:
    """Give each line NaN in the block with its number."""
    output = forward(x)
    is_own = torch.eye(len(x), dtype=torch.bool).repeat_interleave(output.shape[-1] // len(x), 1)
    return output.masked_fill(is_own[:, None], torch.nan)


def _spelled_out(call: AttentionCall) -> None:
    """A fused kernel may take a score of NaN for a masked one."""
    call.imposed = call.pattern()


def _of_some_blocks(module: Any, slots: Sequence[Array], blocks: Array, shape: tuple[int, ...], x: Tensor) -> Tensor:
    """Compute the blocks `[group, block]` for each group of slots, and leave zeros in the others."""
    if x.shape[:-1] != shape:
        return type(module).forward(module, x)
    tokens = x.flatten(0, 1)
    output = x.new_zeros(len(tokens), blocks.shape[1], outputs(module) // blocks.shape[1])
    for of_group, marked in zip(map(torch.from_numpy, slots), blocks, strict=True):
        chosen = torch.from_numpy(np.flatnonzero(marked))
        if len(chosen):
            weight, bias = _columns(module, chosen, len(marked))
            picked = tokens if len(of_group) == len(tokens) else tokens.index_select(0, of_group)
            products = tokenwise(partial(linear, weight=weight, bias=bias), picked)
            output[of_group[:, None], chosen] = products.unflatten(-1, (len(chosen), -1))
    return output.view(*shape, -1)


def _columns(module: Any, chosen: Tensor, count: int) -> tuple[Tensor, Tensor | None]:
    """Return some of `count` blocks of a projection: their weights `[out, in]`, and their biases."""

    def picked(values: Tensor, axis: int) -> Tensor:
        return values.detach().unflatten(axis, (count, -1)).index_select(axis, chosen).flatten(axis, axis + 1)

    weight = picked(module.weight, 1).T if type(module) is Conv1D else picked(module.weight, 0)
    return weight, None if module.bias is None else picked(module.bias, 0)
