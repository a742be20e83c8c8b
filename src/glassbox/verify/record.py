"""Writes an attempt's record: the verdict, all the numbers behind it, and its scope."""

from collections.abc import Sequence
from dataclasses import asdict

from glassbox.core.notes import coded, codes_of
from glassbox.core.sites import Site
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.programs.causal_model import CausalModel
from glassbox.records.base import PROTOCOL
from glassbox.records.entries import VerificationEntry
from glassbox.records.verification import (
    CausalModelRecord,
    SelectorRecord,
    StepCount,
    StepRecord,
    VerificationPerRow,
    VerificationRecord,
)
from glassbox.verify import caveats
from glassbox.verify.advice import next_step
from glassbox.verify.checks import checks
from glassbox.verify.circuit import ABLATED, ALONE, EMPTY, MODEL
from glassbox.verify.evidence import Evidence, Hypothesis
from glassbox.verify.held_out import HeldOut
from glassbox.verify.mechanism import overall_status
from glassbox.verify.verdict import explains, verdict


def record_of(
    context: ExperimentContext,
    held_out: HeldOut,
    hypothesis: Hypothesis,
    causal_model: CausalModel,
    circuit: Sequence[Site],
    evidence: Evidence,
    earlier: Sequence[VerificationEntry],
) -> VerificationRecord:
    """Return the record. Every row of the looks that were taken counts as spent, whether or not it could be used."""
    rows = held_out.taken[-1]
    model, program = context.model, causal_model.program
    stamp = model.backend.stamp
    thresholds = hypothesis.thresholds
    outcome, checked = verdict(evidence, thresholds), checks(evidence, thresholds)
    level = explains(evidence, checked, outcome)
    compiled = _causal_model(causal_model, evidence, thresholds.mechanism)
    confirmed = sum(step.status == "confirmed" for step in compiled.steps.values())
    used = {row.row for row in rows}
    controls = evidence.circuit.controls
    return VerificationRecord(
        attempt=len(earlier) + 1,
        protocol=PROTOCOL,
        note_codes=codes_of(model.backend.notes),
        verdict=outcome,
        explains=level,
        next=next_step(evidence, checked, thresholds, outcome, level),
        steps=StepCount(confirmed=confirmed, total=len(compiled.steps)),
        mechanism=overall_status(evidence.steps, thresholds.mechanism),
        checks=checked,
        caveats=[
            *coded(model.backend.notes),
            *caveats.of_mechanism(evidence, thresholds),
            *caveats.of_shifted_rows(evidence, checked),
            *caveats.of_replacement(evidence, checked),
            *caveats.of_earlier_attempts(earlier, program, stamp.grade, evidence),
            *caveats.of_measurement(evidence, checked, rows.dataset, thresholds),
            *caveats.of_padding(evidence.circuit, circuit),
            *caveats.of_what_was_left_on(circuit, model.backend.architecture),
            *caveats.of_family(model.investigation, rows.dataset),
            *caveats.of_data(rows.dataset, evidence.agreement),
            *rows.notes,
        ],
        # The weights
        model=model.alias,
        provenance=model.investigation.model(model.alias).provenance,
        **asdict(stamp),
        # The rows
        dataset=rows.dataset.name,
        corruption=rows.corruption,
        metric=rows.metric,
        rows=len(rows),
        set_aside=rows.set_aside,
        examples=[row for row in held_out.spent if row.row in used],
        looks=list(map(len, held_out.taken)),
        spent=[list(prompt) for prompt in sorted(rows.dataset.keys(held_out.spent) | evidence.made)],
        # The hypothesis
        predict=program.source,
        program=program.identity(),
        circuit=[site.name for site in circuit],
        named=[end for site in circuit for end in site.name.split("->")],
        ablation=hypothesis.ablation,
        thresholds=thresholds,
        ignores=hypothesis.ignores,
        details=hypothesis.details,
        causal_model=compiled,
        # The measurements
        variables={step.name: step.result(thresholds.mechanism) for step in evidence.steps if step.variable.sites},
        refuted={step.name: step.claim for step in evidence.steps if step.is_refuted},
        shifted=evidence.shifted.result() if evidence.shifted else None,
        replacement=evidence.replacement,
        pooled_with=dict(evidence.pooled_with) or None,
        padding=evidence.circuit.padding,
        evidence=evidence.circuit.summary,
        circuit_measured_in=evidence.circuit.measured_in,
        members=evidence.circuit.members,
        templates=evidence.circuit.by_template,
        controls=list(controls.shares),
        controls_ablated=list(controls.ablated),
        control_rows=list(controls.rows),
        served=evidence.circuit.served,
        per_row=_per_row(rows, evidence),
    )


def _causal_model(model: CausalModel, evidence: Evidence, threshold: float) -> CausalModelRecord:
    steps = {
        step.name: StepRecord(
            parents=list(step.variable.parents),
            at_every_position=step.variable.at_every_position,
            sites=[site.name for site in step.variable.sites],
            status=step.judge(threshold).status,
        )
        for step in evidence.steps
    }
    selectors = {
        name: SelectorRecord(heads=[head.name for head in selector.heads], reads=selector.reads)
        for name, selector in model.selectors.items()
    }
    return CausalModelRecord(steps=steps, output_parents=list(model.output_parents), selectors=selectors)


def _per_row(rows: Rows, evidence: Evidence) -> VerificationPerRow:
    agreement = evidence.agreement

    def column(variant: int) -> list[float | None]:
        by_row = dict(zip(evidence.circuit.rows, evidence.circuit.metric[variant].tolist(), strict=False))
        return [by_row.get(row.row) for row in rows]

    return VerificationPerRow(
        row=[row.row for row in rows],
        text=[row.text for row in rows],
        said=agreement.said,
        predicted=[output.dump() if output else None for output in agreement.predicted],
        agrees=agreement.hits,
        is_clear=agreement.is_clear,
        model=column(MODEL),
        empty=column(EMPTY),
        alone=column(ALONE),
        ablated=column(ABLATED),
    )
