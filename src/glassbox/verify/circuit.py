"""Measures a circuit's faithfulness, what the model does without it, and what random sets of its size do.

Each is a share of the behavior: share(x) = (x - empty) / (model - empty). Here `empty` is the metric with every site of
the circuit's kinds ablated. The circuit's faithfulness is the share that it keeps alone.
"""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array, Variant
from glassbox.core.sites import Site
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.methods.ablation import Ablation, ablatable
from glassbox.experiments.methods.behavior import Behavior, measure_behavior
from glassbox.experiments.methods.circuits import ablated_positions
from glassbox.experiments.methods.controls import matched_sets
from glassbox.experiments.methods.gaps import least_gap
from glassbox.experiments.methods.padding import find_padding
from glassbox.experiments.running.context import ExperimentContext
from glassbox.records.verification import (
    AblationMode,
    CircuitSummary,
    OtherAblation,
    TemplateResult,
    VerificationRecord,
    WorstTemplate,
)
from glassbox.verify.controls import CONTROLS, Controls, measure_controls
from glassbox.verify.members import MOST_MEMBERS, member_losses

MODEL, EMPTY, ALONE, ABLATED = range(4)
"""These index the four variants: nothing ablated, everything, the circuit's complement, and the circuit."""
_SAMPLED_ROWS = 32
"""What describes a circuit, and is no check of it, is measured on half of the rows, but at least this many."""


@dataclass(frozen=True)
class CircuitEvidence:
    metric: Array
    """This is `[variant, row]`. Its variants are MODEL, EMPTY, ALONE and ABLATED."""
    prefers: Estimate
    """The model prefers the answer on this share of rows."""
    empty_prefers: float
    summary: CircuitSummary
    served: str
    has_gap: bool = False
    """Without one, the model and the empty circuit do the same, so that there is nothing to take a share of."""
    controls: Controls = field(default_factory=Controls)
    members: dict[str, Estimate] | None = None
    """This is the share that the circuit alone loses without each member."""
    padding: list[str] | None = None
    size: int = 0
    by_template: dict[str, TemplateResult] = field(default_factory=dict)
    measured_in: str | None = None
    """If all this is taken over from an earlier attempt, this is its id."""

    @property
    def is_mostly_padding(self) -> bool:
        """This is also true where the padding is not known."""
        return self.padding is None or 2 * len(self.padding) > self.size

    @classmethod
    def of_attempt(cls, attempt: VerificationRecord) -> "CircuitEvidence":
        checks = attempt.checks
        rows, ahead = attempt.control_rows or (), checks.control.sets_ahead or 0
        return cls(
            metric=_metric_of(attempt),
            prefers=Estimate(checks.behavior.value or 0, checks.behavior.interval),
            empty_prefers=checks.behavior.empty,
            summary=attempt.evidence,
            served=attempt.served,
            has_gap=checks.alone.value is not None,
            controls=Controls(attempt.controls, attempt.controls_ablated, rows, ahead),
            members=attempt.members,
            padding=attempt.padding,
            size=len(attempt.circuit),
            by_template=attempt.templates,
            measured_in=attempt.id,
        )


