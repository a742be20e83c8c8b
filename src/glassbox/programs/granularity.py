"""Tests whether a step is too coarse, by comparing it with the finest alternative variable: the raw token.

A coarse step, such as a year's decade, passes ordinary interchange tests, because within one decade the model's output
changes too little to contradict the program. So this finds prompts on which the step has the same value but the model's
output differs. If patching the sites transfers that difference, they carry more than the step.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np

from glassbox.core.stats import Tally
from glassbox.methods.model_output import choice_tokens, likeliest_tokens, next_token_logits
from glassbox.programs.pair_patching import PairPatcher
from glassbox.programs.pairs import Pair, PairFinder, has_same_value
from glassbox.programs.runner import Run

_MIN_RIVAL_PAIRS = 8
_VALUES_TRIED = 24
_MAX_FAILED_BASES = 12
"""Stop trying a slot after this many bases in which every other token changed the step's value."""
_MAX_PAIRS = 128
_MIN_GAP = 1.0
"""The model distinguishes two prompts if its logit difference moves by this much. Any patch can flip a near tie."""
_WHOLE_PROMPT = "the whole prompt"


@dataclass(frozen=True)
class FinerRival:
    name: str
    moves: Tally
    """Of the pairs that the model distinguishes, those on which the patch gives the source's output."""


@dataclass(frozen=True)
class _VariantPair:
    """Two prompts on which the step has the same value and the finer variable `rival` differs."""

    rival: str
    base: Run
    source: Run


def strongest_rival(finder: PairFinder, pairs: Sequence[Pair]) -> FinerRival | None:
    """Return the finer variable that moves the model most, among those with enough pairs."""
    variable = finder.variable
    variants = [
        _VariantPair(_WHOLE_PROMPT, pair.base, pair.source)
        for pair in pairs
        if has_same_value(variable, pair.base, pair.source)
    ]
    variants += _edited_variants(finder)
    if not variants:
        return None
    bases, sources = [each.base for each in variants], [each.source for each in variants]
    context = finder.context
    base_prompts, source_prompts = ([run.example.prompt for run in runs] for runs in (bases, sources))
    tops = likeliest_tokens(context, base_prompts + source_prompts, among=choice_tokens(finder.rows), is_temporary=True)
    sides = np.array([next(iter(top)) for top in tops]).reshape(2, -1).T
    leads = [
        -np.diff(next_token_logits(context, prompts, sides, is_temporary=True))[:, 0]
        for prompts in (base_prompts, source_prompts)
    ]
    is_told_apart = leads[0] - leads[1] >= _MIN_GAP
    variants = list(compress(variants, is_told_apart))
    if not variants:
        return None

    prompts = finder.prompts([each.base for each in variants])
    patching = PairPatcher(finder.context, prompts, [each.source.example for each in variants], variable.positions)
    patched = next_token_logits(context, prompts.sequences, sides[is_told_apart], patching.patch(variable.sites))
    takes_source = patched.argmax(1) == 1
    tallies: dict[str, Tally] = defaultdict(Tally)
    for each, moved in zip(variants, takes_source, strict=True):
        tallies[each.rival] += Tally.of([moved])
    rivals = [FinerRival(name, tally) for name, tally in tallies.items() if tally.count >= _MIN_RIVAL_PAIRS]
    return max(rivals, key=lambda rival: rival.moves.share.interval or (0, 0), default=None)


def _edited_variants(finder: PairFinder) -> list[_VariantPair]:
    """Replace the token in each slot of each base with one that leaves the step's value unchanged."""
    generator = random.Random(0)
    by_slot: dict[str, list[_VariantPair]] = defaultdict(list)
    is_read: set[str] = set()
    for number, base in enumerate(finder.bases):
        for slot in finder.editor.slots(base.example):
            if number >= _MAX_FAILED_BASES and slot.name in is_read and slot.name not in by_slot:
                continue
            for example in finder.editor.renamings(base.example, slot, generator, _VALUES_TRIED):
                sources = [source for source in finder.runs([example]) if finder.can_be_source(base, source)]
                if sources and has_same_value(finder.variable, base, sources[0]):
                    by_slot[slot.name].append(_VariantPair(f"the token at {slot.name}", base, sources[0]))
                    break
                is_read.add(slot.name)
    # A slot that the step reads is where it would be too coarse, so those get most of the pairs.
    variants = []
    for is_suspect, budget in ((True, _MAX_PAIRS), (False, _MAX_PAIRS // 2)):
        slots = [name for name in by_slot if (name in is_read) == is_suspect]
        variants += [each for name in slots for each in islice(by_slot[name], max(1, budget // len(slots)))]
    finder.made |= finder.editor.prompts_made([each.source.example for each in variants])
    return variants
