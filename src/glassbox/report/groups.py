"""Sorts a circuit's sites into the groups that its diagram shows: by step, then by role, and the rest by kind."""

from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean

from glassbox.core.sites import Site
from glassbox.notebook.sentences import Sentence
from glassbox.records.claims import EVERY_TOKEN
from glassbox.report.case import Case
from glassbox.report.circuit import ANYWHERE, OUTPUT, Circuit, Node


@dataclass
class Group:
    title: str
    position: str
    key: str
    """This lights up the group, its step and its evidence."""
    status: str = ""
    """A step's group has the step's status."""
    nodes: list[Node] = field(default_factory=list)
    layers: list[float] = field(default_factory=list)
    cites: list[str] = field(default_factory=list)
    sentences: list[Sentence] = field(default_factory=list)

    @property
    def depth(self) -> float:
        return fmean(self.layers)


def groups_of(case: Case, circuit: Circuit) -> list[Group]:
    """Return the groups, from the earliest layer to the last."""
    steps = {name: set(case.parsed(result.needed)) for name, result in case.attempt.variables.items()}
    inner_paths = [paths for paths in circuit.paths if paths.receivers != [OUTPUT]]
    wired = {name for paths in inner_paths for name in (*paths.senders, *paths.receivers)}
    groups: dict[tuple[str, str], Group] = {}
    for node in circuit.nodes:
        if node.name == OUTPUT:
            continue
        site = next(iter(case.parsed(node.site)), None)
        sentence = _role_sentence(case, site, node.position) if site else None
        carried = [name for name, sites in steps.items() if site and any(_overlap(site, other) for other in sites)]
        if carried:
            title = f"step {', '.join(carried)}"
        elif sentence:
            title = _plural(sentence.role)
        else:
            title = site.plural if site else "sites"
            title += f" of layer {site.layer}" if site and node.name in wired else ""  # A wire needs two cards.
        if (title, node.position) not in groups:
            key = case.step_key(carried[0]) if carried else case.anchor(f"group-{len(groups) + 1}")
            status = case.attempt.variables[carried[0]].status if carried else ""
            cites = [*case.evidence_for(carried[0]), case.attempt.id] if carried else []
            groups[title, node.position] = Group(title, node.position, key, status, cites=cites)
        group = groups[title, node.position]
        group.nodes.append(node)
        group.layers.append(site.layer + site.point.order[1] / 12 if site else 0)
        if sentence:
            group.sentences.append(sentence)
            group.cites += [id for id in sentence.cites if id not in group.cites]

    for group in groups.values():
        roles = Counter(_plural(sentence.role) for sentence in group.sentences).most_common(1)
        if group.status and roles and 2 * roles[0][1] > len(group.nodes) and roles[0][0].split()[0] not in group.title:
            group.title += f": {roles[0][0]}"
        group.cites = group.cites or list(dict.fromkeys(node.evidence for node in group.nodes))
    return sorted(groups.values(), key=lambda group: group.depth)


def _overlap(one: Site, other: Site) -> bool:
    return one.at(None) == other.at(None) and (one.position == other.position or None in (one.position, other.position))


def _role_sentence(case: Case, site: Site, position: str) -> Sentence | None:
    """Return the checked sentence that gives a site its role. One that speaks of another position does not."""
    for _, sentence in case.sentences:
        fits = sentence.position in (None, position, EVERY_TOKEN) or position == ANYWHERE
        is_of_site = any(subject.at(None) == site.at(None) for subject in sentence.subjects)
        if sentence.status == "checked" and sentence.role and is_of_site and fits:
            return sentence
    return None


def _plural(role: str) -> str:
    return role if role.endswith("s") else f"{role}s"
