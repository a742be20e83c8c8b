"""Loads a model and its tokenizer from a folder or the Hugging Face Hub.

Remote code runs only if the user trusts it.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import dispatch_model
from accelerate.hooks import remove_hook_from_module
from torch import nn
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from glassbox.backends.devices import choose_devices
from glassbox.backends.file_states import WeightFiles
from glassbox.backends.hooked.adapter import blocks_of
from glassbox.backends.local.hub import download_weights, file_of, json_at, refusal, reporting_to
from glassbox.backends.local.placement import Skeleton, auto_class, place, plain_linears
from glassbox.backends.local.quantization import NF4, Quantization
from glassbox.backends.local.research import research_model
from glassbox.backends.local.state_dicts import StateDict, research_state_dict
from glassbox.backends.protocol import ModelSource
from glassbox.backends.registry import require_extra
from glassbox.backends.tokenizers import HubTokenizer, NumberTokenizer
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.progress import Progress
from glassbox.core.schema import Json
from glassbox.core.tokenizer import Tokenizer
from glassbox.core.trust import trusts_checkpoints

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
_MISTRAL_FAMILY = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")
_TEKKEN_TOKENS = 2**17
"""The size of the vocabulary of Tekken, the tokenizer whose published files split some texts wrongly."""


@dataclass(frozen=True)
class Loaded:
    model: nn.Module
    tokenizer: Tokenizer
    quantization: Quantization | None = None
    files: WeightFiles = field(default_factory=lambda: WeightFiles([]))
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class _Repository:
    name: str
    revision: str | None
    folder: Path


def open_checkpoint(source: ModelSource, four_bit: bool, progress: Progress) -> Loaded:
    name = str(source.model)
    devices = choose_devices(source.device)
    if Path(name).suffix.lower() == ".gguf":
        raise GlassboxError("bad_model", f"'{name}' is a GGUF file. Set backend to local-gguf.")
    cancellations: list[Exception] = []

    def watched(label: str, done: float) -> None:
        try:
            progress(label, done)
        except Exception as error:
            cancellations.append(error)
            raise

    try:
        with reporting_to(watched) as warnings:
            state = research_state_dict(name, source.revision)
            if state and four_bit:
                raise GlassboxError("unsupported", "A research model cannot be loaded in 4 bits. Use local-full.")
            loaded = _research(state, source, devices[0]) if state else _pretrained(source, four_bit, watched)
        return replace(loaded, notes=(*loaded.notes, *(f"transformers warns: {text}" for text in warnings)))
    except GlassboxError:
        raise
    except Exception as error:  # transformers has no error type of its own, and lets every library's through.
        if cancellations:
            raise
        raise refusal(name, error) from None


def open_tokenizer(name: str, borrowed: str | None = None, revision: str | None = None) -> Tokenizer:
    """Load a tokenizer. A folder without a tokenizer's files uses the `borrowed` one, or none."""
    if Path(name).is_dir() and not any((Path(name) / file).exists() for file in _TOKENIZER_FILES):
        return open_tokenizer(borrowed) if borrowed else NumberTokenizer()
    load = partial(
        transformers.AutoTokenizer.from_pretrained, name, revision=revision, trust_remote_code=trusts_checkpoints()
    )
    tokenizer = load()
    if _needs_mistrals_fix(tokenizer, name, revision):
        tokenizer = load(fix_mistral_regex=True)
    may_have_processor = Path(name).is_dir() or tokenizer.init_kwargs.get("processor_class")
    if may_have_processor and not tokenizer.chat_template:  # A vision-language model may keep it there.
        tokenizer.chat_template = json_at(file_of(name, "chat_template.json", revision)).get("chat_template")
    return HubTokenizer(tokenizer)


def _needs_mistrals_fix(tokenizer: Any, name: str, revision: str | None) -> bool:
    """Return whether the tokenizer needs Mistral's regex fix. transformers flags suspects by model family alone."""
    mark = getattr(getattr(tokenizer, "backend_tokenizer", None), "fix_mistral_regex", None)
    is_suspect = mark is False and "fix_mistral_regex" not in tokenizer.init_kwargs
    if not is_suspect or json_at(file_of(name, "config.json", revision)).get("model_type") not in _MISTRAL_FAMILY:
        return False
    if tokenizer.vocab_size != _TEKKEN_TOKENS:
        raise GlassboxError(
            "bad_model",
            f"The tokenizer of '{name}' may have the incorrect pattern of some Mistral releases. In its "
            'tokenizer_config.json, set "fix_mistral_regex" to true if it is Mistral\'s own, and otherwise to false.',
        )
    return True


def require_adapter_in_modules(configs: Iterable[Json]) -> None:
    """Refuse an adapter that acts through peft's wrapper, since the lab runs the model's own modules."""
    if any(config.get("num_virtual_tokens") or config.get("alora_invocation_tokens") for config in configs):
        raise GlassboxError(
            "unsupported",
            "This adapter adds virtual tokens or acts only after certain tokens, which the lab would leave out. Use "
            "the base model, or an adapter of the weights, such as LoRA.",
        )


def _research(state: StateDict, source: ModelSource, device: str) -> Loaded:
    dtype = torch.float32 if source.precision == "auto" else getattr(torch, source.precision)
    model = research_model(state.config, state.weights).to(device, dtype)
    return Loaded(model, open_tokenizer(str(state.path.parent), state.config.get("tokenizer_name")))


