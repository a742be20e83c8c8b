"""Builds the executor for a torch model, offering only the sites and shortcuts that pass the self-check at load."""

import torch
from torch import nn

from glassbox.backends.hooked import families
from glassbox.backends.hooked.adapter import ModelAdapter
from glassbox.backends.hooked.executor import Executor
from glassbox.backends.hooked.routes import has_route
from glassbox.backends.load_checks import LoadCheck, holds, unreproducible
from glassbox.core.plan import Array, Plan
from glassbox.core.tokenizer import Tokens


def checked_executor(model: nn.Module, memory: int) -> tuple[Executor, list[str]]:
    """Return the executor, and a note for each failed check. If the fast pass disagrees, the plain pass is used."""
    _keep_freed_memory()
    adapter = ModelAdapter(model)
    executor = Executor(adapter, memory)
    executor.fast = False
    check = LoadCheck(executor.run, adapter.architecture, adapter.like.dtype)

    def untouched(row: Tokens, columns: Array) -> Array:
        hooks_attention, adapter.hooks_attention = adapter.hooks_attention, False
        with torch.no_grad(), adapter.prepared():
            logits = adapter.forward(torch.tensor([row])).logits[0, -1].float().cpu().numpy()
        adapter.hooks_attention = hooks_attention
        return logits[columns]

    def quickly(plan: Plan) -> list[Array]:
        executor.fast = True
        executor.cache.clear()
        return executor.run(plan)

    def fast_pass_agrees() -> bool:
        adapter.observe_windows()
        return check.same_as(quickly)

    if not holds(lambda: check.logits(untouched)):
        adapter.hooks_attention = False
        if not holds(lambda: check.logits(untouched)):
            raise unreproducible()
    adapter.architecture, notes = check.sites()
    executor.fast = _has_shortcuts(adapter) and holds(fast_pass_agrees)
    if not executor.fast:
        notes.append("Every variant runs a whole forward pass, since the shortcuts do not hold in this model.")
    if any(block.has_implicit_mlp for block in adapter.blocks):
        notes.append(
            "An MLP's site is all that its block adds after attention, with any experts and per-layer inputs. Those "
            "inputs bring the tokens in again, past the residual stream."
        )
    executor.cache.clear()
    return executor, notes


def _keep_freed_memory() -> None:
    """Allocate and free one large block, so that glibc reuses a batch's buffers instead of remapping them each layer.

    glibc keeps freed memory in proportion to the largest block that it has given back, if that was under 32 MiB.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def _has_shortcuts(adapter: ModelAdapter) -> bool:
    architecture = adapter.architecture
    is_local = any(getattr(adapter.config, name, None) for name in families.LOCAL_ATTENTION)
    return not (
        architecture.withdrawn.keys() - {"neuron"}
        or any(layer.recurrent for layer in architecture.layers)
        or (is_local and not has_route(adapter.blocks[0].attention.module))
        or any(block.has_implicit_mlp for block in adapter.blocks)
        or any(parameter.is_meta for parameter in adapter.model.parameters())
    )
