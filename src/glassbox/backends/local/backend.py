"""Opens a checkpoint, or a model in memory, as a backend."""

import hashlib

import torch
from accelerate.utils import align_module_device
from torch import nn

from glassbox.backends.devices import unused_gpu, working_memory
from glassbox.backends.hooked.linear import attribute
from glassbox.backends.hooked.load import checked_executor
from glassbox.backends.hooked.weights import read_weights
from glassbox.backends.local.checkpoints import open_checkpoint, quantization_of
from glassbox.backends.local.in_memory import from_memory
from glassbox.backends.protocol import ModelSource, Stamp
from glassbox.backends.registry import BACKENDS
from glassbox.core.errors import GlassboxError
from glassbox.core.graph import Attributions, GraphRequest
from glassbox.core.plan import Array, Plan, Weights
from glassbox.core.progress import PlanProgress, unwatched
from glassbox.core.tokenizer import Tokenizer


class Local:
    def __init__(self, name: str, model: nn.Module, tokenizer: Tokenizer, source: ModelSource) -> None:
        is_ours = isinstance(source.model, str)
        self._model, self._sums, self.offers = model, None if is_ours else _sums(model), BACKENDS[name].offers
        for module in model.modules():
            if type(module).__name__ == "Linear4bit":
                # Otherwise some processors repack the weights in the first pass, and later gradients are wrong.
                module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
        device = next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))
        dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
        weights = sum(parameter.nbytes for parameter in model.parameters())
        memory = max(1, int(source.memory * 1e9 / 2)) if source.memory else working_memory(device, weights)
        self._executor, self.notes = checked_executor(model, memory)
        self.architecture = self._executor.adapter.architecture
        self.tokenizer = tokenizer
        self.device = ", ".join(
            dict.fromkeys(str(weight.device) for weight in model.parameters() if not weight.is_meta)
        )
        self.epsilon = torch.finfo(dtype).eps
        idle = unused_gpu(device)
        if idle:
            self.notes.append(idle)
        precision = str(dtype).removeprefix("torch.")
        quantization = quantization_of(model)
        if quantization:
            self.stamp = Stamp(name, f"{quantization} in {precision}", "screening", _fingerprint(model))
        else:
            self.stamp = Stamp(name, precision, "full", _fingerprint(model))

    def run(self, plan: Plan, progress: PlanProgress = unwatched) -> list[Array]:
        return self._executor.run(plan, progress)

    def weights(self, wanted: Weights) -> Array:
        return read_weights(self._executor.adapter, wanted)

    def attribute(self, request: GraphRequest) -> Attributions:
        return attribute(self._executor.adapter, request)

    def is_intact(self) -> bool:
        return self._sums is None or _sums(self._model) == self._sums


def open_local(source: ModelSource, name: str) -> Local:
    if isinstance(source.model, str):
        return Local(name, *open_checkpoint(source, four_bit=name == "local-4bit"), source)
    model, tokenizer = from_memory(source.model, source.tokenizer)
    if name == "local-4bit" and not quantization_of(model):
        raise GlassboxError(
            "bad_model", "A model in memory is never quantized. Name its checkpoint, or use local-full."
        )
    return Local(name, model, tokenizer, source)


def _sums(model: nn.Module) -> bytes:
    """Sum the weights. That is far quicker than a hash, and enough to notice that their owner has changed them."""
    sums = [weight.detach().sum(-1).float().cpu().reshape(-1) for weight in model.parameters() if not weight.is_meta]
    return hashlib.sha256(torch.cat([torch.empty(0), *sums]).numpy().data).digest()


def _fingerprint(model: nn.Module) -> str:
    """Hash every weight. Names are left out, since they change between versions of transformers."""
    digests = {}
    for module in model.modules():
        parameters = list(module.parameters(recurse=False))
        if parameters:
            with align_module_device(module):  # Fetches weights that a device map has left on the disk.
                for key, weight in zip(parameters, module.parameters(recurse=False), strict=True):
                    data = weight.detach().contiguous().cpu().reshape(-1).view(torch.uint8).numpy().data
                    digests[key] = hashlib.sha256(data).digest()
    return hashlib.sha256(b"".join(digests.values())).hexdigest()[:16]
