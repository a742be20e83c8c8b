"""Downloads a checkpoint's files from the Hugging Face Hub, with progress and clear errors."""

import json
import logging
import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub.errors import EntryNotFoundError, GatedRepoError
from tqdm import tqdm
from transformers.utils.hub import cached_file

from glassbox.backends.devices import is_out_of_memory
from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Progress
from glassbox.core.schema import Json

_POLL_SECONDS = 0.5
_HANDLED_WARNINGS = ("LOAD REPORT", "fix_mistral_regex")


def file_of(name: str, file: str, revision: str | None) -> Path | None:
    """Return a file of a folder or of a repository, or None if it has no such file."""
    path = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


def json_at(path: Path | None) -> Json:
    return json.loads(path.read_bytes()) if path and path.is_file() else {}


def download_weights(name: str, revision: str | None, progress: Progress) -> None:
    """Fetch a repository's safetensors. transformers fetches weights of any other kind itself."""
    index = json_at(file_of(name, "model.safetensors.index.json", revision))
    shards = sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]
    for number, shard in enumerate(shards, 1):
        with suppress(EntryNotFoundError):
            _Download(name, shard, revision).follow(partial(progress, f"downloading file {number} of {len(shards)}"))


class _Download:
    """Downloads in a separate thread, so that the calling thread can report progress and cancel."""

    def __init__(self, name: str, file: str, revision: str | None) -> None:
        self._done = 0.0
        self._result: Future[str] = Future()
        fetch: Any = partial(huggingface_hub.hf_hub_download, name, file, revision=revision)
        threading.Thread(target=self._run, args=(fetch,), daemon=True).start()

    def follow(self, report: Callable[[float], None]) -> None:
        """Report progress until it ends. If the caller cancels, the download continues into the cache."""
        while not wait([self._result], _POLL_SECONDS).done:
            report(self._done)
        self._result.result()
        if self._done:
            report(1)

    def _run(self, fetch: Callable[..., str]) -> None:
        try:
            self._result.set_result(fetch(tqdm_class=partial(_Bar, self._advance)))
        except Exception as error:
            self._result.set_exception(error)

    def _advance(self, done: float) -> None:
        self._done = max(self._done, done)


class _Bar(tqdm):  # type: ignore[misc]
    """A tqdm bar that draws nothing and forwards its progress to ours."""

    def __init__(self, report: Callable[[float], None], *args: Any, **kwargs: Any) -> None:
        self._report = report
        super().__init__(*args, **kwargs | {"disable": False, "mininterval": 0, "miniters": 1, "file": _Nowhere()})

    def update(self, n: float | None = 1) -> None:
        if super().update(n) and self.total:
            self._report(self.n / self.total)


class _Nowhere:
    def write(self, text: str) -> None:
        """Drop what a bar draws."""


class _Warnings(logging.Handler):
    """Collects transformers' warnings, except those whose cause the loader deals with itself."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        text = " ".join(record.getMessage().split())
        if not any(sign in text for sign in _HANDLED_WARNINGS) and text[:300] not in self.texts:
            self.texts.append(text[:300])


@contextmanager
def reporting_to(progress: Progress) -> Iterator[list[str]]:
    """Send transformers' progress to ours, and yield a list that receives its warnings."""
    logger, warnings = logging.getLogger("transformers"), _Warnings()
    before = logger.handlers, logger.level, logger.propagate
    logger.handlers, logger.propagate = [warnings], False
    logger.setLevel(logging.WARNING)
    set_hook: Any = transformers.utils.logging.set_tqdm_hook
    hook = set_hook(lambda _, args, kwargs: _Bar(partial(progress, "reading the weights"), *args, **kwargs))
    try:
        yield warnings.texts
    finally:
        logger.handlers, level, logger.propagate = before
        logger.setLevel(level)
        set_hook(hook)


def refusal(name: str, error: Exception) -> GlassboxError:
    if is_out_of_memory(error):
        return GlassboxError(
            "out_of_memory", f"'{name}' does not fit. Set precision to bfloat16, or use a smaller one."
        )
    if isinstance(error, pickle.UnpicklingError) or "trust_remote_code" in str(error):
        return GlassboxError(
            "unsupported", f"Loading '{name}' would run code that it ships. If you trust it, set GLASSBOX_TRUST_CODE=1."
        )
    if any(isinstance(each, GatedRepoError) for each in (error, error.__cause__)):
        return GlassboxError(
            "bad_model",
            f"'{name}' is gated. Accept its licence on its page of the Hugging Face Hub, and set HF_TOKEN to a token "
            "of that account, or run hf auth login.",
        )
    cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")
    return GlassboxError(
        "bad_model",
        f"Cannot load '{name}': {cause}. Give a causal language model's hub name or folder; list_models shows some.",
    )
