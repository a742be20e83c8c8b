"""Fits a linear subspace of one site to a variable, by difference of means or distributed alignment search (DAS).

DAS (Geiger et al. 2023) trains a basis so that patching it gives the program's counterfactual output. The basis stays
within the span of the pairs' actual activation differences, because a direction outside it can move the logits although
the model never uses it (Makelov et al. 2023).

Forward passes are expensive and optimizer steps are cheap. So each pass linearizes the model around one batch of pairs,
and several steps then follow the latest linearizations of all batches.
"""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from glassbox.core.plan import Array, Gradients, Intervention, Plan, Variant
from glassbox.core.sites import Site
from glassbox.core.tokenizer import Tokens
from glassbox.programs.pair_patching import PairTest
from glassbox.programs.pairs import Pair, PairFinder, counterparts
from glassbox.programs.runner import Run
from glassbox.programs.values import encoding_axes, principal_axes

MAX_PASSES = 48
_STEPS_PER_LINEARIZATION = 4
"""Optimizer steps per pass at rank 1. Higher ranks take fewer, since each step turns the subspace further."""
_CONVERGED_LOSS = 0.06
"""Training ends once the latest pass of each pair has this mean loss, in nats."""
_BATCH = 16
_LEARNING_RATE = 0.1
_MOMENTUM, _SQUARE_MOMENTUM = 0.9, 0.99

Activations = dict[Tokens, dict[int, Array]]
"""A site's vector in each prompt, at each index where it is patched."""


class Trained(NamedTuple):
    basis: Array
    passes: int


def patch_subspace(test: PairTest, site: Site, basis: Array) -> Variant:
    """Patch only the part of a site that lies in the span of some orthonormal rows."""
    return (Intervention(site.point, test.patching.source, where=test.prompts.mask(site.position), basis=basis),)


def prepare_searches(
    finder: PairFinder, sites: Sequence[Site], pairs: Sequence[Pair], further: Sequence[Run]
) -> dict[Site, "SubspaceSearch"]:
    """Prepare a search at each site, reading all activations in one pass.

    `further` runs are used only for the means.
    """
    paired = [run for pair in pairs for run in (pair.base, pair.source)]
    runs = {run.example.prompt: run for run in (*paired, *further)}
    indices = {
        (site, prompt): list(counterparts(replace(finder.variable, sites=(site,)), run.example, run.example) or ())
        for site in sites
        for prompt, run in runs.items()
    }
    # No later token can matter, and many prompts are alike up to there.
    starting_with: dict[Tokens, list[Tokens]] = defaultdict(list)
    for prompt in runs:
        last = max((index for site in sites for index in indices[site, prompt]), default=0)
        starting_with[prompt[: last + 1]].append(prompt)
    starts = list(starting_with)
    activations: dict[Site, Activations] = {site: {} for site in sites}
    for chunk, values in finder.context.activations(starts, list(dict.fromkeys(site.point for site in sites))):
        for site in sites:
            for start, value in zip(starts[chunk], values[site.point], strict=True):
                for prompt in starting_with[start]:
                    activations[site][prompt] = {index: value[index, 0].copy() for index in indices[site, prompt]}
    return {site: SubspaceSearch(finder, site, pairs, runs, activations[site]) for site in sites}


