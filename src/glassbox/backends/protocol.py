"""The interface of a backend, which describes a model and runs plans on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

from glassbox.backends.identity import Identity
from glassbox.core.architecture import Architecture, Kind
from glassbox.core.notes import Note
from glassbox.core.progress import PlanProgress
from glassbox.core.tokenizer import Tokenizer

if TYPE_CHECKING:  # numpy would slow the server's start.
    from glassbox.core.graph import Attributions, GraphRequest
    from glassbox.core.plan import Array, Plan, Weights

FloatType = Literal["float32", "bfloat16", "float16"]
Precision = Literal["auto", FloatType]
Need = Literal["activations", "interventions", "gradients", "patterns", "weights", "head inputs"]
"""The capabilities that a plan can require of a backend."""


@runtime_checkable
class InMemory(Protocol):
    """A model that a Python caller passes in directly."""

    def state_dict(self) -> Any: ...


HOOKS_CHANGED = Note(
    "hooks_changed",
    "The model's hooks have changed since it was loaded. This result is of the model with its present hooks.",
)


@dataclass(frozen=True)
class ModelSource:
    """What to open, and how. A model in memory stays on its device and in its precision."""

    model: str | InMemory
    device: str = "auto"
    precision: Precision = "auto"
    tokenizer: Any = None
    revision: str | None = None
    layout: dict[str, Any] | None = None
    gpu_layers: int | None = None
    tensor_split: Sequence[float] = ()
    timeout: float = 900
    memory: float | None = None
    withdrawn: dict[Kind, str] | None = field(default=None, compare=False)
    """The kinds of hook point that failed the self-check when these weights were last opened."""
    is_settled: bool = field(default=False, compare=False)
    """Whether the investigation already has results from these weights, so that no remedy may suggest others."""


@dataclass(frozen=True)
class Stamp:
    """Identifies the model and the precision that produced a number. Every record has one."""

    backend: str
    precision: str
    grade: Literal["full", "screening"]
    fingerprint: str


class Backend(Protocol):
    stamp: Stamp
    identity: Identity
    architecture: Architecture
    tokenizer: Tokenizer
    offers: frozenset[Need]
    device: str
    epsilon: float
    """The relative rounding error of an activation."""
    notes: list[str]
    """Notes to show the user at load."""
    remark: str
    """Text to append to the provenance, such as the revision that a server runs."""

    def run(self, plan: "Plan", progress: PlanProgress = ...) -> list["Array"]:
        """Return one array for each of the plan's reads. `progress` gets the share done, and may raise to cancel."""

    def can_upcast(self) -> bool:
        """Return whether the model is in 16 bits, and can run a plan in float32 on the same weights."""

    def weights(self, wanted: "Weights") -> "Array": ...

    def attribute(self, request: "GraphRequest") -> "Attributions":
        """Split one prompt's logit among its nodes. This needs both gradients and weights."""

    def changed_parts(self) -> list[str]:
        """List the parts of a model in memory that the user has changed since loading it.

        It is called before each tool call.
        """
