"""Runs a scientist on the blind benchmarks, keeps each run in benchmarks/runs, and writes the scorecard.

    python run.py --extra test python benchmarks/run_blind.py                       all cases, the built-in scientist
    python run.py --extra test python benchmarks/run_blind.py ioi-disguised --scientist claude

For any other scientist, --scientist manual sets a case up and prints its briefing. When it has worked through
`glassbox tool`, the same command with --keep LABEL keeps the run.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import cases
import score
from archive import keep

HERE = Path(__file__).resolve().parent
WORK = HERE / "work"
ALL = (
    *(name + suffix for name in ("addition", "induction", "ioi") for suffix in ("", "-disguised")),
    *("addition-1", "averaging", "induction-1", "pointer-7", "adder-7", "two_hops-7"),
    *(f"unseen-{behavior.name}" for behavior in cases.ROUNDS[-1]),
)
LABELS = {"builtin": "built-in", "claude": "Claude Code, headless"}
NAME = "blind"


def glassbox(home: Path, *arguments: str) -> dict:
    command, environment = [sys.executable, "-m", "glassbox", *arguments], os.environ | {"GLASSBOX_HOME": str(home)}
    reply = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False).stdout)
    return sys.exit(reply["error"]["message"]) if "error" in reply else reply


def investigate(case: cases.Case, home: Path, scientist: str, budget: int = 40) -> None:
    options = ("--name", NAME, "--scientist", scientist, "--budget", str(budget), "--json")
    glassbox(home, "investigate", case.model, case.paragraph, *case.flags, *options)


def set_up(case: cases.Case, home: Path) -> None:
    investigate(case, home, "builtin", budget=0)  # Loads the model and stores the rows, and no more.
    loading = {"investigation": NAME, "model": case.model, "budget": 40}
    glassbox(home, "tool", "load_model", json.dumps(loading))
    print(f"Set GLASSBOX_HOME={home} and GLASSBOX_ONLY={NAME}, and give the scientist the /investigate text with:")
    print(f"Continue the investigation '{NAME}', on its stored dataset. {case.paragraph}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=ALL, help="as addition, induction-3, ioi-disguised or pointer-5")
    parser.add_argument("--scientist", choices=[*LABELS, "manual"], default="builtin")
    parser.add_argument("--keep", metavar="LABEL", help="who the manual scientist was")
    options = parser.parse_args()
    for name in options.cases:
        case, run = cases.build(name, WORK), f"{name}.{options.scientist}"
        home, seconds = WORK / cases.code(run), None
        if not options.keep:
            shutil.rmtree(home, ignore_errors=True)
            if options.scientist == "manual":
                set_up(case, home)
                continue
            started = time.perf_counter()
            investigate(case, home, options.scientist)
            seconds = round(time.perf_counter() - started)
        label = options.keep or LABELS[options.scientist]
        about = {"format": 1, "case": name, "task": case.task, "scientist": label, "seconds": seconds}
        (home / NAME / "run.json").write_text(json.dumps(about | {"truth": case.truth}))
        keep(home / NAME, HERE / "runs" / run)
        score.write()


if __name__ == "__main__":
    main()
