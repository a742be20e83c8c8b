"""What a primitive declares, and what it hands back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from glassbox.backends.protocol import Need
from glassbox.core.schema import Json, Schema
from glassbox.core.stats import Estimate
from glassbox.lab.bench import Bench
from glassbox.lab.metrics import MetricName


def _only_text(given: Any) -> Any:
    if any(isinstance(name, int | float) for name in (given if isinstance(given, list) else [given])):
        raise ValueError('A site is a string, since head "5.10" is not head "5.1"')
    return given


Sites = Annotated[list[str] | str, BeforeValidator(_only_text)]
Positions = Annotated[
    list[int | str] | int | str | None,
    Field(description='Take each site at each of these positions, or "each" for all that the rows share.'),
]


class Params(Schema):
    """Every primitive takes these."""

    metric: MetricName | None = Field(None, description="By default logit_diff where rows have wrong, else logprob.")
    corruption: str | None = Field(None, description="Which of the dataset's corruptions to use.")
    rows: int | None = Field(None, ge=1, description="Use only this many of the working rows, chosen at random.")


@dataclass
class Result:
    summary: Mapping[str, Any]
    """Plain values, or estimates, whose intervals the record keeps beside them."""
    chart: Json
    effects: Mapping[str, Estimate] = field(default_factory=dict)
    per_row: Mapping[str, Any] = field(default_factory=dict)
    """Columns, with an entry for each row in use."""
    details: Json = field(default_factory=dict)
    """More fields of the record, too long for a reply."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Exports, by their paths within the investigation."""


@dataclass(frozen=True)
class Primitive:
    run: Callable[[Bench, Any], Result]
    params: type[Params]
    needs: tuple[Need, ...]
    example: Json
    cost: int = 1
    """What it takes from the budget."""

    @property
    def about(self) -> str:
        return " ".join((self.run.__doc__ or "").split())
