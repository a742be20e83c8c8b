"""How often verification credits a hypothesis with more than is true of it, and how often a true one gets its due.

    python run.py python benchmarks/wrong_hypotheses.py
    python run.py python benchmarks/wrong_hypotheses.py --stability 10

A wrong hypothesis is a true one with a single fault, so every other check is on its side. Each gets a new
investigation, where no earlier refutation can count against it. --stability instead tries the true accounts of
pretrained models on that many draws of their rows.
"""

import argparse
import json
import multiprocessing
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import cases
import torch
import training
from safetensors.torch import load_file
from support import planted
from support.accounts import ACCOUNTS
from support.hypotheses import pretrained, small
from support.hypotheses.trials import Subject, outcomes

from glassbox import Lab

MAX_WRONG, MIN_TRUE = 0.01, 0.9
GROUPS = ("pretrained", "trained", "planted")


class Job(NamedTuple):
    group: str
    name: str
    seed: int = 0
    each: int = 1
    is_true_only: bool = False


class Tried(NamedTuple):
    job: Job
    kind: str
    is_right: bool
    grade: str


def subjects(job: Job, lab: Lab, home: Path) -> Iterator[tuple[str, Subject]]:
    task, label = job.name, f"{job.name}{job.seed}"
    if job.group == "pretrained":
        yield from pretrained.subjects(lab, home, [task], job.seed)
    elif job.group == "planted":
        model = planted.TASKS[task](home / "models" / label, job.seed)
        yield label, small.planted_subject(task, model)
        if model.variables:
            yield label, small.untrained_subject(model)
    else:
        case = cases.build(task, Path(__file__).with_name("work"))
        if task == "addition":
            yield task, small.trained_addition(case.model, cases.sums(prompts=9000), training.MODULUS)
        else:
            rows = json.loads(Path(case.flags[1]).read_bytes())
            classes = case.truth["classes"]
            others = [head for head in needed_in_first_layer(case, rows) if head not in classes["previous token"]]
            yield task, small.trained_induction(case.model, rows, classes, others)


def needed_in_first_layer(case: cases.Case, rows: list[dict]) -> list[str]:
    """The heads without which the answer's logit falls by a twentieth, by the model's own forward pass."""
    state = load_file(Path(case.model, "model.safetensors"))
    ids, answers = (torch.tensor([row[field] for row in rows]) for field in ("prompt", "answer"))

    def logit(ablated: list[int]) -> float:
        def tap(name: str, value: torch.Tensor) -> torch.Tensor:
            if name == "z0":
                value[:, :, ablated] = value[:, :, ablated].mean(0)
            return value

        return training.forward(state, ids, True, tap=tap)[range(len(ids)), -1, answers].mean().item()

    return [f"0.{head}" for head in range(8) if logit([head]) < 0.95 * logit([])]


def trials(job: Job) -> list[Tried]:
    """Run one job in a lab of its own."""
    torch.set_num_threads(1)
    found = []
    with tempfile.TemporaryDirectory() as folder, Lab(folder) as lab:
        for label, subject in subjects(job, lab, Path(folder)):
            if job.is_true_only:
                subject = replace(subject, kinds={"true": subject.kinds["true"]})
            for outcome in outcomes(lab, Path(folder), subject, label, job.each):
                reply, is_true = outcome.reply, outcome.kind == "true"
                is_right = outcome.gets_its_due if is_true else not outcome.is_overcredited
                found.append(Tried(job, outcome.kind, is_right, reply["explains"] or reply["verdict"]))
                line = label, outcome.kind, reply["verdict"], reply["explains"], reply["next"]
                print("ok   " if is_right else "WRONG", *line, sep=" | ", file=sys.stderr, flush=True)
    return found


def jobs(options: argparse.Namespace) -> Iterator[Job]:
    if options.stability:
        for name, seed in product(options.accounts, range(options.stability)):
            yield Job("pretrained", name, seed, is_true_only=True)
        return
    every_job = [
        *(Job("pretrained", name) for name in options.accounts),
        *(Job("trained", task, each=options.each) for task in ("addition", "induction")),
        *(Job("planted", task, seed, options.each) for task in planted.TASKS for seed in range(options.seeds)),
    ]
    yield from (job for job in every_job if job.group in options.groups)


def report_stability(tried: list[Tried]) -> None:
    grades: dict[str, Counter[str]] = defaultdict(Counter)
    for each in tried:
        grades[each.job.name][each.grade] += 1
    print("| Account | Grades |\n|---|---|")
    for name, counts in grades.items():
        print(f"| {name} | {', '.join(f'{grade} {count}' for grade, count in counts.most_common())} |")
    if any(max(counts.values()) < MIN_TRUE * counts.total() for counts in grades.values()):
        sys.exit(f"Each account must get the same grade on {MIN_TRUE:.0%} of seeds.")


def report_errors(tried: list[Tried], groups: list[str]) -> None:
    print(f"| Hypothesis | {' | '.join(groups)} |\n|---|{'---|' * len(groups)}")
    for kind in dict.fromkeys(each.kind for each in tried):
        by_group = ([each for each in tried if (each.kind, each.job.group) == (kind, group)] for group in groups)
        counts = ((sum(each.is_right == (kind == "true") for each in some), len(some)) for some in by_group)
        print(f"| {kind} | {' | '.join(f'{count} of {total}' if total else '' for count, total in counts)} |")
    right = [each.is_right for each in tried if each.kind == "true"]
    wrong = [not each.is_right for each in tried if each.kind != "true"]
    print(
        f"\n{sum(wrong)} of {len(wrong)} wrong ones got too much, and {sum(right)} of {len(right)} true ones their due."
    )
    if sum(wrong) > MAX_WRONG * len(wrong) or sum(right) < MIN_TRUE * len(right):
        sys.exit(f"At most {MAX_WRONG:.0%} may get too much, and {MIN_TRUE:.0%} of the true ones must get theirs.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--accounts", nargs="+", choices=ACCOUNTS, default=ACCOUNTS, help="of pretrained models")
    parser.add_argument("--seeds", type=int, default=5, help="models for each planted task")
    parser.add_argument("--each", type=int, default=1, help="hypotheses of each kind for each small model")
    parser.add_argument("--stability", type=int, metavar="SEEDS", help="try only the true accounts, on so many seeds")
    parser.add_argument("--processes", type=int, default=2, help="each uses one core")
    options = parser.parse_args()

    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        tried = [each for of_job in pool.map(trials, jobs(options)) for each in of_job]
    if options.stability:
        report_stability(tried)
    else:
        report_errors(tried, options.groups)


if __name__ == "__main__":
    main()
