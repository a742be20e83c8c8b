"""Checks whether passing the interchange test says anything about how the model works.

Any program with the right outputs would pass in these cases, so they confirm nothing:

- The sites hold a whole input token at its own position, so patching them is just editing the prompt.
- The sites simply write the output: the change reaches the logits with every later layer frozen. Sites that add only
  one part of the output, as a fact's subject does beside its relation, are exempt, since patching them gives an output
  that the source does not have.
- The step's value has parts that the program never uses, such as the whole prompt.
- The step is the finished output, but its sites hold only the inputs from which a later layer computes it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from glassbox.core.architecture import Architecture, HookPoint
from glassbox.core.plan import Array, Variant
from glassbox.core.sites import Head, Neuron, ResidualStream, SaeFeature, Site, Subspace, component, every_component
from glassbox.edits.token_edits import Slot
from glassbox.methods.activations import site_vectors
from glassbox.programs.pair_patching import PairTest
from glassbox.programs.pairs import Pair, PairFinder, can_address, counterparts
from glassbox.programs.sandbox import Failure
from glassbox.programs.values import StepValue

_NEARLY_ALL = 0.9
_MAJORITY = 0.5
MIN_DIRECT_SHARE = 0.5
"""Sites count as writing the output if this share of their effect is direct.

The sites of a graded step add only some logits, so they count only if nearly all of their effect is direct.
"""

RESTATES_INPUT = "its sites hold all of an input token at that token's own position"
WRITES_THE_OUTPUT = "its sites simply write the output: the change reaches the logits with every later layer held"
ONLY_THE_INPUTS = "it fixes the output and cannot be read off its sites, which may hold only what it is computed from"


def uninformative_reason(finder: PairFinder, test: PairTest, has_pairs_apart: bool) -> str | None:
    """Return why the variable is uninformative, or None. `test` has the pairs whose output should change."""
    sites = finder.variable.sites
    if restates_input(finder, test):
        return RESTATES_INPUT
    if has_pairs_apart:
        return None
    (share,) = direct_shares(finder.context.architecture, test, [sites], [test.patching.patch(sites)])
    adds_a_part = np.mean([pair.has_second_input for pair in test.pairs]) >= _NEARLY_ALL
    return WRITES_THE_OUTPUT if share >= (_NEARLY_ALL if adds_a_part else MIN_DIRECT_SHARE) else None


def direct_shares(
    architecture: Architecture, test: PairTest, site_sets: Sequence[Sequence[Site]], patches: Sequence[Variant]
) -> Array:
    """Return the direct share of each patch's effect: what remains when every later layer is frozen at the base's
    output.
    """
    freezes = [test.patching.freeze(_later_sites(architecture, sites)) for sites in site_sets]
    frozen_patches = [freeze + patch for freeze, patch in zip(freezes, patches, strict=True)]
    signs = np.sign([pair.shift or 1 for pair in test.pairs])
    total, direct = np.split(test.under([*patches, *frozen_patches], "direct effects").moved @ signs, 2)
    return np.divide(direct, total, out=np.zeros_like(total), where=total > 0)


def _later_sites(architecture: Architecture, sites: Sequence[Site]) -> list[Site]:
    """List everything that writes to the residual stream from the sites' first layer on, at the sites' granularity."""
    first_layer = min(site.layer for site in sites)
    patched = {site.point for site in sites}
    later: list[Site] = []
    for point in architecture.points("attn", "mlp"):
        parts = HookPoint("head" if point.kind == "attn" else "neuron", point.layer)
        if point.layer >= first_layer and parts in patched:
            later += [site for site in every_component(architecture, parts.kind) if site.point == parts]
        elif point.layer >= first_layer:
            later.append(component(point))
    return later


def restates_input(finder: PairFinder, test: PairTest | None) -> bool:
    """Return whether the sites just hold the tokens that the step reads.

    `test` is None if the output ignores the step.
    """
    variable = finder.variable
    if any(isinstance(site, ResidualStream) and site.position is None for site in variable.sites):
        return True
    if variable.at_every_position:
        is_local = _is_function_of_its_token(finder)
    elif test is None:
        is_local = not all(isinstance(site, Head) for site in variable.sites)
    elif None in variable.positions:
        is_local = _works_at_changed_tokens(finder, test)
    else:
        is_local = _follows_from_patched_tokens(finder, test.pairs)
    return is_local and not _holds_only_a_part(finder)


def _is_function_of_its_token(finder: PairFinder) -> bool:
    """Return whether a step at every position mostly gives a token the same value wherever it recurs."""
    values_of: dict[int, list[StepValue]] = defaultdict(list)
    for base in finder.bases:
        slots = finder.editor.slots(base.example)
        for slot in slots:
            values_of[base.example.prompt[slot.index]].append(base.value(finder.variable.name, slot.index))
    repeats = [value == values[0] for values in values_of.values() for value in values[1:]]
    return not repeats or bool(np.mean(repeats) >= _NEARLY_ALL)


def _works_at_changed_tokens(finder: PairFinder, test: PairTest) -> bool:
    """Return whether sites without a position have most of their effect where the source and base tokens differ."""
    changed = np.zeros((len(test.pairs), test.prompts.longest), bool)
    for row, pair in enumerate(test.pairs):
        base, source = pair.base.example.prompt, pair.source.example.prompt
        changed[row, : len(base)] = np.not_equal(base, source)
    everywhere = test.patching.patch(finder.variable.sites)
    where_changed = tuple(replace(patch, where=changed[test.prompts.row_of]) for patch in everywhere)
    whole, part = np.abs(test.under([everywhere, where_changed]).moved).sum(1)
    return bool(part >= _MAJORITY * whole)


def _follows_from_patched_tokens(finder: PairFinder, pairs: Sequence[Pair]) -> bool:
    """Return whether copying the source's tokens at the sites' positions gives the step the source's value.

    Such a prompt has no label, so a label counts as determined by those tokens if they always have the same one.
    """
    variable = finder.variable
    if finder.runner.model.program.reads_label:
        values_of = defaultdict(set)
        for base in finder.bases:
            indices = counterparts(variable, base.example, base.example) or {}
            values_of[tuple(base.example.prompt[index] for index in indices)].add(base.value(variable.name))
        return all(len(values) == 1 for values in values_of.values())

    hybrids = []
    for pair in pairs:
        example, source = pair.base.example, pair.source.example
        mapped = counterparts(variable, example, source) or {}
        prompt = tuple(source.prompt[mapped[at]] if at in mapped else token for at, token in enumerate(example.prompt))
        hybrids.append(finder.editor.with_prompt(example, prompt, example.positions))
    takes_value = [
        hybrid.value(variable.name) == pair.source.value(variable.name)
        for pair, example in zip(pairs, hybrids, strict=True)
        for hybrid in finder.runner.runs([example])
        if can_address(variable, hybrid)
    ]
    return bool(takes_value) and bool(np.mean(takes_value) >= _NEARLY_ALL)


def _holds_only_a_part(finder: PairFinder) -> bool:
    """Return whether the sites are a small part of a token's activation, and the step is coarser than the token."""
    variable = finder.variable
    if not all(isinstance(site, Subspace | SaeFeature | Neuron) for site in variable.sites):
        return False
    if _tells_tokens_apart(finder):
        return False
    subspaces = [site for site in variable.sites if isinstance(site, Subspace) and site.position is not None]
    if not subspaces:
        return True
    prompts = finder.prompts(finder.bases)
    wholes = [component(site.point).at(site.position) for site in subspaces]
    variances = np.array(
        [vectors.var(0).sum() for vectors in site_vectors(finder.context, prompts, subspaces + wholes)]
    )
    of_parts, of_wholes = np.split(variances, 2)
    return bool((of_parts < _NEARLY_ALL * of_wholes).all())


