"""Runs one experiment, from the caller's arguments to the notebook. Nothing is written unless all of it succeeds."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from typing import Any

from glassbox.backends.protocol import Backend
from glassbox.backends.table import lacking
from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.progress import Progress
from glassbox.core.schema import Json, parse
from glassbox.core.stats import Estimate
from glassbox.lab import datasets
from glassbox.lab.bench import Bench
from glassbox.lab.metrics import MetricName
from glassbox.lab.primitive import Params, Primitive, Result
from glassbox.lab.primitives import PRIMITIVES
from glassbox.lab.records import plain
from glassbox.lab.saved import Saved, saves
from glassbox.lab.sweeps import Parts
from glassbox.notebook.investigation import FIRST_MODEL, Investigation, require_budget

_STRONGEST, _ALL_SHOWN = 16, 40
_ASKED = ("primitive", "dataset", "params", "metric", "corruption")
_BRIEF = (*_ASKED, "model", "backend", "precision", "grade", "rows", "summary", "intervals", "strongest", "notes")


@dataclass(frozen=True)
class Setting:
    """Where an experiment or an attempt takes place."""

    investigation: Investigation
    backend: Backend
    alias: str | None
    """Of the model, unless it is the investigation's first."""
    progress: Progress
    beside: Callable[[str | None, Backend], Backend]
    """Opens another of the investigation's models, and keeps the given one."""


class _Others:
    def __init__(self, setting: Setting, chosen: datasets.Chosen, saved: Saved) -> None:
        self._setting, self._chosen, self._saved = setting, chosen, saved

    def names(self) -> dict[str, str]:
        return {
            alias or FIRST_MODEL: alias or entry["options"].get("revision") or entry["model"].rpartition("/")[2]
            for alias, entry in self._setting.investigation.models().items()
        }

    def backend(self, alias: str) -> Backend:
        backend = self._setting.beside(None if alias == FIRST_MODEL else alias, self._setting.backend)
        datasets.require_same_tokens(self._chosen.dataset, backend)
        return backend

    def repeat(self, id: str, alias: str) -> Json:
        entry, dataset = self._setting.investigation.entry(id), self._chosen.dataset
        if entry.get("primitive") in (None, "compare") or entry["dataset"] != dataset.name:
            raise GlassboxError("bad_argument", f"{id} is no experiment on '{dataset.name}' that can be compared.")
        setting = replace(self._setting, backend=self.backend(alias))
        chosen = datasets.Chosen(dataset, entry["corruption"], is_new=False)
        params = entry["params"] | ({"name": "compared"} if entry["primitive"] == "direction" else {})
        if entry["primitive"] == "sae":
            params = {key: value for key, value in params.items() if key not in ("source", "site", "centre")}
        return perform(setting, chosen, self._saved, entry["primitive"], params)[0]


def checked(name: str, given: Json) -> tuple[Primitive, Params]:
    """Quick, so that a slip is refused before a model is loaded."""
    if name not in PRIMITIVES:
        raise GlassboxError("bad_argument", f"Unknown primitive '{name}'. {suggest(name, PRIMITIVES)}")
    return PRIMITIVES[name], parse(PRIMITIVES[name].params, given, f"params of {name}")


def run_experiment(setting: Setting, name: str, dataset: str | Json, given: Json) -> Json:
    """Returns the notebook's entry."""
    investigation = setting.investigation
    chosen, cost = datasets.choose(investigation, setting.backend, dataset), checked(name, given)[0].cost
    started = time.perf_counter()
    parts = parts_for(setting, chosen, name, given)
    record, files = perform(setting, chosen, Saved(investigation), name, given, parts)
    record["seconds"] = round(time.perf_counter() - started, 2)
    body = {key: record[key] for key in _BRIEF} | ({"files": list(files)} if files else {})
    if hidden := len(record["effects"]) - len(record["strongest"]):
        body["more"] = f"notebook_read with this id and the field effects has {hidden:,} more."
    with investigation.log.writing() as writer:
        if cost:
            require_budget(writer.entries)
        if saved := saves(record):
            Saved(investigation).require_new(saved)
        if chosen.is_new:
            datasets.store(investigation, writer, chosen.dataset)
        for path, data in files.items():
            investigation.write(path, data)
        entry = investigation.commit(writer, "experiment", {**body, "cost": cost}, record)
    parts.discard()
    return entry


def parts_for(setting: Setting, chosen: datasets.Chosen, *call: object) -> Parts:
    """Those of this call, on these very rows, weights and code."""
    weights = [entry["hash"] for entry in setting.investigation.models().values() if entry["alias"]]
    rows = chosen.dataset.model_dump_json(include={"working"})
    stamp = asdict(setting.backend.stamp)
    return Parts(setting.investigation, version("glassbox-lab"), stamp, weights, rows, chosen.corruption, *call)


def perform(
    setting: Setting, chosen: datasets.Chosen, saved: Saved, name: str, given: Json, parts: Parts | None = None
) -> tuple[Json, Mapping[str, bytes]]:
    """The experiment's record and its exports. Records nothing."""
    primitive, params = checked(name, given)
    if not setting.backend.offers.issuperset(primitive.needs):
        raise lacking(setting.backend.stamp.backend, f"run {name}", primitive.needs)
    bench = _narrowed(open_bench(setting, chosen, saved, parts), params)
    if chosen.is_new or not primitive.cost:
        bench.notes += chosen.dataset.notes
        bench.set_aside += chosen.dataset.set_aside
        if count := len(chosen.dataset.set_aside):
            bench.notes.append(f"{count} rows cannot be used at all; tokens gives the reasons.")
    result = primitive.run(bench, params)
    return _record(name, params, bench, result) | {"model": setting.alias}, result.files


def open_bench(setting: Setting, chosen: datasets.Chosen, saved: Saved, parts: Parts | None = None) -> Bench:
    """With all the working rows, and the dataset's own corruption and metric."""
    dataset = chosen.dataset
    metric: MetricName = "logit_diff" if any(row.wrong not in (None, []) for row in dataset.rows) else "logprob"
    corruption = dataset.corruption(chosen.corruption)
    bench = Bench(setting.backend, dataset, dataset.working, corruption, metric, saved, setting.progress)
    return replace(bench, parts=parts or Parts(), others=_Others(setting, chosen, saved))


def _narrowed(bench: Bench, params: Params) -> Bench:
    if not (rows := bench.rows):
        raise GlassboxError(
            "bad_dataset", f"Every row of '{bench.dataset.name}' is sealed. Add rows, or lower holdout."
        )
    if params.rows:
        # The same shuffle every time, so that a larger sample holds a smaller one.
        rows = sorted(random.Random(0).sample(rows, len(rows))[: params.rows], key=lambda row: row.row)
    corruption = bench.dataset.corruption(params.corruption or bench.corruption)
    return replace(bench, rows=rows, corruption=corruption, metric_name=params.metric or bench.metric_name)


def _record(name: str, params: Params, bench: Bench, result: Result) -> Json:
    estimates = {key: value for key, value in result.summary.items() if isinstance(value, Estimate)}
    strongest = sorted(result.effects, key=lambda site: -abs(result.effects[site].value))
    strongest = strongest if len(strongest) <= _ALL_SHOWN else strongest[:_STRONGEST]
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
            "named": list(
                dict.fromkeys(end for name in (*strongest[:_STRONGEST], *_texts(asked)) for end in name.split("->"))
            ),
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
