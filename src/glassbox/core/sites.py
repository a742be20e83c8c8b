"""A site is a part of a model that can be read or intervened on. Each kind of site is a class.

    Site
    ├── Component          whole units of one hook point
    │   ├── ResidualStream, Head, AttentionLayer, Mlp, Neuron
    │   └── HeadInput, MlpInput
    ├── Edge               what one sender wrote, as one receiver reads it
    ├── Subspace           the span of saved directions
    ├── FourierComponent   one frequency of the numbers' embeddings
    └── SaeFeature         what one feature of a saved SAE writes

These classes are plain data, and say where each kind may be used. What needs a model, such as a kind's peers and
interventions, is in `execution/site_kinds/`. `site_names.py` parses their names.
"""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import ClassVar, Self

from glassbox.core.architecture import EMBEDDING, QKV, Architecture, HookPoint, Kind
from glassbox.core.errors import GlassboxError

Position = int | str | None
"""A position is an index into the prompt (negative from its end), a name, or None for every position."""


ERROR = -1
"""This index stands for an SAE's error term, which is what its features leave unexplained."""
EVERY_FEATURE = -2
"""This index stands for all of an SAE's features and its error term, as in `resid8:NAME.*`."""


@dataclass(frozen=True)
class Site:
    """The base class of all sites. Two sites are equal however their names were written."""

    point: HookPoint
    units: tuple[int, ...]
    """The heads or neurons meant, or (0,) at an undivided hook point."""
    _: KW_ONLY
    position: Position = None
    name: str = field(default="", compare=False)
    """The name as the caller wrote it."""

    plural: ClassVar[str]
    """The plural noun for this kind in messages."""
    has_activation: ClassVar[bool] = True
    """Whether the site has an activation that can be read."""
    is_residual_vector: ClassVar[bool] = False
    """Whether its activation is a residual-stream vector, which can be steered or can contain a direction."""
    can_be_held: ClassVar[bool] = True
    """Whether it can stay ablated in the background.

    It cannot if ablating it adds a difference, which would count twice.
    """

    @property
    def stem(self) -> str:
        """Return the name without its position."""
        return self.name.partition("@")[0]

    @property
    def layer(self) -> int:
        return self.point.layer

    @property
    def family(self) -> Hashable:
        """Return a key shared by sites that can be each other's random controls."""
        return self.plural

    def at(self, position: Position) -> Self:
        suffix = "" if position is None else f"@{position_name(position)}"
        return replace(self, position=position, name=self.stem + suffix)

    def singles(self) -> list["Site"]:
        """Split the site into one for each head or neuron, each under its usual name and without a position."""
        return [self.at(None)]

    def as_sender(self) -> "Site":
        """Return the site as the start of an edge, or refuse it."""
        raise GlassboxError("bad_site", f"'{self.name}' cannot send. Name a head, attn1, mlp1, a subspace or embed.")

    def as_receiver(self, architecture: Architecture) -> "Site":
        """Return the site as the end of an edge, or refuse it."""
        raise GlassboxError(
            "bad_site",
            f"'{self.name}' cannot receive. Name a head's input, as 1.2.q, 1.2.k or 1.2.v, an MLP or logits.",
        )


class Component(Site):
    """A component is some whole units of one hook point."""

    spelling: ClassVar[str]

    @property
    def family(self) -> Hashable:
        return self.point.kind

    def singles(self) -> list[Site]:
        return [component(self.point, unit) for unit in self.units]


class ResidualStream(Component):
    """The residual stream is taken where it enters a block.

    The first is the embedding, and the last feeds the logits.
    """

    plural = "residual streams"
    spelling = "resid{layer}"
    is_residual_vector = True

    def as_sender(self) -> Site:
        return self if self.point == EMBEDDING else super().as_sender()

    def as_receiver(self, architecture: Architecture) -> Site:
        return self if self.point == architecture.final else super().as_receiver(architecture)


