"""An experiment's record. `primitives.py` narrows it for the primitives whose results other code reads."""

from typing import Any, ClassVar

from glassbox.core.estimate import Estimate, Interval
from glassbox.core.schema import Json
from glassbox.data.rows import SetAside
from glassbox.records.base import Grade, Record, Versioned, omitted_if_none
from glassbox.records.charts import Chart


class Summary(Record):
    """A summary holds a primitive's headline results. Its fields differ from one primitive to the next."""


class PerRow(Record):
    """These columns have one item for each row that was used. Each primitive adds its own."""

    row: list[int]


class SiteEffect(Record):
    site: str
    effect: float
    interval: Interval
    patched: float | None = omitted_if_none()
    """The mean metric with the site patched."""
    within_noise: bool | None = omitted_if_none()
    """Whether rounding alone could have given this effect."""


class ArithmeticResult(Record):
    """How a sweep with a `tolerance` was computed. Only sweeps that an earlier release stored can be approximate."""

    served: str
    """The precision of the computation."""
    error: float = 0
    """The largest error among the `checked` sites, which were also run exactly."""
    checked: int = 0


class GroupResult(Record):
    """An experiment's result on the rows that have one value of `by`."""

    rows: int
    summary: dict[str, Estimate]
    effects: dict[str, Estimate]
    notes: list[str]
    arithmetic: ArithmeticResult | None = omitted_if_none()


class ExperimentHeadline(Record):
    """The fields of an experiment's record that its notebook entry repeats."""

    primitive: str
    dataset: str
    params: Json
    """The parameters that the caller gave, without the defaults."""
    metric: str
    corruption: str | None
    model: str | None
    """The model's alias, or None for the investigation's first."""
    backend: str
    precision: str
    grade: Grade
    rows: int
    summary: Summary
    intervals: dict[str, Interval]
    """A key for each field of the summary that is an estimate."""
    strongest: list[SiteEffect]
    rounding_noise: float | None = omitted_if_none()
    """In fewer than 32 bits, rounding alone can give an effect of this size."""
    notes: list[str]

    def summary_estimates(self) -> dict[str, Estimate]:
        values = dict(self.summary)
        return {name: Estimate(values[name], interval) for name, interval in self.intervals.items()}


class ExperimentRecord(ExperimentHeadline, Versioned):
    """All that is stored of one experiment."""

    PRIMITIVE: ClassVar[str]
    """A subclass names here the primitive whose records it types."""

    fingerprint: str
    effects: dict[str, float]
    """The keys are usually sites, spelled as the caller did."""
    effect_intervals: dict[str, Interval]
    named: list[str]
    """Sites that a claim citing this record may name without the word "head", so they are not taken for numbers."""
    set_aside: list[SetAside]
    per_row: PerRow
    chart: Chart
    spent: list[list[int]] | None = omitted_if_none()
    """These prompts were run although they are not the dataset's, so they can no longer be held out."""
    groups: dict[str, GroupResult] | None = omitted_if_none()
    arithmetic: ArithmeticResult | None = omitted_if_none()
    """Only a sweep with a tolerance has this."""
    seconds: float | None = omitted_if_none()
    protocol: int

    @property
    def held(self) -> list[str]:
        """List the sites that stayed ablated throughout."""
        return self._sites_in("held")

    def effect_estimates(self) -> dict[str, Estimate]:
        return {name: Estimate(effect, self.effect_intervals[name]) for name, effect in self.effects.items()}

    def estimates(self) -> dict[str, Estimate]:
        """Return the effects or, where there are none, the summary's estimates."""
        return self.effect_estimates() or self.summary_estimates()

    def _sites_in(self, parameter: str, default: Any = ()) -> list[str]:
        given = self.params.get(parameter) or default
        return [given] if isinstance(given, str) else list(given)
