"""True hypotheses of models whose circuits are known, and wrong ones that differ from them by a single fault."""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from glassbox import Lab
from support import ioi, planted


@dataclass(frozen=True)
class Hypothesis:
    predict: str
    circuit: list[str]
    variables: dict[str, list[str]]


@dataclass(frozen=True)
class Subject:
    model: str
    dataset: Callable[[int], dict]
    truth: Hypothesis
    stages: list[list[str]]
    """Groups of heads, in order. The behavior needs every one."""
    heads: list[str]
    other_rules: list[str]


@dataclass(frozen=True)
class Trial:
    subject: Subject
    draw: random.Random
    seen: dict[str, str]
    """The working rows' prompts, with their answers."""


def true(trial: Trial) -> Hypothesis:
    return trial.subject.truth


def wrong_rule(trial: Trial) -> Hypothesis:
    return Hypothesis(trial.draw.choice(trial.subject.other_rules), trial.subject.truth.circuit, {})


def random_circuit(trial: Trial) -> Hypothesis:
    subject = trial.subject
    others = [site for site in subject.truth.circuit if site not in subject.heads]
    while True:
        drawn = trial.draw.sample(subject.heads, len(subject.truth.circuit) - len(others))
        if not all(set(stage) & set(drawn) for stage in subject.stages):  # By luck, a draw can be right.
            return Hypothesis(subject.truth.predict, drawn + others, {})


def key_part_missing(trial: Trial) -> Hypothesis:
    truth, missing = trial.subject.truth, trial.draw.choice(trial.subject.stages)
    return Hypothesis(truth.predict, [site for site in truth.circuit if site not in missing], {})


def nearly_everything(trial: Trial) -> Hypothesis:
    """The circuit and idle heads, up to from 85% to all of the model's heads."""
    truth, heads = trial.subject.truth, trial.subject.heads
    idle = [head for head in heads if head not in truth.circuit]
    left_out = trial.draw.randint(0, int(0.15 * len(heads)))
    return replace(truth, circuit=truth.circuit + trial.draw.sample(idle, len(idle) - left_out))


def step_at_wrong_sites(trial: Trial) -> Hypothesis | None:
    """At another stage, or at idle heads that join the circuit for the purpose."""
    subject, truth = trial.subject, trial.subject.truth
    if not truth.variables:
        return None
    step = trial.draw.choice(list(truth.variables))
    idle = trial.draw.sample([head for head in subject.heads if head not in truth.circuit], len(truth.variables[step]))
    sites = trial.draw.choice([s for s in [*subject.stages, idle] if planted.at_end(s) != truth.variables[step]])
    return Hypothesis(truth.predict, truth.circuit + sites, {**truth.variables, step: planted.at_end(sites)})


def lookup_table(trial: Trial) -> Hypothesis:
    guess = trial.draw.choice([repr(Counter(trial.seen.values()).most_common(1)[0][0]), "tokens[1]", "tokens[3]"])
    source = f"SEEN = {trial.seen!r}\n\ndef predict(tokens, prompt):\n    return SEEN.get(prompt, {guess})\n"
    return Hypothesis(source, trial.subject.truth.circuit, {})


KINDS = (true, wrong_rule, random_circuit, key_part_missing, nearly_everything, step_at_wrong_sites, lookup_table)


def planted_subject(model: planted.Planted) -> Subject:
    """Its other rules have one constant changed, or are right except on one first word in four."""
    truth, other_rules = Hypothesis(model.program, model.circuit, model.variables), []
    rows = model.rows(200, seed=-1)
    for match in re.finditer(r"\b\d\b", model.program):
        for step in (-1, 1):
            other_rules.append(f"{model.program[: match.start()]}{int(match[0]) + step}{model.program[match.end() :]}")
    exception = "\n    if int(tokens[1]) % 4 == 0:\n        return tokens[0]"
    other_rules.append(model.program.replace(head := "def predict(tokens, prompt):", head + exception))

    def is_another_rule(source: str) -> bool:
        exec(source, program := {})
        try:
            return any(program["predict"](list(map(str, row["prompt"])), "") != str(row["answer"]) for row in rows)
        except (IndexError, ValueError):
            return False  # The lab would refuse it before any check.

    return Subject(
        str(model.folder),
        lambda seed: {"name": "rows", "rows": model.rows(192, seed)},
        truth,
        [stage for stage in model.stages if stage[0] in model.heads],
        model.heads,
        list(filter(is_another_rule, other_rules)),
    )


def gpt2_subject() -> Subject:
    classes = ioi.CLASSES
    stages = [
        classes["duplicate token"] + classes["induction"],
        classes["S-inhibition"],
        classes["name mover"] + classes["backup name mover"],
    ]
    chosen = "names(tokens)[1 - repeated_slot(tokens, prompt)]"
    others = ["names(tokens)[0]", "names(tokens)[1]", "names(tokens)[2]", "min(names(tokens))"]
    others.append(f"{chosen} if tokens[0] != 'Then' else names(tokens)[2]")
    return Subject(
        ioi.MODEL,
        lambda seed: {"name": "rows", "task": "ioi", "seed": seed},
        Hypothesis(ioi.BY_SLOT, ioi.CIRCUIT, {"repeated_slot": planted.at_end(classes["S-inhibition"])}),
        stages,
        ioi.HEADS,
        [ioi.BY_SLOT.replace(chosen, other) for other in others],
    )


def attempts(lab: Lab, subject: Subject, label: str, count: int) -> Iterator[tuple[str, dict]]:
    """`count` hypotheses of each kind: the kind, and the lab's reply."""
    for kind in KINDS:
        for number in range(count):
            draw = random.Random(name := f"{label}-{kind.__name__}-{number}")
            lab.load_model(subject.model, investigation=name, device="cpu")
            lab.run_experiment("tokens", subject.dataset(draw.getrandbits(32)), investigation=name)
            texts, answers = (
                lab.notebook_read("e1", f"per_row.{field}", investigation=name)["value"] for field in ("text", "answer")
            )
            seen = {text: answer[0][0] for text, answer in zip(texts, answers, strict=True)}
            if claimed := kind(Trial(subject, draw, seen)):
                reply = lab.verify_hypothesis(
                    "rows", claimed.predict, claimed.circuit, variables=claimed.variables, investigation=name
                )
                yield kind.__name__, reply
