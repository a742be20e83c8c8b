"""Computes the parts of a torch model's identity: its weights, configuration, buffers and active adapters."""

import hashlib
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from glassbox.backends.identity import digest
from glassbox.core.progress import Progress

_NOT_FUNCTIONAL = re.compile(
    r"_.*|.*(dropout|pdrop|layerdrop|loss_coef|_token_id).*|(initializer|summary)_.*|"
    r"output_(attentions|hidden_states|router_logits)|"
    r"architectures|auto_map|(torch_)?dtype|gradient_checkpointing|id2label|label2id|problem_type|return_dict|"
    r"(max|min)_(length|new_tokens)|do_sample|num_beams|repetition_penalty|temperature|top_p|"
    r"quantization_config|task_specific_params|tie_word_embeddings|transformers_version|use_cache"
)
"""Settings that concern training, generation or bookkeeping, or that the weights' digest already covers."""


def weights_digest(model: nn.Module, progress: Progress) -> str:
    """Hash every weight. Names are left out, since they change between versions of transformers."""
    digests: dict[Tensor, bytes] = {}
    weights = list(model.parameters())
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        present = [weight for weight in weights if not weight.is_meta]
        for weight, hashed in zip(present, pool.map(_hashed, present), strict=True):
            digests[weight] = hashed
            progress("taking the weights' fingerprint", len(digests) / len(weights))
    for module in model.modules():
        own = list(module.parameters(recurse=False))
        if any(weight.is_meta for weight in own):
            with align_module_device(module):  # This fetches weights that a device map has left on the disk.
                digests |= zip(own, map(_hashed, module.parameters(recurse=False)), strict=True)
    return hashlib.sha256(b"".join(digests[weight] for weight in weights)).hexdigest()[:16]


def weight_sums(model: nn.Module) -> str:
    """Sum each weight tensor. This is far faster than a hash, and enough to notice that the user changed them."""
    sums = [weight.detach().sum(-1).float().cpu().reshape(-1) for weight in model.parameters() if not weight.is_meta]
    return _hashed(torch.cat([torch.empty(0), *sums])).hex()


def settings_digests(model: nn.Module) -> dict[str, str]:
    return {
        "configuration": config_digest(model.config),
        "buffers": digest(list(dict.fromkeys(_hashed(buffer).hex() for buffer in _buffers(model)))),
        "adapters": digest(list(_adapter_states(model))),
    }


def config_digest(config: Any) -> str:
    """Hash the settings that differ from their defaults, so that one which transformers adds later changes nothing."""
    config, defaults = config.get_text_config(), {}
    with suppress(TypeError, ValueError):  # A few classes have no defaults.
        defaults = type(config)().to_dict()
    settings = {name: value for name, value in config.to_dict().items() if value != defaults.get(name)}
    return digest([config.model_type, {k: v for k, v in settings.items() if not _NOT_FUNCTIONAL.fullmatch(k)}])


def _buffers(model: nn.Module) -> Iterator[Tensor]:
    """Yield the buffers that a checkpoint stores, and the small ones that are computed at load, such as RoPE's."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            # A dynamic RoPE overwrites its frequencies as it runs, and keeps the original ones beside them.
            is_scratch = name.endswith("inv_freq") and "original" not in name and _has_dynamic_rope(module)
            if buffer.is_meta or buffer.dtype == torch.bool or is_scratch:
                continue
            if name not in module._non_persistent_buffers_set:
                yield buffer
            elif buffer.is_floating_point() and buffer.ndim <= 1:
                yield buffer.bfloat16()  # Its last digits depend on the machine.
        if (state := getattr(getattr(module, "weight", None), "quant_state", None)) is not None:
            yield state.absmax


def _has_dynamic_rope(module: nn.Module) -> bool:
    return bool(re.search("dynamic|longrope", str(getattr(module, "rope_type", ""))))


def _adapter_states(model: nn.Module) -> Iterator[object]:
    """Describe each module that peft has adapted: which of its adapters are active, and how strongly."""
    for module in model.modules():
        if isinstance(getattr(module, "disable_adapters", None), bool):
            active: Any = [] if module.disable_adapters else module.active_adapters
            scaling = getattr(module, "scaling", None)
            # An adapter counts by its place, since a saved copy of it loads under another name.
            holders = [each for each in module.children() if isinstance(each, nn.ModuleDict | nn.ParameterDict)]
            names = list(dict.fromkeys(name for holder in holders for name in holder))
            scales = scaling if isinstance(scaling, dict) else {}
            yield [(names.index(name), scales.get(name)) for name in active if name in names]


def _hashed(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.detach().contiguous().cpu().reshape(-1).view(torch.uint8).numpy().data).digest()
