"""Asks whether a variable's passing its interchanges says anything about how the model works.

It does not in two cases, in which any program with the right outputs would pass. The sites may hold all of an input
token at that token's own position, so that patching them is just editing the prompt. Or they may simply write the
output, so that the change reaches the logits with every later layer held.

Sites that add one part of the output, as a fact's subject does beside its relation, also reach the logits directly. But
patching them gives an output that the source does not have, which no mere copy of the output could.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from glassbox.core.architecture import Architecture, HookPoint
from glassbox.core.plan import Array, Variant
from glassbox.core.sites import Head, Neuron, ResidualStream, SaeFeature, Site, Subspace, component, every_component
from glassbox.experiments.causal.following import PairTest
from glassbox.experiments.causal.pairs import Pair, PairFinder, can_address, counterparts
from glassbox.experiments.methods.activations import site_vectors

_NEARLY_ALL = 0.9
_MOST = 0.5
WRITES_FROM = 0.5
"""Sites that decide the output write it if this share of their effect needs no later layer.

Those of a graded step add only some logits to it, and count as writing it if nearly all of that needs none.
"""

HOLDS_THE_INPUT = "its sites hold all of an input token at that token's own position"
WRITES_THE_OUTPUT = "its sites simply write the output: the change reaches the logits with every later layer held"
ONLY_THE_INPUTS = "it fixes the output and cannot be read off its sites, which may hold only what it is computed from"


def why_uninformative(finder: PairFinder, test: PairTest, has_pairs_apart: bool) -> str | None:
    """Return the reason, or None for a variable that is informative. The test's pairs are those that change."""
    sites = finder.variable.sites
    if holds_the_input(finder, test):
        return HOLDS_THE_INPUT
    if has_pairs_apart:
        return None
    (share,) = direct_shares(finder.context.architecture, test, [sites], [test.patching.patch(sites)])
    adds_a_part = np.mean([pair.has_second_input for pair in test.pairs]) >= _NEARLY_ALL
    return WRITES_THE_OUTPUT if share >= (_NEARLY_ALL if adds_a_part else WRITES_FROM) else None


def direct_shares(
    architecture: Architecture, test: PairTest, site_sets: Sequence[Sequence[Site]], patches: Sequence[Variant]
) -> Array:
    """Return the share of each patch's effect that is left when every later layer keeps the base's output."""
    holds = [test.patching.hold(_later_sites(architecture, sites)) for sites in site_sets]
    held_patches = [hold + patch for hold, patch in zip(holds, patches, strict=True)]
    signs = np.sign([pair.shift or 1 for pair in test.pairs])
    total, direct = np.split(test.under([*patches, *held_patches], "direct effects").moved @ signs, 2)
    return np.divide(direct, total, out=np.zeros_like(total), where=total > 0)


def _later_sites(architecture: Architecture, sites: Sequence[Site]) -> list[Site]:
    """List all that writes to the residual stream from the sites' first layer on, in parts as fine as theirs."""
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


def holds_the_input(finder: PairFinder, test: PairTest | None) -> bool:
    """Say whether the sites hold the tokens that the step reads. A step that the output does not use has no test."""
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
    """Say whether a step at every position mostly gives a token the same value wherever it recurs."""
    values_of: dict[int, list[str]] = defaultdict(list)
    for base in finder.bases:
        slots = finder.editor.slots(base.example)
        for slot in slots:
            values_of[base.example.prompt[slot.index]].append(repr(base.values[finder.variable.name][slot.index]))
    repeats = [value == values[0] for values in values_of.values() for value in values[1:]]
    return not repeats or bool(np.mean(repeats) >= _NEARLY_ALL)


def _works_at_changed_tokens(finder: PairFinder, test: PairTest) -> bool:
    """Say whether sites without a position do most of their work where the source has other tokens than the base."""
    changed = np.zeros((len(test.pairs), test.prompts.longest), bool)
    for row, pair in enumerate(test.pairs):
        base, source = pair.base.example.prompt, pair.source.example.prompt
        changed[row, : len(base)] = np.not_equal(base, source)
    everywhere = test.patching.patch(finder.variable.sites)
    where_changed = tuple(replace(patch, where=changed[test.prompts.row_of]) for patch in everywhere)
    whole, part = np.abs(test.under([everywhere, where_changed]).moved).sum(1)
    return bool(part >= _MOST * whole)


def _follows_from_patched_tokens(finder: PairFinder, pairs: Sequence[Pair]) -> bool:
    """Say whether copying the source's tokens at the sites' positions into the base gives the step the source's value.

    A label cannot be computed for such a prompt. It counts as the tokens' if they always come with the same one.
    """
    variable = finder.variable
    if finder.runner.model.program.reads_label:
        values_of = defaultdict(set)
        for base in finder.bases:
            indices = counterparts(variable, base.example, base.example) or {}
            values_of[tuple(base.example.prompt[index] for index in indices)].add(repr(base.values[variable.name]))
        return all(len(values) == 1 for values in values_of.values())

    hybrids = []
    for pair in pairs:
        example, source = pair.base.example, pair.source.example
        mapped = counterparts(variable, example, source) or {}
        prompt = tuple(source.prompt[mapped[at]] if at in mapped else token for at, token in enumerate(example.prompt))
        hybrids.append(finder.editor.with_prompt(example, prompt, example.positions))
    takes_value = [
        hybrid.values[variable.name] == pair.source.values[variable.name]
        for pair, example in zip(pairs, hybrids, strict=True)
        for hybrid in finder.runner.runs([example])
        if can_address(variable, hybrid)
    ]
    return bool(takes_value) and bool(np.mean(takes_value) >= _NEARLY_ALL)


def _holds_only_a_part(finder: PairFinder) -> bool:
    """Say whether the sites are a small part of a token's activation, and the step tells fewer things apart than it."""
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
    """Say whether the step has about as many values as there are tokens at its sites, so that it restates them."""
    variable = finder.variable
    tokens: set[object] = set()
    values: set[str] = set()
    for base in finder.bases:
        indices = list(counterparts(variable, base.example, base.example) or {})
        value = base.values[variable.name]
        if variable.at_every_position:
            tokens.update(base.example.prompt[index] for index in indices)
            values.update(repr(value[index]) for index in indices)
        else:
            tokens.add(tuple(base.example.prompt[index] for index in indices))
            values.add(repr(value))
    if None in variable.positions and not variable.at_every_position:
        slots = [(base, finder.editor.slots(base.example)) for base in finder.bases]
        tokens = {base.example.prompt[slot.index] for base, of_base in slots for slot in of_base}
    return len(values) >= _NEARLY_ALL * len(tokens)
