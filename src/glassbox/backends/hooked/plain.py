"""The plain pass: the model's own forward with hooks. It works for any block, and is the fast pass's reference."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from glassbox.backends.hooked.adapter import ModelAdapter
from glassbox.backends.hooked.attention import AttentionCall
from glassbox.backends.hooked.block import Block, Sublayer, first, hidden, stop_with, until_reached
from glassbox.core.architecture import HookPoint

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Observer(Protocol):
    """Is called at each hook point, and may change its value. `Hooks` implements it."""

    adapter: ModelAdapter

    def __call__(self, point: HookPoint, value: Tensor) -> Tensor: ...

    def touches(self, point: HookPoint) -> bool: ...

    def attend(
        self, layer: int, call: AttentionCall, project: Callable[[Tensor], AttentionCall], resid: Tensor
    ) -> None:
        """May change the call's queries, keys and values in place. `project` computes them from another input."""

    def pattern(self, layer: int, call: AttentionCall) -> None:
        """May read the call's attention pattern, or impose another on it."""


def plain_pass(hooks: Observer, ids: Tensor) -> Tensor:
    """Return the final residual stream. Padding needs no mask, since it is on the right, where no token can look."""
    adapter = hooks.adapter
    with ExitStack() as handles:
        for layer, block in enumerate(adapter.blocks):
            _BlockHooks(hooks, layer, block, handles)
        handles.enter_context(adapter.blocks[-1].module.register_forward_hook(lambda _, __, out: stop_with(first(out))))
        final = until_reached(lambda: adapter.forward(ids))
    return hooks(adapter.architecture.final, final)


class _BlockHooks:
    def __init__(self, hooks: Observer, layer: int, block: Block, handles: ExitStack) -> None:
        self._hooks, self._layer, self._block, self._handles = hooks, layer, block, handles
        self._resid = self._attended = self._shift = torch.empty(0)
        self._before(block.module, self._enter)
        self._hook_sublayer(block.attention, HookPoint("head", layer), self._attention_write)
        if hooks.adapter.hooks_attention and not hooks.adapter.architecture.layers[layer].recurrent:
            handles.enter_context(
                block.attention.module.register_forward_pre_hook(self._hook_attention, with_kwargs=True)
            )
        if block.has_implicit_mlp:
            handles.enter_context(block.module.register_forward_hook(self._implicit_mlp))
        elif block.mlp:
            self._hook_sublayer(
                block.mlp, HookPoint("neuron", layer), lambda write: hooks(HookPoint("mlp", layer), write)
            )
            if hooks.touches(HookPoint("mlp_in", layer)):
                self._before(block.mlp.entry, self._mlp_input)

    def _enter(self, resid: Tensor) -> Tensor:
        # A device map moves the input to this block's device only after this hook.
        self._resid = self._hooks(HookPoint("resid", self._layer), resid.to(self._block.attention.like.device))
        return self._resid

    def _attention_write(self, write: Tensor) -> Tensor:
        self._attended = self._hooks(HookPoint("attn", self._layer), write)
        if not self._block.has_implicit_mlp:
            return self._attended
        # No single module is the MLP. To patch its input, add the change (`_shift`) to the attention's output, and let
        # `_implicit_mlp` subtract it again.
        resid = self._resid + self._attended
        self._shift = self._hooks(HookPoint("mlp_in", self._layer), resid) - resid
        return self._attended + self._shift

    def _implicit_mlp(self, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        """Treat all that the block adds after attention as the MLP's output. `carry` is the block's final scaling."""
        carry = self._hooks.adapter.architecture.layers[self._layer].carry
        write = output / carry - (self._resid + self._attended + self._shift)
        return output + carry * (self._hooks(HookPoint("mlp", self._layer), write) - write - self._shift)

    def _mlp_input(self, _: Tensor) -> Tensor:
        # This starts from the residual stream, because a parallel block may share one norm between both sublayers.
        assert self._block.mlp
        resid = self._resid if self._hooks.adapter.architecture.parallel else self._resid + self._attended
        return self._block.mlp.read(self._hooks(HookPoint("mlp_in", self._layer), resid))

    def _hook_attention(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        others = {name: value for name, value in kwargs.items() if name != "hidden_states"}

        def listener(call: AttentionCall) -> None:
            attention = self._block.attention
            self._hooks.attend(self._layer, call, lambda view: attention.projections(view, others), self._resid)
            self._hooks.pattern(self._layer, call)

        return args, {**kwargs, "listener": listener}

    def _by_line(self, change: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
        """Apply a change to `[line, cell, d]`. OPT flattens the first two axes for its MLP."""
        return change(value.unflatten(0, self._resid.shape[:2])).flatten(0, 1) if value.ndim == 2 else change(value)

    def _before(self, module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
        def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
            value = self._by_line(change, hidden(args, kwargs))
            return ((value, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": value})

        self._handles.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _hook_sublayer(self, sublayer: Sublayer, units: HookPoint, change: Callable[[Tensor], Tensor]) -> None:
        def hook(_: nn.Module, __: Any, output: Any) -> Any:
            scale = sublayer.multiplier
            # The division also makes a copy, which is needed because some blocks modify this output in place.
            value = self._by_line(change, first(output) * scale) / scale
            return value if isinstance(output, Tensor) else (value, *output[1:])

        if sublayer.out:
            self._before(sublayer.out, lambda value: self._hooks(units, value))
        self._handles.enter_context(sublayer.last.register_forward_hook(hook))
