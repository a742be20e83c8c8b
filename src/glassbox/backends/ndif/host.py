"""An nnsight model as a host for the staged kernel. It is shipped to the server, and imports torch alone.

An ordinary key's code runs in a sandbox, which can call the model's modules but cannot see their weights.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from glassbox.backends.staged.kernel import Data, Point
from glassbox.backends.tensors import FrozenNorm, Writer, probed


class RemoteHost:
    def __init__(self, model: Any, wiring: Data) -> None:
        """`wiring` gives modules by their paths: see `backend.wiring_of`."""
        self._model, self._wiring = model, wiring
        self._known: dict[object, Any] = {}
        self._like: dict[Point, Tensor] = {}

    def lines(self, length: int) -> int:
        return max(1, self._wiring["tokens"] // length)

    def forward(self, ids: Tensor, points: list[Point], visit: Callable[[Point, Tensor], Tensor], start: int) -> None:
        """The pass runs to its end: after an early stop, the server's sandbox falls out of step in the next one."""
        taps = self._wiring["taps"]
        with self._model.trace(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, logits_to_keep=1):
            for point in sorted(points, key=lambda point: taps[point][0]):
                self._tap(point, ids, visit)

    def output(self, row: tuple[int, ...]) -> Tensor:
        ids, found = torch.tensor([row]), []
        with self._model.trace(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False):
            found.append(self._model.output.logits[0, -1])
        return found[0]

    def logits(self, stream: Tensor) -> Tensor:
        logits, cap = self._module(self._wiring["head"])(self.norm(stream)).float(), self._wiring["soft_cap"]
        logits = logits * self._wiring["logit_scale"]
        return torch.tanh(logits / cap) * cap if cap else logits

    def norm(self, stream: Tensor) -> Tensor:
        return self._module(self._wiring["norm"])(stream) if self._wiring["norm"] else stream

    def columns(self, tokens: tuple[int, ...], like: Tensor) -> tuple[Tensor, Tensor]:
        if tokens not in self._known:
            weight, bias = probed(self._module(self._wiring["head"]), len(like), like, list(tokens))
            self._known[tokens] = weight.T * self._wiring["logit_scale"], bias * self._wiring["logit_scale"]
        return self._known[tokens]

    def writer(self, point: Point) -> Writer:
        if self._known.get("point") != point:
            (out, post, multiplier), like = self._wiring["writers"][point], self._like[point]
            weight, bias = probed(self._module(out), len(like), like)
            frozen = FrozenNorm(self._module(post), bias.to(like.dtype)) if post else None
            self._known |= {"point": point, "writer": Writer(weight, bias, frozen, multiplier)}
        return self._known["writer"]

    def _module(self, path: str) -> Any:
        return self._model.get(path)

    def _tap(self, point: Point, ids: Tensor, visit: Callable[[Point, Tensor], Tensor]) -> None:
        _, path, side, scale = self._wiring["taps"][point]
        module = self._module(path)
        whole = getattr(module, side)
        if point[0] == "pattern":
            visit(point, whole[1].transpose(1, 2))
            return
        found = whole if isinstance(whole, Tensor) else whole[0]
        value = (found * scale).reshape(*ids.shape, -1)  # A copy, since some blocks go on to add to it in place.
        self._like[point] = value[0, 0].detach().clone()
        new = visit(point, value)
        if new is not value or value.requires_grad:
            new = (new / scale).reshape(found.shape)
            setattr(module, side, new if isinstance(whole, Tensor) else (new, *whole[1:]))
