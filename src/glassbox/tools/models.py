"""Keeps a lab's models in memory, checks their identity, and records them in an investigation's notebook.

An investigation has its first model, and may have others of the same shape, each under an alias.
"""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from weakref import WeakKeyDictionary

from glassbox.backends.file_states import FileState, file_states
from glassbox.backends.load import free_memory, open_backend
from glassbox.backends.protocol import Backend, ModelSource
from glassbox.backends.registry import backend_info
from glassbox.core.architecture import Architecture
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.progress import Progress
from glassbox.core.schema import Json
from glassbox.core.trust import user_path
from glassbox.notebook.investigation import FIRST_MODEL, Investigation
from glassbox.records.entries import DatasetEntry, ModelEntry
from glassbox.tools.workers import stop_idle_workers

if TYPE_CHECKING:
    from glassbox.execution.context import ModelContext


@dataclass(frozen=True)
class _Origin:
    """Where the weights are from, and how a later process finds them."""

    model: str
    where: Literal["hub", "disk", "memory", "ndif"]
    provenance: str


@dataclass(frozen=True)
class _Opened:
    key: object
    """All the load options except the precision."""
    precisions: set[str]
    """Asking for any of these would give this backend."""
    backend: Backend


class Models:
    def __init__(self) -> None:
        self._opened: list[_Opened] = []
        self._in_memory: dict[tuple[Path, str | None], Backend] = {}
        """Models passed in from Python.

        They cannot be reloaded, so they are kept while their investigation continues.
        """
        self._checked: WeakKeyDictionary[Backend, set[str]] = WeakKeyDictionary()
        """Each backend is known to be the model of the entries with these hashes."""

    def close(self) -> None:
        self._release(spared_folder=None, spared=())

    def load(
        self,
        investigation: Investigation,
        backend_name: str,
        source: ModelSource,
        alias: str | None,
        progress: Progress,
        budget: int | None = None,
        question: str | None = None,
    ) -> ModelEntry:
        """Open a model and enter it in the notebook. A budget or a question that is None stays as it was."""
        if alias == FIRST_MODEL:
            raise GlassboxError("bad_argument", f"'{alias}' means the model without an alias. Choose another.")
        options = _options(backend_name, source)
        origin = _origin(source, backend_name, investigation.folder)
        if not _has_precision(backend_name, origin.where):
            source = replace(source, precision="auto")
        if origin.where == "disk":
            source = replace(source, model=str((investigation.folder.resolve() / origin.model).resolve()))
        earlier = investigation.models().get(alias)
        if earlier and investigation.entries(DatasetEntry) and earlier.backend == backend_name:
            own = load_options(earlier).get("precision", "auto")
            source = replace(source, precision=own if source.precision == "auto" else source.precision, is_settled=True)
        backend = self._open(investigation, backend_name, source, beside=(), progress=progress)
        if _has_precision(backend_name, origin.where) and _arithmetic(backend) != "float32":
            options["precision"] = _arithmetic(backend)
        if backend.remark:
            origin = replace(origin, provenance=f"{origin.provenance}, {backend.remark}")

        if earlier and investigation.entries(DatasetEntry):
            self._require_same_model(investigation, earlier, backend)

        with investigation.writing() as writer:
            replaced = investigation.models().get(alias)
            if replaced and investigation.entries(DatasetEntry):
                _require_same_fingerprint(investigation, replaced, backend)
            if alias:
                _require_same_shape(investigation.model(), backend)
            loads = investigation.entries(ModelEntry)
            entry = ModelEntry(
                **asdict(origin),
                **asdict(backend.stamp),
                identity=backend.identity.parts,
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

    def add(self, investigation: Investigation, backend_name: str, model: str | None, progress: Progress) -> str:
        """Load a model beside the first, by default the same checkpoint, and return the alias that it is given."""
        first = investigation.model()
        kept = ["precision", "device", "memory"] if model else ["precision", "device", "memory", "revision"]
        offered = backend_info(backend_name).options
        options = {name: value for name, value in first.options.items() if name in kept and name in offered}
        if not model:
            if first.where not in ("hub", "ndif"):
                raise GlassboxError("bad_argument", f"Name the model for {backend_name} to run, with model.")
            model = first.model
        alias = f"{Path(model).name} on {backend_name}"
        self.load(investigation, backend_name, ModelSource(model, **options), alias, progress)
        return alias

    def context(self, investigation: Investigation, alias: str | None, progress: Progress) -> "ModelContext":
        from glassbox.execution.context import ModelContext

        def open_beside(other: str | None, kept: Backend) -> Backend:
            return self._backend(investigation, other, [kept], progress)

        alias = None if alias == FIRST_MODEL else alias
        backend = self._backend(investigation, alias, (), progress)
        return ModelContext(investigation, backend, alias, progress, open_beside)

    def _backend(
        self, investigation: Investigation, alias: str | None, beside: Collection[Backend], progress: Progress
    ) -> Backend:
        """Return one of the investigation's models. Loading it again frees all others but those `beside` it."""
        entry = investigation.model(alias)
        if entry.where == "memory":
            return _require_intact(self._in_memory.get((investigation.folder, alias)), entry)
        model = entry.model
        if entry.where == "disk":
            model = str((investigation.folder / model).resolve())
            if not Path(model).exists():
                raise GlassboxError("bad_model", f"The model '{model}' is gone. Call load_model with its new path.")
        source = ModelSource(model, withdrawn=entry.architecture.withdrawn, is_settled=True, **load_options(entry))
        backend = self._open(investigation, entry.backend, source, beside, progress)
        self._require_same_model(investigation, entry, backend)
        return backend

    def _require_same_model(self, investigation: Investigation, entry: ModelEntry, backend: Backend) -> None:
        """Raise unless this is the entry's model. If the fingerprints cannot prove that, also reproduce a stored
        result.

        They cannot if the stored one covers only the weights, or if a model in memory may have been edited or hooked.
        """
        _require_same_fingerprint(investigation, entry, backend)
        are_from_files = entry.where != "memory" and backend in (each.backend for each in self._opened)
        is_identified = are_from_files and entry.fingerprint == backend.stamp.fingerprint
        if is_identified or entry.hash in self._checked.setdefault(backend, set()):
            return
        from glassbox.experiments.reproduction import reference_experiment, reproduces

        results = [result for result in investigation.results() if result.model == entry.alias]
        reference = reference_experiment(investigation, entry.alias)
        if results and not backend.identity.matches(investigation.record(results[-1]).fingerprint):
            raise _other_model(investigation, entry, f"these weights with other settings, as in {results[-1].id}")
        if reference and not reproduces(investigation, reference, backend):
            raise _other_model(
                investigation, entry, f"a model that gave other results in {reference.id}, with the same weights"
            )
        if results and not reference and "guessed_settings" in entry.note_codes:
            raise _other_model(investigation, entry, "these weights with guessed settings")
        self._checked[backend].add(entry.hash)

    def _open(
        self,
        investigation: Investigation,
        backend_name: str,
        source: ModelSource,
        beside: Collection[Backend],
        progress: Progress,
    ) -> Backend:
        if not isinstance(source.model, str):  # It may have been trained since it was last handed over.
            self._release(investigation.folder, beside)
            return open_backend(backend_name, source, progress)
        # A model on the disk may have been written again.
        key = backend_name, replace(source, precision="auto"), _file_states(Path(source.model))
        matching = [each.backend for each in self._opened if each.key == key and source.precision in each.precisions]
        if matching:
            return matching[0]
        self._release(investigation.folder, beside)
        stop_idle_workers()
        backend = open_backend(backend_name, source, progress)
        precisions = {source.precision, _arithmetic(backend)}
        self._opened.append(_Opened(key, precisions | ({"auto"} if "float32" in precisions else set()), backend))
        return backend

    def _release(self, spared_folder: Path | None, spared: Collection[Backend]) -> None:
        count = len(self._opened) + len(self._in_memory)
        self._opened = [opened for opened in self._opened if opened.backend in spared]
        self._in_memory = {key: backend for key, backend in self._in_memory.items() if key[0] == spared_folder}
        if len(self._opened) + len(self._in_memory) < count:
            free_memory()


def load_options(entry: ModelEntry) -> Json:
    """Return the options that open a stored model again. A precision that the entry does not name was float32."""
    return {"precision": "float32", **entry.options} if _has_precision(entry.backend, entry.where) else entry.options


def _has_precision(backend_name: str, where: str) -> bool:
    return where != "memory" and "precision" in backend_info(backend_name).options


def _arithmetic(backend: Backend) -> str:
    """Return the precision of a backend's arithmetic, which its stamp names last, as in "nf4 in bfloat16"."""
    return backend.stamp.precision.split()[-1]


def _options(backend_name: str, source: ModelSource) -> Json:
    """Return the options that differ from their defaults. One that the backend would ignore is an error."""
    options = [field for field in fields(source) if field.name != "model"]
    given = {
        field.name: getattr(source, field.name) for field in options if getattr(source, field.name) != field.default
    }
    if source.precision == "float32":  # An entry that names no precision means this one.
        del given["precision"]
    offered = backend_info(backend_name).options
    if isinstance(source.model, str):
        accepted = [name for name in offered if name != "tokenizer"]
        reason = f"{backend_name} takes {listed(accepted)}"
    elif "tokenizer" in offered:
        accepted = ["tokenizer", "memory"]
        reason = "A model in memory stays as it is"
    else:
        raise GlassboxError("bad_model", f"{backend_name} cannot take a model in memory. Use local-full.")
    ignored = given.keys() - accepted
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

    paths = [user_path(model)]
    if backend_name == "local-gguf":
        paths.append(user_path(os.environ.get("GLASSBOX_GGUF_DIR", "")) / model)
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
            "This investigation's model was in memory. Pass it in again, or name a saved copy, with load_model.",
        )
    if changed := backend.changed_parts():
        raise GlassboxError(
            "bad_model",
            f"These parts of the model have changed since it was loaded: {listed(changed)}. Change them back, "
            "load it under a new alias, or start another investigation.",
        )
    return backend


def _file_states(path: Path) -> list[FileState]:
    """Describe a model's files, and those of the folder to which an adapter belongs."""
    places = [path]
    with suppress(OSError, ValueError, LookupError, TypeError):
        places.append(Path(json.loads((path / "adapter_config.json").read_bytes())["base_model_name_or_path"]))
    return file_states(places)


def _require_same_fingerprint(investigation: Investigation, entry: ModelEntry, backend: Backend) -> None:
    if not backend.identity.matches(entry.fingerprint):
        stored, parts = entry.identity or {"weights": entry.fingerprint}, backend.identity.parts
        differing = [part for part in stored if stored[part] != parts.get(part)]
        if "weights" in differing or not differing:
            raise _other_model(investigation, entry, "other weights")
        raise _other_model(investigation, entry, f"a model that differs from this one in its {listed(differing)}")


def _other_model(investigation: Investigation, entry: ModelEntry, other: str) -> GlassboxError:
    return GlassboxError(
        "bad_model",
        f"Investigation '{investigation.name}' is of {other}: {entry.provenance}, in {entry.precision} with "
        f"fingerprint {entry.fingerprint}. Restore that model, add this one under a new alias, or start another "
        "investigation.",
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
