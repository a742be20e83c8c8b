"""The `local-full` backend: a checkpoint's own weights and code, in this process."""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import nn

from glassbox.backends.checkpoints import open_checkpoint
from glassbox.backends.devices import choose_device, unused_gpu, working_memory
from glassbox.backends.handover import taken_over
from glassbox.backends.hooked.selfcheck import checked_executor
from glassbox.backends.hooked.weights import read_weights
from glassbox.backends.protocol import Source, Stamp
from glassbox.core.plan import Array, Plan, Weights
from glassbox.core.tokenizer import Tokenizer


class LocalFull:
    def __init__(self, model: nn.Module, tokenizer: Tokenizer) -> None:
        self._model, self._sums = model, _sums(model)
        device = next((each.device for each in model.parameters() if not each.is_meta), torch.device("cpu"))
        dtype = next(model.parameters()).dtype
        weights = sum(parameter.nbytes for parameter in model.parameters())
        self._executor, self.notes = checked_executor(model, working_memory(device, weights))
        self.architecture = self._executor.anatomy.architecture
        self.tokenizer = tokenizer
        self.device = str(device)
        self.epsilon = torch.finfo(dtype).eps
        if idle := unused_gpu(device):
            self.notes.append(idle)
        precision = str(dtype).removeprefix("torch.")
        if quantization := _quantization(model):
            self.stamp = Stamp("local-full", f"{quantization} in {precision}", "screening", _fingerprint(model))
        else:
            self.stamp = Stamp("local-full", precision, "full", _fingerprint(model))

    def run(self, plan: Plan, report: Callable[[float], None] = lambda done: None) -> list[Array]:
        return self._executor.run(plan, report)

    def weights(self, wanted: Weights) -> Array:
        return read_weights(self._executor.anatomy, wanted)

    def is_intact(self) -> bool:
        return _sums(self._model) == self._sums


def open_local_full(source: Source) -> LocalFull:
    if not isinstance(source.model, str):
        return LocalFull(*taken_over(source.model, source.tokenizer))
    return LocalFull(*open_checkpoint(source.model, choose_device(source.device), getattr(torch, source.precision)))


def _quantization(model: Any) -> str | None:
    settings = getattr(model.config, "quantization_config", None)
    if settings is None:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else settings.quant_method
    return str(getattr(method, "value", method))


def _sums(model: nn.Module) -> bytes:
    """Far quicker than a hash, and enough to notice that an owner has trained or edited the model."""
    sums = [each.detach().sum(-1).float().cpu().reshape(-1) for each in model.parameters() if not each.is_meta]
    return hashlib.sha256(torch.cat([torch.empty(0), *sums]).numpy().data).digest()


def _fingerprint(model: nn.Module) -> str:
    """A hash of every weight. Names are left out, since they change between versions of transformers."""
    digests = {}
    for module in model.modules():
        if own := list(module.parameters(recurse=False)):
            with align_module_device(module):  # Fetches weights that a device map has left on the disk.
                for key, weight in zip(own, module.parameters(recurse=False), strict=True):
                    data = weight.detach().contiguous().cpu().reshape(-1).view(torch.uint8).numpy().data
                    digests[key] = hashlib.sha256(data).digest()
    return hashlib.sha256(b"".join(digests.values())).hexdigest()[:16]
