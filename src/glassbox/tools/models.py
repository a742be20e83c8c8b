"""The one model that a lab holds in memory, and its entry in an investigation's notebook."""

import gc
import os
from dataclasses import asdict, replace
from pathlib import Path

from glassbox.backends.protocol import Backend, Source
from glassbox.backends.table import backend_entry
from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.notebook.investigation import Investigation, budget


class Models:
    def __init__(self) -> None:
        self._key: tuple[object, ...] = ()
        self._backend: Backend | None = None

    def close(self) -> None:
        held, self._key, self._backend = self._backend is not None, (), None
        if held:
            gc.collect()

    def load(
        self, investigation: Investigation, backend: str, source: Source, limit: int | None, question: str | None
    ) -> Json:
        """Returns the notebook's entry. A budget or a question that is not given stays as it was."""
        if source.tokenizer is not None and isinstance(source.model, str):
            raise GlassboxError("bad_argument", "tokenizer goes with a model in memory. Leave it out.")
        origin = _origin(source.model, investigation.folder)
        if isinstance(source.model, str) and origin["where"] == "disk":
            source = replace(source, model=str(Path(source.model).expanduser().resolve()))
        opened = self._open(backend, source)
        with investigation.log.writing() as writer:
            earlier = next((entry for entry in reversed(writer.entries) if entry["kind"] == "model"), None)
            if earlier and any(entry["kind"] == "dataset" for entry in writer.entries):
                _require_same(investigation, earlier, opened)
            body = {
                **origin,
                **asdict(opened.stamp),
                "options": {"device": source.device, "precision": source.precision},
                "device": opened.device,
                "architecture": asdict(opened.architecture),
                "budget": budget(writer.entries)["limit"] if limit is None else limit,
                "question": question or (earlier and earlier["question"]),
                "notes": opened.notes,
            }
            return writer.append("model", body)

    def of(self, investigation: Investigation) -> Backend:
        """The investigation's model, loaded again if this process does not hold it."""
        entry = investigation.model()
        if entry["where"] == "memory":
            return self._handed_over(entry)
        on_disk = entry["where"] == "disk"
        model = str((investigation.folder / entry["model"]).resolve()) if on_disk else entry["model"]
        if on_disk and not Path(model).exists():
            raise GlassboxError("bad_model", f"The model '{model}' is gone. Call load_model with its new place.")
        opened = self._open(entry["backend"], Source(model, **entry["options"]))
        _require_same(investigation, entry, opened)
        return opened

    def _handed_over(self, entry: Json) -> Backend:
        if self._backend is None or self._backend.stamp.fingerprint != entry["fingerprint"]:
            raise GlassboxError(
                "no_model",
                "This investigation's model was in memory. Hand it over again, or name a saved copy, with load_model.",
            )
        if not self._backend.is_intact():
            raise GlassboxError(
                "bad_model", "The model's weights have changed since it was handed over. Start another investigation."
            )
        return self._backend

    def _open(self, backend: str, source: Source) -> Backend:
        entry = backend_entry(backend)
        # A model in memory may have been trained since, and one on the disk written again.
        key = (backend, source, _written(Path(source.model))) if isinstance(source.model, str) else ()
        if self._backend is None or not key or key != self._key:
            self.close()
            self._backend, self._key = entry.open(source), key
        return self._backend


def _origin(model: object, folder: Path) -> Json:
    """Where the weights are from, and how a later process finds them."""
    if not isinstance(model, str):
        name = type(model).__name__
        return {"model": name, "where": "memory", "provenance": f"a {name} in memory, of unknown origin"}
    if (path := Path(model).expanduser()).exists():
        provenance = f"the local {'folder' if path.is_dir() else 'file'} {path.resolve().name}, of unknown origin"
        return {"model": _relative(path, folder), "where": "disk", "provenance": provenance}
    publisher = model.rpartition("/")[0]
    provenance = f"{model} on the Hugging Face Hub" + f", as {publisher} published it" * bool(publisher)
    return {"model": model, "where": "hub", "provenance": provenance}


def _written(path: Path) -> list[tuple[str, int]]:
    files = path.iterdir() if path.is_dir() else [path]
    return sorted((file.name, file.stat().st_mtime_ns) for file in files if file.is_file())


def _require_same(investigation: Investigation, entry: Json, opened: Backend) -> None:
    if opened.stamp.fingerprint != entry["fingerprint"]:
        raise GlassboxError(
            "bad_model",
            f"Investigation '{investigation.name}' is of other weights: {entry['provenance']}, "
            f"in {entry['precision']} with fingerprint {entry['fingerprint']}, not {opened.stamp.fingerprint}. "
            "Start another investigation.",
        )


def _relative(path: Path, start: Path) -> str:
    try:
        return Path(os.path.relpath(path.resolve(), start.resolve())).as_posix()
    except ValueError:  # On another Windows drive
        return str(path.resolve())
