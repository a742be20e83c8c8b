"""What the records say of a circuit's shape: where each site acts, and which paths join them. Draws nothing."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean

from pydantic import TypeAdapter

from glassbox.core.architecture import Architecture
from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.core.spelling import parse_position, parse_sites
from glassbox.data.rows import Example
from glassbox.notebook.claims import spelled

ANYWHERE, OUTPUT = "any", "logits"
_MOST_SITES = 80
_CONCENTRATED = 0.3
"""A site acts at a position that holds this share of its effect at all that were tried."""
_NOTABLE = 0.02
_WRITES = 0.05
"""Of the logit difference."""
_INPUT = re.compile(r"\.([qkv]|in)$")

Namer = Callable[[str], str]
"""A site in its usual spelling, without its position."""


@dataclass(frozen=True)
class Node:
    name: str
    position: str
    share: float | None
    """What the circuit loses without it."""
    about: str
    evidence: str


@dataclass(frozen=True)
class Paths:
    """From some senders, each with its effect if that is known, to all of the inputs together."""

    senders: dict[str, float | None]
    inputs: tuple[str, ...]
    evidence: str
    measure: str = "share"

    @property
    def receivers(self) -> list[str]:
        return list(dict.fromkeys(map(_component, self.inputs)))

    @property
    def reads(self) -> str:
        return "".join(sorted({found[1] for name in self.inputs if (found := _INPUT.search(name))} - {"in"}))


@dataclass(frozen=True)
class Circuit:
    nodes: list[Node]
    paths: list[Paths]
    positions: dict[str, str]
    """In the order of the prompts, each with an example of its token."""
    left_out: int


def circuit_of(attempt: Json, records: Iterable[Json], shape: Json) -> Circuit:
    """`shape` is the model's stored architecture."""
    setting, id = (attempt["dataset"], attempt["model"]), attempt["id"]
    alike = [record for record in records if "primitive" in record and (record["dataset"], record["model"]) == setting]
    named = cache(partial(_usual, TypeAdapter(Architecture).validate_python(shape)))
    shares = {site: estimate["value"] for site, estimate in (attempt["members"] or {}).items()}
    sites = sorted(attempt["circuit"], key=lambda site: -abs(shares.get(site, 0)))[:_MOST_SITES]
    placed, edges = _placed(alike, named), []
    nodes: dict[str, Node] = {}
    for site in sites:
        (stem, _, position), share = site.partition("@"), shares.get(site)
        ends = list(map(named, stem.split("->")))
        if len(ends) > 1:
            edges.append(Paths({ends[0]: share}, (ends[1],), id))
            share = None
        for name in map(_component, ends):
            where, evidence = (position, id) if position else placed.get(name, (ANYWHERE, id))
            lost = "" if share is None else f". The circuit loses {spelled(share)} without it ({id})"
            key = name if name not in nodes or nodes[name].position == where else f"{name}@{where}"
            nodes.setdefault(key, Node(key, where, share, f"{name} at {where} ({evidence}){lost}", evidence))
    # A path's number is of all its receivers, so it is drawn only if they all are.
    paths = [
        replace(each, senders=senders)
        for each in edges or _measured_paths(alike, named)
        if (senders := {name: effect for name, effect in each.senders.items() if name in nodes})
        and set(each.receivers) <= {*nodes, OUTPUT}
    ]
    if any(OUTPUT in each.receivers for each in paths):
        nodes[OUTPUT] = Node(OUTPUT, "end", None, "The logits", id)
    positions = _in_order({node.position for node in nodes.values()}, attempt["examples"], alike)
    return Circuit(list(nodes.values()), paths, positions, len(attempt["circuit"]) - len(sites))


def _usual(architecture: Architecture, name: str) -> str:
    stem = name.partition("@")[0].strip()
    try:
        singles = [single for site in parse_sites(stem, architecture) for single in site.singles()]
    except GlassboxError:  # Some effects are of no site, as the biases'.
        return stem
    return singles[0].name if len(singles) == 1 and stem not in ("embed", OUTPUT) else stem


def _component(name: str) -> str:
    return _INPUT.sub("", name)


def _placed(records: Sequence[Json], named: Namer) -> dict[str, tuple[str, str]]:
    """The position of each site that has one, and the experiment in which its effect there was largest."""
    found: dict[str, dict[str, list[tuple[float, str]]]] = defaultdict(lambda: defaultdict(list))
    for record in (r for r in records if r["primitive"] in ("attribution_patching", "activation_patching", "ablation")):
        whole = abs(record["summary"]["clean"]) or 1 if record["primitive"] == "ablation" else 1
        for site, effect in record["effects"].items():
            if position := site.partition("@")[2]:
                found[named(site.partition("@")[0])][position].append((abs(effect) / whole, record["id"]))
    placed = {}
    for name, by_position in found.items():
        sizes = {position: sum(size for size, _ in own) for position, own in by_position.items()}
        largest, id = max(by_position[best := max(sizes, key=sizes.__getitem__)])
        # One position that was tried says nothing of the others.
        if len(sizes) > 1 and largest >= _NOTABLE / 2 and sizes[best] > _CONCENTRATED * sum(sizes.values()):
            placed[name] = best, id
    return placed


def _measured_paths(records: Sequence[Json], named: Namer) -> Iterator[Paths]:
    def senders(record: Json, least: float) -> dict[str, float | None]:
        return {named(site): effect for site, effect in record["effects"].items() if abs(effect) >= least}

    unheld = [record for record in records if not record["params"].get("held")]
    for record in (each for each in unheld if each["primitive"] == "path_patching"):
        asked = record["params"].get("receivers", OUTPUT)
        yield Paths(
            senders(record, _NOTABLE), tuple(map(named, [asked] if isinstance(asked, str) else asked)), record["id"]
        )
    for record in [each for each in unheld if each["primitive"] == "logit_attribution"][:1]:
        yield Paths(
            senders(record, _WRITES * abs(record["summary"]["total"])), (OUTPUT,), record["id"], "direct effect"
        )


def _in_order(positions: set[str], examples: Sequence[Json], records: Sequence[Json]) -> dict[str, str]:
    def index(position: str, row: Example) -> int:
        return -1 if (at := row.index(parse_position(position))) is None else at

    rows = [Example.model_validate(row) for row in examples]
    mean = {position: fmean(index(position, row) for row in rows) for position in sorted(positions)}
    tokens = dict.fromkeys(sorted(mean, key=mean.__getitem__), "")
    if shown := next((record["per_row"] for record in records if record["primitive"] == "tokens"), None):
        first = rows[0].model_copy(update={"prompt": shown["ids"][0], "positions": shown["positions"][0]})
        tokens |= {position: shown["tokens"][0][at] for position in tokens if (at := index(position, first)) >= 0}
    return tokens
