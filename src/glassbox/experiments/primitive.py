"""The definition of a primitive: its parameters, its function and its result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from glassbox.backends.protocol import Need
from glassbox.core.estimate import Estimate
from glassbox.core.schema import Json, Schema, parse
from glassbox.core.tokenizer import Tokens
from glassbox.execution.artifacts import Artifact
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import MetricName, Rows
from glassbox.records.charts import Chart
from glassbox.records.experiment import ArithmeticResult


def _only_text(given: Any) -> Any:
    if any(isinstance(name, int | float) for name in (given if isinstance(given, list) else [given])):
        raise ValueError('A site is a string, since head "5.10" is not head "5.1"')
    return given


Sites = Annotated[list[str] | str, BeforeValidator(_only_text)]
"""A parameter of this type holds names of sites or groups. `resolve_sites` turns them into `Site` objects."""
Positions = Annotated[
    list[int | str] | int | str | None,
    Field(description='Take each site at each of these positions, or "each" for all that the rows share.'),
]
"""`at_positions` applies a parameter of this type."""


class Params(Schema):
    """The parameters that every primitive takes. `perform` applies them to the rows before it calls the primitive."""

    metric: MetricName | None = Field(None, description="By default logit_diff where rows have wrong, else logprob.")
    corruption: str | None = Field(None, description="Which of the dataset's counterfactual prompts to use.")
    rows: int | None = Field(None, ge=1, description="Use only this many of the working rows, chosen at random.")
    locate: str | None = Field(
        None, description="A program whose steps return token indices. 1.2@STEP is then head 1.2 at that step's index."
    )
    by: int | str | None = Field(
        None, description="Also report results grouped by a column, label, answer, template or a position's token."
    )
    answer_token: int | None = Field(
        None,
        description="Score only this token of the answer (0 is the first, -1 the last), with those before it given. "
        "prompt_end is then the prompt's own last token, and prompt_end+1 the answer's first.",
    )

    @property
    def grouping(self) -> str | None:
        """Return the column by which the lab splits the result. A primitive may give `by` a meaning of its own."""
        return None if self.by is None else str(self.by)


@dataclass(frozen=True)
class Result:
    """What a primitive returns, from which `perform` makes the record. Values may be NumPy's."""

    rows: Rows
    """The rows that produced the numbers, after all filtering."""
    summary: Mapping[str, Any]
    """These values go in the reply, so keep them short. An `Estimate` keeps its interval."""
    chart: Chart
    effects: Mapping[str, Estimate] = field(default_factory=dict)
    """The main result, usually by the name of each site. The reply has the strongest."""
    per_row: Mapping[str, Any] = field(default_factory=dict)
    """Each column has one item for each of `rows`, or is a dict of such columns."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of the record, which are too long for a reply."""
    notes: Sequence[str] = ()
    """Notes for the user. Notes about dropped rows are added automatically."""
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Files to write into the investigation's folder, by their paths."""
    spent: Sequence[Tokens] | None = None
    """Prompts that were run beyond the dataset's, and so can no longer be held out. It needs `spends_prompts`."""
    noise: float | None = None
    """In fewer than 32 bits, rounding alone can give an effect of this size."""
    arithmetic: ArithmeticResult | None = None
    """The precision in which a sweep with a `tolerance` ran."""
    patched: Mapping[str, float] = field(default_factory=dict)
    """The mean metric under each site's patch, where the effects are computed from it."""


@dataclass(frozen=True)
class Primitive:
    """One kind of experiment. Its function's name is its name, and the docstring is its help."""

    run: Callable[[ExperimentContext, Rows, Any], Result]
    params: type[Params]
    needs: tuple[Need, ...]
    """The capabilities that a backend needs to run it."""
    example: Json
    """backend_capabilities shows these parameters, and the tests run them."""
    cost: int = 1
    """Its cost against the budget."""
    saves: Callable[[Json], Artifact | None] = lambda params: None
    """What a call with these parameters saves."""
    spends_prompts: bool = False
    """Its results list prompts that verification may no longer use."""
    on_other_model: Callable[[Json], Json] = lambda params: params
    """The parameters with which compare repeats a call on another model."""

    @property
    def name(self) -> str:
        return self.run.__name__

    @property
    def about(self) -> str:
        return " ".join((self.run.__doc__ or "").split())

    def parse(self, given: Json) -> Params:
        return parse(self.params, given, f"params of {self.name}")
