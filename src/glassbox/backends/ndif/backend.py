"""The `ndif` backend: opens a remotely hosted model, inside a worker process.

nnsight is imported only there, since importing it interferes with anyio.
"""

import hashlib
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from glassbox.backends.hooked import families
from glassbox.backends.hooked.adapter import ModelAdapter
from glassbox.backends.identity import Identity
from glassbox.backends.local.checkpoints import open_tokenizer
from glassbox.backends.local.digests import config_digest
from glassbox.backends.local.hub import refusal
from glassbox.backends.local.quantization import quantization_of
from glassbox.backends.ndif.service import MAIN, Service, key_settings, revision_of
from glassbox.backends.portable.backend import PortableBackend
from glassbox.backends.protocol import ModelSource, Stamp
from glassbox.backends.reads import Data
from glassbox.backends.tokenizers import HubTokenizer, end_ids, tokenizer_digest
from glassbox.core.architecture import HookPoint, Kind
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Plan
from glassbox.core.progress import PlanProgress, unwatched

_FLOATS = ("float32", "float16", "bfloat16")
_PASS_TOKENS = 1024
_JOB_TOKENS = range(2**10, 2**18)
_JOB_SECONDS = 20
"""Jobs grow or shrink towards this: long enough to be worth their wait, and far below a server's limit."""


class Ndif(PortableBackend):
    def __init__(self, source: ModelSource) -> None:
        os.environ["NNSIGHT_CONFIG"] = str(Path(__file__).with_name("nnsight.yaml"))
        os.environ.pop("NNSIGHT_DEBUG", None)
        from glassbox.backends.ndif.queue import Queue

        service = Service.required()
        deployment = service.deployment(str(source.model), source.revision)
        revision = revision_of(deployment)
        self.remark = f"at the revision {revision}"
        model, key = self._weightless(deployment)
        adapter = weightless_adapter(model._module)
        wiring = wiring_of(adapter)
        self._queue = Queue(service, model, key, wiring, source.timeout)

        # A cold model has no precision yet, and NDIF's default is bfloat16.
        stated = str(deployment.get("dtype") or "bfloat16").removeprefix("torch.")
        quantization = quantization_of(model._module.config)
        quantized = quantization.name if quantization else stated if stated not in _FLOATS else None
        dtype = stated if stated in _FLOATS else "bfloat16"
        precision = f"{quantized} in {dtype}" if quantized else dtype
        settings = {"configuration": config_digest(model._module.config), "tokenizer": tokenizer_digest(self.tokenizer)}
        self.identity = Identity(hashlib.sha256(f"{key} {precision}".encode()).hexdigest()[:16], settings)
        self.stamp = Stamp("ndif", precision, "screening" if quantized else "full", self.identity.fingerprint)
        self.device = "remote"
        withdrawn: dict[Kind, str] = {}
        if any(("mlp_in", point.layer) not in wiring["hooks"] for point in adapter.architecture.points("mlp_in")):
            withdrawn["mlp_in"] = "its MLP shares its norm with attention, which only local-full can tell apart"
        if any(hasattr(block.module, name) for block in adapter.blocks for name in families.CARRY):
            reason = "its blocks scale the residual stream by weights that NDIF does not show"
            withdrawn |= dict.fromkeys(("attn", "mlp", "head", "neuron", "mlp_in"), reason)
        architecture = replace(adapter.architecture, withdrawn=withdrawn)
        super().__init__(architecture, getattr(torch, dtype), self._submit, 4 * _JOB_TOKENS.start, resumes=False)
        self.check(source)
        if revision != (source.revision or MAIN):
            self.notes.append(f"NDIF hosts this model only at the revision {revision}.")
        account = service.account()
        if "dtype" not in deployment and service.deployment(deployment["repo_id"], revision).get("dtype"):
            self.__init__(source)  # type: ignore[misc]  # The check has woken it, so now its precision is known.
        elif account["recognised"] and "trusted" not in account["tags"]:  # A cluster without keys trusts everyone.
            self.offers -= {"gradients"}
            self.notes.append("NDIF gives gradients only to trusted keys, so use exact patching.")

    def run(self, plan: Plan, progress: PlanProgress = unwatched) -> list[Array]:
        if plan.imposes_patterns and self.architecture.has_sinks:
            raise GlassboxError("unsupported", "ndif cannot replace attention that has sinks. Use local-full.")
        return super().run(plan, progress)

    def _weightless(self, deployment: Data) -> tuple[Any, str]:
        """Return the model's modules without their weights, and its key on the server."""
        from nnsight import TransformersModel

        name, settings = deployment["repo_id"], key_settings(deployment)
        revision = None if revision_of(deployment) == MAIN else revision_of(deployment)
        try:
            self.tokenizer = open_tokenizer(name, revision=revision)
            assert isinstance(self.tokenizer, HubTokenizer)
            with suppress(OSError):  # Not every repository has one.
                self.tokenizer.ends |= end_ids(
                    transformers.GenerationConfig.from_pretrained(name, revision=revision or MAIN)
                )
            options = {"tokenizer": self.tokenizer.inner, "task": "text-generation"}
            if settings.get("task") == "image-text-to-text":
                # nnsight would load the processor for images too, which text has no use for.
                config = transformers.AutoConfig.from_pretrained(name, revision=revision)
                with torch.device("meta"):
                    module = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
                return TransformersModel(module, device="meta", **options), deployment["model_key"]
            model = TransformersModel(name, revision=revision, attn_implementation="eager", **options)
            return model, deployment.get("model_key") or model.to_model_key()
        except (OSError, ValueError) as error:
            raise refusal(name, error) from None

    def _submit(self, job: Data, progress: PlanProgress) -> list[torch.Tensor]:
        try:
            results = self._queue.submit(job, progress)
        except GlassboxError as error:
            if error.code in ("timeout", "out_of_memory"):
                self.executor.tokens = _JOB_TOKENS.start
            raise
        size = len(job["variants"]) * len(job["rows"]) * job["longest"] if "rows" in job else 0
        if size > self.executor.tokens // 2:
            wanted = int(size * min(4, _JOB_SECONDS / max(1, self._queue.seconds)))
            self.executor.tokens = min(max(wanted, _JOB_TOKENS.start), _JOB_TOKENS.stop)
        return results


