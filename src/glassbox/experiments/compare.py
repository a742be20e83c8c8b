"""The `compare` primitive, which repeats an earlier experiment on several models.

It is outside `primitives/` because it calls them.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeGuard, cast

import numpy as np
from pydantic import Field

from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.execution.context import ExperimentContext
from glassbox.execution.datasets import ResolvedDataset
from glassbox.execution.rows import MetricName, Rows
from glassbox.experiments import charts
from glassbox.experiments.perform import perform
from glassbox.experiments.primitive import Params, Primitive, Result
from glassbox.experiments.primitives import SINGLE_EXPERIMENTS
from glassbox.notebook.investigation import FIRST_MODEL, Investigation
from glassbox.records.charts import Chart
from glassbox.records.entries import Entry, ExperimentEntry
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.primitives import ComparedWeights

_PLOTTED = 8
_SUMMARISED = 4

Table = dict[str, dict[str, Estimate]]
"""Each estimate by its name, and then by the model's alias."""


class CompareParams(Params):
    experiment: str = Field(description="An earlier experiment on this dataset, as e3.")
    models: list[str] | None = Field(
        None, min_length=2, max_length=1000, description="Aliases, or first. By default all that are loaded."
    )
    steps: list[float] | None = Field(
        None, description="Each model's training step. By default the number in its name, if each has one."
    )


def compare(context: ExperimentContext, rows: Rows, params: CompareParams) -> Result:
    """Repeats an earlier experiment on several of the investigation's models, such as a base model and its fine-tune,
    or training checkpoints.

    The record's table has every estimate by model, and the plot shows those that differ most. An effect is the last
    model's minus the first's.
    """
    if params.model_fields_set & Params.model_fields.keys():
        raise GlassboxError(
            "bad_argument",
            "The earlier experiment's metric, corruption, rows and so on are reused. Leave them out.",
        )
    aliases, steps = _models_in_order(context.model.investigation, params)
    entry = context.model.investigation.entry(params.experiment)
    if not can_be_compared(entry) or entry.dataset != rows.dataset.name:
        raise GlassboxError(
            "bad_argument", f"{entry.id} is not an experiment on '{rows.dataset.name}' that can be compared."
        )

    records, notes = _repeat(context, entry, rows, aliases)
    table = _table(records)
    if len(records) < 2 or not table:
        raise GlassboxError(
            "bad_dataset", f"There is nothing to compare. {notes[-1] if notes else 'Name an experiment with effects.'}"
        )
    first, *_, last = records

    used_by_all = set.intersection(*(set(record.per_row.row) for record in records.values()))
    rows = rows.with_examples(row for row in rows if row.row in used_by_all)
    rows = replace(rows, metric=cast(MetricName, records[last].metric), corruption=records[last].corruption)
    if any(record.rows > len(rows) for record in records.values()):
        notes.append("The models did not all use the same rows; the record's weights has each one's count.")

    values = {name: [estimate.value for estimate in by_model.values()] for name, by_model in table.items()}
    most_different = sorted(table, key=lambda name: -np.ptp(values[name]))[:_PLOTTED]
    title = f"{params.experiment} on {len(records)} models"
    return Result(
        rows,
        summary={"models": list(records), "values": {name: values[name] for name in most_different[:_SUMMARISED]}},
        chart=_chart(title, {name: table[name] for name in most_different}, steps),
        effects={name: Estimate(table[name][last].value - table[name][first].value, None) for name in table},
        details={
            "table": table,
            "steps": steps,
            "weights": {alias: ComparedWeights.of(record) for alias, record in records.items()},
        },
        notes=notes,
    )


def can_be_compared(entry: Entry) -> TypeGuard[ExperimentEntry]:
    return isinstance(entry, ExperimentEntry) and entry.primitive in SINGLE_EXPERIMENTS


def _models_in_order(investigation: Investigation, params: CompareParams) -> tuple[list[str], dict[str, float]]:
    """Return the models' aliases, and their training steps if those are known. The steps then give the order."""
    names = {
        alias or FIRST_MODEL: alias or entry.options.get("revision") or entry.model.rpartition("/")[2]
        for alias, entry in investigation.models().items()
    }
    aliases = list(params.models or names)
    if len(set(aliases)) < max(2, len(aliases)) or len(params.steps or aliases) != len(aliases):
        raise GlassboxError(
            "bad_argument", "Give two or more different models, which load_model adds by alias, and a step for each."
        )
    steps = params.steps
    if not steps:
        numbers_in_names = [re.findall(r"\d+", names.get(alias, alias)) for alias in aliases]
        steps = [float(numbers[-1]) for numbers in numbers_in_names if numbers]
        if len(set(steps)) < len(aliases) or len(aliases) == 2:
            return aliases, {}
    step_of = dict(zip(aliases, steps, strict=True))
    return sorted(aliases, key=step_of.__getitem__), step_of


def _repeat(
    context: ExperimentContext, entry: ExperimentEntry, rows: Rows, aliases: list[str]
) -> tuple[dict[str, ExperimentRecord], list[str]]:
    """Return each model's record, and the notes. A model on which the rows give no result is left out with a note."""
    primitive = SINGLE_EXPERIMENTS[entry.primitive]
    dataset = ResolvedDataset(rows.dataset, entry.corruption, is_new=False)
    params = primitive.on_other_model(entry.params)
    records, notes = {}, []
    for alias in aliases:
        try:
            record, _ = perform(context.on_model(alias, rows.dataset), primitive, dataset, params)
        except GlassboxError as error:
            if error.code != "bad_dataset":
                raise
            notes.append(f"{alias} is left out: {error.message}")
            continue
        records[alias] = record
        notes += [f"{alias}: {note}" for note in record.notes]
        if record.grade != "full":
            notes.append(f"{alias} is quantized, so its numbers are screening.")
    return records, notes


def _table(records: Mapping[str, ExperimentRecord]) -> Table:
    """Gather the estimates that every model's record has."""
    table: Table = defaultdict(dict)
    for alias, record in records.items():
        for name, estimate in record.estimates().items():
            table[name][alias] = estimate
    return {name: by_model for name, by_model in table.items() if len(by_model) == len(records)}


def _chart(title: str, table: Table, steps: Mapping[str, float]) -> Chart:
    if steps:
        series = {name: {steps[alias]: table[name][alias] for alias in table[name]} for name in table}
        return charts.lines(title, "step", "value", series)
    bars = {f"{name}, {alias}": table[name][alias] for name in table for alias in table[name]}
    return charts.bars(title, "value", bars)


PRIMITIVE = Primitive(compare, CompareParams, needs=(), example={"experiment": "e2"})
