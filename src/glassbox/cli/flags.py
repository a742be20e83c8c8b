"""The command-line flags for datasets and models, and the rewriting of option names in messages as flags."""

import json
import re
from pathlib import Path
from typing import Annotated

import typer

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.core.text import command_line

Data = Annotated[
    list[Path] | None,
    typer.Option(help="A file of rows, such as CSV, JSON Lines or xlsx. Of several, each is one label."),
]
Candidates = Annotated[bool, typer.Option("--candidates", help="The behavior is preferring answer to wrong.")]
SplitBy = Annotated[
    list[str] | None, typer.Option(help="Hold out whole groups: template, answer, or a position's tokens.")
]
Pair = Annotated[str | None, typer.Option(help="Make corrupt prompts from other rows: rows, or a position.")]
Holdout = Annotated[float | None, typer.Option(help="The share of rows that is held out. By default 0.5.")]
Corruption = Annotated[str | None, typer.Option(help="Which corrupt prompts to use, where rows have several.")]
OnlyCorrect = Annotated[bool | None, typer.Option("--only-correct", help="Keep the rows that the model gets right.")]
Bos = Annotated[bool | None, typer.Option(help="Force exactly one BOS token, or none.")]
Columns = Annotated[list[str] | None, typer.Option(help="A field and its column, as prompt=question, or as JSON.")]
Mark = Annotated[list[str] | None, typer.Option(help="A position and the column with its text, as subject=noun.")]
System = Annotated[str | None, typer.Option(help="A system prompt. It makes each text prompt a user's message.")]
Prefill = Annotated[str | None, typer.Option(help="The start of the reply. It makes a text prompt a chat.")]
ChatOption = Annotated[list[str] | None, typer.Option(help="An option of the chat template, as enable_thinking=false.")]
Numbers = Annotated[str | None, typer.Option(help="Whether answers that are bare numbers are text or ids.")]
Mend = Annotated[bool | None, typer.Option(help="Whether to fix the space between prompt and answer. By default yes.")]
Encoding = Annotated[str | None, typer.Option(help="The file's, such as cp1252, if it is not UTF-8.")]
Space = Annotated[
    bool | None, typer.Option(help="Whether a space joins a prompt and an answer. By default the model is asked.")
]
PromptTemplate = Annotated[str | None, typer.Option(help="One prompt for all rows, with {COLUMN} for their cells.")]
Blank = Annotated[str | None, typer.Option(help="What to do at a blank such as [MASK]: cut, fill or text.")]
Choices = Annotated[str | None, typer.Option(help="How to score multiple choice: text or letters.")]
ChoiceKey = Annotated[str | None, typer.Option(help="How an answer picks its choice: text, from_0 or from_1.")]
Separator = Annotated[str | None, typer.Option(help="What splits a cell into several answers, such as ';'.")]
Count = Annotated[int | None, typer.Option(help="How many rows a task draws.")]
Seed = Annotated[int | None, typer.Option(help="The seed of that draw, and of --pair.")]

_OPTION = re.compile(
    r"\b(columns|numbers|encoding|pair|prompt_template|blank|choices|choice_key|separator|mend|space|bos|holdout|count)"
    r': (\{"[^}]*\}|"[^"]*"|true|false|\d+(?:\.\d+)?)'
)
"""Messages name an option as `name: JSON`, which is also how a tool takes it."""


def pairs(flag: str, given: list[str] | None, are_typed: bool = False) -> Json | None:
    """Read a flag that is given as NAME=VALUE, any number of times, or as a JSON object."""
    merged: Json = {}
    for text in given or ():
        name, equals, value = text.partition("=")
        if equals and not name.lstrip().startswith("{"):
            is_json = are_typed and re.fullmatch(r"true|false|0|-?[1-9][0-9]{0,17}", value)
            merged[name] = json.loads(value) if is_json else value
            continue
        try:
            merged |= {**json.loads(text)}
        except (ValueError, TypeError, RecursionError):
            raise GlassboxError(
                "bad_argument", f"{flag} takes NAME=VALUE or a JSON object, and not {text!r}."
            ) from None
    return merged or None


def with_flags(message: str) -> str:
    """Return a message in which a dataset's options are spelled as flags."""

    def as_flags(match: re.Match[str]) -> str:
        try:
            value = json.loads(match[2])
        except ValueError:
            return match[0]
        flag = match[1].replace("_", "-")
        if isinstance(value, bool):
            return f"--{flag}" if value else f"--no-{flag}"
        values = [f"{name}={each}" for name, each in value.items()] if isinstance(value, dict) else [str(value)]
        return command_line([word for each in values for word in (f"--{flag}", each)])

    return _OPTION.sub(as_flags, message)


Backend = Annotated[str | None, typer.Option(help="local-full, which is the default, local-gguf, local-4bit or ndif.")]
Precision = Annotated[
    str | None,
    typer.Option(
        help="float32, bfloat16 or float16. The default, auto, is float32 where it fits, else the checkpoint's own."
    ),
]
Device = Annotated[str | None, typer.Option(help="auto, cpu, cuda, cuda:1 or mps.")]
Memory = Annotated[float | None, typer.Option(help="Gigabytes for activations, beside the weights.")]
Layout = Annotated[
    str | None, typer.Option(help="""As JSON: {"layers": {"cuda:0": 30, "cuda:1": 34}, "embedding": "cpu"}.""")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")]


def given(**options: object) -> Json:
    return {name: value for name, value in options.items() if value is not None}
