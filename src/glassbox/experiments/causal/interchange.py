"""Tests by interchange interventions whether some sites carry a step of the program (Geiger et al. 2021).

1. Find pairs on which the step's value would change the program's output, and pairs on which it would not.
2. Give the program's step its value on the source, and the model's sites their activations on the source.
3. Do the same at matched other sites. If they serve as well, the test says nothing about these.
4. If the step fixes the output, its sites might carry nothing but the output. So also count the pairs whose second
   input differs, and hold a later step at the base's value, which must undo the change.
5. Try finer rivals, ask whether the step is informative and claims no more than is used, and find idle sites.

`standing.py` turns these measurements into a status.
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
from glassbox.experiments.causal.finer import FinerRival, strongest_rival
from glassbox.experiments.causal.following import PairTest
from glassbox.experiments.causal.informative import ONLY_THE_INPUTS, why_uninformative
from glassbox.experiments.causal.pairs import Pair, PairFinder, can_address, value_from
from glassbox.experiments.causal.values import cannot_be_forced, is_of_one_token, is_there_already, unused_distinctions
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.methods.controls import matched_sets
from glassbox.experiments.methods.padding import find_padding
from glassbox.experiments.programs.causal_model import Variable
from glassbox.experiments.programs.runs import ProgramRunner
from glassbox.experiments.programs.sandbox import Failure
from glassbox.experiments.running.context import ExperimentContext

FEWEST_PAIRS = 16
"""Fewer pairs of a kind cannot decide anything."""

_CONTROLS = 3
_MOST_SITES = 64
_MANY_OUTPUTS = 8
_NEARLY_ALL = 0.9
_WORTH_PROBING = 0.5
"""A step that the model follows on fewer pairs is wrong already, and is not tried any further."""

PairKind = Literal["changed", "unchanged", "apart", "held", "attention"]


@dataclass(frozen=True)
class StepEvidence:
    tallies: dict[PairKind, Tally] = field(default_factory=dict)
    """These count the pairs of each kind on which the model follows the program."""
    control: Estimate | None = None
    """This is `changed` at matched other sites."""
    untestable: str | None = None
    """This says why the step cannot be put to the test."""
    fixes_output: bool = False
    """If so, the output follows from the step alone, as a verb's form does from its subject's number."""
    may_be_the_output: bool = False
    """If so, it fixes the output over more values than a feature of a prompt has, and needs a held step."""
    size: Estimate | None = None
    """For a graded program, this is how far the model's lead moves, as a share of the prediction."""
    finer: FinerRival | None = None
    uninformative: str | None = None
    """This says why passing would show nothing."""
    unused: str | None = None
    """This says how the step's values are finer than what the program makes of them, which is all that pairs show."""
    is_of_one_token: bool = False
    idle: Sequence[Site] = ()
    """The other sites carry the step as well without these."""
    made: frozenset[Tokens] = frozenset()
    """These edited prompts were shown to the model."""

    def share(self, kind: PairKind) -> Estimate | None:
        tally = self.tallies.get(kind, Tally())
        return tally.share if tally.count else None

    @property
    def pairs(self) -> tuple[int, int]:
        """Count the pairs that should change, and the others."""
        return self.tallies.get("changed", Tally()).count, self.tallies.get("unchanged", Tally()).count


@dataclass(frozen=True)
class Design:
    """These are the pairs with which a step would be tested. Finding them takes no intervention."""

    pairs: list[Pair]
    untestable: str | None = None
    fixes_output: bool = False
    may_be_the_output: bool = False

    @property
    def changing(self) -> list[Pair]:
        return [pair for pair in self.pairs if pair.changes]


