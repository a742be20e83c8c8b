"""Builds a checkpoint's modules without their weights, to measure them and to make transformers' device map."""

import importlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from glassbox.backends.hooked.adapter import blocks_of, final_norm_of
from glassbox.backends.hooked.routes import replaced
from glassbox.backends.local.layout import Layout, Sizes
from glassbox.backends.local.quantization import NF4, quantization_of
from glassbox.backends.protocol import FloatType
from glassbox.core.trust import trusts_checkpoints


def auto_class(config: Any) -> Any:
    """Return the class that loads a checkpoint. Some vision-language families have none for their text alone."""
    has_only_vision = (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    return transformers.AutoModelForImageTextToText if has_only_vision else transformers.AutoModelForCausalLM


def plain_linears(config: Any) -> AbstractContextManager[None]:
    """Build Falcon of nn.Linear. Its own subclass computes the same, but bitsandbytes passes over subclasses."""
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
        self._is_tied = self._head.weight is self._model.get_input_embeddings().weight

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
        unembedding = 0 if self._is_tied else size(self._head)
        unpacked = [size(block, plain) for block in self.blocks]
        return Sizes(size(self._model) - sum(layers) - unembedding, layers, unembedding, unpacked)

    def device_map(self, layout: Layout) -> dict[str, str]:
        """The final norm goes with the last layer, and all else that the layout does not name with the embedding."""
        first, last = layout.of_ends(self._is_tied)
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
