"""The models that a lab holds in memory, and their entries in an investigation's notebook.

An investigation has its first model, and may have others of the same shape, each under an alias.
"""

import gc
import os
from collections.abc import Collection
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from glassbox.backends.protocol import Backend, Source
from glassbox.backends.table import backend_entry
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.progress import Progress
from glassbox.core.schema import Json
from glassbox.notebook.investigation import FIRST_MODEL, Investigation, budget

if TYPE_CHECKING:
    from glassbox.lab.runner import Setting


class Models:
    def __init__(self) -> None:
        self._opened: list[tuple[object, Backend]] = []
        self._handed: dict[tuple[Path, str | None], Backend] = {}
        """Models that were in memory cannot be opened again, so they stay while their investigation goes on."""

    def close(self) -> None:
        self._release(None, ())

    def load(
        self, investigation: Investigation, backend: str, source: Source, alias: str | None, settings: Json
    ) -> Json:
        """Returns the notebook's entry. A budget or a question in `settings` that is None stays as it was."""
        if alias == FIRST_MODEL:
            raise GlassboxError("bad_argument", f"'{alias}' means the model without an alias. Choose another.")
        options, origin = _options(backend, source), _origin(source, backend, investigation.folder)
        if origin["where"] == "disk":
            source = replace(source, model=str((investigation.folder.resolve() / origin["model"]).resolve()))
        opened = self._open(investigation, backend, source, ())
        with investigation.log.writing() as writer:
            loads = [entry for entry in writer.entries if entry["kind"] == "model"]
            earlier = next((entry for entry in reversed(loads) if entry["alias"] == alias), None)
            if earlier and any(entry["kind"] == "dataset" for entry in writer.entries):
                _require_same(investigation, earlier, opened)
            if alias:
                _require_alike(investigation.model(), opened)
            body = {
                **origin,
                **asdict(opened.stamp),
                "alias": alias,
                "options": options,
                "device": opened.device,
                "architecture": asdict(opened.architecture),
                "budget": budget(loads)["limit"] if settings.get("budget") is None else settings["budget"],
                "question": settings.get("question") or (loads[-1]["question"] if loads else None),
                "notes": opened.notes,
            }
            if origin["where"] == "memory":
                self._handed[investigation.folder, alias] = opened
            return writer.append("model", body)

    def add(self, investigation: Investigation, backend: str, model: str | None) -> str:
        """Load a model beside the first, by default of the same name, and return the alias that it is given."""
        if model is None and (first := investigation.model())["where"] not in ("hub", "ndif"):
            raise GlassboxError("bad_argument", f"Name the model for {backend} to run, with model.")
        source = Source(model or first["model"])
        alias = f"{Path(str(source.model)).name} on {backend}"
        self.load(investigation, backend, source, alias, {})
        return alias

    def setting(self, investigation: Investigation, alias: str | None, progress: Progress) -> "Setting":
        from glassbox.lab.runner import Setting

        alias = None if alias == FIRST_MODEL else alias
        backend = self._of(investigation, alias)
        return Setting(
            investigation, backend, alias, progress, lambda other, kept: self._of(investigation, other, [kept])
        )

    def _of(self, investigation: Investigation, alias: str | None = None, beside: Collection[Backend] = ()) -> Backend:
        """One of the investigation's models, loaded again if need be. That frees all others but those `beside` it."""
        entry = investigation.model(alias)
        if entry["where"] == "memory":
            return _intact(self._handed.get((investigation.folder, alias)), entry)
        on_disk = entry["where"] == "disk"
        model = str((investigation.folder / entry["model"]).resolve()) if on_disk else entry["model"]
        if on_disk and not Path(model).exists():
            raise GlassboxError("bad_model", f"The model '{model}' is gone. Call load_model with its new place.")
        source = Source(model, withdrawn=entry["architecture"]["withdrawn"], **entry["options"])
        opened = self._open(investigation, entry["backend"], source, beside)
        _require_same(investigation, entry, opened)
        return opened

    def _open(self, investigation: Investigation, backend: str, source: Source, beside: Collection[Backend]) -> Backend:
        # A model in memory may have been trained since, and one on the disk written again.
        key = (backend, source, _written(Path(source.model))) if isinstance(source.model, str) else None
        if key and (held := [each for own, each in self._opened if own == key]):
            return held[0]
        self._release(investigation.folder, beside)
        opened = backend_entry(backend).open(source)
        if key:
            self._opened.append((key, opened))
        return opened

    def _release(self, spared: Path | None, beside: Collection[Backend]) -> None:
        held = len(self._opened) + len(self._handed)
        self._opened = [(key, each) for key, each in self._opened if each in beside]
        self._handed = {key: each for key, each in self._handed.items() if key[0] == spared}
        if len(self._opened) + len(self._handed) < held:
            gc.collect()


