"""Turns a method's signature into a tool: a schema for clients, and checked arguments for the method."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ParamSpec

from pydantic import create_model

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json, Schema, parse
from glassbox.tools.reply import Reply

P = ParamSpec("P")
_DEEPEST = 16


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    arguments: type[Schema]

    @property
    def schema(self) -> Json:
        return self.arguments.model_json_schema()


def tool(method: Callable[P, Json]) -> Callable[P, Reply]:
    """The method's first parameter is the lab. The others are the tool's arguments, and its docstring is the help."""
    _, *parameters = inspect.signature(method).parameters.values()
    fields: dict[str, Any] = {p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters}
    name = method.__name__
    arguments = create_model(name, __base__=Schema, **fields)
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    structured = {p.name for p in parameters if "dict" in str(p.annotation) or "list" in str(p.annotation)}

    @functools.wraps(method)
    def checked(lab: Any, /, *args: Any, **kwargs: Any) -> Reply:
        if len(args) > len(positional):
            raise GlassboxError(
                "bad_argument", f"{name} takes at most {len(positional)} arguments without their names."
            )
        given = {**dict(zip(positional, args, strict=False)), **kwargs}
        given = {key: decoded(value) if key in structured else value for key, value in given.items()}
        _require_shallow(given, name)
        return Reply(method(lab, **dict(parse(arguments, given, name))))

    checked.tool = Tool(name, inspect.cleandoc(method.__doc__ or ""), arguments)  # type: ignore[attr-defined]
    return checked  # type: ignore[return-value]


def tools_of(owner: type) -> dict[str, Tool]:
    return {name: member.tool for name, member in vars(owner).items() if hasattr(member, "tool")}


def _require_shallow(given: Json, name: str) -> None:
    level: list[Any] = [given]
    for _ in range(_DEEPEST):
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [child for children in nested for child in children if isinstance(child, dict | list)]
    if level:
        raise GlassboxError("bad_argument", f"{name}: the arguments are nested over {_DEEPEST} deep. Flatten them.")


def decoded(value: Any) -> Any:
    """Some clients send a nested object or list as a string of JSON."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value
