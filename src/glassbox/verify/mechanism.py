"""Tests whether the model computes the program's steps where the hypothesis says that it does."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from glassbox.core.sites import Site, positions_by_single
from glassbox.core.stats import Tally
from glassbox.core.thresholds import Thresholds
from glassbox.experiments.causal.finer import FinerRival
from glassbox.experiments.causal.interchange import StepEvidence
from glassbox.experiments.causal.standing import Standing, standing
from glassbox.experiments.causal.steps import evidence_on
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.programs.causal_model import Variable
from glassbox.experiments.programs.runs import ProgramRunner
from glassbox.experiments.running.context import ExperimentContext
from glassbox.records.verification import Count, FinerRivalResult, Status, VariableResult
from glassbox.verify.history import History


@dataclass(frozen=True)
class Step:
    """This is a variable of the causal model, with the evidence on it. One that is not tied to sites has none."""

    variable: Variable
    claim: str
    """This identifies the step of this program at these sites of these weights."""
    own: StepEvidence
    pooled: StepEvidence
    """This adds the pairs of the earlier attempts `pooled_with`."""
    pooled_with: Sequence[str] = ()
    refuted_in: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.variable.name

    def standing(self, threshold: float) -> Standing:
        """Judge the step. An earlier refutation stands while the pooled pairs bear it out at the default threshold."""
        if self.refuted_in and not self.variable.sites:
            return Standing("refuted", f"it was refuted in {self.refuted_in[0]}, and has not been confirmed elsewhere")
        if self.refuted_in and (self.pooled.untestable or self.is_refuted):
            return Standing("refuted", f"it was refuted in {', '.join(self.refuted_in)}")
        return standing(self.pooled, threshold)

    @property
    def is_refuted(self) -> bool:
        """Judge by the default threshold, so that moving it neither hides a refutation nor makes one."""
        if self.pooled.untestable:
            return bool(self.refuted_in)
        return standing(self.pooled, Thresholds().mechanism).status == "refuted"

    def result(self, threshold: float) -> VariableResult:
        judged, own = self.standing(threshold), self.own
        finer = None
        if own.finer:
            finer = FinerRivalResult(name=own.finer.name, moves=own.finer.moves.share, pairs=own.finer.moves.count)
        return VariableResult(
            sites=[site.name for site in self.variable.sites],
            status=judged.status,
            reason=judged.reason,
            informative=judged.informative,
            changed=own.share("changed"),
            unchanged=own.share("unchanged"),
            control=own.control,
            pairs=own.pairs,
            counts={kind: Count(hits=each.hits, count=each.count) for kind, each in own.tallies.items() if each.count},
            size=own.size,
            finer_rival=finer,
            idle=[site.name for site in own.idle] or None,
            pooled_with=list(self.pooled_with) or None,
            claim=self.claim,
        )


def measure_steps(
    context: ExperimentContext, rows: Rows, runner: ProgramRunner, history: History, seed: str
) -> list[Step]:
    program = runner.model.program
    steps = []
    for variable in runner.model.variables.values():
        claim = _claim(context.backend.identity.weights, program.identity(variable.name), variable.sites)
        if not variable.sites:
            untied = StepEvidence(untestable="it is not tied to sites")
            refutation = history.standing_refutation(program, variable.name)
            steps.append(Step(variable, claim, untied, untied, refuted_in=[refutation.id] if refutation else []))
            continue
        own = pooled = evidence_on(context, rows, runner, variable, seed)
        earlier = history.of_step(program, variable.name, variable.sites)
        for attempt, name in earlier:
            pooled = _with_result(pooled, attempt.variables[name])
        refuted_in = [attempt.id for attempt, name in earlier if name in attempt.refuted]
        steps.append(Step(variable, claim, own, pooled, [attempt.id for attempt, _ in earlier], refuted_in))
    return steps


def overall_status(steps: Sequence[Step], threshold: float) -> Status:
    """The mechanism is confirmed if no step is refuted and an informative one is confirmed."""
    standings = [step.standing(threshold) for step in steps]
    if any(judged.status == "refuted" for judged in standings):
        return "refuted"
    return "confirmed" if any(judged.informative for judged in standings) else "untested"


def _with_result(evidence: StepEvidence, result: VariableResult) -> StepEvidence:
    """Add an earlier attempt's pairs."""
    earlier = {kind: Tally(count.hits, count.count) for kind, count in result.counts.items()}
    tallies = {kind: tally + earlier.get(kind, Tally()) for kind, tally in evidence.tallies.items()}

    finer, before = evidence.finer, result.finer_rival
    if before:
        moves = Tally(round(before.moves.value * before.pairs), before.pairs)
        if finer and finer.name == before.name:
            finer = FinerRival(before.name, finer.moves + moves)
        elif finer is None or moves.share.value > finer.moves.share.value:
            finer = FinerRival(before.name, moves)
    return replace(evidence, tallies=tallies, finer=finer)


def _claim(fingerprint: str, step_identity: str, sites: Sequence[Site]) -> str:
    """Spell a claim so that it is the same however its sites were written. Stored attempts depend on this form."""
    singles = positions_by_single(sites)
    names = sorted(single.at(position).name for single, positions in singles.items() for position in positions)
    return " ".join([fingerprint, step_identity, *names])
