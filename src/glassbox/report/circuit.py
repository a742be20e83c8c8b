"""What the records say of a circuit's shape: where each site acts, and which paths join them. Draws nothing."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from glassbox.core.schema import Json
from glassbox.notebook.claims import spelled

ANYWHERE, OUTPUT = "any", "logits"
_INTERVENTIONS = ("attribution_patching", "activation_patching", "ablation")
_MOST_SITES = 80
_CONCENTRATED = 0.3
"""A site acts at a position that holds this share of its effect at all of them."""
_NOTABLE = 0.02
_WRITES = 0.05
"""Of the logit difference."""


@dataclass(frozen=True)
class Node:
    name: str
    position: str
    share: float | None
    """What the circuit loses without it."""
    evidence: str


@dataclass(frozen=True)
class Paths:
    """From some senders, each with its effect, to one input of all the receivers together."""

    senders: dict[str, float]
    receivers: tuple[str, ...]
    reads: str
    evidence: str
    measure: str = "share"


@dataclass(frozen=True)
class Circuit:
    nodes: list[Node]
    paths: list[Paths]
    positions: dict[str, str]
    """In the order of the prompts, each with an example of its token."""
    left_out: int


def circuit_of(attempt: Json, records: Iterable[Json]) -> Circuit:
    alike = [
        r for r in records if "primitive" in r and (r["dataset"], r["model"]) == (attempt["dataset"], attempt["model"])
    ]
    shares = {site: estimate["value"] for site, estimate in (attempt["members"] or {}).items()}
    sites = sorted(attempt["circuit"], key=lambda site: -abs(shares.get(site, 0)))[:_MOST_SITES]
    placed = _placed_effects(alike)
    nodes: dict[str, Node] = {}
    for site in sites:
        stem, _, position = site.partition("@")
        for name in map(_component, stem.split("->")):
            where, evidence = (position, attempt["id"]) if position else _acts_at(name, placed, attempt["id"])
            key = name if nodes.get(name, Node(name, where, None, "")).position == where else f"{name}@{where}"
            nodes.setdefault(key, Node(key, where, None if "->" in stem else shares.get(site), evidence))
    edges = [_edge(site, shares.get(site, 0), attempt["id"]) for site in sites if "->" in site]
    paths = [
        Paths(senders, receivers, each.reads, each.evidence, each.measure)
        for each in edges or _measured_paths(alike)
        if (senders := {name: effect for name, effect in each.senders.items() if name in nodes})
        and (receivers := tuple(name for name in each.receivers if name in nodes or name == OUTPUT))
    ]
    if any(OUTPUT in each.receivers for each in paths):
        nodes[OUTPUT] = Node(OUTPUT, "end", None, attempt["id"])
    positions = _in_order({node.position for node in nodes.values()}, attempt["examples"], alike)
    return Circuit(list(nodes.values()), paths, positions, len(attempt["circuit"]) - len(sites))


def described(node: Node) -> str:
    lost = "" if node.share is None else f": the circuit loses {spelled(node.share)} without it"
    return f"{node.name.partition('@')[0]} at {node.position}{lost} ({node.evidence})"


def _component(name: str) -> str:
    return re.sub(r"\.([qkv]|in)$", "", name.partition("@")[0].strip())


def _placed_effects(records: Sequence[Json]) -> dict[str, tuple[Counter[str], str]]:
    """For each site, the size of its effects by position, and the first experiment that measured them."""
    found: dict[str, tuple[Counter[str], str]] = {}
    for record in (each for each in records if each["primitive"] in _INTERVENTIONS):
        for site, effect in record["effects"].items():
            stem, _, position = site.partition("@")
            if position:
                found.setdefault(stem, (Counter(), record["id"]))[0][position] += abs(effect)
    return found


def _acts_at(name: str, placed: dict[str, tuple[Counter[str], str]], otherwise: str) -> tuple[str, str]:
    sizes, evidence = placed.get(name, (Counter(), otherwise))
    if len(sizes) < 2:  # One position that was tried says nothing of the others.
        return ANYWHERE, otherwise
    ((position, size),) = sizes.most_common(1)
    return position if size > _CONCENTRATED * sizes.total() else ANYWHERE, evidence


def _edge(site: str, effect: float, evidence: str) -> Paths:
    sender, receiver = site.partition("@")[0].split("->")
    return Paths({_component(sender): effect}, (_component(receiver),), _input([receiver]), evidence)


def _input(receivers: Sequence[str]) -> str:
    return "".join(sorted({found[1] for name in receivers if (found := re.search(r"\.([qkv])(@|$)", name))}))


def _measured_paths(records: Sequence[Json]) -> Iterator[Paths]:
    for record in records:
        if record["primitive"] == "path_patching":
            asked = record["params"].get("receivers", OUTPUT)
            asked = [asked] if isinstance(asked, str) else asked
            senders = {_component(site): x for site, x in record["effects"].items() if abs(x) >= _NOTABLE}
            yield Paths(senders, tuple(dict.fromkeys(map(_component, asked))), _input(asked), record["id"])
    for record in [r for r in records if r["primitive"] == "logit_attribution" and not r["params"].get("held")][:1]:
        least = _WRITES * abs(record["summary"]["total"])
        senders = {_component(site): x for site, x in record["effects"].items() if abs(x) >= least}
        yield Paths(senders, (OUTPUT,), "", record["id"], "direct effect")


def _in_order(positions: set[str], examples: Sequence[Json], records: Sequence[Json]) -> dict[str, str]:
    def index(position: str, length: int, named: Json) -> int:
        if re.fullmatch(r"-?\d+", position):
            return int(position) % length
        name, *offset = re.split(r"(?=[+-])", position)
        return {"end": length - 1, **named}.get(name, -1) + sum(map(int, offset))

    def token(position: str) -> str:
        for rows in [each["per_row"] for each in records if each["primitive"] == "tokens"][:1]:
            at = index(position, len(rows["tokens"][0]), rows["positions"][0])
            return rows["tokens"][0][at] if 0 <= at < len(rows["tokens"][0]) else ""
        return ""

    mean = {p: fmean(index(p, len(row["prompt"]), row["positions"]) for row in examples) for p in sorted(positions)}
    return {position: token(position) for position in sorted(mean, key=mean.__getitem__)}
