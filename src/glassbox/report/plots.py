"""Turns a record's chart into Vega-Lite, which gives both the agent's PNG and the reader's live chart."""

from glassbox.core.estimate import Interval
from glassbox.core.schema import Json
from glassbox.core.text import format_number, printable
from glassbox.records.charts import Bar, BarChart, Chart, GraphChart, Heatmap, LineChart, LinePoint, Panels, TokenChart
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.verification import Check, VerificationRecord

_BLUE, _ORANGE, _PALE = "#2166ac", "#b35806", "rgba(128, 128, 128, 0.08)"
"""The pale tone lets the page show through, so it serves on a dark one too."""
_LONGEST_SIDE = 760
"""This bounds the plotting area.

At twice the size, with its labels, a PNG stays within the 2,000 pixels that clients take.
"""
_SIGNED = 0.03
"""A negative cell gets a minus sign from this share of the largest value on."""
_GOLDEN = 0.618
_LETTER = 6.5
"""The width of a label's character, in pixels."""
_VISIBLE = str.maketrans({" ": "\u2423", "\n": "\\n", "\t": "\\t", "\r": "\\r"})


Intervals = dict[float, Interval]


def specification(record: ExperimentRecord | VerificationRecord) -> Json:
    if isinstance(record, VerificationRecord):
        title, drawn = f"The checks: {record.worded}", _checks(record)
    else:
        title, drawn = record.chart.title, _drawn(record.chart, _intervals(record))
    stamp = f"{record.id} · {record.backend} · {record.precision} · {record.grade} · {record.rows} rows"
    if isinstance(record, ExperimentRecord):
        sweeps = [record.arithmetic, *(group.arithmetic for group in (record.groups or {}).values())]
        cheaper = sorted({sweep.served for sweep in sweeps if sweep and sweep.checked})
        stamp += f" · approximate, by {' and '.join(cheaper)}" if cheaper else ""
    return {
        "$schema": "https://vega.github.io/schema/vega-lite/v6.json",
        "title": {"text": printable(title), "subtitle": stamp, "anchor": "start", "limit": _LONGEST_SIDE},
        "config": {"view": {"stroke": None}, "axis": {"labelLimit": 150, "titleFontWeight": "normal"}},
        **drawn,
    }


def _intervals(record: ExperimentRecord) -> Intervals:
    """A heatmap's cell holds an effect itself, so its value finds the interval. One that two effects share has none."""
    intervals: Intervals = {}
    for estimate in record.effect_estimates().values():
        is_alone = intervals.get(estimate.value, estimate.interval) == estimate.interval
        intervals[estimate.value] = estimate.interval if is_alone else None
    return intervals


def _drawn(chart: Chart, intervals: Intervals) -> Json:
    match chart:
        case BarChart():
            return _bars(chart)
        case LineChart():
            return _lines(chart)
        case Heatmap():
            return _heatmap(chart, intervals)
        case TokenChart():
            return _tokens(chart)
        case GraphChart():
            return _graph(chart)
        case Panels():
            return _panels(chart, intervals)


def _controls(attempt: VerificationRecord) -> dict[str, list[tuple[str, float]]]:
    """Return what each check's controls score, with their names."""
    return {
        "behavior": [("the empty circuit", attempt.checks.behavior.empty)],
        "agreement": [("the best constant", attempt.checks.agreement.best_constant)],
        "alone": [("a random set", share) for share in attempt.controls],
        "ablated": [("a random direction", share) for share in attempt.controls_ablated],
    }


