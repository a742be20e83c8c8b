"""Writes an attempt's record: the verdict, all the numbers behind it, and its scope."""

from collections.abc import Sequence
from dataclasses import asdict

from glassbox.core import stats
from glassbox.core.sites import Site
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.programs.source import Program
from glassbox.experiments.running.context import ModelContext
from glassbox.records.entries import VerificationEntry
from glassbox.records.verification import CircuitSummary, VerificationPerRow, VerificationRecord, WorstTemplate
from glassbox.verify import caveats
from glassbox.verify.circuit import ABLATED, ALONE, EMPTY, MODEL, CircuitEvidence
from glassbox.verify.hypothesis import Hypothesis
from glassbox.verify.mechanism import overall_status
from glassbox.verify.verdict import Evidence, checks, verdict


def record_of(
    model: ModelContext,
    held_out: Rows,
    rows: Rows,
    hypothesis: Hypothesis,
    program: Program,
    circuit: Sequence[Site],
    evidence: Evidence,
    earlier: Sequence[VerificationEntry],
) -> VerificationRecord:
    """Return the record. All of `held_out` counts as spent, though only `rows` could be used."""
    stamp = model.backend.stamp
    thresholds = hypothesis.thresholds
    return VerificationRecord(
        attempt=len(earlier) + 1,
        verdict=verdict(evidence, thresholds),
        mechanism=overall_status(evidence.variables, thresholds.mechanism),
        checks=checks(evidence, thresholds),
        caveats=[
            *caveats.of_mechanism(evidence, program, thresholds),
            *caveats.of_earlier_attempts(earlier, program, stamp.grade),
            *caveats.of_measurement(evidence, rows.dataset, thresholds),
            *caveats.of_what_was_left_on(circuit, model.backend.architecture),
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
        examples=list(rows),
        spent=[list(prompt) for prompt in sorted(rows.dataset.keys(held_out))],
        # The hypothesis
        predict=program.source,
        program=program.identity(),
        circuit=[site.name for site in circuit],
        named=[end for site in circuit for end in site.name.split("->")],
        ablation=hypothesis.ablation,
        thresholds=thresholds,
        # The measurements
        variables={variable.name: variable.result(thresholds.mechanism) for variable in evidence.variables},
        refuted={variable.name: variable.claim for variable in evidence.variables if variable.is_refuted},
        evidence=_circuit_summary(evidence.circuit),
        members=evidence.circuit.members,
        templates=evidence.circuit.by_template,
        controls=list(evidence.circuit.controls),
        controls_ablated=list(evidence.circuit.controls_ablated),
        served=evidence.circuit.served,
        per_row=_per_row(rows, evidence),
    )


def _circuit_summary(circuit: CircuitEvidence) -> CircuitSummary:
    behavior, templates = circuit.behavior, circuit.by_template
    worst = max(templates, key=lambda name: abs(templates[name].alone.value - 1), default=None)
    return CircuitSummary(
        model=stats.mean(behavior.metric[MODEL]),
        empty=stats.mean(behavior.metric[EMPTY]),
        alone=stats.mean(behavior.metric[ALONE]),
        ablated=stats.mean(behavior.metric[ABLATED]),
        model_top1=stats.proportion(behavior.top1[MODEL]),
        circuit_top1=stats.proportion(behavior.top1[ALONE]),
        circuit_kl=stats.mean(behavior.kl[ALONE]),
        other_ablation=circuit.other_ablation,
        worst_template=None if worst is None else WorstTemplate(template=worst, **dict(templates[worst])),
    )


def _per_row(rows: Rows, evidence: Evidence) -> VerificationPerRow:
    agreement, metric = evidence.agreement, evidence.circuit.behavior.metric
    return VerificationPerRow(
        row=[row.row for row in rows],
        text=[row.text for row in rows],
        said=agreement.said,
        predicted=[list(output) if isinstance(output, tuple) else output for output in agreement.predicted],
        agrees=agreement.hits,
        model=metric[MODEL].tolist(),
        empty=metric[EMPTY].tolist(),
        alone=metric[ALONE].tolist(),
        ablated=metric[ABLATED].tolist(),
    )
