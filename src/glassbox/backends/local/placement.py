"""Chooses a checkpoint's precision and device layout before any weight is read, from a weightless skeleton of it.

If the model does not fit, the error names the smallest change of options that would.
"""

import importlib
import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from glassbox.backends.devices import choose_devices, free_memory
from glassbox.backends.hooked.adapter import blocks_of, final_norm_of
from glassbox.backends.hooked.routes import replaced
from glassbox.backends.local.layout import Layout, Sizes, overfull, require_possible, spread
from glassbox.backends.local.quantization import NF4, quantization_of
from glassbox.backends.protocol import FloatType, ModelSource, Precision
from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json, parse
from glassbox.core.text import command_line
from glassbox.core.trust import trusts_checkpoints


def auto_class(config: Any) -> Any:
    """Return the class that loads a checkpoint. Some vision-language families have none for their text alone."""
    has_only_vision = (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return transformers.AutoModelForImageTextToText if has_only_vision else transformers.AutoModelForCausalLM


def plain_linears(config: Any) -> AbstractContextManager[None]:
    """Build Falcon with nn.Linear. Its own subclass computes the same, but bitsandbytes skips subclasses."""
    if config.model_type != "falcon":
        return nullcontext()
    return replaced(importlib.import_module("transformers.models.falcon.modeling_falcon"), "FalconLinear", nn.Linear)


class Skeleton:
    def __init__(self, config: Any) -> None:
        self.quantization = quantization_of(config)
        stated = config.dtype or config.get_text_config().dtype
        halves: dict[torch.dtype, FloatType] = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
        self.own_precision: FloatType = halves.get(stated, "float32")
        with torch.device("meta"), plain_linears(config):
            self._model = auto_class(config).from_config(config, trust_remote_code=trusts_checkpoints())
        self.blocks = blocks_of(self._model)
        self._head = self._model.get_output_embeddings()
        self._is_aligned = self._head.weight is self._model.get_input_embeddings().weight

    def sizes(self, precision: FloatType, four_bit: bool) -> Sizes:
        """Only linear layers are quantized. The experts of a mixture are not such layers, and stay floats."""
        plain = getattr(torch, precision).itemsize
        quantization = self.quantization or (NF4 if four_bit else None)
        packed = (quantization and quantization.bytes_per_weight) or plain

        def size(module: nn.Module, of_linear: float = packed) -> int:
            linears = (inner for inner in module.modules() if type(inner) in (nn.Linear, Conv1D))
            matrices = {linear.weight for linear in linears} - {self._head.weight}
            return int(
                sum(weight.numel() * (of_linear if weight in matrices else plain) for weight in module.parameters())
            )

        layers = list(map(size, self.blocks))
        unembedding = 0 if self._is_aligned else size(self._head)
        unpacked = [size(block, plain) for block in self.blocks]
        return Sizes(size(self._model) - sum(layers) - unembedding, layers, unembedding, unpacked)

    def device_map(self, layout: Layout) -> dict[str, str]:
        """The final norm goes with the last layer, and all else that the layout does not name with the embedding."""
        first, last = layout.of_ends(self._is_aligned)
        placed = dict(zip(self.blocks, layout.of_layers, strict=True)) | {self._head: last}
        if {*placed.values()} == {first}:
            return {"": first}
        norm = final_norm_of(self._model)
        if norm:
            placed[norm] = layout.of_layers[-1]

        def entries(path: str, module: nn.Module) -> Iterator[tuple[str, str]]:
            if module in placed or placed.keys().isdisjoint(module.modules()):
                yield path, placed.get(module, first)
                return
            prefix = f"{path}." if path else ""
            for name, _ in chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)):
                yield prefix + name, first
            for name, child in module.named_children():
                yield from entries(prefix + name, child)

        return dict(entries("", self._model))


@dataclass(frozen=True)
class Placement:
    precision: FloatType
    layout: Layout
    shortfall: str | None
    """Which device lacks how much, if one does."""


