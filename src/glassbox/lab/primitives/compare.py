import re

import numpy as np
from pydantic import Field

from glassbox.core.errors import GlassboxError
from glassbox.core.stats import Estimate
from glassbox.lab import charts
from glassbox.lab.bench import Bench
from glassbox.lab.primitive import Params, Primitive, Result
from glassbox.notebook.fields import STAMP, estimates_in

_SHOWN = 8


class CompareParams(Params):
    experiment: str = Field(description="An earlier experiment on this dataset, as e3.")
    models: list[str] | None = Field(
        None, min_length=2, max_length=1000, description="Aliases, or first. By default all that are loaded."
    )
    steps: list[float] | None = Field(
        None, description="Each model's training step. By default the number in its name, if each has one."
    )


def compare(bench: Bench, params: CompareParams) -> Result:
    """Runs an earlier experiment on several of the investigation's models, such as a base and its fine-tune, or
    checkpoints. The record's table has every effect and estimate by model, and the plot those that differ most. Of two
    models, an effect is the second's less the first's; of more, the last's less the first's."""
    assert bench.others
    if params.model_fields_set & Params.model_fields.keys():
        raise GlassboxError(
            "bad_argument", "The earlier experiment's metric, corruption and rows serve. Leave them out."
        )
    names = bench.others.names()
    models = list(params.models or names)
    if len(set(models)) < max(2, len(models)) or len(params.steps or models) != len(models):
        raise GlassboxError(
            "bad_argument", "Give two or more different models, which load_model adds by alias, and a step for each."
        )
    numbers = [re.findall(r"\d+", names.get(alias, alias))[-1:] for alias in models]
    steps = params.steps or [float(own[0]) for own in numbers if own]
    by_step = dict(zip(models, steps, strict=True)) if len(set(steps)) == len(models) > 2 or params.steps else {}
    models.sort(key=lambda alias: by_step.get(alias, 0))

    found, stamps, used = {}, {}, {}
    for alias in models:
        try:
            record = bench.others.repeat(params.experiment, alias)
        except GlassboxError as error:
            if error.code != "bad_dataset":
                raise
            bench.notes.append(f"{alias} is left out: {error.message}")
            continue
        found[alias] = {name: Estimate(**each) for name, each in estimates_in(record).items()}
        stamps[alias] = {key: record[key] for key in STAMP}
        bench.notes += [f"{alias}: {note}" for note in record["notes"]]
        bench.notes += [f"{alias} is quantized, so its numbers are screening."] * (record["grade"] != "full")
        bench.metric_name, bench.corruption = record["metric"], record["corruption"]
        used[alias] = set(record["per_row"]["row"])
    shared = [name for name in next(iter(found.values()), ()) if all(name in own for own in found.values())]
    if len(found) < 2 or not shared:
        raise GlassboxError("bad_dataset", f"There is nothing to compare. {' '.join(bench.notes[-1:])}")

    bench.rows = [row for row in bench.rows if all(row.row in own for own in used.values())]
    if any(len(own) > len(bench.rows) for own in used.values()):
        bench.notes.append("The models did not all use the same rows; the record's weights has each one's count.")
    table = {name: {alias: own[name] for alias, own in found.items()} for name in shared}
    (first, *_, last), spread = found, {n: np.ptp([each.value for each in own.values()]) for n, own in table.items()}
    effects = {name: Estimate(own[last].value - own[first].value, None) for name, own in table.items()}
    shown = sorted(table, key=lambda name: -spread[name])[:_SHOWN]
    title = f"{params.experiment} on {len(found)} models"
    if by_step:
        series = {name: {by_step[alias]: each for alias, each in table[name].items()} for name in shown}
        chart = charts.lines(title, "step", "value", series)
    else:
        chart = charts.bars(title, "value", {f"{n}, {alias}": each for n in shown for alias, each in table[n].items()})
    summary = {"models": list(found), "values": {n: [each.value for each in table[n].values()] for n in shown[:4]}}
    return Result(summary, chart, effects, details={"table": table, "steps": by_step, "weights": stamps})


PRIMITIVE = Primitive(compare, CompareParams, needs=(), example={"experiment": "e2"})
