"""Derives a circuit's graph from the records: where each site acts, and which paths connect them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean
from typing import NamedTuple

from glassbox.core.architecture import QKV, Architecture
from glassbox.core.errors import GlassboxError
from glassbox.core.site_names import parse_position, parse_sites, without_input
from glassbox.core.text import format_number
from glassbox.data.rows import Example
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.primitives import (
    AblationRecord,
    ActivationPatchingRecord,
    AttributionPatchingRecord,
    LogitAttributionRecord,
    PathPatchingRecord,
    TokensRecord,
)
from glassbox.records.verification import VerificationRecord

ANYWHERE = "any"
OUTPUT = "logits"
_MAX_SITES = 80
_CONCENTRATED = 0.3
"""A site acts at a position that holds this share of its effect at all that were tried."""
_NOTABLE = 0.02
_WRITES = 0.05
"""A site is joined to the logits if it writes this share of the logit difference."""

UsualName = Callable[[str], str]
"""A site in its usual spelling, without its position."""


@dataclass(frozen=True)
class Node:
    name: str
    site: str
    """How the attempt spells it, without the other end of an edge."""
    position: str
    share: float | None
    """The circuit loses this much faithfulness without it."""
    about: str
    evidence: str
    opposes: bool = False
    """It writes against the answer."""


@dataclass(frozen=True)
class Paths:
    """These lead from some senders, each with its effect if that is known, to all of the inputs together."""

    senders: dict[str, float | None]
    inputs: tuple[str, ...]
    evidence: str
    measure: str = "share"

    @property
    def receivers(self) -> list[str]:
        return list(dict.fromkeys(map(without_input, self.inputs)))

    @property
    def reads(self) -> str:
        """Return the letters of the heads' inputs that the paths reach, as "kq"."""
        return "".join(sorted({name.rpartition(".")[2] for name in self.inputs}.intersection(QKV)))


@dataclass(frozen=True)
class Circuit:
    nodes: list[Node]
    paths: list[Paths]
    positions: dict[str, str]
    """These stand in the order of the prompts, each with an example of its token."""
    left_out: int


class _Location(NamedTuple):
    position: str
    evidence: str


def circuit_of(
    attempt: VerificationRecord, experiments: Sequence[ExperimentRecord], architecture: Architecture
) -> Circuit:
    """Return an attempt's circuit. Only experiments on the same dataset and model say anything of it."""
    experiments = [other for other in experiments if (other.dataset, other.model) == (attempt.dataset, attempt.model)]
    usual = cache(partial(_usual_name, architecture))
    shares = {site: estimate.value for site, estimate in (attempt.members or {}).items()}
    sites = sorted(attempt.circuit, key=lambda site: -abs(shares.get(site, 0)))[:_MAX_SITES]
    carriers = [
        site for step in attempt.variables.values() for site in step.needed if not _is_in(site, attempt.circuit)
    ]
    locations = _locations(experiments, usual)

    nodes: dict[str, Node] = {}
    edges = []
    for site in dict.fromkeys([*sites, *carriers[:_MAX_SITES]]):
        stem, _, position = site.partition("@")
        share = shares.get(site)
        ends = list(map(usual, stem.split("->")))
        if len(ends) > 1:
            edges.append(Paths({ends[0]: share}, (ends[1],), attempt.id))
            share = None
        for name in map(without_input, ends):
            stated = _Location(position or ANYWHERE, attempt.id)
            location = stated if position else locations.get(name, stated)
            about = f"{name} at {location.position} ({location.evidence})"
            if share is not None:
                about += f". The circuit loses {format_number(share)} without it ({attempt.id})"
            if site in carriers:
                about += ". It is a site of a step, and not of the circuit"
            spelled = f"{name}@{position}" if position else name
            _add_node(nodes, Node(name, spelled, location.position, share, about, location.evidence))

    paths = _between(nodes, edges or list(_measured_paths(experiments, usual)))
    if any(OUTPUT in path.receivers for path in paths):
        nodes[OUTPUT] = Node(OUTPUT, OUTPUT, "end", None, "The logits", attempt.id)
    for path in (path for path in paths if path.receivers == [OUTPUT]):
        nodes |= {name: replace(nodes[name], opposes=(effect or 0) < 0) for name, effect in path.senders.items()}
    positions = _in_order({node.position for node in nodes.values()}, attempt, experiments)
    return Circuit(list(nodes.values()), paths, positions, len(attempt.circuit) - len(sites))


def _is_in(site: str, circuit: Sequence[str]) -> bool:
    """Return whether the circuit has a step's site, there or at every position, or at any if the step's is at all."""
    stem, _, position = site.partition("@")
    return site in circuit or stem in circuit or (not position and any(each.startswith(f"{stem}@") for each in circuit))


