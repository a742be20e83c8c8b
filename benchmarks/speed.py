"""glassbox against TransformerLens and nnsight: the same prompts, in float32, in one run, with the results compared.

    python run.py --extra peers --extra ndif python benchmarks/speed.py [WORK ...]

Each measurement has a fresh process, for its peak memory, and glassbox runs before and after its peers. Models are
loaded and warmed outside the clock. glassbox is timed through its public tool, from an empty cache, with its baselines,
record and plot.
"""

import argparse
import json
import os
import platform
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers

from glassbox import Lab

PROMPTS = Path(__file__).parents[1] / "tests" / "reference" / "ioi-16.jsonl"
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS = {"sites": [f"resid{layer}" for layer in range(12)], "positions": "each"}
WORK = {  # The model, the peers' method, the primitive and its parameters, and the peers
    "heads": (GPT2, "heads", "activation_patching", {}, ("TransformerLens", "Nnsight")),
    "stream": (GPT2, "stream", "activation_patching", STREAMS, ("TransformerLens",)),
    "smollm2": (SMOL, "heads", "activation_patching", {}, ("TransformerLens",)),
    "early": (GPT2, "heads", "activation_patching", {}, ("TransformerLens",)),
    "paths": (GPT2, "paths", "path_patching", {}, ("TransformerLens",)),
    "attribution": (GPT2, "attribution", "attribution_patching", {}, ("TransformerLens", "Nnsight")),
}
TOLERANCE = 1e-4
ENOUGH = 4
"""Seconds. A shorter measurement is repeated, and the median taken."""


def rows_of(work: str) -> list[dict]:
    """As token ids. They differ from S2 on, or for `early` from their second token."""
    encode = transformers.AutoTokenizer.from_pretrained(WORK[work][0]).encode
    rows = [json.loads(line) for line in PROMPTS.read_text().splitlines()]
    rows = [{field: encode(row[field]) for field in ("prompt", "corrupt", "answer", "wrong")} for row in rows]
    usual = median(len(row["prompt"]) for row in rows)
    fitting = [r for r in rows if len(r["prompt"]) == len(r["corrupt"]) == usual and len(r["answer"] + r["wrong"]) == 2]
    for row in fitting:
        row["corrupt"][1] = encode(" Bob")[0] if work == "early" else row["corrupt"][1]
    return [row | {"answer": row["answer"][0], "wrong": row["wrong"][0]} for row in fitting]


def ours(work: str, rows: list[dict], device: str, home: str) -> Callable[[], tuple[float, list]]:
    model, _, primitive, params, _ = WORK[work]

    def once() -> tuple[float, list]:
        with Lab(home) as lab:
            lab.load_model(model, device=device)
            reversed_rows = [row | {field: row[field][::-1] for field in ("prompt", "corrupt")} for row in rows]
            lab.run_experiment("attribution_patching", {"name": "warm", "rows": reversed_rows[:4], "holdout": 0})
            lab.run_experiment("tokens", {"name": "pairs", "rows": rows, "holdout": 0})
            seconds, reply = timed(lambda: lab.run_experiment(primitive, "pairs", params))
        return seconds, list(json.loads(Path(reply["record"]).read_text())["effects"].values())

    return once


def theirs(name: str, work: str, rows: list[dict], device: str) -> Callable[[], tuple[float, list]]:
    import rivals

    torch.set_grad_enabled(False)
    peer = getattr(rivals, name)(WORK[work][0], rows, device)
    peer.attribution()
    return lambda: timed(lambda: getattr(peer, WORK[work][1])().flatten().tolist())


def timed(work: Callable) -> tuple:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def measure(who: str, work: str, device: str) -> dict:
    with tempfile.TemporaryDirectory() as home:
        rows = rows_of(work)
        once = ours(work, rows, device, home) if who == "glassbox" else theirs(who, work, rows, device)
        runs = [once()]
        while len(runs) < 3 and sum(seconds for seconds, _ in runs) < ENOUGH:
            runs.append(once())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else peak
    return {"seconds": median(seconds for seconds, _ in runs), "effects": runs[0][1], "peak": peak, "rows": len(rows)}


def apart(who: str, work: str, device: str) -> dict:
    command = [sys.executable, __file__, work, "--device", device, "--only", who]
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=os.environ | {"TQDM_DISABLE": "1"})
    return sys.exit(done.stderr) if done.returncode else json.loads(done.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", nargs="*", default=list(WORK), help=", ".join(WORK))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", help="take one measurement, of glassbox or a peer")
    options = parser.parse_args()
    if options.only:
        return print(json.dumps(measure(options.only, options.work[0], options.device)))
    where = torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"{platform.machine()}, {where}, torch {torch.__version__}")
    for work in options.work:
        before, *peers, after = (apart(who, work, options.device) for who in ("glassbox", *WORK[work][-1], "glassbox"))
        seconds = (before["seconds"] + after["seconds"]) / 2
        print(f"{work}, {after['rows']} rows: glassbox {seconds:.2f} s, {after['peak'] / 1e9:.1f} GB", flush=True)
        for name, peer in zip(WORK[work][-1], peers, strict=True):
            difference = np.abs(np.subtract(peer["effects"], after["effects"])).max()
            cost = f"{peer['seconds']:.2f} s, {peer['peak'] / 1e9:.1f} GB"
            print(f"  {name} {cost}: {peer['seconds'] / seconds:.1f} times; apart by {difference:.0e}", flush=True)
            if difference > TOLERANCE:
                sys.exit("The results differ.")
    return None


if __name__ == "__main__":
    main()
