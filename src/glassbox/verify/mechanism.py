"""Tests whether the model computes the program's steps where the hypothesis says that it does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from glassbox.core.sites import Edge, Position, SaeFeature, Site, Subspace, component, positions_by_single
from glassbox.core.thresholds import Thresholds
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.programs.interchange import FEWEST_PAIRS, InterchangeAccuracy, interchange_accuracy
from glassbox.experiments.programs.sandbox import Sandbox
from glassbox.experiments.running.context import ExperimentContext
from glassbox.records.entries import VerificationEntry
from glassbox.records.verification import Status, VariableResult


@dataclass(frozen=True)
class Variable:
    """A variable is a step of the program, tied to sites, with the evidence on that."""

    name: str
    sites: Sequence[Site]
    claim: str
    """This identifies the step of this program at these sites of these weights, across attempts."""
    accuracy: InterchangeAccuracy
    refuted_in: Sequence[str]
    """These earlier attempts refuted the same claim. Asking again until it passes does not help."""

    def status(self, threshold: float) -> tuple[Status, str]:
        """Return the variable's status, and the reason for it."""
        accuracy = self.accuracy
        if self.refuted_in:
            return "refuted", f"it was refuted in {', '.join(self.refuted_in)}"
        if accuracy.untestable or accuracy.changed is None:
            return "untested", accuracy.untestable or ""
        kinds = zip(("change", "stay"), (accuracy.changed, accuracy.unchanged), accuracy.pairs, strict=True)
        for should, share, pairs in kinds:
            if share and share.value < threshold and pairs >= FEWEST_PAIRS:
                reason = f"the model follows it on {share.value:.2f} of the pairs where the output should {should}"
                return "refuted", reason
        if min(accuracy.pairs) < FEWEST_PAIRS:
            needs = f"it needs {FEWEST_PAIRS} pairs that change the output and as many that do not"
            return "untested", f"{needs}, and has {accuracy.pairs}; ask for more rows"
        if accuracy.control and accuracy.control.value >= threshold:
            return "untested", "other sites serve as well, so the test does not single these out"
        return "confirmed", "the model follows it under interchange"

    @property
    def is_refuted(self) -> bool:
        """Judge by the default threshold, so that moving it neither hides a refutation nor makes one."""
        return self.status(Thresholds().mechanism)[0] == "refuted"

    def result(self, threshold: float) -> VariableResult:
        status, reason = self.status(threshold)
        return VariableResult(
            sites=[site.name for site in self.sites],
            status=status,
            reason=reason,
            changed=self.accuracy.changed,
            unchanged=self.accuracy.unchanged,
            control=self.accuracy.control,
            pairs=self.accuracy.pairs,
            claim=self.claim,
        )


def measure_variables(
    context: ExperimentContext,
    rows: Rows,
    sandbox: Sandbox,
    variables: Mapping[str, Sequence[Site]],
    circuit: Sequence[Site],
    earlier: Sequence[VerificationEntry],
    seed: str,
) -> list[Variable]:
    senders = [site.sender.at(site.position) for site in circuit if isinstance(site, Edge)]
    members = positions_by_single([*circuit, *senders])
    measured = []
    for name, sites in variables.items():
        outside = [site.name for site in sites if not _lies_in(site, members)]
        if outside:
            reason = f"{outside[0]} is not in the circuit, whose members' outputs must carry a step"
            accuracy = InterchangeAccuracy(untestable=reason)
        else:
            accuracy = interchange_accuracy(context, rows, sandbox, name, sites, seed)
        claim = _claim(context.backend.stamp.fingerprint, sandbox.program.identity(name), sites)
        refuted_in = [attempt.id for attempt in earlier if claim in attempt.refuted.values()]
        measured.append(Variable(name, sites, claim, accuracy, refuted_in))
    return measured


def overall_status(variables: Sequence[Variable], threshold: float) -> Status:
    statuses = {variable.status(threshold)[0] for variable in variables}
    if "refuted" in statuses:
        return "refuted"
    return "confirmed" if statuses == {"confirmed"} else "untested"


def _claim(fingerprint: str, step_identity: str, sites: Sequence[Site]) -> str:
    """Spell a claim so that it is the same however its sites were written. Stored attempts depend on this form."""
    singles = positions_by_single(sites)
    names = sorted(single.at(position).name for single, positions in singles.items() for position in positions)
    return " ".join([fingerprint, step_identity, *names])


def _lies_in(site: Site, members: Mapping[Site, set[Position]]) -> bool:
    """Say whether a circuit holds a site. It holds a subspace or a feature if it holds the whole component, too."""
    of_whole: set[Position] = set()
    if isinstance(site, Subspace | SaeFeature):
        of_whole = members.get(component(site.point), set())
    return all({None, site.position} & (members.get(single, set()) | of_whole) for single in site.singles())
