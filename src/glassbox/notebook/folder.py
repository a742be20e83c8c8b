"""Reads and writes an investigation's files, whether they lie in its folder or are packed in an archive beside it.

A packed investigation is `NAME.records.zip`, which holds the files of the folder `NAME`. It is read where it is, and
unpacked before anything is added to its notebook.
"""

import errno
import os
import re
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from glassbox.core.errors import GlassboxError
from glassbox.core.trust import user_path

NOTEBOOK = "notebook.jsonl"
ARCHIVE_SUFFIX = ".records.zip"
_STATE = re.compile(r"notebook\.jsonl|(records|datasets|directions|saes|families)/\w+\.\w+")
"""Only these are unpacked. All else can be written again, and an archive may come from anyone."""
_MAX_BYTES = 2**31


def archive_of(folder: Path) -> Path:
    return folder.parent / (folder.name + ARCHIVE_SUFFIX)


def is_packed(folder: Path) -> bool:
    """Return whether the archive holds the investigation. A folder with a notebook of its own always comes first."""
    return not (folder / NOTEBOOK).exists() and archive_of(folder).is_file()


def read_file(folder: Path, relative: str) -> bytes:
    """Return a file's bytes, or none if it is missing."""
    if not is_packed(folder):
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return (folder / relative).read_bytes()
        return b""
    with _opened(folder) as archive:
        return archive.read(relative) if relative in archive.namelist() else b""


def unpack(folder: Path) -> None:
    """Unpack the investigation, with its notebook last, so that it stays packed until all of it is there."""
    with _opened(folder) as archive:
        names = filter(_STATE.fullmatch, archive.namelist())
        for name in sorted(names, key=lambda name: name == NOTEBOOK):
            write_whole(folder / name, archive.read(name))


@contextmanager
def _opened(folder: Path) -> Iterator[zipfile.ZipFile]:
    path = archive_of(folder)
    try:
        with zipfile.ZipFile(path) as archive:
            if NOTEBOOK not in archive.namelist():
                raise GlassboxError("damaged", f"'{path}' has no {NOTEBOOK} at its top. Unzip it, or move it away.")
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                raise GlassboxError("bad_file", f"'{path}' holds over 2 GB. Unzip it into '{folder}'.")
            yield archive
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise GlassboxError("damaged", f"Cannot read '{path}': {error}. Restore it, or move it away.") from None


def write_whole(path: Path, data: bytes) -> Path:
    """Write all of a file or none of it."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        return draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        if isinstance(error, PermissionError) and path.is_file():  # Windows does not replace a file that is open.
            raise GlassboxError(
                "bad_file", f"Cannot replace '{path}': {error.strerror}. Close it in any other program, such as Excel."
            ) from None
        raise unwritable(path.parent, error) from None


def unwritable(folder: Path, error: OSError) -> GlassboxError:
    remedy = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check its permissions"
    return GlassboxError(
        "bad_file", f"Cannot write in '{folder}': {error.strerror}. {remedy}, or set GLASSBOX_HOME to another folder."
    )


def home_folder(given: str | os.PathLike[str] | None = None) -> Path:
    """Return the folder that holds the investigations."""
    return user_path(given or os.environ.get("GLASSBOX_HOME") or "investigations")
