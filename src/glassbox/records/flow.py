"""Typed records for `information_flow` and `cue_features`."""

from typing import Literal

from glassbox.core.estimate import Estimate
from glassbox.core.thresholds import MIN_EFFECT
from glassbox.records.base import Record
from glassbox.records.experiment import ExperimentRecord, Summary

CUE = "cue"
"""The position of the cue in the names of `information_flow`'s sites."""
FlowRole = Literal["cue", "after the cue", "between", "end"]


class FlowStage(Record):
    """The heads that move information from one role of position to another, or the MLPs in one role."""

    sites: list[str]
    layers: tuple[int, int]
    at: FlowRole
    source: FlowRole | None
    """Where heads read. MLPs have none."""
    from_source: float | None
    """The share of the change in the heads' output that comes from there."""
    effect: Estimate

    @property
    def is_confirmed(self) -> bool:
        return abs(self.effect.value) >= MIN_EFFECT and self.effect.excludes_zero

    @property
    def title(self) -> str:
        sign = "negative " if self.effect.value < 0 else ""
        return f"{sign}heads from {self.source} to {self.at}" if self.source else f"{sign}MLPs at {self.at}"

    @property
    def text(self) -> str:
        return f"{self.title} ({', '.join(self.sites)})"


class FlowSummary(Summary):
    cues: list[str]
    cue_tokens: float
    counterfactuals: Literal["given", "made"]
    circuit: list[str]
    share: float
    left: float


class InformationFlowRecord(ExperimentRecord):
    PRIMITIVE = "information_flow"

    summary: FlowSummary
    stages: list[FlowStage]
    cue_counts: dict[str, int]


class AnswerClass(Record):
    name: str
    words: list[str]
    """Its commonest answers, of `size` in all."""
    size: int
    cues: list[str]
    """The rows' tokens that are most often read as calling for it."""

    @property
    def key(self) -> str:
        """Return the name of its direction's tensor."""
        return f"{self.name}.promotes"


class SavedReadout(Record):
    """A linear map from the normalized residual stream to a number. Its weights are in `directions/`."""

    name: str
    layer: int
    in_context: bool
    bias: float

    @property
    def key(self) -> str:
        return f"{self.name}.{'feature' if self.in_context else 'lookup'}"


class CueFeaturesSummary(Summary):
    classes: list[AnswerClass]
    readouts: list[SavedReadout]
    default: str | None
    """The class of the rows that have no cue, if there is one."""
    recency: float
    averages: bool
    reads: list[str] = []
    passes_over: list[str]
    accuracy: float
    finds_cue: float


class CueFeaturesRecord(ExperimentRecord):
    PRIMITIVE = "cue_features"

    summary: CueFeaturesSummary
    digest: str
