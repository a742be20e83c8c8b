"""Reads sites' activations back from the model, within a bound on memory."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array
from glassbox.core.sites import SaeFeature, Site
from glassbox.core.tokenizer import Tokens
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.kinds import by_kind
from glassbox.experiments.running.context import ExperimentContext

_MOST_NUMBERS = 2**28


def require_readable(sites: Sequence[Site]) -> None:
    for site in sites:
        if not site.has_activation:
            raise GlassboxError(
                "bad_site",
                f"'{site.name}' has no activation to read. Name a residual stream, head, MLP, neuron, direction or "
                "feature.",
            )


def site_vectors(context: ExperimentContext, prompts: Prompts, sites: Sequence[Site]) -> list[Array]:
    """Return each site's `[row, d]`, at its position, or else at the prompt's last token."""
    require_readable(sites)
    _require_room(len(prompts.rows) * sum(_width(context, site) for site in sites))
    sites_at: dict[int | str, list[Site]] = defaultdict(list)
    for site in dict.fromkeys(sites):
        sites_at[-1 if site.position is None else site.position].append(site)
    positions = np.stack([prompts.indices(position) for position in sites_at], 1)
    chunks: dict[Site, list[Array]] = defaultdict(list)
    for _, activations in context.activations(prompts.prompts, _hook_points(sites), positions):
        for column, sites_here in enumerate(sites_at.values()):
            here = {point: value[:, column] for point, value in activations.items()}
            for site, value in _site_values(context, sites_here, here).items():
                chunks[site].append(value)
    return [np.concatenate(chunks[site]) for site in sites]


def site_sizes(context: ExperimentContext, prompts: Prompts, sites: Sequence[Site]) -> list[Array]:
    """Return each site's `[row, pos]`: its value where that is one number, and otherwise its norm."""
    require_readable(sites)
    shape = len(sites), len(prompts.rows), max(map(len, prompts.prompts))
    _require_room(math.prod(shape))
    sizes = np.zeros(shape, np.float32)
    anywhere = [site.at(None) for site in sites]
    for chunk, activations in context.activations(prompts.prompts, _hook_points(sites)):
        values = _site_values(context, list(dict.fromkeys(anywhere)), activations)
        for index, site in enumerate(anywhere):
            value = values[site]
            size = value[..., 0] if value.shape[-1] == 1 else np.linalg.norm(value, axis=-1)
            sizes[index, chunk, : value.shape[1]] = size
    return list(sizes)


def typical_tokens(prompts: Prompts, site: Site) -> Array:
    """Mark where a site's typical size is taken, as `[row, pos]`.

    The first token's is outsized, so it must be named.
    """
    positions = np.arange(max(map(len, prompts.prompts)))
    if site.position is not None:
        return positions == prompts.indices(site.position)[:, None]
    return (positions <= prompts.ends[:, None]) & (positions >= np.minimum(1, prompts.ends)[:, None])


def token_means(context: ExperimentContext, sequences: Sequence[Tokens], point: HookPoint) -> Array:
    """Return an undivided hook point's mean over each sequence's tokens, as `[row, d_model]`."""
    sums = [activations[point][:, :, 0].sum(1) for _, activations in context.activations(sequences, [point])]
    return np.concatenate(sums) / np.array([len(sequence) for sequence in sequences])[:, None]


def _site_values(
    context: ExperimentContext, sites: Sequence[Site], activations: Mapping[HookPoint, Array]
) -> dict[Site, Array]:
    values: dict[Site, Array] = {}
    for kind, members in by_kind(sites).items():
        values.update(zip(members, kind(context).values(members, activations), strict=True))
    return values


def _hook_points(sites: Sequence[Site]) -> list[HookPoint]:
    return list(dict.fromkeys(site.point for site in sites))


def _width(context: ExperimentContext, site: Site) -> int:
    """Return at most how many numbers a site has for one token."""
    if isinstance(site, SaeFeature):
        return 1
    per_unit = context.architecture.numbers_per_token(site.point, 1) // context.architecture.units(site.point)
    return per_unit * len(site.units)


def _require_room(numbers: int) -> None:
    if numbers > _MOST_NUMBERS:
        raise GlassboxError("bad_argument", "These activations would take over 1 GB. Name fewer sites, or lower rows.")
