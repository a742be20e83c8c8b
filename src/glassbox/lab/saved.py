"""The directions and SAEs that an investigation has saved. Each belongs to an experiment's record."""

import hashlib
import re
from collections.abc import Iterable
from functools import cache

import numpy as np
from scipy.linalg import orth

from glassbox.core.architecture import Point
from glassbox.core.dictionary import ERROR, Dictionary
from glassbox.core.errors import GlassboxError, listed, suggest
from glassbox.core.plan import Array
from glassbox.core.schema import Json
from glassbox.core.sites import Feature, Site, Span
from glassbox.lab import exports
from glassbox.notebook.investigation import Investigation

_RANK_TOLERANCE = 1e-5


class Saved:
    def __init__(self, investigation: Investigation, before: str | None = None) -> None:
        """`before` leaves out that entry and all later ones."""
        entries = investigation.entries()
        self._investigation, self._all = investigation, {name: e for e in entries if (name := saves(e))}
        entries = entries[: next((n for n, entry in enumerate(entries) if entry["id"] == before), None)]
        self.names = {saves(e): e for e in entries if saves(e) and e["primitive"] == "direction"}
        self._saes = [saves(e) for e in entries if saves(e) and e["primitive"] == "sae"]
        self._record = cache(lambda name: investigation.record(self._all[name]))
        self.copy_of = cache(self._copy_of)

    def require_new(self, name: str) -> None:
        """Later records refer to what is saved by its name, so a name never changes its meaning."""
        if name.lower() in map(str.lower, [*self.names, *self._saes]):
            raise GlassboxError("bad_argument", f"'{name}' is already saved. Give this one another name.")

    def sae(self, name: str) -> Dictionary:
        if not (found := name in self._saes and self.copy_of(name)):
            raise GlassboxError(
                "bad_site", f"No SAE '{name}' is saved; the sae primitive loads one. {suggest(name, self._saes)}"
            )
        return found

    def features(self, site: Site) -> list[Site]:
        """The site, checked against its SAE; or all the features that it stands for, and the error term."""
        part = site.part
        assert isinstance(part, Feature)
        sae = self.sae(part.sae)
        if site.point != sae.point or (part.index or 0) >= sae.size:
            first, last = (Site.feature(sae.point, part.sae, index).name for index in (0, sae.size - 1))
            raise GlassboxError("bad_site", f"No site '{site.stem}': the features are {first} to {last}.")
        if part.index is not None:
            return [site]
        return [Site.feature(sae.point, part.sae, index).at(site.position) for index in (*range(sae.size), ERROR)]

    def _copy_of(self, name: str) -> Dictionary | None:
        """Even that of the entry which is being replayed, so that a replay does not need the SAE's source."""
        if name not in self._all:
            return None
        path = self._investigation.folder / exports.sae_path(name)
        if (
            hashlib.sha256(data := path.read_bytes() if path.is_file() else b"").hexdigest()
            != self._record(name)["sae"]
        ):
            raise GlassboxError("damaged", f"'{path}' is missing or was changed. Restore it, or load the SAE anew.")
        return exports.from_sae_file(data)

    def sites(self, name: str) -> list[str]:
        if name not in self.names:
            raise GlassboxError(
                "bad_site",
                f"No direction '{name}' is saved; the direction primitive saves one. {suggest(name, self.names)}",
            )
        return list(self._record(name)["vectors"])

    def vectors(self, name: str, point: Point, control: bool = False) -> Array:
        """`[rank, d]`. A feature's is its row of the decoder, and its control another feature's."""
        if feature := re.fullmatch(r"(\w+)\.([0-9]{1,9})", name):
            self.features(Site.feature(point, feature[1], index := int(feature[2])))
            rows = self.sae(feature[1]).decoder
            other = (index + int(np.random.default_rng(index).integers(1, max(2, len(rows))))) % len(rows)
            return rows[[other if control else index]].astype(np.float64)
        if (site := Site.of(point).name) not in (sites := self.sites(name)):
            raise GlassboxError("bad_site", f"Direction '{name}' was not taken at {site}. Use one of {listed(sites)}.")
        return np.array(self._record(name)["controls" if control else "vectors"][site])

    def basis(self, point: Point, spans: Iterable[Span]) -> Array:
        """Orthonormal rows that span them all."""
        parts = []
        for span in spans:
            own = orthonormal(np.concatenate([self.vectors(name, point) for name in span.names]))
            parts.append(own if span.seed is None else np.random.default_rng(span.seed).normal(size=own.shape))
        return orthonormal(np.concatenate(parts))

    def axes(self, site: Site) -> Array:
        """A direction's basis, with a single vector's own sign."""
        assert isinstance(site.part, Span)
        basis = self.basis(site.point, [site.part])
        return basis * np.sign(basis[0] @ self.vectors(site.part.names[0], site.point)[0]) if len(basis) == 1 else basis


def saves(call: Json) -> str:
    """The name under which an experiment saves something, or nothing."""
    is_saving = call.get("primitive") == "direction" or (
        call.get("primitive") == "sae" and call["params"].get("source")
    )
    return call["params"]["name"] if is_saving else ""


def orthonormal(vectors: Array) -> Array:
    return np.ascontiguousarray(orth(vectors.T, _RANK_TOLERANCE).T)
