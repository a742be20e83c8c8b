"""Looks up the directions, readouts, SAEs and tables that an investigation has saved. Each belongs to one record."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
import safetensors.numpy
from scipy.linalg import orth

from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError, listed, suggest
from glassbox.core.plan import Array
from glassbox.core.sae import Sae
from glassbox.core.sites import SaeFeature, Subspace, component
from glassbox.execution.artifact_files import (
    SavedVectors,
    digest_of_tensors,
    direction_path,
    from_sae_file,
    from_safetensors,
    sae_path,
)
from glassbox.notebook.investigation import Investigation
from glassbox.records.entries import ExperimentEntry
from glassbox.records.flow import AnswerClass, CueFeaturesRecord
from glassbox.records.primitives import (
    AlignmentRecord,
    DirectionRecord,
    SaeRecord,
    SavedLookup,
    SavedTable,
    TableRecord,
)

_RANK_TOLERANCE = 1e-5


class Artifact(NamedTuple):
    """Something that an experiment saves under a name, for later experiments to use as a site or a lookup."""

    kind: Literal["direction", "readouts", "sae", "table", "family"]
    name: str


class Readout(NamedTuple):
    point: HookPoint
    weights: Array
    bias: float

    def of(self, normalized: Array) -> Array:
        return np.asarray(normalized @ self.weights + self.bias)


class ArtifactStore:
    """Offers what earlier experiments saved.

    In a replay, `saved` has only what came before the entry that is run again, and `later` has the rest.
    """

    def __init__(
        self,
        investigation: Investigation,
        saved: Mapping[Artifact, ExperimentEntry],
        later: Mapping[Artifact, ExperimentEntry],
    ) -> None:
        self._investigation = investigation
        self._saved = saved
        self._entries = {**saved, **later}
        self._record = cache(lambda artifact: investigation.record(self._entries[artifact]))
        self.sae_copy = cache(self._read_sae)
        self._vectors = cache(self._read_vectors)

    def require_new(self, name: str) -> None:
        """Refuse a name that is taken. Later records refer to an artifact by its name, so it never changes meaning."""
        if any(artifact.name.lower() == name.lower() for artifact in self._saved):
            raise GlassboxError("bad_argument", f"'{name}' is already saved. Give this one another name.")

    def names(self, kind: str) -> list[str]:
        return [artifact.name for artifact in self._saved if artifact.kind == kind]

    # SAEs

    def sae(self, name: str) -> Sae:
        sae = self.sae_copy(name) if Artifact("sae", name) in self._saved else None
        if sae is None:
            remedy = suggest(name, self.names("sae"))
            raise GlassboxError("bad_site", f"No SAE '{name}' is saved; the sae primitive loads one. {remedy}")
        return sae

    def sae_of(self, feature: SaeFeature) -> Sae:
        """Return a feature's SAE, and refuse a feature that it does not have."""
        sae = self.sae(feature.sae)
        if feature.point != sae.point or feature.index >= sae.size:
            first = SaeFeature.of(sae.point, feature.sae, 0)
            last = SaeFeature.of(sae.point, feature.sae, sae.size - 1)
            raise GlassboxError("bad_site", f"No site '{feature.stem}': the features are {first.name} to {last.name}.")
        return sae

    def _read_sae(self, name: str) -> Sae | None:
        """Read the investigation's copy, even a later one, so that a replay does not need the SAE's source."""
        artifact = Artifact("sae", name)
        if artifact not in self._entries:
            return None
        record = self._record(artifact)
        assert isinstance(record, SaeRecord)
        data = self._investigation.read(sae_path(name))
        if hashlib.sha256(data).hexdigest() != record.sae:
            path = self._investigation.folder / sae_path(name)
            raise GlassboxError("damaged", f"'{path}' is missing or was changed. Restore it, or load the SAE again.")
        return from_sae_file(data)

    # Readouts

    def readout(self, name: str, in_context: bool) -> Readout | None:
        """Return the readout NAME.PART, or None if no `cue_features` was saved as NAME."""
        saved, _, part = name.partition(".")
        if Artifact("readouts", saved) not in self._saved:
            return None
        record, tensors = self._readouts(saved)
        offered = {each.name: each for each in record.summary.readouts if each.in_context == in_context}
        if part not in offered:
            kind, names = "feature" if in_context else "lookup", [f"{saved}.{each}" for each in offered]
            raise GlassboxError(
                "bad_program", f"No {kind} '{name}' is saved. {record.id} has {listed(names) or 'none'}."
            )
        readout = offered[part]
        return Readout(HookPoint("resid", readout.layer), tensors[readout.key], readout.bias)

    def promoted(self, name: str) -> list[tuple[AnswerClass, Array]]:
        """Return each class of answers, with its direction in the final residual stream."""
        if Artifact("readouts", name) not in self._saved:
            remedy = suggest(name, self.names("readouts"))
            raise GlassboxError("bad_program", f"No classes '{name}' are saved; cue_features saves them. {remedy}")
        record, tensors = self._readouts(name)
        return [(each, tensors[each.key]) for each in record.summary.classes]

    def _readouts(self, name: str) -> tuple[CueFeaturesRecord, dict[str, Array]]:
        record = self._record(Artifact("readouts", name))
        assert isinstance(record, CueFeaturesRecord)
        return record, safetensors.numpy.load(self._unchanged_file(name, record.digest, record.primitive))

    # Directions

    def vectors(self, name: str, point: HookPoint, control: bool = False) -> Array:
        """Return the vectors `[rank, d_model]` of a direction or its control.

        `name` may also be an SAE feature, NAME.12.
        """
        if match := re.fullmatch(r"(\w+)\.([0-9]{1,9})", name):
            return self._decoder_row(SaeFeature.of(point, match[1], int(match[2])), control)
        saved = self._vectors(name)
        site = component(point).name
        if site not in saved.vectors:
            raise GlassboxError(
                "bad_site", f"Direction '{name}' was not taken at {site}. Use one of {listed(saved.vectors)}."
            )
        return np.array(saved.controls[site] if control else saved.vectors[site])

    def _read_vectors(self, name: str) -> SavedVectors:
        record = self._direction(name)
        if isinstance(record, DirectionRecord):
            of_record = record.vectors, record.controls
            return SavedVectors(*({site: np.array(rows) for site, rows in each.items()} for each in of_record))
        return from_safetensors(self._unchanged_file(name, record.subspace, record.primitive))

    def _unchanged_file(self, name: str, digest: str | None, primitive: str) -> bytes:
        data = self._investigation.read(direction_path(name))
        if digest_of_tensors(data) != digest:
            path = self._investigation.folder / direction_path(name)
            raise GlassboxError(
                "damaged", f"'{path}' is missing or was changed. Restore it, or run {primitive} with another name."
            )
        return data

    def lookup(self, name: str) -> SavedLookup | SavedTable | None:
        """Return a table, or the lookup that an alignment fitted. A plain direction or a readout has none."""
        if self.readout(name, in_context=False):
            return None
        if Artifact("table", name) in self._saved:
            table = self._record(Artifact("table", name))
            assert isinstance(table, TableRecord)
            return table.table
        record = self._direction(name) if Artifact("direction", name) in self._saved else None
        if isinstance(record, DirectionRecord):
            return None
        if record is None or record.lookup is None:
            raise GlassboxError(
                "bad_program",
                f"No lookup '{name}' is saved. Run alignment with that name, on a step that follows from one token, "
                "and with sites at that token. Or run direction or table.",
            )
        return record.lookup

    def main_site(self, name: str) -> str:
        """Return the site at which a direction did best, or the first of those that it was aligned at."""
        record = self._direction(name)
        if isinstance(record, DirectionRecord):
            return record.summary.best_site.partition("@")[0]
        return (record.summary.carriers or [record.summary.site or ""])[0].partition(":")[0]

    def _direction(self, name: str) -> DirectionRecord | AlignmentRecord:
        artifact = Artifact("direction", name)
        if artifact not in self._saved:
            remedy = suggest(name, self.names("direction"))
            raise GlassboxError(
                "bad_site", f"No direction '{name}' is saved; direction and alignment save one. {remedy}"
            )
        record = self._record(artifact)
        assert isinstance(record, DirectionRecord | AlignmentRecord)
        if isinstance(record, AlignmentRecord) and not record.subspace:
            raise GlassboxError("bad_site", f"{record.id} found no subspace to save as '{name}'. Search other sites.")
        return record

    def _decoder_row(self, feature: SaeFeature, control: bool) -> Array:
        """Return a feature's direction. Its control is another feature's, and always the same one."""
        sae = self.sae_of(feature)
        index = feature.index
        if control:
            index = (index + int(np.random.default_rng(index).integers(1, max(2, sae.size)))) % sae.size
        return sae.decoder[[index]].astype(np.float64)

    def basis(self, subspaces: Iterable[Subspace]) -> Array:
        """Return orthonormal rows that span all of these subspaces of one hook point."""
        bases = []
        for subspace in subspaces:
            basis = orthonormal(np.concatenate([self.vectors(name, subspace.point) for name in subspace.directions]))
            if subspace.seed is not None:
                basis = np.random.default_rng(subspace.seed).normal(size=basis.shape)
            bases.append(basis)
        return orthonormal(np.concatenate(bases))

    def axes(self, subspace: Subspace) -> Array:
        """Return a subspace's basis. A single direction keeps its sign."""
        basis = self.basis([subspace])
        if len(basis) > 1:
            return basis
        return basis * np.sign(basis[0] @ self.vectors(subspace.directions[0], subspace.point)[0])


def orthonormal(vectors: Array) -> Array:
    return np.ascontiguousarray(orth(vectors.T, _RANK_TOLERANCE).T)
