"""Tests each step of the program at its sites, and pools the results with those of earlier attempts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from glassbox.core.sites import Site, positions_by_single
from glassbox.core.stats import Ratio, Tally
from glassbox.core.thresholds import Thresholds
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.programs.causal_model import Variable
from glassbox.programs.interchange import StepTest, measure_variable
from glassbox.programs.runner import ProgramRunner
from glassbox.programs.step_status import Interchanges, StepEvidence, StepStatus, step_status
from glassbox.records.base import PROTOCOL
from glassbox.records.verification import Count, FinerVariableResult, Status, VariableResult
from glassbox.verify.history import History


@dataclass(frozen=True)
class Step:
    """A variable of the causal model with its evidence. One that is not aligned with sites has none."""

    variable: Variable
    claim: str
    """Identifies this step of this program, at these sites of these weights."""
    evidence: StepEvidence
    pooled_with: Sequence[str] = ()
    refuted_in: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.variable.name

    def judge(self, threshold: float) -> StepStatus:
        """Return the step's status. An earlier refutation holds until the step is tested again."""
        if self.refuted_in and self.evidence.untestable:
            return StepStatus(
                "refuted", f"it was refuted in {self.refuted_in[0]}, and has not been confirmed elsewhere"
            )
        return step_status(self.evidence, threshold)

    @property
    def is_refuted(self) -> bool:
        return self.judge(Thresholds().mechanism).status == "refuted"

    def result(self, threshold: float) -> VariableResult:
        judged, evidence, own = self.judge(threshold), self.evidence, self.evidence.own
        finer, reading = evidence.finer, evidence.from_the_cue
        return VariableResult(
            sites=[site.name for site in self.variable.sites],
            status=judged.status,
            reason=judged.reason,
            informative=judged.informative,
            share=evidence.pooled.accounted_for,
            changed=own.accuracy("changed"),
            unchanged=own.accuracy("unchanged"),
            control=evidence.control,
            pairs=own.pairs,
            counts={kind: Count(hits=each.hits, count=each.count) for kind, each in own.tallies.items() if each.count},
            size=evidence.size,
            finer=FinerVariableResult(name=finer.name, share=finer.share) if finer else None,
            from_the_cue=reading.share if reading and reading.count else None,
            per_row=(list(own.share.numerators), list(own.share.denominators)),
            idle=[site.name for site in evidence.idle] or None,
            pooled_with=list(self.pooled_with) or None,
            claim=self.claim,
        )


def measure_steps(
    context: ExperimentContext, looks: Iterable[Rows], runner: ProgramRunner, history: History, test: StepTest
) -> list[Step]:
    program = runner.model.program
    steps = []
    for variable in runner.model.variables.values():
        claim = _claim(context.backend.identity.weights, program.identity(variable.name), variable.sites)
        if not variable.sites:
            unaligned = StepEvidence(untestable="it is not aligned with sites")
            refutation = history.open_refutation(program, variable.name)
            steps.append(Step(variable, claim, unaligned, refuted_in=[refutation.id] if refutation else []))
            continue
        earlier = history.of_step(program, variable.name, variable.sites)
        refuted_in = [attempt.id for attempt, name in earlier if name in attempt.refuted]
        pooled = {attempt.id: attempt.variables[name] for attempt, name in earlier if attempt.protocol == PROTOCOL}
        pairs = sum(map(_interchanges, pooled.values()), Interchanges())
        evidence = measure_variable(context, looks, runner, variable, replace(test, earlier=pairs))
        steps.append(Step(variable, claim, evidence, list(pooled), refuted_in))
    return steps


def overall_status(steps: Sequence[Step], threshold: float) -> Status:
    """The mechanism is confirmed if no step is refuted and an informative one is confirmed."""
    statuses = [step.judge(threshold) for step in steps]
    if any(judged.status == "refuted" for judged in statuses):
        return "refuted"
    return "confirmed" if any(judged.informative for judged in statuses) else "untested"


def _interchanges(result: VariableResult) -> Interchanges:
    tallies = {kind: Tally(count.hits, count.count) for kind, count in result.counts.items()}
    return Interchanges(Ratio.of(*result.per_row or ((), ())), tallies)


def _claim(fingerprint: str, step_identity: str, sites: Sequence[Site]) -> str:
    """Return an identifier that does not depend on how the sites were written. Stored attempts depend on its form."""
    singles = positions_by_single(sites)
    names = sorted(single.at(position).name for single, positions in singles.items() for position in positions)
    return " ".join([fingerprint, step_identity, *names])
