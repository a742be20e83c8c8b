"""A *ladder* tests preregistered predictions on a series of models, its *rungs*.

Each rung is an investigation in `runs/`, beside the ladder's file. The predictions are entered in its notebook before
any experiment runs, so they cannot be changed to fit. More may be appended later, and are entered in the same way.
"""

import hashlib
import json
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

from pydantic import Field, JsonValue, model_validator

from glassbox.atlas.cluster import Failure, spread
from glassbox.atlas.predictions import Bound, FewHeads, ModelUnderTest, NoEstimate, Outcome, Prediction, Variable
from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.progress import Progress, Say
from glassbox.core.schema import Json, Schema, parse
from glassbox.experiments.runner import primitive_named
from glassbox.notebook.folder import ARCHIVE_SUFFIX
from glassbox.notebook.investigation import Investigation
from glassbox.records.base import require_format
from glassbox.records.entries import ExperimentEntry, NoteEntry
from glassbox.records.experiment import ExperimentRecord
from glassbox.tools.lab import Lab
from glassbox.tools.replies import ExperimentReply
from glassbox.tools.reply_dict import typed

FORMAT = 1
RUNS = "runs"


class Rung(Schema):
    name: str = Field(description="The rung's name, which is also its investigation's.")
    model: str = Field(description="A name on the Hub, or a path from the ladder's folder.")
    backend: str = "local-full"
    provenance: str = Field(description="Who made the weights, and what was done to them since.")
    options: dict[str, JsonValue] = Field({}, description="More arguments of load_model.")
    on_request: bool = Field(False, description="Run it only when it is named.")

    @model_validator(mode="after")
    def _own_options(self) -> Self:
        taken = self.options.keys() & {"model", "backend", "investigation", "question", "alias"}
        if taken:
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
        for names in ([prediction.name for prediction in self.predictions], [rung.name.lower() for rung in self.rungs]):
            if len(set(names)) < len(names):
                raise ValueError("Two predictions or two rungs have one name. Rename one")
        for number, prediction in enumerate(self.predictions):
            earlier = [other.name for other in self.predictions[:number] if isinstance(other, FewHeads)]
            if isinstance(prediction, Bound) and prediction.sites_of not in (None, *earlier):
                raise ValueError(f"sites_of in {prediction.name} must name an earlier prediction of the kind few_heads")
            if isinstance(prediction, Variable) and prediction.found_in not in (rung.name for rung in self.rungs):
                raise ValueError(f"found_in in {prediction.name} must name a rung")
        return self


@dataclass(frozen=True)
class _RungRun:
    ladder: Ladder
    rung: Rung
    folder: Path

    @property
    def investigation(self) -> Investigation:
        return Investigation(self.folder / RUNS, self.rung.name)

    @property
    def files(self) -> list[Path]:
        given = self.ladder.dataset.get("path", [])
        return [self.folder / str(path) for path in (given if isinstance(given, list) else [given])]

    @property
    def dataset(self) -> Json:
        given: Json = {"name": "ladder", "holdout": 0, **self.ladder.dataset}
        return given | ({"path": list(map(str, self.files))} if self.files else {})

    def registration(self, count: int) -> str:
        """Return all that the results of the first predictions depend on, as it is entered in the notebook."""
        fixed = self.ladder.model_dump(
            include={"dataset": True, "predictions": set(range(count))}, exclude_defaults=True
        )
        if digests := [hashlib.sha256(file.read_bytes()).hexdigest() for file in self.files if file.is_file()]:
            fixed["rows"] = " ".join(digests)
        return json.dumps(fixed | self.rung.model_dump(exclude={"name", "on_request"}), sort_keys=True)


class _Unfinished(Exception):
    """A prediction needs an experiment that has not run."""


def read_ladder(path: Path) -> Ladder:
    try:
        stored = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise GlassboxError("bad_file", f"Cannot read '{path}' as TOML: {error}. Fix it.") from None
    if isinstance(stored.get("format"), int):
        require_format(stored, f"'{path}'", FORMAT)
    return parse(Ladder, stored, f"'{path}'", "bad_file")


