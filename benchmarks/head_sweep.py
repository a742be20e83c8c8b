"""The exact sweep of GPT-2's 144 heads, in glassbox and in TransformerLens, on the same prompts and in one run.

    python run.py --extra peers python benchmarks/head_sweep.py

Models are loaded outside the clock. glassbox is timed through the public tool, from an empty cache, with its baseline,
record and plot. TransformerLens runs its own sweep, and is given its cache and baselines for free.
"""

import argparse
import json
import platform
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge

from glassbox import Lab

PROMPTS = Path(__file__).parents[1] / "tests" / "reference" / "ioi-16.jsonl"
MODEL = "openai-community/gpt2"
TOLERANCE = 1e-4


def ours() -> tuple[float, np.ndarray]:
    with tempfile.TemporaryDirectory() as home, Lab(home) as lab:
        lab.load_model(MODEL, device="cpu")
        dataset = {"name": "pairs", "path": str(PROMPTS), "holdout": 0}
        lab.run_experiment("tokens", dataset)  # Runs no model. It starts the plotting engine.
        started = time.perf_counter()
        reply = lab.run_experiment("activation_patching", "pairs", {"sites": "heads"})
        seconds = time.perf_counter() - started
        return seconds, np.array(list(json.loads(Path(reply["record"]).read_text())["effects"].values()))


@torch.no_grad()
def theirs() -> tuple[float, np.ndarray]:
    model = TransformerBridge.boot_transformers(MODEL, device="cpu")
    rows = [json.loads(line) for line in PROMPTS.read_text().splitlines()]
    clean, corrupt, answer, wrong = (
        model.to_tokens([row[field] for row in rows], prepend_bos=False)
        for field in ("prompt", "corrupt", "answer", "wrong")
    )

    def logit_diff(logits: torch.Tensor) -> torch.Tensor:
        return (logits[:, -1].gather(1, answer) - logits[:, -1].gather(1, wrong)).mean()

    logits, cache = model.run_with_cache(clean)
    high, low = logit_diff(logits), logit_diff(model(corrupt))
    started = time.perf_counter()
    effects = patching.get_act_patch_attn_head_out_all_pos(
        model, corrupt, cache, lambda logits: (logit_diff(logits) - low) / (high - low)
    )
    return time.perf_counter() - started, effects.flatten().numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=1, help="of glassbox, TransformerLens, glassbox")
    runs = [(run, *run()) for _ in range(parser.parse_args().rounds) for run in (ours, theirs, ours)]
    fast, slow = (median(seconds for run, seconds, _ in runs if run is side) for side in (ours, theirs))
    difference = np.ptp([effects for _, _, effects in runs], axis=0).max()
    print(f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    print(f"glassbox {fast:.1f} s, TransformerLens {slow:.1f} s: {slow / fast:.1f} times as fast")
    print(f"largest difference between the 144 effects: {difference:.1e}")
    if difference > TOLERANCE:
        sys.exit("The results differ.")


if __name__ == "__main__":
    main()
