"""Finds a research model's state dict and its settings, on disk or on the Hub."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch
from torch import Tensor

from glassbox.backends.local.hub import file_of, json_at
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.schema import Json
from glassbox.core.trust import trusts_checkpoints

_SUFFIXES = (".safetensors", ".pt", ".pth")
_PUBLISHED_ELSEWHERE: dict[str, Json] = {
    "callummcdougall/attn_only_2l_half": {
        "n_layers": 2,
        "normalization_type": None,
        "shortformer_pos": True,
        "tokenizer_name": "EleutherAI/gpt-neox-20b",
    }
}
"""These repositories have no config.json. ARENA's course states this one's settings."""


@dataclass(frozen=True)
class StateDict:
    path: Path
    weights: Mapping[str, Tensor]
    config: Json


def research_state_dict(name: str, revision: str | None) -> StateDict | None:
    """Return None for a checkpoint of transformers, or an adapter of one."""
    path = Path(name)
    holder = str(path.parent) if path.is_file() else name
    config = json_at(file_of(holder, "config.json", revision))
    if config and ("model_type" in config or "n_layers" not in config):
        if path.is_file():
            raise GlassboxError("bad_model", f"'{name}' is a file. Name its folder.")
        return None
    if not config and not path.is_file() and file_of(holder, "adapter_config.json", revision):
        return None

    file = (
        _one_file(path, name)
        if path.exists()
        else _one_file(_downloaded(name, revision, has_config=bool(config)), name)
    )
    if file.suffix == ".safetensors":
        weights = safetensors.torch.load_file(file)
    else:
        weights = torch.load(file, map_location="cpu", weights_only=not trusts_checkpoints())
    config = config or _PUBLISHED_ELSEWHERE.get(name.lower(), {})
    if config:
        return StateDict(file, weights, config)
    if not isinstance(weights, Mapping) or "blocks.0.attn.W_Q" not in weights:
        raise GlassboxError(
            "bad_model",
            f"'{name}' has no config.json, and is not a state dict in TransformerLens's layout. Put its config.json "
            "beside the weights.",
        )
    raise GlassboxError(
        "bad_model",
        f"'{name}' has no config.json, and its weights cannot show its activation, its norms or where its positions "
        f"enter. Put one beside them, with the values that it was trained with: {json.dumps(_to_fill_in(weights))}.",
    )


def _downloaded(name: str, revision: str | None, has_config: bool) -> Path:
    """Fetch the final weights alone, since such a repository also holds hundreds of checkpoints from training."""
    suffixes = _SUFFIXES if has_config else _SUFFIXES[1:]  # Safetensors without a config are mostly of other kinds.
    for pattern in ("*final", "*"):
        wanted = [pattern + suffix for suffix in suffixes]
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"
        )
        if _files_in(Path(folder)):
            break
    return Path(folder)


def _files_in(folder: Path) -> list[Path]:
    files = sorted(file for file in folder.glob("*") if file.suffix in _SUFFIXES)
    return [file for file in files if file.stem.endswith("final")] or files


def _one_file(path: Path, name: str) -> Path:
    files = [path] if path.is_file() else _files_in(path)
    if len(files) > 1:
        raise GlassboxError(
            "bad_model", f"'{name}' holds {len(files)} state dicts. Name one of {listed(file.name for file in files)}."
        )
    if not files or files[0].suffix not in _SUFFIXES:
        raise GlassboxError(
            "bad_model",
            f"'{name}' holds no model. Name a checkpoint's folder, or a state dict that ends in {listed(_SUFFIXES)}.",
        )
    return files[0]


def _to_fill_in(weights: Mapping[str, Tensor]) -> Json:
    """Return a config with what the weights' names show, and the choices for the rest."""
    config: Json = {"n_layers": sum(name.endswith(".attn.W_Q") for name in weights)}
    if "blocks.0.ln1.w" in weights:
        config["normalization_type"] = "LN" if "blocks.0.ln1.b" in weights else "RMS"
        config["final_rms"] = "ln_final.b" not in weights
    else:
        config["normalization_type"] = "LNPre, RMSPre or null"
    if "blocks.0.mlp.W_in" in weights:
        config["act_fn"] = "solu_ln" if "blocks.0.mlp.ln.w" in weights else "relu, gelu, gelu_new, silu or solu"
    return config | {"shortformer_pos": "true or false", "use_attn_scale": "true or false"}
