"""Identifies kinds of attention head: previous-token heads, duplicate-token heads, induction heads and copying heads.

It also scores composition between heads, and decomposes a QK score by the components that wrote the query and the key.
"""

import random
from collections.abc import Sequence
from functools import cache
from typing import Literal, get_args

import numpy as np

from glassbox.core import stats
from glassbox.core.architecture import EMBEDDING, HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array, Intervention, Plan, ScoreAttribution, Top, Weights
from glassbox.core.sites import Edge, Site, component
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.methods.activations import site_vectors

PatternScore = Literal["previous_token", "duplicate_token", "induction"]
HeadInputKind = Literal["q", "k", "v"]

_SEQUENCES = 16
_REPEATED_LENGTH = 25
_COPIED_AMONG = 5
_MAX_COPIED_TOKENS = 128


def repeated_tokens(context: ExperimentContext, rows: Rows) -> list[Tokens]:
    """Return sequences of distinct random tokens, each repeated once, after a BOS token if the rows have one."""
    architecture = context.architecture
    first_token = rows[0].prompt[0]
    prefix = (first_token,) if first_token == context.tokenizer.bos else ()
    choices = np.setdiff1d(np.arange(min(architecture.d_vocab, architecture.d_vocab_out)), prefix)
    length = min(_REPEATED_LENGTH, (architecture.n_ctx - len(prefix)) // 2, len(choices))
    if length < 2:
        raise GlassboxError("bad_argument", "The context is too short for repeated tokens. Set on to rows.")
    generator = np.random.default_rng(0)
    return [prefix + 2 * tuple(generator.choice(choices, length, replace=False).tolist()) for _ in range(_SEQUENCES)]


def pattern_scores(
    context: ExperimentContext, heads: Sequence[Site], score: PatternScore, sequences: Sequence[Tokens]
) -> list[Estimate]:
    """Return the mean attention to the keys that a score names, over the queries that have one (Olsson et al. 2022)."""
    points = list(dict.fromkeys(HookPoint("pattern", head.layer) for head in heads))
    sums, queries = [], []
    for chunk, patterns in context.activations(sequences, points):
        for index, sequence in enumerate(sequences[chunk]):
            keys = _keys_of(np.array(sequence), score)
            length = len(sequence)
            by_layer = {
                point.layer: np.einsum("qhk,qk->h", patterns[point][index, :length, :, :length], keys)
                for point in points
            }
            sums.append([by_layer[head.layer][head.units[0]] for head in heads])
            queries.append(keys.any(1).sum())
    if not any(queries):
        raise GlassboxError("bad_dataset", "No prompt repeats a token, so there is nothing to score. Leave out on.")
    return stats.ratios(np.array(sums).T, np.array(queries, float))


def _keys_of(tokens: Array, score: PatternScore) -> Array:
    """Mark the keys that a score counts, as `[query, key]`."""
    if score == "previous_token":
        return np.eye(len(tokens), k=-1)
    copies = np.tril(tokens[:, None] == tokens, -1).astype(float)
    return copies if score == "duplicate_token" else np.roll(copies, 1, axis=1)


def relations(row: Example) -> dict[str, Array]:
    """Return a mask `[query, key]` for each way in which a key can relate to the query or the row, at any index."""
    tokens = np.array(row.prompt)
    masks = {score: _keys_of(tokens, score) for score in get_args(PatternScore)}
    for name, members in (("answer", row.answers), ("wrong", row.wrongs)):
        starts_one = np.isin(tokens, [member[0] for member in members])
        masks[name] = np.tril(np.tile(starts_one, (len(tokens), 1)))
    return masks | {"itself": np.eye(len(tokens))}


def distinct_tokens(rows: Rows) -> list[tuple[int, int]]:
    """Return the row and the index of each distinct token's first occurrence, or of a sample of the tokens.

    A prompt's first token is left out, since its activation is unlike all others.
    """
    places: dict[int, tuple[int, int]] = {}
    for number, row in enumerate(rows):
        for index, token in enumerate(row.prompt):
            if index or len(row.prompt) == 1:
                places.setdefault(token, (number, index))
    return sorted(random.Random(0).sample(list(places.values()), min(len(places), _MAX_COPIED_TOKENS)))


def copy_scores(
    context: ExperimentContext, rows: Rows, heads: Sequence[Site], places: Sequence[tuple[int, int]], sign: int
) -> list[Estimate]:
    """Return how often a token is among the five that a head promotes most if it attends to it (Wang et al. 2022).

    Each place is a row and an index in its prompt. A head reads the token as the first block leaves it, since a first
    MLP often extends the embedding.
    """
    architecture = context.architecture
    tokens = np.array([rows[row].prompt[index] for row, index in places])
    extended = HookPoint("resid", 1) if architecture.layers[0].has_mlp else EMBEDDING
    marked = rows.with_examples(rows[row].model_copy(update={"positions": {"key": index}}) for row, index in places)
    inputs = [component(EMBEDDING).at("key"), component(extended).at("key")]
    in_first_layer, in_later_layers = site_vectors(context, Prompts.clean(marked), inputs)

    # Each head's output replaces the final residual stream of a one-token prompt, so the model's own norm unembeds it.
    sequences = [(token,) for token in tokens.tolist()]
    read = Top(np.arange(len(tokens)), np.zeros_like(tokens), min(_COPIED_AMONG, architecture.d_vocab_out))
    scores: dict[Site, Estimate] = {}
    for layer in dict.fromkeys(head.layer for head in heads):
        in_layer = [head for head in heads if head.layer == layer]
        resid = in_later_layers if layer else in_first_layer
        w_v = context.backend.weights(Weights("v", layer))
        w_o = context.backend.weights(Weights("head", layer))
        outputs = [sign * resid @ w_v[head.units[0]] @ w_o[head.units[0]] for head in in_layer]
        variants = [(Intervention(architecture.final, output[:, None]),) for output in outputs]
        (top,) = context.run(Plan(sequences, [read], variants), "copying")
        is_copied = (top["token"] == tokens[:, None]).any(-1)
        scores.update(zip(in_layer, map(stats.proportion, is_copied), strict=True))
    return [scores[head] for head in heads]


def composition(
    context: ExperimentContext, senders: Sequence[Site], receivers: Sequence[Site], kind: HeadInputKind
) -> dict[Site, float]:
    """Return |OV . R| / (|OV| |R|) for each edge, in Frobenius norms (Elhage et al. 2021).

    R is the receiver's QK, its transpose, or its OV. A product's norm is unchanged when its outer factors shrink to
    their triangular parts, so no matrix here is d_model by d_model.
    """

    def weights(name: Literal["q", "k", "v", "head"], layer: int) -> Array:
        return context.backend.weights(Weights(name, layer))

    def normalized(factors: Array) -> Array:
        return factors / np.linalg.norm(factors, axis=(1, 2), keepdims=True).clip(1e-30)

    @cache
    def writes(layer: int) -> Array:
        return normalized(np.linalg.qr(weights("v", layer), "r") @ weights("head", layer))

    @cache
    def reads(layer: int) -> Array:
        other = weights("head", layer).mT if kind == "v" else weights("k" if kind == "q" else "q", layer)
        return normalized(weights(kind, layer) @ np.asarray(np.linalg.qr(other, "r")).mT)

    @cache
    def between(early: int, late: int) -> Array:
        return np.linalg.norm(np.tensordot(writes(early), reads(late), (2, 1)), axis=(1, 3))

    scores: dict[Site, float] = {}
    for receiver in receivers:
        head_input = component(HookPoint(kind, receiver.layer), receiver.units[0])
        for sender in senders:
            if sender.layer < receiver.layer:
                score = between(sender.layer, receiver.layer)[sender.units[0], receiver.units[0]]
                scores[Edge.between(sender, head_input)] = float(score)
    return scores


SIDES = ("q", "k")


def score_parts(
    context: ExperimentContext, rows: Rows, head: Site, query: int | str, key: int | str, against: int | str | None
) -> dict[str, Array]:
    """Return each part's `[row]`, by its edge's name. Either side's parts sum to the score.

    A softmax ignores what all keys share, so the score is that of `key` less that of `against`, or else less the mean
    over the other keys after the first.
    """
    prompts = Prompts.clean(rows, tails=False)
    queries, positions = prompts.indices(query), np.arange(prompts.longest)
    is_key = positions == prompts.indices(key)[:, None]
    if against is None:
        is_other = (positions > 0) & (positions <= queries[:, None]) & ~is_key
    else:
        is_other = positions == prompts.indices(against)[:, None]
    weights = is_key - is_other / is_other.sum(1, keepdims=True)

    architecture = context.architecture
    writers = (point for point in architecture.points("head", "mlp") if point.layer < head.layer)
    senders = (EMBEDDING, *writers)
    read = ScoreAttribution(HookPoint("resid", head.layer), head.units[0], queries, weights, senders)
    (terms,) = context.run(Plan(prompts.sequences, [read]), "splitting the score")
    units = [component(point, unit).name for point in senders[1:] for unit in range(architecture.units(point))]
    return {
        f"{sender}->{head.stem}.{side}": terms[0, :, side_index, index].astype(np.float64)
        for side_index, side in enumerate(SIDES)
        for index, sender in enumerate(["embed", *units, "biases"])
    }
