"""The kinds of preregistered prediction that a ladder (see `ladder.py`) tests on each model of a series.

Each states its `criterion` in words, and measures it in `judge`. Point estimates decide, and not their intervals.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from glassbox.core.architecture import Architecture
from glassbox.core.errors import listed
from glassbox.core.estimate import Estimate
from glassbox.core.schema import Json, Schema
from glassbox.core.sites import every_component
from glassbox.core.text import with_interval
from glassbox.core.thresholds import Thresholds
from glassbox.experiments.runner import primitive_named
from glassbox.programs.source import Program
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.primitives import AlignmentRecord, InterchangeRecord

Run = Callable[[str, Json], ExperimentRecord]
"""Runs a primitive with some parameters, or fetches its record if it has run already."""
_SEARCH_ROWS = 32


@dataclass(frozen=True)
class ModelUnderTest:
    run: Run
    architecture: Architecture
    outcomes: dict[str, "Outcome"]
    """The outcomes of the earlier predictions."""


@dataclass(frozen=True)
class Outcome:
    status: Literal["holds", "FAILS", "undecided", "not measured"]
    """A prediction is undecided if it was measured, and neither confirmed nor refuted."""
    measured: str
    cites: list[str]
    sites: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.status}: {self.measured} ({', '.join(self.cites)})"


class NoEstimate(Exception):
    """An experiment was refused or lacks the number, as with a normalized effect where the model fails the task."""

    def __init__(self, id: str, reason: str) -> None:
        super().__init__(reason)
        self.id = id


class _Prediction(Schema):
    name: str = Field(pattern=r"^\w+$", description="Letters and digits, as P1.")
    claim: str = Field(description="The prediction, in words.")
    params: dict[str, JsonValue] = Field({}, description="The parameters of its experiments, such as the corruption.")

    def _experiments(self) -> dict[str, Json]:
        """Return the primitives that get `params`, each with an example of the parameters that `judge` adds."""
        return {"activation_patching": {"sites": "heads"}}

    @model_validator(mode="after")
    def _validate_params(self) -> Self:
        """Refuse a mistake now, since a prediction cannot be corrected once it is registered."""
        for primitive, added in self._experiments().items():
            primitive_named(primitive).parse(self.params | added)
        return self


class Bound(_Prediction):
    """A number in an experiment's summary, or a site's effect, lies within bounds."""

    kind: Literal["bound"]
    primitive: str
    field: str
    sites_of: str | None = Field(None, description="An earlier prediction, whose heads are the experiment's sites.")
    at_least: float | None = None
    at_most: float | None = None

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.at_least is None and self.at_most is None:
            raise ValueError("A bound needs at_least or at_most")
        if self.at_least is not None and self.at_most is not None and self.at_least > self.at_most:
            raise ValueError("at_least is above at_most, so the prediction cannot hold. Swap them")
        return self

    def _experiments(self) -> dict[str, Json]:
        return {self.primitive: {"sites": "heads"} if self.sites_of else {}}

    @property
    def criterion(self) -> str:
        limits = {"at least": self.at_least, "at most": self.at_most}
        bounds = [f"{words} {limit}" for words, limit in limits.items() if limit is not None]
        return f"{self.field} of {self.primitive} is {' and '.join(bounds)}"

    def judge(self, model: ModelUnderTest) -> Outcome:
        params: Json = dict(self.params)
        if self.sites_of:
            earlier = model.outcomes[self.sites_of]
            if not earlier.sites:
                return Outcome("not measured", f"{self.sites_of} named no heads", earlier.cites)
            params["sites"] = earlier.sites
        record = model.run(self.primitive, params)
        estimate = _estimate(record, self.field)
        is_above = self.at_least is None or estimate.value >= self.at_least
        is_below = self.at_most is None or estimate.value <= self.at_most
        return Outcome("holds" if is_above and is_below else "FAILS", _text(estimate), [record.id])


class HandOff(_Prediction):
    """Patching the residual stream works at one token position in early layers, and at another in late ones."""

    kind: Literal["hand_off"]
    early: str = Field(description="The token position that has the information in early layers.")
    late: str = Field("end", description="The token position that has it in late layers.")
    at_least: float

    @property
    def criterion(self) -> str:
        return (
            f"the residual stream restores at least {self.at_least} at {self.early} after a quarter of the layers, and "
            f"at {self.late} before the last layer. The hand-off is the first layer from which {self.late} "
            "restores more"
        )

    def judge(self, model: ModelUnderTest) -> Outcome:
        n_layers = model.architecture.n_layers
        sites = [f"resid{layer}" for layer in range(n_layers + 1)]
        record = model.run("activation_patching", self.params | {"sites": sites, "positions": [self.early, self.late]})
        at_early = [_estimate(record, f"{site}@{self.early}") for site in sites]
        at_late = [_estimate(record, f"{site}@{self.late}") for site in sites]
        first = at_early[max(1, n_layers // 4)]
        last = at_late[n_layers - 1]
        not_yet = [layer for layer in range(len(sites)) if at_late[layer].value <= at_early[layer].value]
        hand_off = max(not_yet, default=-1) + 1
        where = f"hand-off at {sites[hand_off]}" if hand_off < len(sites) else "no hand-off"
        measured = f"{where}; early {_text(first)}, late {_text(last)}"
        return Outcome("holds" if min(first.value, last.value) >= self.at_least else "FAILS", measured, [record.id])


class FewHeads(_Prediction):
    """The heads with the largest direct logit attribution are late, and patching them restores the behavior."""

    kind: Literal["few_heads"]
    count: int = Field(ge=1, le=64)
    at_least: float

    @property
    def criterion(self) -> str:
        return (
            f"the {self.count} heads with the largest direct effects lie in the later half of the layers, and patched "
            f"together at the last token they restore at least {self.at_least}"
        )

    def judge(self, model: ModelUnderTest) -> Outcome:
        same_rows = {name: self.params[name] for name in ("rows", "answer_token") if name in self.params}
        direct = model.run("logit_attribution", same_rows | {"sites": "heads"})
        ranked = sorted(every_component(model.architecture, "head"), key=lambda head: -direct.effects[head.name])
        heads = ranked[: self.count]
        at_end = [head.at(-1).name for head in heads]
        patched = model.run("activation_patching", self.params | {"sites": at_end, "together": True})
        restored = _estimate(patched, "together")
        are_late = all(head.layer >= model.architecture.n_layers / 2 for head in heads)
        names = [head.name for head in heads]
        measured = f"{', '.join(names)} restore {_text(restored)}"
        holds = are_late and restored.value >= self.at_least
        return Outcome("holds" if holds else "FAILS", measured, [direct.id, patched.id], names)


class Variable(_Prediction):
    """A causal variable that was found in one model is in the others too, at any of their sites."""

    kind: Literal["variable"]
    found_in: str = Field(description="The rung in whose model the variable was found.")
    predict: str = Field(description="The program.")
    step: str = Field(description="The step of the program that is the variable.")
    sites: str = Field("heads@end", description="Where to seek it: heads, mlps or resid, at one position.")

    @model_validator(mode="after")
    def _is_a_step(self) -> Self:
        steps = Program(self.predict).steps
        if self.step not in steps:
            raise ValueError(f"The program has no step '{self.step}', only {listed(steps) or 'none'}")
        return self

    def _experiments(self) -> dict[str, Json]:
        added = {"predict": self.predict, "step": self.step, "sites": self.sites}
        return {"alignment": added, "interchange": added}

    @property
    def criterion(self) -> str:
        return (
            f"alignment finds a set among {self.sites} that carries the step {self.step}, on {_SEARCH_ROWS} of the "
            f"rows, and on all rows interchange confirms it as informative. It was found in {self.found_in}"
        )

    def judge(self, model: ModelUnderTest) -> Outcome:
        shared = self.params | {"predict": self.predict, "step": self.step}
        method = {"name": self.name} if self.sites.startswith("resid") else {"screen": True}
        search = model.run("alignment", shared | method | {"sites": self.sites, "together": True, "rows": _SEARCH_ROWS})
        assert isinstance(search, AlignmentRecord)
        agreement = _estimate(search, "agreement")
        if agreement.value < Thresholds().behavior:  # The model does not do the task that the program describes.
            measured = f"the model does as the program says on only {_text(agreement)}"
            return Outcome("not measured", measured, [search.id])
        if not search.summary.carriers:
            return Outcome("FAILS", "no set of these sites moves the model as the step would", [search.id])
        tested = model.run("interchange", shared | {"sites": search.summary.carriers})
        assert isinstance(tested, InterchangeRecord)
        accuracies = tested.summary_estimates()
        shares = [f"{kind} {_text(accuracies[kind])}" for kind in ("changed", "unchanged") if kind in accuracies]
        measured = f"{tested.summary.status} at {listed(search.summary.carriers)}; {', '.join(shares)}"
        if tested.summary.status == "untested":
            return Outcome("undecided", measured, [search.id, tested.id])
        return Outcome("holds" if tested.summary.status == "confirmed" else "FAILS", measured, [search.id, tested.id])


Prediction = Annotated[Bound | HandOff | FewHeads | Variable, Field(discriminator="kind")]


def _estimate(record: ExperimentRecord, name: str) -> Estimate:
    """Return an effect or a number of the summary, with its interval if it has one."""
    numbers = {key: Estimate(value, None) for key, value in record.summary if isinstance(value, int | float)}
    estimates = numbers | record.effect_estimates() | record.summary_estimates()
    if name not in estimates:
        raise NoEstimate(record.id, f"there is no '{name}', only {listed(estimates)}")
    return estimates[name]


def _text(estimate: Estimate) -> str:
    return with_interval(estimate.value, estimate.interval)