def _checks(attempt: VerificationRecord) -> Json:
    """Draw each check's value, the range in which it passes, and what its controls score."""
    checks = attempt.checks.by_name()
    labels = {name: f"{name}: {check.outcome}" for name, check in checks.items()}
    values = [{"check": labels[name], **_measured(check)} for name, check in checks.items() if check.value is not None]
    controls = [
        {"check": labels[name], "control": control, "value": value}
        for name, scores in _controls(attempt).items()
        for control, value in scores
    ]
    passing = {name: (check.threshold, 1.0) for name, check in checks.items()}
    passing["alone"] = attempt.checks.alone.threshold, attempt.checks.alone.upper_threshold
    passing["ablated"] = min(0, *(value["low"] for value in values)), attempt.checks.ablated.threshold
    passing["control"] = 0, attempt.checks.control.threshold
    if attempt.checks.ignores:
        passing["ignores"] = 0, attempt.checks.ignores.threshold
    ranges = [{"check": labels[name], "from": low, "to": high} for name, (low, high) in passing.items()]
    title = "shaded: passes · dot: measured, with its 95% interval · crosses: controls"

    def x(field: str) -> Json:
        return {"field": field, "type": "quantitative", "title": title}

    return {
        "width": 480,
        "height": {"step": 30},
        "encoding": {
            "y": {"field": "check", "type": "nominal", "scale": {"domain": list(labels.values())}, "title": None}
        },
        "layer": [
            {
                "data": {"values": ranges},
                "mark": {"type": "bar", "color": _BLUE, "opacity": 0.25},
                "encoding": {"x": x("from"), "x2": {"field": "to"}, "tooltip": [_number("from"), _number("to")]},
            },
            {
                "data": {"values": controls},
                "mark": {"type": "point", "shape": "M-1-1L1 1M-1 1L1-1", "color": _ORANGE, "size": 40},
                "encoding": {"x": x("value"), "tooltip": [{"field": "control"}, _number("value")]},
            },
            {"data": {"values": values}, "mark": "rule", "encoding": {"x": x("low"), "x2": {"field": "high"}}},
            {
                "data": {"values": values},
                "mark": {"type": "circle", "color": _BLUE, "opacity": 1, "size": 90},
                "encoding": {"x": x("value"), "tooltip": [*map(_number, ("value", "low", "high"))]},
            },
        ],
    }


def _bars(chart: BarChart) -> Json:
    values = [{"label": printable(bar.label), **_measured(bar)} for bar in chart.bars]
    label = {"field": "label", "type": "nominal", "sort": None, "title": None}
    return {
        "data": {"values": values},
        "width": 420,
        "height": min(_LONGEST_SIDE, 20 * len(values)),
        "encoding": {"y": label, "tooltip": [label | {"title": "name"}, *map(_number, ("value", "low", "high"))]},
        "layer": [
            {
                "mark": "bar",
                "encoding": {
                    "x": {"field": "value", "type": "quantitative", "title": f"{chart.axis}, with 95% intervals"},
                    "color": {"condition": {"test": "datum.value < 0", "value": _ORANGE}, "value": _BLUE},
                },
            },
            {"mark": "rule", "encoding": {"x": {"field": "low", "type": "quantitative"}, "x2": {"field": "high"}}},
        ],
    }


def _lines(chart: LineChart) -> Json:
    values = [{"series": printable(point.series), "x": point.x, **_measured(point)} for point in chart.points]
    names = list(dict.fromkeys(point["series"] for point in values))
    series = {"field": "series", "type": "nominal", "scale": {"domain": names}, "title": None}
    keyed = series | {"legend": {"symbolOpacity": 1} if len(names) > 1 else None}
    dashes = {"condition": {"test": "indexof(datum.series, 'control') == 0", "value": [4, 3]}, "value": [1, 0]}
    scale = {"type": "log"} if chart.log_x else {"nice": False}
    whole = {"axis": {"tickMinStep": 1}} if all(float(point["x"]).is_integer() for point in values) else {}
    return {
        "data": {"values": values},
        "width": 460,
        "height": 260,
        "encoding": {
            "x": {"field": "x", "type": "quantitative", "title": chart.x, "scale": scale, **whole},
            "color": keyed,
        },
        "layer": [
            {
                "mark": {"type": "area", "opacity": 0.15},
                "encoding": {
                    "y": {"field": "low", "type": "quantitative", "title": chart.y},
                    "y2": {"field": "high"},
                },
            },
            {"mark": "line", "encoding": {"y": {"field": "value", "type": "quantitative"}, "strokeDash": dashes}},
            {
                "mark": {"type": "point", "filled": True, "opacity": 1, "size": 45},
                "encoding": {
                    "y": {"field": "value", "type": "quantitative"},
                    "shape": keyed,
                    "tooltip": [{"field": "series"}, {"field": "x"}, *map(_number, ("value", "low", "high"))],
                },
            },
        ],
    }


