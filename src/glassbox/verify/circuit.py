"""Measures a circuit's faithfulness (sufficiency), the model without it (necessity), and random control circuits.

Each is a normalized metric: share(x) = (x - empty) / (model - empty), where `empty` is the metric with every site of
the circuit's kinds ablated. Faithfulness is the share when only the circuit's complement is ablated.
"""

import random
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array, Variant
from glassbox.core.sites import Site
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.methods.ablation import Ablation, ablatable
from glassbox.methods.circuits import ablated_positions, find_redundant, is_undecided, matched_sets
from glassbox.methods.model_output import Behavior, measure_behavior
from glassbox.methods.rounding import minimum_gap
from glassbox.records.verification import (
    AblationMode,
    CircuitSummary,
    OtherAblation,
    TemplateResult,
    VerificationRecord,
    WorstTemplate,
)
from glassbox.verify.controls import CONTROLS, Controls, Round, measure_controls, rounds

MODEL, EMPTY, ALONE, ABLATED = range(4)
"""These index the four variants: nothing ablated, everything, the circuit's complement, and the circuit."""
_SAMPLED_ROWS = 32
"""Descriptive measurements, which decide no check, use half of the rows but at least this many."""


@dataclass(frozen=True)
class CircuitEvidence:
    metric: Array
    """Shaped `[variant, row]`. Its variants are MODEL, EMPTY, ALONE and ABLATED."""
    prefers: Estimate
    """The model prefers the answer on this share of rows."""
    empty_prefers: float
    summary: CircuitSummary
    served: str
    has_gap: bool = False
    """Whether the model beats the empty circuit. If not, no share is defined."""
    controls: Controls = field(default_factory=Controls)
    members: dict[str, Estimate] | None = None
    """The share that the circuit alone loses without each member."""
    padding: list[str] | None = None
    size: int = 0
    by_template: dict[str, TemplateResult] = field(default_factory=dict)
    measured_in: str | None = None
    """The id of the earlier attempt from which these measurements were reused, if any."""

    @property
    def is_mostly_redundant(self) -> bool:
        """Whether most members are redundant, or that was not measured."""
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
    if gap.mean() <= minimum_gap(context, rows):
        return evidence

    random_sets = matched_sets(context, rows, circuit, CONTROLS, generator, by_layer=True)
    order = generator.sample(range(len(rows)), len(rows))
    controls = measure_controls(context, clean, ablate, circuit, random_sets, metric, order)
    sample = order[: max(_SAMPLED_ROWS, len(rows) // 2)]
    losses = member_losses(context, clean, ablate, circuit, gap, sample)

    def loss_with_only(kept: list[Site]) -> float:
        (values,) = context.measure(clean, [ablate.keeping(circuit, kept)], label="padding")
        return float((metric[ALONE] - values).mean() / gap.mean())

    padding = find_redundant({site: loss.value for site, loss in losses.items()}, loss_with_only) if losses else None
    by_template = _by_template(rows, behavior, gap)
    if mode == "mean":  # Only resampling gets fewer rows, since those would change a mean.
        rows = rows.with_examples(rows[index] for index in sorted(sample))
    other_ablation = _other_ablation(context, rows, circuit, "resample" if mode == "mean" else "mean")
    return replace(
        evidence,
        summary=_summary(behavior, by_template, other_ablation),
        has_gap=True,
        controls=controls,
        members={site.name: losses[site] for site in circuit} if losses and len(circuit) <= MAX_MEMBERS else None,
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
    """Measure the circuit under the other kind of ablation, for information, if the rows allow it."""
    with suppress(GlassboxError):
        rows = ablatable(rows, mode, ablated_positions(circuit))
        clean = Prompts.clean(rows)
        variants = _four_variants(Ablation(context, clean, mode), circuit)
        values = context.measure(clean, variants, label=f"{mode} ablation")
        gap = values[MODEL] - values[EMPTY]
        if gap.mean() > minimum_gap(context, rows):
            alone, ablated = stats.ratios(values[[ALONE, ABLATED]] - values[EMPTY], gap)
            return OtherAblation(mode=mode, rows=len(rows), alone=alone, ablated=ablated)
    return None


_FIRST_MEMBER_ROWS = 16
MAX_MEMBERS = 64
"""A record lists the losses of up to this many members."""
_MAX_SCREENED = 512
"""A circuit of up to this many members is screened for redundant ones, on a few rows."""
_SCREENED_PASSES = 2048
_MEMBER_TOKENS = 2**18
"""Leaving out each member runs about this many tokens at most, so long prompts come in fewer rows."""
_MEMBER_FLOPS = 2**44
"""In a large model, it runs fewer tokens still, to stay within this much arithmetic."""
_MIN_ROWS_IF_LARGE = 12
_MIN_MEMBER_ROWS = 4


def member_losses(
    context: ExperimentContext,
    clean: Prompts,
    ablate: Ablation,
    circuit: Sequence[Site],
    gap: Array,
    sample: Sequence[int],
) -> dict[Site, Estimate] | None:
    """Measure on the first rows of a sample, or return None if the circuit is too large."""
    if len(circuit) > _MAX_SCREENED:
        return None
    rows = clean.rows
    count = _rows_for_members(context, rows, len(circuit))
    return _losses(context, clean, ablate, circuit, gap, rounds(sample[:count], _FIRST_MEMBER_ROWS))


def _rows_for_members(context: ExperimentContext, rows: Rows, members: int) -> int:
    count = len(rows) if members <= MAX_MEMBERS else _SCREENED_PASSES // members
    longest = max(len(row.prompt) for row in rows)
    if context.architecture.is_large:
        affordable = _MEMBER_FLOPS // context.architecture.flops_per_token // (members * longest)
        count = min(count, max(_MIN_ROWS_IF_LARGE, affordable))
    return min(count, max(_MIN_MEMBER_ROWS, _MEMBER_TOKENS // (members * longest)))


def _losses(
    context: ExperimentContext,
    clean: Prompts,
    ablate: Ablation,
    circuit: Sequence[Site],
    gap: Array,
    in_rounds: Iterable[Round],
) -> dict[Site, Estimate]:
    """Return the faithfulness lost without each member.

    A member gets more rows only while its confidence interval leaves open whether it is redundant.
    """
    around = ablate.around(circuit)
    left_out, held = ablate.leave_one_out(circuit, around)
    lost = np.zeros((len(circuit), len(gap)))
    losses: dict[Site, Estimate] = {}
    undecided = np.arange(len(circuit))
    for new, so_far in in_rounds:
        members = [circuit[index] for index in undecided.tolist()]
        variants = [() if held else around, *(left_out[index] for index in undecided.tolist())]
        values = context.measure(clean, variants, held, "each member", only=new)
        lost[np.ix_(undecided, new)] = values[0] - values[1:]
        losses.update(zip(members, stats.ratios(lost[np.ix_(undecided, so_far)], gap[so_far]), strict=True))
        undecided = undecided[[is_undecided(losses[member]) for member in members]]
        if not len(undecided):
            break
    return losses
