"""Swaps in quicker kernels for the same functions, for the length of a plan. They differ by rounding alone."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from glassbox.backends.memory import available_memory

Forward = Callable[[Tensor], Tensor]

_GELU = 2 * math.sqrt(2 / math.pi)
_IN_CACHE = 2**17
_TOKENS = 512
_SMALLEST = 2**18
"""A matrix needs this many entries to be packed. Below that, the call costs more than the product."""
_WORTH_IT = 1.25
_PAYS: dict[tuple[type, torch.Size, bool], bool] = {}


class Kernels:
    def __init__(self, blocks: Sequence[nn.Module], memory: int) -> None:
        """`memory` is the most that a second, packed copy of the weights may take."""
        # A device map has replaced the forward of the modules that it moves.
        modules = [module for block in blocks for module in block.modules() if "forward" not in vars(module)]
        spelled_out = (NewGELUActivation, FastGELUActivation)
        self._forwards: dict[nn.Module, Forward] = {
            module: _gelu for module in modules if isinstance(module, spelled_out)
        }
        linears = [module for module in modules if type(module) in (nn.Linear, Conv1D) and _can_be_packed(module)]
        size = sum(module.weight.nbytes for module in linears)  # type: ignore[misc]
        packs = size <= min(memory, available_memory() // 4)
        # Without the room for a copy, oneDNN reads an nn.Linear's weight where it lies.
        linears = [module for module in linears if packs or type(module) is nn.Linear]
        if linears and onednn_pays(linears[0], packs):
            self._forwards |= {module: _by_onednn(module, packs) for module in linears}

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        try:
            for module, forward in self._forwards.items():
                vars(module)["forward"] = forward
            yield
        finally:
            for module in self._forwards:
                vars(module).pop("forward", None)


def _gelu(x: Tensor) -> Tensor:
    """Compute GELU's tanh form as x sigmoid(2u). transformers takes eight operations, and a CPU's tanh is slow."""
    if x.requires_grad or not (x.is_cpu and x.dtype == torch.float32 and x.is_contiguous()):
        return nn.functional.gelu(x, approximate="tanh")
    constant = x.new_tensor(_GELU)
    for part in x.view(-1).split(_IN_CACHE):  # In place: nothing else holds an MLP's first product.
        part.mul_(torch.addcmul(constant, part, part, value=0.044715 * _GELU).mul_(part).sigmoid_())
    return x


def _can_be_packed(module: Any) -> bool:
    weight = module.weight
    return (
        type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _SMALLEST
    )


def _by_onednn(module: Any, packs: bool) -> Forward:
    """Use oneDNN's product. On some processors it is twice as fast as torch's default, and on others slower."""
    matrix = module.weight.detach().T.contiguous() if type(module) is Conv1D else module.weight.detach()
    weight = torch.ops.mkldnn._reorder_linear_weight(matrix, _TOKENS) if packs else matrix
    plain = module.forward

    def forward(x: Tensor) -> Tensor:
        if x.requires_grad and torch.is_grad_enabled():
            return plain(x)
        return torch.ops.mkldnn._linear_pointwise(x, weight, module.bias, "none", [], "")

    return forward


def onednn_pays(module: Any, packs: bool) -> bool:
    """Measure once for each kind of matrix, so that two loads of a model in one process round alike."""
    kind = type(module), module.weight.shape, packs
    if kind not in _PAYS:
        _PAYS[kind] = _onednn_is_quicker(module, packs)
    return _PAYS[kind]


@torch.no_grad()
def _onednn_is_quicker(module: Any, packs: bool) -> bool:
    tokens = torch.ones(_TOKENS, module.nx if type(module) is Conv1D else module.in_features)

    def seconds(forward: Forward) -> float:
        started = time.perf_counter()
        forward(tokens)
        return time.perf_counter() - started

    try:
        rivals = [partial(seconds, forward) for forward in (module.forward, _by_onednn(module, packs))]
        default, packed = map(min, zip(*([rival() for rival in rivals] for _ in range(4)), strict=True))
    except (AttributeError, RuntimeError):  # This build of torch has no oneDNN.
        return False
    return default > _WORTH_IT * packed