def _pretrained(source: ModelSource, four_bit: bool, progress: Progress) -> Loaded:
    name = str(source.model)
    repositories = list(_repositories(name, source.revision))
    base = repositories[-1]
    config = transformers.AutoConfig.from_pretrained(
        base.name, revision=base.revision, trust_remote_code=trusts_checkpoints()
    )
    skeleton = Skeleton(config)
    placement = place(skeleton, source, four_bit)
    if not Path(base.name).is_dir():
        download_weights(base.name, base.revision, progress)
    files = WeightFiles(repository.folder for repository in repositories)

    dtype, device_map = getattr(torch, placement.precision), skeleton.device_map(placement.layout)
    is_partly_on_cpu = len(device_map) > 1 and "cpu" in device_map.values()
    quantization = skeleton.quantization or (NF4 if four_bit else None)
    options = _quantizing(skeleton.quantization, four_bit, dtype, is_partly_on_cpu)
    if is_partly_on_cpu and _is_packed_by_bitsandbytes(config):
        if "cpu" in placement.layout.of_layers:
            raise GlassboxError(
                "bad_argument",
                "A checkpoint that bitsandbytes has quantized cannot have some layers on the CPU and others on a GPU. "
                "Put only its embedding there, or use the device cpu.",
            )
        config.quantization_config["llm_int8_enable_fp32_cpu_offload"] = True
        options["config"] = config
    with plain_linears(config) if four_bit else nullcontext():
        loaded: Any = auto_class(config).from_pretrained(
            name,
            revision=source.revision,
            trust_remote_code=trusts_checkpoints(),
            weights_only=not trusts_checkpoints(),
            dtype=dtype,
            device_map=device_map,
            output_loading_info=True,
            **options,
        )
    model, loading = loaded
    missing = sorted(loading["missing_keys"])
    if missing:
        raise GlassboxError(
            "bad_model", f"'{name}' lacks weights, which would be random: {listed(missing, 3)}. Use a whole checkpoint."
        )
    if quantization is NF4 and not any(type(module).__name__ == "Linear4bit" for module in model.modules()):
        raise GlassboxError("unsupported", f"bitsandbytes has quantized no layer of '{name}'. Use local-full.")
    if is_partly_on_cpu:
        _compute_where_placed(model, device_map)
    if quantization and quantization.bits is None:
        for weight in model.parameters():  # They are expanded to bfloat16, whatever was asked for.
            weight.data = weight.data.to(dtype)

    notes = _unused_weights(name, model, loading["unexpected_keys"])
    if source.precision == "auto" and placement.precision != "float32":
        notes.append(f"It runs in {placement.precision}, the checkpoint's own precision, since float32 does not fit.")
    tokenizer = open_tokenizer(name, base.name if base.name != name else None, source.revision)
    return Loaded(model.eval().requires_grad_(False), tokenizer, quantization, files, tuple(notes))


def _is_packed_by_bitsandbytes(config: Any) -> bool:
    settings = getattr(config, "quantization_config", None) or {}
    return bool(settings.get("load_in_4bit") or settings.get("load_in_8bit"))


def _unused_weights(name: str, model: Any, keys: Iterable[str]) -> list[str]:
    """Raise if the blocks have weights that the configuration does not use.

    Return a note about any other unused weights.
    """
    first_block = blocks_of(model)[0]
    path = next(path for path, module in model.named_modules() if module is first_block).removesuffix("0")
    paths = path, path.removeprefix(f"{model.base_model_prefix}.")
    # Older checkpoints also hold masks and RoPE's frequencies, which are computed now.
    unused = sorted(key for key in keys if not re.search(r"(attn|attention)\.(masked_)?bias$|inv_freq$", key))
    in_blocks = [key for key in unused if key.startswith(paths) and key.endswith((".weight", ".bias"))]
    has_draft_layers = getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0)
    if in_blocks and not has_draft_layers:
        raise GlassboxError(
            "bad_model",
            f"'{name}' holds weights that its config.json leaves unused: {listed(in_blocks, 3)}. Correct the config, "
            "such as its number of layers. To drop them on purpose, load it with transformers and save it again.",
        )
    return [f"The language model does not use these weights of the checkpoint: {listed(unused, 3)}."] if unused else []


def _repositories(name: str, revision: str | None) -> Iterator[_Repository]:
    """Yield the checkpoint and, if it is a LoRA adapter, its base model."""
    adapter = file_of(name, "adapter_config.json", revision)
    described = adapter or file_of(name, "config.json", revision)
    if described is None:
        raise GlassboxError("bad_model", f"'{name}' has no config.json. Name a whole checkpoint.")
    yield _Repository(name, revision, described.parent)
    if adapter:
        settings = json_at(adapter)
        require_adapter_in_modules([settings])
        require_extra("lora", "peft", "A LoRA adapter")
        yield from _repositories(settings["base_model_name_or_path"], None)


def _quantizing(stored: Quantization | None, four_bit: bool, dtype: torch.dtype, is_partly_on_cpu: bool) -> Json:
    """Return the arguments that quantize the weights as they are read, or expand them."""
    if stored and stored.bits is None:
        kind = FineGrainedFP8Config if stored.name == "fp8" else Mxfp4Config
        return {"quantization_config": kind(dequantize=True)}
    if stored or not four_bit:
        return {}
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_enable_fp32_cpu_offload=is_partly_on_cpu,
    )
    return {"quantization_config": settings}


def _compute_where_placed(model: Any, device_map: Json) -> None:
    """Make the parts on the CPU compute there. By default, accelerate copies them to a GPU on every pass."""
    remove_hook_from_module(model, recurse=True)
    model.tie_weights()
    dispatch_model(model, device_map, main_device="cpu", skip_keys=model._skip_keys_device_placement)
