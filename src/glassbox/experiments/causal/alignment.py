"""Chooses the subspace that carries a variable, from the sites whose whole patch matters.

1. Hold out a third of the tokens that give the step its value, or else a third of the rows. A held-out pair has both
   prompts from those, since a subspace erases the value of a token that it was fitted on far better than another's.
2. Take the site whose difference of means does best, if possible one that does not simply write the output.
3. There, try each rank: first the difference of means, then DAS. Keep the least that is about as good as any.
4. Search again, for as long, with the labels shuffled. That must fail, or the search could align anything.
5. If a difference of means is kept, take it again over all the pairs. It is noisy, and each further token helps.

Later layers often restore what one layer's subspace was given, from the rest of the token. So a variable can also be
sought in a run of layers that are patched together, each along its own difference of means.
"""

import random
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array
from glassbox.core.sites import Site
from glassbox.core.stats import Tally
from glassbox.data.rows import Example
from glassbox.experiments.causal.following import PairTest
from glassbox.experiments.causal.further_tokens import with_further_tokens
from glassbox.experiments.causal.informative import WRITES_FROM, direct_shares
from glassbox.experiments.causal.pairs import Pair, PairFinder
from glassbox.experiments.causal.subspaces import searches, within
from glassbox.experiments.causal.values import determining_slot
from glassbox.experiments.programs.runs import Run

Method = Literal["difference of means", "DAS"]

RANKS = (1, 2, 4, 8)
_MOST_AXES = 64
_AS_GOOD = 0.02
_HELD_OUT_EVERY = 3
_CHOOSING_PAIRS = 64
_RUNS_TRIED = 5


@dataclass(frozen=True)
class Candidate:
    bases: Mapping[Site, Array]
    """These subspaces are patched together. The earliest comes first."""
    method: Method
    changed: Tally
    unchanged: Tally
    passes: int = 0
    """DAS trained it with this many passes of the model."""

    @property
    def site(self) -> Site:
        return next(iter(self.bases))

    @property
    def basis(self) -> Array:
        return self.bases[self.site]

    @property
    def accuracy(self) -> Estimate:
        """Return the worse of the two kinds of pair."""
        return min((tally.share for tally in (self.changed, self.unchanged) if tally.count), key=lambda s: s.value)


@dataclass(frozen=True)
class Alignment:
    best: Candidate
    tried: list[Candidate]
    """These are the ranks and methods at the best one's site, on the held-out pairs."""
    by_site: list[Candidate]
    """This is each site's difference of means, on the pairs that it was fitted on."""
    shuffled: Estimate
    held_out: str
    """This says in words what was held out."""
    outputs: list[tuple[Pair, int]]
    """This is the model's top token on some pairs of rows, with the span of all the means patched at the best site."""


@dataclass(frozen=True)
class _Split:
    training: list[Pair]
    testing: list[Pair]
    held_out: str
    further: list[Run]
    """These prompts have tokens that no row has, and add to the means."""


def find_subspace(
    finder: PairFinder, pairs: Sequence[Pair], sites: Sequence[Site], trained: Sequence[int]
) -> Alignment | None:
    """DAS is tried at the ranks `trained`.

    Return None if the pairs are too few to hold some out, or the variable's means differ at none of the sites.
    """
    split = _split(finder, pairs)
    if not split:
        return None
    choosing = _test(finder, random.Random(0).sample(split.training, min(len(split.training), _CHOOSING_PAIRS)))
    search_of = searches(finder, sites, split.training, split.further)
    axes = {site: search.class_axes()[:_MOST_AXES] for site, search in search_of.items()}
    by_site = [_tried(choosing, {site: basis}) for site, basis in axes.items() if len(basis)]
    if not by_site:
        return None
    site = _best_site(finder, [pair for pair in choosing.pairs if pair.changes], by_site)

    search, test = search_of[site], _test(finder, split.testing)
    tried: list[Candidate] = []
    for rank in sorted({*RANKS, *trained, len(axes[site])}):
        if rank <= len(axes[site]):
            tried.append(_tried(test, {site: axes[site][:rank]}))
        if rank in trained and not _is_solved(tried):
            by_das = search.trained(axes[site], rank)
            tried += [replace(_tried(test, {site: by_das.basis}, "DAS"), passes=by_das.passes)] if by_das else []
        if _is_solved(tried):
            break
    best = _first_of_the_best(tried)
    shuffled = _with_shuffled_labels(finder, best, split)
    outputs = _outputs(finder, pairs, site, axes[site])
    return Alignment(_refitted(finder, best, pairs, split), tried, by_site, shuffled, split.held_out, outputs)


def find_in_layers(finder: PairFinder, pairs: Sequence[Pair], sites: Sequence[Site]) -> Alignment | None:
    """Take the shortest run of these layers, from the first on, that is about as good as any. None is as above."""
    split = _split(finder, pairs)
    if not split:
        return None
    search_of = searches(finder, sites, split.training, split.further)
    spans = ((site, search.class_axes()[:_MOST_AXES]) for site, search in search_of.items())
    axes = [(site, basis) for site, basis in spans if len(basis)]
    if not axes:
        return None
    test, tried = _test(finder, split.testing), []
    for count in np.unique(np.geomspace(min(2, len(axes)), len(axes), _RUNS_TRIED).round().astype(int)):
        tried.append(_tried(test, dict(axes[:count])))
        if _is_solved(tried):
            break
    best = _first_of_the_best(tried)
    shuffled = _with_shuffled_labels(finder, best, split)
    return Alignment(_refitted(finder, best, pairs, split), tried, [], shuffled, split.held_out, [])


