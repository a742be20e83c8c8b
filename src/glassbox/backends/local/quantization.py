"""Reads how a checkpoint's weights are quantized, and how many bytes each then takes in memory."""

from dataclasses import dataclass
from typing import Any

from glassbox.core.schema import Json

_EXPANDED = ("fp8", "mxfp4")
"""Formats that are dequantized at load, since their own kernels round activations and have no gradients."""
_SCALES = 4 / 64
"""Every 64 weights have about one float32 scale."""


@dataclass(frozen=True)
class Quantization:
    name: str
    bits: int | None
    """None where the weights are expanded to floats at load."""

    @property
    def bytes_per_weight(self) -> float | None:
        return self.bits and self.bits / 8 + _SCALES


NF4 = Quantization("nf4", 4)


def quantization_of(config: Any) -> Quantization | None:
    """Read a model's configuration, or its JSON."""
    given = (config if isinstance(config, dict) else vars(config)).get("quantization_config")
    if not given:
        return None
    settings: Json = given if isinstance(given, dict) else given.to_dict()
    if settings.get("load_in_4bit"):
        return Quantization(settings["bnb_4bit_quant_type"], 4)
    method = settings.get("quant_method", "quantized")
    name = str(getattr(method, "value", method))
    if name in _EXPANDED:
        return Quantization(name, None)
    # Where the bits are not stated, take the most that any method uses.
    return Quantization(name, 8 if settings.get("load_in_8bit") else settings.get("bits", 16))