class SubspaceSearch:
    """Fits subspaces of one site on the training pairs."""

    def __init__(
        self,
        finder: PairFinder,
        site: Site,
        pairs: Sequence[Pair],
        runs: Mapping[Tokens, Run],
        activations: Activations,
    ) -> None:
        self.site = site
        self.finder = finder
        self._variable = replace(finder.variable, sites=(site,))
        self._pairs = pairs
        self._runs = runs
        self._activations = activations

    def mean_axes(self) -> Array:
        """Return the axes that encode the variable, without training.

        For classes, they span the differences of means. A first token's activation is an outlier, so it counts only if
        there is no other.
        """
        variable, values, activations = self._variable, [], []
        least = int(any(index for of_prompt in self._activations.values() for index in of_prompt))
        for prompt, run in self._runs.items():
            for index, activation in self._activations[prompt].items():
                if index < least:
                    continue
                values.append(run.value(variable.name, index if variable.at_every_position else None))
                activations.append(activation)
        return encoding_axes(values, np.array(activations))

    def trained(self, start: Array, rank: int, most_passes: int = MAX_PASSES) -> Trained | None:
        """Train a basis by DAS, starting from `start`.

        Return None if the pairs' differences span too few dimensions.
        """
        pairs = [pair for pair in self._pairs if pair.shift is None]
        if not any(pair.changes for pair in pairs):
            return None
        span = principal_axes(np.concatenate([self.differences(pair)[1] for pair in pairs]))
        if len(span) <= rank:
            return None
        coordinates = _orthonormal(np.concatenate([start[:rank] @ span.T, np.eye(len(span))]))[:rank]

        order = np.random.default_rng(0).permutation(len(pairs))
        parts = np.array_split(order, max(1, len(pairs) // _BATCH))
        batches = [_Batch(self, [pairs[index] for index in part], span) for part in parts]
        steps = max(1, round(_STEPS_PER_LINEARIZATION / rank**0.5))
        latest: deque[_Batch] = deque(maxlen=len(batches))
        optimizer = _Adam()
        for passes in range(1, most_passes + 1):
            latest.append(batches[passes % len(batches)])
            latest[-1].linearize(coordinates, (f"DAS of rank {rank}", (passes - 1) / most_passes, 1 / most_passes))
            if passes >= len(batches) and np.mean([batch.loss for batch in latest]) < _CONVERGED_LOSS:
                break
            for _ in range(steps):
                ascent = np.mean([batch.ascent(coordinates) for batch in latest], axis=0)
                ascent -= ascent @ coordinates.T @ coordinates  # Turning the basis within its own span changes nothing.
                coordinates = _orthonormal(coordinates + optimizer.step(ascent))
        return Trained(coordinates @ span, passes)

    def differences(self, pair: Pair) -> tuple[list[int], Array]:
        """Return the base's patched positions, and the source's activation minus the base's at each."""
        base, source = pair.base.example, pair.source.example
        mapped = counterparts(self._variable, base, source) or {}
        of_base, of_source = self._activations[base.prompt], self._activations[source.prompt]
        return list(mapped), np.array([of_source[there] - of_base[here] for here, there in mapped.items()])


class _Batch:
    """A batch of pairs. Its vectors are `[sequence, patched position, coordinate]`, in the coordinates of `span`."""

    def __init__(self, search: SubspaceSearch, pairs: Sequence[Pair], span: Array) -> None:
        finder = search.finder
        self._context, self._site, self._span = finder.context, search.site, span
        self._test = PairTest(finder.context, finder.rows, pairs, [search.site.position])
        patched = [search.differences(pair) for pair in pairs]
        most = max(len(indices) for indices, _ in patched)
        row_of = self._test.prompts.row_of
        positions = [np.pad(indices, (0, most - len(indices)), "edge") for indices, _ in patched]
        differences = [np.pad(each, ((0, most - len(each)), (0, 0))) for _, each in patched]
        self._positions = np.array(positions)[row_of]
        self._differences = np.array(differences)[row_of] @ span.T
        self._scores = np.zeros((1, len(self._test.metric.read.rows)))
        """The scores from this batch's previous pass. They weight the competing outputs, which saves a pass."""

    def linearize(self, coordinates: Array, label: tuple[str, float, float]) -> None:
        """Measure the logit difference in favour of the expected output under this patch, and its gradient."""
        test = self._test
        reads = [test.metric.read, Gradients(self._site.point, self._positions)]
        patch = patch_subspace(test, self._site, coordinates @ self._span)
        plan = Plan(test.prompts.sequences, reads, [patch], objective=test.metric.objective(self._scores))
        self._scores, (gradients,) = self._context.run(plan, *label)
        self._gradients = gradients @ self._span.T
        (leads,) = test.metric.values(self._scores)
        self._intercepts = leads - self._moved(coordinates)
        self.loss = float(np.logaddexp(0, -leads).mean())

    def ascent(self, coordinates: Array) -> Array:
        """Estimate the gradient, with respect to the basis, of the log-probability that the expected output wins."""
        weights = expit(-self._intercepts - self._moved(coordinates))[self._test.prompts.row_of, None, None]
        gradient = (self._gradients * weights).reshape(-1, coordinates.shape[1])
        difference = self._differences.reshape(gradient.shape)
        ascent: Array = coordinates @ gradient.T @ difference + coordinates @ difference.T @ gradient
        return ascent

    def _moved(self, coordinates: Array) -> Array:
        """Estimate how far patching a subspace moves each pair's logit difference."""
        by_sequence = ((self._gradients @ coordinates.T) * (self._differences @ coordinates.T)).sum((1, 2))
        moved: Array = np.add.reduceat(by_sequence, self._test.prompts.first)
        return moved


class _Adam:
    """Adam with one scale for each basis vector, so that low-variance directions of the span are not amplified."""

    def __init__(self) -> None:
        self._mean, self._square = np.zeros(1), np.zeros(1)
        self._count = 0

    def step(self, ascent: Array) -> Array:
        self._count += 1
        self._mean = _MOMENTUM * self._mean + (1 - _MOMENTUM) * ascent
        self._square = _SQUARE_MOMENTUM * self._square + (1 - _SQUARE_MOMENTUM) * (ascent**2).sum(1, keepdims=True)
        size = np.sqrt(self._square / (1 - _SQUARE_MOMENTUM**self._count)).clip(np.finfo(float).tiny)
        step: Array = _LEARNING_RATE * self._mean / (1 - _MOMENTUM**self._count) / size
        return step


def _orthonormal(rows: Array) -> Array:
    """Orthonormalize some rows in their order. Each keeps its sign, so that the momentum stays right."""
    q, r = np.linalg.qr(rows.T)
    orthonormal: Array = (q * np.where(np.diag(r) < 0, -1, 1)).T
    return orthonormal
