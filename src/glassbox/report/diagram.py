"""Draws a circuit as SVG: one card for each group of sites, with the layers running upwards.

A card has a row to itself, and is indented by its token's position. Wires run in lanes to the right of all the cards,
so none passes behind one.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from glassbox.core.text import format_number, printable
from glassbox.report.circuit import ANYWHERE, OUTPUT, Circuit, Node
from glassbox.report.groups import Group
from glassbox.report.page import template

# All sizes are in pixels.
_WIDE_CARD, _NARROW_CARD = 380, 290
_WIDEST_INDENT = 110
_INDENTS = 380
_HEADER = 44
_TITLE = 40
_LINE = 25
_GAP = 8
_LANE = 14
_CHARACTER = 7
_MAX_CHIPS = 30
_MAX_CITES = 4


@dataclass
class _Chip:
    label: str
    site: str = ""
    about: str = ""
    weight: float = 0
    opposes: bool = False
    x: float = 0
    y: float = 0

    @property
    def width(self) -> int:
        return 12 + _CHARACTER * len(self.label)


@dataclass(frozen=True)
class _Card:
    x: float
    y: float
    height: int
    title: str
    where: str
    key: str = ""
    status: str = ""
    cites: Sequence[str] = ()
    chips: Sequence[_Chip] = ()


@dataclass
class _Wire:
    keys: str
    route: str = ""
    label_at: tuple[float, float] = (0, 0)
    reads: set[str] = field(default_factory=set)
    effect: float = 0
    about: list[str] = field(default_factory=list)


def to_svg(circuit: Circuit, groups: Sequence[Group], is_narrow: bool = False) -> str:
    """A narrow diagram is for a phone. Its cards are not indented, and name their positions all the same."""
    width = _NARROW_CARD if is_narrow else _WIDE_CARD
    positions = [position for position in circuit.positions if any(group.position == position for group in groups)]
    indent = 0 if is_narrow else min(_WIDEST_INDENT, _INDENTS // max(1, len(positions) - 1))
    left = {position: 1 + indent * index for index, position in enumerate(positions)}
    top = 1 if is_narrow else _HEADER
    largest = max((abs(node.share or 0) for node in circuit.nodes), default=0) or 1

    cards: dict[int, _Card] = {}
    if any(node.name == OUTPUT for node in circuit.nodes):
        cards[len(groups)] = _Card(max(left.values(), default=1), top, _TITLE, "the answer", "the logits")
        top += _TITLE + _GAP
    for index, group in reversed(list(enumerate(groups))):
        chips = _chips(group.nodes, left[group.position], top, width, largest)
        height = int(chips[-1].y - top) + _LINE
        cards[index] = _Card(
            x=left[group.position],
            y=top,
            height=height,
            title=_cut(printable(group.title), width // _CHARACTER - 2),
            where=_where(group, circuit),
            key=group.key,
            status=group.status,
            cites=group.cites[:_MAX_CITES],
            chips=chips,
        )
        top += height + _GAP

    wires, right = _wires(circuit, groups, cards, width)
    return template("glassbox.report", "circuit.svg").render(
        width=right,
        height=top + (_LINE if circuit.left_out else 0),
        card_width=width,
        is_narrow=is_narrow,
        columns=[
            (left[position], *(_cut(printable(text), indent // _CHARACTER or 40) for text in (position, token.strip())))
            for position, token in circuit.positions.items()
            if position in left and not is_narrow
        ],
        cards=cards.values(),
        wires=wires,
        left_out=circuit.left_out,
    )


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _where(group: Group, circuit: Circuit) -> str:
    token = circuit.positions.get(group.position, "").strip()
    where = (
        "at any token" if group.position == ANYWHERE else f"at {group.position}" + (f" ({token[:12]})" if token else "")
    )
    return printable(_cut(f"{group.status}, {where}" if group.status else where, 30))


def _chips(nodes: Sequence[Node], left: float, top: float, width: int, largest: float) -> list[_Chip]:
    """Lay a group's sites out in lines. Of too many, the strongest are shown."""
    shown = sorted(nodes[:_MAX_CHIPS], key=lambda node: [int(number) for number in re.findall(r"\d+", node.name)])
    chips = [
        _Chip(
            label=("\u2212" if node.opposes else "") + printable(node.name.partition("@")[0][-28:]),
            site=node.site.partition("@")[0],
            about=printable(node.about),
            weight=max(0, node.share or 0) / largest,
            opposes=node.opposes,
        )
        for node in shown
    ]
    if len(nodes) > len(shown):
        chips.append(_Chip(f"and {len(nodes) - len(shown)} more"))
    x, y = left + _GAP, top + _TITLE
    for chip in chips:
        if x + chip.width > left + width - _GAP:
            x, y = left + _GAP, y + _LINE
        chip.x, chip.y = x, y
        x += chip.width + 5
    return chips


def _wires(circuit: Circuit, groups: Sequence[Group], cards: dict[int, _Card], width: int) -> tuple[list[_Wire], float]:
    """Return one wire for each two groups that a measured path joins, and the diagram's right edge."""
    group_of = {node.name: index for index, group in enumerate(groups) for node in group.nodes} | {OUTPUT: len(groups)}
    wires: dict[tuple[int, int], _Wire] = {}
    for paths in circuit.paths:
        for name, effect in paths.senders.items():
            measured = "" if effect is None else f": {paths.measure} {format_number(effect)}"
            for receiver in dict.fromkeys(group_of[each] for each in paths.receivers):
                if receiver != group_of[name]:
                    keys = " ".join(cards[end].key for end in (group_of[name], receiver))
                    wire = wires.setdefault((group_of[name], receiver), _Wire(keys))
                    wire.reads.update(paths.reads)
                    wire.effect += effect or 0
                    wire.about.append(printable(f"{name} into {', '.join(paths.inputs)}{measured} ({paths.evidence})"))

    senders_of = defaultdict(list)
    for sender, receiver in wires:
        senders_of[receiver].append(sender)
    edge = max(card.x for card in cards.values()) + width + _LANE
    lanes: list[set[int]] = []
    for receiver, senders in sorted(senders_of.items(), key=lambda item: item[0] - min(item[1])):
        rows = set(range(min(receiver, *senders), max(receiver, *senders) + 1))
        lane = next((number for number, taken in enumerate(lanes) if taken.isdisjoint(rows)), len(lanes))
        lanes[lane : lane + 1] = [rows | set().union(*lanes[lane : lane + 1])]
        for sender in senders:
            start, end, x = cards[sender], cards[receiver], edge + _LANE * lane + 4
            leaves, enters = start.y + 12, end.y + end.height - 12
            wires[sender, receiver].route = f"M{start.x + width} {leaves}H{x}V{enters}H{end.x + width + 7}"
            wires[sender, receiver].label_at = start.x + width + 4, leaves + 11
    return list(wires.values()), edge + _LANE * len(lanes)
