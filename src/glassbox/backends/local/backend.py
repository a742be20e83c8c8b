"""The backend for a checkpoint or a model in memory, run in this process."""

from functools import cached_property, partial
from importlib.metadata import version

import torch
from torch import Tensor, nn

from glassbox.backends.devices import exact_numerics, unused_gpu, working_memory
from glassbox.backends.hooked.attribution_graph import attribute
from glassbox.backends.hooked.float32 import Float32Executor
from glassbox.backends.hooked.load import checked_executor
from glassbox.backends.hooked.weights import read_weights
from glassbox.backends.identity import Identity
from glassbox.backends.local.checkpoints import Loaded, open_checkpoint
from glassbox.backends.local.digests import settings_digests, weight_sums, weights_digest
from glassbox.backends.local.in_memory import from_memory
from glassbox.backends.protocol import HOOKS_CHANGED, ModelSource, Stamp
from glassbox.backends.registry import BACKENDS
from glassbox.backends.tokenizers import end_ids, tokenizer_digest
from glassbox.core.errors import GlassboxError
from glassbox.core.graph import Attributions, GraphRequest
from glassbox.core.plan import Array, Plan, Weights
from glassbox.core.progress import PlanProgress, Progress, unwatched

_PROBE_TOKENS = 8


class Local:
    remark = ""

    def __init__(self, name: str, loaded: Loaded, source: ModelSource, progress: Progress) -> None:
        self._model = model = loaded.model
        self._hooks = _hooks(model)
        self.offers, self.tokenizer = BACKENDS[name].offers, loaded.tokenizer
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
        self.identity = Identity(_weights_digest(name, loaded, progress), self._settings())
        self.stamp = _stamp(name, loaded, str(dtype).removeprefix("torch."), self.identity)

        progress("checking the model's sites", 0)
        weights = sum(parameter.nbytes for parameter in model.parameters())
        memory = max(1, int(source.memory * 1e9 / 2)) if source.memory else working_memory(devices, weights)
        self._executor, notes = checked_executor(model, memory)
        self._is_fast = self._executor.fast
        self.architecture = self._executor.adapter.architecture
        self.notes = [*loaded.notes, *notes, *filter(None, [unused_gpu(devices)])]
        self._as_handed_over = None if isinstance(source.model, str) else (weight_sums(model), self._probe_logits())
        progress("checking the model's sites", 1)

    @exact_numerics()
    def run(self, plan: Plan, progress: PlanProgress = unwatched) -> list[Array]:
        if plan.objective:
            self._require_gradients()
        return (self._float32 if plan.upcast else self._executor).run(plan, progress)

    def can_upcast(self) -> bool:
        return self._float32.is_applicable

    @cached_property
    def _float32(self) -> Float32Executor:
        return Float32Executor(self._executor)

    @exact_numerics()
    def weights(self, wanted: Weights) -> Array:
        return read_weights(self._executor.adapter, wanted)

    @exact_numerics()
    def attribute(self, request: GraphRequest) -> Attributions:
        self._require_gradients()
        return attribute(self._executor.adapter, request)

    @exact_numerics()
    def changed_parts(self) -> list[str]:
        if self._as_handed_over is None:
            return []
        sums, logits = self._as_handed_over
        now = {"weights": weight_sums(self._model), **self._settings()}
        changed = [part for part, before in {"weights": sums, **self.identity.settings}.items() if now[part] != before]
        if changed:
            return changed
        # An edit of a module, or of what a hook does, shows only in the output.
        hooks = _hooks(self._model)
        tolerance = max(1e-5, self.epsilon) * (logits - logits.mean(-1, keepdim=True)).norm()
        differs = hooks != self._hooks or not (self._probe_logits() - logits).norm() <= tolerance
        if differs and not (hooks or self._hooks):
            return ["modules"]
        self._follow_hooks(have_changed=differs)
        return []

    def _settings(self) -> dict[str, str]:
        return {**settings_digests(self._model), "tokenizer": tokenizer_digest(self.tokenizer)}

    def _probe_logits(self) -> Tensor:
        adapter, architecture = self._executor.adapter, self.architecture
        ids = torch.linspace(0, architecture.d_vocab - 1, min(_PROBE_TOKENS, architecture.n_ctx)).long()
        with torch.no_grad(), adapter.prepared():
            return adapter.forward(ids[None]).logits.float().cpu()

    def _follow_hooks(self, have_changed: bool) -> None:
        """Disable the fast path and clear the cache when the user's hooks change, since a hook may have state."""
        if have_changed or self._hooks or HOOKS_CHANGED in self.notes:
            self._executor.cache.clear()
            self._executor.fast = self._is_fast and not have_changed
            vars(self).pop("_float32", None)
            self.notes = [note for note in self.notes if note != HOOKS_CHANGED] + (
                [HOOKS_CHANGED] if have_changed else []
            )

    def _require_gradients(self) -> None:
        if any(weight.is_inference() for weight in self._model.parameters()):
            raise GlassboxError(
                "unsupported", "This model was made under inference_mode, so it has no gradients. Make it outside."
            )


@exact_numerics()
def open_local(source: ModelSource, name: str, progress: Progress) -> Local:
    if isinstance(source.model, str):
        return Local(name, open_checkpoint(source, name == "local-4bit", progress), source, progress)
    loaded = from_memory(source.model, source.tokenizer)
    if name == "local-4bit" and not loaded.quantization:
        raise GlassboxError(
            "bad_model", "A model in memory is never quantized. Name its checkpoint, or use local-full."
        )
    return Local(name, loaded, source, progress)


def _weights_digest(name: str, loaded: Loaded, progress: Progress) -> str:
    libraries = ["transformers", "bitsandbytes"] if name == "local-4bit" else ["transformers"]
    # A device may round in its own way as it quantizes, and what stays on the CPU may not be quantized at all.
    held_as = [(str(weight.dtype), weight.device.type) for weight in loaded.model.parameters()]
    compute = partial(weights_digest, loaded.model, progress)
    return loaded.files.fingerprint(compute, [*map(version, libraries)], held_as)


def _stamp(name: str, loaded: Loaded, precision: str, identity: Identity) -> Stamp:
    if loaded.quantization:
        return Stamp(name, f"{loaded.quantization.name} in {precision}", "screening", identity.fingerprint)
    return Stamp(name, precision, "full", identity.fingerprint)


def _hooks(model: nn.Module) -> set[int]:
    """Identify the user's hooks, ignoring those that transformers adds when first asked for hidden states."""
    return {
        number
        for module in model.modules()
        for hooks in (module._forward_hooks, module._forward_pre_hooks)
        for number, hook in hooks.items()
        if not str(getattr(hook, "__module__", "")).startswith("transformers.")
    }
