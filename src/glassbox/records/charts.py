"""What a record's plot shows, as data. `report/plots.py` draws it."""

from typing import Annotated, Literal

from pydantic import Field

from glassbox.core.estimate import Interval
from glassbox.records.base import Record, omitted_if_none


class Bar(Record):
    label: str
    value: float
    interval: Interval


class BarChart(Record):
    kind: Literal["bars"] = "bars"
    title: str
    axis: str
    bars: list[Bar]


class LinePoint(Record):
    series: str
    x: int | float
    value: float
    interval: Interval


class LineChart(Record):
    kind: Literal["lines"] = "lines"
    title: str
    x: str
    y: str
    log_x: bool
    points: list[LinePoint]


class Heatmap(Record):
    kind: Literal["heatmap"] = "heatmap"
    title: str
    x: str
    y: str
    legend: str
    rows: list[str]
    columns: list[str]
    values: list[list[float | None]]
    labels: list[list[str]] | None = omitted_if_none()
    """These are written into the cells."""


class TokenStrip(Record):
    row: int
    tokens: list[str]
    positions: dict[str, int]


class TokenChart(Record):
    kind: Literal["tokens"] = "tokens"
    title: str
    strips: list[TokenStrip]


class GraphEdge(Record):
    sender: str = Field(alias="from")
    receiver: str = Field(alias="to")
    reads: str
    """This is q, k or v for a head, and otherwise input."""
    value: float


class GraphChart(Record):
    kind: Literal["graph"] = "graph"
    title: str
    legend: str
    levels: dict[str, int]
    """A node's level says where in the forward pass it stands."""
    edges: list[GraphEdge]


Panel = BarChart | LineChart | Heatmap | TokenChart | GraphChart


class Panels(Record):
    kind: Literal["panels"] = "panels"
    title: str
    panels: list[Annotated[Panel, Field(discriminator="kind")]]


Chart = Annotated[Panel | Panels, Field(discriminator="kind")]
