"""The backends, what each can do, and how to open one. Imports no runtime until then."""

import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import get_args

from glassbox.backends.protocol import Backend, Need, Source
from glassbox.core.errors import GlassboxError, suggest


@dataclass(frozen=True)
class Entry:
    about: str
    offers: frozenset[Need]
    options: tuple[str, ...]
    """The arguments of load_model that it heeds."""
    open: Callable[[Source], Backend]


def require_extra(extra: str, package: str, what: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise GlassboxError("unsupported", f'{what} needs {package}. Run pip install "glassbox-lab[{extra}]".')


def _local_full(source: Source) -> Backend:
    from glassbox.backends.local import open_local

    return open_local(source, "local-full")


def _local_4bit(source: Source) -> Backend:
    require_extra("4bit", "bitsandbytes", "local-4bit")
    from glassbox.backends.local import open_local

    return open_local(source, "local-4bit")


def _local_gguf(source: Source) -> Backend:
    from glassbox.backends.gguf.library import library_path
    from glassbox.backends.isolated import Isolated, Worker

    library_path()
    return Isolated(Worker("glassbox.backends.gguf.backend:LocalGguf", source, "llama.cpp"))


def _ndif(source: Source) -> Backend:
    from glassbox.backends.isolated import Isolated, Worker
    from glassbox.backends.ndif.service import Service

    service = Service.required()
    # The service is asked first, so that nobody installs nnsight for a host or a model that is not there.
    service.deployment(str(source.model))
    require_extra("ndif", "nnsight", "ndif")
    return Isolated(Worker("glassbox.backends.ndif.backend:Ndif", source, "nnsight", secret=service.key))


_EVERYTHING = frozenset(get_args(Need))
_TORCH_OPTIONS = ("device", "precision", "layout", "revision", "memory", "tokenizer")
BACKENDS = {
    "local-full": Entry(
        "The checkpoint's own transformers modules, on the CPU, CUDA cards or Apple's GPU.",
        _EVERYTHING,
        _TORCH_OPTIONS,
        _local_full,
    ),
    "local-gguf": Entry(
        "A GGUF file in llama.cpp. Quantized files give screening results.",
        _EVERYTHING - {"gradients", "weights", "head inputs"},
        ("device", "gpu_layers", "tensor_split"),
        _local_gguf,
    ),
    "local-4bit": Entry(
        "The checkpoint in bitsandbytes NF4, for screening what would not fit.",
        _EVERYTHING,
        _TORCH_OPTIONS,
        _local_4bit,
    ),
    "ndif": Entry(
        "A model that NDIF hosts. Needs NDIF_API_KEY; gradients need a trusted key.",
        _EVERYTHING - {"weights", "head inputs"},
        ("timeout",),
        _ndif,
    ),
}


def backend_entry(name: str) -> Entry:
    if name not in BACKENDS:
        raise GlassboxError("bad_argument", f"Unknown backend '{name}'. {suggest(name, BACKENDS)}")
    return BACKENDS[name]


def able_backends(needs: Iterable[Need]) -> list[str]:
    return [name for name, entry in BACKENDS.items() if entry.offers.issuperset(needs)]


def lacking(backend: str, what: str, needs: Iterable[Need]) -> GlassboxError:
    able = able_backends(needs)
    others = " or ".join(name for name in able if name != backend)
    return GlassboxError("unsupported", f"{backend} cannot {what}{' with this key' * (backend in able)}. Use {others}.")