def measure_circuit(
    context: ExperimentContext, rows: Rows, circuit: Sequence[Site], mode: AblationMode, generator: random.Random
) -> CircuitEvidence:
    clean = Prompts.clean(rows)
    ablate = Ablation(context, clean, mode)
    behavior = measure_behavior(context, clean, _four_variants(ablate, circuit), "the circuit")
    metric = behavior.metric
    gap = metric[MODEL] - metric[EMPTY]
    evidence = CircuitEvidence(
        metric,
        prefers=stats.proportion(behavior.prefers[MODEL]),
        empty_prefers=float(behavior.prefers[EMPTY].mean()),
        summary=_summary(behavior, {}, None),
        served=ablate.served,
    )
    if gap.mean() <= least_gap(context, rows):
        return evidence

    random_sets = matched_sets(context, rows, circuit, CONTROLS, generator, by_layer=True)
    order = generator.sample(range(len(rows)), len(rows))
    controls = measure_controls(context, clean, ablate, circuit, random_sets, metric, order)
    sample = order[: max(_SAMPLED_ROWS, len(rows) // 2)]
    losses = member_losses(context, clean, ablate, circuit, gap, sample)

    def loss_with_only(kept: list[Site]) -> float:
        (values,) = context.measure(clean, [ablate.keeping(circuit, kept)], label="padding")
        return float((metric[ALONE] - values).mean() / gap.mean())

    padding = find_padding({site: loss.value for site, loss in losses.items()}, loss_with_only) if losses else None
    by_template = _by_template(rows, behavior, gap)
    if mode == "mean":  # Only resampling gets fewer rows, since those would change a mean.
        rows = rows.with_examples(rows[index] for index in sorted(sample))
    other_ablation = _other_ablation(context, rows, circuit, "resample" if mode == "mean" else "mean")
    return replace(
        evidence,
        summary=_summary(behavior, by_template, other_ablation),
        has_gap=True,
        controls=controls,
        members={site.name: losses[site] for site in circuit} if losses and len(circuit) <= MOST_MEMBERS else None,
        padding=None if padding is None else [site.name for site in padding],
        size=len(circuit),
        by_template=by_template,
    )


def _summary(behavior: Behavior, templates: dict[str, TemplateResult], other: OtherAblation | None) -> CircuitSummary:
    worst = max(templates, key=lambda name: abs(templates[name].alone.value - 1), default=None)
    return CircuitSummary(
        model=stats.mean(behavior.metric[MODEL]),
        empty=stats.mean(behavior.metric[EMPTY]),
        alone=stats.mean(behavior.metric[ALONE]),
        ablated=stats.mean(behavior.metric[ABLATED]),
        model_top1=stats.proportion(behavior.top1[MODEL]),
        circuit_top1=stats.proportion(behavior.top1[ALONE]),
        circuit_kl=stats.mean(behavior.kl[ALONE]),
        other_ablation=other,
        worst_template=None if worst is None else WorstTemplate(template=worst, **dict(templates[worst])),
    )


def _metric_of(attempt: VerificationRecord) -> Array:
    """Return the four variants' metric, on the rows on which an attempt measured its circuit."""
    rows = attempt.per_row
    metric = np.array([rows.model, rows.empty, rows.alone, rows.ablated], float)
    return metric[:, np.isfinite(metric).all(0)]


def pooled_shares(
    own: CircuitEvidence, earlier: Sequence[VerificationRecord]
) -> tuple[Estimate | None, Estimate | None]:
    """Return the circuit's shares alone and ablated, over this attempt's rows and those of the earlier ones."""
    if not own.has_gap:
        return None, None
    others = [_metric_of(attempt) for attempt in earlier if attempt.id != own.measured_in]
    metric = np.concatenate([own.metric, *others], axis=1)
    alone, ablated = stats.ratios(metric[[ALONE, ABLATED]] - metric[EMPTY], metric[MODEL] - metric[EMPTY])
    return alone, ablated


def _four_variants(ablate: Ablation, circuit: Sequence[Site]) -> list[Variant]:
    return [(), ablate.empty(circuit), ablate.around(circuit), ablate.of(circuit)]


def _by_template(rows: Rows, behavior: Behavior, gap: Array) -> dict[str, TemplateResult]:
    templates = np.array([row.template for row in rows])
    kept = behavior.metric[ALONE] - behavior.metric[EMPTY]
    results = {}
    for template in dict.fromkeys(row.template for row in rows):
        of_template = templates == template
        if gap[of_template].mean() > 0:
            results[template] = TemplateResult(
                rows=int(of_template.sum()),
                alone=stats.ratio(kept[of_template], gap[of_template]),
                top1=float(behavior.top1[ALONE, of_template].mean()),
            )
    return results


def _other_ablation(
    context: ExperimentContext, rows: Rows, circuit: Sequence[Site], mode: AblationMode
) -> OtherAblation | None:
    """Measure the circuit under the kind of ablation that does not decide, where the rows allow it."""
    with suppress(GlassboxError):
        rows = ablatable(rows, mode, ablated_positions(circuit))
        clean = Prompts.clean(rows)
        variants = _four_variants(Ablation(context, clean, mode), circuit)
        values = context.measure(clean, variants, label=f"{mode} ablation")
        gap = values[MODEL] - values[EMPTY]
        if gap.mean() > least_gap(context, rows):
            alone, ablated = stats.ratios(values[[ALONE, ABLATED]] - values[EMPTY], gap)
            return OtherAblation(mode=mode, rows=len(rows), alone=alone, ablated=ablated)
    return None
