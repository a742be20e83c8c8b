"""Puts vectors of the residual stream into words: the tokens that they promote, and the prompts that lie along them."""

from collections.abc import Sequence

import numpy as np

from glassbox.core.plan import Array, Weights
from glassbox.core.sites import Site
from glassbox.core.tokenizer import Tokens
from glassbox.experiments.running.context import ExperimentContext
from glassbox.records.primitives import Axis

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
    """List the distinct names, with the one whose rows lie highest first."""
    return sorted(dict.fromkeys(names), key=lambda name: -along[np.array(names) == name].mean())
