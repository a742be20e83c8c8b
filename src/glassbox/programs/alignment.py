"""Searches for the subspace that encodes a variable, among the sites where patching the whole activation has an effect.

1. Hold out a third of the tokens that determine the step's value, or of the rows if those are few. Both prompts of
   a held-out pair come from those, since a subspace generalizes worse to tokens that it was not fitted on.
2. Choose the site with the best difference of means, preferring one that does not simply write the output.
3. At that site, try each rank with the difference of means and then with DAS. Keep the lowest rank that is about as
   accurate as the best.
4. Repeat the search with shuffled labels. That control must fail, or the search could align anything.
5. If a difference of means was chosen, refit it on all pairs, since it is noisy.

Later layers often recompute a patched variable from the rest of the token's activation. So `find_in_layers` patches
consecutive layers together, each along its own difference of means.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

import numpy as np

from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array
from glassbox.core.sites import Site
from glassbox.core.stats import Tally
from glassbox.data.rows import Example
from glassbox.edits.unseen_tokens import unseen_tokens
from glassbox.programs.das import patch_subspace, prepare_searches
from glassbox.programs.informativeness import MIN_DIRECT_SHARE, determining_slot, direct_shares
from glassbox.programs.pair_patching import PairTest
from glassbox.programs.pairs import Pair, PairFinder
from glassbox.programs.runner import Run
from glassbox.programs.values import StepValue

Method = Literal["difference of means", "DAS"]

RANKS = (1, 2, 4, 8)
_MAX_AXES = 64
_ACCURACY_MARGIN = 0.02
_HELD_OUT_EVERY = 3
_CHOOSING_PAIRS = 64
_RUNS_TRIED = 5
_FEW_TOKENS, _NEARLY_ALL = 3, 0.9


@dataclass(frozen=True)
class Candidate:
    bases: Mapping[Site, Array]
    """The subspaces that are patched together, with the earliest first."""
    method: Method
    changed: Tally
    unchanged: Tally
    passes: int = 0
    """How many passes of the model DAS trained for."""

    @property
    def site(self) -> Site:
        return next(iter(self.bases))

    @property
    def basis(self) -> Array:
        return self.bases[self.site]

    @property
    def accuracy(self) -> Estimate:
        """Return the lower of the two accuracies, on pairs whose output should change and should not."""
        return min((tally.share for tally in (self.changed, self.unchanged) if tally.count), key=lambda s: s.value)


@dataclass(frozen=True)
class Alignment:
    best: Candidate
    tried: list[Candidate]
    """The ranks and methods at the best one's site, on the held-out pairs."""
    by_site: list[Candidate]
    """Each site's difference of means, on the pairs that it was fitted on."""
    shuffled: Estimate
    held_out: str
    """What was held out."""
    outputs: list[tuple[Pair, int]]
    """The model's top token on some pairs of rows, with the span of all the means patched at the best site."""


@dataclass(frozen=True)
class _Split:
    training: list[Pair]
    testing: list[Pair]
    held_out: str
    further: list[Run]
    """Extra prompts with tokens that no row has, used only for the means."""


def find_subspace(
    finder: PairFinder, pairs: Sequence[Pair], sites: Sequence[Site], trained: Sequence[int]
) -> Alignment | None:
    """Find the best subspace at one of the sites, training DAS at the ranks `trained`.

    Return None if there are too few pairs to hold some out, or the variable's means differ at no site.
    """
    split = _split(finder, pairs)
    if not split:
        return None
    choosing = _test(finder, random.Random(0).sample(split.training, min(len(split.training), _CHOOSING_PAIRS)))
    search_of = prepare_searches(finder, sites, split.training, split.further)
    axes = {site: search.mean_axes()[:_MAX_AXES] for site, search in search_of.items()}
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
    """Find the shortest prefix of these layers that is about as accurate as any. None is as in `find_subspace`."""
    split = _split(finder, pairs)
    if not split:
        return None
    search_of = prepare_searches(finder, sites, split.training, split.further)
    spans = ((site, search.mean_axes()[:_MAX_AXES]) for site, search in search_of.items())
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
    of_all = prepare_searches(finder, list(best.bases), pairs, split.further)
    return replace(best, bases={site: of_all[site].mean_axes()[: len(basis)] for site, basis in best.bases.items()})


def _outputs(finder: PairFinder, pairs: Sequence[Pair], site: Site, basis: Array) -> list[tuple[Pair, int]]:
    prompts = {base.example.row: base.example.prompt for base in finder.bases}
    of_rows = [
        pair for pair in pairs if pair.changes and prompts[pair.source.example.row] == pair.source.example.prompt
    ]
    if not of_rows:
        return []
    test = _test(finder, of_rows[:_CHOOSING_PAIRS])
    (said,) = finder.context.top_tokens(test.prompts, [patch_subspace(test, site, basis)])
    return list(zip(test.pairs, said.tolist(), strict=True))


