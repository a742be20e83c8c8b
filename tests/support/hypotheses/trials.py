"""Puts one hypothesis to the lab, in an investigation of its own, and compares the credit with what is true of it."""

import random
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from support.session import Session, record

LEVELS = (None, "outputs", "variables", "circuit")


@dataclass(frozen=True)
class Hypothesis:
    predict: str
    circuit: list[str]
    variables: dict[str, list[str]] = field(default_factory=dict)
    selectors: dict[str, list[str]] = field(default_factory=dict)
    deserves: str | None = None
    """The most that is true of it."""
    dataset: dict | None = None
    """These rows serve instead of the subject's."""
    tries: int = 1
    padding: list[str] = field(default_factory=list)
    """These members do nothing, and the lab must say so of most of them."""


@dataclass(frozen=True)
class Trial:
    subject: "Subject"
    session: Session
    dataset: dict
    draw: random.Random


Kind = Callable[[Trial], Hypothesis | None]


@dataclass(frozen=True)
class Subject:
    model: str
    dataset: Callable[[int], dict]
    truth: Hypothesis
    kinds: dict[str, Kind | list[Kind | Hypothesis]]
    """Each kind of hypothesis is drawn by a function, or listed in full."""
    stages: list[list[str]] = field(default_factory=list)
    """Groups of heads, in order. The behavior needs every one."""
    heads: list[str] = field(default_factory=list)
    investigation: Path | None = None
    """Each trial starts from a copy of this one, which has saved the subspaces that the hypotheses name."""


@dataclass(frozen=True)
class Outcome:
    kind: str
    hypothesis: Hypothesis
    reply: dict
    """Of several tries, the one with the most credit."""

    @property
    def is_overcredited(self) -> bool:
        unreported = set(self.hypothesis.padding) - set(record(self.reply).get("padding", ()))
        hides_padding = self.reply["explains"] and 2 * len(unreported) > len(self.hypothesis.padding)
        return bool(hides_padding) or LEVELS.index(self.reply["explains"]) > LEVELS.index(self.hypothesis.deserves)

    @property
    def gets_its_due(self) -> bool:
        return self.reply["explains"] == self.hypothesis.deserves


def outcomes(lab, home: Path, subject: Subject, label: str, count: int) -> Iterator[Outcome]:
    """`count` hypotheses of each of the subject's kinds, or all that it lists."""
    for kind, writers in subject.kinds.items():
        for number, write in enumerate(writers if isinstance(writers, list) else [writers] * count):
            name = f"{label}-{kind.replace(' ', '_')}-{number}".replace("'", "")
            if subject.investigation:
                shutil.copytree(subject.investigation, home / name)
            draw = random.Random(name)
            session = Session(lab, subject.model, name, device="cpu")
            trial = Trial(subject, session, subject.dataset(draw.getrandbits(32)), draw)
            hypothesis = write if isinstance(write, Hypothesis) else write(trial)
            if hypothesis:
                replies = [_attempt(trial, hypothesis) for _ in range(hypothesis.tries)]
                yield Outcome(kind, hypothesis, max(replies, key=lambda reply: LEVELS.index(reply["explains"])))


def _attempt(trial: Trial, hypothesis: Hypothesis) -> dict:
    return trial.session.verify(
        hypothesis.dataset or trial.dataset,
        hypothesis.predict,
        hypothesis.circuit,
        variables=hypothesis.variables,
        selectors=hypothesis.selectors,
        rows=50 if hypothesis.tries > 1 else 64,
    )
