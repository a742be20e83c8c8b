"""Has the built-in scientist investigate bare rows of about 1,000 tokens, and prints its time and peak memory.

    python run.py python benchmarks/long_prompts.py

A password of two words stands somewhere in a long text, which ends with the password's first word.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import time
from pathlib import Path

WORK = Path(__file__).resolve().parent / "work" / "long"
ROWS, SENTENCES = 200, 141
PEOPLE = "teacher farmer doctor driver student lawyer nurse pilot artist soldier writer judge"
VERBS = "saw found moved opened painted bought sold cleaned watched carried"
THINGS = "door table window boat car letter box chair bridge map"
WORDS = (
    "apple river tiger lemon silver cloud piano rabbit candle forest pepper castle dragon garden honey island "
    "jungle marble ocean pencil rocket shadow thunder velvet winter anchor butter coffee desert eagle"
)


def row(draw: random.Random) -> dict[str, str]:
    sentences = [
        f"The {draw.choice(PEOPLE.split())} {draw.choice(VERBS.split())} the old {draw.choice(THINGS.split())}."
        for _ in range(SENTENCES)
    ]
    first, second = draw.sample(WORDS.split(), 2)
    sentences.insert(draw.randrange(SENTENCES), f"The password is {first} {second}.")
    return {"prompt": f"{' '.join(sentences)} The password is {first}", "answer": f" {second}"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="EleutherAI/pythia-70m")
    model, draw = parser.parse_args().model, random.Random(0)
    WORK.mkdir(parents=True, exist_ok=True)
    (WORK / "password.json").write_text(json.dumps([row(draw) for _ in range(ROWS)]))
    started = time.perf_counter()
    command = [sys.executable, "-m", "glassbox", "investigate", model, "--data", "password.json"]
    subprocess.run(command, cwd=WORK, check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print(f"{time.perf_counter() - started:.0f} s, {peak:.1f} GB")
