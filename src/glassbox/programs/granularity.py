"""Looks for a finer variable than a step: the step together with the token in one slot.

A coarse step, such as a year's decade, leaves some of its sites' effect unexplained. If that part vanishes once base
and source also share one token, the sites carry more of that token than the step says.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from glassbox.core.plan import Array
from glassbox.programs.pair_patching import PairTest
from glassbox.programs.pairs import Pair, PairFinder, has_same_value

_PAIRS = 16
_MUCH_MORE = 0.15


@dataclass(frozen=True)
class FinerVariable:
    name: str
    share: float
    """An estimate of the share of the sites' effect that it accounts for."""


def finer_variable(finder: PairFinder, pairs: Sequence[Pair], unexplained: Array, share: float) -> FinerVariable | None:
    """Return the best finer variable, if it accounts for much more than the step's `share`."""
    variable, editor = finder.variable, finder.editor
    alike = [index for index, pair in enumerate(pairs) if has_same_value(variable, pair.base, pair.source)]
    worst = sorted(alike, key=lambda index: -unexplained[index])[:_PAIRS]
    closer: list[tuple[str, int, Pair]] = []
    for index in worst:
        base, source = pairs[index].base, pairs[index].source.example
        of_base = {slot.name: base.example.prompt[slot.index] for slot in editor.slots(base.example)}
        for slot in editor.slots(source):
            token = source.prompt[slot.index]
            edited = editor.renamed(source, {token: of_base.get(slot.name, token)})
            for run in finder.runs([edited]) if edited.prompt != source.prompt and editor.is_allowed(edited) else ():
                if finder.can_be_source(base, run) and has_same_value(variable, base, run):
                    closer.append((slot.name, index, replace(pairs[index], source=run)))
    total = np.square(unexplained[worst]).sum()
    if not closer or not total:
        return None

    test = PairTest(finder.context, finder.rows, [pair for _, _, pair in closer], variable.positions)
    removed: dict[str, float] = defaultdict(float)
    for (name, index, _), left in zip(closer, test.at([variable.sites], "finer variables").unexplained[0], strict=True):
        removed[name] += float(unexplained[index] ** 2 - left**2)
    name = max(removed, key=removed.__getitem__)
    gain = (1 - share) * removed[name] / total
    return FinerVariable(f"the token at {name}", float(share + gain)) if gain >= _MUCH_MORE else None
