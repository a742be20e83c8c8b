"""What a ladder can predict of a model, and how each prediction is measured."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from glassbox.core.errors import listed
from glassbox.core.schema import Json, Schema
from glassbox.lab.runner import checked
from glassbox.notebook.claims import with_interval

Run = Callable[[str, Json], Json]
"""A primitive and its parameters, to the experiment's record."""


@dataclass(frozen=True)
class Subject:
    run: Run
    layers: int
    found: dict[str, "Outcome"]
    """Of the earlier predictions."""


@dataclass(frozen=True)
class Outcome:
    holds: bool | None
    """None where it could not be measured."""
    measured: str
    cites: list[str]
    sites: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        result = {True: "holds", False: "FAILS", None: "not measured"}[self.holds]
        return f"{result}: {self.measured} ({', '.join(self.cites)})"


class NoEstimate(Exception):
    """An experiment was refused or lacks the number. There is no share of a behavior that is not there."""

    def __init__(self, id: str, reason: str) -> None:
        super().__init__(reason)
        self.id = id


class _Prediction(Schema):
    name: str = Field(pattern=r"^\w+$", description="Letters and digits, as P1.")
    claim: str = Field(description="The prediction, in words.")
    params: dict[str, JsonValue] = Field({}, description="Of its experiments, such as the corruption.")


class Bound(_Prediction):
    """A number in an experiment's summary, or a site's effect, lies within bounds."""

    kind: Literal["bound"]
    primitive: str
    field: str
    sites_of: str | None = Field(None, description="An earlier prediction, whose heads are the experiment's sites.")
    at_least: float | None = None
    at_most: float | None = None

    @model_validator(mode="after")
    def _can_fail(self) -> Self:
        if self.at_least is None and self.at_most is None:
            raise ValueError("A bound needs at_least or at_most")
        checked(self.primitive, self.params | ({"sites": "heads"} if self.sites_of else {}))
        return self

    @property
    def test(self) -> str:
        bounds = [f"at {end} {x}" for end, x in (("least", self.at_least), ("most", self.at_most)) if x is not None]
        return f"{self.field} of {self.primitive} is {' and '.join(bounds)}"

    def judge(self, subject: Subject) -> Outcome:
        sites = {"sites": subject.found[self.sites_of].sites} if self.sites_of else {}
        if self.sites_of and not sites["sites"]:
            return Outcome(None, f"{self.sites_of} named no heads", subject.found[self.sites_of].cites)
        record = subject.run(self.primitive, self.params | sites)
        value, shown = _estimate(record, self.field)
        holds = (self.at_least is None or value >= self.at_least) and (self.at_most is None or value <= self.at_most)
        return Outcome(holds, shown, [record["id"]])


class HandOff(_Prediction):
    """Patching the stream works at one position early, and at another late."""

    kind: Literal["hand_off"]
    early: str
    late: str = "end"
    at_least: float

    @property
    def test(self) -> str:
        return (
            f"the stream restores at least {self.at_least} at {self.early} after a quarter of the layers, and at "
            f"{self.late} before the last layer. The hand-off is the first stream from which {self.late} restores more"
        )

    def judge(self, subject: Subject) -> Outcome:
        streams = [f"resid{layer}" for layer in range(subject.layers + 1)]
        record = subject.run(
            "activation_patching", self.params | {"sites": streams, "positions": [self.early, self.late]}
        )
        early, late = ([_estimate(record, f"{s}@{at}") for s in streams] for at in (self.early, self.late))
        (first, shown_first), (last, shown_last) = early[max(1, subject.layers // 4)], late[subject.layers - 1]
        behind = [layer for layer in range(len(streams)) if late[layer][0] <= early[layer][0]]
        layer = max(behind, default=-1) + 1
        where = f"hand-off at {streams[layer]}" if layer < len(streams) else "no hand-off"
        measured = f"{where}; early {shown_first}, late {shown_last}"
        return Outcome(min(first, last) >= self.at_least, measured, [record["id"]])


class FewHeads(_Prediction):
    """The heads that write the answer most are late ones, and patching them restores much of the behavior."""

    kind: Literal["few_heads"]
    count: int = Field(ge=1, le=64)
    at_least: float

    @property
    def test(self) -> str:
        return (
            f"the {self.count} heads with the largest direct effects lie in the later half of the layers, and patched "
            f"together at the last token they restore at least {self.at_least}"
        )

    def judge(self, subject: Subject) -> Outcome:
        direct = subject.run("logit_attribution", {"sites": "heads"})
        effects = {site: effect for site, effect in direct["effects"].items() if site[0].isdigit()}
        heads = sorted(effects, key=lambda head: -effects[head])[: self.count]
        patched = subject.run(
            "activation_patching", self.params | {"sites": [f"{h}@end" for h in heads], "together": True}
        )
        share, shown = _estimate(patched, "together")
        are_late = all(int(head.partition(".")[0]) >= subject.layers / 2 for head in heads)
        measured = f"{', '.join(heads)} restore {shown}"
        return Outcome(are_late and share >= self.at_least, measured, [direct["id"], patched["id"]], heads)


Prediction = Annotated[Bound | HandOff | FewHeads, Field(discriminator="kind")]


def _estimate(record: Json, name: str) -> tuple[float, str]:
    plain = {key: None for key, value in record["summary"].items() if isinstance(value, int | float)}
    intervals = plain | record["effect_intervals"] | record["intervals"]
    if name not in intervals:
        raise NoEstimate(record["id"], f"there is no '{name}', only {listed(intervals)}")
    value = (record["effects"] | record["summary"])[name]
    return value, with_interval(value, intervals[name])
