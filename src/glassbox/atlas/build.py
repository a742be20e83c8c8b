"""Runs the built-in scientist over models and tasks, and enters every outcome in the index."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from glassbox.atlas import index
from glassbox.atlas.cluster import Failure, spread
from glassbox.atlas.index import NOT_RUN, AtlasEntry
from glassbox.atlas.page import write_page
from glassbox.backends.registry import backend_info
from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.progress import Progress, Say
from glassbox.core.schema import Json
from glassbox.core.trust import user_path
from glassbox.data.spec import tasks
from glassbox.records.primitives import BaselineRecord, behavior_rate
from glassbox.records.verification import worded
from glassbox.scientist import builtin
from glassbox.scientist.client import LabClient
from glassbox.scientist.request import Request
from glassbox.tools.lab import Lab


def requests_for(
    models: Sequence[str], chosen: Sequence[str], backend: str, budget: int, options: Json
) -> list[Request]:
    """Return a request for each model and chosen task. If none is chosen, that is every built-in task."""
    backend_info(backend)
    known = tasks()
    for task in chosen:
        if task not in known:
            raise GlassboxError("bad_argument", f"There is no task '{task}'. {suggest(task, known)}")
    return [
        Request(model, backend, task, name=f"{_name(model, backend, options)}-{task}", budget=budget, options=options)
        for model in dict.fromkeys(Path(model).as_posix() if _is_local(model) else model for model in models)
        for task in dict.fromkeys(chosen or known)
    ]


def _is_local(model: str) -> bool:
    return user_path(model).exists()


def _variant(options: Json) -> str:
    """Another revision, or 16 bits that were asked for, are other weights, with entries of their own."""
    revision = f"@{options['revision']}" if "revision" in options else ""
    return revision + (f" in {options['precision']}" if options.get("precision") in ("bfloat16", "float16") else "")


def _name(model: str, backend: str, options: Json) -> str:
    """Name a model's investigations. Folders of many runs share their last names, so a path goes by its hash too."""
    if _is_local(model):
        model = f"{Path(model).resolve().name}-{hashlib.sha256(model.encode()).hexdigest()[:6]}"
    suffix = "" if backend == "local-full" else f"-{backend}"
    return re.sub(r"[^\w.]+", "-", (model + _variant(options))[-48:] + suffix).strip("-.")


def build(home: Path, requests: Sequence[Request], ray: str | None, progress: Progress, say: Say) -> list[AtlasEntry]:
    """Return the requests' entries. Nothing runs twice, but a local model is opened again, in case it has changed."""
    path = home / index.INDEX
    entries = {entry.key: entry for entry in index.read(path)}

    due = [_due(request, entries.get(_key(request))) for request in requests]
    for request, result in spread(_investigate, list(filter(None, due)), home, ray, progress, say):
        if isinstance(result, Failure):
            entry = AtlasEntry(**_subject(request), verdict=NOT_RUN, caveats=[result.message])
        else:
            entry = result
        entries[entry.key] = entry
        write_page(index.add(path, entry), path)
        say(f"{entry.model}, {entry.behavior}: {worded(entry.verdict, entry.explains, entry.steps)}")
    return [entries[_key(request)] for request in requests]


def _due(request: Request, entry: AtlasEntry | None) -> Request | None:
    """Return the request as it must run, or None if its entry stands."""
    if entry is None or entry.verdict == NOT_RUN:
        return request
    if request.options.get("precision") == "float32" and (entry.precision or "").endswith("float16"):
        return replace(request, name=f"{request.name}-float32")
    if _is_local(request.model) or entry.budget < request.budget:
        return replace(request, name=entry.investigation)
    return None


def _key(request: Request) -> tuple[str, str, str]:
    return request.model + _variant(request.options), request.backend or "", request.task or ""


def _subject(request: Request) -> Json:
    """Return the fields of an entry that are known before it has run."""
    model, backend, behavior = _key(request)
    task = tasks()[behavior]
    return {
        "behavior": behavior,
        "area": task.area,
        "about": task.about,
        "model": model,
        "backend": backend,
        "budget": request.budget,
    }


def _investigate(lab: Lab, request: Request, say: Say) -> AtlasEntry:
    say(f"Investigating {request.task} in {request.model}")
    outcome = builtin.run(lab, request)
    client = LabClient(lab, outcome.investigation, {"name": request.task}, say)
    baseline = client.recalled(BaselineRecord)
    rate = behavior_rate(baseline) if baseline else None
    attempts = client.attempts()
    return AtlasEntry(
        **_subject(request),
        investigation=outcome.investigation,
        verdict=outcome.report.verdict,
        explains=outcome.report.explains,
        steps=outcome.report.steps,
        mechanism=outcome.report.mechanism,
        circuit=outcome.report.circuit,
        caveats=outcome.report.caveats,
        fingerprint=client.model.fingerprint,
        precision=client.model.precision,
        accuracy=rate.value if rate else None,
        checks=attempts[-1].checks.by_name() if attempts else {},
        predict=attempts[-1].predict if attempts else None,
    )