def climb(
    ladder: Ladder, folder: Path, names: Sequence[str], ray: str | None, progress: Progress, say: Say
) -> dict[str, str]:
    """Run what the named rungs, or all the usual ones, still lack. Return the errors, by rung."""
    known = [rung.name for rung in ladder.rungs]
    for name in names:
        if name not in known:
            raise GlassboxError("bad_argument", f"There is no rung '{name}'. {suggest(name, known)}")
    chosen = [rung for rung in ladder.rungs if (rung.name in names if names else not rung.on_request)]
    # A local model is opened even so, in case it has changed.
    unfinished = [rung for rung in chosen if len(outcomes(ladder, rung, folder)) < len(ladder.predictions)]
    due = [rung for rung in chosen if rung in unfinished or (folder / rung.model).exists()]
    runs = [_RungRun(ladder, rung, folder.resolve()) for rung in due]
    ended = spread(_climb_rung, runs, folder / RUNS, ray, progress, say)
    return {run.rung.name: result.message for run, result in ended if isinstance(result, Failure)}


def outcomes(ladder: Ladder, rung: Rung, folder: Path) -> dict[str, Outcome]:
    """Judge the predictions from the rung's notebook alone, as far as they have run."""
    run = _RungRun(ladder, rung, folder)
    counts = registered(ladder, rung, folder)
    judged: dict[str, Outcome] = {}
    if counts:
        with suppress(_Unfinished):
            judged.update(islice(_judged(run, None), counts[-1]))
    return judged


def registered(ladder: Ladder, rung: Rung, folder: Path) -> list[int]:
    """Return the number of predictions at each registration in the notebook. Refuse any that have changed."""
    run = _RungRun(ladder, rung, folder)
    count_of = {run.registration(count): count for count in range(1, len(ladder.predictions) + 1)}
    notes = [note.text for note in run.investigation.entries(NoteEntry) if note.kind == "hypothesis"]
    entered = notes[:1] + [text for text in notes[1:] if text.startswith('{"')]
    if any(text not in count_of for text in entered):
        raise GlassboxError(
            "bad_argument",
            f"The predictions, the dataset or the rung have changed since '{rung.name}' ran. Restore them, or move "
            f"{RUNS}/{rung.name} and any {RUNS}/{rung.name}{ARCHIVE_SUFFIX} away to start it anew.",
        )
    return [count_of[text] for text in entered]


def _climb_rung(lab: Lab, run: _RungRun, say: Say) -> None:
    rung = run.rung
    say(f"Running {rung.name}")
    model = str(run.folder / rung.model) if (run.folder / rung.model).exists() else rung.model
    options: Json = rung.options
    lab.load_model(model, investigation=rung.name, backend=rung.backend, question=run.ladder.question, **options)
    count = len(run.ladder.predictions)
    if count not in registered(run.ladder, rung, run.folder):
        lab.notebook_append(run.registration(count), kind="hypothesis", investigation=rung.name)
    for prediction, outcome in _judged(run, lab):
        say(f"  {prediction} {outcome}")


def _judged(run: _RungRun, lab: Lab | None) -> Iterator[tuple[str, Outcome]]:
    """Judge each prediction in turn. With a lab, what the notebook lacks is run."""
    experiment = partial(_experiment, run, lab)
    experiment("tokens", {})
    model = ModelUnderTest(experiment, run.investigation.model().architecture, outcomes={})
    for prediction in run.ladder.predictions:
        try:
            model.outcomes[prediction.name] = prediction.judge(model)
        except NoEstimate as reason:
            model.outcomes[prediction.name] = Outcome("not measured", str(reason), [reason.id])
        yield prediction.name, model.outcomes[prediction.name]


def _experiment(run: _RungRun, lab: Lab | None, primitive: str, params: Json) -> ExperimentRecord:
    """Return an experiment's record, from the notebook if it is there. A refusal is kept there too, as a note."""
    investigation, dataset = run.investigation, run.dataset
    as_stored = primitive_named(primitive).parse(params).model_dump(mode="json", exclude_unset=True)
    for entry in investigation.entries(ExperimentEntry):
        if (entry.primitive, entry.params, entry.dataset, entry.model) == (primitive, as_stored, dataset["name"], None):
            return investigation.record(entry)
    refused = f"{primitive} {json.dumps(params)} was refused: "
    for note in investigation.entries(NoteEntry):
        if note.kind == "note" and note.text.startswith(refused):
            raise NoEstimate(note.id, note.text.removeprefix(refused))
    if lab is None:
        raise _Unfinished
    try:
        reply = typed(lab.run_experiment(primitive, dataset, params, investigation=investigation.name))
    except GlassboxError as error:
        if error.code != "bad_dataset" or primitive == "tokens":
            raise
        refusal = typed(lab.notebook_append(refused + error.message, investigation=investigation.name))
        raise NoEstimate(refusal.entry.id, error.message) from None
    assert isinstance(reply, ExperimentReply)
    return reply.record
