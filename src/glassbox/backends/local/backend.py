"""Opens a checkpoint, or a model in memory, as a backend."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from importlib.metadata import version

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from glassbox.backends.devices import unused_gpu, working_memory
from glassbox.backends.hooked.linear import attribute
from glassbox.backends.hooked.load import checked_executor
from glassbox.backends.hooked.tolerant import TolerantExecutor
from glassbox.backends.hooked.weights import read_weights
from glassbox.backends.local.checkpoints import Loaded, open_checkpoint
from glassbox.backends.local.in_memory import from_memory
from glassbox.backends.protocol import HOOKED, ModelSource, Stamp
from glassbox.backends.registry import BACKENDS
from glassbox.backends.tokenizers import end_ids
from glassbox.core.errors import GlassboxError
from glassbox.core.graph import Attributions, GraphRequest
from glassbox.core.plan import Arithmetic, Array, Plan, Weights
from glassbox.core.progress import PlanProgress, Progress, unwatched


class Local:
    def __init__(self, name: str, loaded: Loaded, source: ModelSource, progress: Progress) -> None:
        self._model = model = loaded.model
        self._sums = None if isinstance(source.model, str) else _sums(model)
        self._hooks = _hooks(model)
        self.offers, self.tokenizer, self.remark = BACKENDS[name].offers, loaded.tokenizer, loaded.remark
        if self.tokenizer.has_text:
            self.tokenizer.ends |= end_ids(getattr(model, "generation_config", None))
        for module in model.modules():
            if type(module).__name__ == "Linear4bit":
                # Otherwise some processors repack the weights in the first pass, and later gradients are wrong.
                module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
        devices = list(dict.fromkeys(weight.device for weight in model.parameters() if not weight.is_meta))
        self.device = ", ".join(map(str, devices))
        dtype = next(weight.dtype for weight in model.parameters() if weight.is_floating_point())
        self.epsilon = torch.finfo(dtype).eps
        self.stamp = _stamp(name, loaded, str(dtype).removeprefix("torch."), progress)

        progress("checking the model's sites", 0)
        weights = sum(parameter.nbytes for parameter in model.parameters())
        memory = max(1, int(source.memory * 1e9 / 2)) if source.memory else working_memory(devices, weights)
        self._executor, notes = checked_executor(model, memory)
        self._is_fast = self._executor.fast
        self.architecture = self._executor.adapter.architecture
        self.notes = [*loaded.notes, *notes, *filter(None, [unused_gpu(devices)])]
        progress("checking the model's sites", 1)

    @torch.inference_mode(False)
    def run(self, plan: Plan, progress: PlanProgress = unwatched) -> list[Array]:
        if plan.objective:
            self._require_gradients()
        return (self._executor if plan.arithmetic == "native" else self._tolerant).run(plan, progress)

    @torch.inference_mode(False)
    def arithmetics(self) -> list[Arithmetic]:
        return self._tolerant.arithmetics

    @cached_property
    def _tolerant(self) -> TolerantExecutor:
        return TolerantExecutor(self._executor)

    @torch.inference_mode(False)
    def weights(self, wanted: Weights) -> Array:
        return read_weights(self._executor.adapter, wanted)

    @torch.inference_mode(False)
    def attribute(self, request: GraphRequest) -> Attributions:
        self._require_gradients()
        return attribute(self._executor.adapter, request)

    def is_intact(self) -> bool:
        if self._sums is None:
            return True
        self._follow_hooks()
        return _sums(self._model) == self._sums

    def _follow_hooks(self) -> None:
        """The shortcuts were checked under the hooks of that time, and no cached run outlasts any others."""
        have_changed = _hooks(self._model) != self._hooks
        if have_changed or HOOKED in self.notes:
            self._executor.cache.clear()
            self._executor.fast = self._is_fast and not have_changed
            vars(self).pop("_tolerant", None)
            self.notes = [note for note in self.notes if note != HOOKED] + ([HOOKED] if have_changed else [])

    def _require_gradients(self) -> None:
        if any(weight.is_inference() for weight in self._model.parameters()):
            raise GlassboxError(
                "unsupported", "This model was made under inference_mode, so it has no gradients. Make it outside."
            )


@torch.inference_mode(False)
def open_local(source: ModelSource, name: str, progress: Progress) -> Local:
    if isinstance(source.model, str):
        return Local(name, open_checkpoint(source, name == "local-4bit", progress), source, progress)
    loaded = from_memory(source.model, source.tokenizer)
    if name == "local-4bit" and not loaded.quantization:
        raise GlassboxError(
            "bad_model", "A model in memory is never quantized. Name its checkpoint, or use local-full."
        )
    return Local(name, loaded, source, progress)


def _stamp(name: str, loaded: Loaded, precision: str, progress: Progress) -> Stamp:
    libraries = ["transformers", "bitsandbytes"] if name == "local-4bit" else ["transformers"]
    # A device may round in its own way as it quantizes, and what stays on the CPU may not be quantized at all.
    held_as = [(str(weight.dtype), weight.device.type) for weight in loaded.model.parameters()]
    fingerprint = loaded.files.fingerprint(
        partial(_hashed, loaded.model, progress), [*map(version, libraries)], held_as
    )
    if loaded.quantization:
        return Stamp(name, f"{loaded.quantization.name} in {precision}", "screening", fingerprint)
    return Stamp(name, precision, "full", fingerprint)


def _sums(model: nn.Module) -> bytes:
    """Sum the weights. That is far quicker than a hash, and enough to notice that their owner has changed them."""
    sums = [weight.detach().sum(-1).float().cpu().reshape(-1) for weight in model.parameters() if not weight.is_meta]
    return hashlib.sha256(torch.cat([torch.empty(0), *sums]).numpy().data).digest()


def _hooks(model: nn.Module) -> set[int]:
    """Identify the owner's hooks. transformers adds some of its own when it is first asked for hidden states."""
    return {
        number
        for module in model.modules()
        for hooks in (module._forward_hooks, module._forward_pre_hooks)
        for number, hook in hooks.items()
        if not str(getattr(hook, "__module__", "")).startswith("transformers.")
    }


def _hashed(model: nn.Module, progress: Progress) -> str:
    """Hash every weight. Names are left out, since they change between versions of transformers."""
    digests: dict[Tensor, bytes] = {}
    weights = list(model.parameters())
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        present = [weight for weight in weights if not weight.is_meta]
        for weight, digest in zip(present, pool.map(_digest, present), strict=True):
            digests[weight] = digest
            progress("taking the weights' fingerprint", len(digests) / len(weights))
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if any(weight.is_meta for weight in own):
            with align_module_device(module):  # This fetches weights that a device map has left on the disk.
                digests |= zip(own, map(_digest, module.parameters(recurse=False)), strict=True)
    return hashlib.sha256(b"".join(digests[weight] for weight in weights)).hexdigest()[:16]


def _digest(weight: Tensor) -> bytes:
    return hashlib.sha256(weight.detach().contiguous().cpu().reshape(-1).view(torch.uint8).numpy().data).digest()