def _tells_tokens_apart(finder: PairFinder) -> bool:
    """Return whether the step has about as many values as there are distinct tokens at its sites."""
    variable = finder.variable
    tokens: set[object] = set()
    values: set[StepValue] = set()
    for base in finder.bases:
        indices = list(counterparts(variable, base.example, base.example) or {})
        if variable.at_every_position:
            tokens.update(base.example.prompt[index] for index in indices)
            values.update(base.value(variable.name, index) for index in indices)
        else:
            tokens.add(tuple(base.example.prompt[index] for index in indices))
            values.add(base.value(variable.name))
    if None in variable.positions and not variable.at_every_position:
        slots = [(base, finder.editor.slots(base.example)) for base in finder.bases]
        tokens = {base.example.prompt[slot.index] for base, of_base in slots for slot in of_base}
    return len(values) >= _NEARLY_ALL * len(tokens)


_MAX_VALUES = 24
_MIN_USED_SHARE = 0.5
"""At least this share of a step's values must have distinct effects on the program's output."""
_RECURRING = 0.9
"""A slot can be shown to determine the value only if its distinct tokens are fewer than this share of the rows."""
_MIN_PROBE_ACCURACY = 0.8


def unused_distinctions(finder: PairFinder) -> str | None:
    """Return a description if most of a step's values have the same effect, since no pair can then distinguish them."""
    variable = finder.variable
    if variable.at_every_position:
        return None
    by_value = {base.value(variable.name): base for base in finder.bases}
    runs = list(by_value.values())[:_MAX_VALUES]
    effects = set()
    for source in runs:
        traces = (finder.runner.forced(base.example, {variable.name: source.values[variable.name]}) for base in runs)
        effects.add(repr([None if isinstance(trace, Failure) else trace.output for trace in traces]))
    if len(effects) > _MIN_USED_SHARE * len(runs):
        return None
    return f"{len(runs)} of its values have only {len(effects)} different effects"


