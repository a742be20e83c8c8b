"""Draws a circuit as SVG. The layers run upwards, and the token positions to the right."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from glassbox.core.text import format_number, printable
from glassbox.report.circuit import OUTPUT, Circuit, Node
from glassbox.report.page import template

Point = tuple[float, float]

# All sizes are in pixels.
_LEFT_MARGIN = 76
_FOOTER = 44
_LINE_HEIGHT = 25
_LEVEL_GAP = 19
_WIDEST_CELL = 360
_CHARACTER_WIDTH = 7


class _Level(NamedTuple):
    """A level is one row of the diagram."""

    order: int
    label: str


@dataclass(frozen=True)
class _Box:
    at: Point
    label: str
    width: int
    about: str
    evidence: str
    weight: float
    opposes: bool


@dataclass(frozen=True)
class _Wire:
    curve: str
    weight: float = 0
    opposes: bool = False
    about: str = ""


@dataclass(frozen=True)
class _Junction:
    at: Point
    receivers: list[Point]
    reads: str
    evidence: str


def to_svg(circuit: Circuit) -> str:
    sites = [node for node in circuit.nodes if node.name != OUTPUT] or circuit.nodes
    spacing = 18 + _CHARACTER_WIDTH * max(len(_label(node)) for node in sites)
    per_line = max(2, _WIDEST_CELL // spacing)
    cells: dict[tuple[_Level, str], list[Node]] = defaultdict(list)
    for node in sorted(circuit.nodes, key=lambda node: (len(node.name), node.name)):
        cells[_level(node.name), node.position].append(node)
    levels = sorted({level for level, _ in cells}, reverse=True)
    positions = list(circuit.positions)

    fullest_in_column = [max(len(cells[level, position]) for level in levels) for position in positions]
    fullest_in_row = [max(len(cells[level, position]) for position in positions) for level in levels]
    widths = [max(96, 28 + spacing * min(per_line, count)) for count in fullest_in_column]
    heights = [_LEVEL_GAP + _LINE_HEIGHT * math.ceil(count / per_line) for count in fullest_in_row]
    *lefts, right = accumulate(widths, initial=_LEFT_MARGIN)
    *tops, bottom = accumulate(heights, initial=0)

    centres: dict[str, Point] = {}
    for level, top in zip(levels, tops, strict=True):
        for position, left, width in zip(positions, lefts, widths, strict=True):
            cell = cells[level, position]
            for number, node in enumerate(cell):
                line, column = divmod(number, per_line)
                on_line = min(per_line, len(cell) - line * per_line)
                x = left + width / 2 + spacing * (column - (on_line - 1) / 2)
                y = top + (_LEVEL_GAP + _LINE_HEIGHT) / 2 + _LINE_HEIGHT * line
                centres[node.name] = x, y

    wires, junctions = _wires(circuit, centres)
    return template("glassbox.report", "circuit.svg").render(
        width=right,
        height=bottom + _FOOTER,
        floor=bottom,
        rows=[(top + height / 2, level.label) for level, top, height in zip(levels, tops, heights, strict=True)],
        columns=[
            (left, width, printable(position), printable(circuit.positions[position][:14]))
            for position, left, width in zip(positions, lefts, widths, strict=True)
        ],
        boxes=_boxes(circuit, centres, spacing),
        wires=wires,
        junctions=junctions,
        left_out=circuit.left_out,
    )


def _label(node: Node) -> str:
    return printable(node.name.partition("@")[0].rpartition(":")[2][-24:])


def _level(name: str) -> _Level:
    if name == OUTPUT:
        return _Level(2**31, "output")
    number = re.search(r"\d+", name)
    if name.startswith("freq") or not number:
        return _Level(-1, "embedding")
    layer = int(number[0])
    if "resid" in name:
        return _Level(3 * layer, f"residual {layer}")
    if "mlp" in name:
        return _Level(3 * layer + 2, f"MLP {layer}")
    return _Level(3 * layer + 1, f"layer {layer}")


def _boxes(circuit: Circuit, centres: dict[str, Point], spacing: int) -> list[_Box]:
    largest = max(abs(node.share or 0) for node in circuit.nodes) or 1
    return [
        _Box(
            at=centres[node.name],
            label=_label(node),
            width=max(spacing - 8, 8 + _CHARACTER_WIDTH * len(_label(node))),
            about=printable(node.about),
            evidence=node.evidence,
            weight=abs(node.share or 0) / largest,
            opposes=(node.share or 0) < 0,
        )
        for node in circuit.nodes
    ]


def _wires(circuit: Circuit, centres: dict[str, Point]) -> tuple[list[_Wire], list[_Junction]]:
    """Route the paths.

    Those that were patched together meet at a junction, since their receivers were not told apart.
    """
    wires: list[_Wire] = []
    junctions: list[_Junction] = []
    for paths in circuit.paths:
        receivers = [centres[name] for name in paths.receivers]
        meeting = receivers[0]
        if len(receivers) > 1 or paths.reads:
            offset = 18 * sum(junction.receivers == receivers for junction in junctions)
            meeting = min(x for x, _ in receivers) - 26 - offset, max(y for _, y in receivers) + 21
            junctions.append(_Junction(meeting, receivers, paths.reads, paths.evidence))
            wires += [_Wire(_curve(meeting, receiver)) for receiver in receivers]
        largest = max(1, *(abs(effect or 0) for effect in paths.senders.values()))
        for name, effect in paths.senders.items():
            measured = "" if effect is None else f": {paths.measure} {format_number(effect)}"
            about = printable(f"{name} into {', '.join(paths.inputs)}{measured} ({paths.evidence})")
            size = (effect or 0) / largest
            wires.append(_Wire(_curve(centres[name], meeting), abs(size), size < 0, about))
    return wires, junctions


def _curve(start: Point, end: Point) -> str:
    middle = (start[1] + end[1]) / 2
    return f"M{start[0]:g} {start[1]:g}C{start[0]:g} {middle:g} {end[0]:g} {middle:g} {end[0]:g} {end[1]:g}"
