"""Writes the caveats that limit a verdict. They are shown with the verdict wherever it appears."""

from collections import Counter
from collections.abc import Iterator, Sequence

from glassbox.core.architecture import Architecture
from glassbox.core.errors import listed
from glassbox.core.sites import COMPONENT_CLASSES, Edge, SaeFeature, Site, Subspace, component
from glassbox.core.thresholds import MAX_EMPTY_CIRCUIT_RATE, MIN_VERDICT_ROWS, Thresholds
from glassbox.data.dataset import ANSWERED_WRONGLY, Dataset
from glassbox.data.sources import INLINE
from glassbox.methods.circuits import PARTS_AND_WHOLES, circuit_kinds
from glassbox.notebook.investigation import Investigation
from glassbox.programs.source import Program
from glassbox.records.entries import ExperimentEntry, VerificationEntry
from glassbox.records.one_prompt import FamilyRecord
from glassbox.records.verification import Checks
from glassbox.verify.agreement import Agreement
from glassbox.verify.checks import is_faithful
from glassbox.verify.circuit import CircuitEvidence
from glassbox.verify.evidence import Evidence
from glassbox.verify.verdict import has_too_few_rows, short_of_circuit

_USUAL_SHIFTS = (
    "unseen values",
    "other lengths",
    "openings",
    "rewordings",
    "decoys before the cue",
    "decoys after the cue",
)


def of_mechanism(evidence: Evidence, thresholds: Thresholds) -> Iterator[str]:
    unaligned = [step.name for step in evidence.steps if not (step.variable.sites or step.refuted_in)]
    if not evidence.has_mechanism:
        yield "The mechanism is untested: no step of the program was aligned with sites."
    elif unaligned:
        yield f"These steps were not aligned with sites, so they are untested: {', '.join(unaligned)}."
    for step in (step for step in evidence.steps if step.name not in unaligned):
        judged = step.judge(thresholds.mechanism)
        if judged.status != "confirmed":
            yield f"Step {step.name} is {judged.status}: {judged.reason}."
        elif idle := step.evidence.idle:
            yield f"Step {step.name} is carried as well without {listed((site.name for site in idle), 12)}."
    for name in evidence.tables:
        yield (
            f"The lookup {name!r} is memorised: each entry is the model's own output in one fixed prompt. "
            "Agreement shows that the rest of a prompt does not matter, and not how the model stores the entries."
        )
    if evidence.from_the_cue is not None:
        yield "The program reads features from the model. How the model computes those is not explained."
    if evidence.reads_label:
        yield "The program is given each row's label, so it does not say how the model gets that from the tokens."


def of_shifted_rows(evidence: Evidence, checked: Checks) -> Iterator[str]:
    shifted = evidence.shifted
    if shifted is None or checked.shifted is None:
        return
    if shifted.worst and checked.shifted.outcome != "passed":
        tally = shifted.tally(shifted.worst)
        judged = (
            "Shifted rows are inconclusive" if checked.shifted.inconclusive else "The program fails on shifted rows"
        )
        yield f"{judged}: it agrees with the model on {tally.hits} of {tally.count} with {shifted.worst}."
    made = Counter(row.shift for row in shifted.rows)
    abstained = Counter(row.shift for row in shifted.rows if not row.predicted)
    if abstained:
        counts = ", ".join(f"{count} of {made[shift]} with {shift}" for shift, count in abstained.items())
        yield f"Some shifted rows are outside the program's scope, since it abstains: {counts}."
    missing = [shift for shift in _USUAL_SHIFTS if not any(part.startswith(shift) for part in shifted.parts)]
    if missing:
        yield f"The program was not tried on {', '.join(missing)}: the lab could make no such rows."
    untested = {part: shifted.tally(part) for part in shifted.branches if not shifted.is_judged(part)}
    if untested:
        counts = ", ".join(f"{tally.hits} of {tally.count} with {part}" for part, tally in untested.items())
        yield f"Some branches of the program ran on too few natural prompts to be judged. It agrees on {counts}."


