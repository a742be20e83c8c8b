"""A circuit as SVG: the layers run upwards, and the token positions to the right."""

import re
from collections import defaultdict
from itertools import accumulate

from glassbox.core.schema import Json
from glassbox.core.text import printable
from glassbox.notebook.claims import spelled
from glassbox.report.circuit import OUTPUT, Circuit, Node
from glassbox.report.page import template

Point = tuple[float, float]
_MARGIN, _FOOT = 76, 44
_LINE, _GAP = 25, 19
_ABREAST = 6
_CHARACTER = 7


def to_svg(circuit: Circuit) -> str:
    step = 18 + _CHARACTER * max(
        len(_label(node)) for node in circuit.nodes if node.name != OUTPUT or len(circuit.nodes) == 1
    )
    cells: dict[tuple[tuple[int, str], str], list[Node]] = defaultdict(list)
    for node in sorted(circuit.nodes, key=lambda node: (len(node.name), node.name)):
        cells[_level(node.name), node.position].append(node)
    levels = sorted({level for level, _ in cells}, reverse=True)
    most = max(2, _ABREAST * 60 // step)
    widths = [max(96, 28 + step * min(most, max(len(cells[y, x]) for y in levels))) for x in circuit.positions]
    heights = [_GAP + _LINE * -(-max(len(cells[y, x]) for x in circuit.positions) // most) for y in levels]
    lefts, tops = list(accumulate(widths, initial=_MARGIN)), list(accumulate(heights, initial=0))

    at: dict[str, Point] = {}
    for level, top in zip(levels, tops, strict=False):
        for position, left, width in zip(circuit.positions, lefts, widths, strict=False):
            for number, node in enumerate(own := cells[level, position]):
                line, place = divmod(number, most)
                abreast = min(most, len(own) - line * most)
                at[node.name] = (
                    left + width / 2 + step * (place - (abreast - 1) / 2),
                    top + (_GAP + _LINE) / 2 + _LINE * line,
                )
    largest = max(abs(node.share or 0) for node in circuit.nodes) or 1
    boxes = [
        {"at": at[node.name], "label": _label(node), "width": max(step - 8, 8 + _CHARACTER * len(_label(node)))}
        | {"about": printable(node.about), "evidence": node.evidence}
        | {"weight": abs(node.share or 0) / largest, "opposes": (node.share or 0) < 0}
        for node in circuit.nodes
    ]
    return template("glassbox.report", "circuit.svg").render(
        width=lefts[-1],
        height=tops[-1] + _FOOT,
        floor=tops[-1],
        rows=[(top + height / 2, name) for (_, name), top, height in zip(levels, tops, heights, strict=False)],
        columns=[
            (left, width, printable(position), printable(token[:14]))
            for (position, token), left, width in zip(circuit.positions.items(), lefts, widths, strict=False)
        ],
        boxes=boxes,
        left_out=circuit.left_out,
        **_wires(circuit, at),
    )


def _label(node: Node) -> str:
    return printable(node.name.partition("@")[0].rpartition(":")[2][-24:])


def _level(name: str) -> tuple[int, str]:
    """Its place in the forward pass, and the row's label."""
    if name == OUTPUT:
        return 2**31, "output"
    if name.startswith("freq") or not (number := re.search(r"\d+", name)):
        return -1, "embedding"
    step, kind = (0, "stream") if "resid" in name else (2, "MLP") if "mlp" in name else (1, "layer")
    return 3 * int(number[0]) + step, f"{kind} {number[0]}"


def _wires(circuit: Circuit, at: dict[str, Point]) -> Json:
    """Paths that were patched together meet at a junction, since their receivers were not told apart."""
    wires: list[Json] = []
    junctions: list[Json] = []
    for paths in circuit.paths:
        ends = [at[name] for name in paths.receivers]
        meeting = ends[0]
        if len(ends) > 1 or paths.reads:
            beside = 18 * sum(each["near"] == ends for each in junctions)
            meeting = min(x for x, _ in ends) - 26 - beside, max(y for _, y in ends) + 21
            junctions.append({"at": meeting, "near": ends, "reads": paths.reads, "evidence": paths.evidence})
            wires += [{"curve": _curve(meeting, end), "weight": 0, "opposes": False, "about": ""} for end in ends]
        largest = max(1, *(abs(effect or 0) for effect in paths.senders.values()))
        for name, effect in paths.senders.items():
            measured = "" if effect is None else f": {paths.measure} {spelled(effect)}"
            about = printable(f"{name} into {', '.join(paths.inputs)}{measured} ({paths.evidence})")
            size = (effect or 0) / largest
            wires.append({"curve": _curve(at[name], meeting), "weight": abs(size), "opposes": size < 0, "about": about})
    return {"wires": wires, "junctions": junctions}


def _curve(start: Point, end: Point) -> str:
    middle = (start[1] + end[1]) / 2
    return f"M{start[0]:g} {start[1]:g}C{start[0]:g} {middle:g} {end[0]:g} {middle:g} {end[0]:g} {end[1]:g}"
