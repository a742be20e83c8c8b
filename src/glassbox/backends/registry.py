"""Lists the backends, with what each one can do and which options it takes. `load.py` opens them."""

import importlib.metadata
import importlib.util
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args

from glassbox.backends.protocol import Need
from glassbox.core.errors import BackendLacks, GlassboxError, suggest


@dataclass(frozen=True)
class BackendInfo:
    """What is known of a backend before it is opened."""

    about: str
    offers: frozenset[Need]
    options: tuple[str, ...]
    """The arguments of load_model that apply to it."""


_EVERYTHING = frozenset(get_args(Need))
_TORCH_OPTIONS = ("device", "precision", "layout", "revision", "memory", "tokenizer")

BACKENDS = {
    "local-full": BackendInfo(
        about="The checkpoint's own transformers modules, on the CPU, CUDA cards or Apple's GPU.",
        offers=_EVERYTHING,
        options=_TORCH_OPTIONS,
    ),
    "local-gguf": BackendInfo(
        about="A GGUF file in llama.cpp. Quantized files give screening results.",
        offers=_EVERYTHING - {"gradients", "weights", "head inputs"},
        options=("device", "gpu_layers", "tensor_split"),
    ),
    "local-4bit": BackendInfo(
        about="The checkpoint in bitsandbytes NF4, for screening what would not fit.",
        offers=_EVERYTHING,
        options=_TORCH_OPTIONS,
    ),
    "ndif": BackendInfo(
        about="A model that NDIF hosts. Needs NDIF_API_KEY; gradients need a trusted key.",
        offers=_EVERYTHING - {"weights", "head inputs"},
        options=("timeout", "revision"),
    ),
}


def backend_info(name: str) -> BackendInfo:
    if name not in BACKENDS:
        raise GlassboxError("bad_argument", f"Unknown backend '{name}'. {suggest(name, BACKENDS)}")
    return BACKENDS[name]


def able_backends(needs: Iterable[Need]) -> list[str]:
    return [name for name, info in BACKENDS.items() if info.offers.issuperset(needs)]


def lacking(backend: str, action: str, needs: Iterable[Need]) -> BackendLacks:
    """Return the error for an action that a backend cannot do. It names the backends that can."""
    able = able_backends(needs)
    others = " or ".join(name for name in able if name != backend)
    condition = " with this key" if backend in able else ""
    return BackendLacks("unsupported", f"{backend} cannot {action}{condition}. Use {others}.")


def require_extra(extra: str, package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise GlassboxError("unsupported", f"{purpose} needs {package}. Run {install_command(extra)}.")


def install_command(extra: str) -> str:
    """Return a command that installs an extra. It names the extra's own packages, since glassbox is on no index."""
    requirements = [line.partition(";") for line in importlib.metadata.requires("glassbox-lab") or ()]
    packages = [package.strip() for package, _, marker in requirements if re.search(f"extra == .{extra}.", marker)]
    python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
    return " ".join([python, "-m pip install", *(f'"{package}"' for package in packages)])
