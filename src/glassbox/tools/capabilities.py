"""Describes the lab to a scientist: its backends, primitives and datasets, all derived from their declarations."""

from collections.abc import Mapping

from pydantic import BaseModel

from glassbox.backends.registry import BACKENDS, BackendInfo, backend_info
from glassbox.core.schema import Json
from glassbox.core.thresholds import Thresholds
from glassbox.data.spec import DatasetSpec, tasks
from glassbox.experiments.primitive import Params, Primitive
from glassbox.experiments.runner import PRIMITIVES, primitive_named
from glassbox.records.base import Record, omitted_if_none
from glassbox.tools.declare import Tool

_EXPLAINED = ("run_experiment", "notebook_append", "notebook_read", "verify_hypothesis")
"""These tools are described too, for a scientist on the command line, which gets no schemas."""
_SITES = {
    "1.2": "head 2 of layer 1; always a string, and everything counts from 0",
    "attn1, mlp1": "what that sublayer adds to the residual stream",
    "mlp1.23": "one neuron",
    "resid1": "the residual stream entering block 1",
    "1.2.q, 1.2.k, 1.2.v, mlp1.in": "the residual stream as that head or MLP alone reads it",
    "0.1->1.2.q, embed->mlp1, 1.2->logits": "an edge: what one sender wrote, as one receiver reads it",
    "resid1:NAME, resid1:NAME+OTHER": "a saved direction, or the subspace that several span",
    "resid1:NAME.12, resid1:NAME.error, resid1:NAME.*": "a feature of a saved SAE, its error term, or all of those",
    "freq3/113": "one Fourier component of the embeddings of the numbers below 113",
    "SITE@end, SITE@3, SITE@-2, SITE@NAME, SITE@NAME+1": "at one position; without @, at all of them",
    "SITE@STEP": "with a program: at the index, or the list of indices, that this step of it returns",
    "heads, mlps, attn, resid, neurons": "groups, which also take @",
}
_PROGRAMS = {
    "def predict(tokens, prompt)": "returns the next token as text, a longer text, a list (a set of answers or, "
    "with candidates, a class of words), or a dict of tokens' logits, to which several steps may add. None abstains",
    "def STEP(tokens, prompt)": "a variable; variables aligns it with sites. Several may share their sites",
    "def STEP(tokens, prompt, position)": "a variable with a value at every position, from the tokens up to there",
    "label(tokens, prompt)": "if it is called and not defined, the row's label. It is a step too",
    'lookup("NAME", token)': "the class that the model gives one of the prompt's tokens, if alignment saved NAME; or "
    "its entry in a memorised table, if table did. A real-valued step or a direction gives a number",
    'feature("NAME", position)': "the activation at that position of this prompt along a saved direction, as a number. "
    "The primitive program shows its range. It may describe a token, and not supply the answer",
    'promote("NAME", class_name)': "an output: a class of words that cue_features saved, which ranks any candidates. "
    'Its readouts are feature("NAME.PART", position) and lookup("NAME.PART", token)',
    "def SELECTOR(query, key)": "where a head attends: True or a score for the keys that it may choose, else False or "
    "None. Both have .token and .position; query.STEP is a step's value, and key.STEP that of a step at every position",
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


class BackendDescription(Record):
    about: str
    primitives: list[str]


class PrimitiveDescription(Record):
    about: str
    params: dict[str, str]
    example: Json


class TaskDescription(Record):
    about: str
    question: str


class CapabilitiesReply(Record):
    """The reply of backend_capabilities. For a single primitive, it leaves out all that is general."""

    backends: dict[str, BackendDescription]
    primitives: dict[str, PrimitiveDescription]
    common_params: dict[str, str]
    tools: dict[str, dict[str, str]] | None = omitted_if_none()
    sites: dict[str, str] | None = omitted_if_none()
    programs: dict[str, str] | None = omitted_if_none()
    tasks: dict[str, TaskDescription] | None = omitted_if_none()
    dataset: Json | None = omitted_if_none()
    thresholds: dict[str, str] | None = omitted_if_none()
    model: Json | None = omitted_if_none()


def capabilities(
    backend: str | None, primitive: str | None, tools: Mapping[str, Tool], model: Json | None
) -> CapabilitiesReply:
    backends = {backend: backend_info(backend)} if backend else BACKENDS
    primitives = {primitive: primitive_named(primitive)} if primitive else PRIMITIVES
    reply = CapabilitiesReply(
        backends={name: _describe_backend(info) for name, info in backends.items()},
        primitives={name: _describe_primitive(declared) for name, declared in primitives.items()},
        common_params=_parameters(Params),
        model=model,
    )
    if primitive:
        return reply
    general = {
        "tools": {name: _parameters(tool.arguments) for name, tool in tools.items() if name in _EXPLAINED},
        "sites": _SITES,
        "programs": _PROGRAMS,
        "tasks": {name: TaskDescription(about=task.about, question=task.question) for name, task in tasks().items()},
        "dataset": {"options": _parameters(DatasetSpec), "example": _TEMPLATES_EXAMPLE},
        "thresholds": _parameters(Thresholds),
    }
    return reply.model_copy(update=general)


def _describe_backend(info: BackendInfo) -> BackendDescription:
    runnable = [name for name, primitive in PRIMITIVES.items() if info.offers.issuperset(primitive.needs)]
    return BackendDescription(about=info.about, primitives=runnable)


def _describe_primitive(primitive: Primitive) -> PrimitiveDescription:
    common = _parameters(Params)
    params = {name: text for name, text in _parameters(primitive.params).items() if text != common.get(name)}
    return PrimitiveDescription(about=primitive.about, params=params, example=primitive.example)


def _parameters(model: type[BaseModel]) -> dict[str, str]:
    """Describe each parameter on one line: its help, its choices and its default."""
    schema = model.model_json_schema()
    lines = {}
    for name, field in schema["properties"].items():
        sentences = [field["description"]] if "description" in field else []
        choices = [choice for option in field.get("anyOf", [field]) for choice in option.get("enum", ())]
        if choices:
            sentences.append(f"One of: {', '.join(choices)}.")
        if name in schema.get("required", ()):
            sentences.append("Required.")
        elif field.get("default") not in (None, [], {}):
            sentences.append(f"Default: {field['default']}.")
        lines[name] = " ".join(sentences)
    return lines
