"""Runs one primitive on some rows, overall and by group, and turns its result into a record. It stores nothing."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from glassbox.backends.registry import lacking
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.notes import coded, codes_of
from glassbox.core.schema import Json
from glassbox.data.rows import Example, label_texts
from glassbox.execution.context import ExperimentContext
from glassbox.execution.datasets import ResolvedDataset, chat_template_notes
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result
from glassbox.methods.generation import continuation
from glassbox.methods.labels import column, having_column
from glassbox.programs.runner import located_by
from glassbox.records.base import PROTOCOL, plain
from glassbox.records.charts import Chart, Panels
from glassbox.records.experiment import ExperimentRecord, GroupResult, SiteEffect
from glassbox.records.registry import record_type

_ALL_SHOWN = 40
"""A reply shows every effect up to this many, and otherwise the strongest."""
_STRONGEST = 16


def perform(
    context: ExperimentContext, primitive: Primitive, dataset: ResolvedDataset, given: Json
) -> tuple[ExperimentRecord, Mapping[str, bytes]]:
    """Return the experiment's record, and the files that it would save."""
    params = primitive.parse(given)
    if not context.backend.offers.issuperset(primitive.needs):
        raise lacking(context.backend.stamp.backend, f"run {primitive.name}", primitive.needs)
    rows = _rows(dataset, params)
    if params.answer_token is not None:
        rows = rows.at_answer_token(params.answer_token)
        examples, spare = (tuple(_with_text(context, row) for row in each) for each in (rows.examples, rows.spare))
        rows = replace(rows, examples=examples, spare=spare, metric=params.metric or rows.metric)
    if params.locate:
        rows = located_by(context, rows, params.locate)
    result = run_by_group(context, primitive, rows, params) if params.grouping else primitive.run(context, rows, params)
    result = replace(result, chart=charts.with_tokens(result.chart, result.rows, context.tokenizer))
    # What building the dataset found is told once, and again by any experiment that is free.
    describes_dataset = dataset.is_new or not primitive.cost
    return _record(context, primitive.name, params, result, describes_dataset), result.files


def _with_text(context: ExperimentContext, row: Example) -> Example:
    """Add to a row's text the tokens of its answer that were added to its prompt."""
    end = row.positions["prompt_end"] + 1
    text = row.text + continuation(context.tokenizer, row.prompt[:end], row.prompt[end:])
    return row.model_copy(update={"text": text})


def _rows(dataset: ResolvedDataset, params: Params) -> Rows:
    """Apply the parameters that every primitive takes to the working rows."""
    rows = dataset.working_rows()
    if not rows:
        raise GlassboxError(
            "bad_dataset",
            f"Every row of '{rows.dataset.name}' is held out (sealed). Add rows, or use holdout: 0.5.",
        )
    if params.rows:
        # The shuffle is always the same, so that a larger sample holds a smaller one.
        draw = random.Random(0).sample(rows.examples, len(rows))
        rows = rows.with_examples(sorted(draw[: params.rows], key=lambda row: row.row))
        rows = replace(rows, spare=tuple(draw[params.rows :]))
    corruption = rows.dataset.corruption(params.corruption or rows.corruption)
    return replace(rows, corruption=corruption, metric=params.metric or rows.metric)


def _record(
    context: ExperimentContext, name: str, params: Params, result: Result, describes_dataset: bool
) -> ExperimentRecord:
    rows, effects = result.rows, result.effects
    notes = [*rows.notes, *result.notes, *coded(context.backend.notes)]
    if context.model.alias:
        notes += chat_template_notes(rows.dataset, context.backend)
    set_aside = rows.set_aside
    if describes_dataset:
        unusable = rows.dataset.set_aside
        reminder = [f"{len(unusable)} rows cannot be used at all; tokens gives the reasons."] if unusable else []
        notes = [*rows.dataset.notes, *reminder, *notes]
        set_aside = [*unusable, *set_aside]

    estimates = {key: value for key, value in result.summary.items() if isinstance(value, Estimate)}
    ranked = sorted(effects, key=lambda site: -abs(effects[site].value))
    strongest = ranked if len(ranked) <= _ALL_SHOWN else ranked[:_STRONGEST]
    within_noise = {site for site in effects if result.noise and abs(effects[site].value) <= result.noise}
    if within_noise:
        notes.append(
            f"{len(within_noise):,} of {len(effects):,} effects are within the rounding noise of "
            f"{context.backend.stamp.precision}, which is {result.noise:.2g} here, and may be none. More rows lower it."
        )
    asked = params.model_dump(mode="json", exclude_unset=True)
    named = (end for text in (*ranked[:_STRONGEST], *_texts(asked | {"locate": None})) for end in text.split("->"))
    fields = {
        "primitive": name,
        "dataset": rows.dataset.name,
        "params": asked,
        "metric": rows.metric,
        "corruption": rows.corruption,
        "model": context.model.alias,
        **asdict(context.backend.stamp),
        "rows": len(rows),
        "summary": {**result.summary, **{key: estimate.value for key, estimate in estimates.items()}},
        "intervals": {key: estimate.interval for key, estimate in estimates.items()},
        "strongest": [
            SiteEffect(
                site=site,
                effect=effects[site].value,
                interval=effects[site].interval,
                patched=result.patched.get(site),
                within_noise=site in within_noise or None,
            )
            for site in strongest
        ],
        "rounding_noise": result.noise,
        "effects": {site: estimate.value for site, estimate in effects.items()},
        "effect_intervals": {site: estimate.interval for site, estimate in effects.items()},
        "named": list(dict.fromkeys(named)),
        "notes": notes,
        "note_codes": codes_of(notes),
        "set_aside": set_aside,
        "per_row": {"row": [row.row for row in rows], **result.per_row},
        "chart": result.chart,
        "spent": result.spent,
        "arithmetic": result.arithmetic,
        "protocol": PROTOCOL,
        **result.details,
    }
    return record_type(fields).model_validate(plain(fields))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _texts(child)


_MAX_GROUPS = 24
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
    if len(members) > _MAX_GROUPS:
        raise GlassboxError(
            "bad_argument", f"'{by}' has {len(members)} values. Split by a column with at most {_MAX_GROUPS}."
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