@dataclass(frozen=True)
class _LoadOptions:
    """The load options that decide how much memory a model takes, and where."""

    four_bit: bool
    precision: Precision
    devices: list[str]
    layout: Layout | None = None
    embedding: str | None = None


def place(skeleton: Skeleton, source: ModelSource, four_bit: bool) -> Placement:
    layout = parse(Layout, source.layout, "layout") if source.layout else None
    asked = _LoadOptions(four_bit, source.precision, choose_devices(source.device), layout)
    free = free_memory(None if layout else asked.devices)
    if layout:
        require_possible(layout, len(skeleton.blocks), list(free))
    placement = _tried(skeleton, asked, free)
    if not placement.shortfall:
        return placement

    free = free_memory()
    remedy = "Nothing else fits here either. Free some memory"
    remedy += "" if source.is_settled else ", or use a GGUF file or ndif"
    for other in _concessions(skeleton, asked, list(free), source.is_settled):
        fitting = _tried(skeleton, other, free)
        if not fitting.shortfall:
            remedy = _pasteable(_changes(asked, other, fitting.layout))
            break
    raise GlassboxError("out_of_memory", f"{placement.shortfall} {remedy}.")


def _tried(skeleton: Skeleton, wish: _LoadOptions, free: Mapping[str, int]) -> Placement:
    """Return the placement to try: with auto, float32 if it fits and otherwise the checkpoint's own precision."""
    precisions: list[FloatType] = ["float32", skeleton.own_precision] if wish.precision == "auto" else [wish.precision]
    for precision in precisions:
        sizes = skeleton.sizes(precision, wish.four_bit)
        layout = wish.layout or spread(sizes, free, wish.devices, wish.embedding)
        device = overfull(sizes, free, layout)
        if device is None:
            return Placement(precision, layout, None)
    assert device
    needed, left = sizes.on_each(layout)[device] / 1e9, free[device] / 1e9
    shortfall = (
        f"In {precision}, the model needs {needed:.1f} GB on {device} and room to work, but {left:.1f} GB are free."
    )
    return Placement(precision, layout, shortfall)


def _concessions(
    skeleton: Skeleton, asked: _LoadOptions, devices: list[str], is_settled: bool
) -> Iterator[_LoadOptions]:
    """Yield alternative options, from the smallest sacrifice. On a GPU, fewer bits come before the much slower CPU."""
    half: FloatType = "float16" if skeleton.own_precision == "float16" else "bfloat16"
    weights = [asked]
    if not is_settled:
        weights.append(replace(asked, precision=half))
        if not skeleton.quantization:
            weights += [replace(wish, four_bit=True) for wish in weights]
    cards = [device for device in devices if device != "cpu"]
    for wish in weights:
        yield wish
        if cards:
            yield replace(wish, devices=cards, layout=None)
            yield replace(wish, devices=cards, layout=None, embedding="cpu")
    yield from (replace(wish, devices=["cpu"], layout=None) for wish in weights)


def _changes(asked: _LoadOptions, other: _LoadOptions, layout: Layout) -> Json:
    """Return the options that the user must add to turn one request into another."""
    changes: Json = {}
    if other.four_bit != asked.four_bit:
        changes["backend"] = "local-4bit"
    if other.precision != asked.precision:
        changes["precision"] = other.precision
    if other.embedding or other.layout != asked.layout:
        changes["layout"] = layout.model_dump(exclude_none=True)
    elif other.devices != asked.devices:
        changes["device"] = "cpu" if other.devices == ["cpu"] else "auto"
    return changes


def _pasteable(changes: Json) -> str:
    values = {name: value if isinstance(value, str) else json.dumps(value) for name, value in changes.items()}
    flags = command_line([word for name, value in values.items() for word in (f"--{name}", value)])
    cost = ", for screening results" if "backend" in changes else ""
    return f"This would fit{cost}: {flags} (in load_model: {json.dumps(changes)})"
