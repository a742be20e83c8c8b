"""Words a verdict's scope. The caveats stand beside the verdict wherever it is shown."""

from collections.abc import Iterator, Sequence

from glassbox.core.architecture import Architecture
from glassbox.core.sites import COMPONENT_CLASSES, Edge, SaeFeature, Site, Subspace, component
from glassbox.core.thresholds import FEWEST_ROWS, Thresholds
from glassbox.data.dataset import INLINE, Dataset
from glassbox.experiments.methods.circuits import PARTS_AND_WHOLES, circuit_kinds
from glassbox.experiments.programs.source import Program
from glassbox.records.entries import VerificationEntry
from glassbox.verify.agreement import Agreement
from glassbox.verify.verdict import Evidence, is_faithful


def of_mechanism(evidence: Evidence, program: Program, thresholds: Thresholds) -> Iterator[str]:
    tied = [variable.name for variable in evidence.variables]
    untied = [step for step in program.steps if step not in tied]
    if not tied:
        yield "The mechanism is untested: the program matches outputs, but no step of it was tied to sites."
    elif untied:
        yield f"These steps were not tied to sites, so they are untested: {', '.join(untied)}."
    for variable in evidence.variables:
        status, reason = variable.status(thresholds.mechanism)
        if status != "confirmed":
            yield f"Step {variable.name} is {status}: {reason}."
        elif variable.accuracy.fixes_output:
            yield f"Step {variable.name} alone fixes the output, so its sites may carry nothing but the output."


def of_earlier_attempts(earlier: Sequence[VerificationEntry], program: Program, grade: str) -> Iterator[str]:
    identity = program.identity()
    for attempt in earlier:
        # Any program's refutation is told, since one idle line would make this program another.
        if attempt.refuted:
            whose = "this program's" if attempt.program == identity else "an earlier program's"
            yield f"In {attempt.id}, {whose} step {', '.join(attempt.refuted)} was refuted."
    for attempt in earlier:
        if attempt.program == identity and attempt.grade != grade:
            weights = f"{attempt.provenance}; {attempt.backend}, {attempt.precision}"
            yield f"In {attempt.id}, this program's verdict was {attempt.verdict}, on other weights: {weights}."


def of_measurement(evidence: Evidence, dataset: Dataset, thresholds: Thresholds) -> Iterator[str]:
    if evidence.rows < FEWEST_ROWS:
        yield (
            f"Only {evidence.rows} held-out rows were used; fewer than {FEWEST_ROWS} cannot verify. "
            "Raise the argument rows, or add rows to the dataset."
        )
    if evidence.circuit.alone is None:
        yield "Ablating all components of these kinds does not hurt the behavior, so they do not explain it."
    other = evidence.circuit.other_ablation
    if other and not is_faithful(other.alone.value, thresholds):
        yield f"Under {other.mode} ablation the circuit alone keeps {other.alone.value:.3f}, which would fail."
    if evidence.quantized:
        yield "The weights are quantized, so this is a screening result."
    if dataset.spec.candidates:
        yield "The behavior is a choice between each row's answer and wrong answer, not the model's top token."
    changed = [f"{name} {value}" for name, value in thresholds if value != getattr(Thresholds(), name)]
    if changed:
        yield f"Thresholds were changed from the defaults: {', '.join(changed)}."


def of_what_was_left_on(circuit: Sequence[Site], architecture: Architecture) -> Iterator[str]:
    kinds = circuit_kinds(circuit)
    if Subspace in kinds:
        wholes = [component(site.point).at(site.position).name for site in circuit if isinstance(site, Subspace)]
        yield f"Around the directions, only the rest of {', '.join(dict.fromkeys(wholes))} was ablated."
    if SaeFeature in kinds:
        yield "The SAE's error term was left on, and the random sets were of features that fire on these rows."
    ablated = " and ".join(kind.plural for kind in kinds)
    for part, whole in PARTS_AND_WHOLES:
        covering = {COMPONENT_CLASSES[part], COMPONENT_CLASSES[whole], Edge}
        if architecture.points(whole) and covering.isdisjoint(kinds):
            yield f"All {COMPONENT_CLASSES[whole].plural} were left on: only {ablated} were ablated."


def of_data(dataset: Dataset, agreement: Agreement) -> Iterator[str]:
    if dataset.origin == INLINE:
        yield "The rows were given inline, so whoever wrote the program may have read the held-out ones."
    if dataset.spec.split_by:
        groups = " and ".join(dataset.spec.split_by)
        yield f"The split is by {groups}: no working row of this dataset shares one with a held-out row."
    if agreement.best_constant >= Thresholds().agreement:
        yield f"A trivial rule solves this data: a constant guess scores {agreement.best_constant:.2f}."
    position, score = agreement.best_copy
    if score >= Thresholds().agreement:
        yield f"A trivial rule solves this data: copying position {position} scores {score:.2f}."
    if agreement.failures:
        count, first = len(agreement.failures), agreement.failures[0]
        yield f"predict failed on {count} rows, which count as misses; first on {first}."
