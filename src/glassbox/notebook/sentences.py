"""Checks a scientist's sentences against the records that they cite.

A sentence is a subject of sites and some clauses, each of which ends with its citation:

    Heads 9.9, 9.6 attend from end to IO (e14), and write the answer (e7).

A sentence is *unsupported* if a site was not tested in the cited experiment or did not have that effect, or if a path
runs backwards. It is *checked* if every clause is a known kind of claim that holds. Anything else is *unchecked*.

A sentence that the notebook holds as a `Statement` is checked from that data. Any other is parsed.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, NamedTuple

from glassbox.core.architecture import Architecture, HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.site_names import parse_position, parse_sites
from glassbox.core.sites import Position, Site, component, is_later, position_name
from glassbox.notebook.claim_checks import CHECKS, OWNERS, Cited
from glassbox.notebook.claim_parser import parse_claim
from glassbox.notebook.investigation import Investigation
from glassbox.records.claims import EVERY_TOKEN, Claim
from glassbox.records.entries import DatasetEntry, NoteEntry
from glassbox.records.primitives import PathPatchingRecord

_CITATION = re.compile(r"\(([ev]\d+(?:,\s*[ev]\d+)*)\)")
_AT = r"(?:@-?\w+(?:[+-]\d+)?)?"
_SITE = re.compile(
    rf"(?<![\w.])(?:(?P<bare>\d+\.\d+)(?:\.[qkv])?|L\d+H\d+|(?:mlp|attn|resid)\d+(?:\.\d+|\.in|:\w+(?:\.\d+)?)?){_AT}"
    r"(?!\.?\w|%)"
)
_AFTER_THE_WORD_HEAD = re.compile(r"\bheads?:?\s+(?:[\d.]+(?:@\S+?)?(?:,\s*|,?\s+(?:and|or)\s+))*$", re.IGNORECASE)
_UNIT = re.compile(r"\s+(?:of|logits?|nats?|times|percent)\b")
_JOINT = re.compile(r"[\s,]*(?:and |but )?")
_ROLE = re.compile(
    r"[\s,]*(?:and |but )?(?:(?:[\w-]+ ){0,3}?(?:[Hh]eads?|MLPs?|[Nn]eurons?|[Ss]ites?))?(?:[\s,]|and\b)*"
)
"""A checked clause may have these words beside its sites, before its verb. A role's name is the scientist's own."""


@dataclass(frozen=True)
class Sentence:
    text: str
    cites: list[str]
    status: Literal["checked", "unsupported", "unchecked"]
    problems: list[str]
    subjects: Sequence[Site] = ()
    role: str = ""
    """The name that a checked sentence gives its subjects."""
    position: str | None = None
    """Where a checked sentence says that its subjects act."""


class Passage(NamedTuple):
    text: str
    step: str | None = None
    """The passage stands in this function of a program."""
    cites: Sequence[str] = ()
    """These serve wherever a clause cites nothing itself."""


@dataclass(frozen=True)
class _Clause:
    cites: Sequence[str]
    subjects: list[Site]
    others: list[Site]
    claim: Claim | None
    is_whole: bool
    """Whether the clause says nothing beyond its claim."""
    unknown: Sequence[str] = ()
    """Names that look like sites but do not exist in the model."""


class SentenceChecker:
    def __init__(self, investigation: Investigation) -> None:
        self._investigation = investigation
        self._entries = {entry.id: entry for entry in investigation.results()}
        self._models = investigation.models()
        self._cited: dict[str, Cited] = {}
        statements = (each for note in investigation.entries(NoteEntry) for each in note.statements or ())
        self._statements = {each.text: each for each in statements if all(c.kind in CHECKS for c in each.claims)}

    def check(self, passages: Sequence[Passage]) -> list[list[Sentence]]:
        """Check each passage's sentences. They are read together, since one may say where another's receivers act."""
        parsed = [[(text, self._clauses(text, passage)) for text in _sentences(passage.text)] for passage in passages]
        positions = _stated_positions([clause for of_one in parsed for _, clauses in of_one for clause in clauses])
        return [[self._judged(text, clauses, positions) for text, clauses in of_passage] for of_passage in parsed]

    def problems(self, text: str, cites: Sequence[str]) -> list[str]:
        """List what the cited records do not support of a note."""
        (sentences,) = self.check([Passage(text, cites=cites)])
        return list(dict.fromkeys(problem for sentence in sentences for problem in sentence.problems))

    def makes_claims(self, text: str) -> bool:
        """Return whether a text cites an experiment or names a site."""
        return bool(_CITATION.search(text) or self._sites_in(text, ()))

    def _judged(self, text: str, clauses: Sequence[_Clause], positions: Mapping[Site, Position]) -> Sentence:
        problems = [problem for clause in clauses for problem in self._problems(clause, positions)]
        cites = [id for id in dict.fromkeys(id for clause in clauses for id in clause.cites) if id in self._entries]
        if problems:
            return Sentence(text, cites, "unsupported", list(dict.fromkeys(problems)))
        is_checked = bool(clauses) and all(clause.is_whole and clause.subjects and clause.cites for clause in clauses)
        if not is_checked:
            return Sentence(text, cites, "unchecked", [])
        role = re.match(r"(?:The )?([A-Za-z][\w -]*?(?:[Hh]eads?|MLPs?|[Nn]eurons?)|MLPs?) (?:L?\d|mlp)", text)
        name = self._statements[text].name if text in self._statements else role[1] if role else ""
        position = next((each.claim.position for each in clauses if each.claim and each.claim.position), None)
        return Sentence(text, cites, "checked", [], clauses[0].subjects, name, position)

    def _problems(self, clause: _Clause, positions: Mapping[Site, Position]) -> Iterator[str]:
        yield from (
            f"{id} is not an experiment of this investigation" for id in clause.cites if id not in self._entries
        )
        yield from (f"{name} is not a site of this model" for name in clause.unknown)
        records = {id: self._record(id) for id in clause.cites if id in self._entries}
        if clause.claim and clause.claim.kind == "feeds":
            yield from self._backward_paths(clause, list(records.values()), positions)
        if not records:
            return
        for site in [*clause.subjects, *clause.others]:
            if not any(cited.has_tested(site) for cited in records.values()):
                yield f"{site.name} was not tested in {', '.join(records)}"
            elif clause.claim and site in clause.subjects:
                lacks = {id: CHECKS[clause.claim.kind](cited, site, clause.claim) for id, cited in records.items()}
                if all(lacks.values()):
                    yield f"for {site.name}, " + " and ".join(f"{id} {lack}" for id, lack in lacks.items())

    def _backward_paths(
        self, clause: _Clause, records: Sequence[Cited], positions: Mapping[Site, Position]
    ) -> Iterator[str]:
        patched = []
        for cited in records:
            if isinstance(cited.record, PathPatchingRecord):
                patched += cited.parsed(cited.record.receivers)
        receivers = clause.others or patched
        for sender in clause.subjects if receivers else ():
            later = [site for site in receivers if _comes_before(sender, site)]
            if not later or (clause.others and later != receivers):
                yield f"the path from {sender.name} runs backwards in layer"
                continue
            start = positions.get(_part(sender))
            ends = [positions.get(_part(receiver)) for receiver in later]
            datasets = [cited.record.dataset for cited in records]
            if start is not None and datasets and all(self._is_later(datasets[0], start, end) for end in ends):
                yield f"the path from {sender.stem} at {position_name(start)} runs backwards in position"

    def _is_later(self, dataset: str, one: int | str, other: Position) -> bool:
        """Return whether one position comes after another in most of a dataset's working rows."""
        if other is None:
            return False
        entry = next(entry for entry in self._investigation.entries(DatasetEntry) if entry.name == dataset)
        stored = self._investigation.stored_json(entry)
        rows = [(row.get("positions", {}), len(row["prompt"])) for row in stored["working"] or stored["sealed"]]
        return is_later(one, other, rows)

    def _clauses(self, sentence: str, passage: Passage) -> list[_Clause]:
        if statement := self._statements.get(sentence):
            return [self._stated(claim, claim.only or statement.sites) for claim in statement.claims]
        *cited_parts, rest = _CITATION.split(sentence.rstrip("."))
        parts = [(text, re.split(r",\s*", ids)) for text, ids in zip(cited_parts[::2], cited_parts[1::2], strict=True)]
        if rest.strip(" ,;:"):
            parts.append((rest, list(passage.cites)))
        clauses: list[_Clause] = []
        for text, cites in parts:
            clauses.append(self._clause(text.rstrip(), cites, passage.step, clauses))
        return clauses

    def _stated(self, claim: Claim, names: Sequence[str]) -> _Clause:
        architecture = self._architecture(claim.cites)
        sites, unknown = [], []
        for name in names:
            try:
                sites += parse_sites(name, architecture)
            except GlassboxError:
                unknown.append(name)
        return _Clause(claim.cites, sites, [], claim, True, unknown)

    def _architecture(self, cites: Sequence[str]) -> Architecture:
        known = next((id for id in cites if id in self._entries), None)
        return self._record(known).architecture if known else self._investigation.model().architecture

    def _clause(self, text: str, cites: Sequence[str], step: str | None, earlier: Sequence[_Clause]) -> _Clause:
        found = self._sites_in(text, cites)
        sites = {span: site for span, site in found.items() if site}
        unknown = [text[slice(*span)] for span in found if span not in sites]
        parsed = parse_claim(text, step)
        if not parsed:
            return _Clause(cites, list(sites.values()), [], None, False, unknown)
        verb = parsed.verb
        before = [site for span, site in sites.items() if span[0] < verb.start()]
        after = [site for span, site in sites.items() if span[0] > verb.start()]
        if not before and (verb[0].lower() == "carried by" or ": " in text[verb.end() :]):
            before, after = after, []

        opening = text[: verb.start()]
        for start, stop in sorted(sites, reverse=True):
            opening = opening[:start] + opening[stop:]
        # A clause without a subject takes the sentence's, unless another has come between.
        if not before and earlier and _JOINT.fullmatch(opening) and earlier[-1].subjects == earlier[0].subjects:
            before = earlier[0].subjects
        is_whole = parsed.is_complete and bool(_ROLE.fullmatch(opening))
        return _Clause(cites, before, after, parsed.claim, is_whole, unknown)

    def _sites_in(self, text: str, cites: Sequence[str]) -> dict[tuple[int, int], Site | None]:
        """Find the sites in a text, with None for one that the model lacks.

        A bare number is a head behind that word, or if a cited record names it.
        """
        records = [self._record(id) for id in cites if id in self._entries]
        architecture = self._architecture(cites)
        named = {name.partition("@")[0] for cited in records for name in cited.record.named}
        sites: dict[tuple[int, int], Site | None] = {}
        for match in _SITE.finditer(text):
            is_marked = match["bare"] != match[0] or _AFTER_THE_WORD_HEAD.search(text[: match.start()])
            is_known = match[0] in named and not _UNIT.match(text, match.end()) and text[match.start() - 1] != "("
            if is_marked or is_known:
                try:
                    (sites[match.span()],) = parse_sites(match[0], architecture)
                except GlassboxError:
                    sites[match.span()] = None
        return sites

    def _record(self, id: str) -> Cited:
        if id not in self._cited:
            entry = self._entries[id]
            self._cited[id] = Cited(self._investigation.record(entry), self._models[entry.model].architecture)
        return self._cited[id]


def _sentences(text: str) -> list[str]:
    """Split prose into sentences. A list's numbers and bullets are left out."""
    items = re.split(r"\n\s*\n|(?:^|\n)\s*(?:\d+[.)]|[-*])\s+", text)
    return [each for item in items for each in re.split(r"(?<=[.!?]) (?=[A-Z])", " ".join(item.split())) if each]


def _stated_positions(clauses: Sequence[_Clause]) -> dict[Site, Position]:
    """Gather where each head or MLP is said to act."""
    positions: dict[Site, Position] = {}
    for clause in clauses:
        query = clause.claim.position if clause.claim else None
        for site in [*clause.subjects, *clause.others]:
            if site.position is not None:
                positions[_part(site)] = site.position
            elif query and query != EVERY_TOKEN and site in clause.subjects:
                with suppress(GlassboxError):
                    positions[_part(site)] = parse_position(query)
    return positions


def _part(site: Site) -> Site:
    """Return the head or MLP that a site is, or whose input it is."""
    kind = OWNERS.get(site.point.kind, site.point.kind)
    return component(HookPoint(kind, site.layer), site.units[0])


def _comes_before(sender: Site, receiver: Site) -> bool:
    return _part(sender).point.order < _part(receiver).point.order
