"""Random SAEs written as files, each with its own arithmetic as the oracle."""

import json
from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import save_file


@dataclass
class Sae:
    encoder: torch.Tensor
    decoder: torch.Tensor
    bias: torch.Tensor
    offset: torch.Tensor
    threshold: torch.Tensor | None = None
    k: int = 0

    @classmethod
    def random(cls, width, size=48, k=0):
        generator = torch.Generator().manual_seed(0)
        encoder, decoder = torch.randn(2, size, width, generator=generator) / width**0.5
        bias, threshold = torch.rand(2, size, generator=generator) / 2
        return cls(encoder, decoder, bias, torch.randn(width, generator=generator) / 4, threshold, k)

    def save(self, folder):
        """Top-k as sparsify's files, and otherwise as Gemma Scope's."""
        folder.mkdir(parents=True)
        if self.k:
            state = {"encoder.weight": self.encoder, "encoder.bias": self.bias, "W_dec": self.decoder}
            save_file({n: x.clone() for n, x in (state | {"b_dec": self.offset}).items()}, folder / "sae.safetensors")
            (folder / "cfg.json").write_text(json.dumps({"k": self.k, "d_in": len(self.offset)}))
        else:
            state = {"W_enc": self.encoder.T, "W_dec": self.decoder, "b_enc": self.bias, "b_dec": self.offset}
            np.savez(folder / "params.npz", threshold=self.threshold, **state)
        return str(folder)

    def encode(self, x):
        before = (x - self.offset * bool(self.k)) @ self.encoder.T + self.bias
        kept = before >= before.topk(self.k).values[..., -1:] if self.k else before > self.threshold
        return before.relu() * kept

    def error(self, x):
        return x - self.encode(x) @ self.decoder - self.offset

    def setting(self, chosen, values):
        """The change to a stream that gives the features marked in `[pos, feature]` these values."""
        return lambda x: torch.where(chosen, values, self.encode(x)) @ self.decoder + self.offset + self.error(x)
