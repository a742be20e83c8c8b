"""Submits a job to NDIF and waits for it, against a deadline of our own: nnsight's blocking call has none."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import httpx
import nnsight
from nnsight.intervention.backends.remote import RemoteBackend, RemoteError
from torch import Tensor

from glassbox.backends import tensors
from glassbox.backends.ndif import host
from glassbox.backends.ndif.service import Service
from glassbox.backends.portable import kernel
from glassbox.core.errors import Code, GlassboxError
from glassbox.core.progress import PlanProgress

T = TypeVar("T")

_TRIES = 3
_REFUSALS: tuple[tuple[str, Code, str], ...] = (
    ("api key", "bad_key", "NDIF does not accept the key. Check NDIF_API_KEY."),
    ("could not deploy", "bad_model", "NDIF cannot deploy this model. list_models shows what is hosted."),
    ("below the minimum supported", "unsupported", "NDIF needs a newer nnsight or Python. Upgrade it."),
    ("exceeded the execution timeout", "timeout", "The job ran past NDIF's own time limit. Use shorter prompts."),
    ("out of memory", "out_of_memory", "The job did not fit on NDIF. Use shorter prompts."),
)


class Queue:
    def __init__(self, service: Service, model: Any, key: str, wiring: kernel.Data, timeout: float) -> None:
        self._service, self._model, self._key, self._wiring, self._timeout = service, model, key, wiring, timeout
        self.seconds = 0.0
        """The last job ran for this long, without its wait."""
        for module in (tensors, kernel, host):
            nnsight.register(module)

    def submit(self, job: kernel.Data, progress: PlanProgress) -> list[Tensor]:
        deadline = time.monotonic() + self._timeout
        remote = self._patiently(lambda: self._send(job))
        pause, started = 0.05, None
        while (result := self._patiently(remote.poll)) is None:
            state = remote.status.name.lower()
            started = started or (time.monotonic() if state == "running" else None)
            progress(0, f"NDIF: {state}")
            if time.monotonic() > deadline:
                raise GlassboxError(
                    "timeout",
                    f"NDIF gave no result in {self._timeout:g} s; the job is {state}. Try later, or raise "
                    "load_model's timeout.",
                )
            pause = min(2, 1.2 * pause)
            time.sleep(pause)
        self.seconds = time.monotonic() - started if started else 0
        return result["results"]

    def _send(self, job: kernel.Data) -> Any:
        model, wiring, run_job, remote_host = self._model, self._wiring, kernel.run_job, host.RemoteHost
        options = {"host": self._service.host, "api_key": self._service.key, "env": model._remoteable_get_env()}
        remote = RemoteBackend(self._key, blocking=False, **options)
        with model.session(backend=remote):
            results = nnsight.save(run_job(job, remote_host(model, wiring)))  # noqa: F841
        return remote

    def _patiently(self, request: Callable[[], T]) -> T:
        """Make a request, and try again only where the server was not reached, or failed in passing."""
        for attempt in range(_TRIES):
            try:
                return request()
            except (RemoteError, httpx.HTTPError, OSError) as error:
                cause = error.__cause__ if isinstance(error, RemoteError) else error
                answered = isinstance(cause, httpx.HTTPStatusError) and cause.response.status_code < 500
                if cause is None or answered:
                    raise self._refusal(str(error)) from None
                failure = self._service.unreachable(error)
            time.sleep(attempt)
        raise failure

    def _refusal(self, text: str) -> GlassboxError:
        for sign, code, message in _REFUSALS:
            if sign in text.lower():
                return GlassboxError(code, message)
        last = text.replace(self._service.key or "\0", "[key]").strip().splitlines()[-1][:300]
        return GlassboxError("unsupported", f"NDIF could not run the job: {last}. Try it on local-full, or later.")
