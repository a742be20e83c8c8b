"""An executor for a torch model, which offers only what has passed the check at load."""

import torch
from torch import nn

from glassbox.backends.hooked import families
from glassbox.backends.hooked.anatomy import Anatomy
from glassbox.backends.hooked.executor import Executor
from glassbox.backends.selfcheck import Check, holds, unreproducible
from glassbox.core.plan import Array, Plan
from glassbox.core.tokenizer import Tokens


def checked_executor(model: nn.Module, memory: int) -> tuple[Executor, list[str]]:
    """With a note for each thing that did not pass. Where the two passes disagree, the plain one serves."""
    executor = Executor(anatomy := Anatomy(model), memory)
    executor.fast = False
    check = Check(executor.run, anatomy.architecture, anatomy.like.dtype)

    def untouched(row: Tokens, columns: Array) -> Array:
        listens, anatomy.listens = anatomy.listens, False
        with torch.no_grad(), anatomy.prepared():
            logits = anatomy.forward(torch.tensor([row])).logits[0, -1].float().cpu().numpy()
        anatomy.listens = listens
        return logits[columns]

    def quickly(plan: Plan) -> list[Array]:
        executor.fast = True
        executor.cache.clear()
        return executor.run(plan)

    if not holds(lambda: check.logits(untouched)):
        anatomy.listens = False
        if not holds(lambda: check.logits(untouched)):
            raise unreproducible()
    anatomy.architecture, notes = check.sites()
    executor.fast = _has_shortcuts(anatomy) and holds(lambda: check.same_as(quickly))
    if not executor.fast:
        notes.append("Every variant runs a whole forward pass, since the shortcuts do not hold in this model.")
    executor.cache.clear()
    return executor, notes


def _has_shortcuts(anatomy: Anatomy) -> bool:
    architecture = anatomy.architecture
    return not (
        architecture.withdrawn.keys() - {"neuron"}
        or any(layer.recurrent for layer in architecture.layers)
        or any(getattr(anatomy.config, name, None) for name in families.LOCAL_ATTENTION)
        or any(parameter.is_meta for parameter in anatomy.model.parameters())
    )
