"""Runs one experiment, from the caller's arguments to the notebook. Nothing is written unless it all succeeds.

It knows no primitive by name: what one costs, saves and spends is in its `Primitive`.
"""

import time
from dataclasses import asdict

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.schema import Json
from glassbox.edits.single_prompt import completed
from glassbox.execution.artifacts import Artifact, ArtifactStore
from glassbox.execution.context import ExperimentContext, ModelContext
from glassbox.execution.datasets import ResolvedDataset, resolve_dataset, store_dataset
from glassbox.execution.sweeps import SweepCheckpoints
from glassbox.experiments import compare
from glassbox.experiments.perform import perform
from glassbox.experiments.primitive import Primitive
from glassbox.experiments.primitives import SINGLE_EXPERIMENTS
from glassbox.notebook.investigation import Investigation
from glassbox.records.entries import ExperimentEntry
from glassbox.records.experiment import ExperimentHeadline, ExperimentRecord

PRIMITIVES = {primitive.name: primitive for primitive in (*SINGLE_EXPERIMENTS.values(), compare.PRIMITIVE)}


def primitive_named(name: str) -> Primitive:
    if name not in PRIMITIVES:
        raise GlassboxError("bad_argument", f"Unknown primitive '{name}'. {suggest(name, PRIMITIVES)}")
    return PRIMITIVES[name]


def run_experiment(
    model: ModelContext, primitive: Primitive, given_dataset: str | Json, params: Json
) -> tuple[ExperimentEntry, ExperimentRecord]:
    """Run an experiment, and return its entry and its record as they were stored."""
    investigation = model.investigation
    dataset = resolve_dataset(investigation, model.backend, given_dataset)
    if dataset.is_single_prompt:
        dataset = completed(ExperimentContext(model, saved_artifacts(investigation)), dataset)
    started = time.perf_counter()
    checkpoints = checkpoints_for(model, dataset, primitive.name, params)
    context = ExperimentContext(model, saved_artifacts(investigation), checkpoints)
    record, files = perform(context, primitive, dataset, params)
    record = record.model_copy(update={"seconds": round(time.perf_counter() - started, 2)})

    # Another process may have spent the budget or taken the name meanwhile, so both are checked under the lock.
    with investigation.writing() as writer:
        if primitive.cost:
            investigation.require_budget()
        artifact = primitive.saves(record.params)
        if artifact:
            saved_artifacts(investigation).require_new(artifact.name)
        if dataset.is_new:
            store_dataset(investigation, writer, dataset.dataset)
        for path, data in files.items():
            investigation.write(path, data)
        entry = writer.commit(_entry(record, list(files), primitive.cost), record.dump())
    checkpoints.discard()
    return entry, record.model_copy(update={"id": entry.id})


def saved_artifacts(investigation: Investigation, before: str | None = None) -> ArtifactStore:
    """Return what the investigation's experiments have saved. For a replay, `before` is the entry that runs again."""
    saved: dict[Artifact, ExperimentEntry] = {}
    later: dict[Artifact, ExperimentEntry] = {}
    side = saved
    for entry in investigation.results():
        if entry.id == before:
            side = later
        if isinstance(entry, ExperimentEntry) and entry.primitive in PRIMITIVES:
            artifact = PRIMITIVES[entry.primitive].saves(entry.params)
            if artifact:
                side[artifact] = entry
    return ArtifactStore(investigation, saved, later)


def checkpoints_for(model: ModelContext, dataset: ResolvedDataset, *call: object) -> SweepCheckpoints:
    """Return the checkpoints of a call. They apply only to exactly these rows, weights and code."""
    other_models = [entry.hash for entry in model.investigation.models().values() if entry.alias]
    rows = dataset.dataset.model_dump_json(include={"working"})
    stamp = asdict(model.backend.stamp)
    identity = stamp, other_models, rows, dataset.corruption, *call
    return SweepCheckpoints(model.investigation, *identity)


def _entry(record: ExperimentRecord, files: list[str], cost: int) -> ExperimentEntry:
    headline = record.model_dump(include={"note_codes", *ExperimentHeadline.model_fields})
    hidden = len(record.effects) - len(record.strongest)
    more = f"notebook_read with this id and the field effects has {hidden:,} more." if hidden else None
    return ExperimentEntry(**headline, files=files or None, more=more, cost=cost)