def _heatmap(chart: Heatmap, intervals: Intervals) -> Json:
    rows = list(map(printable, chart.rows))
    columns = list(map(printable, chart.columns))
    values: list[Json] = [
        {
            "row": row,
            "column": column,
            "value": value,
            "interval": format_number(intervals.get(value) or "none"),
            **({"label": printable(chart.labels[y][x].translate(_VISIBLE))} if chart.labels else {}),
        }
        for y, (row, line) in enumerate(zip(rows, chart.values, strict=True))
        for x, (column, value) in enumerate(zip(columns, line, strict=True))
        if value is not None
    ]
    reach = max(abs(cell["value"]) for cell in values) or 1
    if any(cell["value"] < 0 for cell in values):
        scale = {"domain": [-reach, 0, reach], "range": [_ORANGE, _PALE, _BLUE], "interpolate": "lab"}
    else:
        scale = {"domain": [0, reach], "range": [_PALE, _BLUE], "interpolate": "lab"}
    colour = {"field": "value", "type": "quantitative", "scale": scale, "title": chart.legend}
    width = min(_LONGEST_SIDE, 64 * len(columns)) if chart.labels else min(_LONGEST_SIDE - 100, 28 * len(columns))
    step = width / len(columns)
    angle = 0 if _LETTER * max(map(len, columns)) <= step else -45 if step >= 20 else -90
    labels = {"mark": {"type": "text", "fontSize": 10, "limit": step - 2}, "encoding": {"text": {"field": "label"}}}

    def axis(name: str, labels: list[str], title: str) -> Json:
        return {"field": name, "type": "ordinal", "title": title, "scale": {"domain": labels}}

    return {
        "data": {"values": values},
        "width": width,
        "height": min(_LONGEST_SIDE, 22 * len(rows)),
        "layer": [
            {"mark": {"type": "rect", "opacity": 0.6 if chart.labels else 1}, "encoding": {"color": colour}},
            *([labels] if chart.labels else []),
            {
                # The sign must not rest on the colour alone.
                "transform": [{"filter": f"datum.value < {-_SIGNED * reach}"}],
                "mark": {"type": "text", "text": "\u2212", "color": "black"},
            },
        ],
        "encoding": {
            "x": axis("column", columns, chart.x) | {"axis": {"labelAngle": angle, "labelOverlap": step < 12}},
            "y": axis("row", rows, chart.y) | {"axis": {"labelOverlap": True}},
            "tooltip": [
                {"field": "row", "title": chart.y},
                {"field": "column", "title": chart.x},
                _number("value"),
                {"field": "label", "title": "token"}
                if chart.labels
                else {"field": "interval", "title": "95% interval"},
            ],
        },
    }


