"""Small models whose circuits are known, because their weights are set by hand.

The stream is divided into named spaces of one-hot vectors. A planted head reads some and writes one. All other heads
get small random weights, the planted ones are placed at random, and the stream is then rotated, so that nothing but
the function gives a circuit away. The models have no tokenizer: a token's text is its id.
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

import torch
from safetensors.torch import save_file

HEADS, WORDS, CONTEXT = 8, 24, 12
OPEN, EQUALS, VOCABULARY = WORDS, WORDS + 1, WORDS + 2
SHARP, LOUD, NOISE = 16.0, 10.0, 0.03


@dataclass(frozen=True)
class Planted:
    folder: Path
    program: str
    stages: list[list[str]]
    """The sites that do each part of the work."""
    variables: dict[str, list[str]]
    draw: Callable[[random.Random], list[int]]
    rule: Callable[[list[int]], int]
    outputs: int
    layers: int

    def rows(self, count: int, seed: int = 0) -> list[dict]:
        """Each corrupt prompt is another draw, whose answer is the row's wrong one."""
        generator, rows = random.Random(seed), {}
        while len(rows) < count:
            prompt, corrupt = self.draw(generator), self.draw(generator)
            if self.rule(prompt) != self.rule(corrupt):
                row = {"prompt": prompt, "corrupt": corrupt, "answer": self.rule(prompt), "wrong": self.rule(corrupt)}
                rows[tuple(prompt)] = row
        return list(rows.values())

    @property
    def circuit(self) -> list[str]:
        return [site for stage in self.stages for site in stage]

    @property
    def heads(self) -> list[str]:
        return [f"{layer}.{head}" for layer in range(self.layers) for head in range(HEADS)]


class Builder:
    def __init__(self, seed: int, layers: int, **spaces: int) -> None:
        self.layers, self._random = layers, random.Random(seed)
        self._generator = torch.Generator().manual_seed(seed)
        sizes = {"token": VOCABULARY, "position": CONTEXT, "output": VOCABULARY, **spaces}
        self.width = width = sum(sizes.values())
        self.spaces = dict(zip(sizes, torch.eye(width).split(list(sizes.values()), 1), strict=True))
        self._free = [self._random.sample(range(HEADS), HEADS) for _ in range(layers)]
        self.state = {
            "embed.W_E": self.spaces["token"].T,
            "pos_embed.W_pos": self.spaces["position"].T,
            "unembed.W_U": LOUD * self.spaces["output"],
        }
        for layer in range(layers):
            for name in "QKV":
                self.state[f"blocks.{layer}.attn.W_{name}"] = self._noise(HEADS, width, VOCABULARY)
            self.state[f"blocks.{layer}.attn.W_O"] = self._noise(HEADS, VOCABULARY, width)

    def _noise(self, *shape: int) -> torch.Tensor:
        return NOISE * torch.randn(shape, generator=self._generator)

    def read(self, space: str, function: Callable[[int], int] = lambda value: value) -> torch.Tensor:
        """`[width, head width]`: the space's value, through a function, as a one-hot vector."""
        values = torch.tensor([function(value) for value in range(self.spaces[space].shape[1])])
        return self.spaces[space] @ torch.nn.functional.one_hot(values, VOCABULARY).float()

    def heads(self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, into: str) -> list[str]:
        """One head, or two that each write half."""
        placed = [self._free[layer].pop() for _ in range(self._random.choice((1, 2)))]
        weights = {"Q": SHARP * query, "K": key, "V": value, "O": self.read(into).T / len(placed)}
        for name, weight in weights.items():
            self.state[f"blocks.{layer}.attn.W_{name}"][placed] = weight
        return [f"{layer}.{head}" for head in placed]

    def fetch(self, layer: int, query: torch.Tensor, function: Callable[[int], int], into: str) -> list[str]:
        """Heads that go to the position that the query names, and bring a function of its token."""
        return self.heads(layer, query, self.read("position"), self.read("token", function), into)

    def table(self, layer: int, left: str, right: str, function: Callable[[int, int], int]) -> list[str]:
        """An MLP with a neuron for each pair of values."""
        cells = [(a, b) for a in range(self.spaces[left].shape[1]) for b in range(self.spaces[right].shape[1])]
        reads = [self.spaces[left][:, a] + self.spaces[right][:, b] for a, b in cells]
        self.state[f"blocks.{layer}.mlp.W_in"] = torch.stack(reads, 1)
        self.state[f"blocks.{layer}.mlp.b_in"] = -torch.ones(len(cells))
        self.state[f"blocks.{layer}.mlp.W_out"] = torch.stack([self.spaces["output"][:, function(*c)] for c in cells])
        return [f"mlp{layer}"]

    def save(self, folder: Path) -> Path:
        turn = torch.linalg.qr(torch.randn(self.width, self.width, generator=self._generator)).Q
        state = {}
        for name, weight in self.state.items():
            writes, reads = name.endswith(("W_E", "W_pos", "W_O", "W_out")), ".W_" in name
            state[name] = (weight @ turn if writes else turn.T @ weight if reads else weight).contiguous()
        folder.mkdir(parents=True, exist_ok=True)
        save_file(state, folder / "model.safetensors")
        config = {"n_layers": self.layers, "normalization_type": None, "act_fn": "relu", "use_attn_scale": False}
        (folder / "config.json").write_text(json.dumps(config))
        return folder


def at_end(sites: list[str]) -> list[str]:
    return [f"{site}@end" for site in sites]


def words(count: int) -> Callable[[random.Random], list[int]]:
    return lambda generator: [*generator.sample(range(WORDS), count), EQUALS]


