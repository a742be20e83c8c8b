"""Decides which device holds each part of a model, and whether they fit. It touches no device."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from json import dumps

from pydantic import Field, NonNegativeInt

from glassbox.core.errors import GlassboxError, listed
from glassbox.core.schema import Schema

_USABLE = 0.85
"""Weights may take this share of a device's free memory. The rest is for activations."""


class Layout(Schema):
    layers: dict[str, NonNegativeInt] = Field(
        description='How many each device holds, in order: {"cuda:0": 30, "cuda:1": 34}.'
    )
    embedding: str | None = Field(None, description="By default with the first layer.")
    unembedding: str | None = Field(None, description="By default with the last layer.")

    @property
    def of_layers(self) -> list[str]:
        return [device for device, count in self.layers.items() for _ in range(count)]

    @property
    def of_ends(self) -> tuple[str, str]:
        return self.embedding or self.of_layers[0], self.unembedding or self.of_layers[-1]


@dataclass(frozen=True)
class Sizes:
    """These are the sizes of a model's parts, in bytes."""

    embedding: int
    layers: Sequence[int]
    unembedding: int
    """This is 0 if it is tied to the embedding."""

    def on_each(self, layout: Layout) -> Counter[str]:
        held: Counter[str] = Counter()
        first, last = layout.of_ends
        unembedding = self.unembedding or self.embedding * (first != last)
        for device, size in (
            (first, self.embedding),
            *zip(layout.of_layers, self.layers, strict=True),
            (last, unembedding),
        ):
            held[device] += size
        return held


def fitting_layout(sizes: Sizes, free: Mapping[str, int], devices: Sequence[str], asked: Layout | None) -> Layout:
    """Return the layout that was asked for, or one over `devices`.

    `free` has the bytes of every device that there is.
    """
    if asked and len(asked.of_layers) != len(sizes.layers):
        raise GlassboxError(
            "bad_argument",
            f"layout places {len(asked.of_layers)} layers, and the model has {len(sizes.layers)}. Mend it.",
        )
    unknown = sorted(sizes.on_each(asked).keys() - free.keys()) if asked else []
    if unknown:
        raise GlassboxError("bad_argument", f"layout names the device {unknown[0]}. There are only {listed(free)}.")
    layout = asked or _spread(sizes, free, devices)
    over = _overfull(sizes, free, layout)
    if not over:
        return layout
    cards = [device for device in free if device != "cpu"] or ["cpu"]
    others = (_spread(sizes, free, cards), _spread(sizes, free, cards, embedding="cpu"), _spread(sizes, free, ["cpu"]))
    other = next((candidate for candidate in others if not _overfull(sizes, free, candidate)), None)
    remedy = (
        f"This would fit: layout {dumps(other.model_dump(exclude_none=True))}"
        if other
        else ("No layout fits here. Use fewer bits (bfloat16, local-4bit or a GGUF file), or ndif")
    )
    needed, left = sizes.on_each(layout)[over] / 1e9, free[over] / 1e9
    raise GlassboxError(
        "out_of_memory",
        f"The model needs {needed:.1f} GB on {over}, and room to work, but {left:.1f} GB are free. {remedy}.",
    )


def _overfull(sizes: Sizes, free: Mapping[str, int], layout: Layout) -> str | None:
    return next((device for device, size in sizes.on_each(layout).items() if size > _USABLE * free[device]), None)


def _spread(sizes: Sizes, free: Mapping[str, int], devices: Sequence[str], embedding: str | None = None) -> Layout:
    """Use one device if that leaves half of it free. Otherwise each layer goes where it leaves the most room."""
    for device in devices:
        whole = Layout(layers={device: len(sizes.layers)}, embedding=embedding)
        if len(devices) == 1 or sizes.on_each(whole)[device] <= free[device] / 2:
            return whole
    room, counts = {device: _USABLE * free[device] for device in devices}, dict.fromkeys(devices, 0)
    room[devices[0]] -= 0 if embedding else sizes.embedding
    room[devices[-1]] -= sizes.unembedding or sizes.embedding
    for size in sizes.layers:
        device = max(room, key=room.__getitem__)
        room[device], counts[device] = room[device] - size, counts[device] + 1
    return Layout(layers=counts, embedding=embedding or devices[0], unembedding=devices[-1])
