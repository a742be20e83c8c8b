"""Times DAS of one direction at one site, by glassbox's `alignment` and by pyvene. pyvene judges both directions."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file
from timings import GPT2, Timing, ioi, record, timed, warm_lab

from glassbox import Lab

BY_NUMBER = """
def plural(tokens, prompt):
    return tokens[-4] in {plurals}

def predict(tokens, prompt):
    return " are" if plural(tokens, prompt) else " is"
"""


class Case(NamedTuple):
    training: list[dict]
    testing: list[dict]
    predict: str
    step: str
    layer: int
    position: int
    """This counts from the prompt's end."""
    candidates: bool = False


def task_columns(task: str, home: Path) -> dict[str, list]:
    with Lab(tempfile.mkdtemp(dir=home)) as lab:
        lab.load_model(GPT2, device="cpu")
        return record(lab.run_experiment("tokens", {"name": task, "holdout": 0}))["per_row"]


def number(home: Path) -> Case:
    """The subject's number, at the subject. Every third noun is kept for the test."""
    columns, encode = task_columns("agreement", home), transformers.AutoTokenizer.from_pretrained(GPT2).encode
    rows = []
    for ids, tokens, text, answer in zip(*map(columns.get, ("ids", "tokens", "text", "answer")), strict=True):
        is_plural = answer == [[" are"]]
        verbs = encode(" are is" if is_plural else " is are")
        noun = tokens[-4]
        rows.append(
            {"prompt": ids, "text": text, "value": is_plural, "noun": noun, "answer": verbs[0], "wrong": verbs[1]}
        )
    tested = sorted({row["noun"] for row in rows})[::3]
    training = [row for row in rows if row["noun"] not in tested][:128]
    predict = BY_NUMBER.format(plurals=sorted({row["noun"] for row in training if row["value"]}))
    return Case(training, [row for row in rows if row["noun"] in tested], predict, "plural", 2, -4, candidates=True)


def slot(home: Path) -> Case:
    """Which of IOI's two names is repeated, at the last token. No one direction carries that well."""
    columns, rows = task_columns("ioi", home), []
    for ids, text, at in zip(columns["ids"], columns["text"], columns["positions"], strict=True):
        names = {"answer": ids[at["IO"]], "wrong": ids[at["S1"]]}
        rows.append({"prompt": ids, "text": text, "value": at["S1"] < at["IO"], **names})
    return Case(rows[: len(rows) // 2], rows[-len(rows) // 4 :], ioi.BY_SLOT, "repeated_slot", 9, -1)


CASES = {"das": number, "das-ioi": slot}


def prepared(who: str, work: str, device: str, home: Path) -> Callable[[], Timing]:
    return partial(our_das if who == "glassbox" else their_das, CASES[work](home), device, home)


def direction_by_glassbox(case: Case, device: str, home: Path) -> tuple[float, torch.Tensor]:
    rows = [{"prompt": row["text"], "answer": row["answer"], "wrong": row["wrong"]} for row in case.training]
    site = f"resid{case.layer}@{case.position}"
    params = {"predict": case.predict, "step": case.step, "sites": site, "rank": 1, "name": "s", "rows": len(rows)}
    with warm_lab("heads", device, home) as lab:
        lab.run_experiment("tokens", {"name": "rows", "rows": rows, "holdout": 0, "candidates": case.candidates})
        seconds, reply = timed(lambda: lab.run_experiment("alignment", "rows", params))
    if reply["summary"]["method"] != "DAS":
        sys.exit("glassbox did not need DAS.")
    return seconds, load_file(reply["files"][0])[f"resid{case.layer}"]


def our_das(case: Case, device: str, home: Path) -> Timing:
    """This includes finding the pairs, the difference of means, and a second training with shuffled labels."""
    return Timing(direction_by_glassbox(case, device, home)[0], [])


def their_das(case: Case, device: str, home: Path) -> Timing:
    """pyvene trains at its best learning rate until it is as accurate as glassbox, and as long with shuffled labels.

    Only its steps are timed, and it is told when to stop.
    """
    import rivals_das

    peer = rivals_das.Pyvene(GPT2, case.layer, case.position)
    pairs, judged_on = rivals_das.Pairs(case.training), rivals_das.Pairs(case.testing)
    target = peer.accuracy(peer.with_direction(direction_by_glassbox(case, device, home)[1]), judged_on)
    tried: list[_Trial] = []
    for rate in rivals_das.LEARNING_RATES:
        most = min((trial.steps for trial in tried if trial.accuracy >= target), default=rivals_das.MAX_STEPS)
        training, seconds, steps, accuracy = peer.training(pairs, rate), 0.0, 0, 0.0
        while steps < most and accuracy < target:
            taken, (steps, patched) = timed(partial(next, training))
            seconds += taken
            accuracy = max(accuracy, peer.accuracy(patched, judged_on))
        tried.append(_Trial(rate, steps, seconds, accuracy))
    best = min(tried, key=lambda trial: (-min(trial.accuracy, target), trial.steps))
    control = peer.training(pairs.shuffled(), best.rate)
    of_control, _ = timed(lambda: next(steps for steps, _ in control if steps == best.steps))
    note = (
        f"After {best.steps} steps at the rate {best.rate}, which took {best.seconds:.1f} s, its accuracy is "
        f"{best.accuracy:.2f}; glassbox's, {target:.2f}."
    )
    return Timing(best.seconds + of_control, [], note)


class _Trial(NamedTuple):
    rate: float
    steps: int
    seconds: float
    accuracy: float
