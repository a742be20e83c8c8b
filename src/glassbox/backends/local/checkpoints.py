"""Loads a model and its tokenizer from a folder or the Hugging Face Hub. A checkpoint's code runs only if trusted."""

import json
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import nn
from transformers.utils.peft_utils import find_adapter_config_file

from glassbox.backends.devices import choose_devices, is_out_of_memory
from glassbox.backends.local.layout import Layout
from glassbox.backends.local.placement import device_map
from glassbox.backends.local.research import is_research, research_model
from glassbox.backends.protocol import ModelSource
from glassbox.backends.registry import require_extra
from glassbox.backends.tokenizers import HubTokenizer, NumberTokenizer
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.schema import Json, parse
from glassbox.core.tokenizer import Tokenizer
from glassbox.core.trust import trusts_checkpoints

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
_STATE_DICTS = (".safetensors", ".pt", ".pth")


def open_checkpoint(source: ModelSource, four_bit: bool) -> tuple[nn.Module, Tokenizer]:
    name = str(source.model)
    path = Path(name)
    devices = choose_devices(source.device)
    if path.suffix.lower() == ".gguf":
        raise GlassboxError("bad_model", f"'{name}' is a GGUF file. Set backend to local-gguf.")
    folder = path.parent if path.is_file() else path
    try:
        with _quiet():
            config = _json(folder / "config.json")
            if is_research(config):
                if four_bit:
                    raise GlassboxError("unsupported", "A research model cannot be loaded in 4 bits. Use local-full.")
                model = research_model(config, _state_dict(path)).to(devices[0], getattr(torch, source.precision))
            elif path.is_file():
                raise GlassboxError(
                    "bad_model",
                    f"'{name}' is a file. Name its folder, or for a state dict in TransformerLens's layout, put its "
                    "configuration beside it as config.json.",
                )
            else:
                model = _pretrained(source, devices, four_bit)
            borrowed = config.get("tokenizer_name") or _json(folder / "adapter_config.json").get(
                "base_model_name_or_path"
            )
            return model, open_tokenizer(str(folder) if folder.is_dir() else name, borrowed, source.revision)
    except GlassboxError:
        raise
    except Exception as error:  # transformers has no error type of its own, and lets every library's through.
        raise refusal(name, error) from None


def open_tokenizer(name: str, borrowed: str | None = None, revision: str | None = None) -> Tokenizer:
    """Load a tokenizer. A folder without a tokenizer's files uses the `borrowed` one, or none."""
    if Path(name).is_dir() and not any((Path(name) / file).exists() for file in _TOKENIZER_FILES):
        return open_tokenizer(borrowed) if borrowed else NumberTokenizer()
    return HubTokenizer(
        transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trusts_checkpoints())
    )


def _json(path: Path) -> Json:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def quantization_of(model: Any) -> str | None:
    settings = getattr(model.config, "quantization_config", None)
    if settings is None:
        return None
    settings = settings if isinstance(settings, dict) else settings.to_dict()
    method = settings.get("quant_method", "quantized")
    return settings["bnb_4bit_quant_type"] if settings.get("load_in_4bit") else str(getattr(method, "value", method))


def _pretrained(source: ModelSource, devices: list[str], four_bit: bool) -> nn.Module:
    name, dtype = str(source.model), getattr(torch, source.precision)
    options: Json = {"revision": source.revision, "trust_remote_code": trusts_checkpoints()}
    config = _config(name, options)
    is_quantized = getattr(config, "quantization_config", None) is not None
    layout = parse(Layout, source.layout, "layout") if source.layout else None
    options["device_map"] = placed = device_map(config, devices, dtype, four_bit or is_quantized, layout)
    if four_bit and not is_quantized:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            llm_int8_enable_fp32_cpu_offload=len(placed) > 1 and "cpu" in placed.values(),
        )
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, output_loading_info=True, weights_only=not trusts_checkpoints(), **options
    )
    model, loading = loaded
    missing = sorted(loading["missing_keys"])
    if missing:
        raise GlassboxError(
            "bad_model", f"'{name}' lacks weights, which would be random: {listed(missing, 3)}. Use a whole checkpoint."
        )
    return model.eval().requires_grad_(False)


def _config(name: str, options: Json) -> Any:
    """Load a configuration. A LoRA adapter has its base model's."""
    adapter = find_adapter_config_file(name, revision=options["revision"])
    if adapter:
        require_extra("lora", "peft", "A LoRA adapter")
        return _config(_json(Path(adapter))["base_model_name_or_path"], options | {"revision": None})
    return transformers.AutoConfig.from_pretrained(name, **options)


def _state_dict(path: Path) -> dict[str, torch.Tensor]:
    files = [path] if path.is_file() else sorted(file for file in path.iterdir() if file.suffix in _STATE_DICTS)
    if len(files) != 1:
        remedy = f"Name one of {listed(file.name for file in files)}" if files else "Save one as model.safetensors"
        raise GlassboxError("bad_model", f"'{path}' holds {len(files)} state dicts. {remedy}.")
    if files[0].suffix == ".safetensors":
        return safetensors.torch.load_file(files[0])
    return torch.load(files[0], map_location="cpu", weights_only=not trusts_checkpoints())


def refusal(name: str, error: Exception) -> GlassboxError:
    if is_out_of_memory(error):
        return GlassboxError(
            "out_of_memory", f"'{name}' does not fit. Set precision to bfloat16, or use a smaller one."
        )
    if isinstance(error, pickle.UnpicklingError) or "trust_remote_code" in str(error):
        return GlassboxError(
            "unsupported", f"Loading '{name}' would run code that it ships. If you trust it, set GLASSBOX_TRUST_CODE=1."
        )
    cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")
    return GlassboxError(
        "bad_model",
        f"Cannot load '{name}': {cause}. Give a causal language model's hub name or folder; list_models shows some.",
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence transformers. What it would warn of is checked here, and comes back as an error or a note."""
    logging: Any = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
