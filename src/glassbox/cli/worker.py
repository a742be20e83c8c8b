"""The worker: a process that keeps a lab and its model in memory between calls of `glassbox tool`.

It serves one call at a time, cancels the call if the client exits, and ends after some idle seconds. All state is in
the investigation's folder, so it is safe to kill.
"""

import os
import select
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from glassbox.core.schema import Json
from glassbox.tools.call import call
from glassbox.tools.lab import Lab, stop_background_calls
from glassbox.tools.workers import PACKAGE, REPLY_SECONDS, receive, send

_POLL_SECONDS = 0.5


class _ClientGone(BaseException):
    """Raised to cancel a call whose client has exited."""


class Worker:
    def __init__(self, listener: socket.socket, idle_seconds: float) -> None:
        self._listener = listener
        listener.set_inheritable(False)
        self._address = Path(listener.getsockname())
        self._idle_seconds = idle_seconds
        self._lab = Lab(progress=self._progress)
        self._serving: Connection | None = None
        self._idle_since = time.monotonic()
        self._errors_sent = 0
        with tempfile.TemporaryFile() as errors:
            os.dup2(errors.fileno(), 2)  # Standard error now goes to this file, and keeps it open.

    def run(self) -> NoReturn:
        while True:
            if select.select([self._listener], [], [], _POLL_SECONDS)[0]:
                with suppress(OSError):
                    self._accept()
            elif not self._serving and time.monotonic() - self._idle_since > self._idle_seconds:
                self._leave()

    def _accept(self) -> None:
        connection = Connection(self._listener.accept()[0].detach())
        request = receive(connection, REPLY_SECONDS)
        # A client from another installation is turned away as if the worker were busy.
        if self._serving or not request or request.get("package", PACKAGE) != PACKAGE:
            with connection:
                send(connection, busy=True)
        elif request.get("leave"):
            self._leave()
        else:
            self._serving = connection
            threading.Thread(target=self._serve, args=(connection, request)).start()

    def _serve(self, connection: Connection, request: Json) -> None:
        with connection, suppress(_ClientGone, OSError):
            try:
                send(connection, accepted=True)
                reply = call(self._lab, request["name"], request["arguments"])
            finally:
                stop_background_calls(self._lab)
                errors = self._new_errors()
                self._idle_since, self._serving = time.monotonic(), None
            send(connection, reply=reply, errors=errors)

    def _progress(self, label: str, done: float) -> None:
        assert self._serving
        try:
            send(self._serving, label=label, done=done, errors=self._new_errors())
        except OSError:
            raise _ClientGone from None

    def _new_errors(self) -> str:
        """Return what has been written to standard error since the last time. The client shows it as its own."""
        written = os.pread(2, os.fstat(2).st_size - self._errors_sent, self._errors_sent)
        self._errors_sent += len(written)
        return written.decode(errors="replace")

    def _leave(self) -> NoReturn:
        self._address.unlink(missing_ok=True)
        self._lab.close()
        os._exit(0)  # The connection of whoever asked for this closes only now, when the memory is free.


if __name__ == "__main__":
    Worker(socket.socket(fileno=int(sys.argv[1])), float(sys.argv[2])).run()
