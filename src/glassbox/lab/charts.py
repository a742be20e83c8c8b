"""What a record's plot shows, as plain data. How it is drawn is the report's business."""

from collections.abc import Mapping, Sequence
from math import inf

from glassbox.core.schema import Json
from glassbox.core.sites import Site, position_name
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
    if len(sites) > _MOST_BARS and all(s.point.kind in ("head", "mlp") and len(s.units) == 1 for s in sites):
        grid = {(s.point.layer, s.units[0] if s.point.kind == "head" else inf): effects[s.name].value for s in sites}
        layers, columns = sorted({layer for layer, _ in grid}), sorted({column for _, column in grid})
        cells = {(str(row), "mlp" if at == inf else str(at)): grid.get((row, at)) for row in layers for at in columns}
        return heatmap(title, "head", "layer", axis, cells)
    if len(effects) > _MOST_BARS:
        return bars(
            f"{title} (the {_MOST_BARS} strongest)", axis, {name: effects[name] for name in strongest[:_MOST_BARS]}
        )
    return bars(title, axis, effects)