class Head(Component):
    """An attention head is its slice of the input to the output projection."""

    plural = "heads"
    spelling = "{layer}.{unit}"

    def as_sender(self) -> Site:
        return self


class AttentionLayer(Component):
    """An attention layer is what all its heads and its bias add to the residual stream."""

    plural = "attention layers"
    spelling = "attn{layer}"
    is_residual_vector = True

    def as_sender(self) -> Site:
        return self


class Mlp(Component):
    """An MLP is what it adds to the residual stream. As a receiver, it stands for its input."""

    plural = "MLPs"
    spelling = "mlp{layer}"
    is_residual_vector = True

    def as_sender(self) -> Site:
        return self

    def as_receiver(self, architecture: Architecture) -> Site:
        point = HookPoint("mlp_in", self.layer)
        require_units(self.stem, point, architecture)
        return MlpInput(point, self.units, position=self.position, name=self.name)


class Neuron(Component):
    """A neuron is one entry of the input to an MLP's output projection."""

    plural = "neurons"
    spelling = "mlp{layer}.{unit}"


class HeadInput(Component):
    """A head's input is the residual stream as its query, key or value alone reads it."""

    plural = "heads' inputs"
    spelling = "{layer}.{unit}.{kind}"
    has_activation = False

    def as_receiver(self, architecture: Architecture) -> Site:
        return self


class MlpInput(Component):
    """An MLP's input is the residual stream as that MLP alone reads it."""

    plural = "MLPs' inputs"
    spelling = "mlp{layer}.in"
    has_activation = False

    def as_receiver(self, architecture: Architecture) -> Site:
        return self


COMPONENT_CLASSES: dict[Kind, type[Component]] = {
    "resid": ResidualStream,
    "head": Head,
    "attn": AttentionLayer,
    "mlp": Mlp,
    "neuron": Neuron,
    "mlp_in": MlpInput,
    **dict.fromkeys(QKV, HeadInput),
}


def component(point: HookPoint, unit: int = 0) -> Component:
    """Return one unit of a hook point, under its usual name."""
    kind = COMPONENT_CLASSES[point.kind]
    return kind(point, (unit,), name=kind.spelling.format(layer=point.layer, unit=unit, kind=point.kind))


@dataclass(frozen=True)
class Edge(Site):
    """An edge is the part of a receiver's input that one sender wrote. Its `point` and `units` are the receiver's."""

    sender: Site

    plural = "edges"
    has_activation = False
    can_be_held = False

    @classmethod
    def between(cls, sender: Site, receiver: Site) -> "Edge":
        start = "embed" if isinstance(sender, ResidualStream) else sender.stem
        end = "logits" if isinstance(receiver, ResidualStream) else receiver.stem.removesuffix(".in")
        sender = sender if sender.position is None else sender.at(None)
        return cls(receiver.point, receiver.units, sender, name=f"{start}->{end}")

    def singles(self) -> list[Site]:
        receivers = [component(self.point, unit) for unit in self.units]
        return [Edge.between(sender, receiver) for sender in self.sender.singles() for receiver in receivers]


@dataclass(frozen=True)
class Subspace(Site):
    """A subspace is the part of a hook point's value that lies in the span of some saved directions."""

    directions: tuple[str, ...]
    seed: int | None = None
    """With a seed, the site is a control: a random subspace of the same rank."""

    plural = "directions"

    @property
    def family(self) -> Hashable:
        return self.plural, self.directions, self.seed

    def as_sender(self) -> Site:
        return self


@dataclass(frozen=True)
class FourierComponent(Site):
    """A Fourier component is one frequency of the embeddings of the numbers below `period`."""

    frequency: int
    period: int

    plural = "frequencies"
    has_activation = False
    can_be_held = False

    @classmethod
    def of(cls, frequency: int, period: int) -> "FourierComponent":
        return cls(EMBEDDING, (0,), frequency, period, name=f"freq{frequency}/{period}")


