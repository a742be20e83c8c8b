"""Measures a checkpoint before it is loaded, and turns a layout into transformers' device map."""

from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from glassbox.backends.devices import free_memory
from glassbox.backends.hooked.adapter import blocks_of
from glassbox.backends.local.layout import Layout, Sizes, fitting_layout
from glassbox.core.trust import trusts_checkpoints

_NF4_BYTES = 0.5 + 4 / 64
"""A weight takes four bits, and a float32 scale for every 64."""


def device_map(
    config: Any, devices: list[str], dtype: torch.dtype, four_bit: bool, asked: Layout | None
) -> dict[str, str]:
    """Return the device map, or refuse a model that would not fit, before any weight is read."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=trusts_checkpoints())
    blocks, embedding, head = blocks_of(model), model.get_input_embeddings(), model.get_output_embeddings()

    def size(module: nn.Module) -> int:
        packed = {m.weight for m in module.modules() if four_bit and isinstance(m, nn.Linear | Conv1D)}
        return int(
            sum(weight.numel() * (_NF4_BYTES if weight in packed else dtype.itemsize) for weight in module.parameters())
        )

    unembedding = 0 if head.weight is embedding.weight else head.weight.numel() * dtype.itemsize
    layout = fitting_layout(Sizes(size(embedding), list(map(size, blocks)), unembedding), free_memory(), devices, asked)
    placed = dict(zip(blocks, layout.of_layers, strict=True)) | dict(
        zip((embedding, head), layout.of_ends, strict=True)
    )
    if len(set(placed.values())) == 1:
        return {"": placed[head]}

    devices_by_path: dict[str, str] = {}
    device = placed[embedding]
    for path, module in model.named_modules():
        is_inside = any(path.startswith(f"{outer}.") for outer in devices_by_path)
        if not is_inside and (module in placed or not any(module.children())):
            devices_by_path[path] = device = placed.get(
                module, device
            )  # A norm or a rotary embedding goes with what precedes it.
    return devices_by_path
