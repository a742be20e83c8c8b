"""Sends a tool call to a worker that keeps the model in memory, starting one if needed. Workers are optional."""

import hashlib
import math
import os
import socket
import subprocess
import sys
import sysconfig
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Progress
from glassbox.core.schema import Json
from glassbox.tools.workers import PACKAGE, REPLY_SECONDS, private_folder, receive, send

_IDLE_SECONDS = 600
_NEED_A_MODEL = ("load_model", "run_experiment", "verify_hypothesis")
_SHELL_VARIABLES = {"_", "SHLVL", "OLDPWD", "COLUMNS", "LINES"}


def call_through_worker(name: str, arguments: Any, progress: Progress) -> Json | None:
    """Return the tool's reply, or None if no worker took the call."""
    idle_seconds = _idle_seconds()
    folder = private_folder(makes=True) if idle_seconds and name in _NEED_A_MODEL else None
    if folder is None:
        return None
    try:
        connection = _connected(folder / f"{_environment_digest()}.sock", idle_seconds)
    except OSError:
        return None
    with connection:
        with suppress(OSError):
            send(connection, name=name, arguments=arguments, package=PACKAGE)
        if not receive(connection, REPLY_SECONDS).get("accepted"):
            return None
        while message := receive(connection):
            sys.stderr.write(message["errors"])
            if "reply" in message:
                return message["reply"]
            progress(message["label"], message["done"])
    raise GlassboxError(
        "crashed",
        "The worker that keeps the model ended during this call, perhaps for want of memory. notebook_read shows "
        "whether the result was recorded. If not, make the call again.",
    )


def _idle_seconds() -> float:
    with suppress(ValueError):
        seconds = float(os.environ.get("GLASSBOX_WORKER") or _IDLE_SECONDS)
        if 0 <= seconds < math.inf:
            return seconds
    raise GlassboxError(
        "bad_argument",
        "GLASSBOX_WORKER is the seconds for which an idle worker stays. Set it to a number, or 0 for none.",
    )


def _environment_digest() -> str:
    """Hash everything but the arguments that a call may depend on.

    A worker serves only commands with the same digest.
    """
    environment = sorted(item for item in os.environ.items() if item[0] not in _SHELL_VARIABLES)
    code = [Path(sysconfig.get_path("purelib")), *sorted(Path(__file__).parents[1].rglob("*.py"))]
    namespaces = [link.readlink() for link in sorted(Path("/proc/self/ns").glob("*"))]
    mask = os.umask(0o077)
    os.umask(mask)
    process = sys.executable, __file__, Path.cwd(), Path().stat().st_ino, namespaces, mask, os.getgroups()
    surroundings = environment, process, [path.stat().st_mtime_ns for path in code]
    return hashlib.sha256(ascii(surroundings).encode()).hexdigest()[:16]


def _connected(address: Path, idle_seconds: float) -> Connection:
    with suppress(FileNotFoundError, ConnectionRefusedError):
        return Client(str(address))
    address.unlink(missing_ok=True)
    # The socket listens before the worker has started, so nothing need wait for that.
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen()
        command = [sys.executable, "-P", "-m", "glassbox.cli.worker", str(listener.fileno()), str(idle_seconds)]
        nothing = subprocess.DEVNULL
        subprocess.Popen(
            command, stdin=nothing, stdout=nothing, stderr=nothing, pass_fds=[listener.fileno()], start_new_session=True
        )
    return Client(str(address))
