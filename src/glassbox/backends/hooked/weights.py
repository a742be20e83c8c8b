"""Reads a model's weights as plain linear maps, by probing its modules, so that no layout needs to be known."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from glassbox.backends.hooked.adapter import ModelAdapter
from glassbox.backends.hooked.attention import AttentionCall
from glassbox.backends.hooked.block import frozen, is_norm, matrix, stop_with, until_reached
from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Weights


def read_weights(adapter: ModelAdapter, wanted: Weights) -> Array:
    with torch.no_grad(), adapter.prepared():
        match wanted.kind:
            case "embedding":
                # Each token stands alone at position 0, so taking the mean away leaves its own part.
                weights = adapter.embed(torch.tensor(wanted.tokens)[:, None])[:, 0].float()
                weights = weights - weights.mean(0)
            case "unembedding":
                columns, _ = adapter.columns(torch.tensor(wanted.tokens))
                weights = adapter.frozen_norm.fold_into(columns.to(adapter.like.device)) * adapter.logit_scale
            case "head" | "neuron":
                weights = _writes(adapter, HookPoint(wanted.kind, wanted.layer))
            case _:
                weights = getattr(_projections(adapter, wanted.layer), wanted.kind)[:, :, 0].float()
                weights = (weights[1:] - weights[0]).permute(1, 2, 0)
                attention = adapter.blocks[wanted.layer].attention
                weights = frozen(attention.pre, attention.like).fold_into(weights).mT
    return weights.cpu().numpy()


def _writes(adapter: ModelAdapter, point: HookPoint) -> Tensor:
    sublayer, units = adapter.sublayer(point), adapter.architecture.units(point)
    width = adapter.architecture.layers[point.layer].d_head if point.kind == "head" else 1
    weight, _ = matrix(sublayer.out, units * width, sublayer.like)
    # Where the model's norms centre the residual stream, an output's mean is read by nothing.
    written = adapter.frozen_norm.centre(frozen(sublayer.post, sublayer.like).fold(weight))
    return sublayer.multiplier * written.unflatten(0, (units, width))


def _projections(adapter: ModelAdapter, layer: int) -> AttentionCall:
    """Return the attention's projections of zero and of each unit vector at position 0, with its norms linearized."""
    attention = adapter.blocks[layer].attention
    if getattr(attention.module, "is_kv_shared_layer", False):
        raise GlassboxError("unsupported", f"Layer {layer} has no keys or values of its own. Name earlier heads.")
    like, width = attention.like, adapter.architecture.d_model
    probes = torch.cat([like.new_zeros(1, width), torch.eye(width).to(like)])[:, None]
    rotation = adapter.rotation(layer, probes, torch.zeros(len(probes), 1, dtype=torch.long, device=like.device))

    def linear(norm: nn.Module, args: tuple[Any, ...], _: Tensor) -> Tensor:
        return frozen(norm, args[0]).fold(args[0].float()).to(like)

    with ExitStack() as hooks:
        for norm in filter(is_norm, attention.module.children()):
            hooks.enter_context(norm.register_forward_hook(linear))
        call: AttentionCall = until_reached(
            lambda: attention.module.forward(probes, attention_mask=None, listener=stop_with, **rotation)
        )
    call.ungroup()
    return call
