"""Words the account that opens a program: one sentence for each stage of the circuit."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import NamedTuple

from glassbox.core.sites import Mlp, Site
from glassbox.scientist.client import names
from glassbox.scientist.places import Places


@dataclass(frozen=True)
class Role:
    noun: str
    is_backup: bool = False
    is_negative: bool = False

    def __str__(self) -> str:
        if self.is_backup:
            return f"backup {self.noun}"
        return f"negative {self.noun}" if self.is_negative else self.noun

    @property
    def title(self) -> str:
        """Return the role as it starts a sentence."""
        return f"The {self}"


UNEXPLAINED = Role("other heads")


class Clause(NamedTuple):
    """A clause says one thing that a stage does, and names the experiment that shows it."""

    text: str
    evidence: str


@dataclass
class Stage:
    """A stage is the members of a circuit that have one role."""

    role: Role
    sites: list[Site]
    """Each has its position, if it acts at one."""
    effect: float = 0
    writes: bool = False
    clauses: list[Clause] = field(default_factory=list)
    key: str | None = None
    """The stage attends to this position, where that has a name."""

    @property
    def members(self) -> list[Site]:
        return [site.at(None) for site in self.sites]

    def of_some(self, heads: Sequence[Site], text: str) -> str:
        """Word a clause, which names its heads unless it holds for all the members."""
        if len(heads) == len(self.sites):
            return text
        return f"heads {', '.join(head.name for head in heads)} {text}"

    @property
    def depth(self) -> float:
        layers = [site.layer + 0.5 if isinstance(site, Mlp) else site.layer for site in self.sites]
        return mean(layers) if layers else float("inf")


def account_of(stages: Sequence[Stage], places: Places) -> str:
    """Go from the earliest position to the last, and at each from the first layer."""

    def order(stage: Stage) -> tuple[bool, float, float]:
        position = stage.sites[0].position if stage.sites else -1
        return stage.role == UNEXPLAINED, places.mean_index(position), stage.depth

    ordered = sorted((stage for stage in stages if stage.clauses), key=order)
    lines = [
        textwrap.fill(f"{number}. {_sentence(stage)}", 96, subsequent_indent="   ", break_on_hyphens=False)
        for number, stage in enumerate(ordered, 1)
    ]
    return "\n".join(['"""', *lines, '"""']) if lines else ""


def _sentence(stage: Stage) -> str:
    title, texts = stage.role.title, [clause.text for clause in stage.clauses]
    if len(stage.members) == 1 and title.endswith((" heads", " MLPs", " clocks", " pizzas", " companions")):
        title, texts = title.removesuffix("s"), list(map(_in_the_singular, texts))
    *clauses, last = (f"{text} ({clause.evidence})" for text, clause in zip(texts, stage.clauses, strict=True))
    subject = f"{title} {', '.join(names(stage.members))}".rstrip()
    return f"{subject} {', '.join(clauses)}, and {last}." if clauses else f"{subject} {last}."


def _in_the_singular(clause: str) -> str:
    """Reword a clause, which starts with its verb, for one member."""
    verb, _, rest = clause.partition(" ")
    singular = "has" if verb == "have" else f"{verb[:-1]}ies" if verb.endswith("y") else f"{verb}s"
    return f"{singular} {rest.replace('they attend', 'it attends')}"
