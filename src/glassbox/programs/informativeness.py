"""Checks whether passing the interchange test says anything about how the model works.

Any program with the right outputs would pass in these cases, so they confirm nothing:

- The step is looked up in a table of the model's own answers.
- The sites hold a whole input token at its own position, so patching them is just editing the prompt.
- The step is the output under another name, and its sites are the last token's whole residual stream, or write the
  output directly. Heads are exempt if they are shown to read it from the token that the program says.
- The step is the output, but its sites hold only the inputs from which a later layer computes it.
- The step's value has parts that the program never uses, such as the whole prompt.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from glassbox.core.architecture import Architecture, HookPoint
from glassbox.core.plan import Array, Variant
from glassbox.core.sequential import decide
from glassbox.core.sites import (
    AttentionLayer,
    Head,
    Neuron,
    ResidualStream,
    SaeFeature,
    Site,
    Subspace,
    component,
    every_component,
)
from glassbox.core.stats import Ratio
from glassbox.core.thresholds import MAJORITY
from glassbox.edits.token_edits import Slot
from glassbox.methods.activations import site_vectors
from glassbox.programs.cues import read_from_the_cue
from glassbox.programs.pair_patching import PairTest
from glassbox.programs.pairs import Pair, PairFinder, can_address, counterparts
from glassbox.programs.sandbox import Failure
from glassbox.programs.values import StepValue, are_real_numbers, is_number
from glassbox.records.primitives import SavedTable

_NEARLY_ALL = 0.9
MIN_DIRECT_SHARE = 0.5
"""Sites count as writing the output if this share of their effect is direct."""

FROM_A_TABLE = "it is looked up in a table of the model's own answers; use a rule, a class lookup or a feature"
RESTATES_INPUT = (
    "its sites hold all of an input token at that token's own position; try a subspace, or heads that read it"
)
WRITES_THE_OUTPUT = "its sites simply write the output; try the heads that fetch it, or an earlier step"
READS_ELSEWHERE = (
    "its sites write the output, and were not shown to read it from the token that the program reads; try earlier heads"
)
ONLY_THE_INPUTS = (
    "a linear probe cannot read it from its sites, which may hold only what it is computed from; try a later layer"
)


class Informativeness(NamedTuple):
    obstacle: str | None = None
    """Why passing the test shows nothing, and what to try."""
    from_the_cue: Ratio | None = None
    """If it was needed, the share of the heads' effect that they read from the cue."""


def informativeness(finder: PairFinder, test: PairTest, is_the_output: bool) -> Informativeness:
    """`test` has the pairs whose output should change."""
    sites = finder.variable.sites
    if obstacle := evident_obstacle(finder, test, is_the_output):
        return Informativeness(obstacle)
    if not is_the_output:
        return Informativeness()
    (direct,) = direct_shares(finder.context.architecture, test, [sites], [test.patching.patch(sites)])
    if direct < MIN_DIRECT_SHARE and is_linearly_readable(finder):
        return Informativeness()
    if not all(isinstance(site, Head | AttentionLayer) for site in sites):
        return Informativeness(ONLY_THE_INPUTS if direct < MIN_DIRECT_SHARE else WRITES_THE_OUTPUT)
    reading = read_from_the_cue(finder)
    if direct < MIN_DIRECT_SHARE and not reading.is_one_token:
        return Informativeness(ONLY_THE_INPUTS)
    return Informativeness(None if decide(reading.share, MAJORITY) == "passed" else READS_ELSEWHERE, reading.share)


def evident_obstacle(finder: PairFinder, test: PairTest | None, is_the_output: bool) -> str | None:
    """Return an obstacle that shows in the program and its sites. `test` is None if predict ignores the step."""
    variable, context = finder.variable, finder.context
    lookups = finder.runner.model.program.lookups_behind(variable.name)
    if any(isinstance(context.artifacts.lookup(name), SavedTable) for name in lookups):
        return FROM_A_TABLE
    if restates_input(finder, test):
        return RESTATES_INPUT
    for site in variable.sites:
        if isinstance(site, ResidualStream) and site.position is not None:
            is_last = all(base.example.index(site.position) == len(base.example.prompt) - 1 for base in finder.bases)
            if is_last and (is_the_output or site.point == context.architecture.final):
                return WRITES_THE_OUTPUT
    return None


