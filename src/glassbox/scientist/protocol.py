"""Gives the `/investigate` text, which serves as Claude Code's command and as the MCP prompt."""

import json
import sys
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from glassbox.core.errors import GlassboxError

_TEXT = files("glassbox.scientist") / "investigate.md"
SERVER = {"command": sys.executable, "args": ["-P", "-m", "glassbox.mcp"]}

PROMPT_ARGUMENTS = {
    "backend": "What runs the model, such as local-full. Or an existing investigation's name, to continue it.",
    "model": "A name on the Hugging Face Hub, or a local folder.",
    "question": "The behavior to explain.",
    "budget": "How many experiments and verification attempts may run.",
}


def investigate_text(request: str) -> str:
    _, _, body = _TEXT.read_text("utf-8").split("---\n", 2)
    return body.strip().replace("$ARGUMENTS", request)


def install(project: Path) -> list[Path]:
    """Write the command and the server into a project.

    A command that the user has changed is kept beside the new one.
    """
    servers, command = project / ".mcp.json", project / ".claude" / "skills" / "investigate" / "SKILL.md"
    try:
        config = json.loads(servers.read_bytes()) if servers.exists() else {}
        config.setdefault("mcpServers", {}).setdefault("glassbox", {}).update(SERVER)
    except (OSError, ValueError, AttributeError) as error:
        raise GlassboxError("bad_file", f"'{servers}' is not a list of servers ({error}). Fix or move it.") from None
    try:
        command.parent.mkdir(parents=True, exist_ok=True)
        if command.exists() and command.read_bytes() != _TEXT.read_bytes():
            command.replace(command.with_name(f"SKILL.{command.stat().st_mtime_ns}.old"))
        command.write_bytes(_TEXT.read_bytes())
        servers.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", "utf-8")
    except OSError as error:
        raise GlassboxError("bad_file", f"Cannot write in '{project}': {error.strerror}. Name another.") from None
    return [command, servers]


def prompt_text(arguments: Mapping[str, str]) -> str:
    given = {name: arguments[name] for name in PROMPT_ARGUMENTS if arguments.get(name)}
    if given.get("budget", "").isdigit():
        given["budget"] = f"budget={given['budget']}"
    # Some clients split the arguments on spaces, which cuts a question short.
    return investigate_text(" ".join([*given.values(), "(If this is empty or cut short, ask the user for the rest.)"]))
