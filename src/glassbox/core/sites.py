"""A site: a place in a model that can be read or changed. Knows nothing of rows or tensors."""

from dataclasses import dataclass, field, replace
from typing import Literal

from glassbox.core.architecture import EMBEDDING, QKV, Architecture, Kind, Point
from glassbox.core.dictionary import ERROR

Position = int | str | None
"""An index into the prompt (negative from its end), a named position, or None for every position."""

SiteKind = Kind | Literal["edge", "direction", "frequency", "feature"]

_CANONICAL: dict[Kind, str] = {
    "head": "{layer}.{unit}",
    "neuron": "mlp{layer}.{unit}",
    "mlp_in": "mlp{layer}.in",
    **{kind: "{layer}.{unit}." + kind for kind in QKV},
}


@dataclass(frozen=True)
class Edge:
    """Of a receiver's input, only what one sender wrote."""

    sender: Point
    units: tuple[int, ...]


@dataclass(frozen=True)
class Span:
    """Of a point's value, only what lies in the span of some saved directions."""

    names: tuple[str, ...]
    seed: int | None = None
    """For a control: a random subspace of the same rank."""


@dataclass(frozen=True)
class Wave:
    """Of the embeddings of the numbers below `period`, only one Fourier component."""

    frequency: int
    period: int


@dataclass(frozen=True)
class Feature:
    """Of a point's value, only what one feature of a saved SAE writes."""

    sae: str
    index: int | None
    """Or `ERROR`. None is a group of all of them, until the SAE's size is known."""


@dataclass(frozen=True)
class Site:
    point: Point
    units: tuple[int, ...]
    """The heads or neurons meant; (0,) at an undivided point."""
    position: Position = None
    part: Edge | Span | Wave | Feature | None = None
    name: str = field(default="", compare=False)
    """As the caller spelled it."""

    @classmethod
    def of(cls, point: Point, unit: int = 0) -> "Site":
        spelling = _CANONICAL.get(point.kind, point.kind + "{layer}")
        return cls(point, (unit,), name=spelling.format(layer=point.layer, unit=unit))

    @classmethod
    def edge(cls, sender: "Site", receiver: "Site") -> "Site":
        start = "embed" if sender.point == EMBEDDING else sender.stem
        end = "logits" if receiver.point.kind == "resid" else receiver.stem.removesuffix(".in")
        return cls(receiver.point, receiver.units, part=Edge(sender.point, sender.units), name=f"{start}->{end}")

    @classmethod
    def wave(cls, frequency: int, period: int) -> "Site":
        return cls(EMBEDDING, (0,), part=Wave(frequency, period), name=f"freq{frequency}/{period}")

    @classmethod
    def feature(cls, point: Point, sae: str, index: int) -> "Site":
        name = f"{cls.of(point).name}:{sae}.{'error' if index == ERROR else index}"
        return cls(point, (0,), part=Feature(sae, index), name=name)

    @property
    def kind(self) -> SiteKind:
        match self.part:
            case Edge():
                return "edge"
            case Span():
                return "direction"
            case Wave():
                return "frequency"
            case Feature():
                return "feature"
        return self.point.kind

    @property
    def stem(self) -> str:
        """The name without its position."""
        return self.name.partition("@")[0]

    def at(self, position: Position) -> "Site":
        suffix = "" if position is None else f"@{position_name(position)}"
        return replace(self, position=position, name=self.stem + suffix)

    def singles(self) -> list["Site"]:
        """One site for each head or neuron that this one covers, under its usual name and without a position."""
        if isinstance(part := self.part, Edge):
            senders = [Site.of(part.sender, unit) for unit in part.units]
            return [Site.edge(sender, Site.of(self.point, unit)) for sender in senders for unit in self.units]
        return [self.at(None)] if part else [Site.of(self.point, unit) for unit in self.units]


def position_name(position: Position) -> str:
    return "all" if position is None else "end" if position == -1 else str(position)


def every_site(architecture: Architecture, *kinds: Kind) -> list[Site]:
    points = architecture.points(*kinds)
    return [Site.of(point, unit) for point in points for unit in range(architecture.units(point))]


def every_edge(architecture: Architecture) -> list[Site]:
    """From the embedding, heads and MLPs to each query, key, value and MLP after them, and to the logits."""
    senders = [Site.of(EMBEDDING), *every_site(architecture, "head", "mlp")]
    receivers = [*every_site(architecture, *QKV, "mlp_in"), Site.of(architecture.final)]
    return [Site.edge(s, r) for r in receivers for s in senders if architecture.feeds(s.point, r.point)]


def every_wave(period: int) -> list[Site]:
    return [Site.wave(frequency, period) for frequency in range(1, period // 2 + 1)]
