"""Runs a backend in a separate process, so that a library that crashes, hangs or prints cannot harm the lab.

Run as a module, this is that process. The two ends exchange pickles over its standard streams.
"""

import importlib
import os
import pickle
import subprocess
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import attrgetter
from typing import IO, Any

from glassbox.backends.protocol import ModelSource
from glassbox.backends.registry import lacking
from glassbox.core.errors import GlassboxError
from glassbox.core.graph import Attributions, GraphRequest
from glassbox.core.plan import Array, Plan, Weights
from glassbox.core.progress import PlanProgress, unwatched
from glassbox.core.tokenizer import Tokenizer, Tokens

_DESCRIPTION = ("stamp", "identity", "architecture", "offers", "device", "epsilon", "notes", "remark")
_TOKENIZER = ("bos", "ends", "adds_bos", "has_text")


class Worker:
    def __init__(self, opener: str, source: ModelSource, what: str, secret: str = "") -> None:
        """`opener` is a function from a source to a backend, as module:name.

        `secret` is redacted from every message.
        """
        self._first_message, self._what, self._secret = (opener, source), what, secret
        self._process: subprocess.Popen[bytes] | None = None
        self._log: deque[bytes] = deque(maxlen=200)
        self.description = self._start()

    def call(self, name: str, *arguments: Any, progress: PlanProgress = unwatched) -> Any:
        """Call a method of the backend. After a crash or a cancellation, the next call starts the process again."""
        if self._process is None:
            stamp = self._start()["stamp"]
            if stamp != self.description["stamp"]:
                self._stop()
                raise GlassboxError("bad_model", f"The model has changed, to {stamp}. Call load_model again.")
        return self._exchange((name, arguments), progress)

    def _start(self) -> dict[str, Any]:
        pipe = subprocess.PIPE
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], stdin=pipe, stdout=pipe, stderr=pipe
        )
        self._log.clear()
        self._listener = threading.Thread(target=_listen, args=(process.stderr, self._log), daemon=True)
        self._listener.start()
        self._end = weakref.finalize(self, _end, process)
        try:
            return self._exchange(self._first_message, unwatched)
        except GlassboxError:
            self._stop()
            raise

    def _stop(self) -> None:
        self._end()
        self._process = None

    def _exchange(self, message: object, progress: PlanProgress) -> Any:
        assert self._process and self._process.stdin and self._process.stdout
        try:
            # A pipe to a process that has ended raises EPIPE, or on Windows EINVAL. Reading then meets its end.
            with suppress(OSError):
                _send(self._process.stdin, message)
            while (reply := pickle.load(self._process.stdout))[0] == "progress":
                progress(*reply[1:])
        except (EOFError, pickle.UnpicklingError):
            raise self._crash() from None
        except BaseException:
            self._stop()
            raise
        if reply[0] == "error":
            raise (reply[3] if reply[3:] else GlassboxError)(reply[1], self._scrubbed(reply[2]))
        return reply[1]

    def _crash(self) -> GlassboxError:
        self._stop()
        self._listener.join(1)
        lines = [self._scrubbed(line.decode(errors="replace")).strip() for line in self._log]
        causes = [line for line in lines if any(word in line.lower() for word in ("assert", "error", "fatal"))]
        cause = f": {causes[-1][-300:]}" if causes else ""
        return GlassboxError(
            "crashed", f"{self._what} crashed{cause}. Nothing was recorded, and the next call starts it again."
        )

    def _scrubbed(self, text: str) -> str:
        return text.replace(self._secret, "[key]") if self._secret else text


class Isolated:
    """A backend that forwards every call to the worker process."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.tokenizer: Tokenizer = _Tokenizer(worker)
        (
            self.stamp,
            self.identity,
            self.architecture,
            self.offers,
            self.device,
            self.epsilon,
            self.notes,
            self.remark,
        ) = (worker.description[name] for name in _DESCRIPTION)

    def run(self, plan: Plan, progress: PlanProgress = unwatched) -> list[Array]:
        return self._worker.call("run", plan, progress=progress)

    def can_upcast(self) -> bool:
        return False

    def weights(self, wanted: Weights) -> Array:
        return self._worker.call("weights", wanted)

    def attribute(self, request: GraphRequest) -> Attributions:
        raise lacking(self.stamp.backend, "make the model linear", ["gradients", "weights"])

    def changed_parts(self) -> list[str]:
        return []


class _Tokenizer:
    def __init__(self, worker: Worker) -> None:
        self.bos, self.ends, self.adds_bos, self.has_text = (worker.description[name] for name in _TOKENIZER)
        self._call = lru_cache(2**16)(worker.call)

    def encode(self, text: str) -> Tokens:
        return self._call("tokenizer.encode", text)

    def decode(self, ids: Sequence[int]) -> str:
        return self._call("tokenizer.decode", tuple(ids))

    def piece(self, token: int) -> str:
        return self._call("tokenizer.piece", token)

    def render(self, messages: Sequence[Mapping[str, str]], options: Mapping[str, object]) -> str:
        return self._call.__wrapped__("tokenizer.render", messages, options)


def _send(stream: IO[bytes], message: object) -> None:
    stream.write(pickle.dumps(message))
    stream.flush()


def _listen(stream: IO[bytes], log: deque[bytes]) -> None:
    with stream:
        log.extend(stream)


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
    for stream in (process.stdin, process.stdout):
        try:
            stream.close()  # type: ignore[union-attr]
        except OSError:
            continue  # It held bytes that nobody will read.


def _serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    backend: Any = None

    def opened(opener: str, source: ModelSource) -> dict[str, Any]:
        nonlocal backend
        module, name = opener.split(":")
        backend = getattr(importlib.import_module(module), name)(source)
        return {n: getattr(backend, n) for n in _DESCRIPTION} | {n: getattr(backend.tokenizer, n) for n in _TOKENIZER}

    def called(name: str, arguments: tuple[Any, ...]) -> Any:
        if name == "run":
            return backend.run(*arguments, lambda *state: _send(replies, ("progress", *state)))
        return attrgetter(name)(backend)(*arguments)

    while True:
        try:
            message = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            _send(replies, ("result", (called if backend else opened)(*message)))
        except GlassboxError as error:
            _send(replies, ("error", error.code, error.message, type(error)))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            _send(replies, ("error", "internal", f"A fault in glassbox, in {place.name}: {error!r}. Please report it."))


if __name__ == "__main__":
    _serve()
