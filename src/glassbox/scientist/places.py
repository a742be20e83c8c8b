"""Names the positions that a rule computes, so that sites can use them in rows that have no named positions."""

import re
from collections.abc import Iterable, Sequence
from statistics import mean

from glassbox.core.schema import Json
from glassbox.core.sites import Position, Site, position_index
from glassbox.scientist.constants import MAJOR_EFFECT
from glassbox.scientist.observations import Observation, has_text
from glassbox.scientist.rules.language import AFTER_MATCH, AFTER_TWO_MATCHES, EARLIER_COPY, END
from glassbox.scientist.rules.printing import Names, body, definitions, function
from glassbox.scientist.rules.terms import Batch, Term

_OTHER_ENDS = {EARLIER_COPY: 1, AFTER_MATCH: -1, AFTER_TWO_MATCHES: -1}


class Places:
    """A place is a position of the rule that every working row has. The dataset's own name for it comes first."""

    def __init__(self, terms: Iterable[Term], working: Sequence[Observation]) -> None:
        batch = self._batch = Batch([row.tokens for row in working])
        self._templates = [(row.template, len(row.tokens)) for row in working]
        self.has_text = has_text(working)
        self._ends = tuple(batch.ends.tolist())
        self._named = {
            name: tuple(row.names[name] for row in working)
            for name in working[0].names
            if all(name in row.names for row in working)
        }
        edited = [row for row in working if row.matters]
        self._importance = [
            name
            for name in self._named
            if sum(row.names[name] in row.matters for row in edited) >= MAJOR_EFFECT * len(edited)
        ]
        self.indices: dict[Term, tuple[int, ...]] = {}
        for part in (part for term in (END, *terms) for part in term.parts() if part.result == "position"):
            if (batch.values(part) >= 0).all():
                self.indices[part] = tuple(batch.values(part).tolist())
        name_of = {indices: name for name, indices in reversed(self._named.items())}
        movable = [term for term in self.indices if term != END]
        given = {term: name_of[self.indices[term]] for term in movable if self.indices[term] in name_of}
        self.names = Names(given, taken={name for row in working for name in row.names})

    def of(self, term: Term) -> int | str | None:
        """Return what a site's position is called, or None if some row lacks it."""
        if term not in self.indices:
            return None
        if self.indices[term] == self._ends:
            return -1
        if term in self.names.given:
            return self.names.given[term]
        return self.names.of(term) if term.operation.index is None else term.operation.index

    def count_values(self, term: Term) -> int:
        """Count a term's values on the working rows. One that needs the model has none here."""
        return len(set(self._batch.plain(term))) if all(part.operation.compute for part in term.parts()) else 0

    @property
    def move_within_templates(self) -> bool:
        """Return whether a place differs between like rows.

        If none does, a head's mean pattern is all there is to say.
        """
        varieties = (set(zip(self._templates, indices, strict=True)) for indices in self.indices.values())
        return any(len(variety) > len(set(self._templates)) for variety in varieties)

    def positions(self) -> list[int | str]:
        """List the places, the named positions whose tokens matter, and the other end of each match, each once."""
        by_indices: dict[tuple[int, ...], int | str] = {}
        for term, indices in self.indices.items():
            by_indices.setdefault(indices, self.of(term) or 0)
        for name in self._importance:
            by_indices.setdefault(self._named[name], name)
        for term, indices in self.indices.items():
            offset = _OTHER_ENDS.get(term.operation)
            if offset and isinstance(self.of(term), str):
                by_indices.setdefault(tuple(index + offset for index in indices), f"{self.of(term)}{offset:+}")
        return list(by_indices.values())

    def mean_index(self, position: Position) -> float:
        """Return where a position stands, on average. Every position at once comes before any."""
        return -1 if position is None else mean(self._indices_of(position))

    def may_be_first(self, position: int | str) -> bool:
        return 0 in self._indices_of(position)

    def _indices_of(self, position: int | str) -> list[int]:
        named = self._named | {self.names.of(term): self.indices[term] for term in self._unnamed()}
        rows = (({name: named[name][row] for name in named}, end + 1) for row, end in enumerate(self._ends))
        return [position_index(position, *row) or 0 for row in rows]

    def located(self, sites: Iterable[Site]) -> list[Term]:
        """List the places of some sites that need a function."""
        wanted = {re.split("[+-]", str(site.position))[0] for site in sites}
        return [term for term in self._unnamed() if self.of(term) in wanted]

    def _unnamed(self) -> list[Term]:
        return [term for term in self.indices if isinstance(self.of(term), str) and term not in self.names.given]

    def locator(self, term: Term) -> str:
        return function(self.names.of(term), "This only says where some sites stand.", body(term, self.names))

    @property
    def program(self) -> Json:
        """Return the parameter by which an experiment knows the places, if it needs one."""
        terms = self._unnamed()
        blocks = [*definitions(terms), *map(self.locator, terms), function("predict", "", ['return ""'])]
        return {"locate": "\n\n".join(blocks)} if terms else {}