def of_replacement(evidence: Evidence, checked: Checks) -> Iterator[str]:
    if checked.replacement and (reason := next(short_of_circuit(evidence, checked), None)):
        yield f"The circuit is not explained. {reason}"


def of_padding(evidence: CircuitEvidence, circuit: Sequence[Site]) -> Iterator[str]:
    if evidence.padding:
        names = listed(evidence.padding, 12)
        yield f"The circuit is as faithful without {len(evidence.padding)} of its {len(circuit)} members: {names}."


def of_earlier_attempts(
    earlier: Sequence[VerificationEntry], program: Program, grade: str, evidence: Evidence
) -> Iterator[str]:
    if evidence.circuit.measured_in:
        yield (
            f"The circuit was not measured again: its checks are those of {evidence.circuit.measured_in}, on that "
            "attempt's rows. With repeat, new rows are added to them."
        )
    for part, attempts in evidence.pooled_with.items():
        what = "A program with the same outputs on held-out rows" if part == "program" else f"The same {part}"
        yield f"{what} was tried in {', '.join(attempts)}, so those rows are counted too."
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


def of_measurement(evidence: Evidence, checked: Checks, dataset: Dataset, thresholds: Thresholds) -> Iterator[str]:
    if has_too_few_rows(evidence, thresholds):
        yield (
            f"This is inconclusive. Only {evidence.rows} held-out rows were used, and fewer than {MIN_VERDICT_ROWS} "
            "can neither verify nor fail. Raise the argument rows, or add rows to the dataset."
        )
    elif in_doubt := [name for name in checked.failed() if checked.by_name()[name].inconclusive]:
        yield f"On {evidence.rows} held-out rows, these checks are inconclusive: {', '.join(in_doubt)}."
    prior = evidence.circuit.empty_prefers
    if prior >= MAX_EMPTY_CIRCUIT_RATE and evidence.circuit.has_gap:
        behavior = checked.behavior
        already = f"The empty circuit already prefers the answer on {prior:.2f} of rows."
        if behavior.outcome != "FAILED" or (behavior.value or 0) < thresholds.behavior:
            yield f"{already} The circuit adds to that."
        else:
            yield (
                f"The model does the task, but no circuit can be tested on these rows. {already} A mean keeps an "
                "answer that all its prompts share. Give the rows corrupt prompts, or add rows with other answers."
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
                "answers are the model's own, so it does the task by construction."
            )
            summary = dict(entry.summary)
            if repeated := summary.get("with_openings"):
                yield (
                    f"{repeated} of the {summary['grown']} rows repeat another prompt behind an unrelated sentence, so "
                    "a held-out row may differ from a working row only in that sentence."
                )
            yield from summary.get("left_out", ())


def of_data(dataset: Dataset, agreement: Agreement) -> Iterator[str]:
    if dataset.origin == INLINE:
        yield "The rows were given inline, so whoever wrote the program may have read the held-out ones."
    if wrong := sum(row.reason == ANSWERED_WRONGLY for row in dataset.set_aside):
        yield (
            f"{wrong} of the {len(dataset.rows)} rows were not investigated, because the model with which the dataset "
            "was built gets them wrong."
        )
    if dataset.spec.split_by:
        groups = " and ".join(dataset.spec.split_by)
        yield f"The split is by {groups}: no working row of this dataset shares one with a held-out row."
    if unclear := agreement.is_clear.count(False):
        yield f"Agreement leaves out {unclear} of {len(agreement.hits)} rows, where the model is nearly undecided."
    if agreement.best_constant >= Thresholds().agreement:
        yield f"A trivial rule solves this data: a constant guess scores {agreement.best_constant:.2f}."
    position, score = agreement.best_copy
    if score >= Thresholds().agreement:
        yield f"A trivial rule solves this data: copying position {position} scores {score:.2f}."
    if agreement.failures:
        count, first = len(agreement.failures), agreement.failures[0]
        yield f"predict abstained or failed on {count} rows, which count as misses; first on {first}."
    if agreement.unaddressed:
        yield f"{agreement.unaddressed} rows lack a position that the hypothesis names, and count as misses."
