"""Builds the chart of a primitive's result. A chart is data, which `report/plots.py` draws."""

import re
from collections.abc import Mapping, Sequence
from math import inf

from glassbox.core.architecture import EMBEDDING, QKV
from glassbox.core.estimate import Estimate
from glassbox.core.site_names import parse_position
from glassbox.core.sites import Edge, Head, Mlp, Site, position_name
from glassbox.core.tokenizer import Tokenizer
from glassbox.execution.rows import Rows
from glassbox.records.charts import (
    Bar,
    BarChart,
    Chart,
    GraphChart,
    GraphEdge,
    Heatmap,
    LineChart,
    LinePoint,
    Panel,
    Panels,
)

_MAX_BARS = 32
_MAX_ROWS = 48


def bars(title: str, axis: str, estimates: Mapping[str, Estimate]) -> BarChart:
    bars = [Bar(label=label, value=bar.value, interval=bar.interval) for label, bar in estimates.items()]
    return BarChart(title=title, axis=axis, bars=bars)


def lines(title: str, x: str, y: str, series: Mapping[str, Mapping[float, Estimate]], log_x: bool = False) -> LineChart:
    points = [
        LinePoint(series=name, x=at, value=estimate.value, interval=estimate.interval)
        for name, line in series.items()
        for at, estimate in line.items()
    ]
    return LineChart(title=title, x=x, y=y, log_x=log_x, points=points)


def heatmap(title: str, x: str, y: str, legend: str, cells: Mapping[tuple[str, str], float | None]) -> Heatmap:
    """Build a heatmap from cells keyed by (row, column). Both keep the order in which they first occur."""
    rows = list(dict.fromkeys(row for row, _ in cells))
    columns = list(dict.fromkeys(column for _, column in cells))
    values = [[cells.get((row, column)) for column in columns] for row in rows]
    return Heatmap(title=title, x=x, y=y, legend=legend, rows=rows, columns=columns, values=values)


def with_tokens(chart: Chart, rows: Rows, tokenizer: Tokenizer) -> Chart:
    """Label a heatmap's positions with what stands there: the rows' name for it, or else the first row's token."""
    if isinstance(chart, Panels):
        return chart.model_copy(update={"panels": [with_tokens(panel, rows, tokenizer) for panel in chart.panels]})
    if not isinstance(chart, Heatmap) or chart.x != "position":
        return chart

    def label(column: str) -> str:
        index = rows[0].index(parse_position(column)) if re.fullmatch(r"-?\d+|end", column) else None
        if index is None:
            return column
        position = parse_position(column)
        names = [
            name for name in rows[0].positions if all(row.positions.get(name) == row.index(position) for row in rows)
        ]
        return f"{column} {names[0] if names else tokenizer.piece(rows[0].prompt[index]).strip()}"

    title = "position, with its name or the first row's token"
    return chart.model_copy(update={"columns": list(map(label, chart.columns)), "x": title})


def panels(title: str, *charts: Panel) -> Panels:
    return Panels(title=title, panels=list(charts))


def graph(title: str, legend: str, effects: Mapping[Edge, float]) -> GraphChart:
    """Build a graph of edges. A layer's attention and its MLP are one level each."""
    levels, edges = {}, []
    for edge, effect in effects.items():
        sender, receiver = edge.stem.split("->")
        reads = "input"
        if edge.point.kind in QKV:
            receiver, _, reads = receiver.rpartition(".")
        if edge.sender.point == EMBEDDING:
            levels[sender] = -1
        else:
            levels[sender] = 2 * edge.sender.layer + int(isinstance(edge.sender, Mlp))
        levels[receiver] = 2 * edge.layer + int(edge.point.kind == "mlp_in")
        edges.append(GraphEdge(sender=sender, receiver=receiver, reads=reads, value=effect))
    return GraphChart(title=title, legend=legend, levels=levels, edges=edges)


def by_site(title: str, axis: str, sites: Sequence[Site], effects: Mapping[str, Estimate]) -> BarChart | Heatmap:
    """Choose the chart of some sites' effects, which are keyed by the sites' names.

    A few sites are bars. A sweep is a heatmap by position, or by layer and head. Otherwise the strongest are bars.
    """
    strongest = sorted(effects, key=lambda name: -abs(effects[name].value))
    if len(sites) > _MAX_BARS:
        if len({site.position for site in sites}) > 1:
            stems = list(dict.fromkeys(name.partition("@")[0] for name in strongest))[:_MAX_ROWS]
            shown = [site for site in sites if site.stem in stems]
            cells = {(site.stem, position_name(site.position)): effects[site.name].value for site in shown}
            return heatmap(title, "position", "site", axis, cells)
        if all(isinstance(site, Head | Mlp) and len(site.units) == 1 for site in sites):
            return _by_layer_and_head(title, axis, sites, effects)
    if len(effects) > _MAX_BARS:
        shown_effects = {name: effects[name] for name in strongest[:_MAX_BARS]}
        return bars(f"{title} (the {_MAX_BARS} strongest)", axis, shown_effects)
    return bars(title, axis, effects)


def _by_layer_and_head(title: str, axis: str, sites: Sequence[Site], effects: Mapping[str, Estimate]) -> Heatmap:
    # An MLP's column is infinity, so that it sorts after the heads'.
    grid = {(site.layer, site.units[0] if isinstance(site, Head) else inf): effects[site.name].value for site in sites}
    layers = sorted({layer for layer, _ in grid})
    columns = sorted({column for _, column in grid})
    cells = {
        (str(layer), "mlp" if column == inf else str(column)): grid.get((layer, column))
        for layer in layers
        for column in columns
    }
    return heatmap(title, "head", "layer", axis, cells)
