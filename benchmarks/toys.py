"""Trains a small transformer on each of seven algorithmic tasks, in plain torch.

    python run.py python benchmarks/toys.py sort FOLDER --seed 0

A sequence is OPEN, an input, CLOSE and an output. The models have no tokenizer, so a token's text is its id. Each
task's function is also the oracle for a printed program.
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch
import training
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

WORDS = 32
OPEN, CLOSE = WORDS, WORDS + 1
LENGTHS = range(4, 15)
"""The models are trained on inputs of these lengths."""
_SYMBOLS = range(24, 29)
"""Where an output is a count, the input has these ids, so that none is both."""
_IGNORED = -100

Example = tuple[list[int], list[int]]
"""This is all that comes before the output, and the output."""


def copy(draw: random.Random, length: int) -> Example:
    words = draw.sample(range(WORDS), length)
    return [OPEN, *words, CLOSE], words


def reverse(draw: random.Random, length: int) -> Example:
    prompt, words = copy(draw, length)
    return prompt, words[::-1]


def sort(draw: random.Random, length: int) -> Example:
    prompt, words = copy(draw, length)
    return prompt, sorted(words)


def majority(draw: random.Random, length: int) -> Example:
    while True:
        words = draw.choices(_SYMBOLS, k=length)
        (first, most), *others = Counter(words).most_common()
        if all(count < most for _, count in others):
            return [OPEN, *words, CLOSE], [first]


def counting(draw: random.Random, length: int) -> Example:
    """How often does the symbol behind CLOSE occur before it?"""
    words = draw.choices(_SYMBOLS, [draw.random() for _ in _SYMBOLS], k=length)
    asked = draw.choice(words)
    return [OPEN, *words, CLOSE, asked], [words.count(asked)]


def depth(draw: random.Random, length: int) -> Example:
    """How many brackets are still open? A third symbol stands for other text."""
    opening, closing, other = _SYMBOLS[:3]
    words, level = [], 0
    for _ in range(length):
        words.append(draw.choice([opening, opening, other, closing] if level else [opening, other]))
        level += (words[-1] == opening) - (words[-1] == closing)
    return [OPEN, *words, CLOSE], [level]


def flip_flop(draw: random.Random, length: int) -> Example:
    """In the flip-flop language (Liu et al. 2023), which is regular, a read repeats the last bit that was written."""
    write, ignore = _SYMBOLS[:2]
    orders = [write, *draw.choices([write, ignore], [1, 2], k=length - 1)]
    pairs = [(order, draw.randrange(2)) for order in orders]
    written = [bit for order, bit in pairs if order == write]
    return [OPEN, *(token for pair in pairs for token in pair), CLOSE], written[-1:]


Task = Callable[[random.Random, int], Example]
TASKS: dict[str, Task] = {task.__name__: task for task in (copy, reverse, sort, majority, counting, depth, flip_flop)}


def _batch(task: Task, draw: random.Random, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    examples = [task(draw, draw.choice(LENGTHS)) for _ in range(count)]
    ids = [torch.tensor(prompt + output[:-1]) for prompt, output in examples]
    targets = [torch.tensor([_IGNORED] * (len(prompt) - 1) + output) for prompt, output in examples]
    return pad_sequence(ids, True), pad_sequence(targets, True, _IGNORED)


def train(task: Task, seed: int, steps: int = 3000) -> tuple[training.State, float]:
    """Return two layers of four heads and an MLP, and their accuracy on fresh examples."""
    torch.manual_seed(seed)
    draw, width = random.Random(seed), 64
    shapes = training.shapes(WORDS + 2, WORDS + 2, 2 * LENGTHS.stop + 2, width, layers=2, heads=4, head=16)
    for layer in range(2):
        shapes |= {f"blocks.{layer}.mlp.W_in": (width, 2 * width), f"blocks.{layer}.mlp.W_out": (2 * width, width)}
    scales = {name: 0.5 if name.endswith(("W_E", "W_pos")) else 0.6 / width**0.5 for name in shapes}
    state = {name: (scales[name] * torch.randn(shape)).requires_grad_() for name, shape in shapes.items()}
    optimizer = torch.optim.AdamW(state.values(), betas=(0.9, 0.98), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps, pct_start=0.1, cycle_momentum=False)
    for _ in range(steps):
        ids, targets = _batch(task, draw, 48)
        optimizer.zero_grad()
        cross_entropy(training.forward(state, ids, False).mT, targets).backward()
        torch.nn.utils.clip_grad_norm_(state.values(), 1)
        optimizer.step()
        schedule.step()
    ids, targets = _batch(task, draw, 1000)
    is_right = training.forward(state, ids, False).argmax(-1) == targets
    return {name: value.detach() for name, value in state.items()}, is_right[targets != _IGNORED].float().mean().item()


def trained(task: str, seed: int, folder: Path) -> Path:
    """Train only if the folder is empty."""
    if not (folder / "config.json").exists():
        state, accuracy = train(TASKS[task], seed)
        folder.mkdir(parents=True, exist_ok=True)
        save_file(state, folder / "model.safetensors")
        config = {"n_layers": 2, "act_fn": "relu", "normalization_type": None, "accuracy": accuracy}
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def rows(task: str, lengths: range, count: int, midway: bool, seed: int = 0) -> list[dict]:
    """Draw bare rows. A prompt holds one token of a longer output or, with `midway`, any number of them."""
    draw, by_prompt = random.Random(seed), {}
    while len(by_prompt) < count:
        prompt, output = TASKS[task](draw, draw.choice(lengths))
        written = draw.randrange(len(output)) if midway else min(1, len(output) - 1)
        by_prompt[*prompt, *output[:written]] = output[written]
    return [{"prompt": list(prompt), "answer": answer} for prompt, answer in by_prompt.items()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print((trained(options.task, options.seed, options.folder) / "config.json").read_text())
