"""Tests whether some sites carry a step of the program, by interchange interventions (Geiger et al. 2021).

1. Find pairs of a base and a source prompt on which the source's value of the step changes the program's output, and
   pairs on which it does not.
2. Run the base with the step set to the source's value, and the model with the sites patched from the source.
3. Measure the *share* of the sites' effect that the step accounts for. Like an R squared, it is one less the sum of the
   squared unexplained effects over that of the squared effects. Also count the pairs on which the model follows the
   program, which is the interchange intervention accuracy.
4. If the step holds, check that this is informative, and that matched control sites do not serve as well. If it leaves
   much unexplained, look for a finer variable.

`step_status.py` turns these measurements into a status.
"""

import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from glassbox.core import stats
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array
from glassbox.core.sequential import gather
from glassbox.core.sites import ResidualStream, Site
from glassbox.core.stats import Ratio, Tally
from glassbox.core.thresholds import MAJORITY, Thresholds
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.methods.circuits import find_redundant, matched_sets
from glassbox.programs.causal_model import Variable
from glassbox.programs.granularity import finer_variable
from glassbox.programs.informativeness import cannot_be_forced, evident_obstacle, informativeness, unused_distinctions
from glassbox.programs.pair_patching import Outcomes, PairTest
from glassbox.programs.pairs import MIN_PAIRS, Pair, PairFinder
from glassbox.programs.runner import ProgramRunner
from glassbox.programs.selectors import attention_follows
from glassbox.programs.step_status import Interchanges, StepEvidence, step_status

_CONTROLS = 3
_CONTROL_PAIRS = 32
_MAX_SITES = 64
_TRIAL_ROWS = 4
_FEW = 0.1

LOOKS_AHEAD = "its value at a position depends on later tokens, which no site there can see"


@dataclass(frozen=True)
class StepTest:
    """The settings of one step's test."""

    seed: str
    threshold: float = Thresholds().mechanism
    earlier: Interchanges = field(default_factory=Interchanges)
    """The pairs of earlier attempts, which are pooled with the new ones."""
    details: bool = False
    """Whether to measure what cannot change the status too."""


@dataclass(frozen=True)
class InterchangeDesign:
    """The pairs with which a step would be tested. Finding them takes no intervention."""

    pairs: list[Pair]
    untestable: str | None = None

    @property
    def changing(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.changes]

    @property
    def fixes_output(self) -> bool:
        """Return whether the output follows from the step alone, as a verb's form does from its subject's number."""
        second_input = sum(pair.has_second_input for pair in self.changing)
        return second_input < min(MIN_PAIRS, _FEW * len(self.changing))


def design_interchange(finder: PairFinder) -> InterchangeDesign:
    if not finder.bases:
        return InterchangeDesign([], "the step fails on every row, or no row has its sites' positions")
    pairs = finder.pairs()
    if any(pair.changes for pair in pairs):
        return InterchangeDesign(pairs)
    if cannot_be_forced(finder):
        return InterchangeDesign(
            pairs, "its value cannot leave the sandbox; return numbers, text, lists, tuples, sets or dicts"
        )
    return InterchangeDesign(
        pairs, "no other row's value of the step changes the output: predict does not use it, or rows share it"
    )


def measure_variable(
    context: ExperimentContext, looks: Iterable[Rows], runner: ProgramRunner, variable: Variable, test: StepTest
) -> StepEvidence:
    """Test a variable on more and more rows, until its status is clear."""

    def measure(rows: Rows) -> StepEvidence:
        if variable.at_every_position and runner.looks_ahead(variable.name, rows.examples[:_TRIAL_ROWS]):
            return StepEvidence(untestable=LOOKS_AHEAD)
        finder = PairFinder(context, rows, runner, variable, random.Random(test.seed))
        return replace(_measure(finder, test), made=frozenset(finder.made))

    return gather(looks, measure, lambda evidence: step_status(evidence, test.threshold).is_in_doubt)