def direct_shares(
    architecture: Architecture, test: PairTest, site_sets: Sequence[Sequence[Site]], patches: Sequence[Variant]
) -> Array:
    """Return the direct share of each patch's effect: what remains when every later layer is frozen at the base's
    output.
    """
    freezes = [test.patching.freeze(_later_sites(architecture, sites)) for sites in site_sets]
    frozen_patches = [freeze + patch for freeze, patch in zip(freezes, patches, strict=True)]
    total, direct = np.split(test.under([*patches, *frozen_patches], "direct effects").moved @ test.signs, 2)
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
    return bool(part >= MAJORITY * whole)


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
    return len(values) >= _NEARLY_ALL * len(tokens) and not are_real_numbers(values)


_MAX_VALUES = 24
_MIN_USED_SHARE = 0.5
"""At least this share of a step's values must have distinct effects on the program's output."""
_RECURRING = 0.9
"""A slot can be shown to determine the value only if its distinct tokens are fewer than this share of the rows."""
_MIN_PROBE_ACCURACY = 0.8


def unused_distinctions(finder: PairFinder) -> str | None:
    """Return a description if most of a step's values have the same effect, since no pair can then distinguish them.

    A quantity is exempt if values with the same effect are neighbours, as when a sum is compared with a threshold.
    """
    name = finder.variable.name
    if finder.variable.at_every_position or depends_on_one_token(finder):
        return None
    runs = list({base.value(name): base for base in finder.bases}.values())[:_MAX_VALUES]
    is_quantity = all(is_number(run.values[name]) for run in runs)
    effects = []
    for source in sorted(runs, key=lambda run: run.values[name]) if is_quantity else runs:
        traces = (finder.runner.forced(base.example, {name: source.values[name]}) for base in runs)
        effects.append(tuple(None if isinstance(trace, Failure) else repr(trace.output) for trace in traces))
    count = len(set(effects))
    if count > _MIN_USED_SHARE * len(runs) or (is_quantity and len(list(groupby(effects))) == count):
        return None
    found = f"{len(runs)} of its values have only {count} different effects"
    return f"its value holds more than predict uses: {found}; return just the part that is used"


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


def _is_a_property_of_tokens(finder: PairFinder) -> bool:
    """Return whether a step at every position gives each token one value, in rows whose tokens recur everywhere."""
    variable, bases = finder.variable, finder.bases
    if not variable.at_every_position:
        return False
    values: dict[int, set[StepValue]] = defaultdict(set)
    for base in bases:
        for index, token in enumerate(base.example.prompt):
            values[token].add(base.value(variable.name, index))
    columns = zip(*(base.example.prompt[::-1] for base in bases), strict=False)
    do_recur = all(len(set(tokens)) < _RECURRING * len(bases) for tokens in columns)
    return do_recur and all(len(of_token) == 1 for of_token in values.values())


def is_linearly_readable(finder: PairFinder) -> bool:
    """Return whether the sites hold a step that fixes the output, rather than only the inputs that determine it.

    They do if one token determines each of its values, or if a leave-one-out nearest-mean probe reads it from their
    activations.
    """
    variable, bases = finder.variable, finder.bases
    if depends_on_one_token(finder) or _is_a_property_of_tokens(finder):
        return True
    if not all(site.has_activation for site in variable.sites):
        return False
    prompts = finder.prompts(bases)
    vectors = np.concatenate(site_vectors(finder.context, prompts, variable.sites), axis=1).astype(np.float64)
    values = [base.output for base in bases]
    classes = np.array(list(map(list(dict.fromkeys(values)).index, values)))
    members = classes == np.arange(classes.max() + 1)[:, None]
    sums, counts = members @ vectors, members.sum(1)
    hits = []
    for vector, own, is_member in zip(vectors, classes, members.T, strict=True):
        others = counts - is_member
        means = (sums - np.outer(is_member, vector)) / others.clip(1)[:, None]
        hits.append(np.where(others > 0, np.linalg.norm(means - vector, axis=1), np.inf).argmin() == own)
    return bool(np.mean(hits) >= _MIN_PROBE_ACCURACY)
