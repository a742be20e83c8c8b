"""A one-layer model, set by hand, that adds modulo a prime with two frequencies and the product identities."""

import json
import math

import torch
from safetensors.torch import save_file

PERIOD, FREQUENCIES, PHASES = 23, (3, 7), 16
COMPANION = -0.7
PROGRAM = f"def predict(tokens, prompt):\n    return str((int(tokens[0]) + int(tokens[1])) % {PERIOD})"


def rows():
    numbers = range(PERIOD)
    return [{"prompt": [a, b, PERIOD], "answer": (a + b) % PERIOD} for a in numbers for b in numbers]


def state():
    """Attention averages the waves of a and b. A ReLU of each phase of that sum holds cos(w(a+b) - 2 phase)."""
    numbers, width = torch.arange(PERIOD), 9
    angles = torch.stack([2 * math.pi * frequency * numbers / PERIOD for frequency in FREQUENCIES], 1)
    waves = torch.cat([angles.cos(), angles.sin()], 1)
    embedding, unembedding, positions = (
        torch.zeros(PERIOD + 1, width),
        torch.zeros(width, PERIOD),
        torch.zeros(3, width),
    )
    embedding[:PERIOD, :4], unembedding[4:8], positions[:, 8] = waves, 20 * waves.T, 1
    reads, writes = torch.zeros(width, 2 * PHASES), torch.zeros(2 * PHASES, width)
    for index in range(2):
        phases, neurons = 2 * math.pi * torch.arange(PHASES) / PHASES, slice(index * PHASES, (index + 1) * PHASES)
        reads[index, neurons], reads[2 + index, neurons] = phases.cos(), phases.sin()
        writes[neurons, 4 + index], writes[neurons, 6 + index] = (2 * phases).cos(), (2 * phases).sin()
    zero, identity = torch.zeros(1, width, 4), torch.eye(width)[None, :, :4]
    attention = {"W_Q": zero, "W_K": zero.clone(), "W_V": identity, "W_O": identity.mT}
    weights = {"embed.W_E": embedding, "pos_embed.W_pos": positions, "unembed.W_U": unembedding}
    weights |= {f"blocks.0.attn.{name}": value for name, value in attention.items()}
    weights |= {"blocks.0.mlp.W_in": reads, "blocks.0.mlp.W_out": writes}
    return {name: value.clone().contiguous() for name, value in weights.items()}


def with_companions(weights):
    """A second head averages the circles of twice the frequencies, and writes them where the logits are read."""
    doubled = torch.stack([4 * math.pi * frequency * torch.arange(PERIOD) / PERIOD for frequency in FREQUENCIES], 1)
    pad = torch.nn.functional.pad
    wide = {
        name: pad(value, (0, 4)) if value.shape[-1] == 9 else pad(value, (0, 0, 0, 4))
        for name, value in weights.items()
    }
    wide["embed.W_E"][:PERIOD, 9:] = torch.cat([doubled.cos(), doubled.sin()], 1)
    identity = torch.eye(13)[None]
    second = {
        "Q": 0 * identity[..., :4],
        "K": 0 * identity[..., :4],
        "V": identity[..., 9:],
        "O": COMPANION * identity[:, 4:8],
    }
    return wide | {f"blocks.0.attn.W_{x}": torch.cat([wide[f"blocks.0.attn.W_{x}"], second[x]]) for x in "QKVO"}


def save(folder, companions=False):
    save_file(with_companions(state()) if companions else state(), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"n_layers": 1, "normalization_type": None, "act_fn": "relu"}))
    return folder


def forward(a, b, embedding=None):
    """The neurons, the MLP's output and the logits, written out by hand."""
    weights = state()
    embedding = weights["embed.W_E"] if embedding is None else embedding
    stream = embedding[PERIOD] + torch.cat([(embedding[a, :4] + embedding[b, :4]) / 3, torch.zeros(5)])
    neurons = (stream @ weights["blocks.0.mlp.W_in"]).relu()
    output = neurons @ weights["blocks.0.mlp.W_out"]
    return neurons, output, (stream + output) @ weights["unembed.W_U"]
