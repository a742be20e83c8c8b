"""The plain pass: the model's own forward, whole, with hooks. Right for any block, and the fast one's yardstick."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from glassbox.backends.hooked.attention import Attending
from glassbox.backends.hooked.block import Block, Sublayer, first, hidden, stop_with, until_reached
from glassbox.backends.hooked.taps import Taps
from glassbox.core.architecture import Point

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def plain_pass(taps: Taps, ids: Tensor) -> Tensor:
    """The final stream. Padding is on the right, where a causal model cannot see it, so there is no mask for it."""
    anatomy = taps.anatomy
    with ExitStack() as hooks:
        for layer, block in enumerate(anatomy.blocks):
            _BlockHooks(taps, layer, block, hooks)
        hooks.enter_context(anatomy.blocks[-1].module.register_forward_hook(lambda _, __, out: stop_with(first(out))))
        final = until_reached(lambda: anatomy.forward(ids))
    return taps(anatomy.architecture.final, final)


class _BlockHooks:
    def __init__(self, taps: Taps, layer: int, block: Block, hooks: ExitStack) -> None:
        self._taps, self._layer, self._block, self._hooks = taps, layer, block, hooks
        self._stream = self._attended = torch.empty(0)
        self._before(block.module, self._enter)
        self._write(block.attention, Point("head", layer), self._attention_write)
        if taps.anatomy.listens and not taps.anatomy.architecture.layers[layer].recurrent:
            hooks.enter_context(block.attention.module.register_forward_pre_hook(self._listen, with_kwargs=True))
        if block.mlp:
            self._write(block.mlp, Point("neuron", layer), lambda write: taps(Point("mlp", layer), write))
            if taps.touches(Point("mlp_in", layer)):
                self._before(block.mlp.module, self._mlp_input)

    def _enter(self, stream: Tensor) -> Tensor:
        self._stream = self._taps(Point("resid", self._layer), stream)
        return self._stream

    def _attention_write(self, write: Tensor) -> Tensor:
        self._attended = self._taps(Point("attn", self._layer), write)
        return self._attended

    def _mlp_input(self, _: Tensor) -> Tensor:
        # Made afresh from the stream, because a parallel block may share one norm between both sublayers.
        assert self._block.mlp
        stream = self._stream if self._taps.anatomy.architecture.parallel else self._stream + self._attended
        return self._block.mlp.read(self._taps(Point("mlp_in", self._layer), stream))

    def _listen(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        others = {name: value for name, value in kwargs.items() if name != "hidden_states"}

        def listener(call: Attending) -> None:
            attention = self._block.attention
            self._taps.attend(self._layer, call, lambda view: attention.projections(view, others), self._stream)
            self._taps.listen(self._layer, call)

        return args, {**kwargs, "listener": listener}

    def _before(self, module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
        def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
            value = change(hidden(args, kwargs))
            return ((value, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": value})

        self._hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _write(self, sublayer: Sublayer, units: Point, change: Callable[[Tensor], Tensor]) -> None:
        def hook(_: nn.Module, __: Any, output: Any) -> Any:
            scale = sublayer.multiplier
            value = change(first(output) * scale) / scale  # A copy, since some blocks then add to it in place.
            return value if isinstance(output, Tensor) else (value, *output[1:])

        if sublayer.out:
            self._before(sublayer.out, lambda value: self._taps(units, value))
        self._hooks.enter_context(sublayer.last.register_forward_hook(hook))
