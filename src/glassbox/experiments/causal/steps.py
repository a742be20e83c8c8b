"""Tests a causal model's variables, by the output and by the attention that they should move."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import replace

from glassbox.core.architecture import Architecture, HookPoint
from glassbox.core.sites import Position
from glassbox.core.stats import Tally
from glassbox.experiments.causal.informative import HOLDS_THE_INPUT, holds_the_input
from glassbox.experiments.causal.interchange import StepEvidence, measure_step
from glassbox.experiments.causal.pairs import PairFinder
from glassbox.experiments.causal.selectors import attention_follows
from glassbox.experiments.causal.standing import Standing
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.programs.causal_model import CausalModel, Variable
from glassbox.experiments.programs.runs import ProgramRunner
from glassbox.experiments.running.context import ExperimentContext

_TRIAL_ROWS = 4
LOOKS_AHEAD = "its value at a position depends on later tokens, which no site there can see"


def evidence_on(
    context: ExperimentContext, rows: Rows, runner: ProgramRunner, variable: Variable, seed: str
) -> StepEvidence:
    """Measure a variable. If only selectors read it, their heads' attention is all that can show it."""
    model = runner.model
    if variable.at_every_position and runner.looks_ahead(variable.name, rows.examples[:_TRIAL_ROWS]):
        return StepEvidence(untestable=LOOKS_AHEAD)
    readers = [selector for selector in model.selectors.values() if variable.name in selector.reads]
    if not readers:
        return measure_step(context, rows, runner, variable, seed)

    finder = PairFinder(context, rows, runner, variable, random.Random(seed))
    if variable.name in model.ancestors(model.output_parents):
        evidence = measure_step(context, rows, runner, variable, seed)
    elif finder.bases and holds_the_input(finder, None):
        evidence = StepEvidence(uninformative=HOLDS_THE_INPUT)
    else:
        evidence = StepEvidence()
    # Each selector must follow, so the one that does worst stands for all.
    tallies = [tally for selector in readers for tally in attention_follows(finder, selector)]
    worst = min(tallies, key=lambda tally: tally.share.value if tally.count else -1, default=Tally())
    return replace(evidence, tallies={**evidence.tallies, "attention": worst}, made=evidence.made | finder.made)


def unsupported_reads(
    architecture: Architecture, rows: Rows, model: CausalModel, standings: Mapping[str, Standing]
) -> Iterator[str]:
    """Say where a selector uses what the model was not shown to have in time. That would solve the task outside it."""
    for selector in model.selectors.values():
        first_reader = HookPoint("q", min(head.layer for head in selector.heads))
        for name in selector.reads:
            variable = model.variables[name]
            reading = f"{selector.name} reads {name}"
            if not variable.sites:
                yield f"{reading}, which is tied to no sites"
            elif not all(architecture.feeds(site.point, first_reader) for site in variable.sites):
                yield f"{reading}, whose sites are not all upstream of its heads"
            elif not all(_is_where_it_is_read(variable, position, rows) for position in variable.positions):
                yield f"{reading}, whose sites are not at the positions where it is read"
            elif standings[name].status != "confirmed":
                yield f"{reading}, which is {standings[name].status}"
            elif not standings[name].moves_attention:
                yield f"{reading}, but too few pairs could show that it moves the heads' attention"


def _is_where_it_is_read(variable: Variable, position: Position, rows: Rows) -> bool:
    """A step at every position is read everywhere, and any other at the last token."""
    if position is None:
        return True
    return not variable.at_every_position and all(row.index(position) in (None, len(row.prompt) - 1) for row in rows)