@dataclass(frozen=True)
class SaeFeature(Site):
    """A feature is the part of a hook point's value that one latent of a saved SAE writes."""

    sae: str
    index: int
    """The latent's index, or `ERROR`, or `EVERY_FEATURE` until the SAE's size is known."""

    plural = "features"
    can_be_held = False

    @classmethod
    def of(cls, point: HookPoint, sae: str, index: int) -> "SaeFeature":
        name = f"{component(point).name}:{sae}.{'error' if index == ERROR else index}"
        return cls(point, (0,), sae, index, name=name)

    @property
    def family(self) -> Hashable:
        return self.plural, self.sae


def named_anchors(sites: Iterable[Site]) -> list[str]:
    """List the names in these sites' positions, without their offsets."""
    return list(dict.fromkeys(re.split("[+-]", site.position)[0] for site in sites if isinstance(site.position, str)))


def position_name(position: Position) -> str:
    if position is None:
        return "all"
    return "end" if position == -1 else str(position)


def position_index(position: int | str, named: Mapping[str, int], length: int) -> int | None:
    """Return a position as an index into a prompt with these named positions, or None if the prompt lacks it."""
    if isinstance(position, int):
        return position % length if -length <= position < length else None
    name, *offsets = re.split(r"(?=[+-])", position)
    start = {"end": length - 1, **named}.get(name)
    if start is None:
        return None
    index = start + sum(map(int, offsets))
    return index if 0 <= index < length else None


def is_later(one: int | str, other: int | str, prompts: Sequence[tuple[Mapping[str, int], int]]) -> bool:
    """Return whether one position comes after another in most prompts, each given by its named positions and length."""
    indices = [(position_index(one, *prompt), position_index(other, *prompt)) for prompt in prompts]
    return 2 * sum(a is not None and b is not None and a > b for a, b in indices) > len(prompts)


def require_units(name: str, point: HookPoint, architecture: Architecture) -> int:
    """Count the units of the hook point that a site names, or say why the model has none."""
    count = architecture.units(point)
    if count:
        return count
    last = architecture.n_layers if point.kind == "resid" else architecture.n_layers - 1
    if point.layer > last:
        raise GlassboxError("bad_site", f"No site '{name}': its layer must be from 0 to {last} in this model.")
    reason = architecture.withdrawn.get(point.kind, f"layer {point.layer} has no such part")
    remedy = "the residual stream"
    if point.kind in ("head", "neuron", *QKV):
        remedy = "the whole sublayer or the residual stream"
    raise GlassboxError("bad_site", f"'{name}' is not offered: {reason}. Use {remedy} instead.")


def positions_by_single(sites: Iterable[Site]) -> dict[Site, set[Position]]:
    """Map each single site that these cover to its positions, so that one which is named twice counts once."""
    positions: dict[Site, set[Position]] = {}
    for site in sites:
        for single in site.singles():
            positions.setdefault(single, set()).add(site.position)
    return positions


def every_component(architecture: Architecture, *kinds: Kind) -> list[Site]:
    points = architecture.points(*kinds)
    return [component(point, unit) for point in points for unit in range(architecture.units(point))]


def every_edge(architecture: Architecture, without: Collection[Site] = ()) -> list[Edge]:
    """List the edges from the embedding, heads and MLPs to each later query, key, value and MLP, and to the logits.

    The heads `without` neither send nor receive.
    """
    left_out = {(head.layer, head.units) for head in without}

    def is_kept(site: Site) -> bool:
        return site.point.kind not in ("head", *QKV) or (site.layer, site.units) not in left_out

    senders = [component(EMBEDDING), *filter(is_kept, every_component(architecture, "head", "mlp"))]
    receivers = [*filter(is_kept, every_component(architecture, *QKV, "mlp_in")), component(architecture.final)]
    return [
        Edge.between(sender, receiver)
        for receiver in receivers
        for sender in senders
        if architecture.feeds(sender.point, receiver.point)
    ]


def every_frequency(period: int) -> list[FourierComponent]:
    return [FourierComponent.of(frequency, period) for frequency in range(1, period // 2 + 1)]
