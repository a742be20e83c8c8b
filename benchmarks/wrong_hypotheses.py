"""How often verification passes a wrong hypothesis, and how often a true one.

    python run.py python benchmarks/wrong_hypotheses.py

A wrong hypothesis is a true one with a single fault, so every other check is on its side. Each gets a new
investigation with rows of its own, where no earlier refutation can count against it.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import planted
from support.hypotheses import KINDS, attempts, gpt2_subject, planted_subject

from glassbox import Lab

MOST_WRONG, LEAST_TRUE = 0.01, 0.9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=5, help="models for each planted task")
    parser.add_argument("--each", type=int, default=3, help="hypotheses of each kind for each planted model")
    parser.add_argument("--gpt2", type=int, default=4, help="hypotheses of each kind for GPT-2")
    options = parser.parse_args()

    verdicts: dict[tuple[str, str], list[bool]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, Lab(folder) as lab:
        subjects = [
            ("planted", f"{task}{seed}", planted_subject(build(Path(folder, f"{task}{seed}"), seed)), options.each)
            for task, build in planted.TASKS.items()
            for seed in range(options.seeds)
        ]
        for group, label, subject, count in [*subjects, ("GPT-2", "gpt2", gpt2_subject(), options.gpt2)]:
            for kind, reply in attempts(lab, subject, label, count):
                verdicts[kind, group].append(reply["verdict"] == "verified")
                failed = {name: check["value"] for name, check in reply["checks"].items() if not check["passed"]}
                print(label, kind, reply["verdict"], failed, file=sys.stderr)

    print("| Hypothesis | Verified, on planted models | On GPT-2 |\n|---|---|---|")
    for kind in (kind.__name__ for kind in KINDS):
        cells = [f"{sum(verdicts[kind, group])} of {len(verdicts[kind, group])}" for group in ("planted", "GPT-2")]
        print(f"| {kind.replace('_', ' ')} | {' | '.join(cells)} |")
    right, wrong = ([v for (k, _), own in verdicts.items() for v in own if (k == "true") == t] for t in (True, False))
    print(f"\nVerified: {sum(wrong)} of {len(wrong)} wrong hypotheses, and {sum(right)} of {len(right)} true ones.")
    if sum(wrong) > MOST_WRONG * len(wrong) or sum(right) < LEAST_TRUE * len(right):
        sys.exit(f"At most {MOST_WRONG:.0%} of the wrong ones may pass, and {LEAST_TRUE:.0%} of the true ones must.")


if __name__ == "__main__":
    main()
