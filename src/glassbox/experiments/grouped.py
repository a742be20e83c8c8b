"""Splits an experiment by a column. Each group's result is what the primitive gives on those rows alone."""

from collections.abc import Mapping
from dataclasses import replace

from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.data.rows import Example, label_texts
from glassbox.experiments import charts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.methods.labels import column, having_column
from glassbox.experiments.primitive import Params, Primitive, Result
from glassbox.experiments.running.context import ExperimentContext
from glassbox.records.charts import Chart, Panels
from glassbox.records.experiment import GroupResult

_MOST_GROUPS = 24
_PLOTTED_BARS = 32
_SUMMARISED = 4


def run_by_group(context: ExperimentContext, primitive: Primitive, rows: Rows, params: Params) -> Result:
    """Return the result on all the rows, with each group's beside it."""
    by = params.grouping or ""
    if primitive.saves(params.model_dump(exclude_unset=True)):
        raise GlassboxError("bad_argument", f"This call of {primitive.name} saves one result. Leave out by.")
    rows = having_column(rows, by)
    members: dict[str, list[Example]] = {}
    for row, value in zip(rows, label_texts(column(rows, by, context.tokenizer)), strict=True):
        members.setdefault(value, []).append(row)
    if len(members) > _MOST_GROUPS:
        raise GlassboxError(
            "bad_argument", f"'{by}' has {len(members)} values. Split by a column with at most {_MOST_GROUPS}."
        )

    whole = primitive.run(context, rows, params)
    groups: dict[str, GroupResult] = {}
    notes, spent = list(whole.notes), list(whole.spent or ())
    for value in sorted(members):
        try:
            result = primitive.run(context, replace(rows.with_examples(members[value]), dropped=()), params)
        except GlassboxError as error:
            if error.code != "bad_dataset":
                raise
            notes.append(f"The rows with {by} {value!r} give no result: {error.message}")
            continue
        estimates = {name: each for name, each in result.summary.items() if isinstance(each, Estimate)}
        groups[value] = GroupResult(
            rows=len(result.rows),
            summary=estimates,
            effects=dict(result.effects),
            notes=[*result.rows.notes, *result.notes],
            arithmetic=result.arithmetic,
        )
        notes += [f"With {by} {value!r}: {note}" for note in result.notes if note not in whole.notes]
        spent += result.spent or ()

    overall = whole.effects or {name: each for name, each in whole.summary.items() if isinstance(each, Estimate)}
    strongest = sorted(overall, key=lambda name: -abs(overall[name].value))
    return replace(
        whole,
        summary={**whole.summary, "by": {value: _briefly(group, strongest) for value, group in groups.items()}},
        chart=_with_groups(whole.chart, by, groups, strongest),
        details={**whole.details, "groups": groups},
        notes=notes,
        spent=sorted(set(spent)) or None,
    )


def _briefly(group: GroupResult, strongest: list[str]) -> dict[str, object]:
    effects = {name: group.effects[name].value for name in strongest[:_SUMMARISED] if name in group.effects}
    values = {name: estimate.value for name, estimate in group.summary.items()}
    return {**values, "rows": group.rows, **({"effects": effects} if effects else {})}


def _with_groups(chart: Chart, by: str, groups: Mapping[str, GroupResult], strongest: list[str]) -> Chart:
    """Add a panel with the strongest results in each group."""
    bars = {
        f"{name}, {value}": (group.effects or group.summary)[name]
        for name in strongest[: max(1, _PLOTTED_BARS // max(1, len(groups)))]
        for value, group in groups.items()
        if name in (group.effects or group.summary)
    }
    if not bars:
        return chart
    earlier = chart.panels if isinstance(chart, Panels) else [chart]
    return charts.panels(chart.title, *earlier, charts.bars(f"By {by}", "value", bars))
