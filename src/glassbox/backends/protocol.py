"""What the lab knows of a backend: it describes its weights and carries out plans."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

from glassbox.core.architecture import Architecture, Kind
from glassbox.core.progress import Report
from glassbox.core.tokenizer import Tokenizer

if TYPE_CHECKING:  # numpy would slow the server's start.
    from glassbox.core.plan import Array, Plan, Weights

Precision = Literal["float32", "bfloat16", "float16"]
Need = Literal["activations", "edits", "gradients", "patterns", "weights", "head inputs"]
"""What a plan can ask of a backend."""


@runtime_checkable
class InMemory(Protocol):
    """A model that a Python caller hands over."""

    def state_dict(self) -> Any: ...


@dataclass(frozen=True)
class Source:
    """What to open, and how. A model in memory stays on its device and in its precision."""

    model: str | InMemory
    device: str = "auto"
    precision: Precision = "float32"
    tokenizer: Any = None
    revision: str | None = None
    layout: dict[str, Any] | None = None
    gpu_layers: int | None = None
    tensor_split: Sequence[float] = ()
    timeout: float = 900
    memory: float | None = None
    withdrawn: dict[Kind, str] | None = field(default=None, compare=False)
    """What the check at load withdrew when these weights were opened before."""


@dataclass(frozen=True)
class Stamp:
    """Which weights gave a number, and how exactly. Every record carries one."""

    backend: str
    precision: str
    grade: Literal["full", "screening"]
    fingerprint: str


class Backend(Protocol):
    stamp: Stamp
    architecture: Architecture
    tokenizer: Tokenizer
    offers: frozenset[Need]
    device: str
    epsilon: float
    """The relative rounding error of an activation."""
    notes: list[str]
    """What the user should hear at load."""

    def run(self, plan: "Plan", report: Report = ...) -> list["Array"]:
        """One array for each of the plan's reads. `report` hears the share done, and may raise to cancel."""

    def weights(self, wanted: "Weights") -> "Array": ...

    def is_intact(self) -> bool:
        """Whether the weights are still those that were stamped."""
