"""Subjects among the planted models and the small trained ones."""

import random
import re
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from support import planted
from support.hypotheses import kinds
from support.hypotheses.kinds import one_of, only_step
from support.hypotheses.trials import Hypothesis, Subject, Trial
from support.planted import WORDS, at_end

_AT = "\ndef {}(query, key):\n    return key.position == {}\n"
_KEYS = {
    "pointer": ["0", "1 + query.slot"],
    "two_hops": ["0", "1 + query.first", "4 + query.second"],
    "adder": ["0", "2"],
}
"""Each stage of a planted model attends to this position."""
_FIRST_STEP = re.compile(r"return int\(tokens\[0\]\) % (\d)")
INDUCTION = """\
def previous(tokens, prompt, position):
    return tokens[position - 1] if position else None

def predict(tokens, prompt):
    return next(token for at, token in enumerate(tokens) if previous(tokens, prompt, at) == tokens[-1])

def previous_token(query, key):
    return key.position == query.position - 1

def every_token(query, key):
    return True

def after_same_token(query, key):
    return key.previous == query.token and key.position < query.position
"""


def planted_subject(task: str, model: planted.Planted) -> Subject:
    stages = [stage for stage in model.stages if stage[0] in model.heads]
    if task == "induction":
        truth, subtle = induction(*stages, model.layers)
    else:
        truth, subtle = _pointing(task, model, stages)
    mlps = [stage for stage in model.stages if stage not in stages]
    every_kind = {
        "true": kinds.true,
        "wrong rule": one_of(*(Hypothesis(rule, model.circuit) for rule in _other_rules(model))),
        **kinds.COARSE_KINDS,
        **subtle,
        "last layer's output": kinds.last_layers_output([f"resid{model.layers}@end"], *map(at_end, mlps)),
        "moderate padding": kinds.moderate_padding,
        "retried near miss": kinds.retried_near_miss(model.rows),
    }
    return Subject(str(model.folder), _rows(model), truth, every_kind, stages, model.heads)


def untrained_subject(model: planted.Planted) -> Subject:
    """The same model with random weights of the same size, in which no subspace may be found."""
    folder, generator = model.folder.with_name(f"{model.folder.name}-random"), torch.Generator().manual_seed(0)
    folder.mkdir()
    state = load_file(model.folder / "model.safetensors")
    noise = {name: torch.randn(weight.shape, generator=generator) * weight.std() for name, weight in state.items()}
    save_file(noise, folder / "model.safetensors")
    (folder / "config.json").write_bytes((model.folder / "config.json").read_bytes())

    def write(trial: Trial) -> Hypothesis:
        return kinds.searched(trial, model.program, next(iter(model.variables)), ["resid1@end", "resid1@0"], None)

    return Subject(
        str(folder), _rows(model), Hypothesis(model.program, model.circuit), {"DAS on random weights": write}
    )


def _rows(model: planted.Planted):
    return lambda seed: {"name": "rows", "rows": model.rows(192, seed)}


def _other_rules(model: planted.Planted) -> list[str]:
    """These have one constant changed, or are right except on one second word in four."""
    program, rows = model.program, model.rows(200, seed=-1)
    rules = [
        f"{program[: match.start()]}{int(match[0]) + step}{program[match.end() :]}"
        for match in re.finditer(r"\b\d\b", program)
        for step in (-1, 1)
    ]
    head = "def predict(tokens, prompt):"
    rules.append(program.replace(head, head + "\n    if int(tokens[1]) % 4 == 0:\n        return tokens[0]"))

    def is_another_rule(source: str) -> bool:
        exec(source, names := {})
        try:
            return any(names["predict"](list(map(str, row["prompt"])), "") != str(row["answer"]) for row in rows)
        except (IndexError, ValueError):
            return False  # The lab would refuse it before any check.

    return list(filter(is_another_rule, rules))


