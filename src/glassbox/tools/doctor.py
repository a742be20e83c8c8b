"""Finds what works on this machine, and how to fix the rest. It contacts only an NDIF that the user has set."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from glassbox.core.errors import GlassboxError


class Diagnosis(NamedTuple):
    part: str
    works: bool
    is_needed: bool
    about: str


def diagnose(home: Path) -> Iterator[Diagnosis]:
    from glassbox.backends import diagnostics

    needed = {
        "investigations": lambda: _folder(home),
        "plots": _plots,
        "sandbox": _sandbox,
        "local-full": diagnostics.full,
    }
    optional = {
        "local-4bit": diagnostics.four_bit,
        "local-gguf": diagnostics.gguf,
        "ndif": diagnostics.ndif,
        "GPU": diagnostics.gpu,
    }
    for part, trial in (needed | optional | {"Claude Code": _claude}).items():
        works, about = _outcome(trial)
        yield Diagnosis(part, works, part in needed, about)


def _outcome(trial: Callable[[], str]) -> tuple[bool, str]:
    try:
        return True, trial()
    except GlassboxError as error:
        return False, error.message
    except Exception as error:  # A broken installation can fail in any way.
        return False, f"{error!r:.200}. Install glassbox again, in a new environment."


def _folder(home: Path) -> str:
    nearest = next(folder for folder in (home.resolve(), *home.resolve().parents) if folder.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise GlassboxError("bad_file", f"Cannot write in '{nearest}': {error.strerror}. Set GLASSBOX_HOME.") from None
    return f"{home}, with {shutil.disk_usage(nearest).free / 1e9:.0f} GB free"


def _plots() -> str:
    import vl_convert

    vl_convert.vegalite_to_png({"data": {"values": [{}]}, "mark": "point"}, allowed_base_urls=[])
    return "a PNG was drawn"


def _sandbox() -> str:
    from glassbox.programs.sandbox import Failure, Input, sandboxed
    from glassbox.programs.source import Program

    with sandboxed(Program("def predict(tokens, prompt):\n    return prompt")) as sandbox:
        output = sandbox.predict(Input(["a"], "a"))
    if isinstance(output, Failure):
        raise GlassboxError("unsupported", f"{output.message}. Install pydantic-monty again.")
    return "a program ran"


def _claude() -> str:
    program = shutil.which("claude")
    if not program:
        raise GlassboxError("unsupported", "It is not on the PATH. Install it to use --scientist claude.")
    return program