def _split(finder: PairFinder, pairs: Sequence[Pair]) -> _Split | None:
    """Split the pairs into training and test pairs. Return None unless both have a pair whose output should change."""
    slot = determining_slot(finder)
    for by_token in (True, False) if slot and not _is_a_closed_class(finder, slot) else (False,):

        def group(example: Example, by_token: bool = by_token) -> Hashable:
            return example.prompt[slot[example.row]] if slot and by_token else example.row

        groups_of: dict[StepValue | None, list[Hashable]] = defaultdict(list)
        for base in finder.bases:
            groups_of[base.value(finder.variable.name) if by_token else None].append(group(base.example))
        # Every value keeps a group to learn from.
        held_out = {each for groups in groups_of.values() for each in list(dict.fromkeys(groups))[1::_HELD_OUT_EVERY]}
        known = {each for groups in groups_of.values() for each in groups} - held_out
        training = [pair for pair in pairs if {group(pair.base.example), group(pair.source.example)} <= known]
        among_held_out = (
            finder.among([base for base in finder.bases if group(base.example) in held_out]).pairs() if held_out else []
        )
        testing = [pair for pair in among_held_out if group(pair.source.example) not in known]
        if len(testing) * 2 * _HELD_OUT_EVERY >= len(pairs) and any(pair.changes for pair in testing):
            break
    if not all(any(pair.changes for pair in part) for part in (training, testing)):
        return None
    if slot and by_token:
        return _Split(training, testing, "tokens", with_further_tokens(finder, slot))
    return _Split(training, testing, "rows", [])


def _is_a_closed_class(finder: PairFinder, slot: Mapping[int, int]) -> bool:
    """Return whether each value has only a few tokens, as with determiners. Holding some out would leave too few."""
    tokens: dict[StepValue, Counter[int]] = defaultdict(Counter)
    for base in finder.bases:
        tokens[base.value(finder.variable.name)][base.example.prompt[slot[base.example.row]]] += 1
    covered = sum(count for of_value in tokens.values() for _, count in of_value.most_common(_FEW_TOKENS))
    return covered >= _NEARLY_ALL * len(finder.bases)


def _test(finder: PairFinder, pairs: Sequence[Pair]) -> PairTest:
    return PairTest(finder.context, finder.rows, pairs, finder.variable.positions)


def _tried(test: PairTest, bases: Mapping[Site, Array], method: Method = "difference of means") -> Candidate:
    patches = tuple(patch for site, basis in bases.items() for patch in patch_subspace(test, site, basis))
    (follows,) = test.under([patches], method).follows
    changes = np.array([pair.changes for pair in test.pairs])
    return Candidate(bases, method, Tally.of(follows[changes]), Tally.of(follows[~changes]))


def _best_site(finder: PairFinder, changing: Sequence[Pair], by_site: Sequence[Candidate]) -> Site:
    if changing:
        test = _test(finder, changing)
        patches = [patch_subspace(test, each.site, each.basis) for each in by_site]
        shares = direct_shares(finder.context.architecture, test, [[each.site] for each in by_site], patches)
        by_site = [each for each, share in zip(by_site, shares, strict=True) if share < MIN_DIRECT_SHARE] or by_site
    return max(by_site, key=lambda each: each.accuracy.value).site


def _is_solved(tried: Sequence[Candidate]) -> bool:
    return any(each.accuracy.value >= 1 - _ACCURACY_MARGIN for each in tried)


def _first_of_the_best(tried: Sequence[Candidate]) -> Candidate:
    best = max(each.accuracy.value for each in tried)
    return next(each for each in tried if each.accuracy.value >= best - _ACCURACY_MARGIN)


def _with_shuffled_labels(finder: PairFinder, best: Candidate, split: _Split) -> Estimate:
    training, testing = split.training, split.testing
    labels = random.Random(0).sample(split.further, len(split.further))
    further = [replace(label, example=run.example) for label, run in zip(labels, split.further, strict=True)]
    bases = {}
    for site, search in prepare_searches(
        finder, list(best.bases), _shuffled(finder, training, training), further
    ).items():
        axes, rank = search.mean_axes(), len(best.bases[site])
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


_MAX_TOKENS = 128


def with_further_tokens(finder: PairFinder, slot: Mapping[int, int]) -> list[Run]:
    """Make extra examples for the class means, by putting unseen tokens in the slot that determines the step.

    The mean of a few tokens mostly reflects those tokens, so it generalizes badly. `slot` has the slot's index in each
    row. A prompt is used if the program gives it a value that some row has, and matches the model on it.
    """
    editor, dataset, name = finder.editor, finder.rows.dataset, finder.variable.name
    rows = [base.example for base in finder.bases]
    taken = {token for row in (*dataset.working, *dataset.sealed) for token in row.prompt}
    seen = sorted({row.prompt[slot[row.row]] for row in rows})
    tokens = unseen_tokens(finder.context, editor, seen, taken, "working")[:_MAX_TOKENS]
    hosts = random.Random(0).choices(rows, k=len(tokens))
    edited = [editor.renamed(row, {row.prompt[slot[row.row]]: token}) for row, token in zip(hosts, tokens, strict=True)]

    values = {base.value(name) for base in finder.bases}
    runs = [run for run in finder.runs(edited) if run.value(name) in values]
    return list(compress(runs, finder.program_agrees(runs))) if runs else []
