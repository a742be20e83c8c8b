"""Tests whether some sites carry a step of the program, by interchange interventions (Geiger et al. 2021).

1. Find pairs of a base and a source prompt on which the source's value of the step changes the program's output, and
   pairs on which it does not.
2. Run the base with the step set to the source's value, and the model with the sites patched from the source. The share
   of pairs on which the two agree is the interchange intervention accuracy (IIA).
3. Repeat at matched control sites. If they do as well, the test says nothing about these sites.
4. If the step alone determines the output, its sites might carry only the output. So also count pairs in which a second
   input differs, and freeze a later step at the base's value, which must undo the change.
5. Check that the step is informative and not too coarse, and find redundant sites.

`step_status.py` turns these measurements into a status.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from glassbox.core import stats
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array
from glassbox.core.sites import ResidualStream, Site
from glassbox.core.stats import Tally
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.methods.circuits import find_redundant, matched_sets
from glassbox.programs.causal_model import Variable
from glassbox.programs.granularity import FinerRival, strongest_rival
from glassbox.programs.informativeness import (
    ONLY_THE_INPUTS,
    RESTATES_INPUT,
    cannot_be_forced,
    depends_on_one_token,
    is_linearly_readable,
    restates_input,
    uninformative_reason,
    unused_distinctions,
)
from glassbox.programs.pair_patching import PairTest
from glassbox.programs.pairs import MIN_PAIRS, Pair, PairFinder, can_address, value_from
from glassbox.programs.runner import ProgramRunner
from glassbox.programs.sandbox import Failure
from glassbox.programs.selectors import attention_follows

_CONTROLS = 3
_MAX_SITES = 64
_MANY_OUTPUTS = 8
_NEARLY_ALL = 0.9
_MIN_ACCURACY_TO_CONTINUE = 0.5
"""A step with a lower accuracy is already wrong, so the further checks are skipped."""

PairKind = Literal["changed", "unchanged", "apart", "held", "attention"]


@dataclass(frozen=True)
class StepEvidence:
    tallies: dict[PairKind, Tally] = field(default_factory=dict)
    """For each kind of pair, how often the model follows the program."""
    control: Estimate | None = None
    """The accuracy on changing pairs at matched control sites."""
    untestable: str | None = None
    """Why the step cannot be tested, if it cannot."""
    fixes_output: bool = False
    """Whether the output follows from the step alone, as a verb's form does from its subject's number."""
    may_be_the_output: bool = False
    """Whether it determines the output over so many values that it may be the output, which a frozen step can rule out.
    """
    size: Estimate | None = None
    """For a graded program, how far the model's logit difference moves, as a share of the predicted change."""
    finer: FinerRival | None = None
    uninformative: str | None = None
    """Why passing would show nothing."""
    unused: str | None = None
    """Set if the step's values make distinctions that the program never uses, which no pair can test."""
    depends_on_one_token: bool = False
    idle: Sequence[Site] = ()
    """Redundant sites: the others carry the step as well without them."""
    made: frozenset[Tokens] = frozenset()
    """The edited prompts that were shown to the model."""

    def share(self, kind: PairKind) -> Estimate | None:
        tally = self.tallies.get(kind, Tally())
        return tally.share if tally.count else None

    @property
    def pairs(self) -> tuple[int, int]:
        """Count the pairs that should change, and the others."""
        return self.tallies.get("changed", Tally()).count, self.tallies.get("unchanged", Tally()).count


@dataclass(frozen=True)
class InterchangeDesign:
    """The pairs with which a step would be tested. Finding them takes no intervention."""

    pairs: list[Pair]
    untestable: str | None = None
    fixes_output: bool = False
    may_be_the_output: bool = False

    @property
    def changing(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.changes]


def design_interchange(finder: PairFinder) -> InterchangeDesign:
    if not finder.bases:
        return InterchangeDesign([], "the step fails on every row, or no row has its sites' positions")
    pairs = finder.pairs()
    changing = [pair for pair in pairs if pair.changes]
    if not changing and cannot_be_forced(finder):
        return InterchangeDesign(
            pairs, "its value cannot leave the sandbox; return numbers, text, lists, tuples, sets or dicts"
        )
    if not changing:
        return InterchangeDesign(
            pairs, "no other row's value of the step changes the output: predict does not use it, or rows share it"
        )
    second_input = sum(pair.has_second_input for pair in changing)
    fixes_output = second_input < min(MIN_PAIRS, (1 - _NEARLY_ALL) * len(changing))
    has_many_outputs = len({base.output for base in finder.bases}) >= _MANY_OUTPUTS
    return InterchangeDesign(pairs, None, fixes_output, fixes_output and has_many_outputs)