def _refitted(finder: PairFinder, best: Candidate, pairs: Sequence[Pair], split: _Split) -> Candidate:
    if best.method == "DAS":
        return best
    of_all = searches(finder, list(best.bases), pairs, split.further)
    return replace(best, bases={site: of_all[site].class_axes()[: len(basis)] for site, basis in best.bases.items()})


def _outputs(finder: PairFinder, pairs: Sequence[Pair], site: Site, basis: Array) -> list[tuple[Pair, int]]:
    prompts = {base.example.row: base.example.prompt for base in finder.bases}
    of_rows = [
        pair for pair in pairs if pair.changes and prompts[pair.source.example.row] == pair.source.example.prompt
    ]
    if not of_rows:
        return []
    test = _test(finder, of_rows[:_CHOOSING_PAIRS])
    (said,) = finder.context.top_tokens(test.prompts, [within(test, site, basis)])
    return list(zip(test.pairs, said.tolist(), strict=True))


def _split(finder: PairFinder, pairs: Sequence[Pair]) -> _Split | None:
    """Return None unless both parts have a pair whose output should change."""
    slot = determining_slot(finder)
    for by_token in (True, False) if slot else (False,):

        def group(example: Example, by_token: bool = by_token) -> Hashable:
            return example.prompt[slot[example.row]] if slot and by_token else example.row

        groups_of: dict[str, list[Hashable]] = defaultdict(list)
        for base in finder.bases:
            groups_of[repr(base.values[finder.variable.name]) if by_token else ""].append(group(base.example))
        # Every value keeps a group to learn from.
        held = {each for groups in groups_of.values() for each in list(dict.fromkeys(groups))[1::_HELD_OUT_EVERY]}
        known = {each for groups in groups_of.values() for each in groups} - held
        training = [pair for pair in pairs if {group(pair.base.example), group(pair.source.example)} <= known]
        among_held = (
            finder.among([base for base in finder.bases if group(base.example) in held]).pairs() if held else []
        )
        testing = [pair for pair in among_held if group(pair.source.example) not in known]
        if len(testing) * 2 * _HELD_OUT_EVERY >= len(pairs) and any(pair.changes for pair in testing):
            break
    if not all(any(pair.changes for pair in part) for part in (training, testing)):
        return None
    if slot and by_token:
        return _Split(training, testing, "tokens", with_further_tokens(finder, slot))
    return _Split(training, testing, "rows", [])


def _test(finder: PairFinder, pairs: Sequence[Pair]) -> PairTest:
    return PairTest(finder.context, finder.rows, pairs, finder.variable.positions)


def _tried(test: PairTest, bases: Mapping[Site, Array], method: Method = "difference of means") -> Candidate:
    patches = tuple(patch for site, basis in bases.items() for patch in within(test, site, basis))
    (follows,) = test.under([patches], method).follows
    changes = np.array([pair.changes for pair in test.pairs])
    return Candidate(bases, method, Tally.of(follows[changes]), Tally.of(follows[~changes]))


def _best_site(finder: PairFinder, changing: Sequence[Pair], by_site: Sequence[Candidate]) -> Site:
    if changing:
        test = _test(finder, changing)
        patches = [within(test, each.site, each.basis) for each in by_site]
        shares = direct_shares(finder.context.architecture, test, [[each.site] for each in by_site], patches)
        by_site = [each for each, share in zip(by_site, shares, strict=True) if share < WRITES_FROM] or by_site
    return max(by_site, key=lambda each: each.accuracy.value).site


def _is_solved(tried: Sequence[Candidate]) -> bool:
    return any(each.accuracy.value >= 1 - _AS_GOOD for each in tried)


def _first_of_the_best(tried: Sequence[Candidate]) -> Candidate:
    best = max(each.accuracy.value for each in tried)
    return next(each for each in tried if each.accuracy.value >= best - _AS_GOOD)


def _with_shuffled_labels(finder: PairFinder, best: Candidate, split: _Split) -> Estimate:
    training, testing = split.training, split.testing
    labels = random.Random(0).sample(split.further, len(split.further))
    further = [replace(label, example=run.example) for label, run in zip(labels, split.further, strict=True)]
    bases = {}
    for site, search in searches(finder, list(best.bases), _shuffled(finder, training, training), further).items():
        axes, rank = search.class_axes(), len(best.bases[site])
        trained = search.trained(axes, rank, best.passes) if best.method == "DAS" else None
        bases[site] = trained.basis if trained else axes[:rank]
    return _tried(_test(finder, _shuffled(finder, testing, [*training, *testing])), bases, best.method).accuracy


def _shuffled(finder: PairFinder, pairs: Sequence[Pair], pool: Sequence[Pair]) -> list[Pair]:
    """Give each pair a source prompt at random. It keeps the value and the expected output that its own source gave."""
    generator = random.Random(0)
    shuffled = []
    for pair in pairs:
        length = len(pair.source.example.prompt)
        sources = [other.source for other in pool if len(other.source.example.prompt) == length]
        drawn = generator.choice([source for source in sources if finder.can_be_source(pair.base, source)])
        shuffled.append(replace(pair, source=replace(pair.source, example=drawn.example)))
    return shuffled