def _add_node(nodes: dict[str, Node], node: Node) -> None:
    """Add a site's node. One that is already there at another position gets a second."""
    if node.name in nodes and nodes[node.name].position != node.position:
        node = replace(node, name=f"{node.name}@{node.position}")
    nodes.setdefault(node.name, node)


def _between(nodes: dict[str, Node], paths: list[Paths]) -> list[Paths]:
    """Keep the paths between the nodes. A path's number is of all its receivers, so it is kept only if they all are."""
    kept = []
    for path in paths:
        senders = {name: effect for name, effect in path.senders.items() if name in nodes}
        if senders and set(path.receivers) <= {*nodes, OUTPUT}:
            kept.append(replace(path, senders=senders))
    return kept


def _usual_name(architecture: Architecture, name: str) -> str:
    stem = name.partition("@")[0].strip()
    try:
        singles = [single for site in parse_sites(stem, architecture) for single in site.singles()]
    except GlassboxError:  # Some effects are of no site, as the biases' are.
        return stem
    return singles[0].name if len(singles) == 1 and stem not in ("embed", OUTPUT) else stem


def _locations(experiments: Sequence[ExperimentRecord], usual: UsualName) -> dict[str, _Location]:
    """Return the position of each site that has one, and the experiment in which its effect there was largest."""
    effects: dict[str, dict[str, list[tuple[float, str]]]] = defaultdict(lambda: defaultdict(list))
    for experiment in experiments:
        if isinstance(experiment, AblationRecord):
            scale = abs(experiment.summary.clean) or 1  # Its effects are in the metric's units, and not shares.
        elif isinstance(experiment, ActivationPatchingRecord | AttributionPatchingRecord):
            scale = 1
        else:
            continue
        for site, effect in experiment.effects.items():
            stem, _, position = site.partition("@")
            if position:
                effects[usual(stem)][position].append((abs(effect) / scale, experiment.id))

    locations = {}
    for name, by_position in effects.items():
        totals = {position: sum(size for size, _ in measured) for position, measured in by_position.items()}
        best = max(totals, key=totals.__getitem__)
        largest, evidence = max(by_position[best])
        # One position that was tried says nothing of the others.
        if len(totals) > 1 and largest >= _NOTABLE / 2 and totals[best] > _CONCENTRATED * sum(totals.values()):
            locations[name] = _Location(best, evidence)
    return locations


def _measured_paths(experiments: Sequence[ExperimentRecord], usual: UsualName) -> Iterator[Paths]:
    def senders(experiment: ExperimentRecord, least: float) -> dict[str, float | None]:
        return {usual(site): effect for site, effect in experiment.effects.items() if abs(effect) >= least}

    of_whole_model = [experiment for experiment in experiments if not experiment.held]
    for experiment in of_whole_model:
        if isinstance(experiment, PathPatchingRecord):
            yield Paths(senders(experiment, _NOTABLE), tuple(map(usual, experiment.receivers)), experiment.id)
    for experiment in of_whole_model:
        if isinstance(experiment, LogitAttributionRecord):
            writers = senders(experiment, _WRITES * abs(experiment.summary.total))
            yield Paths(writers, (OUTPUT,), experiment.id, "direct effect")
            break


def _in_order(
    positions: set[str], attempt: VerificationRecord, experiments: Sequence[ExperimentRecord]
) -> dict[str, str]:
    """Sort positions as they stand in the example, and give each its token there."""

    def index(position: str, row: Example) -> int:
        in_row = row.index(parse_position(position))
        return -1 if in_row is None else in_row

    walk = attempt.walkthrough
    if walk:
        row = attempt.examples[0].model_copy(update={"prompt": range(len(walk.tokens)), "positions": walk.positions})
        indices = {position: index(position, row) for position in sorted(positions)}
        return {
            at: walk.tokens[indices[at]] if indices[at] >= 0 else "" for at in sorted(indices, key=indices.__getitem__)
        }

    examples = attempt.examples
    ordered = sorted(sorted(positions), key=lambda position: fmean(index(position, row) for row in examples))
    tokens = dict.fromkeys(ordered, "")
    tokenized = next((experiment.per_row for experiment in experiments if isinstance(experiment, TokensRecord)), None)
    if tokenized:
        first = examples[0].model_copy(update={"prompt": tokenized.ids[0], "positions": tokenized.positions[0]})
        for position in ordered:
            if index(position, first) >= 0:
                tokens[position] = tokenized.tokens[0][index(position, first)]
    return tokens
