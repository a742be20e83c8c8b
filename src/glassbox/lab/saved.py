"""The directions that an investigation has saved. They live in the records of the experiments that found them."""

from collections.abc import Iterable
from functools import cache

import numpy as np
from scipy.linalg import orth

from glassbox.core.architecture import Point
from glassbox.core.errors import GlassboxError, listed, suggest
from glassbox.core.plan import Array
from glassbox.core.sites import Site, Span
from glassbox.notebook.investigation import Investigation

_RANK_TOLERANCE = 1e-5


class Saved:
    def __init__(self, investigation: Investigation, before: str | None = None) -> None:
        """`before` leaves out that entry and all later ones."""
        entries = investigation.entries()
        entries = entries[: next((n for n, entry in enumerate(entries) if entry["id"] == before), None)]
        self.names = {e["params"]["name"]: e for e in entries if e.get("primitive") == "direction"}
        self._record = cache(lambda name: investigation.record(self.names[name]))

    def require_new(self, name: str) -> None:
        """Later records refer to a direction by its name, so a name never changes its meaning."""
        if name.lower() in map(str.lower, self.names):
            raise GlassboxError("bad_argument", f"A direction '{name}' is already saved. Give this one another name.")

    def sites(self, name: str) -> list[str]:
        if name not in self.names:
            raise GlassboxError(
                "bad_site",
                f"No direction '{name}' is saved; the direction primitive saves one. {suggest(name, self.names)}",
            )
        return list(self._record(name)["vectors"])

    def vectors(self, name: str, point: Point, control: bool = False) -> Array:
        """`[rank, d]`."""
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


def orthonormal(vectors: Array) -> Array:
    return np.ascontiguousarray(orth(vectors.T, _RANK_TOLERANCE).T)
