"""Modules read as linear maps, to split what they compute into parts that sum. No weight is changed."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def matrix(module: Any, inputs: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """A projection's weights `[in, out]` and bias, in float32."""
    bias = module.forward(like.new_zeros(1, inputs))[0].detach().float()
    if type(module) in (nn.Linear, Conv1D) and not module.weight.is_meta:
        weight = module.weight.detach().float()
        return (weight if type(module) is Conv1D else weight.T), bias
    # Packed or adapted weights are no matrix, so ask the module what it does.
    identity = torch.eye(inputs, dtype=like.dtype, device=like.device)
    return module.forward(identity).detach().float() - bias, bias


class FrozenNorm:
    """A norm with its scale held at the value that it takes on a given input: `scale * gain * centre(x) + bias`.

    The gain, the bias and the centring are measured from the module, so LayerNorm, RMSNorm, norms that scale by
    1 + weight and the absence of a norm are one case.
    """

    def __init__(self, module: nn.Module | None, like: Tensor) -> None:
        self._module = module or nn.Identity()
        probe = 64 * (-1) ** torch.arange(like.shape[-1], device=like.device).to(like.dtype)
        with torch.no_grad():
            self.bias, plain, shifted = self._module.forward(torch.stack([0 * probe, probe, probe + 32])).float()
        self._centres = bool((shifted - plain).norm() < 0.05 * (plain - self.bias).norm())
        self._gain = (plain - self.bias) / self.centre(probe.float())

    def centre(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self._centres else x

    def fold(self, x: Tensor) -> Tensor:
        """The norm without its scale or bias."""
        return self._gain * self.centre(x)

    def fold_into(self, directions: Tensor) -> Tensor:
        """The directions of the input that read, up to scale, what these read of the output."""
        return self.centre(self._gain * directions)

    def _scale(self, at: Tensor) -> Tensor:
        unscaled = self.fold(at.float())
        normed: Tensor = self._module.forward(at).float() - self.bias
        return (unscaled * normed).sum(-1, keepdim=True) / unscaled.square().sum(-1, keepdim=True).clamp_min(1e-30)

    def push(self, parts: Tensor, at: Tensor) -> Tensor:
        """What each part `[..., unit, d]` of the input `at` becomes, without the bias."""
        return self._scale(at).unsqueeze(-2) * self.fold(parts)

    def pull(self, direction: Tensor, at: Tensor) -> Tensor:
        """The direction of the input that reads what `direction` reads of the output."""
        return self._scale(at) * self.fold_into(direction)
