"""Serializes part of a plan as a job: the dicts and tensors that `kernel.py` runs. Rows are numbered within the job."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassbox.backends.reads import Data
from glassbox.core.architecture import Architecture, HookPoint
from glassbox.core.plan import (
    Activations,
    Array,
    DirectLogitAttribution,
    Divergence,
    GradientAttribution,
    Gradients,
    Intervention,
    OutputRead,
    PathPatch,
    Plan,
    Read,
    ScoreAttribution,
    SourceRuns,
    Variant,
    read_data,
)


def job_of(plan: Plan, rows: Sequence[int], variants: range, architecture: Architecture, resumes: bool) -> Data:
    """Write the job of some rows and variants. With `resumes`, a variant starts at the first layer that it changes."""
    writer = _JobWriter(plan, rows, architecture)
    job: Data = {
        "final": tuple(architecture.final),
        "longest": plan.longest,
        "reads": [writer.read(read) for read in plan.reads],
        "watch": list({tuple(read.point) for read in plan.reads if not isinstance(read, OutputRead)}),
        "objective": None,
    }
    if plan.objective:
        weights = plan.objective.weights[variants][:, entries_of(plan.objective.read, rows)]
        job["objective"] = writer.read(plan.objective.read) | {"weights": _tensor(weights)}
    return job | writer.run(variants, resumes and len(variants) > 2 and not plan.looks_inside)


def entries_of(read: OutputRead, rows: Sequence[int]) -> Array:
    return np.flatnonzero(np.isin(read.rows, rows))


def _tensor(array: Array) -> Tensor:
    return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None)


class _JobWriter:
    def __init__(self, plan: Plan, rows: Sequence[int], architecture: Architecture) -> None:
        self._plan = plan
        self._rows = list(rows)
        self._architecture = architecture
        self._number_in_job = np.zeros(len(plan.rows), np.int64)
        self._number_in_job[self._rows] = range(len(rows))
        self._wanted: dict[SourceRuns, set[HookPoint]] = {}
        self._sent: dict[int, Tensor] = {}
        """Arrays already converted, by id, so that one shared by many interventions is sent once."""
        self._sae_copies: dict[int, Data] = {}

        identity = np.tile(np.arange(plan.longest), (len(plan.rows), 1))
        identity[identity >= np.array([len(row) for row in plan.rows])[:, None]] = -1
        self._base = SourceRuns([(row,) for row in plan.rows], range(len(plan.rows)), identity, plan.background)

    def run(self, variants: range, resumes: bool = False) -> Data:
        """Write the rows and their interventions. Call this last, since it lists the source runs of the reads too."""
        chosen = [self._plan.variants[variant] for variant in variants]
        starts = [self._first_layer(variant) if resumes else 0 for variant in chosen]
        for start in set(starts) - {0}:
            self._want(self._base, HookPoint("resid", start))
        return {
            "rows": [self._plan.rows[row] for row in self._rows],
            "held": list(map(self._intervention, self._plan.background)),
            "variants": [list(map(self._intervention, variant)) for variant in chosen],
            "starts": starts,
            "short_context": self._architecture.short_context,
            "base": self._want(self._base) if self._base in self._wanted else None,
            "sources": [self._source_runs(source, points) for source, points in self._wanted.items()],
        }

    def read(self, read: Read) -> Data:
        """Write the part of a read that concerns this job's rows."""
        data = read_data(read, self._architecture)
        if isinstance(read, OutputRead):
            entries = entries_of(read, self._rows)
            data |= {name: _tensor(data[name][entries]) for name in ("positions", "tokens") if name in data}
            data |= {"rows": _tensor(self._number_in_job[read.rows[entries]]), "count": len(entries)}
        else:
            data |= {"point": tuple(read.point), "count": len(self._rows)}
        match read:
            case Divergence():
                data["reference"] = self._want(read.reference, self._architecture.final)
            case Activations() | Gradients():
                data["positions"] = self._table(read.positions)
            case DirectLogitAttribution():
                data["along"] = self.read(read.along)
                data["weights"] = _tensor(read.weights[entries_of(read.along, self._rows)])
            case GradientAttribution():
                points = read.senders or [read.point]
                self._want(self._base, *points)
                data["origin"], data["toward"] = data["point"], self._want(read.toward, *points)
                data["masks"] = [self._table(mask) for mask in read.masks]
            case ScoreAttribution():
                raise NotImplementedError("A score is split by the heads' inputs, which these backends do not offer.")
        return self._sendable(data)

    def _intervention(self, intervention: Intervention | PathPatch) -> Data:
        common: Data = {"point": tuple(intervention.point), "where": self._table(intervention.where)}
        if isinstance(intervention, PathPatch):
            points = [point for point, _ in intervention.senders]
            senders = [
                (tuple(point), list(units), self._architecture.units(point)) for point, units in intervention.senders
            ]
            sent = {"senders": senders, "basis": self._sendable(intervention.basis)}
            return common | sent | {"source": self._want(intervention.source, *points)}
        if intervention.point.kind == "pattern":
            common["point"] = "imposed", intervention.point.layer
        source: Any = intervention.source
        if isinstance(source, SourceRuns):
            source = self._want(source, intervention.read_at)
        elif source is not None:
            source = self._table(source) if source.ndim == 3 else _tensor(source)
        return common | {
            "senders": [],
            "source": source,
            "origin": tuple(intervention.read_at),
            "formula": self._sendable(intervention.formula(self._architecture)),
        }

    def _sendable(self, value: Any) -> Any:
        """Replace each NumPy array in nested data with a tensor."""
        if isinstance(value, dict):
            sendable = {name: self._sendable(child) for name, child in value.items()}
            if "on_devices" in value:  # An SAE's copies stay here. Within the job, all its features share new ones.
                sendable["on_devices"] = self._sae_copies.setdefault(id(value["on_devices"]), {})
            return sendable
        if not isinstance(value, np.ndarray):
            return value
        if id(value) not in self._sent:
            self._sent[id(value)] = _tensor(value)
        return self._sent[id(value)]

    def _table(self, table: Array | None) -> Tensor | None:
        """Return this job's rows of a `[row, ...]` table."""
        if table is None:
            return None
        if id(table) not in self._sent:
            self._sent[id(table)] = _tensor(table[self._rows])
        return self._sent[id(table)]

    def _first_layer(self, variant: Variant) -> int:
        layers = [intervention.point.layer for intervention in variant]
        for intervention in (*self._plan.background, *variant):
            if isinstance(intervention, PathPatch):
                layers += [sender.layer for sender, _ in intervention.senders]
        return min(layers, default=self._architecture.n_layers)

    def _want(self, source: SourceRuns, *points: HookPoint) -> int:
        """Note that these hook points of some source runs are needed, and return the runs' index in the job."""
        self._wanted.setdefault(source, set()).update(points)
        return list(self._wanted).index(source)

    def _source_runs(self, source: SourceRuns, points: set[HookPoint]) -> Data:
        groups, group_of = np.unique([source.group_of[row] for row in self._rows], return_inverse=True)
        if source.background:
            plan = Plan([group[0] for group in source.groups], reads=(), background=source.background)
            rows = groups.tolist()
            weights = np.eye(len(groups))
        else:
            sequences = dict.fromkeys(sequence for group in groups for sequence in source.groups[group])
            row_of = {sequence: row for row, sequence in enumerate(sequences)}
            plan = Plan(list(sequences), reads=())
            rows = list(row_of.values())
            members = [[row_of[sequence] for sequence in source.groups[group]] for group in groups]
            weights = np.array([np.bincount(group, minlength=len(rows)) / len(group) for group in members])
        return {
            "run": _JobWriter(plan, rows, self._architecture).run(range(1)),
            "points": [tuple(point) for point in points],
            "weights": _tensor(weights),  # [group, row]
            "group_of": _tensor(group_of),
            "aligned": self._table(source.aligned),
        }
