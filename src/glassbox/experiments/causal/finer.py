"""Tries a variable against its finest rival, the raw token.

A step that is too coarse, such as a year's decade, passes the usual pairs: where it says that nothing changes, the
model's output moves too little to leave the program's. So look for prompts that give the step the same value, and on
which the model still says something else. If patching the sites carries that difference over, they hold more than the
step says.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np

from glassbox.core.plan import Array, Plan, Scores, Variant
from glassbox.core.stats import Tally
from glassbox.experiments.causal.following import PairPatcher
from glassbox.experiments.causal.pairs import Pair, PairFinder, has_same_value
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.methods.choices import task_outputs
from glassbox.experiments.programs.runs import Run

FEWEST_PAIRS = 8
_VALUES_TRIED = 24
_PATIENCE = 12
"""If this many bases have no such token for a slot, the step tells all its tokens apart."""
_MOST_PAIRS = 128
_LEAST_GAP = 1.0
"""Between two prompts that the model tells apart, its lead moves by this many logits. Any patch can flip a tie."""
_WHOLE_PROMPT = "the whole prompt"


@dataclass(frozen=True)
class FinerRival:
    name: str
    moves: Tally
    """Of the pairs on which the model tells base and source apart, these take the source's side when patched."""


@dataclass(frozen=True)
class _Twins:
    """The variable has one value on both prompts, and the rival has two."""

    rival: str
    base: Run
    source: Run


def strongest_rival(finder: PairFinder, pairs: Sequence[Pair]) -> FinerRival | None:
    """Return the rival that moves the model most, of those that enough pairs could try."""
    variable = finder.variable
    twins = [
        _Twins(_WHOLE_PROMPT, pair.base, pair.source)
        for pair in pairs
        if has_same_value(variable, pair.base, pair.source)
    ]
    twins += _edited_twins(finder)
    if not twins:
        return None
    bases, sources = [each.base for each in twins], [each.source for each in twins]
    on_base, on_source = np.split(_said(finder, bases + sources), 2)
    sides = np.stack([on_base, on_source], 1)
    leads = [-np.diff(_logits(finder, finder.prompts(runs), sides))[:, 0] for runs in (bases, sources)]
    is_told_apart = leads[0] - leads[1] >= _LEAST_GAP
    twins = list(compress(twins, is_told_apart))
    if not twins:
        return None

    prompts = finder.prompts([each.base for each in twins])
    patching = PairPatcher(finder.context, prompts, [each.source.example for each in twins], variable.positions)
    takes_source = _logits(finder, prompts, sides[is_told_apart], patching.patch(variable.sites)).argmax(1) == 1
    tallies: dict[str, Tally] = defaultdict(Tally)
    for each, moved in zip(twins, takes_source, strict=True):
        tallies[each.rival] += Tally.of([moved])
    rivals = [FinerRival(name, tally) for name, tally in tallies.items() if tally.count >= FEWEST_PAIRS]
    return max(rivals, key=lambda rival: rival.moves.share.interval or (0, 0), default=None)


def _edited_twins(finder: PairFinder) -> list[_Twins]:
    """Give each slot of each base another token that leaves the variable as it is."""
    generator = random.Random(0)
    by_slot: dict[str, list[_Twins]] = defaultdict(list)
    is_read: set[str] = set()
    for number, base in enumerate(finder.bases):
        for slot in finder.editor.slots(base.example):
            if number >= _PATIENCE and slot.name in is_read and slot.name not in by_slot:
                continue
            for example in finder.editor.renamings(base.example, slot, generator, _VALUES_TRIED):
                sources = [source for source in finder.runs([example]) if finder.can_be_source(base, source)]
                if sources and has_same_value(finder.variable, base, sources[0]):
                    by_slot[slot.name].append(_Twins(f"the token at {slot.name}", base, sources[0]))
                    break
                is_read.add(slot.name)
    # A slot that the step reads is where it would be too coarse, so those get most of the pairs.
    twins = []
    for is_suspect, budget in ((True, _MOST_PAIRS), (False, _MOST_PAIRS // 2)):
        slots = [name for name in by_slot if (name in is_read) == is_suspect]
        twins += [each for name in slots for each in islice(by_slot[name], max(1, budget // len(slots)))]
    finder.made |= finder.editor.prompts_made([each.source.example for each in twins])
    return twins


def _said(finder: PairFinder, runs: Sequence[Run]) -> Array:
    """Return the model's top token on each prompt or, in a dataset of candidates, the first of all the task's."""
    prompts = finder.prompts(runs)
    if not finder.rows.dataset.spec.candidates:
        return finder.context.top_tokens(prompts, is_fleeting=True)[0]
    options = np.unique([tokens[0] for tokens in task_outputs(finder.rows)])
    return options[_logits(finder, prompts, np.tile(options, (len(runs), 1))).argmax(1)]


def _logits(finder: PairFinder, prompts: Prompts, tokens: Array, variant: Variant = ()) -> Array:
    """Return the logits of `[row, n]` tokens after each prompt."""
    rows = np.repeat(np.arange(len(tokens)), tokens.shape[1])
    read = Scores(rows, prompts.ends[rows], tokens.ravel(), normalized=False)
    (logits,) = finder.context.run(Plan(prompts.sequences, [read], [variant], is_fleeting=not variant), "finer rivals")
    return logits.reshape(tokens.shape)
