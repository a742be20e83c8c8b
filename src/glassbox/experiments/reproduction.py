"""Checks that a model reproduces a stored result, where its fingerprint cannot show that it is the same model."""

import numpy as np

from glassbox.backends.protocol import Backend
from glassbox.core.plan import Plan
from glassbox.execution.datasets import resolve_dataset
from glassbox.execution.metrics import Metric
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.notebook.investigation import Investigation
from glassbox.records.entries import ExperimentEntry

_WITH_CLEAN_METRIC = ("baseline", "ablation", "activation_patching", "attribution_patching", "path_patching")
_ROWS = 8
_TOLERANCE = 0.01
_ROUNDING_STEPS = 64
"""In 16 bits, a metric may also differ between machines by this many of the precision's relative steps."""


def reference_experiment(investigation: Investigation, alias: str | None) -> ExperimentEntry | None:
    """Return the first experiment that recorded the model's own metric on each clean prompt."""
    usable = (
        entry
        for entry in investigation.entries(ExperimentEntry)
        if (entry.model == alias and entry.primitive in _WITH_CLEAN_METRIC and "hooks_changed" not in entry.note_codes)
        and entry.metric not in ("kl", "accuracy")
        and all(entry.params.get(name) in (None, []) for name in ("held", "answer_token", "donor"))
    )
    return next(usable, None)


def reproduces(investigation: Investigation, entry: ExperimentEntry, backend: Backend) -> bool:
    """Run a few of an experiment's clean prompts again, and compare their metric with the stored one."""
    per_row = investigation.record(entry).per_row.dump()
    stored = dict(zip(per_row["row"][:_ROWS], per_row["clean"], strict=False))
    dataset = resolve_dataset(investigation, backend, {"name": entry.dataset}).dataset
    rows = Rows.working(dataset, None).with_examples(row for row in dataset.working if row.row in stored)
    prompts = Prompts.clean(rows)
    metric = Metric(entry.metric, prompts)  # type: ignore[arg-type]
    (values,) = metric.values(backend.run(Plan(prompts.sequences, [metric.read]))[0])
    noise = dict(entry.summary).get("noise_floor") or 0
    allowed = _TOLERANCE + _ROUNDING_STEPS * backend.epsilon + 5 * noise
    return bool(np.abs(values - [stored[row.row] for row in rows]).mean() <= allowed)