def measure_step(
    context: ExperimentContext, rows: Rows, runner: ProgramRunner, variable: Variable, seed: str
) -> StepEvidence:
    """Measure how often the model follows the program. A row that lacks the sites' positions counts as a miss."""
    generator = random.Random(seed)
    finder = PairFinder(context, rows, runner, variable, generator)
    planned = design_interchange(finder)
    if planned.untestable:
        return StepEvidence(untestable=planned.untestable, made=frozenset(finder.made))

    pairs, changing = planned.pairs, planned.changing
    outcomes = PairTest(context, rows, pairs, variable.positions).at([variable.sites])
    follows = outcomes.follows[0]
    kinds = np.array([pair.kind for pair in pairs])
    unaddressed = Tally(0, len(rows) - len(finder.bases))
    tallies: dict[PairKind, Tally] = {
        "changed": Tally.of(follows[kinds != "stays"]) + unaddressed,
        "unchanged": Tally.of(follows[kinds == "stays"]),
        "apart": Tally.of(follows[kinds == "apart"]),
    }
    of_changing = PairTest(context, rows, changing, variable.positions)
    evidence = StepEvidence(
        tallies,
        control=_control(context, rows, of_changing, variable, generator),
        fixes_output=planned.fixes_output,
        may_be_the_output=planned.may_be_the_output,
        size=_size(pairs, outcomes.moved[0]),
    )
    if tallies["changed"].reaches(_MIN_ACCURACY_TO_CONTINUE):
        if planned.fixes_output:
            tallies["held"] = _with_later_steps_frozen(finder, changing)
        finer = strongest_rival(finder, pairs)
        uninformative = uninformative_reason(finder, of_changing, tallies["apart"].count >= MIN_PAIRS)
        if not uninformative and planned.fixes_output and not is_linearly_readable(finder):
            uninformative = ONLY_THE_INPUTS
        evidence = replace(
            evidence,
            finer=finer,
            uninformative=uninformative,
            unused=unused_distinctions(finder),
            depends_on_one_token=depends_on_one_token(finder),
            idle=_redundant_sites(finder, changing),
        )
    return replace(evidence, made=frozenset(finder.made))


def freezable_steps(runner: ProgramRunner, variable: Variable) -> list[Variable]:
    """List the later steps that can be frozen.

    Freezing a whole residual stream would block any change, so those cannot.
    """
    later = runner.model.aligned_descendants(variable)
    return [step for step in later if not any(isinstance(site, ResidualStream) for site in step.sites)]


def _control(
    context: ExperimentContext, rows: Rows, test: PairTest, variable: Variable, generator: random.Random
) -> Estimate | None:
    """Patch matched control sites. The residual stream has no control, since each layer passes on all that it holds."""
    if any(isinstance(site, ResidualStream) for site in variable.sites):
        return None
    controls = matched_sets(context, rows, variable.sites, _CONTROLS, generator, disjoint=True)
    return stats.proportion(test.at(controls).follows.mean(0)) if controls else None


def _size(pairs: Sequence[Pair], moved: Array) -> Estimate | None:
    shifts = np.array([pair.shift or 0 for pair in pairs])
    is_graded = shifts != 0
    if is_graded.sum() < MIN_PAIRS:
        return None
    return stats.ratio((moved * np.sign(shifts))[is_graded], np.abs(shifts[is_graded]))


def _with_later_steps_frozen(finder: PairFinder, changing: Sequence[Pair]) -> Tally:
    """Intervene on two steps at once: this one from the source, and the later ones as on the base."""
    variable = finder.variable
    later = freezable_steps(finder.runner, variable)
    pairs = []
    for pair in changing:
        if later and all(can_address(step, pair.base) for step in later):
            forced = {step.name: value_from(step, pair.base, pair.base) for step in later}
            forced[variable.name] = value_from(variable, pair.base, pair.source)
            trace = finder.runner.forced(pair.base.example, forced)
            if not isinstance(trace, Failure) and trace.output == pair.base.output:
                pairs.append(replace(pair, expected=trace.output, kind="stays", shift=None))
    if not pairs:
        return Tally()
    test = PairTest(finder.context, finder.rows, pairs, variable.positions)
    variant = test.patching.patch(variable.sites) + test.patching.freeze(site for step in later for site in step.sites)
    return Tally.of(test.under([variant], "two steps at once").follows)


def _redundant_sites(finder: PairFinder, changing: Sequence[Pair]) -> list[Site]:
    sites = finder.variable.sites
    if not 1 < len(sites) <= _MAX_SITES:
        return []
    test = PairTest(finder.context, finder.rows, changing[:MIN_PAIRS], finder.variable.positions)
    signs = np.sign([pair.shift or 1 for pair in test.pairs])
    whole, *without = test.at([sites, *([other for other in sites if other != site] for site in sites)]).moved @ signs
    if whole <= 0:
        return []
    losses = {site: float(1 - effect / whole) for site, effect in zip(sites, without, strict=True)}
    return find_redundant(losses, lambda kept: float(1 - test.at([kept]).moved[0] @ signs / whole))


_TRIAL_ROWS = 4
LOOKS_AHEAD = "its value at a position depends on later tokens, which no site there can see"


def measure_variable(
    context: ExperimentContext, rows: Rows, runner: ProgramRunner, variable: Variable, seed: str
) -> StepEvidence:
    """Measure a variable through the output and, if selectors read it, through their heads' attention."""
    model = runner.model
    if variable.at_every_position and runner.looks_ahead(variable.name, rows.examples[:_TRIAL_ROWS]):
        return StepEvidence(untestable=LOOKS_AHEAD)
    readers = [selector for selector in model.selectors.values() if variable.name in selector.reads]
    if not readers:
        return measure_step(context, rows, runner, variable, seed)

    finder = PairFinder(context, rows, runner, variable, random.Random(seed))
    if variable.name in model.ancestors(model.output_parents):
        evidence = measure_step(context, rows, runner, variable, seed)
    elif finder.bases and restates_input(finder, None):
        evidence = StepEvidence(uninformative=RESTATES_INPUT)
    else:
        evidence = StepEvidence()
    # Each selector must follow, so the one that does worst stands for all.
    tallies = [tally for selector in readers for tally in attention_follows(finder, selector)]
    worst = min(tallies, key=lambda tally: tally.share.value if tally.count else -1, default=Tally())
    return replace(evidence, tallies={**evidence.tallies, "attention": worst}, made=evidence.made | finder.made)
