"""Activations brought back from the model, a bounded number at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from glassbox.core.architecture import QKV, Point
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Activations, Array, Plan
from glassbox.core.sites import Feature, Site
from glassbox.core.tokenizer import Tokens
from glassbox.lab.bench import Bench
from glassbox.lab.prompts import Prompts

_AT_ONCE = 2**25
_MOST_HELD = 2**28


def require_readable(sites: Sequence[Site]) -> None:
    if others := [site.name for site in sites if site.kind in (*QKV, "mlp_in", "edge", "frequency")]:
        raise GlassboxError(
            "bad_site",
            f"'{others[0]}' has no activation to read. Name a stream, head, MLP, neuron, direction or feature.",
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


def site_values(bench: Bench, sites: Sequence[Site], found: Mapping[Point, Array]) -> Iterator[Array]:
    """Each site's part of its point's `[..., unit, d]`, as `[..., d]`. A direction's is its coordinates."""
    by_sae: dict[str, dict[int, Array]] = defaultdict(dict)
    for sae, indices in features_by_sae(sites).items():
        from glassbox.backends.saes import feature_values

        dictionary = bench.saved.sae(sae)
        values = feature_values(dictionary.part(indices), found[dictionary.point][..., 0, :])
        by_sae[sae] = {index: values[..., [column]] for column, index in enumerate(indices)}
    for site in sites:
        if isinstance(site.part, Feature):
            yield by_sae[site.part.sae][site.part.index or 0]
            continue
        value = found[site.point]
        own = value[..., site.units, :].reshape(*value.shape[:-2], -1)
        yield own @ bench.saved.axes(site).T if site.kind == "direction" else own


def features_by_sae(sites: Iterable[Site]) -> dict[str, list[int]]:
    found: dict[str, dict[int, None]] = defaultdict(dict)
    for site in sites:
        if isinstance(site.part, Feature):
            found[site.part.sae][site.part.index or 0] = None
    return {sae: list(indices) for sae, indices in found.items()}


def vectors(bench: Bench, side: Prompts, sites: Sequence[Site]) -> list[Array]:
    """Each site's `[row, d]`, at its position, or else at the prompt's last token."""
    require_readable(sites)
    at = [-1 if site.position is None else site.position for site in sites]
    places, points = list(dict.fromkeys(at)), list(dict.fromkeys(site.point for site in sites))
    numbers, units = bench.architecture.numbers, bench.architecture.units
    widths = (1 if s.kind == "feature" else numbers(s.point, 1) // units(s.point) * len(s.units) for s in sites)
    if sum(widths) * len(side.prompts) > _MOST_HELD:
        raise GlassboxError("bad_argument", "These activations would take over 1 GB. Name fewer sites, or lower rows.")
    positions = np.stack([side.indices(place) for place in places], 1)
    by_place = [[index for index, own in enumerate(at) if own == place] for place in places]
    parts: list[list[Array]] = [[] for _ in sites]
    for _, found in in_chunks(bench, side.prompts, points, positions):
        for column, indices in enumerate(by_place):
            there = {point: value[:, column] for point, value in found.items()}
            for index, value in zip(indices, site_values(bench, [sites[n] for n in indices], there), strict=True):
                parts[index].append(value)
    return [np.concatenate(own) for own in parts]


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
        for value, own in zip(site_values(bench, sites, found), result, strict=True):
            own[rows, : value.shape[1]] = value[..., 0] if value.shape[-1] == 1 else np.linalg.norm(value, axis=-1)
    return list(result)
