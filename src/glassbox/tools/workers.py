"""Finds the workers that keep a model between commands, and speaks to them.

A worker listens on a Unix socket, in a folder that only its user can enter. Messages are lines of JSON.
"""

import json
import os
import socket
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self

from glassbox.core.schema import Json

PACKAGE = str(Path(__file__).resolve().parents[1])
"""A command that runs in another checkout's folder imports that one, and its worker must not serve it."""
_ANSWER_SECONDS = 10


def private_folder(makes: bool = False) -> Path | None:
    """Return the sockets' folder, or None if there is none that is this user's alone."""
    if os.name != "posix":
        return None
    with suppress(OSError):
        folder = Path(os.environ.get("XDG_RUNTIME_DIR") or tempfile.gettempdir()) / f"glassbox-{os.getuid()}"
        if makes:
            folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o077:
            return folder
    return None


class Channel:
    """This is one end of a connection between a command and a worker."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._lines = connection.makefile("rb")

    @classmethod
    def to(cls, address: Path) -> Self:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(_ANSWER_SECONDS)
            connection.connect(str(address))
        except OSError:
            connection.close()
            raise
        return cls(connection)

    def send(self, **message: object) -> None:
        self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> Json:
        """Return the next message, which is empty if the other end has gone."""
        with suppress(OSError, ValueError):
            return json.loads(self._lines.readline())
        return {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lines.close()
        self.connection.close()


def dismiss_idle_workers() -> None:
    """End the workers that have nothing to do, so that the next model finds the memory that it would without them."""
    folder = private_folder()
    for address in folder.glob("*.socket") if folder else ():
        with suppress(OSError):
            try:
                with Channel.to(address) as channel:
                    channel.send(leave=True)
                    channel.receive()  # One that leaves says nothing, and its end closes with its process.
            except ConnectionRefusedError:
                address.unlink()
