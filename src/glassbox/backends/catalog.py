"""Lists the models that are already on this machine. It reads their configuration files, and contacts nothing."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from glassbox.backends.gguf.files import described
from glassbox.core.schema import Json
from glassbox.core.trust import user_path

SUGGESTIONS = {
    "gpt2": "124M parameters; the model that most published circuits were found in",
    "distilbert/distilgpt2": "82M; GPT-2 distilled to six layers",
    "EleutherAI/pythia-70m": "70M; GPT-NeoX, with checkpoints from its training",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "135M; a Llama with a chat template",
    "openai-community/gpt2-medium": "355M; the next size of GPT-2",
}
_CAUSAL_CLASSES = ("CausalLM", "LMHeadModel")
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "*.pt", "*.pth")


def local_models(folder: Path) -> list[Json]:
    """List language models in the Hugging Face cache, in `folder` down to two levels, and in `$GLASSBOX_GGUF_DIR`."""
    from huggingface_hub.constants import HF_HUB_CACHE

    models = {}
    for config in sorted(Path(HF_HUB_CACHE).glob("models--*/snapshots/*/config.json")):
        name = config.parents[2].name.removeprefix("models--").replace("--", "/")
        details = _describe(config)
        if details:
            models[name] = {"model": name, "where": "cache", **details}
    for config in _configs_under(folder):
        details = _describe(config)
        if details:
            models[str(config.parent)] = {"model": str(config.parent), "where": "folder", **details}
    files = [file for depth in range(3) for file in sorted(folder.glob(f"{'[!.]*/' * depth}*.gguf"))]
    collection = os.environ.get("GLASSBOX_GGUF_DIR")
    if collection:
        files += sorted(user_path(collection).rglob("*.gguf"))
    return [*models.values(), *described([*files, *sorted(Path(HF_HUB_CACHE).glob("models--*/snapshots/*/*.gguf"))])]


def _configs_under(folder: Path) -> Iterator[Path]:
    for pattern in ("config.json", "[!.]*/config.json", "[!.]*/[!.]*/config.json"):
        yield from sorted(folder.glob(pattern))


def _describe(path: Path) -> Json | None:
    try:
        config = json.loads(path.read_text(encoding="utf-8"))
        causal = {"text_config", "n_layers"} & config.keys() or config["architectures"][0].endswith(_CAUSAL_CLASSES)
        weights = next(filter(None, (list(path.parent.glob(pattern)) for pattern in _WEIGHTS)), [])
        size = sum(file.stat().st_size for file in weights)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None  # Many other programs call a file config.json.
    return (
        {"family": config.get("model_type", "research"), "megabytes": round(size / 1e6)} if causal and weights else None
    )
