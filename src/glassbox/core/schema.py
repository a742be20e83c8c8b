"""Validates arguments against pydantic models, and turns failures into one-line errors with a suggestion."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from glassbox.core.errors import Code, GlassboxError, suggest

Json = dict[str, Any]


class Schema(BaseModel):
    """A pydantic model that rejects unknown fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, given: Any) -> Any:
        for name in given if isinstance(given, dict) else ():
            if name not in cls.model_fields:
                raise GlassboxError("bad_argument", f"Unknown argument '{name}'. {suggest(name, cls.model_fields)}")
        return given


S = TypeVar("S", bound=BaseModel)


def parse(schema: type[S], given: Any, where: str, code: Code = "bad_argument") -> S:
    """Validate `given`. `where` opens the message, and says whose arguments they are."""
    try:
        return schema.model_validate(given)
    except GlassboxError as error:
        raise GlassboxError(error.code, f"{where}: {error.message}") from None
    except ValidationError as error:
        raise GlassboxError(code, f"{where}: {_explain(schema, error)}") from None


def _explain(schema: type[BaseModel], error: ValidationError) -> str:
    # A union fails once for each of its branches. The deepest failure is the branch that the caller meant.
    problem = max(error.errors(), key=lambda failure: len(failure["loc"]))
    if not problem["loc"]:
        return f"{problem['msg'].removeprefix('Value error, ')}."
    name = str(problem["loc"][0])
    inner = problem["loc"][-1]
    path = f"{name}.{inner}" if inner != name and str(inner).isidentifier() and inner not in ("str", "int") else name
    field = schema.model_fields.get(name)
    remedy = f" {name}: {field.description}" if field and field.description else ""
    if problem["type"] == "missing":
        return f"'{path}' is required.{remedy}"
    shown = json.dumps(problem["input"], default=repr, ensure_ascii=False)[:60]
    return f"'{path}' cannot be {shown}. {problem['msg'].removeprefix('Value error, ')}.{remedy}"
