"""Runs the built-in scientist over models and tasks, and enters every outcome in the index."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from glassbox.atlas import index
from glassbox.atlas.cluster import spread
from glassbox.atlas.index import NOT_RUN, Entry
from glassbox.atlas.page import write_page
from glassbox.backends.table import backend_entry
from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.progress import Progress, Say
from glassbox.core.schema import Json
from glassbox.core.thresholds import behavior_rate
from glassbox.data.spec import tasks
from glassbox.scientist import builtin
from glassbox.scientist.desk import Desk
from glassbox.scientist.request import Request
from glassbox.tools.lab import Lab


def requests_for(models: Sequence[str], chosen: Sequence[str], backend: str, budget: int) -> list[Request]:
    """Without any chosen, every built-in task."""
    backend_entry(backend)
    known = tasks()
    if unknown := [task for task in chosen if task not in known]:
        raise GlassboxError("bad_argument", f"There is no task '{unknown[0]}'. {suggest(unknown[0], known)}")
    return [
        Request(model, backend, task, name=f"{_name(model, backend)}-{task}", budget=budget)
        for model in dict.fromkeys(Path(model).as_posix() if _is_local(model) else model for model in models)
        for task in dict.fromkeys(chosen or known)
    ]


def _is_local(model: str) -> bool:
    return Path(model).expanduser().exists()


def _name(model: str, backend: str) -> str:
    """Folders of many runs share their last names, so a path goes by its hash too."""
    if _is_local(model):
        model = f"{Path(model).resolve().name}-{hashlib.sha256(model.encode()).hexdigest()[:6]}"
    return re.sub(r"[^\w.]+", "-", model[-48:] + f"-{backend}" * (backend != "local-full")).strip("-.")


def build(home: Path, requests: Sequence[Request], ray: str | None, progress: Progress, say: Say) -> list[Entry]:
    """The requests' entries. Nothing runs twice, but a local model is opened again, in case it has changed."""
    path, known = home / index.INDEX, tasks()
    entries = {entry.key: entry for entry in index.read(path)}

    def is_done(request: Request) -> bool:
        entry = None if _is_local(request.model) else entries.get(_key(request))
        return entry is not None and entry.verdict != NOT_RUN and entry.budget >= request.budget

    for request, outcome in spread(_investigate, [r for r in requests if not is_done(r)], home, ray, progress, say):
        model, backend, behavior = _key(request)
        if "error" in outcome:
            outcome = {"verdict": NOT_RUN, "caveats": [outcome["error"]]}
        about = {name: known[behavior][name] for name in ("area", "about")}
        entry = Entry(behavior=behavior, model=model, backend=backend, budget=request.budget, **about, **outcome)
        entries[entry.key] = entry
        write_page(index.add(path, entry), path)
        say(f"{model}, {behavior}: {entry.verdict}")
    return [entries[_key(request)] for request in requests]


def _key(request: Request) -> tuple[str, str, str]:
    return request.model, request.backend, request.task or ""


def _investigate(lab: Lab, request: Request, say: Say) -> Json:
    say(f"Investigating {request.task} in {request.model}")
    report = builtin.run(lab, request)
    overview = lab.notebook_read(investigation=report["investigation"])
    desk = Desk(lab, report["investigation"], {"name": request.task}, say)
    baseline, attempt = desk.recalled("baseline"), overview["verdict"]
    return {
        **{name: report[name] for name in ("investigation", "verdict", "mechanism", "circuit", "caveats")},
        **{name: overview["model"][name] for name in ("fingerprint", "precision")},
        **{name: desk.read(attempt["id"], name) for name in ("checks", "predict") if attempt},
        "accuracy": baseline and behavior_rate(baseline["summary"]),
    }
