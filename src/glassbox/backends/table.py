"""The backends, what each can do, and how to open one. Imports no runtime until then."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import get_args

from glassbox.backends.protocol import Backend, Need, Source
from glassbox.core.errors import GlassboxError, suggest


@dataclass(frozen=True)
class Entry:
    about: str
    offers: frozenset[Need]
    open: Callable[[Source], Backend]


def _open_local_full(source: Source) -> Backend:
    from glassbox.backends.local_full import open_local_full

    return open_local_full(source)


BACKENDS = {
    "local-full": Entry(
        "The checkpoint's own transformers modules, on the CPU, a CUDA card or Apple's GPU.",
        frozenset(get_args(Need)),
        _open_local_full,
    ),
}
_RESERVED = ("local-gguf", "local-4bit", "ndif")


def backend_entry(name: str) -> Entry:
    if name in _RESERVED:
        raise GlassboxError("unsupported", f"This version has no '{name}' backend. Use local-full.")
    if name not in BACKENDS:
        raise GlassboxError("bad_argument", f"Unknown backend '{name}'. {suggest(name, BACKENDS)}")
    return BACKENDS[name]


def able_backends(needs: Iterable[Need]) -> list[str]:
    return [name for name, entry in BACKENDS.items() if entry.offers.issuperset(needs)]
