"""What an investigation saves as files: directions for other programs to read, and its own copy of each SAE."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from glassbox.core.architecture import Point
from glassbox.core.dictionary import Dictionary
from glassbox.core.plan import Array
from glassbox.core.sites import Site

FORMAT = "1"


def as_safetensors(vectors: Mapping[Point, Array], controls: Mapping[Point, Array], fingerprint: str) -> bytes:
    """`resid6` and `resid6.control`, each `[d]`, or `[rank, d]` for a subspace."""
    tensors = {
        Site.of(point).name + suffix: np.ascontiguousarray(own[0] if len(own) == 1 else own, np.float32)
        for suffix, each in (("", vectors), (".control", controls))
        for point, own in each.items()
    }
    return safetensors.numpy.save(tensors, {"glassbox_format": FORMAT, "fingerprint": fingerprint})


def sae_path(name: str) -> str:
    return f"saes/{name}.safetensors"


def as_sae_file(sae: Dictionary) -> bytes:
    """The settings are a tensor of JSON, since the order of a file's metadata varies, and with it the file's hash."""
    tensors = {name: value for name, value in vars(sae).items() if isinstance(value, np.ndarray)}
    settings = json.dumps({name: value for name, value in vars(sae).items() if name not in tensors}).encode()
    return safetensors.numpy.save(
        tensors | {"settings": np.frombuffer(settings, np.uint8)}, {"glassbox_format": FORMAT}
    )


def from_sae_file(data: bytes) -> Dictionary:
    tensors = safetensors.numpy.load(data)
    settings = json.loads(tensors.pop("settings").tobytes())
    settings |= {name: each.copy() for name, each in tensors.items()}
    return Dictionary(Point(*settings.pop("point")), **settings)


def as_control_vector(vectors: Mapping[Point, Array]) -> bytes | None:
    """llama.cpp adds `direction.N` to what block N gives out, which is `resid(N+1)`, and has no `direction.0`."""
    import gguf

    layers = {p.layer - 1: own[0] for p, own in vectors.items() if p.kind == "resid" and p.layer > 1 and len(own) == 1}
    if not layers:
        return None
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(path := Path(folder) / "vector.gguf", "controlvector")
        writer.add_int32("controlvector.layer_count", len(layers))
        for layer in sorted(layers):
            writer.add_tensor(f"direction.{layer}", layers[layer].astype(np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()
