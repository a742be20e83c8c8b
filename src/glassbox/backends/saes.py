"""Reads sparse autoencoders from the files of SAELens, sparsify and Gemma Scope, in a folder or on the Hub."""

import json
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from glassbox.backends import sae_registry
from glassbox.backends.devices import exact_numerics
from glassbox.backends.registry import install_command
from glassbox.backends.tensors import SaeFormulas
from glassbox.core.architecture import EMBEDDING
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.plan import Array
from glassbox.core.sae import Norm, Sae, SaeFeatures
from glassbox.core.schema import Json
from glassbox.core.trust import user_path

_NORMS: dict[object, Norm] = {
    **dict.fromkeys(("none", None, False), "none"),
    "constant_norm_rescale": "rescale",
    "layer_norm": "layer_norm",
}
_NUMBERS_AT_ONCE = 2**24


def read_sae(source: str) -> tuple[Sae, str | None]:
    """Return an SAE, and the site that its files name, if any. The SAE's hook point is still to be set."""
    try:
        published = sae_registry.published_sae(source)
        if published is not None:
            return _published(published)
        for name, reader in _READERS.items():
            weights = _find(source, name)
            if weights:
                dictionary, site = reader(weights, source)
                return _checked(dictionary), site
    except GlassboxError as error:
        raise GlassboxError(error.code, f"The SAE '{source}' {error.message}") from None
    except Exception as error:  # Each format's library has errors of its own.
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).strip().partition("\n")[0][:200]
        raise GlassboxError(
            "bad_file", f"Cannot read the SAE '{source}': {cause}. Check it, or fetch it again.{_hint(source)}"
        ) from None
    raise GlassboxError(
        "bad_file",
        f"'{source}' holds none of {listed(_READERS)}. Name the SAE's folder, or OWNER/REPOSITORY/FOLDER on the Hub."
        + _hint(source),
    )


def _hint(source: str) -> str:
    if sae_registry.is_installed() or user_path(source).exists():
        return ""
    return f" For any SAE of sae-lens's registry, as RELEASE/ID, run {install_command('sae')}."


def _published(theirs: Any) -> tuple[Sae, str | None]:
    dictionary, site = _of_sae_lens(theirs.cfg.to_dict(), theirs.state_dict())
    sae_registry.require_same_function(_checked(dictionary), theirs)
    return dictionary, site


def feature_values(features: SaeFeatures, x: Array) -> Array:
    """Return the chosen features' activations, as `[..., chosen]`."""
    return _in_strips(features, x, SaeFormulas.values)


def feature_writes(features: SaeFeatures, x: Array) -> Array:
    """Return what the chosen features write together, as `[..., d_model]`."""
    return _in_strips(features, x, SaeFormulas.written)