def _options(backend: str, source: Source) -> Json:
    """Those that were set. One that the backend would ignore is an error."""
    heeded, named = backend_entry(backend).options, isinstance(source.model, str)
    given = {f.name: value for f in fields(source)[1:] if (value := getattr(source, f.name)) != f.default}
    if not named and "tokenizer" not in heeded:
        raise GlassboxError("bad_model", f"{backend} cannot take a model in memory. Use local-full.")
    heeded = tuple(name for name in heeded if (name != "tokenizer") == named or name == "memory")
    if ignored := given.keys() - heeded:
        takes = f"{backend} takes {listed(heeded)}" if named else "A model in memory stays as it is"
        raise GlassboxError("bad_argument", f"{takes}, so {min(ignored)} does not apply. Leave it out.")
    return given if named else {}


def _origin(source: Source, backend: str, folder: Path) -> Json:
    """Where the weights are from, and how a later process finds them."""
    if not isinstance(model := source.model, str):
        name = type(model).__name__
        return {"model": name, "where": "memory", "provenance": f"a {name} in memory, of unknown origin"}
    if backend == "ndif":
        return {"model": model, "where": "ndif", "provenance": f"{model}, as NDIF serves it"}
    places = (Path(model).expanduser(), Path(os.environ.get("GLASSBOX_GGUF_DIR", "")).expanduser() / model)
    if path := next((place for place in places[: 1 + (backend == "local-gguf")] if place.exists()), None):
        provenance = f"the local {'folder' if path.is_dir() else 'file'} {path.resolve().name}, of unknown origin"
        return {"model": _relative(path, folder), "where": "disk", "provenance": provenance}
    publisher, revision = model.rpartition("/")[0], f" at {source.revision}" * bool(source.revision)
    provenance = f"{model}{revision} on the Hugging Face Hub" + f", as {publisher} published it" * bool(publisher)
    return {"model": model, "where": "hub", "provenance": provenance}


def _intact(backend: Backend | None, entry: Json) -> Backend:
    if backend is None or backend.stamp.fingerprint != entry["fingerprint"]:
        raise GlassboxError(
            "no_model",
            "This investigation's model was in memory. Hand it over again, or name a saved copy, with load_model.",
        )
    if not backend.is_intact():
        raise GlassboxError(
            "bad_model", "The model's weights have changed since it was handed over. Start another investigation."
        )
    return backend


def _written(path: Path) -> list[tuple[str, int]]:
    files = path.iterdir() if path.is_dir() else [path]
    return sorted((file.name, file.stat().st_mtime_ns) for file in files if file.is_file())


def _require_same(investigation: Investigation, entry: Json, opened: Backend) -> None:
    if opened.stamp.fingerprint != entry["fingerprint"]:
        raise GlassboxError(
            "bad_model",
            f"Investigation '{investigation.name}' is of other weights: {entry['provenance']}, "
            f"in {entry['precision']} with fingerprint {entry['fingerprint']}, not {opened.stamp.fingerprint}. "
            "Add these under a new alias, or start another investigation.",
        )


def _require_alike(first: Json, opened: Backend) -> None:
    """So that a site or a direction means the same in both."""
    theirs, ours = (
        ([layer["heads"] for layer in each["layers"]], each["width"])
        for each in (first["architecture"], asdict(opened.architecture))
    )
    if theirs != ours:
        raise GlassboxError(
            "bad_model",
            f"This model has other layers, heads or width than {first['provenance']}. Start another investigation.",
        )


def _relative(path: Path, start: Path) -> str:
    try:
        return Path(os.path.relpath(path.resolve(), start.resolve())).as_posix()
    except ValueError:  # On another Windows drive
        return str(path.resolve())
