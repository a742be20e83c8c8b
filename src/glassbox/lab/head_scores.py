"""What kind of head a head is: from its patterns on repeated tokens, and from its weights."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Literal, get_args

import numpy as np

from glassbox.core import stats
from glassbox.core.architecture import Point
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Edit, Plan, Top, Weights
from glassbox.core.sites import Site
from glassbox.core.stats import Estimate
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example
from glassbox.lab.activations import in_chunks, vectors
from glassbox.lab.bench import Bench

PatternScore = Literal["previous_token", "duplicate_token", "induction"]

_SEQUENCES, _SEGMENT = 16, 25
_COPIED_AMONG = 5


def repeated_tokens(bench: Bench) -> list[Tokens]:
    """Distinct random tokens, twice over, behind a BOS token if the rows have one."""
    architecture, bos, generator = bench.architecture, bench.backend.tokenizer.bos, np.random.default_rng(0)
    opening = bench.rows[0].prompt[:1] if bench.rows[0].prompt[0] == bos else ()
    choices = np.setdiff1d(np.arange(min(architecture.vocabulary, architecture.outputs)), opening)
    length = min(_SEGMENT, (architecture.context - len(opening)) // 2, len(choices))
    if length < 2:
        raise GlassboxError("bad_argument", "The context is too short for repeated tokens. Set on to rows.")
    return [opening + 2 * tuple(generator.choice(choices, length, replace=False).tolist()) for _ in range(_SEQUENCES)]


def pattern_scores(
    bench: Bench, heads: Sequence[Site], score: PatternScore, sequences: Sequence[Tokens]
) -> list[Estimate]:
    """The mean attention to the keys that the score names, over the queries that have one (Olsson et al. 2022)."""
    points = list(dict.fromkeys(Point("pattern", site.point.layer) for site in heads))
    sums, queries = [], []
    for rows, found in in_chunks(bench, sequences, points):
        for index, sequence in enumerate(sequences[rows]):
            keys, size = keys_of(np.array(sequence), score), len(sequence)
            by_head = {p.layer: np.einsum("qhk,qk->h", found[p][index, :size, :, :size], keys) for p in points}
            sums.append([by_head[site.point.layer][site.units[0]] for site in heads])
            queries.append(keys.any(1).sum())
    if not any(queries):
        raise GlassboxError("bad_dataset", "No prompt repeats a token, so there is nothing to score. Leave out on.")
    return stats.ratios(np.array(sums).T, np.array(queries, float))


def keys_of(tokens: Array, score: PatternScore) -> Array:
    """`[query, key]`."""
    if score == "previous_token":
        return np.eye(len(tokens), k=-1)
    copies = np.tril(tokens[:, None] == tokens, -1).astype(float)
    return copies if score == "duplicate_token" else np.roll(copies, 1, axis=1)


def relations(row: Example) -> dict[str, Array]:
    """`[query, key]` for each way in which a key can stand to the query or to the row, whatever its index."""
    tokens = np.array(row.prompt)
    found = {score: keys_of(tokens, score) for score in get_args(PatternScore)}
    for name, members in (("answer", row.answers), ("wrong", row.wrongs)):
        found[name] = np.tril(np.tile(np.isin(tokens, [member[0] for member in members]), (len(tokens), 1)))
    return found | {"itself": np.eye(len(tokens))}


def copy_scores(bench: Bench, heads: Sequence[Site], key: int | str, sign: int) -> list[Estimate]:
    """How often a token is among the five that a head would promote most if it attended to it (Wang et al. 2022).

    A head reads the token as the first block leaves it, since a first MLP often extends the embedding.
    """
    architecture, clean = bench.architecture, bench.clean()
    tokens = np.array([prompt[at] for prompt, at in zip(clean.prompts, clean.indices(key), strict=True)])
    streams = [Site.of(Point("resid", layer)).at(key) for layer in (0, int(architecture.layers[0].has_mlp))]
    first, later = vectors(bench, clean, streams)
    read = Top(np.arange(len(tokens)), np.zeros_like(tokens), min(_COPIED_AMONG, architecture.outputs))
    by_layer: dict[int, list[Site]] = defaultdict(list)
    for site in heads:
        by_layer[site.point.layer].append(site)
    scores: dict[Site, Estimate] = {}
    for layer, own in by_layer.items():
        value, out = (bench.backend.weights(Weights(kind, layer)) for kind in ("v", "head"))
        written = [sign * (later if layer else first) @ value[site.units[0]] @ out[site.units[0]] for site in own]
        variants = [(Edit(architecture.final, each[:, None]),) for each in written]
        (top,) = bench.run(Plan([(token,) for token in tokens.tolist()], [read], variants), "copying")
        scores.update(zip(own, map(stats.proportion, (top["token"] == tokens[:, None]).any(-1)), strict=True))
    return [scores[site] for site in heads]


def composition(
    bench: Bench, senders: Sequence[Site], receivers: Sequence[Site], kind: Literal["q", "k", "v"]
) -> dict[Site, float]:
    """|OV . R| / (|OV| |R|) in Frobenius norms (Elhage et al. 2021). R is the receiver's QK, its transpose, or its OV.

    A product's norm is unchanged when its outer factors shrink to their triangular parts, so nothing is d by d.
    """

    def weights(name: Literal["q", "k", "v", "head"], layer: int) -> Array:
        return bench.backend.weights(Weights(name, layer))

    def unit(factors: Array) -> Array:
        return factors / np.linalg.norm(factors, axis=(1, 2), keepdims=True).clip(1e-30)

    @cache
    def writes(layer: int) -> Array:
        return unit(np.linalg.qr(weights("v", layer), "r") @ weights("head", layer))

    @cache
    def reads(layer: int) -> Array:
        other = weights("head", layer).mT if kind == "v" else weights("k" if kind == "q" else "q", layer)
        return unit(weights(kind, layer) @ np.asarray(np.linalg.qr(other, "r")).mT)

    @cache
    def between(early: int, late: int) -> Array:
        return np.linalg.norm(np.tensordot(writes(early), reads(late), (2, 1)), axis=(1, 3))

    return {
        Site.edge(s, Site.of(Point(kind, r.point.layer), r.units[0])): float(
            between(s.point.layer, r.point.layer)[s.units[0], r.units[0]]
        )
        for r in receivers
        for s in senders
        if s.point.layer < r.point.layer
    }
