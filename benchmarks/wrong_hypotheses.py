"""How often verification credits a hypothesis with more than is true of it, and how often a true one gets its due.

    python run.py python benchmarks/wrong_hypotheses.py

A wrong hypothesis is a true one with a single fault, so every other check is on its side. Each gets a new
investigation, where no earlier refutation can count against it.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import cases
import torch
import training
from safetensors.torch import load_file
from support import planted
from support.hypotheses import gpt2, small
from support.hypotheses.trials import Outcome, Subject, outcomes

from glassbox import Lab

MAX_WRONG, MIN_TRUE = 0.01, 0.9
GROUPS = ("planted", "trained", "gpt2")


def subjects(group: str, lab: Lab, home: Path, seeds: int) -> Iterator[tuple[str, Subject]]:
    if group == "gpt2":
        yield from gpt2.subjects(lab, home)
    elif group == "planted":
        for task, build in planted.TASKS.items():
            for seed in range(seeds):
                model = build(home / "models" / f"{task}{seed}", seed)
                yield f"{task}{seed}", small.planted_subject(task, model)
                if model.variables:
                    yield f"{task}{seed}", small.untrained_subject(model)
    else:
        for task in ("addition", "induction"):
            case = cases.build(task, Path(__file__).with_name("work"))
            rows = json.loads(Path(case.flags[1]).read_bytes())
            if task == "addition":
                yield task, small.trained_addition(case.model, rows, training.MODULUS)
            else:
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


def tell(label: str, outcome: Outcome, is_right: bool) -> None:
    reply = outcome.reply
    failed = [name for name, check in reply["checks"].items() if not check["passed"]]
    steps = {name: step["reason"] for name, step in reply["variables"].items()}
    shifted = (reply.get("shifted") or {}).get("by_shift")
    line = label, outcome.kind, reply["verdict"], reply["explains"], failed, steps, shifted
    print("ok   " if is_right else "WRONG", *line, file=sys.stderr, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--seeds", type=int, default=5, help="models for each planted task")
    parser.add_argument("--each", type=int, default=2, help="hypotheses of each kind for each small model")
    options = parser.parse_args()

    counted: dict[str, dict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory() as folder, Lab(folder) as lab:
        for group in options.groups:
            for label, subject in subjects(group, lab, Path(folder), options.seeds):
                for outcome in outcomes(lab, Path(folder), subject, label, 1 if group == "gpt2" else options.each):
                    is_true = outcome.kind == "true"
                    counted[outcome.kind][group].append(outcome.gets_its_due if is_true else outcome.is_overcredited)
                    tell(label, outcome, outcome.gets_its_due if is_true else not outcome.is_overcredited)

    print(f"| Hypothesis | {' | '.join(options.groups)} |\n|---|{'---|' * len(options.groups)}")
    for kind, by_group in counted.items():
        cells = [
            f"{sum(by_group[group])} of {len(by_group[group])}" if by_group[group] else "" for group in options.groups
        ]
        print(f"| {kind} | {' | '.join(cells)} |")
    right = [due for of_group in counted.pop("true").values() for due in of_group]
    wrong = [over for by_group in counted.values() for of_group in by_group.values() for over in of_group]
    print(
        f"\n{sum(wrong)} of {len(wrong)} wrong ones got too much, and {sum(right)} of {len(right)} true ones their due."
    )
    if sum(wrong) > MAX_WRONG * len(wrong) or sum(right) < MIN_TRUE * len(right):
        sys.exit(f"At most {MAX_WRONG:.0%} may get too much, and {MIN_TRUE:.0%} of the true ones must get theirs.")


if __name__ == "__main__":
    main()
