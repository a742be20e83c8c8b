"""Confines an untrusted scientist to files under the allowed roots or, in a blind run, to one investigation."""

import os
from pathlib import Path

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.core.trust import require_within, roots, user_path
from glassbox.tools.declare import decoded
from glassbox.tools.lab import Lab

VARIABLE = "GLASSBOX_ONLY"
_PATHS = ("record", "plot", "files", "report", "html")
_FIXED = "The user has loaded this model and set this budget. They cannot be changed here."


def require_allowed(arguments: Json, is_served: bool) -> None:
    """Refuse the paths among a call's arguments that lie outside the roots, whether or not they exist."""
    files = _texts(arguments.get("folder"), _inside(arguments, "dataset", "path"))
    weights = _texts(arguments.get("model"), _inside(arguments, "params", "source"))
    if any("\0" in name for name in files + weights):
        raise GlassboxError("bad_file", "A path holds a null character. Remove it.")
    paths = [user_path(name) for name in files]
    paths += filter(None, map(_path_of_weights, weights))
    allowed = roots(is_served) if paths else None
    if allowed is not None:
        for path in paths:
            require_within(path, allowed)


def _texts(*values: object) -> list[str]:
    items = (item for value in values for item in (value if isinstance(value, list | tuple) else [value]))
    return [item for item in items if isinstance(item, str)]


def _path_of_weights(name: str) -> Path | None:
    """Return the path that the name of a model or an SAE means, or None if it is a name on the Hub."""
    path = user_path(name)
    for candidate in (path, user_path(os.environ.get("GLASSBOX_GGUF_DIR", "")) / name):
        if os.path.lexists(candidate):
            return candidate
    return path if path.is_absolute() or ".." in path.parts else None


def _inside(arguments: Json, name: str, field: str) -> object:
    given = decoded(arguments.get(name))
    return given.get(field) if isinstance(given, dict) else None


def confinement() -> str | None:
    """Return the one investigation that the environment allows, if it names one."""
    return os.environ.get(VARIABLE) or None


def confined_call(lab: Lab, only: str, name: str, arguments: Json) -> Json:
    if arguments.get("investigation", only) != only:
        raise GlassboxError("bad_argument", f"Only the investigation '{only}' is open. Leave out investigation.")
    if name in ("list_models", "load_model"):
        overview = lab.notebook_read(investigation=only)
        return {"investigation": only, **overview["model"], "budget": overview["budget"], "note": _FIXED}
    if name == "verify_hypothesis" and arguments.get("backend"):
        raise GlassboxError("bad_argument", f"{_FIXED} Leave out backend.")
    if _inside(arguments, "dataset", "path") is not None or _inside(arguments, "params", "source") is not None:
        raise GlassboxError("bad_argument", "No file can be read here. Use a stored dataset, rows or templates.")
    reply: Json = getattr(lab, name)(**arguments | {"investigation": only})
    # A folder's name may give the answer away, and no file can be opened anyway.
    where = {"report": f"report.md, in the folder of the investigation '{only}'"} if "report" in reply else {}
    if name == "get_plot":
        where = {"path": "/".join(Path(reply["path"]).parts[-2:])}
    return {key: value for key, value in reply.items() if key not in _PATHS} | where
