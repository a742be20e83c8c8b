"""Assigns each part of a model to a device, and checks that they fit. It only computes sizes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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
    unembedding: str | None = Field(None, description="By default with the last layer. A tied one is the embedding.")

    @property
    def of_layers(self) -> list[str]:
        return [device for device, count in self.layers.items() for _ in range(count)]

    def of_ends(self, is_aligned: bool) -> tuple[str, str]:
        first = self.embedding or self.of_layers[0]
        return first, first if is_aligned else self.unembedding or self.of_layers[-1]


@dataclass(frozen=True)
class Sizes:
    """The sizes of a model's parts, in bytes."""

    embedding: int
    """Includes everything else outside the layers, such as a vision tower."""
    layers: Sequence[int]
    unembedding: int
    """0 if it is tied to the embedding."""
    unpacked_layers: Sequence[int]
    """bitsandbytes does not quantize the layers that stay on the CPU while other parts are on a GPU."""

    def on_each(self, layout: Layout) -> Counter[str]:
        background: Counter[str] = Counter()
        first, last = layout.of_ends(is_aligned=not self.unembedding)
        background[first] += self.embedding
        background[last] += self.unembedding
        has_gpu = {first, last, *layout.of_layers} != {"cpu"}
        for device, packed, unpacked in zip(layout.of_layers, self.layers, self.unpacked_layers, strict=True):
            background[device] += unpacked if device == "cpu" and has_gpu else packed
        if background["mps"]:  # Apple's GPU and the processor share one memory.
            background["mps"] += background.pop("cpu", 0)
        return background


def require_possible(layout: Layout, n_layers: int, devices: Sequence[str]) -> None:
    if len(layout.of_layers) != n_layers:
        raise GlassboxError(
            "bad_argument", f"layout places {len(layout.of_layers)} layers, and the model has {n_layers}. Fix it."
        )
    unknown = sorted({*layout.of_layers, *layout.of_ends(is_aligned=False)} - set(devices))
    if unknown:
        raise GlassboxError("bad_argument", f"layout names the device {unknown[0]}. There are only {listed(devices)}.")


def overfull(sizes: Sizes, free: Mapping[str, int], layout: Layout) -> str | None:
    """Name a device that cannot hold its part, if there is one."""
    return next((device for device, size in sizes.on_each(layout).items() if size > _USABLE * free[device]), None)


def spread(sizes: Sizes, free: Mapping[str, int], devices: Sequence[str], embedding: str | None = None) -> Layout:
    """Use one device if that leaves half of it free. Otherwise each layer goes where it leaves the most room."""
    for device in devices:
        whole = Layout(layers={device: len(sizes.layers)}, embedding=embedding)
        if len(devices) == 1 or sizes.on_each(whole)[device] <= free[device] / 2:
            return whole
    usable = [device for device in devices if free[device] >= max(map(free.__getitem__, devices)) / 4]
    room, counts = {device: _USABLE * free[device] for device in usable}, dict.fromkeys(usable, 0)
    room[usable[0]] -= 0 if embedding else sizes.embedding
    room[usable[-1]] -= sizes.unembedding
    for size in sizes.layers:
        device = max(room, key=room.__getitem__)
        room[device], counts[device] = room[device] - size, counts[device] + 1
    return Layout(
        layers=counts, embedding=embedding or usable[0], unembedding=usable[-1] if sizes.unembedding else None
    )
