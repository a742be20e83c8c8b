"""Runs everything that an investigation recorded again, with no scientist, to see what differs or on other weights."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Progress
from glassbox.core.schema import Json
from glassbox.core.thresholds import Thresholds
from glassbox.data.rows import Example
from glassbox.lab import datasets, runner
from glassbox.lab.programs.sandbox import sandboxed
from glassbox.lab.programs.source import Program
from glassbox.lab.saved import Saved
from glassbox.notebook.investigation import FIRST_MODEL, Investigation
from glassbox.tools.lab import Lab
from glassbox.tools.models import Models
from glassbox.verify.attempt import judge
from glassbox.verify.hypothesis import repeated

_EXPERIMENT = ("rows", "summary", "effects", "per_row")
_ATTEMPT = ("verdict", "mechanism", "rows", "checks", "variables", "evidence", "members", "controls", "per_row")
_SHOWN = 5


def replay(investigation: Investigation, tolerance: float, progress: Progress) -> Json:
    """Two numbers differ if they are further apart than `tolerance`, both absolutely and relatively. Writes nothing."""
    models, contents = Models(), investigation.require().log.read()
    entries = [entry for entry in contents.entries if entry["kind"] in ("experiment", "verification")]
    differing = {}
    for number, entry in enumerate(entries):
        progress(f"replaying {entry['id']}", number / len(entries))
        setting = models.setting(investigation, entry["model"], progress)
        try:
            stored = investigation.record(entry)
            again = _again(setting, stored, [e for e in entries[:number] if e["kind"] == "verification"])
            fields = _EXPERIMENT if entry["kind"] == "experiment" else _ATTEMPT
            # The notebook repeats a record's headline, and the report reads both.
            pairs = [
                (field, each[field], again[field]) for each in (stored, entry) for field in fields if field in each
            ]
            found = dict.fromkeys(line for pair in pairs for line in islice(_differences(*pair, tolerance), _SHOWN))
        except GlassboxError as error:
            found = {error.message: None}
        if found:
            differing[entry["id"]] = list(found)[:_SHOWN]
    return {
        "investigation": investigation.name,
        "replayed": len(entries),
        "differing": differing,
        "problems": contents.problems,
    }


def across(investigation: Investigation, checkpoints: Sequence[str], progress: Progress) -> Json:
    """Adds each checkpoint under an alias, and compares each experiment of the first model on them."""
    first, name, compared = investigation.model(), investigation.name, {}
    with Lab(investigation.folder.parent, progress=progress) as lab:
        aliases = []
        for given in checkpoints:
            model, _, revision = (given, "", "") if Path(given).exists() else given.partition("@")
            alias = revision or Path(given).resolve().name
            aliases.append(alias := f"{Path(given).resolve().parent.name}/{alias}" if alias in aliases else alias)
            options = first["options"] | {"revision": revision or None, "backend": first["backend"]}
            lab.load_model(model, alias=alias, investigation=name, **options)
        for entry in investigation.entries("experiment"):
            if entry["cost"] and entry["model"] is None and entry["primitive"] != "compare":
                params = {"experiment": entry["id"], "models": [FIRST_MODEL] * (len(aliases) == 1) + aliases}
                try:
                    reply = lab.run_experiment("compare", entry["dataset"], params, investigation=name)
                    compared[entry["id"]] = {key: reply[key] for key in ("id", "plot", "record", "notes")}
                except GlassboxError as error:
                    compared[entry["id"]] = {"error": error.message}
    return {"investigation": name, "compared": compared}


def _again(setting: runner.Setting, stored: Json, earlier: list[Json]) -> Json:
    dataset = {"name": stored["dataset"], "corruption": stored["corruption"]}
    chosen = datasets.choose(setting.investigation, setting.backend, dataset)
    saved = Saved(setting.investigation, before=stored["id"])
    if "primitive" in stored:
        return runner.perform(setting, chosen, saved, stored["primitive"], stored["params"])[0]
    rows = [Example.model_validate(row) for row in stored["examples"]]
    hypothesis = repeated(stored, Thresholds(**stored["thresholds"]), len(rows))
    with sandboxed(Program(hypothesis.predict)) as sandbox:
        return judge(replace(runner.open_bench(setting, chosen, saved), rows=rows), sandbox, hypothesis, earlier)


def _differences(path: str, stored: Any, again: Any, tolerance: float) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(again, dict):
        # A later version may add a field, but never drops one.
        for key in stored:
            yield from _differences(f"{path}[{key}]", stored[key], again.get(key), tolerance)
    elif isinstance(stored, list) and isinstance(again, list) and len(stored) == len(again):
        for index, pair in enumerate(zip(stored, again, strict=True)):
            yield from _differences(f"{path}[{index}]", pair[0], pair[1], tolerance)
    elif isinstance(stored, float) and isinstance(again, float):
        if not math.isclose(stored, again, rel_tol=tolerance, abs_tol=tolerance):
            yield f"{path} was {stored:.6g}, and now is {again:.6g}"
    elif stored != again:
        yield f"{path} was {stored!r:.80}, and now is {again!r:.80}"
