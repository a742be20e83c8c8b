"""Reads sites' activations in batches of bounded size, and describes residual-stream vectors by their top tokens."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Weights
from glassbox.core.sites import SaeFeature, Site
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.site_kinds import by_kind
from glassbox.records.primitives import Axis

_MAX_NUMBERS = 2**28


def require_readable(sites: Sequence[Site]) -> None:
    for site in sites:
        if not site.has_activation:
            raise GlassboxError(
                "bad_site",
                f"'{site.name}' has no activation to read. Name a residual stream, head, MLP, neuron, direction or "
                "feature.",
            )


def normalized(activations: Array) -> Array:
    """Center and scale each vector, as the norm before a head does. A first token's is otherwise an outlier."""
    centered = activations - activations.mean(-1, keepdims=True)
    scaled: Array = centered / np.sqrt(np.square(centered).mean(-1, keepdims=True) + np.finfo(np.float32).tiny)
    return scaled


def tokens_alone(
    context: ExperimentContext, points: Sequence[HookPoint], opening: int, tokens: Sequence[int]
) -> dict[HookPoint, Array]:
    """Return each token's activation `[d_model]` after the opening token, since a first token has an outlier norm."""
    chunks = [values for _, values in context.activations([(opening, token) for token in tokens], points)]
    return {point: np.concatenate([values[point][:, 1, 0] for values in chunks]) for point in points}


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
    """Mask the tokens `[row, pos]` over which a site's typical size is measured.

    The first token has an outlier norm, so it counts only if the site names it.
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
    """Return an upper bound on a site's dimension at one token."""
    if isinstance(site, SaeFeature):
        return 1
    per_unit = context.architecture.numbers_per_token(site.point, 1) // context.architecture.units(site.point)
    return per_unit * len(site.units)


def _require_room(numbers: int) -> None:
    if numbers > _MAX_NUMBERS:
        raise GlassboxError("bad_argument", "These activations would take over 1 GB. Name fewer sites, or lower rows.")


_TOP_TOKENS = 5
_VOCABULARY_STRIP = 8192
_AXES = 3
_CONTEXT = 8


def top_tokens(context: ExperimentContext, vectors: Array) -> list[tuple[list[str], list[str]]]:
    """Return for each vector the tokens that it promotes most through the unembedding, and those it suppresses."""
    if "weights" not in context.backend.offers:
        return [([], []) for _ in vectors]
    size, piece = min(context.architecture.d_vocab, context.architecture.d_vocab_out), context.tokenizer.piece
    strips = (tuple(range(start, min(size, start + _VOCABULARY_STRIP))) for start in range(0, size, _VOCABULARY_STRIP))
    columns = vectors.T.astype(np.float32)
    logits = np.concatenate([context.backend.weights(Weights("unembedding", tokens=ids)) @ columns for ids in strips])
    return [
        (list(map(piece, ranked[:_TOP_TOKENS])), list(map(piece, ranked[::-1][:_TOP_TOKENS])))
        for ranked in np.argsort(-logits.T, kind="stable").tolist()
    ]


def axes_of(
    context: ExperimentContext, site: Site, basis: Array, values: Array, upto: Sequence[Tokens], classes: Sequence[str]
) -> list[Axis]:
    """Describe a subspace's first axes. Each of `values` is the site's on a prompt that is cut off at its token."""
    tokens = [context.tokenizer.piece(ids[-1]) for ids in upto]
    texts = tokens if len(set(tokens)) > 1 else [context.tokenizer.decode(ids[-_CONTEXT:]) for ids in upto]
    axes = []
    for axis, (promotes, suppresses) in zip(basis[:_AXES], top_tokens(context, basis[:_AXES]), strict=True):
        along = values @ axis
        words, ordered_classes = _by_mean(texts, along), _by_mean(classes, along)
        shown = min(_TOP_TOKENS, len(words) // 2)
        axes.append(
            Axis(
                site=site.name,
                high=words[:shown],
                low=words[::-1][:shown],
                high_class=ordered_classes[0],
                low_class=ordered_classes[-1],
                promotes=promotes,
                suppresses=suppresses,
            )
        )
    return axes


def _by_mean(names: Sequence[str], along: Array) -> list[str]:
    """List the distinct names in descending order of their rows' mean projection."""
    return sorted(dict.fromkeys(names), key=lambda name: -along[np.array(names) == name].mean())