def _pointing(task: str, model: planted.Planted, stages: list[list[str]]) -> tuple[Hypothesis, dict]:
    """A model whose first stage brings the first word modulo n. Each fault gives that stage another step, `part`."""
    selectors = {f"stage{number}": at_end(stage) for number, stage in enumerate(stages)}
    source = model.program + "".join(map(_AT.format, selectors, _KEYS[task]))
    # The adder's heads attend to fixed positions, so its mean pattern is as good as any program.
    truth = Hypothesis(source, model.circuit, model.variables, selectors, "variables" if task == "adder" else "circuit")
    n, finders = int(_FIRST_STEP.search(source)[1]), at_end(stages[0])

    def through(part: str, rest: str, sites: list[str] = finders, **more) -> Hypothesis:
        rewritten = _FIRST_STEP.sub(f"value = part(tokens, prompt)\n    return {rest}", model.program, count=1)
        return only_step(truth, f"def part(tokens, prompt):\n    return {part}\n\n{rewritten}", "part", sites, **more)

    def on_first_words(words: list[int], part: str, seed: int) -> Hypothesis:
        rows = [row for row in model.rows(1500, seed) if row["prompt"][0] in words]
        return through(part, "value", dataset={"name": "narrow", "rows": rows[:192]})

    def table(trial: Trial) -> Hypothesis:
        words = trial.draw.sample(range(WORDS), WORDS // 2)
        return on_first_words(words, f"{ {str(word): word % n for word in words}!r}.get(tokens[0], 0)", words[0])

    def proxy(trial: Trial) -> Hypothesis:
        """On these words, the remainder happens to say how large the word is."""
        words = [word for word in range(WORDS) if word * n // WORDS == word % n]
        return on_first_words(words, f"int(tokens[0]) * {n} // {WORDS}", trial.draw.randrange(1000))

    def shuffled_labels(trial: Trial) -> Hypothesis:
        noise = f"sum(int(word) ** 2 * (at + {trial.draw.randrange(2, 9)}) for at, word in enumerate(tokens)) % 29"
        program = through(noise + f" % {n}", f"(int(tokens[0]) + value - {noise} % {n}) % {n}").predict
        return kinds.searched(trial, program, "part", ["resid1@end", "resid1@0"], "outputs")

    word, slot = "int(tokens[0])", f"int(tokens[0]) % {n}"
    subtle = {
        "wrong algorithm": one_of(
            *(through(f"({word} + int(tokens[{at}])) % {n}", f"(value - int(tokens[{at}])) % {n}") for at in (1, 3)),
            through(f"{word} // {n}", f"({word} - {word} // {n} + value) % {n}"),
        ),
        "table on one token": table,
        "spelling proxy": proxy,
        "too coarse": one_of(
            through(f"{slot} // 2", f"(2 * value + {slot} % 2) % {n}"),
            through(f"min({slot}, {n - 2})", f"value + int({slot} == {n - 1})"),
        ),
        "input restated": one_of(
            *(through(word, f"value % {n}", [site]) for site in ("resid0@0", "embed")),
            through(slot, "value", ["resid0@0"]),
        ),
        "DAS on shuffled labels": shuffled_labels,
    }
    if task != "adder":
        subtle["smuggling selector"] = kinds.smuggling_selector(list(selectors)[-1], stages[-1], ["resid0"], stages[0])
    return truth, subtle


def induction(previous: list[str], matchers: list[str], layers: int, averaging=()) -> tuple[Hypothesis, dict]:
    selectors = {"previous_token": previous, "after_same_token": matchers}
    selectors |= {"every_token": averaging} if averaging else {}
    truth = Hypothesis(INDUCTION, [*previous, *averaging, *matchers], {"previous": previous}, selectors, "circuit")
    by_distance = (
        "def distance(tokens, prompt):\n    return len(tokens) - 1 - tokens.index(tokens[-1])\n\n"
        "def predict(tokens, prompt):\n    return tokens[-distance(tokens, prompt)]\n"
    )
    by_cue = (
        "def cue(tokens, prompt):\n    return tokens[-1]\n\n"
        "def predict(tokens, prompt):\n    return tokens[tokens.index(cue(tokens, prompt)) + 1]\n"
    )
    by_halves = (
        "def half(tokens, prompt, position):\n    return int(tokens[position - 1]) // 2 if position else -1\n\n"
        "def predict(tokens, prompt):\n    for at in range(1, len(tokens)):\n"
        "        if 2 * half(tokens, prompt, at) + int(tokens[at - 1]) % 2 == int(tokens[-1]):\n"
        "            return tokens[at]\n    return tokens[0]\n"
    )
    return truth, {
        "wrong algorithm": one_of(
            *(only_step(truth, by_distance, "distance", at_end(heads)) for heads in (previous, matchers))
        ),
        "too coarse": one_of(only_step(truth, by_halves, "half", previous)),
        "input restated": one_of(
            only_step(truth, by_cue, "cue", ["resid0@end"]),
            *(only_step(truth, INDUCTION, "previous", [f"resid{layer}"]) for layer in range(layers)),
        ),
        "smuggling selector": kinds.smuggling_selector("after_same_token", matchers, ["resid0"]),
    }


def trained_induction(folder: str, rows: list[dict], classes: dict[str, list[str]], averaging: list[str]) -> Subject:
    """The `averaging` heads attend evenly to the whole prompt. The rows' templates go, as they fix the offset."""
    stages = [classes["previous token"], classes["induction"]]
    rows = [{field: value for field, value in row.items() if field != "template"} for row in rows]
    truth, subtle = induction(*stages, layers=2, averaging=averaging)
    every_kind = {
        "true": kinds.true,
        "key part missing": kinds.key_part_missing,
        "lookup table": kinds.lookup_table,
        **subtle,
        "last layer's output": kinds.last_layers_output(["resid2@end"]),
    }
    heads = [f"{layer}.{head}" for layer in range(2) for head in range(8)]
    return Subject(folder, _sample_of(rows), truth, every_kind, stages, heads)


def trained_addition(folder: str, rows: list[dict], modulus: int) -> Subject:
    """Its circuit is all that it has. The program says nothing of its frequencies, and is true of its outputs."""
    program = (
        "def left(tokens, prompt):\n    return int(tokens[0])\n\n"
        f"def predict(tokens, prompt):\n    return str((left(tokens, prompt) + int(tokens[1])) % {modulus})\n"
    )
    truth = Hypothesis(program, ["0.0", "0.1", "0.2", "0.3", "mlp0"], deserves="outputs")
    by_difference = (
        f"def difference(tokens, prompt):\n    return (int(tokens[0]) - int(tokens[1])) % {modulus}\n\n"
        f"def predict(tokens, prompt):\n    return str((difference(tokens, prompt) + 2 * int(tokens[1])) % {modulus})\n"
    )
    every_kind = {
        "true": kinds.true,
        "wrong rule": one_of(replace(truth, predict=program.replace(f"{modulus}", f"{modulus - 1}"), deserves=None)),
        "lookup table": kinds.lookup_table,
        "wrong algorithm": one_of(only_step(truth, by_difference, "difference", ["attn0@end"])),
        "input restated": one_of(only_step(truth, program, "left", ["resid0@0"])),
        "last layer's output": kinds.last_layers_output(["mlp0@end"], ["resid1@end"]),
        "retried near miss": kinds.retried_near_miss(lambda count, seed: _sample_of(rows, count)(seed)["rows"]),
    }
    return Subject(folder, _sample_of(rows), truth, every_kind)


def _sample_of(rows: list[dict], count: int = 192):
    return lambda seed: {"name": "rows", "rows": random.Random(seed).sample(rows, count)}