@exact_numerics()
def _in_strips(features: SaeFeatures, x: Array, method: Callable[[SaeFormulas, torch.Tensor], torch.Tensor]) -> Array:
    coder, tokens = SaeFormulas(features.data(), "cpu"), torch.tensor(x).flatten(0, -2)
    strips = tokens.split(max(1, _NUMBERS_AT_ONCE // features.sae.size))
    return torch.cat([method(coder, strip) for strip in strips]).numpy().reshape(*x.shape[:-1], -1)


def _find(source: str, name: str) -> Path | None:
    path = user_path(source)
    if path.exists() or path.is_absolute() or source.startswith("."):
        file = path if path.is_file() else path / name
        return file if file.is_file() and (file.name == name or file.suffix == Path(name).suffix == ".npz") else None
    parts = source.strip("/").split("/")
    try:
        return Path(hf_hub_download("/".join(parts[:2]), "/".join([*parts[2:], name])))
    except EntryNotFoundError:
        return None


def _config(weights: Path, source: str) -> Json:
    path = weights.with_name("cfg.json") if user_path(source).exists() else _find(source, "cfg.json")
    if not (path and path.is_file()):
        raise GlassboxError("bad_file", "has no cfg.json. Put it beside the weights.")
    return dict(json.loads(path.read_bytes()))


def _sae_lens(path: Path, source: str) -> tuple[Sae, str | None]:
    return _of_sae_lens(_config(path, source), safetensors.torch.load_file(path))


def _of_sae_lens(config: Json, weights: Mapping[str, torch.Tensor]) -> tuple[Sae, str | None]:
    config |= config.get("metadata") or {}
    state = {name: tensor.double() for name, tensor in weights.items()}
    # Before version 6, a top-k SAE called itself standard.
    activation = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    kind = "topk" if activation == "topk" else config.get("architecture", "standard")
    if kind not in ("standard", "jumprelu", "topk", "gated") or activation not in ("relu", "topk"):
        raise _unsupported(f"is {kind}, with {activation}")
    if config.get("is_transcoder") or config.get("hook_name_out") or state.keys() & {"W_skip", "b_dec_out"}:
        raise _unsupported("is a transcoder")
    norm = config.get("normalize_activations")
    if norm not in _NORMS:
        raise GlassboxError("unsupported", f"expects a scale that it does not hold ({norm}). Fold it in, with SAELens.")
    if any((tensor != 1).any() for name, tensor in state.items() if name.endswith("scaling_factor")):
        raise _unsupported("has fine-tuned scaling factors")

    encoder, decoder = state["W_enc"].T, state["W_dec"]
    if kind == "gated":
        # The gate is open where the magnitude's own input is above a threshold.
        gain, bias = state["r_mag"].exp(), state["b_mag"]
        encoder, threshold = encoder * gain[:, None], bias - gain * state["b_gate"]
    else:
        bias, threshold = state["b_enc"], torch.zeros_like(state["b_enc"])
    if kind == "jumprelu":
        threshold = state["log_threshold"].exp() if "log_threshold" in state else state["threshold"]
    if config.get("apply_b_dec_to_input", True):
        bias = bias - encoder @ state["b_dec"]
    if kind == "topk" and config.get("rescale_acts_by_decoder_norm"):
        sizes = decoder.norm(dim=1)
        encoder, bias, decoder = encoder * sizes[:, None], bias * sizes, decoder / sizes[:, None]
    k = _k(config.get("activation_fn_kwargs") or config) if kind == "topk" else 0
    centred = (config.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights")
    dictionary = _dictionary(encoder, decoder, bias, threshold, state["b_dec"], k=k)
    site = config.get("hook_name") or config.get("hook_point")
    return replace(dictionary, norm="centre" if centred and _NORMS[norm] == "none" else _NORMS[norm]), site


def _sparsify(path: Path, source: str) -> tuple[Sae, str | None]:
    config, state = (
        _config(path, source),
        {n: tensor.double() for n, tensor in safetensors.torch.load_file(path).items()},
    )
    if config.get("transcode") or config.get("skip_connection"):
        raise _unsupported("is a transcoder, or has a skip connection")
    activation = config.get("activation", "topk")
    if activation not in ("topk", "groupmax") or config.get("signed"):
        raise _unsupported(f"has the activation {activation}{', signed' if config.get('signed') else ''}")
    encoder, offset = state["encoder.weight"], state["b_dec"]
    bias = state["encoder.bias"] - encoder @ offset
    dictionary = _dictionary(
        encoder, state["W_dec"], bias, 0 * bias, offset, k=_k(config), grouped=activation != "topk"
    )
    # The folder is named after a module. A sublayer's output is not its site where a norm or a multiplier follows it.
    block = re.fullmatch(r"(?:\w+\.)*?(?:layers|h)\.(\d+)", path.parent.name)
    return dictionary, block and f"resid{int(block[1]) + 1}"


def _gemma_scope(path: Path, source: str) -> tuple[Sae, str | None]:
    if not zipfile.is_zipfile(path):
        raise GlassboxError("bad_file", "is no npz archive. Fetch it again.")
    with np.load(path) as arrays:
        state = {name: torch.from_numpy(arrays[name]) for name in ("W_enc", "W_dec", "b_enc", "threshold", "b_dec")}
    named = re.search(
        r"-(res|mlp|transcoders)(?:-canonical)?/(?:snapshots/\w+/)?layer_(\d+)(?:/|$)", Path(source).as_posix()
    )
    if named and named[1] == "transcoders":
        raise _unsupported("is a transcoder")
    dictionary = _dictionary(state["W_enc"].T, state["W_dec"], state["b_enc"], state["threshold"], state["b_dec"])
    if not named:
        return dictionary, None
    return dictionary, f"mlp{named[2]}" if named[1] == "mlp" else f"resid{int(named[2]) + 1}"


_READERS = {"sae_weights.safetensors": _sae_lens, "sae.safetensors": _sparsify, "params.npz": _gemma_scope}


def _k(config: Json) -> int:
    k = config["k"]
    if type(k) is not int or k < 1:
        raise GlassboxError("bad_file", f"has k = {k!r:.20}. Fix cfg.json.")
    return k


def _dictionary(*weights: torch.Tensor, **settings: Any) -> Sae:
    arrays: list[Any] = [tensor.float().contiguous().numpy() for tensor in weights]
    return Sae(EMBEDDING, *arrays, **settings)


def _checked(sae: Sae) -> Sae:
    arrays, size, width = (sae.encoder, sae.decoder, sae.bias, sae.threshold, sae.offset), sae.size, len(sae.offset)
    if [tensor.shape for tensor in arrays] != [(size, width), (size, width), (size,), (size,), (width,)]:
        raise GlassboxError("bad_file", "has weights whose shapes do not fit each other. Fetch it again.")
    if sae.k > size or (sae.grouped and size % sae.k):
        raise GlassboxError("bad_file", f"has k = {sae.k}, which does not fit its {size} features. Fix cfg.json.")
    if not (size and all(np.isfinite(tensor).all() for tensor in arrays)):
        raise GlassboxError("bad_file", "is empty, or holds NaN or infinity. Fetch it again.")
    return sae


def _unsupported(what: str) -> GlassboxError:
    return GlassboxError("unsupported", f"{what}. Use a ReLU, JumpReLU, gated or top-k autoencoder.")
