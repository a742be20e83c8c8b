"""Writes the caveats that limit a verdict. They are shown with the verdict wherever it appears."""

from collections.abc import Iterator, Sequence

from glassbox.core.architecture import Architecture
from glassbox.core.errors import listed
from glassbox.core.sites import COMPONENT_CLASSES, Edge, SaeFeature, Site, Subspace, component
from glassbox.core.stats import Tally
from glassbox.core.thresholds import MAX_EMPTY_CIRCUIT_RATE, MIN_VERDICT_ROWS, Thresholds
from glassbox.data.dataset import Dataset
from glassbox.data.sources import INLINE
from glassbox.methods.circuits import PARTS_AND_WHOLES, circuit_kinds
from glassbox.notebook.investigation import Investigation
from glassbox.programs.source import Program
from glassbox.records.entries import ExperimentEntry, VerificationEntry
from glassbox.records.primitives import FamilyRecord
from glassbox.verify.agreement import Agreement
from glassbox.verify.checks import checks, is_faithful
from glassbox.verify.circuit import CircuitEvidence
from glassbox.verify.evidence import Evidence
from glassbox.verify.explains import replacement_check, short_of_circuit
from glassbox.verify.verdict import is_inconclusive


def of_mechanism(evidence: Evidence, thresholds: Thresholds) -> Iterator[str]:
    unaligned = [step.name for step in evidence.steps if not (step.variable.sites or step.refuted_in)]
    if not evidence.has_mechanism:
        yield "The mechanism is untested: no step of the program was aligned with sites."
    elif unaligned:
        yield f"These steps were not aligned with sites, so they are untested: {', '.join(unaligned)}."
    for step in (step for step in evidence.steps if step.name not in unaligned):
        judged, tallies = step.judge(thresholds.mechanism), step.pooled.tallies
        if judged.status != "confirmed":
            yield f"Step {step.name} is {judged.status}: {judged.reason}."
        elif step.own.fixes_output and not tallies.get("held", Tally()).count:
            yield f"Step {step.name} alone fixes the output, so its sites may carry nothing but the output."
        if judged.status == "confirmed" and step.own.unused:
            yield f"The sites of step {step.name} may hold less than all of it: {step.own.unused}."
        if judged.status == "confirmed" and step.own.idle:
            yield f"Step {step.name} is carried as well without {listed((site.name for site in step.own.idle), 12)}."
    for name in evidence.tables:
        yield (
            f"The lookup {name!r} is memorised: each entry is the model's own output in one fixed prompt. "
            "Agreement shows that the rest of a prompt does not matter, and not how the model stores the entries."
        )
    if evidence.reads_label:
        yield "The program is given each row's label, so it does not say how the model gets that from the tokens."


def of_shifted_rows(evidence: Evidence) -> Iterator[str]:
    shifted = evidence.shifted
    if shifted is None:
        return
    if not shifted.passed:
        counts = ", ".join(f"{each.hits} of {each.count} {shift}" for shift, each in shifted.by_shift.items())
        yield f"The program does not hold on shifted rows. It agrees with the model on {counts}."
        for slot, each in shifted.by_slot.items():
            if len(shifted.by_slot) > 1 and each.hits < shifted.threshold * each.count:
                yield f"With an unseen value at position {slot}, it agrees on {each.hits} of {each.count} rows."
        for output, each in (shifted.failing_outputs or {}).items():
            yield f"Where an unseen value makes it say {output}, it agrees on {each.hits} of {each.count} rows."
    missing = [shift for shift in ("unseen values", "other lengths") if shift not in shifted.by_shift]
    if missing:
        yield f"The program was not tried on {' or '.join(missing)}: the lab could make no such rows."


def of_replacement(evidence: Evidence) -> Iterator[str]:
    if evidence.replacement is None:
        return
    reasons = [*short_of_circuit(evidence), *replacement_check(evidence.replacement).faults]
    if reasons:
        yield f"The circuit is not explained: {'; '.join(reasons)}."


def of_padding(evidence: CircuitEvidence, circuit: Sequence[Site]) -> Iterator[str]:
    if evidence.padding:
        names = listed(evidence.padding, 12)
        yield f"The circuit is as faithful without {len(evidence.padding)} of its {len(circuit)} members: {names}."
    elif evidence.padding is None and evidence.has_gap:
        yield "The circuit is too large to be searched for padding."


def of_earlier_attempts(
    earlier: Sequence[VerificationEntry], program: Program, grade: str, evidence: Evidence
) -> Iterator[str]:
    if evidence.circuit.measured_in:
        yield (
            f"The circuit was not measured again: its checks are those of {evidence.circuit.measured_in}, on that "
            "attempt's rows. With repeat, new rows are added to them."
        )
    for part, attempts in evidence.pooled_with.items():
        yield f"The same {part} was tried in {', '.join(attempts)}, so its checks count those rows too."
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
    if is_inconclusive(evidence, thresholds):
        yield (
            f"This is inconclusive. Only {evidence.rows} held-out rows were used, and fewer than {MIN_VERDICT_ROWS} "
            "can neither verify nor fail. Raise the argument rows, or add rows to the dataset."
        )
    prior = evidence.circuit.empty_prefers
    if prior >= MAX_EMPTY_CIRCUIT_RATE and evidence.circuit.has_gap:
        behavior = checks(evidence, thresholds).behavior
        already = f"The empty circuit already prefers the answer on {prior:.2f} of rows."
        if behavior.passed or (behavior.value or 0) < thresholds.behavior:
            yield f"{already} The circuit adds to that."
        else:
            yield (
                f"The model does the task, but no circuit can be tested on these rows. {already} A mean is taken over "
                "the rows of one template or length, so it keeps an answer that they share. Mix the answers in each."
            )
    if not evidence.circuit.has_gap:
        yield "Ablating all components of these kinds does not hurt the behavior, so they do not explain it."
    other = evidence.circuit.summary.other_ablation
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


def of_family(investigation: Investigation, dataset: Dataset) -> Iterator[str]:
    for entry in investigation.entries(ExperimentEntry):
        if entry.primitive == FamilyRecord.PRIMITIVE and f"families/{dataset.origin}" in (entry.files or ()):
            yield (
                f"The rows were grown by substituting words ({entry.id}), and kept if the model was confident. Their "
                "answers are the model's own, so it does the task by construction. Other wordings were not tried."
            )
            yield from dict(entry.summary).get("left_out", ())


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
    if agreement.unaddressed:
        yield f"{agreement.unaddressed} rows lack a position that the hypothesis names, and count as misses."
