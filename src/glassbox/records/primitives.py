"""Typed records for the primitives whose results other code reads.

A primitive needs a class here only if some code reads more of its record than `ExperimentRecord` declares. Its result
is then validated against that class before it is stored.
"""

from typing import Any, Literal

from glassbox.core.estimate import Estimate
from glassbox.core.thresholds import MIN_EFFECT
from glassbox.records.base import Grade, Record, omitted_if_none
from glassbox.records.entries import DatasetOverview
from glassbox.records.experiment import ExperimentHeadline, ExperimentRecord, PerRow, Summary
from glassbox.records.verification import Status


class TokensSummary(DatasetOverview, Summary):
    lengths: tuple[int, int]
    """The shortest prompt's and the longest's."""
    templates: int
    distinct_prompts: int | None = omitted_if_none()
    """The number of distinct prompts, including held-out ones."""


class TokensPerRow(PerRow):
    tokens: list[list[str]]
    text: list[str]
    ids: list[list[int]]
    corrupt: list[list[str] | None]
    answer: list[list[list[str]]]
    """A row has a set of answers, and each answer has its tokens. So has `wrong`."""
    wrong: list[list[list[str]]]
    positions: list[dict[str, int]]
    template: list[str]


class TokensRecord(ExperimentRecord):
    PRIMITIVE = "tokens"

    summary: TokensSummary
    per_row: TokensPerRow
    tokens_per_second: float | None = omitted_if_none()


class BaselineSummary(Summary):
    clean: float
    corrupt: float | None
    gap: float | None = omitted_if_none()
    top1: float | None = omitted_if_none()
    prefers: float | None = omitted_if_none()


def behavior_rate(baseline: ExperimentHeadline) -> Estimate | None:
    """Return the share of rows on which the model does the task, which the behavior threshold is compared with."""
    estimates = baseline.summary_estimates()
    return estimates.get("prefers") or estimates.get("top1")


class BaselinePerRow(PerRow):
    top: list[str]
    top1: list[bool] | None = omitted_if_none()
    choice: list[str] | None = omitted_if_none()
    """The likeliest of the row's answers and wrong answers, where rows have both."""


class BaselineRecord(ExperimentRecord):
    PRIMITIVE = "baseline"

    summary: BaselineSummary
    per_row: BaselinePerRow


class AblationSummary(Summary):
    clean: float
    ablated: float
    empty: float | None = omitted_if_none()
    change: float
    top1: float | None = omitted_if_none()
    share: float | None = omitted_if_none()
    """The faithfulness of the sites that were kept. Like `empty`, it comes with `keep` alone."""


class AblationRecord(ExperimentRecord):
    PRIMITIVE = "ablation"

    summary: AblationSummary


def minimum_effect(record: ExperimentRecord) -> float | None:
    """Return the least effect that counts, in a record's own units. None means that it measures no effects of sites."""
    summary = dict(record.summary)
    if record.primitive in (
        "activation_patching",
        "attribution_patching",
        "path_patching",
        "edge_circuit",
        "pruning",
        "information_flow",
    ):
        return max(MIN_EFFECT, record.rounding_noise or 0)
    whole = {"ablation": "clean", "logit_attribution": "total"}.get(record.primitive)
    return max(MIN_EFFECT * abs(summary[whole]), record.rounding_noise or 0) if whole else None


class ActivationPatchingRecord(ExperimentRecord):
    PRIMITIVE = "activation_patching"


class AttributionPatchingRecord(ExperimentRecord):
    PRIMITIVE = "attribution_patching"


class PathPatchingRecord(ExperimentRecord):
    PRIMITIVE = "path_patching"

    @property
    def receivers(self) -> list[str]:
        return self._sites_in("receivers", "logits")


class LogitAttributionSummary(Summary):
    total: float


class LogitAttributionRecord(ExperimentRecord):
    PRIMITIVE = "logit_attribution"

    summary: LogitAttributionSummary


