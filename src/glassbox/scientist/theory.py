"""The scientist's working hypothesis: a rule, the sites that carry its variables, and its selectors.

A *variable* is a value that the model must represent on the way to the output. It becomes a step of the program whether
or not it was located. One that was located both where it is computed and at the last token becomes two steps.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from glassbox.core.sites import Site
from glassbox.records.primitives import TableRecord
from glassbox.scientist.client import names as site_names
from glassbox.scientist.places import Places
from glassbox.scientist.rules.fits import Rule
from glassbox.scientist.rules.language import EARLIER_COPY, END, NEAREST, TOKEN, VALUE
from glassbox.scientist.rules.printing import body, definitions, function, step
from glassbox.scientist.rules.terms import Term
from glassbox.scientist.sequences import Sequences
from glassbox.scientist.sites import StepAlignment

_FOR_TEXT = re.compile(r"[\w.]+\.strip\(\)\.isdecimal\(\)\s+and |\.strip\(\)")


class Selector(NamedTuple):
    source: str
    heads: Sequence[Site]
    definitions: Sequence[str] = ()


@dataclass(frozen=True)
class Theory:
    rule: Rule
    places: Places
    alignments: Mapping[str, StepAlignment] = field(default_factory=dict)
    selectors: Mapping[str, Selector] = field(default_factory=dict)
    helpers: Sequence[Site] = ()
    """Sites that move the model as some step does, but were not aligned with it. They belong in the circuit."""
    table: TableRecord | None = None
    """If the rule looks tokens up, this is what the model has memorised of them."""
    sequences: Sequences | None = None

    @property
    def variables(self) -> list[Term]:
        """List the variables, each after those that it depends on."""
        return list(dict.fromkeys(_variables(self.rule.term, self.rule.is_copy)))

    @property
    def read_positions(self) -> list[int | str]:
        """List the places whose tokens the rule reads or matches. The others only help to find those."""
        parts = self.rule.term.parts()
        readers = [part for part in parts if part.result != "positions" and part.operation.takes == ("position",)]
        read = [part.arguments[0] for part in readers if part.result != "position" or part.operation == EARLIER_COPY]
        read += [part for part in parts if part.operation == EARLIER_COPY]
        return [position for position in map(self.places.of, read) if position is not None]

    def name_of(self, variable: Term) -> str:
        name = self.places.names.of(variable)
        return f"{name}_position" if variable.result == "position" else name

    def moved(self, variable: Term) -> str:
        """Name the second step of a variable, which is its copy at the last token."""
        return f"{self.name_of(variable)}_at_end"

    def aligned(self, name: str, alignment: StepAlignment) -> "Theory":
        return replace(self, alignments={**self.alignments, name: alignment})

    def unaligned(self, name: str) -> "Theory":
        return replace(
            self, alignments={other: alignment for other, alignment in self.alignments.items() if other != name}
        )

    @property
    def aligned_sites(self) -> dict[str, list[str]]:
        return {name: site_names(alignment.sites) for name, alignment in self.alignments.items()}

    @property
    def selector_heads(self) -> dict[str, list[str]]:
        return {name: site_names(selector.heads) for name, selector in self.selectors.items()}

    def with_steps(self, term: Term, also: str = "") -> Term:
        """Mark the steps in part of the rule.

        A moved variable or the output is a step if it is aligned or is `also`.
        """

        def marked(variable: Term, rebuilt: Term) -> Term:
            about = self.places.names.about(variable)
            first = step(self.name_of(variable), f"{about[0].upper()}{about[1:]}.", rebuilt)
            if self.moved(variable) in (*self.alignments, also):
                return step(self.moved(variable), "Attention brings that value to the last token.", first)
            return first

        steps = self.variables
        if self.name_of(self.rule.term) in (*self.alignments, also):
            steps.append(self.rule.term)
        return term.replaced({variable: partial(marked, variable) for variable in steps})

    @property
    def in_words(self) -> str:
        """Tell the rule in a few sentences, which the report opens with."""
        names, rule = self.places.names, self.rule
        variables = [variable for variable in self.variables if variable != rule.term]

        def about(term: Term, is_defined: bool = False) -> str:
            if term in variables and not is_defined:
                return "that" if len(variables) == 1 else self.name_of(term)
            return term.operation.about.format(*map(about, term.arguments))

        found = [about(variable, is_defined=True) for variable in variables]
        if len(variables) > 1:
            found = [f"{text} ({self.name_of(each)})" for text, each in zip(found, variables, strict=True)]
        sentences = [f"Find {'; and '.join(found)}."] if found else []
        sentences.append(f"Answer with {about(rule.term)}.".replace("that is not that", "other than that one"))
        if rule.opening:
            token, term = rule.opening
            sentences.append(f"If the last token is {token!r}, answer with {names.about(term)} instead.")
        sentences += dict.fromkeys(part.operation.caveat for part in rule.term.parts() if part.operation.caveat)
        return " ".join(sentences)

    def draft(self, sites: Sequence[Site], step: str) -> str:
        """Write the program for a search for one step's sites."""
        return replace(self, alignments={}).source(sites, also=step)

    def source(self, sites: Sequence[Site] = (), also: str = "") -> str:
        """Write the program, with a function for each position that its alignments or these other sites use."""
        names, rule = self.places.names, self.rule
        term = self.with_steps(rule.term, also)
        functions = []
        for part in term.parts():
            if part.operation.is_step:
                name = part.operation.name
                functions.append(function(name, part.operation.about, body(part.arguments[0], names)))

        lines, terms = body(term, names), [term]
        if rule.opening:
            token, first = rule.opening
            lines, terms = [f"if tokens[-1] == {token!r}:", *_indented(body(first, names)), *lines], [term, first]
        functions.append(function("predict", self.in_words, lines))

        located = self.places.located(
            [*sites, *(site for alignment in self.alignments.values() for site in alignment.sites)]
        )
        needed = definitions([*terms, *located])
        needed += [each for selector in self.selectors.values() for each in selector.definitions]
        functions += [selector.source for selector in self.selectors.values()]
        blocks = [*dict.fromkeys(needed), *functions, *map(self.places.locator, located)]
        source = "\n\n\n".join(blocks) + "\n"
        # Where a token's text is its id, it has no spaces and is always a number.
        return source if self.places.has_text else _FOR_TEXT.sub("", source)


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _variables(term: Term, is_copied: bool = False, is_inside: bool = False) -> Iterator[Term]:
    """A chain of functions of one value is one variable: its last link that loses anything.

    The token that is copied to the output is none, and nor is the last token, which is the query's own.
    """
    operation = term.operation
    is_value = term.result in ("token", "number", "truth") and not operation.keeps_all
    is_read = operation in (TOKEN, VALUE)
    is_variable = operation == EARLIER_COPY or (is_value and not is_inside)
    if is_read and (is_copied or term.arguments == (END,)):
        is_variable = False
    is_link = len(term.arguments) == 1 and term.arguments[0].result in ("token", "number")
    for argument in term.arguments:
        yield from _variables(argument, is_copied and operation.keeps_all, is_link and (is_value or is_inside))
    if operation == NEAREST and term.arguments[1].arguments:
        yield term.arguments[1]  # One head must pass that position on to another.
    if is_variable:
        yield term


def home_of(variable: Term) -> Term:
    """Return the position at which a variable can first be computed. That is the last, if it reads several."""
    if len(variable.arguments) != 1 or variable.arguments[0].result == "positions":
        return END
    (argument,) = variable.arguments
    if argument.result != "position":
        return home_of(argument)
    return argument if variable.operation in (TOKEN, VALUE, EARLIER_COPY) else END
