"""A model's weights as plain linear maps. They are measured from the modules, so no layout need be known."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from glassbox.backends.hooked.anatomy import Anatomy
from glassbox.backends.hooked.attention import Attending
from glassbox.backends.hooked.block import frozen, is_norm, matrix, stop_with, until_reached
from glassbox.core.architecture import Point
from glassbox.core.plan import Array, Weights


def read_weights(anatomy: Anatomy, wanted: Weights) -> Array:
    with torch.no_grad(), anatomy.prepared():
        match wanted.kind:
            case "embedding":
                # Each token stands alone at position 0, so taking the mean away leaves its own part.
                found = anatomy.embed(torch.tensor(wanted.tokens)[:, None])[:, 0].float()
                found = found - found.mean(0)
            case "unembedding":
                columns, _ = anatomy.columns(torch.tensor(wanted.tokens))
                found = anatomy.frozen_norm.fold_into(columns.to(anatomy.like.device)) * anatomy.logit_scale
            case "head" | "neuron":
                found = _writes(anatomy, Point(wanted.kind, wanted.layer))
            case _:
                found = getattr(_projections(anatomy, wanted.layer), wanted.kind)[:, :, 0].float()
                found = (found[1:] - found[0]).permute(1, 2, 0)
                attention = anatomy.blocks[wanted.layer].attention
                found = frozen(attention.pre, attention.like).fold_into(found).mT
    return found.cpu().numpy()


def _writes(anatomy: Anatomy, point: Point) -> Tensor:
    sublayer, units = anatomy.sublayer(point), anatomy.architecture.units(point)
    width = anatomy.architecture.layers[point.layer].head_width if point.kind == "head" else 1
    weight, _ = matrix(sublayer.out, units * width, sublayer.like)
    # Where the model's norms centre the stream, a write's mean is read by nothing.
    written = anatomy.frozen_norm.centre(frozen(sublayer.post, sublayer.like).fold(weight))
    return sublayer.multiplier * written.unflatten(0, (units, width))


def _projections(anatomy: Anatomy, layer: int) -> Attending:
    """What attention makes of zero and then of each unit vector, alone at position 0, with its own norms linear."""
    attention = anatomy.blocks[layer].attention
    like, width = attention.like, anatomy.architecture.width
    probes = torch.cat([like.new_zeros(1, width), torch.eye(width).to(like)])[:, None]
    rotation = anatomy.rotation(layer, probes, torch.zeros(len(probes), 1, dtype=torch.long, device=like.device))

    def linear(norm: nn.Module, args: tuple[Any, ...], _: Tensor) -> Tensor:
        return frozen(norm, args[0]).fold(args[0].float()).to(like)

    with ExitStack() as hooks:
        for norm in filter(is_norm, attention.module.children()):
            hooks.enter_context(norm.register_forward_hook(linear))
        call: Attending = until_reached(
            lambda: attention.module.forward(probes, attention_mask=None, listener=stop_with, **rotation)
        )
    call.ungroup()
    return call
