"""The features of saved SAEs: edits to them, which of them the rows use, and which tokens they promote."""

from collections.abc import Iterator, Mapping, Sequence, Set

import numpy as np

from glassbox.core.dictionary import Dictionary, Features
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Donors, Edit, Plan, Scores
from glassbox.core.schema import Json
from glassbox.core.sites import Feature, Position, Site
from glassbox.core.tokenizer import Tokens
from glassbox.lab.activations import features_by_sae, in_chunks
from glassbox.lab.bench import Bench
from glassbox.lab.prompts import Prompts

_PROMOTED = 8
_MOST_NUMBERS = 2**29
"""In the means that one experiment's edits hold."""


class FeatureEditor:
    """An edit changes what the SAE would read afterwards, so each token gets one edit, for all of its features."""

    def __init__(self, bench: Bench, side: Prompts, source: Donors | None) -> None:
        self._bench, self._side, self._source = bench, side, source
        self._shape = len(side.sequences), max(map(len, side.sequences))
        self._donated: dict[Dictionary, dict[Tokens, Array]] = {}
        self._numbers = 0

    def edits(self, named: Sequence[Site], chosen: Mapping[Site, Set[Position]], outside: bool) -> Iterator[Edit]:
        """Of the chosen features at their positions, or `outside` them, of all others of the `named` sites' SAEs."""
        saes = {name: self._bench.saved.sae(name) for name in features_by_sae(named)}
        if len({sae.point for sae in saes.values()}) < len(saes):
            raise GlassboxError("bad_site", "Two SAEs of one site cannot be edited together. Name one's features.")
        for name, sae in saes.items():
            own = {s.part.index: at for s, at in chosen.items() if isinstance(s.part, Feature) and s.part.sae == name}
            for where, positions in self._stretches({each for at in own.values() for each in at}):
                inside = np.array([index for index, at in own.items() if at & positions], np.int64)
                if len(indices := np.setdiff1d(np.arange(sae.size), inside) if outside else inside):
                    yield from self._replacing(sae, sae.part(indices.tolist()), where)

    def _stretches(self, positions: Set[Position]) -> Iterator[tuple[Array, set[Position]]]:
        """The tokens, divided by which of the positions they stand at."""
        listed = list(positions | {None})
        marks = np.stack([np.ones(self._shape, bool) if p is None else self._side.where(p) for p in listed], -1)  # type: ignore[misc]
        for mark in np.unique(marks.reshape(-1, len(listed)), axis=0):
            yield (marks == mark).all(-1), {p for p, is_there in zip(listed, mark, strict=True) if is_there}

    def _replacing(self, sae: Dictionary, features: Features, where: Array) -> Iterator[Edit]:
        from glassbox.backends.saes import feature_writes

        source = self._source
        if source is None or all(len(group) == 1 for group in source.groups):
            yield Edit(sae.point, source, where=where, features=features)
            return
        # The mean of the features is not the features of the mean.
        self._numbers += where.size * len(sae.offset)
        if self._numbers > _MOST_NUMBERS:
            raise GlassboxError("bad_argument", "These features' means would take over 2 GB. Name fewer, or resample.")
        donated = self._activations(sae, source)
        means = [feature_writes(features, np.stack([donated[s] for s in group])).mean(0) for group in source.groups]
        written = np.stack(
            [means[group][aligned] for group, aligned in zip(source.group_of, source.aligned, strict=True)]
        )
        where = where & (source.aligned >= 0)
        yield Edit(sae.point, None, where=where, features=features)
        yield Edit(sae.point, written, where=where, operation="add")

    def _activations(self, sae: Dictionary, source: Donors) -> dict[Tokens, Array]:
        if sae not in self._donated:
            sequences = list(dict.fromkeys(sequence for group in source.groups for sequence in group))
            self._donated[sae] = dict(zip(sequences, token_activations(self._bench, sae, sequences), strict=True))
        return self._donated[sae]


def token_activations(bench: Bench, sae: Dictionary, sequences: Sequence[Tokens]) -> Iterator[Array]:
    """What the SAE reads of each sequence, `[pos, d]`."""
    for rows, found in in_chunks(bench, sequences, [sae.point]):
        yield from (own[: len(sequence), 0] for own, sequence in zip(found[sae.point], sequences[rows], strict=True))


def active_features(bench: Bench, name: str) -> list[Site]:
    """Those that fire on some row. A control of others would lose to any circuit."""
    from glassbox.backends.saes import feature_values

    sae = bench.saved.sae(name)
    every, fires = sae.part(range(sae.size)), np.zeros(sae.size, bool)
    for own in token_activations(bench, sae, [row.prompt for row in bench.rows]):
        fires |= feature_values(every, own).any(0)
    return [Site.feature(sae.point, name, index) for index in np.flatnonzero(fires).tolist()]


def promoted_tokens(bench: Bench, sites: Sequence[Site]) -> dict[str, Json]:
    """Each feature's direction, through the final norm and the unembedding. Taking its opposite away cancels biases."""
    features = {s.name: s.part for s in sites if isinstance(s.part, Feature) and (s.part.index or 0) >= 0}
    if not features:
        return {}
    architecture, piece = bench.architecture, bench.backend.tokenizer.piece
    directions = [bench.saved.sae(part.sae).decoder[part.index] for part in features.values()]
    variants = [(Edit(architecture.final, sign * each),) for each in directions for sign in (1, -1)]
    tokens = np.arange(min(architecture.vocabulary, architecture.outputs))
    read = Scores(0 * tokens, 0 * tokens, tokens, normalized=False)
    (logits,) = bench.run(Plan([bench.rows[0].prompt[:1]], [read], variants), "promoted tokens")
    return {
        name: {"promotes": list(map(piece, order[:_PROMOTED])), "suppresses": list(map(piece, order[::-1][:_PROMOTED]))}
        for name, order in zip(features, np.argsort(logits[1::2] - logits[::2]).tolist(), strict=True)
    }
