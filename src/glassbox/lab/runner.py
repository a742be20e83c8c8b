"""Runs one experiment, from the caller's arguments to the notebook. Nothing is written unless all of it succeeds."""

import random
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from glassbox.backends.protocol import Backend
from glassbox.backends.table import able_backends
from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.progress import Progress
from glassbox.core.schema import Json, parse
from glassbox.core.stats import Estimate
from glassbox.data.dataset import Dataset
from glassbox.lab import datasets
from glassbox.lab.bench import Bench
from glassbox.lab.metrics import MetricName
from glassbox.lab.primitive import Params, Primitive, Result
from glassbox.lab.primitives import PRIMITIVES
from glassbox.lab.records import plain
from glassbox.notebook.investigation import Investigation, require_budget

_STRONGEST = 16


def checked(name: str, given: Json) -> tuple[Primitive, Params]:
    """Quick, so that a slip is refused before a model is loaded."""
    if name not in PRIMITIVES:
        raise GlassboxError("bad_argument", f"Unknown primitive '{name}'. {suggest(name, PRIMITIVES)}")
    return PRIMITIVES[name], parse(PRIMITIVES[name].params, given, f"params of {name}")


def run_experiment(
    investigation: Investigation, backend: Backend, name: str, dataset: str | Json, given: Json, progress: Progress
) -> Json:
    """Returns the notebook's entry."""
    primitive, params = checked(name, given)
    if backend.stamp.backend not in (able := able_backends(primitive.needs)):
        raise GlassboxError("unsupported", f"{backend.stamp.backend} cannot run {name}. Use {' or '.join(able)}.")
    chosen = datasets.choose(investigation, backend, dataset)
    bench = _bench(backend, chosen, params, progress)
    if chosen.is_new or not primitive.cost:
        bench.notes += chosen.dataset.notes
        bench.set_aside += chosen.dataset.set_aside
        if count := len(chosen.dataset.set_aside):
            bench.notes.append(f"{count} rows cannot be used at all; tokens gives the reasons.")
    started = time.perf_counter()
    result = primitive.run(bench, params)
    record = _record(name, params, bench, result) | {"seconds": round(time.perf_counter() - started, 2)}
    brief = ("primitive", "dataset", "params", "metric", "corruption", "backend", "precision", "grade", "rows")
    body = {key: record[key] for key in (*brief, "summary", "intervals", "strongest", "notes")}
    with investigation.log.writing() as writer:
        if primitive.cost:
            require_budget(writer.entries)
        if chosen.is_new:
            datasets.store(investigation, writer, chosen.dataset)
        return investigation.commit(writer, "experiment", {**body, "cost": primitive.cost}, record)


def default_metric(dataset: Dataset) -> MetricName:
    return "logit_diff" if any(row.wrong not in (None, []) for row in dataset.rows) else "logprob"


def _bench(backend: Backend, chosen: datasets.Chosen, params: Params, progress: Progress) -> Bench:
    dataset, rows = chosen.dataset, chosen.dataset.working
    if not rows:
        raise GlassboxError("bad_dataset", f"Every row of '{dataset.name}' is sealed. Add rows, or lower holdout.")
    if params.rows:
        # The same shuffle every time, so that a larger sample holds a smaller one.
        rows = sorted(random.Random(0).sample(rows, len(rows))[: params.rows], key=lambda row: row.row)
    corruption = dataset.corruption(params.corruption or chosen.corruption)
    return Bench(backend, dataset, rows, corruption, params.metric or default_metric(dataset), progress)


def _record(name: str, params: Params, bench: Bench, result: Result) -> Json:
    estimates = {key: value for key, value in result.summary.items() if isinstance(value, Estimate)}
    strongest = sorted(result.effects, key=lambda site: -abs(result.effects[site].value))[:_STRONGEST]
    asked = params.model_dump(mode="json", exclude_unset=True)
    record: Json = plain(
        {
            "primitive": name,
            "dataset": bench.dataset.name,
            "params": asked,
            "metric": bench.metric_name,
            "corruption": bench.corruption,
            **asdict(bench.backend.stamp),
            "rows": len(bench.rows),
            "summary": {**result.summary, **{key: estimate.value for key, estimate in estimates.items()}},
            "intervals": {key: estimate.interval for key, estimate in estimates.items()},
            "strongest": [
                {"site": site, "effect": result.effects[site].value, "interval": result.effects[site].interval}
                for site in strongest
            ],
            "effects": {site: estimate.value for site, estimate in result.effects.items()},
            "effect_intervals": {site: estimate.interval for site, estimate in result.effects.items()},
            "named": list(dict.fromkeys([*strongest, *_texts(asked)])),
            "notes": bench.notes,
            "set_aside": [each.model_dump() for each in bench.set_aside],
            "per_row": {"row": [row.row for row in bench.rows], **result.per_row},
            "chart": result.chart,
            **result.details,
        }
    )
    return record


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _texts(child)
