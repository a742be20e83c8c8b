"""Opens a backend by its name. No model runtime is imported until then."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from glassbox.backends.protocol import Backend, ModelSource
from glassbox.backends.registry import require_extra
from glassbox.core.progress import Progress, silent


def open_backend(name: str, source: ModelSource, progress: Progress = silent) -> Backend:
    return _OPENERS[name](source, progress)


def free_memory() -> None:
    """Free the memory of closed backends, which torch would otherwise keep on the GPU."""
    gc.collect()
    if "glassbox.backends.devices" in sys.modules:
        from glassbox.backends.devices import empty_caches

        empty_caches()


@contextmanager
def _without_collections() -> Iterator[None]:
    """Pause garbage collection, which otherwise takes a quarter of the time to import torch and transformers."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _local_full(source: ModelSource, progress: Progress) -> Backend:
    with _without_collections():
        from glassbox.backends.local.backend import open_local

    return open_local(source, "local-full", progress)


def _local_4bit(source: ModelSource, progress: Progress) -> Backend:
    require_extra("4bit", "bitsandbytes", "local-4bit")
    from glassbox.backends.local.backend import open_local

    return open_local(source, "local-4bit", progress)


def _local_gguf(source: ModelSource, progress: Progress) -> Backend:
    from glassbox.backends.gguf.library import library_path
    from glassbox.backends.isolated import Isolated, Worker

    library_path()
    return Isolated(Worker("glassbox.backends.gguf.backend:LocalGguf", source, "llama.cpp"))


def _ndif(source: ModelSource, progress: Progress) -> Backend:
    from glassbox.backends.isolated import Isolated, Worker
    from glassbox.backends.ndif.service import Service

    service = Service.required()
    # The service is asked first, so that nobody installs nnsight for a host or a model that is not there.
    service.deployment(str(source.model), source.revision)
    require_extra("ndif", "nnsight", "ndif")
    return Isolated(Worker("glassbox.backends.ndif.backend:Ndif", source, "nnsight", secret=service.key))


_OPENERS: dict[str, Callable[[ModelSource, Progress], Backend]] = {
    "local-full": _local_full,
    "local-gguf": _local_gguf,
    "local-4bit": _local_4bit,
    "ndif": _ndif,
}
