"""Turns a method's signature into a tool: a schema for clients, and checked arguments for the method."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any, ParamSpec, TypeVar

from pydantic import create_model

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json, Schema, parse
from glassbox.core.text import has_half_a_character
from glassbox.tools.reply_dict import Reply, TypedReply, as_reply

P = ParamSpec("P")
R = TypeVar("R", bound=TypedReply)
_MAX_DEPTH = 16


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    arguments: type[Schema]

    @property
    def schema(self) -> Json:
        return self.arguments.model_json_schema()


def tool(method: Callable[P, R]) -> Callable[P, Reply[R]]:
    """Make a method of the lab a tool. Its parameters are the tool's arguments, and its docstring is the help."""
    name = method.__name__
    _, *parameters = inspect.signature(method).parameters.values()
    fields: dict[str, Any] = {
        parameter.name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
        for parameter in parameters
    }
    arguments = create_model(name, __base__=Schema, **fields)
    positional = [parameter.name for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD]
    structured = {key for key, (annotation, _) in fields.items() if re.search("dict|list", str(annotation))}

    @functools.wraps(method)
    def checked(lab: Any, /, *args: Any, **kwargs: Any) -> Reply[R]:
        if len(args) > len(positional):
            raise GlassboxError(
                "bad_argument", f"{name} takes at most {len(positional)} arguments without their names."
            )
        given = {**dict(zip(positional, args, strict=False)), **kwargs}
        given = {key: decoded(value) if key in structured else value for key, value in given.items()}
        _require_shallow(given, name)
        _require_whole_characters(given, name)
        return as_reply(method(lab, **dict(parse(arguments, given, name))))

    checked.tool = Tool(name, inspect.cleandoc(method.__doc__ or ""), arguments)  # type: ignore[attr-defined]
    return checked  # type: ignore[return-value]


def tools_of(owner: type) -> dict[str, Tool]:
    return {name: member.tool for name, member in vars(owner).items() if hasattr(member, "tool")}


def _require_shallow(given: Json, name: str) -> None:
    containers: list[Any] = [given]
    for _ in range(_MAX_DEPTH):
        children = chain.from_iterable(value.values() if isinstance(value, dict) else value for value in containers)
        containers = [child for child in children if isinstance(child, dict | list)]
    if containers:
        raise GlassboxError("bad_argument", f"{name}: the arguments are nested over {_MAX_DEPTH} deep. Flatten them.")


def _require_whole_characters(given: Json, name: str) -> None:
    """Raise on a lone surrogate in the arguments. Dataset rows are exempt, since such a row is only set aside."""
    for key, value in given.items():
        if key == "dataset" and isinstance(value, dict):
            value = value | {"rows": None}
        if has_half_a_character(value):
            raise GlassboxError(
                "bad_argument", f"{name}: {key} holds half of a character, such as an emoji that was cut. Remove it."
            )


def decoded(value: Any) -> Any:
    """Decode a nested object or list, which some clients send as a string of JSON."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value
