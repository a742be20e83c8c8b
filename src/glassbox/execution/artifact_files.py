"""Reads and writes saved directions and SAEs as safetensors files, and exports control vectors for llama.cpp."""

import hashlib
import json
import tempfile
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from glassbox.core.architecture import HookPoint
from glassbox.core.plan import Array
from glassbox.core.sae import Sae
from glassbox.core.sites import component

FORMAT = "1"
_CONTROL = ".control"


class SavedVectors(NamedTuple):
    """The vectors `[rank, d_model]` of each site and of its random control, by the site's name."""

    vectors: Mapping[str, Array]
    controls: Mapping[str, Array]


def direction_path(name: str) -> str:
    return f"directions/{name}.safetensors"


def as_safetensors(vectors: Mapping[HookPoint, Array], controls: Mapping[HookPoint, Array], fingerprint: str) -> bytes:
    """Write tensors such as `resid6` and `resid6.control`, each `[d_model]`, or `[rank, d_model]` for a subspace."""
    tensors = {}
    for suffix, by_point in (("", vectors), (_CONTROL, controls)):
        for point, rows in by_point.items():
            tensors[component(point).name + suffix] = rows[0] if len(rows) == 1 else rows
    return as_tensor_file(tensors, fingerprint)


def as_tensor_file(tensors: Mapping[str, Array], fingerprint: str) -> bytes:
    contiguous = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}
    return safetensors.numpy.save(contiguous, {"glassbox_format": FORMAT, "fingerprint": fingerprint})


def from_safetensors(data: bytes) -> SavedVectors:
    tensors = {name: np.atleast_2d(tensor).astype(np.float64) for name, tensor in safetensors.numpy.load(data).items()}
    sites = sorted(name for name in tensors if not name.endswith(_CONTROL))
    return SavedVectors({site: tensors[site] for site in sites}, {site: tensors[site + _CONTROL] for site in sites})


def digest_of_tensors(data: bytes) -> str | None:
    """Hash a safetensors file without its metadata, whose order varies. None means that it is no such file."""
    try:
        return hashlib.sha256(safetensors.numpy.save(safetensors.numpy.load(data))).hexdigest()
    except safetensors.SafetensorError:
        return None


def sae_path(name: str) -> str:
    return f"saes/{name}.safetensors"


def as_sae_file(sae: Sae) -> bytes:
    """Serialize an SAE. Its settings go in a tensor of JSON, since metadata is unordered and would change the hash."""
    tensors = {name: value for name, value in vars(sae).items() if isinstance(value, np.ndarray)}
    names = [field.name for field in fields(sae) if field.init and field.name not in tensors]
    settings = json.dumps({name: getattr(sae, name) for name in names}).encode()
    return safetensors.numpy.save(
        tensors | {"settings": np.frombuffer(settings, np.uint8)}, {"glassbox_format": FORMAT}
    )


def from_sae_file(data: bytes) -> Sae:
    tensors = safetensors.numpy.load(data)
    settings = json.loads(tensors.pop("settings").tobytes())
    settings |= {name: tensor.copy() for name, tensor in tensors.items()}
    return Sae(HookPoint(*settings.pop("point")), **settings)


def as_control_vector(vectors: Mapping[HookPoint, Array]) -> bytes | None:
    """Write a control vector for llama.cpp, if any direction can be one.

    llama.cpp adds `direction.N` to the output of block N, which is `resid(N+1)`, and has no `direction.0`.
    """
    import gguf

    layers = {
        point.layer - 1: rows[0]
        for point, rows in vectors.items()
        if point.kind == "resid" and point.layer > 1 and len(rows) == 1
    }
    if not layers:
        return None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "vector.gguf"
        writer = gguf.GGUFWriter(path, "controlvector")
        writer.add_int32("controlvector.layer_count", len(layers))
        for layer in sorted(layers):
            writer.add_tensor(f"direction.{layer}", layers[layer].astype(np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()
