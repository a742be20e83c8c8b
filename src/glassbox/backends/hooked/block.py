"""Gives a transformer block a uniform interface, so that it can be run one sublayer at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from glassbox.backends.hooked.attention import AttentionCall
from glassbox.backends.tensors import FrozenNorm, OutputProjection, recover_linear_weights


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


def frozen(norm: nn.Module | None, like: Tensor) -> FrozenNorm:
    """Freeze a norm's scale. It calls `forward` directly, so that no hook fires."""
    return FrozenNorm(norm and norm.forward, like)


def matrix(module: Any, inputs: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return a projection's weights `[in, out]` and bias, in float32."""
    if type(module) not in (nn.Linear, Conv1D) or module.weight.is_meta:
        return recover_linear_weights(module.forward, inputs, like)
    weight, bias = module.weight.detach().float(), module.forward(like.new_zeros(1, inputs))[0].detach().float()
    return (weight if type(module) is Conv1D else weight.T), bias


class Reached(Exception):
    """Raised to stop a forward pass early, carrying the value that was wanted."""

    def __init__(self, value: Any) -> None:
        self.value = value


def stop_with(value: Any) -> None:
    raise Reached(value)


def until_reached(run: Callable[[], object]) -> Any:
    try:
        run()
    except Reached as reached:
        return reached.value
    raise LookupError("the forward pass never came to the hooked module")


def input_of(module: nn.Module, run: Callable[[], object]) -> Tensor:
    """Run as far as `module`, and return what it was about to be given."""
    with module.register_forward_pre_hook(lambda _, args, kwargs: stop_with(hidden(args, kwargs)), with_kwargs=True):
        result: Tensor = until_reached(run)
    return result


def hidden(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Return the activations among a module's arguments."""
    result: Tensor = args[0] if args else kwargs["hidden_states"]
    return result


def first(output: Any) -> Tensor:
    """Return the activations among a module's results."""
    result: Tensor = output if isinstance(output, Tensor) else output[0]
    return result


class InlineMlp(nn.Sequential):
    """Groups the layers of an MLP that has no module of its own."""


@dataclass(eq=False)
class Sublayer:
    """A sublayer computes `multiplier * post(module(pre(resid)))`, where `module` ends with the projection `out`."""

    module: nn.Module
    out: nn.Module | None
    pre: nn.Module | None
    post: nn.Module | None
    multiplier: float
    like: Tensor
    """A residual vector with this block's type and device."""

    @property
    def entry(self) -> nn.Module:
        """Return the module that is given the normed residual stream."""
        return self.module[0] if isinstance(self.module, InlineMlp) else self.module

    @property
    def last(self) -> nn.Module:
        """Return the module whose output is the sublayer's.

        It avoids `module`, since some add the residual inside it.
        """
        return self.post or self.out or self.module

    def read(self, resid: Tensor) -> Tensor:
        return self.pre(resid) if self.pre else resid

    def units(self, resid: Tensor, **arguments: Any) -> Tensor:
        """Return the concatenated heads or neurons (the input of `out`), or the module's output if
        there is no `out`.
        """
        if self.out is None:
            return first(self.module(self.read(resid), **arguments))
        return input_of(self.out, lambda: self.module(self.read(resid), **arguments))

    def write(self, units: Tensor) -> Tensor:
        output = self.out(units) if self.out else units
        output = self.post(output) if self.post else output
        return output if self.multiplier == 1 else output * self.multiplier

    def projections(self, resid: Tensor, arguments: dict[str, Any]) -> AttentionCall:
        """Return the queries, keys and values that attention would make of another residual stream."""
        call: AttentionCall = until_reached(
            lambda: self.module.forward(self.read(resid), **{**arguments, "listener": stop_with})
        )
        call.ungroup()
        return call

    def writer(self, units: Tensor) -> OutputProjection:
        """Return the output projection, for heads or neurons as wide as these."""
        return OutputProjection(*matrix(self.out, units.shape[-1], self.like), self._frozen, self.multiplier)

    @cached_property
    def _frozen(self) -> FrozenNorm | None:
        return frozen(self.post, self.like) if self.post else None


@dataclass(eq=False)
class Block:
    module: nn.Module
    attention: Sublayer
    mlp: Sublayer | None
    has_implicit_mlp: bool = False
    """Whether the MLP's output is defined as all that the block adds after attention, because no
    one module gives it.
    """
