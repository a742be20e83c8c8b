"""Compiles a program and its alignment to a high-level causal model, as in causal abstraction (Geiger et al. 2021).

A *variable* is a step of the program. Its parents are the steps that it calls, and its alignment is the set of sites
claimed to carry its value. A *selector*, as in RASP, states where some heads attend, given their query and key.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.sites import (
    Head,
    Position,
    SaeFeature,
    Site,
    Subspace,
    component,
    named_anchors,
    positions_by_single,
)
from glassbox.execution.context import ExperimentContext
from glassbox.execution.site_kinds import resolve_sites
from glassbox.programs.source import Program

Alignments = Mapping[str, Sequence[str] | str]
"""Maps a step's or a selector's name to the names of sites."""

GIVEN_ATTRIBUTES = ("token", "position")
"""Every query and key has these, since the embedding holds them."""


@dataclass(frozen=True)
class Variable:
    name: str
    parents: tuple[str, ...]
    at_every_position: bool
    sites: tuple[Site, ...]
    """The sites that it is aligned with. A variable without any cannot be tested."""

    @cached_property
    def positions(self) -> list[Position]:
        return list(dict.fromkeys(site.position for site in self.sites))


@dataclass(frozen=True)
class Selector:
    name: str
    heads: tuple[Site, ...]
    query_reads: tuple[str, ...]
    """The variables that it reads from the query. `key_reads` has those from the key."""
    key_reads: tuple[str, ...]

    @property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(self.query_reads + self.key_reads))


@dataclass(frozen=True)
class CausalModel:
    program: Program
    variables: Mapping[str, Variable]
    """The steps that the output or a selector depends on, and any other that is aligned or names a position."""
    output_parents: tuple[str, ...]
    selectors: Mapping[str, Selector]
    locators: tuple[str, ...]
    """The steps that return the position of some site, as in 9.9@STEP."""
    ignored: tuple[str, ...] = ()
    """The steps that the model is claimed to ignore. They are no variables."""

    @property
    def aligned(self) -> list[Variable]:
        return [variable for variable in self.variables.values() if variable.sites]

    @property
    def position_only_steps(self) -> set[str]:
        """Return the steps that are there only to name positions: neither the output nor a selector depends on them."""
        read = [name for selector in self.selectors.values() for name in selector.reads]
        return self.variables.keys() - self.ancestors(
            [*self.output_parents, *read, *(each.name for each in self.aligned)]
        )

    def ancestors(self, parents: Sequence[str]) -> set[str]:
        """Return these variables and all that they depend on."""
        return _closure(parents, {name: variable.parents for name, variable in self.variables.items()})

    def sharing_sites(self, variable: Variable) -> list[Variable]:
        """List the unrelated variables at overlapping sites, which a patch of this variable would also change."""
        earlier = self.ancestors([variable.name])
        others = (other for other in self.aligned if other.name not in earlier)
        others = (other for other in others if variable.name not in self.ancestors(other.parents))
        return [other for other in others if any(_lies_in(site, variable.sites) for site in other.sites)]


def compile_model(
    context: ExperimentContext,
    program: Program,
    variables: Alignments,
    selectors: Alignments | None = None,
    other_sites: Sequence[Site] = (),
    named_positions: Collection[str] = (),
    ignored: Sequence[str] = (),
) -> CausalModel:
    """Compile the causal model, or raise if the hypothesis names something that does not exist.

    `other_sites`, such as a circuit's, may also use a step as their position. The dataset's position names take
    priority.
    """
    for name in (*variables, *ignored):
        program.require_step(name)
    steps = list(dict.fromkeys([*program.steps, *variables, *ignored]))
    sites = {name: tuple(resolve_sites(context, names)) for name, names in variables.items()}
    compiled = {name: _selector(context, program, name, heads, steps) for name, heads in (selectors or {}).items()}

    every_site = [*other_sites, *(site for of_step in sites.values() for site in of_step)]
    locators = tuple(name for name in named_anchors(every_site) if name in steps and name not in named_positions)

    parents = {step: tuple(program.steps_called_by(step, steps)) for step in steps}
    output_parents = tuple(program.steps_called_by("predict", steps))
    read_by_selectors = [name for selector in compiled.values() for name in selector.reads]
    used = _closure([*output_parents, *read_by_selectors, *variables, *locators], parents)
    for name in used.intersection(ignored):
        raise GlassboxError(
            "bad_program", f"The hypothesis uses {name}, so it cannot also say that the model ignores it. Choose one."
        )
    model_variables = {
        step: Variable(step, parents[step], step in program.token_steps, sites.get(step, ()))
        for step in steps
        if step in used
    }
    return CausalModel(program, model_variables, output_parents, compiled, locators, tuple(ignored))


def _selector(
    context: ExperimentContext, program: Program, name: str, names: Sequence[str] | str, steps: Sequence[str]
) -> Selector:
    program.require_selector(name)
    heads = []
    for site in resolve_sites(context, names):
        if not isinstance(site, Head) or site.position not in (None, -1):
            raise GlassboxError(
                "bad_site",
                f"Selector {name} cannot stand for '{site.name}'. Name a head, without a position or at end: "
                "any other position would tell it what the head must find out.",
            )
        heads += [single.at(site.position) for single in site.singles()]

    reads = {}
    for side in ("query", "key"):
        reads[side] = tuple(read for read in program.attributes_read_by(name, side) if read not in GIVEN_ATTRIBUTES)
        for read in reads[side]:
            if read not in steps:
                remedy = suggest(read, [*GIVEN_ATTRIBUTES, *steps])
                raise GlassboxError(
                    "bad_program", f"Selector {name} reads {side}.{read}, which is not a step. {remedy}"
                )
            if side == "key" and read not in program.token_steps:
                raise GlassboxError(
                    "bad_program",
                    f"Selector {name} reads key.{read}, but a key holds only steps that have a value at every "
                    f"position. Define {read}(tokens, prompt, position), or read query.{read}.",
                )
    return Selector(name, tuple(heads), reads["query"], reads["key"])


def _closure(start: Sequence[str], parents: Mapping[str, Sequence[str]]) -> set[str]:
    reached: set[str] = set()
    waiting = list(start)
    while waiting:
        name = waiting.pop()
        if name not in reached:
            reached.add(name)
            waiting += parents[name]
    return reached


def _lies_in(site: Site, others: Sequence[Site]) -> bool:
    """Return whether some sites cover part of another. A whole component covers its subspaces and its features."""
    covered = positions_by_single(others)
    parts = site.singles()
    if isinstance(site, Subspace | SaeFeature):
        parts.append(component(site.point))
    positions = {position for part in parts for position in covered.get(part, ())}
    return bool(positions) and (site.position is None or not positions.isdisjoint({None, site.position}))
