"""The one model that a lab holds in memory, and its entry in an investigation's notebook."""

import gc
import os
from dataclasses import asdict
from pathlib import Path

from glassbox.backends.protocol import Backend, Precision
from glassbox.backends.table import backend_entry
from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.notebook.investigation import Investigation, budget


class Models:
    def __init__(self) -> None:
        self._key: tuple[object, ...] = ()
        self._backend: Backend | None = None

    def close(self) -> None:
        self._key, self._backend = (), None
        gc.collect()

    def load(
        self,
        investigation: Investigation,
        *,
        backend: str,
        model: str,
        device: str,
        precision: Precision,
        limit: int | None,
        question: str | None,
    ) -> Json:
        """Returns the notebook's entry. A budget or a question that is not given stays as it was."""
        path = Path(model).expanduser()
        is_local = path.exists()
        opened = self._open(backend, str(path.resolve()) if is_local else model, device, precision)
        source = (
            f"the local folder {path.resolve().name}, of unknown origin"
            if is_local
            else f"{model} on the Hugging Face Hub"
        )
        with investigation.log.writing() as writer:
            earlier = next((entry for entry in reversed(writer.entries) if entry["kind"] == "model"), None)
            if earlier and any(entry["kind"] == "dataset" for entry in writer.entries):
                _require_same(investigation, earlier, opened)
            body = {
                "model": _relative(path, investigation.folder) if is_local else model,
                "is_local": is_local,
                "provenance": source,
                **asdict(opened.stamp),
                "options": {"device": device, "precision": precision},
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
        model = str((investigation.folder / entry["model"]).resolve()) if entry["is_local"] else entry["model"]
        if entry["is_local"] and not Path(model).exists():
            raise GlassboxError(
                "bad_model", f"The model's folder '{model}' is gone. Call load_model with its new place."
            )
        opened = self._open(entry["backend"], model, **entry["options"])
        _require_same(investigation, entry, opened)
        return opened

    def _open(self, backend: str, model: str, device: str, precision: Precision) -> Backend:
        entry = backend_entry(backend)
        # A folder may have been written again since it was loaded.
        files = (
            sorted((f.name, f.stat().st_mtime_ns) for f in Path(model).iterdir() if f.is_file())
            if Path(model).is_dir()
            else []
        )
        key = (backend, model, device, precision, files)
        if self._backend is None or key != self._key:
            self.close()
            self._backend, self._key = entry.open(model, device, precision), key
        return self._backend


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
