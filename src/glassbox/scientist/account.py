"""Builds the account that opens a program: one `Statement` for each stage of the circuit."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean

from glassbox.core.sites import Mlp, Site
from glassbox.records.claims import Claim, Statement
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


@dataclass
class Stage:
    """A stage is the members of a circuit that have one role."""

    role: Role
    sites: list[Site]
    """Each has its position, if it acts at one."""
    effect: float = 0
    writes: bool = False
    claims: list[Claim] = field(default_factory=list)
    key: str | None = None
    """The stage attends to this position, where that has a name."""

    @property
    def members(self) -> list[Site]:
        return [site.at(None) for site in self.sites]

    def subset(self, heads: Sequence[Site]) -> list[str]:
        """Return the names of some heads, or none if they are the whole stage."""
        return names(heads) if len(heads) < len(self.sites) else []

    @property
    def depth(self) -> float:
        layers = [site.layer + 0.5 if isinstance(site, Mlp) else site.layer for site in self.sites]
        return mean(layers) if layers else float("inf")


def statements_of(stages: Sequence[Stage], places: Places) -> list[Statement]:
    """Go from the earliest position to the last, and at each from the first layer."""

    def order(stage: Stage) -> tuple[bool, float, float]:
        position = stage.sites[0].position if stage.sites else -1
        return stage.role == UNEXPLAINED, places.mean_index(position), stage.depth

    ordered = sorted((stage for stage in stages if stage.claims), key=order)
    return [Statement(role=str(stage.role), sites=names(stage.members), claims=stage.claims) for stage in ordered]


def as_docstring(statements: Sequence[Statement]) -> str:
    lines = [
        textwrap.fill(f"{number}. {statement.text}", 96, subsequent_indent="   ", break_on_hyphens=False)
        for number, statement in enumerate(statements, 1)
    ]
    return "\n".join(['"""', *lines, '"""']) if lines else ""