def weightless_adapter(model: torch.nn.Module) -> ModelAdapter:
    """Adapt a model for its shapes alone. torch knows those of a mixture of experts in bfloat16 alone."""
    return ModelAdapter(model.to("meta", torch.bfloat16))


def wiring_of(adapter: ModelAdapter) -> Data:
    """Describe each hook point by its order in the pass, its module's path, a side of that module, and a scale."""
    paths = {module: path for path, module in adapter.model.named_modules()}
    hooks: dict[tuple[str, int], tuple[int, str, str, float]] = {}
    writers = {}

    def hook(kind: str, layer: int, module: torch.nn.Module | None, side: str, scale: float = 1) -> None:
        if module is not None:
            hooks[kind, layer] = len(hooks), paths[module], side, scale

    for layer, block in enumerate(adapter.blocks):
        attention, mlp = block.attention, block.mlp
        hook("resid", layer, block.module, "input")
        hook("imposed", layer, attention.module, "inputs")
        hook("head", layer, attention.out, "input")
        if attention.post:
            hook("pattern", layer, attention.module, "output")
        hook("attn", layer, attention.last, "output", attention.multiplier)
        if not attention.post:
            hook("pattern", layer, attention.module, "output")
        if mlp:
            hook("mlp_in", layer, None if mlp.pre and mlp.pre is attention.pre else mlp.pre or mlp.module, "input")
            hook("neuron", layer, mlp.out, "input")
            hook("mlp", layer, mlp.last, "output", mlp.multiplier)
    hook("resid", len(adapter.blocks), adapter.blocks[-1].module, "output")
    for point in adapter.architecture.points("head", "neuron"):
        sublayer = adapter.sublayer(HookPoint(*point))
        writers[tuple(point)] = paths[sublayer.out], paths.get(sublayer.post), sublayer.multiplier
    return {
        "hooks": hooks,
        "writers": writers,
        "heads": [layer.n_heads for layer in adapter.architecture.layers],
        "norm": paths.get(adapter.final_norm),
        "head": paths[adapter.head],
        "logit_scale": adapter.logit_scale,
        "soft_cap": adapter.architecture.soft_cap,
        "tokens": _PASS_TOKENS,
    }
