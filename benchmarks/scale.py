"""How time and peak memory grow with the rows, the prompts' length and the model, and over many experiments.

    python run.py python benchmarks/scale.py

The work is exact patching of four heads in the middle layer, with its baselines. Each line has a fresh process.
"""

import multiprocessing
import random
import resource
import tempfile
import time

import psutil

from glassbox import Lab

GPT2, MEDIUM = "openai-community/gpt2", "openai-community/gpt2-medium"
SIZES = [(GPT2, 16, 15), (GPT2, 160, 15), (GPT2, 1600, 15), (GPT2, 16, 150), (GPT2, 160, 150), (MEDIUM, 160, 15)]


def dataset(count: int, length: int, seed: int = 0) -> dict:
    draw, rows = random.Random(seed), []
    for _ in range(count):
        *prompt, other, answer = draw.sample(range(1000, 20_000), length + 2)
        corrupt = [*prompt[:-5], other, *prompt[-4:]]
        rows.append({"prompt": prompt, "corrupt": corrupt, "answer": prompt[-5], "wrong": answer})
    return {"name": f"rows{seed}", "rows": rows, "holdout": 0}


def sweep(model: str, count: int, length: int) -> str:
    with tempfile.TemporaryDirectory() as home, Lab(home) as lab:
        layer = lab.load_model(model, device="cpu")["layers"] // 2
        lab.run_experiment("tokens", dataset(count, length))
        started = time.perf_counter()
        lab.run_experiment("activation_patching", "rows0", {"sites": [f"{layer}.{head}" for head in range(4)]})
        seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    each = 1000 * seconds / count / length
    return f"{model}, {count} rows of {length} tokens: {seconds:.1f} s, {each:.1f} ms a token, {peak:.1f} GB"


def many() -> str:
    """Each on new prompts, with a cache that fills within the first 50."""
    with tempfile.TemporaryDirectory() as home, Lab(home) as lab:
        lab.load_model("EleutherAI/pythia-70m", device="cpu", memory=0.1)
        sizes = []
        for seed in range(200):
            lab.run_experiment("ablation", dataset(2, 15, seed), {"sites": "3.1", "mode": "resample"})
            sizes.append(psutil.Process().memory_info().rss / 1e9)
    return "pythia-70m, after 50, 100 and 200 experiments: " + ", ".join(
        f"{sizes[n - 1]:.2f} GB" for n in (50, 100, 200)
    )


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for size in SIZES:
            print(pool.apply(sweep, size), flush=True)
        print(pool.apply(many))
