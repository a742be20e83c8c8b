"""Holds a lab's models in memory, and writes their entries in an investigation's notebook.

An investigation has its first model, and may have others of the same shape, each under an alias.
"""

import gc
import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from glassbox.backends.load import open_backend
from glassbox.backends.protocol import Backend, ModelSource
from glassbox.backends.registry import backend_info
from glassbox.core.architecture import Architecture
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.progress import Progress
from glassbox.core.schema import Json
from glassbox.notebook.investigation import FIRST_MODEL, Investigation
from glassbox.records.entries import DatasetEntry, ModelEntry

if TYPE_CHECKING:
    from glassbox.experiments.running.context import ModelContext


@dataclass(frozen=True)
class _Origin:
    """This says where the weights are from, and how a later process finds them."""

    model: str
    where: Literal["hub", "disk", "memory", "ndif"]
    provenance: str


class Models:
    def __init__(self) -> None:
        self._opened: list[tuple[object, Backend]] = []
        self._in_memory: dict[tuple[Path, str | None], Backend] = {}
        """Models that were handed over cannot be opened again, so they stay while their investigation goes on."""

    def close(self) -> None:
        self._release(spared_folder=None, spared=())

    def load(
        self,
        investigation: Investigation,
        backend_name: str,
        source: ModelSource,
        alias: str | None,
        budget: int | None = None,
        question: str | None = None,
    ) -> ModelEntry:
        """Open a model and enter it in the notebook. A budget or a question that is None stays as it was."""
        if alias == FIRST_MODEL:
            raise GlassboxError("bad_argument", f"'{alias}' means the model without an alias. Choose another.")
        options = _options(backend_name, source)
        origin = _origin(source, backend_name, investigation.folder)
        if origin.where == "disk":
            source = replace(source, model=str((investigation.folder.resolve() / origin.model).resolve()))
        backend = self._open(investigation, backend_name, source, beside=())

        with investigation.writing() as writer:
            replaced = investigation.models().get(alias)
            if replaced and investigation.entries(DatasetEntry):
                _require_same_weights(investigation, replaced, backend)
            if alias:
                _require_same_shape(investigation.model(), backend)
            loads = investigation.entries(ModelEntry)
            entry = ModelEntry(
                **asdict(origin),
                **asdict(backend.stamp),
                alias=alias,
                options=options,
                device=backend.device,
                architecture=backend.architecture,
                budget=investigation.budget().limit if budget is None else budget,
                question=question or (loads[-1].question if loads else None),
                notes=backend.notes,
            )
            if origin.where == "memory":
                self._in_memory[investigation.folder, alias] = backend
            return writer.append(entry)

    def add(self, investigation: Investigation, backend_name: str, model: str | None) -> str:
        """Load a model beside the first, by default of the same name, and return the alias that it is given."""
        if not model:
            first = investigation.model()
            if first.where not in ("hub", "ndif"):
                raise GlassboxError("bad_argument", f"Name the model for {backend_name} to run, with model.")
            model = first.model
        alias = f"{Path(model).name} on {backend_name}"
        self.load(investigation, backend_name, ModelSource(model), alias)
        return alias

    def context(self, investigation: Investigation, alias: str | None, progress: Progress) -> "ModelContext":
        from glassbox.experiments.running.context import ModelContext

        def open_beside(other: str | None, kept: Backend) -> Backend:
            return self._backend(investigation, other, beside=[kept])

        alias = None if alias == FIRST_MODEL else alias
        return ModelContext(investigation, self._backend(investigation, alias, beside=()), alias, progress, open_beside)

    def _backend(self, investigation: Investigation, alias: str | None, beside: Collection[Backend]) -> Backend:
        """Return one of the investigation's models. Loading it again frees all others but those `beside` it."""
        entry = investigation.model(alias)
        if entry.where == "memory":
            return _require_intact(self._in_memory.get((investigation.folder, alias)), entry)
        model = entry.model
        if entry.where == "disk":
            model = str((investigation.folder / model).resolve())
            if not Path(model).exists():
                raise GlassboxError("bad_model", f"The model '{model}' is gone. Call load_model with its new path.")
        source = ModelSource(model, withdrawn=entry.architecture.withdrawn, **entry.options)
        backend = self._open(investigation, entry.backend, source, beside)
        _require_same_weights(investigation, entry, backend)
        return backend

    def _open(
        self, investigation: Investigation, backend_name: str, source: ModelSource, beside: Collection[Backend]
    ) -> Backend:
        # A model in memory may have been trained since, and one on the disk written again.
        key = (backend_name, source, _modified_times(Path(source.model))) if isinstance(source.model, str) else None
        already_open = [backend for opened_key, backend in self._opened if opened_key == key]
        if already_open:
            return already_open[0]
        self._release(investigation.folder, beside)
        backend = open_backend(backend_name, source)
        if key:
            self._opened.append((key, backend))
        return backend

    def _release(self, spared_folder: Path | None, spared: Collection[Backend]) -> None:
        count = len(self._opened) + len(self._in_memory)
        self._opened = [(key, backend) for key, backend in self._opened if backend in spared]
        self._in_memory = {key: backend for key, backend in self._in_memory.items() if key[0] == spared_folder}
        if len(self._opened) + len(self._in_memory) < count:
            gc.collect()


