"""Each piece of work that `speed.py` times, by glassbox or by a peer. The release runs the same calls as glassbox."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import torch
import transformers

from glassbox import Lab

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import ioi

PROMPTS = Path(__file__).parents[1] / "tests" / "reference" / "ioi-16.jsonl"
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMS = {"sites": [f"resid{layer}" for layer in range(12)], "positions": "each"}
SWEEPS = {  # The model, the peers' method, and the primitive with its parameters
    "heads": (GPT2, "heads", "activation_patching", {}),
    "early": (GPT2, "heads", "activation_patching", {}),
    "smollm2": (SMOL, "heads", "activation_patching", {}),
    "stream": (GPT2, "stream", "activation_patching", STREAMS),
    "paths": (GPT2, "paths", "path_patching", {}),
    "attribution": (GPT2, "attribution", "attribution_patching", {}),
}
INHIBITION = [f"{head}@end" for head in ioi.CLASSES["S-inhibition"]]


class Timing(NamedTuple):
    seconds: float
    results: list[float]
    note: str = ""


def prepared(who: str, work: str, device: str, home: Path) -> Callable[[], Timing]:
    """Return the function that does the work once."""
    if work in SWEEPS:
        is_ours = who in ("glassbox", "release")
        return partial(our_sweep, work, device, home) if is_ours else their_sweep(who, work, device)
    others = {
        ("glassbox", "whole"): investigation,
        ("glassbox", "command"): by_command,
        ("Python", "command"): from_python,
    }
    return partial(others.get((who, work)) or partial(verification, is_second=work == "again"), device, home)


def timed(work: Callable) -> tuple:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


def record(reply: dict) -> dict:
    return json.loads(Path(reply["record"]).read_text())


def rows_of(work: str) -> list[dict]:
    """As token ids. They differ from S2 on, or for `early` from their second token."""
    encode = transformers.AutoTokenizer.from_pretrained(SWEEPS[work][0]).encode
    rows = [json.loads(line) for line in PROMPTS.read_text().splitlines()]
    rows = [{field: encode(row[field]) for field in ("prompt", "corrupt", "answer", "wrong")} for row in rows]
    usual = median(len(row["prompt"]) for row in rows)
    fitting = [r for r in rows if len(r["prompt"]) == len(r["corrupt"]) == usual and len(r["answer"] + r["wrong"]) == 2]
    for row in fitting:
        row["corrupt"][1] = encode(" Bob")[0] if work == "early" else row["corrupt"][1]
    return [row | {"answer": row["answer"][0], "wrong": row["wrong"][0]} for row in fitting]


@contextmanager
def warm_lab(work: str, device: str, home: Path) -> Iterator[Lab]:
    """A new investigation, whose model has run on other prompts."""
    with Lab(tempfile.mkdtemp(dir=home)) as lab:
        lab.load_model(SWEEPS[work][0], device=device)
        backwards = [row | {field: row[field][::-1] for field in ("prompt", "corrupt")} for row in rows_of(work)]
        lab.run_experiment("attribution_patching", {"name": "warm", "rows": backwards[:4], "holdout": 0})
        yield lab


# Sweeps


def our_sweep(work: str, device: str, home: Path) -> Timing:
    _, _, primitive, params = SWEEPS[work]
    with warm_lab(work, device, home) as lab:
        lab.run_experiment("tokens", {"name": "pairs", "rows": rows_of(work), "holdout": 0})
        seconds, reply = timed(lambda: lab.run_experiment(primitive, "pairs", params))
    return Timing(seconds, list(record(reply)["effects"].values()), " ".join(reply["notes"]))


def their_sweep(who: str, work: str, device: str) -> Callable[[], Timing]:
    import rivals

    torch.set_grad_enabled(False)
    model, method, _, _ = SWEEPS[work]
    peer = getattr(rivals, who)(model, rows_of(work), device)
    peer.attribution()
    return lambda: Timing(*timed(lambda: getattr(peer, method)().flatten().tolist()))


# The investigation and its verification


def investigation(device: str, home: Path) -> Timing:
    """The whole command, with its start and the model's loading."""
    command = [sys.executable, "-m", "glassbox", "investigate", GPT2, "--task", "ioi", "--device", device, "--json"]
    environment = os.environ | {"GLASSBOX_HOME": tempfile.mkdtemp(dir=home)}
    seconds, reply = timed(lambda: json.loads(subprocess.check_output(command, env=environment)))
    return Timing(seconds, []) if reply["explains"] == "circuit" else sys.exit("It did not explain the circuit.")


def verification(device: str, home: Path, is_second: bool) -> Timing:
    """The published 26 heads, with the repeated name's slot; and then with another program, which has its token."""
    with warm_lab("heads", device, home) as lab:
        lab.run_experiment("baseline", "ioi")
        verify = partial(lab.verify_hypothesis, "ioi", circuit=ioi.CIRCUIT)
        seconds, reply = timed(lambda: verify(ioi.BY_SLOT, variables={"repeated_slot": INHIBITION}))
        if is_second:
            seconds, reply = timed(lambda: verify(ioi.BY_NAME, variables={"repeated_name": INHIBITION}))
    checks = [reply["checks"][name]["value"] for name in ("behavior", "alone", "ablated", "control")]
    agreement = mean(record(reply)["per_row"]["agrees"])  # On every row: the release leaves none out as unclear.
    return Timing(seconds, [*checks, agreement], f"It is {reply['verdict']}.")


# A second command


def small_experiment(call: Callable[..., dict]) -> Timing:
    """Two heads on four rows, after another such experiment on the same rows."""
    dataset = {"name": "pairs", "rows": rows_of("heads")[:4], "holdout": 0}
    call("run_experiment", primitive="activation_patching", dataset=dataset, params={"sites": ["9.6", "8.6"]})
    second = {"primitive": "activation_patching", "dataset": "pairs", "params": {"sites": ["9.9", "10.0"]}}
    runs = [timed(lambda: call("run_experiment", **second)) for _ in range(7)]
    return Timing(median(seconds for seconds, _ in runs), list(record(runs[0][1])["effects"].values()))


def by_command(device: str, home: Path) -> Timing:
    environment = os.environ | {"GLASSBOX_HOME": str(home), "GLASSBOX_WORKER": "5"}

    def call(name: str, **arguments: object) -> dict:
        command = [sys.executable, "-m", "glassbox", "tool", name, json.dumps(arguments)]
        return json.loads(subprocess.check_output(command, env=environment))

    rows_of("heads")  # This is slow the first time, and the worker would not wait for it.
    call("load_model", model=GPT2, device=device)
    return small_experiment(call)


def from_python(device: str, home: Path) -> Timing:
    with Lab(home) as lab:
        lab.load_model(GPT2, device=device)
        return small_experiment(lambda name, **arguments: getattr(lab, name)(**arguments))
