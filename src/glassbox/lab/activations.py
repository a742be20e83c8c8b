"""Activations brought back from the model, a bounded number at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from glassbox.core.architecture import QKV, Point
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Activations, Array, Plan
from glassbox.core.sites import Site
from glassbox.core.tokenizer import Tokens
from glassbox.lab.bench import Bench
from glassbox.lab.prompts import Prompts

_AT_ONCE = 2**25
_MOST_HELD = 2**28


def require_readable(sites: Sequence[Site]) -> None:
    if others := [site.name for site in sites if site.kind in (*QKV, "mlp_in", "edge", "frequency")]:
        raise GlassboxError(
            "bad_site", f"'{others[0]}' has no activation to read. Name a stream, head, MLP, neuron or direction."
        )


def in_chunks(
    bench: Bench, sequences: Sequence[Tokens], points: Sequence[Point], positions: Array | None = None
) -> Iterator[tuple[slice, dict[Point, Array]]]:
    """Some of the sequences at a time, with each point's `[row, pos, unit, d]`. `positions` is `[row, n]`."""
    longest = max(map(len, sequences))
    per_token = sum(bench.architecture.numbers(point, longest) for point in points)
    step = max(1, _AT_ONCE // (per_token * (longest if positions is None else positions.shape[1])))
    for start in range(0, len(sequences), step):
        rows = slice(start, start + step)
        reads = [Activations(point, None if positions is None else positions[rows]) for point in points]
        found = bench.run(Plan(sequences[rows], reads), "activations")
        yield rows, {point: each[0] for point, each in zip(points, found, strict=True)}


def site_values(bench: Bench, site: Site, value: Array) -> Array:
    """A site's part of its point's `[..., unit, d]`, as `[..., d]`. A direction's is its coordinates."""
    own = value[..., site.units, :].reshape(*value.shape[:-2], -1)
    return own @ bench.saved.axes(site).T if site.kind == "direction" else own


def vectors(bench: Bench, side: Prompts, sites: Sequence[Site]) -> list[Array]:
    """Each site's `[row, d]`, at its position, or else at the prompt's last token."""
    require_readable(sites)
    at = [-1 if site.position is None else site.position for site in sites]
    places, points = list(dict.fromkeys(at)), list(dict.fromkeys(site.point for site in sites))
    widths = (bench.architecture.numbers(s.point, 1) // bench.architecture.units(s.point) * len(s.units) for s in sites)
    if sum(widths) * len(side.prompts) > _MOST_HELD:
        raise GlassboxError("bad_argument", "These activations would take over 1 GB. Name fewer sites, or lower rows.")
    positions = np.stack([side.indices(place) for place in places], 1)
    parts = [
        [site_values(bench, s, found[s.point][:, places.index(p)]) for s, p in zip(sites, at, strict=True)]
        for _, found in in_chunks(bench, side.prompts, points, positions)
    ]
    return [np.concatenate(own) for own in zip(*parts, strict=True)]


def token_means(bench: Bench, sequences: Sequence[Tokens], point: Point) -> Array:
    """An undivided point's mean over each sequence's tokens, `[row, d]`."""
    sums = np.concatenate([found[point][:, :, 0].sum(1) for _, found in in_chunks(bench, sequences, [point])])
    return sums / np.array([len(sequence) for sequence in sequences])[:, None]


def counted(side: Prompts, site: Site) -> Array:
    """`[row, pos]`: where a site's typical size is taken. The first token's is outsized, so it counts only if named."""
    positions = np.arange(max(map(len, side.prompts)))
    if site.position is not None:
        return positions == side.indices(site.position)[:, None]
    return (positions <= side.ends[:, None]) & (positions >= np.minimum(1, side.ends)[:, None])


def sizes(bench: Bench, side: Prompts, sites: Sequence[Site]) -> list[Array]:
    """Each site's `[row, pos]`: its value where that is one number, else its norm."""
    require_readable(sites)
    longest = max(map(len, side.prompts))
    if len(sites) * len(side.prompts) * longest > _MOST_HELD:
        raise GlassboxError("bad_argument", "These activations would take over 1 GB. Name fewer sites, or lower rows.")
    result = np.zeros((len(sites), len(side.prompts), longest), np.float32)
    for rows, found in in_chunks(bench, side.prompts, list(dict.fromkeys(site.point for site in sites))):
        for site, own in zip(sites, result, strict=True):
            value = site_values(bench, site, found[site.point])
            own[rows, : value.shape[1]] = value[..., 0] if value.shape[-1] == 1 else np.linalg.norm(value, axis=-1)
    return list(result)