def _options(backend_name: str, source: ModelSource) -> Json:
    """Return the options that differ from their defaults. One that the backend would ignore is an error."""
    options = [field for field in fields(source) if field.name != "model"]
    given = {
        field.name: getattr(source, field.name) for field in options if getattr(source, field.name) != field.default
    }
    offered = backend_info(backend_name).options
    if isinstance(source.model, str):
        heeded = [name for name in offered if name != "tokenizer"]
        reason = f"{backend_name} takes {listed(heeded)}"
    elif "tokenizer" in offered:
        heeded = ["tokenizer", "memory"]
        reason = "A model in memory stays as it is"
    else:
        raise GlassboxError("bad_model", f"{backend_name} cannot take a model in memory. Use local-full.")
    ignored = given.keys() - heeded
    if ignored:
        raise GlassboxError("bad_argument", f"{reason}, so {min(ignored)} does not apply. Leave it out.")
    return given if isinstance(source.model, str) else {}


def _origin(source: ModelSource, backend_name: str, folder: Path) -> _Origin:
    model = source.model
    if not isinstance(model, str):
        name = type(model).__name__
        return _Origin(name, "memory", f"a {name} in memory, of unknown origin")
    if backend_name == "ndif":
        return _Origin(model, "ndif", f"{model}, as NDIF serves it")

    paths = [Path(model).expanduser()]
    if backend_name == "local-gguf":
        paths.append(Path(os.environ.get("GLASSBOX_GGUF_DIR", "")).expanduser() / model)
    for path in paths:
        if path.exists():
            provenance = f"the local {'folder' if path.is_dir() else 'file'} {path.resolve().name}, of unknown origin"
            return _Origin(_relative(path, folder), "disk", provenance)

    name = f"{model} at {source.revision}" if source.revision else model
    provenance = f"{name} on the Hugging Face Hub"
    publisher = model.rpartition("/")[0]
    if publisher:
        provenance += f", as {publisher} published it"
    return _Origin(model, "hub", provenance)


def _require_intact(backend: Backend | None, entry: ModelEntry) -> Backend:
    if backend is None or backend.stamp.fingerprint != entry.fingerprint:
        raise GlassboxError(
            "no_model",
            "This investigation's model was in memory. Hand it over again, or name a saved copy, with load_model.",
        )
    if not backend.is_intact():
        raise GlassboxError(
            "bad_model", "The model's weights have changed since it was handed over. Start another investigation."
        )
    return backend


def _modified_times(path: Path) -> list[tuple[str, int]]:
    files = path.iterdir() if path.is_dir() else [path]
    return sorted((file.name, file.stat().st_mtime_ns) for file in files if file.is_file())


def _require_same_weights(investigation: Investigation, entry: ModelEntry, backend: Backend) -> None:
    if backend.stamp.fingerprint != entry.fingerprint:
        raise GlassboxError(
            "bad_model",
            f"Investigation '{investigation.name}' is of other weights: {entry.provenance}, "
            f"in {entry.precision} with fingerprint {entry.fingerprint}, not {backend.stamp.fingerprint}. "
            "Add these under a new alias, or start another investigation.",
        )


def _require_same_shape(first: ModelEntry, backend: Backend) -> None:
    """Refuse a model in which a site or a direction would not mean what it does in the first."""

    def shape(architecture: Architecture) -> tuple[list[int], int]:
        return [layer.n_heads for layer in architecture.layers], architecture.d_model

    if shape(first.architecture) != shape(backend.architecture):
        raise GlassboxError(
            "bad_model",
            f"This model has other layers, heads or width than {first.provenance}. Start another investigation.",
        )


def _relative(path: Path, start: Path) -> str:
    try:
        return Path(os.path.relpath(path.resolve(), start.resolve())).as_posix()
    except ValueError:  # It is on another Windows drive.
        return str(path.resolve())
