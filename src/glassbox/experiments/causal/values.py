"""Asks what a step's values are to the program and to the model, beyond what an interchange shows.

An interchange shows only that the sites pass on whatever the output needs of the step. That leaves two ways to claim
too much. The value may hold parts that nothing uses, such as the whole prompt. Or it may be the finished output, at
sites that hold no more than the inputs from which a later layer computes it.
"""

from collections import defaultdict

import numpy as np

from glassbox.experiments.causal.edits import Slot
from glassbox.experiments.causal.pairs import PairFinder
from glassbox.experiments.methods.activations import site_vectors
from glassbox.experiments.programs.sandbox import Failure

_MOST_VALUES = 24
_USED = 0.5
"""At least this share of a step's values must differ in what the program makes of them."""
_RECURRING = 0.9
"""A slot shows that its token gives the value only if it has fewer different tokens than this share of the rows."""
_READABLE = 0.8


def unused_distinctions(finder: PairFinder) -> str | None:
    """Say so if the program treats most of a step's values alike. No pair can show that the sites tell those apart."""
    variable = finder.variable
    if variable.at_every_position:
        return None
    by_value = {repr(base.values[variable.name]): base for base in finder.bases}
    runs = list(by_value.values())[:_MOST_VALUES]
    effects = set()
    for source in runs:
        traces = (finder.runner.forced(base.example, {variable.name: source.values[variable.name]}) for base in runs)
        effects.add(repr([None if isinstance(trace, Failure) else (trace.output, trace.logits) for trace in traces]))
    if len(effects) > _USED * len(runs):
        return None
    return f"{len(runs)} of its values have only {len(effects)} different effects"


def cannot_be_forced(finder: PairFinder) -> bool:
    """Say whether the program fails when a step is handed its own value, which then did not survive the sandbox."""
    name, base = finder.variable.name, finder.bases[0]
    if finder.variable.at_every_position:
        return False
    return isinstance(finder.runner.forced(base.example, {name: base.values[name]}), Failure)


def determining_slot(finder: PairFinder) -> dict[int, int] | None:
    """Find the slot whose token alone gives the step its value. Return its index in each base, by the row's number."""
    indices: dict[str, dict[int, int]] = defaultdict(dict)
    values: dict[str, dict[int, set[str]]] = defaultdict(lambda: defaultdict(set))
    for base in finder.bases:
        # Rows without named positions may have the token anywhere, so the sites' own positions count as slots.
        named = [position for position in finder.variable.positions if isinstance(position, str)]
        at_sites = [Slot(base.example.index_of(position), position) for position in named]
        for slot in [*at_sites, *finder.editor.slots(base.example)]:
            indices[slot.name][base.example.row] = slot.index
            values[slot.name][base.example.prompt[slot.index]].add(repr(base.values[finder.variable.name]))
    names = [
        name
        for name, by_token in values.items()
        if len(indices[name]) == len(finder.bases) and all(len(of_token) == 1 for of_token in by_token.values())
    ]
    return indices[min(names, key=lambda name: len(values[name]))] if names else None


def is_of_one_token(finder: PairFinder) -> bool:
    """Say whether the token in one slot gives the step its value, in rows that share tokens there."""
    slot, bases = determining_slot(finder), finder.bases
    tokens = {base.example.prompt[slot[base.example.row]] for base in bases} if slot else set()
    return 0 < len(tokens) < _RECURRING * len(bases)


def is_there_already(finder: PairFinder) -> bool:
    """Say whether the sites hold the step's value itself, and not just several inputs that will give it.

    They do if one token gives it, or if the nearest mean of the other rows reads it off their activations.
    """
    variable, bases = finder.variable, finder.bases
    if is_of_one_token(finder):
        return True
    if not all(site.has_activation for site in variable.sites):
        return False
    prompts = finder.prompts(bases)
    vectors = np.concatenate(site_vectors(finder.context, prompts, variable.sites), axis=1).astype(np.float64)
    _, classes = np.unique([repr(base.values[variable.name]) for base in bases], return_inverse=True)
    members = classes == np.arange(classes.max() + 1)[:, None]
    sums, counts = members @ vectors, members.sum(1)
    hits = []
    for vector, own, is_member in zip(vectors, classes, members.T, strict=True):
        others = counts - is_member
        means = (sums - np.outer(is_member, vector)) / others.clip(1)[:, None]
        hits.append(np.where(others > 0, np.linalg.norm(means - vector, axis=1), np.inf).argmin() == own)
    return bool(np.mean(hits) >= _READABLE)
