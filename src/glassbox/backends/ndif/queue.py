"""Submits a job to NDIF and waits for it, against a deadline of our own: nnsight's blocking call has none.

The job's states arrive over a websocket. Polling for them can wait for ever, because the server stores only the state
that was written last, and a slow "queued" can land after "completed".
"""

import json
import time
from contextlib import closing
from typing import Any

import httpx
import nnsight
import websocket
from nnsight.intervention.backends.remote import RemoteBackend, RemoteError
from torch import Tensor

from glassbox.backends import reads, tensors
from glassbox.backends.ndif import host
from glassbox.backends.ndif.service import REQUEST_TIMEOUT, Service, is_transient, with_retries
from glassbox.backends.portable import kernel
from glassbox.core.errors import Code, GlassboxError
from glassbox.core.progress import PlanProgress

_FAILURES = (RemoteError, httpx.HTTPError, websocket.WebSocketException, OSError)
_PROGRESS_SECONDS = 2
_TRANSIENT = ("try again", "runner socket", "runner process exited", "preempted", "ray.exceptions", "cuda error")
"""NDIF uses these words where a replica or a sandbox failed, and the job itself did not."""
_MAX_BYTES = 500 * 10**6
"""The server keeps a request as one Redis value, which holds 512 MB."""
_REFUSALS: tuple[tuple[str, Code, str], ...] = (
    (
        "hotswapping is not supported",
        "bad_model",
        "NDIF does not keep this model loaded, and this key may not load others. Use a pinned model, which "
        "list_models shows, or ask NDIF for hotswapping.",
    ),
    ("api key", "bad_key", "NDIF does not accept the key. Check NDIF_API_KEY."),
    ("could not deploy", "bad_model", "NDIF cannot deploy this model. list_models shows what is hosted."),
    ("below the minimum supported", "unsupported", "NDIF needs a newer nnsight or Python. Upgrade it."),
    ("exceeded the execution timeout", "timeout", "The job ran past NDIF's own time limit. Use shorter prompts."),
    ("out of memory", "out_of_memory", "The job did not fit on NDIF. Use shorter prompts."),
)


class _Sender(RemoteBackend):  # type: ignore[misc]
    """Sends a trace and returns at once. Its states go to the websocket that `session_id` names."""

    session_id: str

    def request(self, request: Any, tracer: Any) -> None:
        request.session_id = self.session_id
        payload = self._serialize(tracer)
        if len(payload) > _MAX_BYTES:
            raise GlassboxError(
                "out_of_memory",
                f"The job has {len(payload) / 1e6:.0f} MB, and NDIF takes {_MAX_BYTES / 1e6:.0f}. A top-k SAE and an "
                "error term travel whole with each job. Use a smaller SAE, fewer features, or a local backend.",
            )
        self.send(request, payload)


class Queue:
    def __init__(self, service: Service, model: Any, key: str, wiring: reads.Data, timeout: float) -> None:
        self._service, self._model, self._key, self._wiring, self._timeout = service, model, key, wiring, timeout
        self.seconds = 0.0
        """The last job ran for this long, without its wait."""
        for module in (tensors, reads, kernel, host):
            nnsight.register(module)

    def submit(self, job: reads.Data, progress: PlanProgress) -> list[Tensor]:
        """Run a job, and send it again after a transient failure."""
        deadline = time.monotonic() + self._timeout

        def sleep(seconds: float) -> None:
            for _ in range(round(seconds)):
                progress(0, "NDIF: waiting to send it again")  # The caller cancels by raising here.
                time.sleep(1)

        try:
            return with_retries(lambda: self._run(job, progress, deadline), _should_retry, sleep)
        except _FAILURES as error:
            if _should_retry(error):
                raise self._service.unreachable(self._last_line(str(error) or repr(error))) from None
            raise self._refusal(str(error)) from None

    def _run(self, job: reads.Data, progress: PlanProgress, deadline: float) -> list[Tensor]:
        model, wiring, run_job, remote_host = self._model, self._wiring, kernel.run_job, host.RemoteHost
        sender = _Sender(self._key, host=self._service.host, api_key=self._service.key, env=model._remoteable_get_env())
        address = f"{sender.ws_host}/subscribe"
        # A redirect would carry the key to another host.
        connection = websocket.create_connection(
            address, REQUEST_TIMEOUT, header=self._service.headers, redirect_limit=0
        )
        with closing(connection):
            sender.session_id = json.loads(_receive(connection))["session_id"]
            with model.session(backend=sender):
                results = nnsight.save(run_job(job, remote_host(model, wiring)))  # noqa: F841
            return self._wait(sender, connection, progress, deadline)

    def _wait(
        self, sender: _Sender, connection: websocket.WebSocket, progress: PlanProgress, deadline: float
    ) -> list[Tensor]:
        connection.settimeout(_PROGRESS_SECONDS)
        state, started = "received", None
        while time.monotonic() < deadline:
            progress(0, f"NDIF: {state}")
            try:
                response = sender.parse(_receive(connection))
            except websocket.WebSocketTimeoutException:
                continue
            if (saved := sender.handle(response)) is not None:
                self.seconds = time.monotonic() - started if started else 0
                return saved["results"]
            if response.status.name != "LOG":
                state = response.status.name.lower()
            if response.status.name == "RUNNING":
                started = time.monotonic()
        raise GlassboxError(
            "timeout",
            f"NDIF gave no result in {self._timeout:g} s; the job is {state}. "
            "Try later, or raise load_model's timeout.",
        )

    def _refusal(self, text: str) -> GlassboxError:
        code: Code
        for sign, code, message in _REFUSALS:
            if sign in text.lower():
                return GlassboxError(code, message)
        # Only a job that ran and raised says something of the model. At load, that withdraws a kind of site.
        code = "unsupported" if _has_run(text) else "unreachable"
        return GlassboxError(
            code, f"NDIF could not run the job: {self._last_line(text)}. Try it on local-full, or later."
        )

    def _last_line(self, text: str) -> str:
        return text.replace(self._service.key or "\0", "[key]").strip().splitlines()[-1][:300]


def _receive(connection: websocket.WebSocket) -> str | bytes:
    """Read one message. An empty one means that the server has closed the connection."""
    if message := connection.recv():
        return message
    raise ConnectionError("the connection was closed")


def _has_run(failure: str) -> bool:
    return "Traceback" in failure


def _should_retry(error: BaseException) -> bool:
    """Return whether a failure lies with the network or the service, so that the same job may yet succeed."""
    cause = error.__cause__ if isinstance(error, RemoteError) else error
    if cause is None:
        text = str(error).lower()
        return any(sign in text for sign in _TRANSIENT) and not any(sign in text for sign, _, _ in _REFUSALS)
    return is_transient(cause) if isinstance(cause, httpx.HTTPError) else isinstance(error, _FAILURES)
