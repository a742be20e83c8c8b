"""Runs forward passes through nnsight, as a *host* for `portable/kernel.py`. It is sent to the server as source.

An ordinary key's code runs in a sandbox, which can call the model's modules but cannot see their weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from glassbox.backends.portable.kernel import HookPoint
from glassbox.backends.reads import Data
from glassbox.backends.tensors import FrozenNorm, OutputProjection, recover_linear_weights


class RemoteHost:
    def __init__(self, model: Any, wiring: Data) -> None:
        """`wiring` gives modules by their paths: see `backend.wiring_of`."""
        self._model, self._wiring = model, wiring
        self._known: dict[object, Any] = {}
        self._like: dict[HookPoint, Tensor] = {}

    def lines(self, length: int) -> int:
        return max(1, self._wiring["tokens"] // length)

    def forward(
        self, ids: Tensor, points: list[HookPoint], visit: Callable[[HookPoint, Tensor], Tensor], start: int
    ) -> None:
        """Run a pass to its end. After an early stop, the server's sandbox falls out of step in the next one."""
        hooks = self._wiring["hooks"]
        imposed: dict[int, Tensor] = {}
        mixed = [("head", layer) for kind, layer in points if kind == "imposed"]

        def mixing(point: HookPoint, value: Tensor) -> Tensor:
            if point in mixed:
                value = _mixed(value, imposed[point[1]])
            return visit(point, value) if point in points else value

        with self._model.trace(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, logits_to_keep=1):
            for point in sorted({*points, *mixed}, key=lambda point: hooks[point][0]):
                if point[0] == "imposed":
                    imposed[point[1]] = self._expose_values(point, ids, visit)
                else:
                    self._hook(point, ids, mixing)

    def output(self, row: tuple[int, ...]) -> Tensor:
        ids, logits = torch.tensor([row]), []
        with self._model.trace(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False):
            logits.append(self._model.output.logits[0, -1])
        return logits[0]

    def logits(self, resid: Tensor) -> Tensor:
        logits, cap = self._module(self._wiring["head"])(self.norm(resid)).float(), self._wiring["soft_cap"]
        logits = logits * self._wiring["logit_scale"]
        return torch.tanh(logits / cap) * cap if cap else logits

    def norm(self, resid: Tensor) -> Tensor:
        return self._module(self._wiring["norm"])(resid) if self._wiring["norm"] else resid

    def columns(self, tokens: tuple[int, ...], like: Tensor) -> tuple[Tensor, Tensor]:
        if tokens not in self._known:
            weight, bias = recover_linear_weights(self._module(self._wiring["head"]), len(like), like, list(tokens))
            self._known[tokens] = weight.T * self._wiring["logit_scale"], bias * self._wiring["logit_scale"]
        return self._known[tokens]

    def writer(self, point: HookPoint) -> OutputProjection:
        if self._known.get("point") != point:
            (out, post, multiplier), like = self._wiring["writers"][point], self._like[point]
            weight, bias = recover_linear_weights(self._module(out), len(like), like)
            frozen = FrozenNorm(self._module(post), bias.to(like.dtype)) if post else None
            self._known |= {"point": point, "writer": OutputProjection(weight, bias, frozen, multiplier)}
        return self._known["writer"]

    def _module(self, path: str) -> Any:
        return self._model.get(path)

    def _expose_values(self, point: HookPoint, ids: Tensor, visit: Callable[[HookPoint, Tensor], Tensor]) -> Tensor:
        """Return the patterns to impose, and mask their heads so that each token attends to itself alone.

        A sandbox cannot reach inside attention. But such a head's output is its value, which `_mixed` then mixes.
        """
        module = self._module(self._wiring["hooks"][point][1])
        args, kwargs = module.inputs
        mask = kwargs["attention_mask"]
        lines, length = ids.shape
        imposed = visit(point, torch.zeros(lines, length, self._wiring["heads"][point[1]], length, device=mask.device))
        is_imposed = imposed.flatten(3).any(-1).any(1)[:, :, None, None]
        others = ~torch.eye(length, dtype=torch.bool, device=mask.device)
        mask = torch.where(is_imposed & others, torch.finfo(mask.dtype).min, mask[..., :length])
        module.inputs = args, {**kwargs, "attention_mask": mask}
        return imposed

    def _hook(self, point: HookPoint, ids: Tensor, visit: Callable[[HookPoint, Tensor], Tensor]) -> None:
        _, path, side, scale = self._wiring["hooks"][point]
        module = self._module(path)
        whole = getattr(module, side)
        if point[0] == "pattern":
            visit(point, whole[1].transpose(1, 2))
            return
        tensor = whole if isinstance(whole, Tensor) else whole[0]
        value = (tensor * scale).reshape(*ids.shape, -1)  # A copy, since some blocks go on to add to it in place.
        self._like[point] = value[0, 0].detach().clone()
        new = visit(point, value)
        if new is not value or value.requires_grad:
            new = (new / scale).reshape(tensor.shape)
            setattr(module, side, new if isinstance(whole, Tensor) else (new, *whole[1:]))


def _mixed(heads: Tensor, imposed: Tensor) -> Tensor:
    """Mix the values `[line, pos, head * d]` by the patterns `[line, query, head, key]` that are not zero."""
    values = heads.unflatten(-1, (imposed.shape[2], -1))
    mixed = torch.einsum("lqhk,lkhd->lqhd", imposed.to(values), values)
    return torch.where(imposed.any(-1, keepdim=True).to(values.device), mixed, values).flatten(2)
