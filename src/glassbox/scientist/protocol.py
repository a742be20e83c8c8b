"""The `/investigate` text, which serves as Claude Code's command and as the MCP prompt."""

from collections.abc import Mapping
from importlib.resources import files

PROMPT_ARGUMENTS = {
    "backend": "What runs the model, such as local-full. Or an existing investigation's name, to continue it.",
    "model": "A name on the Hugging Face Hub, or a local folder.",
    "question": "The behavior to explain.",
    "budget": "How many experiments and verification attempts may run.",
}


def investigate_text(request: str) -> str:
    _, _, body = (files("glassbox.scientist") / "investigate.md").read_text("utf-8").split("---\n", 2)
    return body.strip().replace("$ARGUMENTS", request)


def prompt_text(arguments: Mapping[str, str]) -> str:
    given = {name: arguments[name] for name in PROMPT_ARGUMENTS if arguments.get(name)}
    if given.get("budget", "").isdigit():
        given["budget"] = f"budget={given['budget']}"
    # Some clients split the arguments on spaces, which cuts a question short.
    return investigate_text(" ".join([*given.values(), "(If this is empty or cut short, ask the user for the rest.)"]))
