"""Tests each step of the program at its sites, and pools the results with those of earlier attempts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from glassbox.core.sites import Site, positions_by_single
from glassbox.core.stats import Tally
from glassbox.core.thresholds import Thresholds
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.programs.causal_model import Variable
from glassbox.programs.granularity import FinerRival
from glassbox.programs.interchange import StepEvidence, measure_variable
from glassbox.programs.runner import ProgramRunner
from glassbox.programs.step_status import StepStatus, step_status
from glassbox.records.verification import Count, FinerRivalResult, Status, VariableResult
from glassbox.verify.history import History


@dataclass(frozen=True)
class Step:
    """A variable of the causal model with its evidence. One that is not aligned with sites has none."""

    variable: Variable
    claim: str
    """Identifies this step of this program, at these sites of these weights."""
    own: StepEvidence
    pooled: StepEvidence
    """The evidence including the pairs of the earlier attempts `pooled_with`."""
    pooled_with: Sequence[str] = ()
    refuted_in: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.variable.name

    def judge(self, threshold: float) -> StepStatus:
        """Return the step's status.

        An earlier refutation holds while the pooled pairs support it at the default threshold.
        """
        if self.refuted_in and not self.variable.sites:
            return StepStatus(
                "refuted", f"it was refuted in {self.refuted_in[0]}, and has not been confirmed elsewhere"
            )
        if self.refuted_in and (self.pooled.untestable or self.is_refuted):
            return StepStatus("refuted", f"it was refuted in {', '.join(self.refuted_in)}")
        return step_status(self.pooled, threshold)

    @property
    def is_refuted(self) -> bool:
        """Judge by the default threshold, so that moving it neither hides a refutation nor makes one."""
        if self.pooled.untestable:
            return bool(self.refuted_in)
        return step_status(self.pooled, Thresholds().mechanism).status == "refuted"

    def result(self, threshold: float) -> VariableResult:
        judged, own = self.judge(threshold), self.own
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
            unaligned = StepEvidence(untestable="it is not aligned with sites")
            refutation = history.open_refutation(program, variable.name)
            steps.append(Step(variable, claim, unaligned, unaligned, refuted_in=[refutation.id] if refutation else []))
            continue
        own = pooled = measure_variable(context, rows, runner, variable, seed)
        earlier = history.of_step(program, variable.name, variable.sites)
        for attempt, name in earlier:
            pooled = _with_result(pooled, attempt.variables[name])
        refuted_in = [attempt.id for attempt, name in earlier if name in attempt.refuted]
        steps.append(Step(variable, claim, own, pooled, [attempt.id for attempt, _ in earlier], refuted_in))
    return steps


def overall_status(steps: Sequence[Step], threshold: float) -> Status:
    """The mechanism is confirmed if no step is refuted and an informative one is confirmed."""
    statuses = [step.judge(threshold) for step in steps]
    if any(judged.status == "refuted" for judged in statuses):
        return "refuted"
    return "confirmed" if any(judged.informative for judged in statuses) else "untested"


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
    """Return an identifier that does not depend on how the sites were written. Stored attempts depend on its form."""
    singles = positions_by_single(sites)
    names = sorted(single.at(position).name for single, positions in singles.items() for position in positions)
    return " ".join([fingerprint, step_identity, *names])
