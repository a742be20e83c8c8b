"""Temporarily replaces modules' forwards with faster kernels that differ only by rounding.

oneDNN's matrix product saves about a third of an investigation on some CPUs, and the fused GELU about 5% of a sweep.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from glassbox.backends.hooked.adapter import ModelAdapter
from glassbox.backends.hooked.routes import replaced
from glassbox.backends.memory import available_memory

Forward = Callable[[Tensor], Tensor]

_GELU = 2 * math.sqrt(2 / math.pi)
_CHUNK_IN_CPU_CACHE = 2**17
_FEW_TOKENS = 16
_MANY_TOKENS = 512
_MIN_PACKED_ENTRIES = 2**18
"""A smaller matrix is not worth packing, since the call would cost more than the product."""
_MIN_SPEEDUP = 1.2
_IS_FASTER: dict[tuple[type, torch.Size, bool, int], bool] = {}


class Kernels:
    def __init__(self, adapter: ModelAdapter, memory: int) -> None:
        """`memory` is the most that a second, packed copy of the weights may take."""
        # A device map has replaced the forward of the modules that it moves.
        modules = [module for block in adapter.blocks for module in block.module.modules() if not is_wrapped(module)]
        spelled_out = (NewGELUActivation, FastGELUActivation)
        self._forwards: dict[nn.Module, Forward] = {
            module: _gelu for module in modules if isinstance(module, spelled_out)
        }
        linears = [module for module in modules if type(module) in (nn.Linear, Conv1D)]
        if adapter.has_plain_head and not is_wrapped(adapter.head):
            linears.append(adapter.head)
        self.products = _faster_products(list(filter(_can_be_packed, linears)), memory)
        self._forwards |= self.products

    def swapped_in(self) -> AbstractContextManager[None]:
        return with_forwards(self._forwards)


@contextmanager
def with_forwards(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    with ExitStack() as undo:
        for module, forward in forwards.items():
            undo.enter_context(replaced(module, "forward", forward))
        yield


def is_wrapped(module: nn.Module) -> bool:
    return "forward" in vars(module)


def _gelu(x: Tensor) -> Tensor:
    """Compute GELU's tanh form as x sigmoid(2u). transformers takes eight operations, and a CPU's tanh is slow."""
    if x.requires_grad or not (x.is_cpu and x.dtype == torch.float32 and x.is_contiguous()):
        return nn.functional.gelu(x, approximate="tanh")
    constant = x.new_tensor(_GELU)
    for part in x.view(-1).split(_CHUNK_IN_CPU_CACHE):  # In place: nothing else holds an MLP's first product.
        part.mul_(torch.addcmul(constant, part, part, value=0.044715 * _GELU).mul_(part).sigmoid_())
    return x


def _can_be_packed(module: Any) -> bool:
    weight = module.weight
    return (
        type(weight) is nn.Parameter
        and weight.is_cpu
        and weight.dtype == torch.float32
        and weight.numel() >= _MIN_PACKED_ENTRIES
    )


def _faster_products(linears: Sequence[Any], memory: int) -> dict[nn.Module, Forward]:
    """Return oneDNN forwards where they beat torch's default: on most CPUs for few tokens, and on
    some for any number.
    """
    packs = sum(module.weight.nbytes for module in linears) <= min(memory, available_memory() // 4)
    # Without the room for a copy, oneDNN reads an nn.Linear's weight where it lies.
    linears = [module for module in linears if packs or type(module) is nn.Linear]
    if not linears:
        return {}
    if is_onednn_faster(linears[0], packs, _MANY_TOKENS):
        return {module: _by_onednn(module, packs) for module in linears}
    if is_onednn_faster(linears[0], packs, _FEW_TOKENS):
        return {module: _by_onednn(module, packs, _MANY_TOKENS // 2) for module in linears}
    return {}


def _by_onednn(module: Any, packs: bool, most_tokens: float = math.inf) -> Forward:
    matrix = weight_of(module)
    weight = torch.ops.mkldnn._reorder_linear_weight(matrix.contiguous(), _MANY_TOKENS) if packs else matrix
    plain = module.forward

    def forward(x: Tensor) -> Tensor:
        if x.numel() > most_tokens * x.shape[-1]:
            return plain(x)
        return _Product.apply(x, weight, module.bias, matrix)  # type: ignore[no-untyped-call]

    return forward


class _Product(torch.autograd.Function):
    """oneDNN's matrix product, with a gradient for its input only."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, matrix: Tensor) -> Tensor:
        context.matrix = matrix
        return _onednn(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        transposed = context.matrix.T
        product = _onednn if transposed.is_contiguous() else nn.functional.linear
        return product(gradient.contiguous(), transposed), None, None, None


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def is_onednn_faster(module: Any, packs: bool, tokens: int) -> bool:
    """Time each kind of matrix only once, so that two loads of a model in one process round identically."""
    kind = type(module), module.weight.shape, packs, tokens
    if kind not in _IS_FASTER:
        _IS_FASTER[kind] = _time_onednn(module, packs, tokens)
    return _IS_FASTER[kind]


def _time_onednn(module: Any, packs: bool, tokens: int) -> bool:
    try:
        default, by_onednn = seconds_of(
            [module.forward, _by_onednn(module, packs)], torch.ones(tokens, weight_of(module).shape[1])
        )
    except (AttributeError, RuntimeError):  # This build of torch has no oneDNN.
        return False
    return default > _MIN_SPEEDUP * by_onednn


def weight_of(module: Any) -> Tensor:
    """Return a linear module's weights, as `[out, in]`."""
    return module.weight.detach().T if type(module) is Conv1D else module.weight.detach()


@torch.no_grad()
def seconds_of(rivals: Sequence[Forward], x: Tensor) -> list[float]:
    """Return each function's best of a few timings. They alternate, so that a busy machine slows all equally."""

    def seconds(forward: Forward) -> float:
        started = time.perf_counter()
        forward(x)
        return time.perf_counter() - started

    return list(map(min, zip(*([seconds(forward) for forward in rivals] for _ in range(4)), strict=True)))