def cannot_be_forced(finder: PairFinder) -> bool:
    """Return whether the step's value cannot be passed back into the sandbox."""
    name, base = finder.variable.name, finder.bases[0]
    if finder.variable.at_every_position:
        return False
    return isinstance(finder.runner.forced(base.example, {name: base.values[name]}), Failure)


def determining_slot(finder: PairFinder) -> dict[int, int] | None:
    """Find the slot whose token alone gives the step its value. Return its index in each base, by the row's number."""
    indices: dict[str, dict[int, int]] = defaultdict(dict)
    values: dict[str, dict[int, set[StepValue]]] = defaultdict(lambda: defaultdict(set))
    for base in finder.bases:
        # Rows without named positions may have the token anywhere, so the sites' own positions count as slots.
        named = [position for position in finder.variable.positions if isinstance(position, str)]
        at_sites = [Slot(base.example.index_of(position), position) for position in named]
        for slot in [*at_sites, *finder.editor.slots(base.example)]:
            indices[slot.name][base.example.row] = slot.index
            values[slot.name][base.example.prompt[slot.index]].add(base.value(finder.variable.name))
    names = [
        name
        for name, by_token in values.items()
        if len(indices[name]) == len(finder.bases) and all(len(of_token) == 1 for of_token in by_token.values())
    ]
    return indices[min(names, key=lambda name: len(values[name]))] if names else None


def depends_on_one_token(finder: PairFinder) -> bool:
    """Return whether the token in one slot gives the step its value, in rows that share tokens there."""
    slot, bases = determining_slot(finder), finder.bases
    tokens = {base.example.prompt[slot[base.example.row]] for base in bases} if slot else set()
    return 0 < len(tokens) < _RECURRING * len(bases)


def is_linearly_readable(finder: PairFinder) -> bool:
    """Return whether the sites hold the step's value itself, rather than only the inputs that determine it.

    They do if one token determines it, or if a leave-one-out nearest-mean probe reads it from their activations.
    """
    variable, bases = finder.variable, finder.bases
    if depends_on_one_token(finder):
        return True
    if not all(site.has_activation for site in variable.sites):
        return False
    prompts = finder.prompts(bases)
    vectors = np.concatenate(site_vectors(finder.context, prompts, variable.sites), axis=1).astype(np.float64)
    values = [base.value(variable.name) for base in bases]
    classes = np.array(list(map(list(dict.fromkeys(values)).index, values)))
    members = classes == np.arange(classes.max() + 1)[:, None]
    sums, counts = members @ vectors, members.sum(1)
    hits = []
    for vector, own, is_member in zip(vectors, classes, members.T, strict=True):
        others = counts - is_member
        means = (sums - np.outer(is_member, vector)) / others.clip(1)[:, None]
        hits.append(np.where(others > 0, np.linalg.norm(means - vector, axis=1), np.inf).argmin() == own)
    return bool(np.mean(hits) >= _MIN_PROBE_ACCURACY)
