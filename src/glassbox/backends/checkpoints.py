"""A model and its tokenizer, from a folder or the Hugging Face Hub. No code that a checkpoint ships is run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from torch import nn

from glassbox.backends.devices import is_out_of_memory
from glassbox.backends.research import is_research, research_model
from glassbox.backends.tokenizers import HubTokenizer, NumberTokenizer
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.schema import Json
from glassbox.core.tokenizer import Tokenizer

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")
_STATE_DICTS = (".safetensors", ".pt", ".pth")


def open_checkpoint(name: str, device: torch.device, dtype: torch.dtype) -> tuple[nn.Module, Tokenizer]:
    path = Path(name)
    if path.suffix.lower() == ".gguf":
        raise GlassboxError("bad_model", f"local-full cannot open '{name}'. Name the checkpoint that it was made from.")
    folder = path.parent if path.is_file() else path
    try:
        with _quiet():
            config = _json(folder / "config.json")
            if is_research(config):
                model = research_model(config, _state_dict(path)).to(device, dtype)
            elif path.is_file():
                raise GlassboxError(
                    "bad_model",
                    f"'{name}' is a file. Name its folder, or for a state dict in TransformerLens's layout, put its "
                    "configuration beside it as config.json.",
                )
            else:
                model = _pretrained(name, device, dtype)
            borrowed = config.get("tokenizer_name") or _json(folder / "adapter_config.json").get(
                "base_model_name_or_path"
            )
            return model, open_tokenizer(str(folder) if folder.is_dir() else name, borrowed)
    except GlassboxError:
        raise
    except Exception as error:  # transformers has no error type of its own, and lets every library's through.
        raise _refusal(name, error) from None


def open_tokenizer(name: str, borrowed: str | None = None) -> Tokenizer:
    """A folder without a tokenizer's files uses the `borrowed` one, or none."""
    if Path(name).is_dir() and not any((Path(name) / file).exists() for file in _TOKENIZER_FILES):
        return open_tokenizer(borrowed) if borrowed else NumberTokenizer()
    return HubTokenizer(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False))


def _json(path: Path) -> Json:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _pretrained(name: str, device: torch.device, dtype: torch.dtype) -> nn.Module:
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, device_map=device, trust_remote_code=False, output_loading_info=True
    )
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        raise GlassboxError(
            "bad_model", f"'{name}' lacks weights, which would be random: {listed(missing, 3)}. Use a whole checkpoint."
        )
    return model.eval().requires_grad_(False)


def _state_dict(path: Path) -> dict[str, torch.Tensor]:
    files = [path] if path.is_file() else sorted(file for file in path.iterdir() if file.suffix in _STATE_DICTS)
    if len(files) != 1:
        found = f"Name one of {listed(file.name for file in files)}" if files else "Save one as model.safetensors"
        raise GlassboxError("bad_model", f"'{path}' holds {len(files)} state dicts. {found}.")
    if files[0].suffix == ".safetensors":
        return safetensors.torch.load_file(files[0])
    return torch.load(files[0], map_location="cpu", weights_only=True)


def _refusal(name: str, error: Exception) -> GlassboxError:
    if is_out_of_memory(error):
        return GlassboxError(
            "out_of_memory", f"'{name}' does not fit. Set precision to bfloat16, or use a smaller one."
        )
    cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")
    return GlassboxError(
        "bad_model",
        f"Cannot load '{name}': {cause}. Give a causal language model's hub name or folder; list_models shows some.",
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """What transformers would warn of is checked here, and comes back as an error or a note."""
    logging: Any = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
