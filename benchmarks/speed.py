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
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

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
    "whole": (GPT2, "heads", None, {}, ("TransformerLens",)),  # An investigation, against one sweep of 48 prompts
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
    rows = [row | {"answer": row["answer"][0], "wrong": row["wrong"][0]} for row in fitting]
    return rows * 3 if work == "whole" else rows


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


def investigation(device: str, home: str) -> tuple[float, list]:
    """The whole command, with its start and the model's loading."""
    command = [sys.executable, "-m", "glassbox", "investigate", GPT2, "--task", "ioi", "--json"]
    environment = os.environ | {"GLASSBOX_HOME": home} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    seconds, reply = timed(lambda: subprocess.check_output(command, env=environment))
    return (seconds, []) if json.loads(reply)["verdict"] == "verified" else sys.exit("It did not verify.")


def best_rate(device: str) -> float:
    """Of an MLP's matrix product, in operations a second, by the faster of torch's two kernels."""
    x, weight = torch.randn(1280, 768, device=device), torch.randn(3072, 768, device=device)
    kernels = [lambda: (x @ weight.T)[0, 0].item()]
    if device == "cpu" and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
        kernels.append(lambda: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], ""))
    return 2 * len(x) * weight.numel() / min(timed(kernel)[0] for kernel in kernels for _ in range(20))


def heads_operations() -> int:
    """In the matrix products of glassbox's head sweep. With little memory it packs no weights, so torch counts them."""
    with tempfile.TemporaryDirectory() as home, Lab(home) as lab:
        lab.load_model(GPT2, device="cpu", memory=0.6)
        with FlopCounterMode(display=False) as counter:
            lab.run_experiment("activation_patching", {"name": "pairs", "rows": rows_of("heads"), "holdout": 0})
    return counter.get_total_flops()


def measure(who: str, work: str, device: str) -> dict:
    with tempfile.TemporaryDirectory() as home:
        rows = rows_of(work)
        if (who, work) == ("glassbox", "whole"):
            once = partial(investigation, device, home)
        else:
            once = ours(work, rows, device, home) if who == "glassbox" else theirs(who, work, rows, device)
        runs = [once()]
        while len(runs) < 3 and sum(seconds for seconds, _ in runs) < ENOUGH:
            runs.append(once())
    peak = max(resource.getrusage(each).ru_maxrss for each in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)) * 1024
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
        own, peers = [apart("glassbox", work, options.device)], {}
        for name in WORK[work][-1]:
            peers[name] = apart(name, work, options.device)
        own += [] if work == "whole" else [apart("glassbox", work, options.device)]
        seconds = mean(each["seconds"] for each in own)
        print(f"{work}, {own[0]['rows']} rows: glassbox {seconds:.2f} s, {own[0]['peak'] / 1e9:.1f} GB", flush=True)
        if work == "heads":
            rate = best_rate(options.device)
            print(
                f"  {heads_operations() / seconds / rate:.0%} of the best matrix-product rate, {rate / 1e9:.0f} GFLOP/s"
            )
        for name, peer in peers.items():
            print(
                f"  {name} {peer['seconds']:.2f} s, {peer['peak'] / 1e9:.1f} GB: {peer['seconds'] / seconds:.1f} times"
            )
            if work != "whole":
                difference = np.abs(np.subtract(peer["effects"], own[0]["effects"])).max()
                print(f"    The results are apart by {difference:.0e}.", flush=True)
                if difference > TOLERANCE:
                    sys.exit("That is too much.")
    return None


if __name__ == "__main__":
    main()
