"""Trains the small models of the blind benchmarks, in plain torch, and saves them in TransformerLens's layout.

    python run.py python benchmarks/training.py addition FOLDER --seed 0

Its forward pass shares no code with glassbox, so it is also the oracle that establishes each checkpoint's truth.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

MODULUS = 113
WORDS, CONTEXT, SEGMENTS = 64, 64, range(8, 29)

State = dict[str, Tensor]


def forward(
    state: State, ids: Tensor, shortformer: bool, last: bool = False, tap: Callable = lambda name, value: value
) -> Tensor:
    """Logits. `tap(name, value)` may replace "q1", "k1" or "v1" (the stream as that input reads it), or "z0"."""
    positions = state["pos_embed.W_pos"][: ids.shape[1]]
    stream = state["embed.W_E"][ids] + (0 if shortformer else positions)
    for layer in range(sum(name.endswith("W_O") for name in state)):
        w = {name.rpartition(".")[2]: value for name, value in state.items() if name.startswith(f"blocks.{layer}.")}
        inputs = [tap(f"{x}{layer}", stream) for x in "qkv"]
        if shortformer:
            inputs[:2] = inputs[0] + positions, inputs[1] + positions
        if last:
            inputs[0], stream = inputs[0][:, -1:], stream[:, -1:]
        q, k, v = (torch.einsum("rpd,hde->rphe", each, w[f"W_{x}"]) for x, each in zip("QKV", inputs, strict=True))
        tap(f"queries and keys {layer}", (q, k))
        if last:
            heads = (((q * k).sum(-1, keepdim=True) / q.shape[-1] ** 0.5).softmax(1) * v).sum(1, keepdim=True)
        else:
            heads = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True).transpose(
                1, 2
            )
        stream = stream + tap(f"z{layer}", heads).flatten(2) @ w["W_O"].flatten(0, 1)
        if "W_in" in w:
            stream = stream + (stream @ w["W_in"]).relu() @ w["W_out"]
    return stream @ state["unembed.W_U"]


def shapes(reads: int, says: int, context: int, width: int, layers: int, heads: int, head: int) -> dict[str, tuple]:
    sizes = {"embed.W_E": (reads, width), "pos_embed.W_pos": (context, width), "unembed.W_U": (width, says)}
    for layer in range(layers):
        sizes |= {f"blocks.{layer}.attn.W_{x}": (heads, width, head) for x in "QKV"}
        sizes[f"blocks.{layer}.attn.W_O"] = heads, head, width
    return sizes


def addition(seed: int, steps: int = 2000, attends: bool = True) -> tuple[State, dict]:
    """One layer on `a b =`, full batch, on 40% of the pairs (Nanda et al. 2023). It goes on long after it is right."""
    torch.manual_seed(seed)
    sizes = shapes(MODULUS + 1, MODULUS, 3, 128, 1, 4, 32)
    sizes |= {"blocks.0.mlp.W_in": (128, 512), "blocks.0.mlp.W_out": (512, 128)}
    state = {name: (torch.randn(shape) / 128**0.5).requires_grad_() for name, shape in sizes.items()}
    if not attends:
        state |= {name: torch.zeros(sizes[name]) for name in ("blocks.0.attn.W_Q", "blocks.0.attn.W_K")}
    pairs = torch.cartesian_prod(*[torch.arange(MODULUS)] * 2)[torch.randperm(MODULUS**2)]
    ids, sums = torch.nn.functional.pad(pairs, (0, 1), value=MODULUS), pairs.sum(1) % MODULUS
    seen = int(0.4 * len(ids))
    optimizer = torch.optim.AdamW(state.values(), 3e-3, (0.9, 0.98), weight_decay=1)
    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(forward(state, ids[:seen], False, last=True)[:, 0].double(), sums[:seen]).backward()
        optimizer.step()
    accuracy = (forward(state, ids[seen:], False, last=True)[:, 0].argmax(-1) == sums[seen:]).float().mean()
    return state, {"n_layers": 1, "act_fn": "relu", "shortformer_pos": False, "accuracy": accuracy.item()}


def averaging(seed: int) -> tuple[State, dict]:
    """The same with constant attention, under which Zhong et al. (2023) found the Pizza algorithm."""
    return addition(seed, attends=False)


def repeats(count: int) -> tuple[Tensor, Tensor]:
    """Distinct tokens in which one segment comes twice running, and a mask of the positions that can predict."""
    ids, at = torch.rand(count, WORDS).argsort(1), torch.arange(CONTEXT)
    length = torch.randint(SEGMENTS.start, SEGMENTS.stop, (count, 1))
    start = (torch.rand(count, 1) * (CONTEXT - 2 * length + 1)).long() + length
    again = (at >= start) & (at < start + length)
    return ids.gather(1, at - again * length), again & (at < start + length - 1)


def induction(seed: int, steps: int = 2500) -> tuple[State, dict]:
    """Two attention-only layers. As in Elhage et al. (2021), positions go to the queries and keys alone."""
    torch.manual_seed(seed)
    state = {
        name: (torch.randn(shape) if name.endswith(("W_E", "W_pos")) else (2 * torch.rand(shape) - 1) / 8)
        for name, shape in shapes(WORDS, WORDS, CONTEXT, 64, 2, 8, 16).items()
    }
    optimizer = torch.optim.AdamW([each.requires_grad_() for each in state.values()], 4e-3, weight_decay=0.3)

    def scored(count: int) -> tuple[Tensor, Tensor]:
        ids, mask = repeats(count)
        return forward(state, ids, True)[mask], ids.roll(-1, 1)[mask]

    for _ in range(steps):
        optimizer.zero_grad()
        cross_entropy(*scored(32)).backward()
        optimizer.step()
    logits, expected = scored(1000)
    accuracy = (logits.argmax(-1) == expected).float().mean()
    return state, {"n_layers": 2, "shortformer_pos": True, "accuracy": accuracy.item()}


RECIPES = {"addition": addition, "averaging": averaging, "induction": induction}


def trained(task: str, seed: int, folder: Path) -> State:
    """Trains only if the folder is empty."""
    if not (folder / "config.json").exists():
        torch.set_flush_denormal(True)  # Weight decay makes many, and they are slow.
        state, config = RECIPES[task](seed)
        folder.mkdir(parents=True, exist_ok=True)
        save_file({name: value.detach() for name, value in state.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(config | {"normalization_type": None}))
    return load_file(folder / "model.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=RECIPES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_default_device(options.device)
    trained(options.task, options.seed, options.folder)
    print((options.folder / "config.json").read_text())
