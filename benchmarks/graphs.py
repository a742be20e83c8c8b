"""Measures how much of the logit an attribution graph keeps, on 20 varied prompts with the model's own answers.

python benchmarks/graphs.py [MODEL ...]
"""

import sys
import tempfile
from statistics import median

from glassbox import Lab

PROMPTS = [
    "The Eiffel Tower is located in the city of",
    "When Mary and John went to the store, John gave a drink to",
    "1, 2, 3, 4,",
    "The keys to the cabinet",
    "def add(a, b):\n    return a +",
    "It was a dark and stormy",
    "The war lasted from the year 1732 to the year 17",
    "The opposite of hot is",
    "Michael Jordan plays the sport of",
    "Susan went home because",
    "The National Aeronautics and Space Administration (",
    "Monday, Tuesday, Wednesday,",
    "Mr. Dursley was proud. Mrs. Durs",
    "Water is made of hydrogen and",
    'She said, "I will be back tomorrow.',
    "Je suis très heureux de vous",
    "The Japanese word for the capital of Japan is",
    "import numpy as",
    "To be or not to be, that is the",
    "Thank you very much for your",
]
LEAST, MOST = 0.7, 1.3


def measure(model: str) -> None:
    with tempfile.TemporaryDirectory() as home, Lab(home) as lab:
        lab.load_model(model)
        summaries = [lab.run_experiment("attribution_graph", {"prompt": prompt})["summary"] for prompt in PROMPTS]
    explained = [summary["explained"] for summary in summaries]
    biases = [summary["scores"]["biases"] / summary["logit"] for summary in summaries]
    for prompt, summary, share in zip(PROMPTS, summaries, biases, strict=True):
        print(f"{summary['explained']:.2f}, of which biases {share:.2f}: {prompt!r} -> {summary['answer']!r}")
    within = sum(LEAST <= share <= MOST for share in explained)
    borne_out, groups = (sum(summary[count] for summary in summaries) for count in ("borne_out", "groups"))
    print(
        f"{model}: {within} of {len(PROMPTS)} within {LEAST} to {MOST}; from {min(explained):.2f} to "
        f"{max(explained):.2f}; median of the biases {median(biases):.2f}; {borne_out} of {groups} groups borne out"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ["openai-community/gpt2"]:
        measure(name)
