"""The lab's description of itself: backends, primitives and datasets, all derived from their declarations."""

from collections.abc import Mapping

from pydantic import BaseModel

from glassbox.backends.table import BACKENDS, able_backends, backend_entry
from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.schema import Json
from glassbox.core.thresholds import Thresholds
from glassbox.data.spec import DatasetSpec, tasks
from glassbox.lab.primitive import Params
from glassbox.lab.primitives import PRIMITIVES
from glassbox.tools.declare import Tool

_EXPLAINED = ("run_experiment", "notebook_append", "notebook_read", "verify_hypothesis")
"""For a scientist on the command line, which gets no schemas."""
_SITES = {
    "1.2": "head 2 of layer 1; always a string, and everything counts from 0",
    "attn1, mlp1": "what that sublayer adds to the stream",
    "mlp1.23": "one neuron",
    "resid1": "the stream entering block 1",
    "1.2.q, 1.2.k, 1.2.v, mlp1.in": "that reader's own input",
    "0.1->1.2.q, embed->mlp1, 1.2->logits": "an edge: what one sender wrote, as one receiver reads it",
    "resid1:NAME, resid1:NAME+OTHER": "a saved direction, or the span of several",
    "resid1:NAME.12, resid1:NAME.error, resid1:NAME.*": "a feature of a saved SAE, its error term, or all of those",
    "freq3/113": "one Fourier component of the embeddings of the numbers below 113",
    "SITE@end, SITE@3, SITE@-2, SITE@NAME, SITE@NAME+1": "at one position; without @, at all of them",
    "heads, mlps, attn, resid, neurons": "groups, which also take @",
}
_TEMPLATES_EXAMPLE = {
    "name": "copying",
    "templates": ["{first} likes tea and {second} likes jam. Who likes tea? It is"],
    "slots": {"name": ["Ann", "Bob", "Joe", "Kim", "Max", "Sam"]},
    "fill": {"first": "name1", "second": "name2"},
    "answer": " {name1}",
    "wrong": " {name2}",
    "corruptions": {"swapped": {"first": "name2", "second": "name1"}},
}


def capabilities(backend: str | None, primitive: str | None, tools: Mapping[str, Tool]) -> Json:
    if backend:
        backend_entry(backend)
    if primitive and primitive not in PRIMITIVES:
        raise GlassboxError("bad_argument", f"Unknown primitive '{primitive}'. {suggest(primitive, PRIMITIVES)}")
    reply: Json = {
        "backends": {
            name: {
                "about": entry.about,
                "primitives": [p for p in PRIMITIVES if name in able_backends(PRIMITIVES[p].needs)],
            }
            for name, entry in BACKENDS.items()
            if backend in (None, name)
        },
        "primitives": {
            name: {"about": each.about, "params": _parameters(each.params, Params), "example": each.example}
            for name, each in PRIMITIVES.items()
            if primitive in (None, name)
        },
        "common_params": _parameters(Params),
    }
    if primitive:
        return reply
    return reply | {
        "tools": {name: _parameters(each.arguments) for name, each in tools.items() if name in _EXPLAINED},
        "sites": _SITES,
        "tasks": {name: {"about": task["about"], "question": task["question"]} for name, task in tasks().items()},
        "dataset": {"options": _parameters(DatasetSpec), "example": _TEMPLATES_EXAMPLE},
        "thresholds": _parameters(Thresholds),
    }


def _parameters(model: type[BaseModel], without: type[BaseModel] = BaseModel) -> dict[str, str]:
    """Each parameter on one line: its help, its choices and its default."""
    schema = model.model_json_schema()
    lines = {}
    for name, field in schema["properties"].items():
        if without is BaseModel or name not in without.model_fields:
            choices = [choice for option in field.get("anyOf", [field]) for choice in option.get("enum", ())]
            default = field.get("default")
            parts = [field.get("description", ""), f"One of: {', '.join(choices)}." * bool(choices)]
            parts.append(
                "Required."
                if name in schema.get("required", ())
                else f"Default: {default}." * (default not in (None, [], {}))
            )
            lines[name] = " ".join(filter(None, parts))
    return lines
