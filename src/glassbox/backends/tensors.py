"""The tensor arithmetic that all executors share: interventions, SAEs, frozen norms and output projections.

It imports only torch, because it is sent to remote servers as source.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]


def intervene(
    activation: Tensor,
    lines: Tensor,
    cells: Tensor,
    source: Tensor | None,
    *,
    n_units: int,
    units: list[int] | None,
    add: bool,
    weight: float,
    basis: Any,
    outside: bool,
    features: dict[str, Any] | None,
) -> None:
    """Apply a `core.plan.Intervention` in place, at some tokens of a contiguous `[line, cell, width]`.

    A line is one sequence of the batch, and a cell is one of its tokens. `source` is `[token, width]`, a constant
    `[width]`, or None for zero. Only the `units` (heads or neurons) change, or all if that is None. With `basis`, only
    the component in its span changes, or with `outside` the rest. With `features`, only what those SAE features write.
    """
    by_unit = activation.view(*activation.shape[:2], n_units, -1)
    chosen = torch.arange(n_units) if units is None else torch.tensor(units)
    index = lines[:, None], cells[:, None], chosen
    current = by_unit[index]  # [token, unit, d]
    if source is None:
        target = torch.zeros_like(current)
    else:
        target = source.to(activation).reshape(-1, *by_unit.shape[2:])[:, chosen].expand_as(current)

    if features:
        sae = SaeFormulas(features, activation.device)
        step = -sae.written(current) if source is None else sae.written(target) - sae.written(current)
    elif not add and weight == 1 and basis is None:
        # The general formula would round: x + (s - x) is not quite s.
        by_unit[index] = target
        return
    else:
        step = (target if add else target - current).float()
        if basis is not None:
            inside = projected(step.flatten(1), basis).view_as(step)
            step = step - inside if outside else inside
    by_unit[index] = (current + weight * step).to(activation.dtype)


def projected(vectors: Tensor, basis: Any) -> Tensor:
    """Return the part of `[..., d]` that lies in the span of orthonormal rows. Without a basis, that is all."""
    if basis is None:
        return vectors
    basis = torch.as_tensor(basis).to(vectors)
    return vectors @ basis.T @ basis


class SaeFormulas:
    """Applies the formulas of `core.sae` to `[..., d_model]`. The index -1 is the error term."""

    def __init__(self, data: dict[str, Any], device: Any) -> None:
        self._k, self._grouped, self._norm = data["k"], data["grouped"], data["norm"]
        copies = {} if str(device) == "cpu" else data["on_devices"]  # On the CPU, the tensors are the arrays.
        if str(device) not in copies:
            names = ("encoder", "decoder", "bias", "threshold", "offset")
            copies[str(device)] = [torch.as_tensor(data[name], device=device) for name in names]
        self._encoder, self._decoder, self._bias, self._threshold, self._offset = copies[str(device)]
        self._chosen = torch.as_tensor(data["chosen"], device=device)
        self._has_error = bool((self._chosen < 0).any())

    def values(self, x: Tensor) -> Tensor:
        """Return the chosen features' activations. The error term's is its norm."""
        activations, _, error = self._split(x)
        return torch.cat([activations, error.norm(dim=-1, keepdim=True)], -1)[..., self._chosen]

    def written(self, x: Tensor) -> Tensor:
        """Return what the chosen features write together."""
        activations, scale, error = self._split(x)
        features = self._chosen[self._chosen >= 0]
        return scale * (activations[..., features] @ self._decoder[features]) + error

    def along(self, x: Tensor, direction: Tensor) -> Tensor:
        """Return what each chosen feature writes along a direction."""
        activations, scale, error = self._split(x)
        by_feature = scale * activations * (direction @ self._decoder.T)
        return torch.cat([by_feature, (error * direction).sum(-1, keepdim=True)], -1)[..., self._chosen]

    def linear_parts(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return how much of its decoder row each feature writes, its preactivation at a fixed scale, and the rows."""
        activations, scale, _ = self._split(x.detach())
        centred, _, divisor = self._normed(x)
        return scale * activations, centred / divisor.detach() @ self._encoder.T + self._bias, self._decoder

    def _normed(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the input as it is centred, the scale of the writes, and what the encoder divides the input by."""
        x = x.float()
        x = x - x.mean(-1, keepdim=True) if self._norm in ("centre", "layer_norm") else x
        scale, guard = torch.ones_like(x[..., :1]), 0.0
        if self._norm == "rescale":
            scale = x.square().mean(-1, keepdim=True).sqrt().clamp_min(1e-30)
        elif self._norm == "layer_norm":
            scale, guard = x.std(-1, keepdim=True), 1e-5
        return x, scale, scale + guard

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return all the activations, the scale of their writes, and the error term if it is chosen."""
        x, scale, divisor = self._normed(x)
        preactivations = x / divisor @ self._encoder.T + self._bias
        activations = preactivations.relu() * (preactivations > self._threshold)
        if self._k:
            groups = activations.unflatten(-1, (self._k if self._grouped else 1, -1))
            top = groups.topk(1 if self._grouped else self._k)
            activations = torch.zeros_like(groups).scatter(-1, top.indices, top.values).flatten(-2)
        error = x - scale * (activations @ self._decoder + self._offset) if self._has_error else torch.zeros_like(x)
        return activations, scale, error


def recover_linear_weights(module: Function, inputs: int, like: Tensor, columns: Any = None) -> tuple[Tensor, Tensor]:
    """Recover a linear module's weights `[in, out]` and bias in float32, by calling it on scaled one-hot vectors.

    This works for quantized, adapted and remote weights. The probes are large, so that the bias costs no precision.
    """

    def answer(probes: Tensor) -> Tensor:
        output = module(probes.to(like)).detach()
        return (output if columns is None else output[:, columns]).float()

    bias, size = answer(torch.zeros(1, inputs))[0], 256
    parts = [answer(size * torch.nn.functional.one_hot(part, inputs)) for part in torch.arange(inputs).split(256)]
    return (torch.cat(parts) - bias) / size, bias


class FrozenNorm:
    """A norm with its scale frozen at its value on a given input: `scale * gain * centre(x) + bias`.

    The gain, the bias and the centring are measured from the function, so LayerNorm, RMSNorm, norms that scale by 1 +
    weight and the absence of a norm are one case.
    """

    def __init__(self, norm: Function | None, like: Tensor) -> None:
        self._norm = norm or torch.clone
        # The probe is large, so that the norm's epsilon is negligible. A norm that centres ignores the added constant.
        probe = 64 * (-1) ** torch.arange(like.shape[-1], device=like.device).to(like.dtype)
        self.bias, plain, shifted = self._norm(torch.stack([0 * probe, probe, probe + 32])).detach().float()
        self._centres = bool((shifted - plain).norm() < 0.05 * (plain - self.bias).norm())
        self._gain = (plain - self.bias) / self.centre(probe.to(plain))

    def centre(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self._centres else x

    def fold(self, x: Tensor) -> Tensor:
        """Apply the norm without its scale or bias."""
        return self._gain * self.centre(x.to(self._gain))

    def fold_into(self, directions: Tensor) -> Tensor:
        """Map directions of the norm's output to directions of its input, ignoring the scale."""
        return self.centre(self._gain * directions.to(self._gain))

    def _scale(self, at: Tensor) -> Tensor:
        unscaled, normed = self.fold(at), self._norm(at).float() - self.bias
        return (unscaled * normed).sum(-1, keepdim=True) / unscaled.square().sum(-1, keepdim=True).clamp_min(1e-30)

    def push(self, parts: Tensor, at: Tensor) -> Tensor:
        """Return what each part `[..., unit, d]` of the input `at` becomes, without the bias."""
        return self._scale(at).unsqueeze(-2) * self.fold(parts)

    def linear(self, x: Tensor) -> Tensor:
        """Apply the norm, treating its scale as a constant for the gradient."""
        return (self._scale(x.detach()) * self.fold(x) + self.bias).to(x.dtype)

    def pull(self, direction: Tensor, at: Tensor) -> Tensor:
        """Return the direction of the input that reads what `direction` reads of the output."""
        return self._scale(at) * self.fold_into(direction)


class OutputProjection:
    """Splits a sublayer's output, `multiplier * post(units @ weight + bias)`, into its heads' or neurons' parts."""

    def __init__(self, weight: Tensor, bias: Tensor, post: FrozenNorm | None = None, multiplier: float = 1) -> None:
        self.weight, self._bias, self._post, self._multiplier = weight, bias, post, multiplier

    def by_unit(self, units: Tensor, count: int) -> Tensor:
        """Return what each of `count` heads or neurons writes as `[..., unit, d]`, through any
        post-norm at its scale.
        """
        activations, weight = units.to(self.weight).unflatten(-1, (count, -1)), self.weight.unflatten(0, (count, -1))
        parts = torch.einsum("...ui,uid->...ud", activations, weight)
        if self._post:
            parts = self._post.push(parts, self._output(units))
        return parts if self._multiplier == 1 else parts * self._multiplier

    def of_unit(self, units: Tensor, count: int, unit: int) -> Tensor:
        """Return what one of `count` units writes at one token, as `by_unit` does."""
        part = units.to(self.weight).view(count, -1)[unit] @ self.weight.unflatten(0, (count, -1))[unit]
        if self._post:
            part = self._post.push(part[None], self._output(units))[0]
        return part * self._multiplier

    def along(self, units: Tensor, count: int, direction: Tensor) -> Tensor:
        """Return what each unit writes along a direction, and then what the biases do: `[token, unit + 1]`."""
        inner = direction = direction.to(self.weight)
        constant = torch.zeros_like(direction[:, 0])
        if self._post:
            inner, constant = self._post.pull(direction, self._output(units)), direction @ self._post.bias
        by_unit = (units.to(inner) * (inner @ self.weight.T)).unflatten(-1, (count, -1)).sum(-1)
        return self._multiplier * torch.cat([by_unit, (inner @ self._bias + constant)[:, None]], -1)

    def _output(self, units: Tensor) -> Tensor:
        return (units.to(self.weight) @ self.weight + self._bias).to(units.dtype)
