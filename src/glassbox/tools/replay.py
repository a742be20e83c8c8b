"""Replays an investigation's recorded experiments and attempts, to check that they reproduce or to
try other weights.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Progress
from glassbox.core.schema import Json
from glassbox.execution.context import ExperimentContext, ModelContext
from glassbox.execution.datasets import resolve_dataset
from glassbox.experiments.compare import can_be_compared
from glassbox.experiments.perform import perform
from glassbox.experiments.runner import primitive_named, saved_artifacts
from glassbox.notebook.investigation import FIRST_MODEL, Investigation
from glassbox.programs.runner import running
from glassbox.programs.source import Program
from glassbox.records.base import PROTOCOL, Record, omitted_if_none, plain
from glassbox.records.entries import ExperimentEntry, ResultEntry, VerificationEntry
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.verification import VerificationRecord
from glassbox.tools.lab import Lab
from glassbox.tools.models import Models, load_options
from glassbox.verify.attempt import compiled, judge
from glassbox.verify.evidence import Hypothesis

_SHOWN_DIFFERENCES = 5
_WORDING = ("reason", "faults", "served", "effect", "claim", "donor_fingerprint")
"""Fields that are prose or identifiers, which may change between releases while the results stay the same."""


class Replay(Record):
    investigation: str
    replayed: int
    differing: dict[str, list[str]]
    """The first differences of each entry that has any."""
    problems: list[str]
    older_method: list[str] | None = omitted_if_none()
    """The entries that an older version of the method recorded. Their differences may come from that."""


class Comparison(Record):
    """The compare experiment of one earlier experiment, or else the error that it met."""

    id: str | None = omitted_if_none()
    plot: str | None = omitted_if_none()
    record: str | None = omitted_if_none()
    notes: list[str] | None = omitted_if_none()
    error: str | None = omitted_if_none()


class Comparisons(Record):
    investigation: str
    compared: dict[str, Comparison]


def replay(investigation: Investigation, tolerance: float, progress: Progress) -> Replay:
    """Run every result again, and write nothing. Numbers differ if they are over `tolerance` apart, also relatively."""
    problems = investigation.require().notebook().problems
    entries = investigation.results()
    models = Models()
    differing, older = {}, []
    for number, entry in enumerate(entries):
        progress(f"replaying {entry.id}", number / len(entries))
        model = models.context(investigation, entry.model, progress)
        earlier = [attempt for attempt in entries[:number] if isinstance(attempt, VerificationEntry)]
        try:
            stored = investigation.record(entry)
            older += [entry.id] if stored.protocol < PROTOCOL else []
            differences = _compare(entry, stored, _run_again(model, stored, earlier), tolerance)
        except GlassboxError as error:
            differences = [error.message]
        if differences:
            differing[entry.id] = differences
    return Replay(
        investigation=investigation.name,
        replayed=len(entries),
        differing=differing,
        problems=problems,
        older_method=older or None,
    )


def replay_on(investigation: Investigation, checkpoints: Sequence[str], progress: Progress) -> Comparisons:
    """Add each checkpoint under an alias, and compare each experiment of the first model on them."""
    with Lab(investigation.folder.parent, progress=progress) as lab:
        aliases = _load_checkpoints(lab, investigation, checkpoints)
        models = [FIRST_MODEL, *aliases] if len(aliases) == 1 else aliases
        compared = {}
        for entry in investigation.entries(ExperimentEntry):
            if entry.cost and entry.model is None and can_be_compared(entry):
                params = {"experiment": entry.id, "models": models}
                try:
                    reply = lab.run_experiment("compare", entry.dataset, params, investigation=investigation.name)
                except GlassboxError as error:
                    compared[entry.id] = Comparison(error=error.message)
                else:
                    compared[entry.id] = Comparison(**{key: reply[key] for key in ("id", "plot", "record", "notes")})
    return Comparisons(investigation=investigation.name, compared=compared)


def _load_checkpoints(lab: Lab, investigation: Investigation, checkpoints: Sequence[str]) -> list[str]:
    """Load each folder or NAME@REVISION as the first model was loaded, and return their aliases."""
    first = investigation.model()
    aliases: list[str] = []
    for checkpoint in checkpoints:
        path = Path(checkpoint).resolve()
        model, _, revision = (checkpoint, "", "") if path.exists() else checkpoint.partition("@")
        alias = revision or path.name
        if alias in aliases:
            alias = f"{path.parent.name}/{alias}"
        aliases.append(alias)
        options: Json = load_options(first) | {"revision": revision or None, "backend": first.backend}
        lab.load_model(model, alias=alias, investigation=investigation.name, **options)
    return aliases


def _run_again(
    model: ModelContext, stored: ExperimentRecord | VerificationRecord, earlier: list[VerificationEntry]
) -> ExperimentRecord | VerificationRecord:
    investigation = model.investigation
    dataset = resolve_dataset(investigation, model.backend, {"name": stored.dataset, "corruption": stored.corruption})
    context = ExperimentContext(model, saved_artifacts(investigation, before=stored.id))
    if isinstance(stored, ExperimentRecord):
        record, _ = perform(context, primitive_named(stored.primitive), dataset, stored.params)
        return record
    hypothesis = Hypothesis.of_attempt(stored, stored.thresholds, len(stored.examples), stored.details)
    rows = dataset.working_rows().with_examples(stored.examples)
    with running(context, compiled(context, rows, hypothesis, Program(hypothesis.predict))) as runner:
        return judge(context, rows, stored.looks or [len(rows)], runner, hypothesis, earlier)


def _results(source: ResultEntry | ExperimentRecord | VerificationRecord) -> dict[str, Any]:
    """Return the fields that a replay must reproduce."""
    results: dict[str, Any] = {"rows": source.rows}
    if isinstance(source, ExperimentEntry | ExperimentRecord):
        results["summary"] = source.summary
    else:
        results |= {"verdict": source.verdict, "mechanism": source.mechanism, "checks": source.checks}
        results["explains"] = source.explains
    if isinstance(source, ExperimentRecord):
        results |= {"effects": source.effects, "per_row": source.per_row, "groups": source.groups}
    if isinstance(source, VerificationRecord):
        results |= {
            "steps": source.steps,
            "variables": source.variables,
            "evidence": source.evidence,
            "members": source.members,
            "controls": source.controls,
            "shifted": source.shifted and source.shifted.by_shift,
            "replacement": source.replacement,
            "per_row": source.per_row,
        }
    return plain(results)


def _compare(
    entry: ResultEntry,
    stored: ExperimentRecord | VerificationRecord,
    again: ExperimentRecord | VerificationRecord,
    tolerance: float,
) -> list[str]:
    """Compare both the record and its entry, which repeats its headline, since the report reads both."""
    now = _results(again)
    differences = (
        difference
        for results in (_results(stored), _results(entry))
        for field, value in results.items()
        for difference in islice(_differences(field, value, now[field], tolerance), _SHOWN_DIFFERENCES)
    )
    return list(dict.fromkeys(differences))[:_SHOWN_DIFFERENCES]


def _differences(path: str, stored: Any, again: Any, tolerance: float) -> Iterator[str]:
    if isinstance(stored, dict) and isinstance(again, dict):
        # A later version may add a field, but never drops one.
        for key, value in stored.items():
            if key not in _WORDING or isinstance(value, float | dict):
                yield from _differences(f"{path}[{key}]", value, again.get(key), tolerance)
    elif isinstance(stored, list) and isinstance(again, list) and len(stored) == len(again):
        for index, (before, now) in enumerate(zip(stored, again, strict=True)):
            yield from _differences(f"{path}[{index}]", before, now, tolerance)
    elif isinstance(stored, float) and isinstance(again, float):
        if not math.isclose(stored, again, rel_tol=tolerance, abs_tol=tolerance):
            yield f"{path} was {stored:.6g}, and now is {again:.6g}"
    elif stored != again:
        yield f"{path} was {stored!r:.80}, and now is {again!r:.80}"
