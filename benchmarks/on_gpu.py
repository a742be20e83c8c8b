"""The head sweep on a GPU against a loop of hooks in plain transformers.

    python run.py python benchmarks/on_gpu.py [SHAPE ...]

The weights are random, so nothing is downloaded. They say nothing of a real model's errors. The loop runs each head on
all rows at once, and unembeds the last position alone.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

from glassbox import Lab

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
SHAPES = {
    "gpt2": transformers.GPT2Config(),
    "8b": transformers.LlamaConfig(**LLAMA, num_key_value_heads=8, vocab_size=128256),
}
ROWS, TOKENS, SHARED = 16, 15, 10


def rows_for(model, seed: int) -> list[dict]:
    """Each answer is the model's own, and each wrong answer the corrupt prompt's, so that there is a gap."""
    draw, rows = random.Random(seed), []
    for _ in range(ROWS):
        *prompt, other = draw.sample(range(1000, 20_000), TOKENS + 1)
        corrupt = [*prompt[:SHARED], other, *prompt[SHARED + 1 :]]
        clean, changed = model(torch.tensor([prompt, corrupt], device=model.device)).logits[:, -1]
        answer, wrong = (clean - changed).argmax().item(), (changed - clean).argmax().item()
        rows.append({"prompt": prompt, "corrupt": corrupt, "answer": answer, "wrong": wrong})
    return rows


def by_hooks(model, rows: list[dict]) -> np.ndarray:
    clean, corrupt, answer, wrong = (torch.tensor([row[key] for row in rows], device=model.device) for key in rows[0])
    outs = [module for name, module in model.named_modules() if name.endswith(("attn.c_proj", "o_proj"))]
    width, kept, found = model.config.hidden_size // model.config.num_attention_heads, {}, []

    def lead(ids: torch.Tensor) -> torch.Tensor:
        logits = model(ids, use_cache=False, logits_to_keep=1).logits[:, -1].float()
        return (logits.gather(1, answer[:, None]) - logits.gather(1, wrong[:, None])).mean()

    hooks = [out.register_forward_pre_hook(lambda out, given: kept.update({out: given[0]})) for out in outs]
    high = lead(clean)
    for hook in hooks:
        hook.remove()
    low = lead(corrupt)
    for out in outs:
        for head in torch.arange(model.config.hidden_size, device=model.device).split(width):

            def patch(out, given, head=head):
                return given[0].index_copy(-1, head, kept[out][..., head])

            with out.register_forward_pre_hook(patch):
                found.append(lead(corrupt))
    return ((torch.stack(found) - low) / (high - low)).cpu().numpy()


def by_glassbox(model, warm: list[dict], rows: list[dict], tolerance: float) -> tuple[float, np.ndarray, dict]:
    with tempfile.TemporaryDirectory() as home, Lab(home) as lab:
        lab.load_model(model)
        params = {"sites": "heads", "tolerance": tolerance}
        lab.run_experiment("activation_patching", {"name": "warm", "rows": warm[:2], "holdout": 0}, params)
        started = time.perf_counter()
        reply = lab.run_experiment("activation_patching", {"name": "rows", "rows": rows, "holdout": 0}, params)
        seconds, record = time.perf_counter() - started, json.loads(Path(reply["record"]).read_text())
    return seconds, np.array(list(record["effects"].values())), record.get("arithmetic", {})


def compare(shape: str, device: str) -> None:
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(SHAPES[shape], dtype=torch.bfloat16)
    model = model.float().eval().requires_grad_(False)  # So both precisions have the same weights.
    warm, rows, expected = rows_for(model, 1), rows_for(model, 0), None
    for precision in (torch.float32, torch.bfloat16):
        for parameter in model.parameters():
            parameter.data = parameter.data.to(precision)
        started = time.perf_counter()
        effects = by_hooks(model, rows)
        seconds, expected = time.perf_counter() - started, effects if expected is None else expected
        print(f"{shape} in {precision}: the loop takes {seconds:.2f} s, off by {np.abs(effects - expected).max():.0e}")
        for tolerance in (0,) if precision == torch.float32 else (0, 0.005):  # With one, it computes in float32.
            own, effects, arithmetic = by_glassbox(model, warm, rows, tolerance)
            error, served = np.abs(effects - expected).max(), arithmetic.get("served", "its own precision")
            print(f"  tolerance {tolerance}, by {served}: {own:.2f} s, {seconds / own:.1f} times, off by {error:.0e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()
    for name in options.shapes:
        compare(name, options.device)
