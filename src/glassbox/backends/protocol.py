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
"""The capabilities that a plan can require of a backend. "patterns" is reading and replacing
attention patterns, and "head inputs" is patching one head's query, key or value input.
"""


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
    """What to open and how, with the options of `Lab.load_model`. A model in memory keeps its device and precision."""

    model: str | InMemory
    device: str = "auto"
    precision: Precision = "auto"
    tokenizer: Any = None
    revision: str | None = None
    layout: dict[str, Any] | None = None
    """Which device holds which layers. See `local/layout.py`."""
    gpu_layers: int | None = None
    tensor_split: Sequence[float] = ()
    timeout: float = 900
    """The seconds that an NDIF job may wait and run."""
    memory: float | None = None
    """Gigabytes for activations."""
    withdrawn: dict[Kind, str] | None = field(default=None, compare=False)
    """The kinds of hook point that failed the self-check when these weights were last opened."""
    is_settled: bool = field(default=False, compare=False)
    """Whether the investigation has results from these weights, so that errors must not suggest loading others."""


@dataclass(frozen=True)
class Stamp:
    """Identifies the model and the precision that produced a number. Every record has one."""

    backend: str
    precision: str
    grade: Literal["full", "screening"]
    """"screening" marks quantized weights, whose results need confirming at full precision."""
    fingerprint: str


class Backend(Protocol):
    """A loaded model. Experiments use it only through these methods, so they run on every backend."""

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

    def weights(self, wanted: "Weights") -> "Array":
        """Return one of the model's linear maps, such as the unembedding."""

    def attribute(self, request: "GraphRequest") -> "Attributions":
        """Compute an attribution graph for one prompt. This needs both gradients and weights."""

    def changed_parts(self) -> list[str]:
        """List the parts of a model in memory that the user has changed since loading it.

        It is called before each tool call.
        """
