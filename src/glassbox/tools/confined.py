"""The tools as a blind scientist has them: one investigation, with the model, budget and files that the user chose."""

import os

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.tools.declare import decoded
from glassbox.tools.lab import Lab

VARIABLE = "GLASSBOX_ONLY"
_FIXED = "The user has loaded this model and set this budget. They cannot be changed here."


def confinement() -> str | None:
    """The one investigation that the environment allows, if it names one."""
    return os.environ.get(VARIABLE) or None


def confined_call(lab: Lab, only: str, name: str, arguments: Json) -> Json:
    if arguments.get("investigation", only) != only:
        raise GlassboxError("bad_argument", f"Only the investigation '{only}' is open. Leave out investigation.")
    if name in ("list_models", "load_model"):
        overview = lab.notebook_read(investigation=only)
        return {"investigation": only, **overview["model"], "budget": overview["budget"], "note": _FIXED}
    if name == "verify_hypothesis" and arguments.get("backend"):
        raise GlassboxError("bad_argument", f"{_FIXED} Leave out backend.")
    if isinstance(dataset := decoded(arguments.get("dataset")), dict) and "path" in dataset:
        raise GlassboxError("bad_argument", "No file can be read here. Use a stored dataset, rows or templates.")
    reply: Json = getattr(lab, name)(**arguments | {"investigation": only})
    return reply
