"""Calls a tool by its name, as the command line and the MCP server do."""

import logging
from typing import Any

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.schema import Json
from glassbox.tools.confinement import confined_call, confinement, require_allowed
from glassbox.tools.lab import TOOLS, Lab

_log = logging.getLogger("glassbox")


def call(lab: Lab, name: str, arguments: Any, is_served: bool = False) -> Json:
    """Return the reply, or `{"error": {"code", "message"}}`. A server reads only under its roots."""
    try:
        if name not in TOOLS:
            remedy = f"{suggest(name, TOOLS)} A primitive is an argument of run_experiment."
            raise GlassboxError("bad_argument", f"Unknown tool '{name}'. {remedy}")
        if not isinstance(arguments, dict):
            raise GlassboxError(
                "bad_argument", f'{name} takes a JSON object. Write its arguments as {{"name": value}}.'
            )
        only = confinement()
        if only:
            return confined_call(lab, only, name, arguments)
        require_allowed({"folder": "."} | arguments if name == "list_models" else arguments, is_served)
        reply: Json = dict(getattr(lab, name)(**arguments))  # Reading all of it draws its plot.
    except Exception as error:  # A server outlives any one call.
        return error_reply(error)
    return reply


def error_reply(error: Exception) -> Json:
    if not isinstance(error, GlassboxError):
        _log.error("A fault in glassbox", exc_info=error)
        error = GlassboxError("internal", f"A fault in glassbox: {error!r:.300}. Please report it with standard error.")
    return {"error": {"code": error.code, "message": error.message}}