def _tokens(chart: TokenChart) -> Json:
    values = [
        {
            "row": strip.row,
            "position": index,
            "token": printable(token.translate(_VISIBLE)),
            "name": " ".join(name for name, at in strip.positions.items() if at == index),
        }
        for strip in chart.strips
        for index, token in enumerate(strip.tokens)
    ]
    longest = max(len(strip.tokens) for strip in chart.strips)
    step = min(60, (_LONGEST_SIDE + 120) // longest)
    text = {"type": "text", "limit": step - 2, "fontSize": 10}
    return {
        "data": {"values": values},
        "width": {"step": step},
        "height": {"step": 32},
        "encoding": {
            "x": {"field": "position", "type": "ordinal", "axis": {"labelAngle": 0}},
            "y": {"field": "row", "type": "ordinal"},
            "tooltip": [{"field": "token"}, {"field": "name"}],
        },
        "layer": [
            {
                "mark": {"type": "rect", "stroke": "white"},
                "encoding": {
                    "color": {"condition": {"test": "datum.name", "value": "rgba(33, 102, 172, 0.2)"}, "value": _PALE}
                },
            },
            {"mark": text | {"dy": -4}, "encoding": {"text": {"field": "token"}}},
            {"mark": text | {"dy": 8, "fontSize": 8, "color": _BLUE}, "encoding": {"text": {"field": "name"}}},
        ],
    }


def _panels(chart: Panels, intervals: Intervals) -> Json:
    drawn = [{"title": printable(panel.title), **_drawn(panel, intervals)} for panel in chart.panels]
    return {"vconcat": drawn, "resolve": {"scale": dict.fromkeys(("color", "shape"), "independent")}}


def _graph(chart: GraphChart) -> Json:
    """Draw edges, with the pass running upwards.

    Levels are staggered, so an edge seldom crosses a node that it skips.
    """
    levels = sorted(set(chart.levels.values()))
    nodes: dict[str, Json] = {}
    for height, level in enumerate(levels):
        names = [name for name in chart.levels if chart.levels[name] == level]
        names.sort(key=lambda name: (len(name), name))
        shift = 0.5 if height in (0, len(levels) - 1) else 0.1 + 0.8 * (height * _GOLDEN % 1)
        nodes |= {name: {"name": name, "x": (n + shift) / len(names), "y": height} for n, name in enumerate(names)}
    edges = [
        {
            **edge.dump(),
            **nodes[edge.sender],
            "x2": nodes[edge.receiver]["x"],
            "y2": nodes[edge.receiver]["y"],
            "size": abs(edge.value),
            "sign": "against the answer" if edge.value < 0 else "for the answer",
        }
        for edge in reversed(chart.edges)
    ]
    dashes = {"domain": ["q", "k", "v", "input"], "range": [[8, 3], [2, 2], [8, 2, 2, 2], [1, 0]]}
    signs = {"domain": ["for the answer", "against the answer"], "range": [_BLUE, _ORANGE]}
    at_nodes = {"values": list(nodes.values())}
    return {
        "width": 600,
        "height": min(480, 60 * len(levels)),
        "encoding": {
            "x": {
                "field": "x",
                "type": "quantitative",
                "axis": None,
                "scale": {"domain": [-0.03, 1.03], "nice": False},
            },
            "y": {"field": "y", "type": "quantitative", "axis": None, "scale": {"nice": False, "padding": 14}},
        },
        "layer": [
            {
                "data": {"values": edges},
                "mark": "rule",
                "encoding": {
                    "x2": {"field": "x2"},
                    "y2": {"field": "y2"},
                    "color": {"field": "sign", "scale": signs, "title": None},
                    "strokeWidth": {
                        "field": "size",
                        "type": "quantitative",
                        "scale": {"range": [0.5, 6]},
                        "title": chart.legend,
                    },
                    "strokeDash": {"field": "reads", "scale": dashes, "title": "read as"},
                    "opacity": {"condition": {"test": "datum.value < 0", "value": 0.35}, "value": 0.75},
                    "tooltip": [{"field": "from"}, {"field": "to"}, {"field": "reads"}, _number("value")],
                },
            },
            {
                "data": at_nodes,
                "mark": {
                    "type": "rect",
                    "width": 40,
                    "height": 16,
                    "cornerRadius": 4,
                    "fill": "#f7f7f7",
                    "stroke": "#888",
                },
            },
            {
                "data": at_nodes,
                "mark": {"type": "text", "fontSize": 10, "fill": "#111"},
                "encoding": {"text": {"field": "name"}},
            },
        ],
    }


def _measured(estimate: Bar | LinePoint | Check) -> Json:
    low, high = estimate.interval or (estimate.value, estimate.value)
    return {"value": estimate.value, "low": low, "high": high}


def _number(field: str) -> Json:
    return {"field": field, "type": "quantitative", "format": ".3~f"}
