"""Declares what a backend is: something that describes its weights and carries out plans."""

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
"""A plan can ask these things of a backend."""


@runtime_checkable
class InMemory(Protocol):
    """A Python caller may hand over such a model."""

    def state_dict(self) -> Any: ...


HOOKS_CHANGED = Note(
    "hooks_changed",
    "The model's hooks have changed since it was loaded. This result is of the model with its present hooks.",
)


@dataclass(frozen=True)
class ModelSource:
    """This says what to open, and how. A model in memory stays on its device and in its precision."""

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
    """The check at load withdrew these kinds when these weights were opened before."""
    is_settled: bool = field(default=False, compare=False)
    """An investigation has results from these weights, so no remedy may offer others."""


@dataclass(frozen=True)
class Stamp:
    """A stamp says which model gave a number, and how exactly. Every record carries one."""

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
    """This is the relative rounding error of an activation."""
    notes: list[str]
    """The user should hear these at load."""
    remark: str
    """This belongs beside the weights' name in their provenance, as the revision that a server runs does."""

    def run(self, plan: "Plan", progress: PlanProgress = ...) -> list["Array"]:
        """Return one array for each of the plan's reads. `progress` hears the share done, and may raise to cancel."""

    def can_upcast(self) -> bool:
        """Return whether the model is in 16 bits, and can run a plan in float32 on the same weights."""

    def weights(self, wanted: "Weights") -> "Array": ...

    def attribute(self, request: "GraphRequest") -> "Attributions":
        """Split one prompt's logit among its nodes. This needs both gradients and weights."""

    def changed_parts(self) -> list[str]:
        """Name what the owner of a model in memory has changed since it was stamped. This is asked before each call."""
