"""Part of a plan as a job: the dicts and tensors that `kernel.py` carries out. Rows are numbered within the job."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from glassbox.backends.staged.kernel import Data
from glassbox.core.architecture import Architecture, Point
from glassbox.core.dictionary import Features
from glassbox.core.plan import (
    Activations,
    Array,
    Direct,
    Divergence,
    Donors,
    Edit,
    Output,
    Plan,
    Read,
    Reroute,
    Scores,
    Slope,
    Top,
)


def job_of(plan: Plan, rows: Sequence[int], variants: range, architecture: Architecture, resumes: bool) -> Data:
    """With `resumes`, a variant starts at its first edited layer, from its row's unedited run."""
    writer = _JobWriter(plan, rows, architecture)
    job: Data = {
        "final": tuple(architecture.final),
        "longest": plan.longest,
        "reads": [writer.read(read) for read in plan.reads],
        "watch": list({tuple(read.point) for read in plan.reads if not isinstance(read, Output)}),
        "objective": None,
    }
    if objective := plan.objective:
        weights = objective.weights[variants][:, entries_of(objective.read, rows)]
        job["objective"] = writer.read(objective.read) | {"weights": _tensor(weights)}
    return job | writer.run(variants, resumes and len(variants) > 2 and not plan.looks_inside)


def entries_of(read: Output, rows: Sequence[int]) -> Array:
    return np.flatnonzero(np.isin(read.rows, rows))


def _tensor(array: Array) -> Tensor:
    return torch.tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None)


class _JobWriter:
    def __init__(self, plan: Plan, rows: Sequence[int], architecture: Architecture) -> None:
        self._plan, self._rows, self._architecture = plan, list(rows), architecture
        self._number = np.zeros(len(plan.rows), np.int64)
        self._number[self._rows] = range(len(rows))
        self._wanted: dict[Donors, set[Point]] = {}
        self._tables: dict[int, Tensor] = {}
        identity = np.tile(np.arange(plan.longest), (len(plan.rows), 1))
        identity[identity >= np.array([len(row) for row in plan.rows])[:, None]] = -1
        self._own = Donors([(row,) for row in plan.rows], range(len(plan.rows)), identity, plan.held)

    def run(self, variants: range, resumes: bool = False) -> Data:
        """Call this last: it lists the donors that the reads have asked for, too."""
        chosen = [self._plan.variants[variant] for variant in variants]
        starts = [self._start(variant) if resumes else 0 for variant in chosen]
        for start in set(starts) - {0}:
            self._donors(self._own, Point("resid", start))
        return {
            "rows": [self._plan.rows[row] for row in self._rows],
            "held": [self._edit(edit) for edit in self._plan.held],
            "variants": [[self._edit(edit) for edit in variant] for variant in chosen],
            "starts": starts,
            "own": list(self._wanted).index(self._own) if self._own in self._wanted else None,
            "donors": [self._recording(donors, points) for donors, points in self._wanted.items()],
        }

    def read(self, read: Read) -> Data:
        if isinstance(read, Output):
            return self._output(read)
        common = {"point": tuple(read.point), "units": self._architecture.units(read.point), "count": len(self._rows)}
        match read:
            case Activations():
                return {"kind": "activations", "positions": self._table(read.positions), **common}
            case Direct():
                weights = _tensor(read.weights[entries_of(read.along, self._rows)])
                return {"kind": "direct", "along": self._output(read.along), "weights": weights, **common}
            case Slope():
                self._donors(self._own, read.point)
                toward, places = self._donors(read.toward, read.point), [self._table(w) for w in read.places]
                basis = None if read.basis is None else _tensor(read.basis)
                part = {"basis": basis, "features": self._features(read.features)}
                return {"kind": "slope", "toward": toward, "places": places, **part, **common}

    def _output(self, read: Output) -> Data:
        entries = entries_of(read, self._rows)
        rows, positions = _tensor(self._number[read.rows[entries]]), _tensor(read.positions[entries])
        common = {"rows": rows, "positions": positions, "count": len(entries)}
        match read:
            case Scores():
                return {
                    "kind": "scores",
                    "tokens": _tensor(read.tokens[entries]),
                    "normalized": read.normalized,
                    **common,
                }
            case Top():
                return {"kind": "top", "k": read.k, **common}
            case Divergence():
                return {
                    "kind": "divergence",
                    "reference": self._donors(read.reference, self._architecture.final),
                    **common,
                }

    def _edit(self, edit: Edit | Reroute) -> Data:
        units = self._architecture.units
        count = units(edit.point) if edit.point.kind in ("head", "neuron") else 1
        common: Data = {"point": tuple(edit.point), "where": self._table(edit.where), "count": count, "senders": []}
        if isinstance(edit, Reroute):
            senders = [(tuple(sender), list(own), units(sender)) for sender, own in edit.senders]
            return common | {"senders": senders, "source": self._donors(edit.source, *(s for s, _ in edit.senders))}
        source: Any = edit.source
        if isinstance(source, Donors):
            source = self._donors(source, edit.read_at)
        elif source is not None:
            source = self._table(source) if source.ndim == 3 else _tensor(source)
        return common | {
            "source": source,
            "origin": tuple(edit.read_at),
            "units": list(range(count) if edit.units is None or count == 1 else edit.units),
            "add": edit.operation == "add",
            "weight": float(edit.weight),
            "basis": None if edit.basis is None else _tensor(edit.basis),
            "outside": edit.outside,
            "features": self._features(edit.features),
        }

    def _features(self, features: Features | None) -> Data | None:
        """Weights that many edits share are sent once."""
        if features is None:
            return None
        data = features.data()
        for array in data.values():
            if isinstance(array, np.ndarray) and id(array) not in self._tables:
                self._tables[id(array)] = _tensor(array)
        return {name: self._tables[id(each)] if isinstance(each, np.ndarray) else each for name, each in data.items()}

    def _start(self, variant: Sequence[Edit | Reroute]) -> int:
        reroutes = [edit for edit in (*self._plan.held, *variant) if isinstance(edit, Reroute)]
        points = [*(edit.point for edit in variant), *(sender for edit in reroutes for sender, _ in edit.senders)]
        return min((point.layer for point in points), default=self._architecture.depth)

    def _table(self, table: Array | None) -> Tensor | None:
        """Its lines for these rows. A table that many edits share is sent once."""
        if table is not None and id(table) not in self._tables:
            self._tables[id(table)] = _tensor(table[self._rows])
        return None if table is None else self._tables[id(table)]

    def _donors(self, donors: Donors, *points: Point) -> int:
        self._wanted.setdefault(donors, set()).update(points)
        return list(self._wanted).index(donors)

    def _recording(self, donors: Donors, points: set[Point]) -> Data:
        groups, group_of = np.unique([donors.group_of[row] for row in self._rows], return_inverse=True)
        if donors.held:
            plan, rows = Plan([group[0] for group in donors.groups], (), held=donors.held), groups.tolist()
            shares = np.eye(len(groups))
        else:
            members = [donors.groups[group] for group in groups]
            number = {sequence: n for n, sequence in enumerate(dict.fromkeys(s for own in members for s in own))}
            plan, rows = Plan(list(number), ()), list(number.values())
            shares = np.array(
                [np.bincount([number[s] for s in own], minlength=len(rows)) / len(own) for own in members]
            )
        return {
            "run": _JobWriter(plan, rows, self._architecture).run(range(1)),
            "points": [tuple(point) for point in points],
            "shares": _tensor(shares),
            "group_of": _tensor(group_of),
            "aligned": self._table(donors.aligned),
        }
