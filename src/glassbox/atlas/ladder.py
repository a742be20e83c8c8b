"""A ladder: predictions that are fixed beforehand, tried on one model after another.

Each rung is an investigation in `runs/`, beside the ladder's file. The predictions enter its notebook before any
experiment, so they cannot be changed to fit.
"""

import hashlib
import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from pydantic import Field, JsonValue, model_validator

from glassbox.atlas.cluster import spread
from glassbox.atlas.predictions import Bound, FewHeads, NoEstimate, Outcome, Prediction, Subject
from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.progress import Progress, Say
from glassbox.core.schema import Json, Schema, parse
from glassbox.lab.runner import checked
from glassbox.notebook.investigation import Investigation
from glassbox.notebook.log import require_format
from glassbox.tools.lab import Lab

FORMAT = 1
RUNS = "runs"


class Rung(Schema):
    name: str = Field(description="Also its investigation's.")
    model: str = Field(description="A name on the Hub, or a path from the ladder's folder.")
    backend: str = "local-full"
    provenance: str = Field(description="Who made the weights, and what was done to them since.")
    options: dict[str, JsonValue] = Field({}, description="More arguments of load_model.")
    on_request: bool = Field(False, description="Run it only when it is named.")

    @model_validator(mode="after")
    def _own_options(self) -> Self:
        if taken := self.options.keys() & {"model", "backend", "investigation", "question", "alias"}:
            raise ValueError(f"The ladder sets {min(taken)} itself. Take it out of options")
        return self


class Ladder(Schema):
    format: int
    question: str
    dataset: dict[str, JsonValue] = Field(description="As in run_experiment. A path starts from the ladder's folder.")
    predictions: list[Prediction] = Field(min_length=1)
    rungs: list[Rung] = Field(min_length=1)

    @model_validator(mode="after")
    def _names(self) -> Self:
        for names in ([each.name for each in self.predictions], [rung.name.lower() for rung in self.rungs]):
            if len(set(names)) < len(names):
                raise ValueError("Two predictions or two rungs have one name. Rename one")
        for number, each in enumerate(self.predictions):
            earlier = [other.name for other in self.predictions[:number] if isinstance(other, FewHeads)]
            if isinstance(each, Bound) and each.sites_of not in (None, *earlier):
                raise ValueError(f"sites_of in {each.name} must name an earlier prediction of the kind few_heads")
        return self


@dataclass(frozen=True)
class _Job:
    ladder: Ladder
    rung: Rung
    folder: Path

    @property
    def investigation(self) -> Investigation:
        return Investigation(self.folder / RUNS, self.rung.name)

    @property
    def dataset(self) -> Json:
        given: Json = {"name": "ladder", "holdout": 0, **self.ladder.dataset}
        return given | ({"path": str(self.folder / str(given["path"]))} if "path" in given else {})

    @property
    def promise(self) -> str:
        """All that the rung's results depend on."""
        fixed = self.ladder.model_dump(include={"dataset", "predictions"}, exclude_defaults=True)
        if (rows := Path(self.dataset.get("path", ""))).is_file():
            fixed["rows"] = hashlib.sha256(rows.read_bytes()).hexdigest()
        return json.dumps(fixed | self.rung.model_dump(exclude={"name", "on_request"}), sort_keys=True)


class _Unfinished(Exception):
    """A prediction needs an experiment that has not run."""


def read_ladder(path: Path) -> Ladder:
    try:
        stored = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise GlassboxError("bad_file", f"Cannot read '{path}' as TOML: {error}. Mend it.") from None
    if isinstance(stored.get("format"), int):
        require_format(stored, f"'{path}'", FORMAT)
    return parse(Ladder, stored, f"'{path}'", "bad_file")


def climb(
    ladder: Ladder, folder: Path, names: Sequence[str], ray: str | None, progress: Progress, say: Say
) -> dict[str, str]:
    """Runs what the named rungs, or all usual ones, still lack. Returns the errors, by rung."""
    rungs = {rung.name: rung for rung in ladder.rungs}
    if unknown := [name for name in names if name not in rungs]:
        raise GlassboxError("bad_argument", f"There is no rung '{unknown[0]}'. {suggest(unknown[0], rungs)}")
    chosen = [rung for rung in ladder.rungs if (rung.name in names if names else not rung.on_request)]
    # A local model is opened even so, in case it has changed.
    due = [rung for rung in chosen if outcomes(ladder, rung, folder) is None or (folder / rung.model).exists()]
    jobs = [_Job(ladder, rung, folder.resolve()) for rung in due]
    ended = spread(_climb_rung, jobs, folder / RUNS, ray, progress, say)
    return {job.rung.name: result["error"] for job, result in ended if "error" in result}


def outcomes(ladder: Ladder, rung: Rung, folder: Path) -> dict[str, Outcome] | None:
    """From the rung's notebook alone. None unless it is complete."""
    job = _Job(ladder, rung, folder)
    try:
        return _judged(job, None) if _is_promised(job) else None
    except _Unfinished:
        return None


def _is_promised(job: _Job) -> bool:
    promises = job.investigation.entries("hypothesis")
    if promises and promises[0]["text"] != job.promise:
        raise GlassboxError(
            "bad_argument",
            f"The predictions, the dataset or the rung have changed since '{job.rung.name}' ran. Restore them, or "
            f"move {RUNS}/{job.rung.name} away to start it anew.",
        )
    return bool(promises)


def _climb_rung(lab: Lab, job: _Job, say: Say) -> Json:
    rung, name = job.rung, job.rung.name
    say(f"Running {name}")
    model = str(job.folder / rung.model) if (job.folder / rung.model).exists() else rung.model
    options: Json = rung.options
    lab.load_model(model, investigation=name, backend=rung.backend, question=job.ladder.question, **options)
    if not _is_promised(job):
        lab.notebook_append(job.promise, kind="hypothesis", investigation=name)
    for prediction, outcome in _judged(job, lab).items():
        say(f"  {prediction} {outcome}")
    return {}


def _judged(job: _Job, lab: Lab | None) -> dict[str, Outcome]:
    """With a lab, what the notebook lacks is run."""
    investigation, dataset = job.investigation, job.dataset

    def run(primitive: str, params: Json) -> Json:
        stored = checked(primitive, params)[1].model_dump(mode="json", exclude_unset=True)
        for entry in investigation.entries("experiment"):
            asked = entry["primitive"], entry["params"], entry["dataset"], entry["model"]
            if asked == (primitive, stored, dataset["name"], None):
                return investigation.record(entry)
        refused = f"{primitive} {json.dumps(params)} was refused: "
        for note in (each for each in investigation.entries("note") if each["text"].startswith(refused)):
            raise NoEstimate(note["id"], note["text"].removeprefix(refused))
        if lab is None:
            raise _Unfinished
        try:
            reply = lab.run_experiment(primitive, dataset, params, investigation=investigation.name)
        except GlassboxError as error:
            if error.code != "bad_dataset" or primitive == "tokens":
                raise
            note = lab.notebook_append(refused + error.message, investigation=investigation.name)
            raise NoEstimate(note["id"], error.message) from None
        return investigation.record(investigation.entry(reply["id"]))

    run("tokens", {})
    subject = Subject(run, len(investigation.model()["architecture"]["layers"]), {})
    for prediction in job.ladder.predictions:
        try:
            subject.found[prediction.name] = prediction.judge(subject)
        except NoEstimate as reason:
            subject.found[prediction.name] = Outcome(None, str(reason), [reason.id])
    return subject.found