class Patterns(Record):
    """The attention patterns on the first row, as `[query, key]` for each head."""

    tokens: list[str]
    heads: dict[str, list[list[float]]]
    queries: dict[str, int] | None = omitted_if_none()
    """The experiment read each head at this token."""


class AttentionRecord(ExperimentRecord):
    """With `score`, the record has none of these three fields."""

    PRIMITIVE = "attention"

    attends: dict[str, dict[str, float]] | None = omitted_if_none()
    """Each head's attention to each position that the rows share."""
    relations: dict[str, dict[str, float]] | None = omitted_if_none()
    """Each head's attention by the key's relation to the query, such as previous_token."""
    patterns: Patterns | None = omitted_if_none()


class ProgramSummary(Summary):
    agreement: float | None = omitted_if_none()


class ProgramRecord(ExperimentRecord):
    PRIMITIVE = "program"

    summary: ProgramSummary


class InterchangeSummary(Summary):
    share: float | None = omitted_if_none()
    """The share of the sites' effect that the step accounts for."""
    changed: float | None
    """None for a step that only selectors read."""
    unchanged: float | None
    control: float | None
    pairs: tuple[int, int]
    status: Status
    """What verification would say on these rows."""
    idle: list[str] | None = omitted_if_none()
    holds: bool | None = omitted_if_none()
    """The model follows the step, whether or not that is informative."""
    size: float | None = omitted_if_none()


class InterchangeRecord(ExperimentRecord):
    PRIMITIVE = "interchange"

    summary: InterchangeSummary

    @property
    def step(self) -> str:
        return str(self.params["step"])


class FourierSummary(Summary):
    """The parameter `of` decides which of these fields are there."""

    key_frequencies: list[int] | None = omitted_if_none()
    key_share: float | None = omitted_if_none()
    sites_that_vary: int | None = omitted_if_none()
    tuned: int | None = omitted_if_none()
    least_explained: float | None = omitted_if_none()
    explained: float | None = omitted_if_none()


class Tuning(Record):
    frequency: int
    explained: float


Algorithm = Literal["clock", "pizza", "companion"]


class Circle(Record):
    """How the model adds with one frequency of its embedding."""

    algorithm: Algorithm
    frequency: int
    """The frequency of the cosine that it adds to the logits. For a companion, that is half of its own."""
    height: float
    explained: dict[Algorithm, float]
    """Each algorithm explains this share of the logits when the embedding holds this circle alone."""


class FourierRecord(ExperimentRecord):
    PRIMITIVE = "fourier"

    summary: FourierSummary
    tuning: dict[str, Tuning] | None = omitted_if_none()
    circles: dict[int, Circle] | None = omitted_if_none()


class Axis(Record):
    """One axis of a subspace, in words. Its sign is that of the saved vector."""

    site: str
    high: list[str]
    """The rows lie highest on it at these tokens, or after these texts."""
    low: list[str]
    high_class: str
    low_class: str
    promotes: list[str]
    """Read through the unembedding, it raises these tokens most."""
    suppresses: list[str]


class DirectionSummary(Summary):
    best_site: str


class DirectionRecord(ExperimentRecord):
    PRIMITIVE = "direction"

    summary: DirectionSummary
    vectors: dict[str, list[list[float]]]
    """Each site's vectors `[rank, d_model]`. `controls` has the same shape."""
    controls: dict[str, list[list[float]]]
    axes: list[Axis] | None = omitted_if_none()


class SavedLookup(Record):
    """A token's value is that of the nearest of these means, in the coordinates of the saved vectors."""

    site: str
    opening: int
    """The token is read behind this one."""
    values: list[Any]
    means: list[list[float]]
    line: list[float] | None = omitted_if_none()
    """For a real number, the value is instead linear in the coordinates, with these slopes and then an intercept."""
    misread: list[str] = []
    """The lookup gives these tokens of the rows another value than the program does."""


class Frame(Record):
    """A frame is a prompt with one blank, in which the model is asked about any token."""

    key: str | None
    """In a table with two keys, this is the second."""
    prompt: list[int]
    blank: int