def pointer(folder: Path, seed: int = 0) -> Planted:
    """The first word says which of the next four to copy."""
    model = Builder(seed, 2, slot=4)
    finders = model.fetch(0, model.read("position", lambda _: 0), lambda word: word % 4, "slot")
    movers = model.fetch(1, model.read("slot", lambda slot: 1 + slot), lambda word: word, "output")
    program = (
        "def slot(tokens, prompt):\n    return int(tokens[0]) % 4\n\n"
        "def predict(tokens, prompt):\n    return tokens[1 + slot(tokens, prompt)]\n"
    )
    variables = {"slot": at_end(finders)}
    return Planted(
        model.save(folder), program, [finders, movers], variables, words(5), lambda p: p[1 + p[0] % 4], WORDS, 2
    )


def embedded_pointer(folder: Path) -> Planted:
    """Each word's embedding holds its remainder beside its identity, as a noun's holds its number."""
    model = Builder(0, 2, slot=4, remainder=4)
    remainders = torch.nn.functional.one_hot(torch.arange(VOCABULARY) % 4).float()
    model.state["embed.W_E"] = model.state["embed.W_E"] + 3 * remainders @ model.spaces["remainder"].T
    query, value = model.read("position", lambda _: 1), model.read("remainder") / 3
    finders = model.heads(0, query, model.read("position"), value, "slot")
    movers = model.fetch(1, model.read("slot", lambda slot: 2 + slot), lambda word: word, "output")

    def draw(generator: random.Random) -> list[int]:
        return [OPEN, *words(5)(generator)]

    variables = {"slot": at_end(finders)}
    return Planted(model.save(folder), "", [finders, movers], variables, draw, lambda p: p[2 + p[1] % 4], WORDS, 2)


def two_hops(folder: Path, seed: int = 0) -> Planted:
    """The first word picks one of three, which in turn picks one of three more."""
    model = Builder(seed, 3, first=3, second=3)
    first = model.fetch(0, model.read("position", lambda _: 0), lambda word: word % 3, "first")
    second = model.fetch(1, model.read("first", lambda slot: 1 + slot), lambda word: word % 3, "second")
    movers = model.fetch(2, model.read("second", lambda slot: 4 + slot), lambda word: word, "output")
    program = (
        "def first(tokens, prompt):\n    return int(tokens[0]) % 3\n\n"
        "def second(tokens, prompt):\n    return int(tokens[1 + first(tokens, prompt)]) % 3\n\n"
        "def predict(tokens, prompt):\n    return tokens[4 + second(tokens, prompt)]\n"
    )
    variables = {"first": at_end(first), "second": at_end(second)}

    def rule(prompt: list[int]) -> int:
        return prompt[4 + prompt[1 + prompt[0] % 3] % 3]

    return Planted(model.save(folder), program, [first, second, movers], variables, words(7), rule, WORDS, 3)


def adder(folder: Path, seed: int = 0) -> Planted:
    """Heads bring the first and third words modulo 4, and an MLP adds them."""
    model = Builder(seed, 2, left=4, right=4)
    left = model.fetch(0, model.read("position", lambda _: 0), lambda word: word % 4, "left")
    right = model.fetch(1, model.read("position", lambda _: 2), lambda word: word % 4, "right")
    adds = model.table(1, "left", "right", lambda a, b: (a + b) % 4)
    program = (
        "def left(tokens, prompt):\n    return int(tokens[0]) % 4\n\n"
        "def right(tokens, prompt):\n    return int(tokens[2]) % 4\n\n"
        "def predict(tokens, prompt):\n    return str((left(tokens, prompt) + right(tokens, prompt)) % 4)\n"
    )
    variables = {"left": at_end(left), "right": at_end(right)}
    return Planted(
        model.save(folder), program, [left, right, adds], variables, words(4), lambda p: (p[0] + p[2]) % 4, 4, 2
    )


def induction(folder: Path, seed: int = 0) -> Planted:
    """Say what followed the last token before."""
    model = Builder(seed, 2, previous=VOCABULARY)
    previous = model.fetch(0, model.read("position", lambda at: max(0, at - 1)), lambda word: word, "previous")
    matchers = model.heads(1, model.read("token"), model.read("previous"), model.read("token"), "output")
    program = "def predict(tokens, prompt):\n    return tokens[tokens.index(tokens[-1]) + 1]\n"

    def draw(generator: random.Random) -> list[int]:
        drawn = generator.sample(range(WORDS), 7)
        return [OPEN, *drawn, generator.choice(drawn[:-1])]

    return Planted(
        model.save(folder), program, [previous, matchers], {}, draw, lambda p: p[p.index(p[-1]) + 1], WORDS, 2
    )


def marked(folder: Path, seed: int = 0, count: int = 1) -> Planted:
    """Heads attend to the words below 12, wherever they stand, and vote for their remainders modulo 2 or 3."""
    model, classes = Builder(seed, 2), 3 if count == 1 else 2
    is_marked = model.read("token", lambda word: int(word >= 12))
    value = model.read("token", lambda word: word % classes)
    movers = model.heads(1, model.read("position", lambda _: 0), is_marked, value, "output")

    def draw(generator: random.Random) -> list[int]:
        drawn = generator.sample(range(12), count) + generator.choices(range(12, WORDS), k=generator.randint(2, 4))
        return [OPEN, *generator.sample(drawn, len(drawn)), EQUALS]

    def rule(prompt: list[int]) -> int:
        return mode(word % classes for word in prompt if word < 12)

    return Planted(model.save(folder), "", [movers], {}, draw, rule, classes, 2)


TASKS = {task.__name__: task for task in (pointer, two_hops, adder, induction)}
