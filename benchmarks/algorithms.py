"""Gives the built-in scientist bare rows of each small model of toys.py, and tries the program that it prints.

    python run.py --extra test python benchmarks/algorithms.py [TASK ...]

The rows have inputs of 5 to 8 tokens, and at most one token of the output. The program is then run as plain Python on
inputs of 10 to 14 tokens, with any part of the output written, against the task's own function and the model. A
program of learned features needs the lab, and is not tried.
"""

import json
import shutil
import sys
import time
from functools import partial
from pathlib import Path

import torch
import toys
import training
from safetensors.torch import load_file

from glassbox import Lab
from glassbox.scientist import builtin
from glassbox.scientist.request import Request

WORK = Path(__file__).resolve().parent / "work"
SEEDS = (0, 1)
SHORT, LONG = range(5, 9), range(10, 15)


def outputs(source: str, rows: list[dict]) -> list[str | None]:
    program: dict = {}
    exec(source, program)

    def output(prompt: list[int]) -> str | None:
        try:
            return program["predict"](list(map(str, prompt)), "")
        except (IndexError, KeyError, ValueError):
            return None

    return [output(row["prompt"]) for row in rows]


def on_longer_inputs(source: str, task: str, model: Path) -> list[str]:
    """Return the program's agreement with the task, and with the model."""
    rows = toys.rows(task, LONG, 500, midway=True, seed=1)
    predicted, state = outputs(source, rows), load_file(model / "model.safetensors")
    said = [training.forward(state, torch.tensor([row["prompt"]]), False)[0, -1].argmax().item() for row in rows]
    return [
        f"{sum(output == str(token) for output, token in zip(predicted, tokens, strict=True)) / len(rows):.2f}"
        for tokens in ([row["answer"] for row in rows], said)
    ]


def line(lab: Lab, task: str, seed: int) -> str:
    name = f"{task}-{seed}"
    model = toys.trained(task, seed, WORK / "models" / name)
    (data := WORK / f"{name}.json").write_text(json.dumps(toys.rows(task, SHORT, 400, midway=False)))
    shutil.rmtree(WORK / "algorithms" / name, ignore_errors=True)
    started = time.perf_counter()
    with (WORK / f"{name}.log").open("w", buffering=1) as log:
        report = builtin.run(lab, Request(str(model), data=data, name=name), partial(print, file=log)).report
    seconds = time.perf_counter() - started

    attempts = sorted((WORK / "algorithms" / name / "records").glob("v*.json"))
    source = json.loads(attempts[-1].read_bytes())["predict"] if attempts else ""
    shares = on_longer_inputs(source, task, model) if source and "lookup(" not in source else ["", ""]
    steps = f"{report.steps.confirmed} of {report.steps.total}" if report.steps else ""
    cells = [task, seed, report.verdict, report.explains or "", steps, *shares]
    return f"| {' | '.join(map(str, cells))} | {seconds:.0f} |"


if __name__ == "__main__":
    print("| Task | Seed | Verdict | Explains | Steps confirmed | As the task | As the model | Seconds |")
    with Lab(WORK / "algorithms") as lab:
        for task in sys.argv[1:] or toys.TASKS:
            for seed in SEEDS:
                print(line(lab, task, seed), flush=True)