def _measure(finder: PairFinder, test: StepTest) -> StepEvidence:
    """Measure a variable through the output and, if selectors read it, through their heads' attention."""
    variable, model = finder.variable, finder.runner.model
    readers = [selector for selector in model.selectors.values() if variable.name in selector.reads]
    own = Interchanges()
    if readers:
        # Each selector must follow, so the one that does worst stands for all.
        tallies = [tally for selector in readers for tally in attention_follows(finder, selector)]
        own = Interchanges(
            tallies={"attention": min(tallies, key=lambda tally: tally.share.value if tally.count else -1)}
        )
        if variable.name not in model.ancestors(model.output_parents):
            return StepEvidence(
                own, test.earlier, obstacle=evident_obstacle(finder, None, False) if finder.bases else None
            )

    planned = design_interchange(finder)
    if planned.untestable:
        return StepEvidence(untestable=planned.untestable)
    outcomes = PairTest(finder.context, finder.rows, planned.pairs, variable.positions).at([variable.sites])
    own += _interchanges(finder, planned.pairs, outcomes)
    evidence = StepEvidence(own, test.earlier, size=_size(planned.pairs, outcomes.moved[0]))
    holds = step_status(evidence, test.threshold).holds
    if holds or test.details:
        evidence = replace(evidence, control=_control(finder, planned.changing, random.Random(test.seed)))
    if not holds:
        finer = finer_variable(finder, planned.pairs, outcomes.unexplained[0], max(0, own.share.share.value))
        return replace(evidence, finer=finer)

    # A step is more than the output only if the model follows it where the output also depends on the base.
    second_input = Tally.of(outcomes.follows[0, [pair.changes and pair.has_second_input for pair in planned.pairs]])
    is_the_output = planned.fixes_output or not second_input.reaches(MAJORITY)
    changing = PairTest(finder.context, finder.rows, planned.changing, variable.positions)
    obstacle, from_the_cue = informativeness(finder, changing, is_the_output)
    idle = _redundant_sites(finder, planned.changing) if test.details else []
    return replace(
        evidence, obstacle=obstacle, from_the_cue=from_the_cue, unused=unused_distinctions(finder), idle=idle
    )


def _interchanges(finder: PairFinder, pairs: Sequence[Pair], outcomes: Outcomes) -> Interchanges:
    """The pairs of one base are one observation. A row that lacks the sites' positions counts as a miss."""
    _, base = np.unique([pair.base.example.row for pair in pairs], return_inverse=True)
    effect, unexplained = (np.bincount(base, np.square(each[0])) for each in (outcomes.effect, outcomes.unexplained))
    follows, kinds = outcomes.follows[0], np.array([pair.kind for pair in pairs])
    return Interchanges(
        Ratio.of(effect - unexplained, effect),
        {
            "changed": Tally.of(follows[kinds != "stays"]) + Tally(0, len(finder.rows) - len(finder.bases)),
            "unchanged": Tally.of(follows[kinds == "stays"]),
            "apart": Tally.of(follows[kinds == "apart"]),
        },
    )


def _control(finder: PairFinder, changing: Sequence[Pair], generator: random.Random) -> Estimate | None:
    """Patch matched control sites. The residual stream has no control, since each layer passes on all that it holds."""
    variable = finder.variable
    if any(isinstance(site, ResidualStream) for site in variable.sites):
        return None
    controls = matched_sets(finder.context, finder.rows, variable.sites, _CONTROLS, generator, disjoint=True)
    test = PairTest(finder.context, finder.rows, changing[:_CONTROL_PAIRS], variable.positions)
    return stats.proportion(test.at(controls).follows.mean(0)) if controls else None


def _size(pairs: Sequence[Pair], moved: Array) -> Estimate | None:
    shifts = np.array([pair.shift if pair.shift and pair.changes else 0 for pair in pairs])
    is_graded = shifts != 0
    if is_graded.sum() < MIN_PAIRS:
        return None
    return stats.ratio((moved * np.sign(shifts))[is_graded], np.abs(shifts[is_graded]))


def _redundant_sites(finder: PairFinder, changing: Sequence[Pair]) -> list[Site]:
    sites = finder.variable.sites
    if not 1 < len(sites) <= _MAX_SITES:
        return []
    test = PairTest(finder.context, finder.rows, changing[:MIN_PAIRS], finder.variable.positions)
    site_sets = [sites, *([other for other in sites if other != site] for site in sites)]
    whole, *without = test.at(site_sets).moved @ test.signs
    if whole <= 0:
        return []
    losses = {site: float(1 - effect / whole) for site, effect in zip(sites, without, strict=True)}
    return find_redundant(losses, lambda kept: float(1 - test.at([kept]).moved[0] @ test.signs / whole))
