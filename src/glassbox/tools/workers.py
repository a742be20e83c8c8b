"""Finds the worker processes that keep a model in memory between commands, and exchanges messages with them.

A worker listens on a Unix socket, in a folder that only its user can enter. A message is a JSON object.
"""

import json
import os
import stat
import tempfile
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path

from glassbox.core.schema import Json

PACKAGE = str(Path(__file__).resolve().parents[1])
"""A command that runs in another checkout's folder imports that one, and its worker must not serve it."""
REPLY_SECONDS = 10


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


def send(connection: Connection, **message: object) -> None:
    connection.send_bytes(json.dumps(message).encode())


def receive(connection: Connection, timeout: float | None = None) -> Json:
    """Return the next message, or an empty one if the other end has closed or the timeout has passed."""
    with suppress(OSError, EOFError, ValueError):
        if connection.poll(timeout):
            return json.loads(connection.recv_bytes())
    return {}


def stop_idle_workers() -> None:
    """End the workers that have nothing to do, so that the next model finds the memory that it would without them."""
    folder = private_folder()
    for address in folder.glob("*.sock") if folder else ():
        with suppress(OSError):
            try:
                with Client(str(address)) as connection:
                    send(connection, leave=True)
                    receive(connection, REPLY_SECONDS)  # The connection closes once the worker has freed its memory.
            except ConnectionRefusedError:
                address.unlink()