def design(finder: PairFinder) -> Design:
    if not finder.bases:
        return Design([], "the step fails on every row, or no row has its sites' positions")
    pairs = finder.pairs()
    changing = [pair for pair in pairs if pair.changes]
    if not changing and cannot_be_forced(finder):
        return Design(pairs, "its value cannot leave the sandbox; return numbers, text, lists, tuples, sets or dicts")
    if not changing:
        return Design(
            pairs, "no other row's value of the step changes the output: predict does not use it, or rows share it"
        )
    second_input = sum(pair.has_second_input for pair in changing)
    fixes_output = second_input < min(FEWEST_PAIRS, (1 - _NEARLY_ALL) * len(changing))
    has_many_outputs = len({base.output for base in finder.bases}) >= _MANY_OUTPUTS
    return Design(pairs, None, fixes_output, fixes_output and has_many_outputs)


def measure_step(
    context: ExperimentContext, rows: Rows, runner: ProgramRunner, variable: Variable, seed: str
) -> StepEvidence:
    """Measure how often the model follows the program. A row that the variable cannot address is a miss."""
    generator = random.Random(seed)
    finder = PairFinder(context, rows, runner, variable, generator)
    planned = design(finder)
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
    if tallies["changed"].reaches(_WORTH_PROBING):
        if planned.fixes_output:
            tallies["held"] = _with_later_steps_held(finder, changing)
        finer = strongest_rival(finder, pairs)
        uninformative = why_uninformative(finder, of_changing, tallies["apart"].count >= FEWEST_PAIRS)
        if not uninformative and planned.fixes_output and not is_there_already(finder):
            uninformative = ONLY_THE_INPUTS
        evidence = replace(
            evidence,
            finer=finer,
            uninformative=uninformative,
            unused=unused_distinctions(finder),
            is_of_one_token=is_of_one_token(finder),
            idle=_idle_sites(finder, changing),
        )
    return replace(evidence, made=frozenset(finder.made))


def holdable_steps(runner: ProgramRunner, variable: Variable) -> list[Variable]:
    """List the later steps that can be held. Holding a whole residual stream would stop any change, so none such."""
    later = runner.model.tied_descendants(variable)
    return [step for step in later if not any(isinstance(site, ResidualStream) for site in step.sites)]


def _control(
    context: ExperimentContext, rows: Rows, test: PairTest, variable: Variable, generator: random.Random
) -> Estimate | None:
    """Patch matched other sites. The residual stream has none, since it hands on all that it holds."""
    if any(isinstance(site, ResidualStream) for site in variable.sites):
        return None
    controls = matched_sets(context, rows, variable.sites, _CONTROLS, generator, disjoint=True)
    return stats.proportion(test.at(controls).follows.mean(0)) if controls else None


def _size(pairs: Sequence[Pair], moved: Array) -> Estimate | None:
    shifts = np.array([pair.shift or 0 for pair in pairs])
    is_graded = shifts != 0
    if is_graded.sum() < FEWEST_PAIRS:
        return None
    return stats.ratio((moved * np.sign(shifts))[is_graded], np.abs(shifts[is_graded]))


def _with_later_steps_held(finder: PairFinder, changing: Sequence[Pair]) -> Tally:
    """Intervene on two steps at once: this one from the source, and the later ones as on the base."""
    variable = finder.variable
    later = holdable_steps(finder.runner, variable)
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
    variant = test.patching.patch(variable.sites) + test.patching.hold(site for step in later for site in step.sites)
    return Tally.of(test.under([variant], "two steps at once").follows)


def _idle_sites(finder: PairFinder, changing: Sequence[Pair]) -> list[Site]:
    sites = finder.variable.sites
    if not 1 < len(sites) <= _MOST_SITES:
        return []
    test = PairTest(finder.context, finder.rows, changing[:FEWEST_PAIRS], finder.variable.positions)
    signs = np.sign([pair.shift or 1 for pair in test.pairs])
    whole, *without = test.at([sites, *([other for other in sites if other != site] for site in sites)]).moved @ signs
    if whole <= 0:
        return []
    losses = {site: float(1 - effect / whole) for site, effect in zip(sites, without, strict=True)}
    return find_padding(losses, lambda kept: float(1 - test.at([kept]).moved[0] @ signs / whole))
