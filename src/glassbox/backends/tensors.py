"""The arithmetic that every executor shares. It imports torch alone, because it is also shipped to remote servers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]


def moved(value: Tensor, source: Tensor, add: bool, weight: float, basis: Any, outside: bool) -> Tensor:
    """The formula of `core.plan.Edit`, on `[token, unit, d]`."""
    if not add and weight == 1 and basis is None:
        # The general formula would round: x + (s - x) is not quite s.
        return source.expand_as(value)
    step = (source.expand_as(value) if add else source - value).float()
    if basis is not None:
        basis = torch.as_tensor(basis, dtype=torch.float32, device=value.device)
        inside = (step.flatten(1) @ basis.T @ basis).view_as(step)
        step = step - inside if outside else inside
    return (value + weight * step).to(value.dtype)


def slope_terms(gradient: Tensor, own: Tensor, theirs: Tensor, basis: Any, features: Any) -> Tensor:
    """The formula of `core.plan.Slope` for each token, `[..., unit]`, from a gradient `[..., unit, d]`."""
    if features:
        coder, direction = Coder(features, gradient.device), gradient.flatten(-2)
        return coder.along(theirs, direction) - coder.along(own, direction)
    change = (theirs - own).to(gradient)
    if basis is not None:
        basis = torch.as_tensor(basis).to(change)
        change = change @ basis.T @ basis
    return (gradient * change.unflatten(-1, (-1, gradient.shape[-1]))).sum(-1)


class Coder:
    """The formulas of `core.dictionary`, on `[..., d]`. The index -1 is the error term."""

    def __init__(self, data: dict[str, Any], device: Any) -> None:
        self._k, self._grouped, self._norm = data["k"], data["grouped"], data["norm"]
        names = ("encoder", "decoder", "bias", "threshold", "offset", "chosen")
        self._encoder, self._decoder, self._bias, self._threshold, self._offset, self._chosen = (
            torch.as_tensor(data[name], device=device) for name in names
        )
        self._has_error = bool((self._chosen < 0).any())

    def values(self, x: Tensor) -> Tensor:
        """The chosen features' activations. The error's is its norm."""
        found, _, error = self._split(x)
        return torch.cat([found, error.norm(dim=-1, keepdim=True)], -1)[..., self._chosen]

    def written(self, x: Tensor) -> Tensor:
        """What the chosen features write together."""
        found, scale, error = self._split(x)
        own = self._chosen[self._chosen >= 0]
        return scale * (found[..., own] @ self._decoder[own]) + error

    def along(self, x: Tensor, direction: Tensor) -> Tensor:
        """What each chosen feature writes along a direction."""
        found, scale, error = self._split(x)
        each = scale * found * (direction @ self._decoder.T)
        return torch.cat([each, (error * direction).sum(-1, keepdim=True)], -1)[..., self._chosen]

    def moved(self, value: Tensor, source: Tensor | None, weight: float) -> Tensor:
        step = (0 if source is None else self.written(source)) - self.written(value)
        return (value + weight * step).to(value.dtype)

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """All the activations, the scale of their writes, and the error if it is chosen."""
        x = x.float()
        x = x - x.mean(-1, keepdim=True) if self._norm in ("centre", "layer_norm") else x
        scale, guard = torch.ones_like(x[..., :1]), 0.0
        if self._norm == "rescale":
            scale = x.square().mean(-1, keepdim=True).sqrt().clamp_min(1e-30)
        elif self._norm == "layer_norm":
            scale, guard = x.std(-1, keepdim=True), 1e-5
        before = x / (scale + guard) @ self._encoder.T + self._bias
        found = before.relu() * (before > self._threshold)
        if self._k:
            groups = found.unflatten(-1, (self._k if self._grouped else 1, -1))
            top = groups.topk(1 if self._grouped else self._k)
            found = torch.zeros_like(groups).scatter(-1, top.indices, top.values).flatten(-2)
        error = x - scale * (found @ self._decoder + self._offset) if self._has_error else torch.zeros_like(x)
        return found, scale, error


def probed(module: Function, inputs: int, like: Tensor, columns: Any = None) -> tuple[Tensor, Tensor]:
    """A linear module's weights `[in, out]` and bias in float32, found by asking it what it does.

    That serves for packed, adapted and remote weights. The probes are large, so that the bias costs no precision.
    """

    def answer(probes: Tensor) -> Tensor:
        found = module(probes.to(like)).detach()
        return (found if columns is None else found[:, columns]).float()

    bias, size = answer(torch.zeros(1, inputs))[0], 256
    parts = [answer(size * torch.nn.functional.one_hot(part, inputs)) for part in torch.arange(inputs).split(256)]
    return (torch.cat(parts) - bias) / size, bias


class FrozenNorm:
    """A norm with its scale held at the value that it takes on a given input: `scale * gain * centre(x) + bias`.

    The gain, the bias and the centring are measured from the function, so LayerNorm, RMSNorm, norms that scale by
    1 + weight and the absence of a norm are one case.
    """

    def __init__(self, norm: Function | None, like: Tensor) -> None:
        self._norm = norm or torch.clone
        probe = 64 * (-1) ** torch.arange(like.shape[-1], device=like.device).to(like.dtype)
        self.bias, plain, shifted = self._norm(torch.stack([0 * probe, probe, probe + 32])).detach().float()
        self._centres = bool((shifted - plain).norm() < 0.05 * (plain - self.bias).norm())
        self._gain = (plain - self.bias) / self.centre(probe.to(plain))

    def centre(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self._centres else x

    def fold(self, x: Tensor) -> Tensor:
        """The norm without its scale or bias."""
        return self._gain * self.centre(x.to(self._gain))

    def fold_into(self, directions: Tensor) -> Tensor:
        """The directions of the input that read, up to scale, what these read of the output."""
        return self.centre(self._gain * directions.to(self._gain))

    def _scale(self, at: Tensor) -> Tensor:
        unscaled, normed = self.fold(at), self._norm(at).float() - self.bias
        return (unscaled * normed).sum(-1, keepdim=True) / unscaled.square().sum(-1, keepdim=True).clamp_min(1e-30)

    def push(self, parts: Tensor, at: Tensor) -> Tensor:
        """What each part `[..., unit, d]` of the input `at` becomes, without the bias."""
        return self._scale(at).unsqueeze(-2) * self.fold(parts)

    def pull(self, direction: Tensor, at: Tensor) -> Tensor:
        """The direction of the input that reads what `direction` reads of the output."""
        return self._scale(at) * self.fold_into(direction)


class Writer:
    """The end of a sublayer, `multiplier * post(units @ weight + bias)`, split into its heads' or neurons' parts."""

    def __init__(self, weight: Tensor, bias: Tensor, post: FrozenNorm | None = None, multiplier: float = 1) -> None:
        self.weight, self._bias, self._post, self._multiplier = weight, bias, post, multiplier

    def shares(self, units: Tensor, count: int) -> Tensor:
        """What each of `count` units writes, `[..., unit, d]`, under the actual scale of a norm behind them."""
        own, weight = units.to(self.weight).unflatten(-1, (count, -1)), self.weight.unflatten(0, (count, -1))
        parts = torch.einsum("...ui,uid->...ud", own, weight)
        if self._post:
            parts = self._post.push(parts, self._output(units))
        return parts if self._multiplier == 1 else parts * self._multiplier

    def along(self, units: Tensor, count: int, direction: Tensor) -> Tensor:
        """What each unit writes along a direction, and then the biases: `[token, unit + 1]`."""
        inner = direction = direction.to(self.weight)
        constant = torch.zeros_like(direction[:, 0])
        if self._post:
            inner, constant = self._post.pull(direction, self._output(units)), direction @ self._post.bias
        each = (units.to(inner) * (inner @ self.weight.T)).unflatten(-1, (count, -1)).sum(-1)
        return self._multiplier * torch.cat([each, (inner @ self._bias + constant)[:, None]], -1)

    def _output(self, units: Tensor) -> Tensor:
        return (units.to(self.weight) @ self.weight + self._bias).to(units.dtype)