class SavedTable(Record):
    frames: list[Frame]
    among: list[int] | None
    """In a dataset of candidates, an entry is the likeliest of these tokens."""
    tokens: list[int]
    """The working rows had these tokens in the blank."""


class TableSummary(Summary):
    agreement: float


class TableRecord(ExperimentRecord):
    PRIMITIVE = "table"

    summary: TableSummary
    table: SavedTable
    entries: dict[str, str | dict[str, str]]


class PatchedOutput(Record):
    """The model said this on one row, with a subspace patched from another."""

    base: int
    source: int
    said: str


class AlignmentSummary(Summary):
    found: bool
    site: str | None = omitted_if_none()
    carriers: list[str] | None = omitted_if_none()
    """With `together`, these sites carry the step."""
    accuracy: float | None = omitted_if_none()
    lookup: bool | None = omitted_if_none()


class AlignmentRecord(ExperimentRecord):
    PRIMITIVE = "alignment"

    summary: AlignmentSummary
    subspace: str | None = omitted_if_none()
    """The digest of the saved subspace, which is stored only in `directions/` because it can be large."""
    lookup: SavedLookup | None = omitted_if_none()
    axes: list[Axis] | None = omitted_if_none()
    difference_of_means: dict[str, Estimate] | None = omitted_if_none()
    outputs: list[PatchedOutput] | None = omitted_if_none()
    """The model's outputs with the span of all class means patched at the best site."""


class EditedPrompt(Record):
    """A row's prompt, cut to `length` and with some tokens put in, and what the model says after it."""

    row: int
    edit: Literal["none", "replaced", "swapped", "continued", "cut"]
    length: int
    tokens: dict[int, str]
    says: dict[str, float]
    """The likeliest next tokens, with their probabilities."""


class PromptEditsRecord(ExperimentRecord):
    PRIMITIVE = "prompt_edits"

    prompts: list[EditedPrompt]


class ShiftedPromptRecord(Record):
    tokens: list[str]
    model: str
    shift: str
    agrees: bool | None = omitted_if_none()


class CounterexamplesSummary(Summary):
    agreement: float


class CounterexamplesRecord(ExperimentRecord):
    PRIMITIVE = "counterexamples"

    summary: CounterexamplesSummary
    shifted: list[ShiftedPromptRecord] | None = omitted_if_none()


class ReplacementSummary(Summary):
    recovered: float
    beyond_mean_pattern: float
    same_output: float


class ReplacementRecord(ExperimentRecord):
    PRIMITIVE = "replacement"

    summary: ReplacementSummary
    doubtful: list[tuple[str, str]] | None = omitted_if_none()
    """Each selector and head whose attention goes elsewhere, or may on other rows."""


class PruningSummary(Summary):
    circuit: list[str]
    share: float
    left: float


class PruningRecord(ExperimentRecord):
    PRIMITIVE = "pruning"

    summary: PruningSummary


class EdgeCircuitSummary(Summary):
    edges: int


class EdgeCircuitRecord(ExperimentRecord):
    PRIMITIVE = "edge_circuit"

    summary: EdgeCircuitSummary
    circuit: list[str]


class SaeRecord(ExperimentRecord):
    PRIMITIVE = "sae"

    sae: str | None = omitted_if_none()
    """The SHA-256 of the investigation's copy, in the experiment that loaded it."""


class ComparedWeights(Record):
    backend: str
    precision: str
    grade: Grade
    fingerprint: str
    rows: int

    @classmethod
    def of(cls, record: ExperimentRecord) -> "ComparedWeights":
        return cls.model_validate(record.model_dump(include=set(cls.model_fields)))


class CompareRecord(ExperimentRecord):
    PRIMITIVE = "compare"

    table: dict[str, dict[str, Estimate]]
    """Each estimate by its name, and then by the model's alias."""
    steps: dict[str, float]
    weights: dict[str, ComparedWeights]
