"""Typed records for the primitives that start from one prompt."""

from typing import Literal

from glassbox.records.base import Record, omitted_if_none
from glassbox.records.experiment import ExperimentRecord, Summary
from glassbox.records.graph import PromptGraph


class FamilySlot(Record):
    """Words of the original prompt that take other values in the family."""

    words: list[str]
    part: Literal["decides", "matters", "free"]
    """Whether they decide the answer, matter only by being repeated, or are free to vary."""
    values: int
    such_as: list[str]

    @property
    def in_words(self) -> str:
        words = {"decides": "decides the answer", "matters": "matters by being repeated", "free": "does not matter"}
        return words[self.part]


class FamilyRow(Record):
    prompt: str
    answer: str
    wrong: str
    corrupt: str


class FamilySummary(Summary):
    found: bool
    obstacle: str | None = omitted_if_none()
    prompt: str
    answer: str
    answer_token: int
    """`answer` is this token of the whole answer."""
    answer_length: int = 1
    word: str | None = omitted_if_none()
    """The whole word that the model writes, if `answer` only starts it."""
    matter: list[str]
    subject: tuple[int, int]
    """The first and the last token of the words that matter most."""
    grown: int
    slots: list[FamilySlot]
    examples: list[FamilyRow]


class FamilyRecord(ExperimentRecord):
    PRIMITIVE = "family"
    summary: FamilySummary


class GraphSummary(Summary):
    answer: str
    against: str | None = None
    """The logit is the answer's less this token's or, without one, less the vocabulary's mean."""
    probability: float
    says: str
    logit: float
    scores: dict[str, float]
    explained: float
    inputs_kept: float | None
    borne_out: int


class AttributionGraphRecord(ExperimentRecord):
    PRIMITIVE = "attribution_graph"
    summary: GraphSummary
    graph: PromptGraph


class TracingSummary(Summary):
    clean: float
    noised: float
    subject: str
    window: int

    @property
    def is_hurt(self) -> bool:
        """Return whether the noise takes half of the answer's probability. Otherwise there is little to restore."""
        return self.noised <= self.clean / 2


class CausalTracingRecord(ExperimentRecord):
    PRIMITIVE = "causal_tracing"
    summary: TracingSummary
