"""Runs a 16-bit model in float32 arithmetic on the same weights, so that small effects are not lost to rounding."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from glassbox.backends.hooked.executor import Executor
from glassbox.backends.hooked.kernels import is_wrapped, weight_of, with_forwards

_LINEAR = (nn.Linear, Conv1D)


class Float32Executor(Executor):
    """Converts each matrix as it is used, so the weights take no more memory."""

    def __init__(self, native: Executor) -> None:
        super().__init__(native.adapter, native.budget.memory // 2, like=native)
        self.budget = replace(self.budget, element_size=4)
        self._modules: list[Any] = [module for block in self.adapter.blocks for module in block.module.modules()]

    @property
    def is_applicable(self) -> bool:
        """Whether the model is in 16 bits, and all its matrices are in plain linear layers on the fast path."""
        with_matrices = [each for each in self._modules if any(weight.ndim > 1 for weight in each.parameters(False))]
        are_plain = all(type(each) in _LINEAR and not is_wrapped(each) for each in with_matrices)
        adapter = self.adapter
        return (
            adapter.like.dtype != torch.float32 and self.fast and are_plain and not adapter.architecture.short_context
        )

    @contextmanager
    def _swapped_in(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(super()._swapped_in())
            for module in self.adapter.trunk.children():
                if isinstance(module, nn.Embedding):
                    undo.enter_context(module.register_forward_hook(lambda _, __, output: output.float()))
            norms = [self.adapter.final_norm] if self.adapter.final_norm else []
            for module in (*self._modules, *norms):
                if type(module) in _LINEAR:
                    undo.enter_context(with_forwards({module: partial(_in_float32, module)}))
                    continue
                for parameter in module.parameters(recurse=False):
                    undo.callback(setattr, parameter, "data", parameter.data)
                    parameter.data = parameter.data.float()
            yield


def _in_float32(module: Any, x: Tensor) -> Tensor:
    bias = None if module.bias is None else module.bias.float()
    return nn.functional.linear(x.float(), weight_of(module).float(), bias)
