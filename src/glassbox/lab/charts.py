"""What a record's plot shows, as plain data. How it is drawn is the report's business."""

from collections.abc import Mapping, Sequence
from math import inf

from glassbox.core.architecture import QKV
from glassbox.core.schema import Json
from glassbox.core.sites import Edge, Site, position_name
from glassbox.core.stats import Estimate

_MOST_BARS = 32
_MOST_ROWS = 48


def bars(title: str, axis: str, estimates: Mapping[str, Estimate]) -> Json:
    return {
        "kind": "bars",
        "title": title,
        "axis": axis,
        "bars": [{"label": k, **e.json()} for k, e in estimates.items()],
    }


def lines(title: str, x: str, y: str, series: Mapping[str, Mapping[float, Estimate]], log_x: bool = False) -> Json:
    points = [{"series": name, "x": at, **e.json()} for name, line in series.items() for at, e in line.items()]
    return {"kind": "lines", "title": title, "x": x, "y": y, "log_x": log_x, "points": points}


def heatmap(title: str, x: str, y: str, legend: str, cells: Mapping[tuple[str, str], float | None]) -> Json:
    """Cells are keyed (row, column), and both keep the order in which they first occur."""
    rows, columns = (list(dict.fromkeys(key[axis] for key in cells)) for axis in (0, 1))
    values = [[cells.get((row, column)) for column in columns] for row in rows]
    return {
        "kind": "heatmap",
        "title": title,
        "x": x,
        "y": y,
        "legend": legend,
        "rows": rows,
        "columns": columns,
        "values": values,
    }


def panels(title: str, *charts: Json) -> Json:
    return {"kind": "panels", "title": title, "panels": charts}


def graph(title: str, legend: str, edges: Mapping[Site, float]) -> Json:
    """Each node has its level: where in the forward pass it stands."""
    levels, links = {}, []
    for site, value in edges.items():
        assert isinstance(site.part, Edge)
        start, end = site.stem.split("->")
        end, reads = (end[:-2], end[-1]) if site.point.kind in QKV else (end, "input")
        levels[start] = -1 if start == "embed" else 2 * site.part.sender.layer + (site.part.sender.kind == "mlp")
        levels[end] = 2 * site.point.layer + (site.point.kind == "mlp_in")
        links.append({"from": start, "to": end, "reads": reads, "value": value})
    return {"kind": "graph", "title": title, "legend": legend, "levels": levels, "edges": links}


def by_site(title: str, axis: str, sites: Sequence[Site], effects: Mapping[str, Estimate]) -> Json:
    """Bars for a few sites; a map by position, or by layer and head, for a sweep; else the strongest as bars."""
    strongest = sorted(effects, key=lambda name: -abs(effects[name].value))
    positions = {site.position for site in sites}
    if len(sites) > _MOST_BARS and len(positions) > 1:
        stems = list(dict.fromkeys(name.partition("@")[0] for name in strongest))[:_MOST_ROWS]
        cells: dict[tuple[str, str], float | None] = {
            (s.stem, position_name(s.position)): effects[s.name].value for s in sites if s.stem in stems
        }
        return heatmap(title, "position", "site", axis, cells)
    if len(sites) > _MOST_BARS and all(s.kind in ("head", "mlp") and len(s.units) == 1 for s in sites):
        grid = {(s.point.layer, s.units[0] if s.kind == "head" else inf): effects[s.name].value for s in sites}
        layers, columns = sorted({layer for layer, _ in grid}), sorted({column for _, column in grid})
        cells = {(str(row), "mlp" if at == inf else str(at)): grid.get((row, at)) for row in layers for at in columns}
        return heatmap(title, "head", "layer", axis, cells)
    if len(effects) > _MOST_BARS:
        return bars(
            f"{title} (the {_MOST_BARS} strongest)", axis, {name: effects[name] for name in strongest[:_MOST_BARS]}
        )
    return bars(title, axis, effects)
