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
from glassbox.core.sequential import Outcome, combined, decide, gather
from glassbox.core.sites import Site
from glassbox.core.stats import Ratio, Tally
from glassbox.core.thresholds import Thresholds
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
from glassbox.verify.controls import MAX_SETS, Controls, Round, measure_controls, rounds

MODEL, EMPTY, ALONE, ABLATED = range(4)
"""These index the four variants: nothing ablated, everything, the circuit's complement, and the circuit."""
_SAMPLED_ROWS = 32
"""Descriptive measurements, which decide no check, use half of the rows but at least this many."""


@dataclass(frozen=True)
class CircuitEvidence:
    metric: Array
    """Shaped `[variant, row]`. Its variants are MODEL, EMPTY, ALONE and ABLATED."""
    prefers: Tally
    """On how many rows the model prefers the answer."""
    empty_prefers: float
    summary: CircuitSummary
    served: str
    has_gap: bool = False
    """Whether the model beats the empty circuit. If not, no share is defined."""
    earlier: Sequence[Array] = ()
    """The metric in earlier attempts at the same circuit, whose rows are pooled with these."""
    rows: Sequence[int] = ()
    """The numbers of the rows on which this attempt measured it."""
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

    @property
    def shares(self) -> tuple[Ratio, Ratio]:
        """Return the circuit's shares alone and ablated, which have no rows if there is no gap."""
        if not self.has_gap:
            return Ratio(), Ratio()
        metric = np.concatenate([self.metric, *self.earlier], axis=1)
        alone, ablated = (
            Ratio.of(metric[each] - metric[EMPTY], metric[MODEL] - metric[EMPTY]) for each in (ALONE, ABLATED)
        )
        return alone, ablated

    def outcomes(self, thresholds: Thresholds) -> tuple[Outcome, Outcome, Outcome]:
        """Test whether the model does the task, the circuit's faithfulness, and what is left without it."""
        behavior, (alone, ablated) = decide(self.prefers, thresholds.behavior), self.shares
        if not self.has_gap:
            return behavior, "failed", "failed"
        return behavior, decide(alone, thresholds.alone, thresholds.alone_max), decide(ablated, high=thresholds.ablated)

    @classmethod
    def of_attempt(cls, attempt: VerificationRecord, others: Sequence[VerificationRecord]) -> "CircuitEvidence":
        checks, metric = attempt.checks, _metric_of(attempt)
        rows, ahead = attempt.control_rows or (), checks.control.sets_ahead or 0
        return cls(
            metric=metric,
            prefers=Tally(round((checks.behavior.value or 0) * metric.shape[1]), metric.shape[1]),
            empty_prefers=checks.behavior.empty,
            summary=attempt.evidence,
            served=attempt.served,
            has_gap=checks.alone.value is not None,
            earlier=[_metric_of(other) for other in others if other.id != attempt.id],
            controls=Controls(attempt.controls, attempt.controls_ablated, rows, ahead, checks.control.looks),
            members=attempt.members,
            padding=attempt.padding,
            size=len(attempt.circuit),
            by_template=attempt.templates,
            measured_in=attempt.id,
        )


@dataclass(frozen=True)
class CircuitTest:
    """The settings of a circuit's test."""

    mode: AblationMode
    thresholds: Thresholds
    earlier: Sequence[VerificationRecord]
    seed: str
    needs_padding: bool
    details: bool


def measure_circuit(
    context: ExperimentContext, looks: Iterable[Rows], circuit: Sequence[Site], test: CircuitTest
) -> CircuitEvidence:
    """Measure the four variants on more rows while a check of them is in doubt, and then the rest on those rows."""

    def look(rows: Rows) -> tuple[CircuitEvidence, Prompts, Ablation, Behavior]:
        clean = Prompts.clean(rows)
        ablate = Ablation(context, clean, test.mode)
        behavior = measure_behavior(context, clean, _four_variants(ablate, circuit), "the circuit")
        evidence = CircuitEvidence(
            behavior.metric,
            prefers=Tally.of(behavior.prefers[MODEL]),
            empty_prefers=float(behavior.prefers[EMPTY].mean()),
            summary=_summary(behavior, {}, None),
            served=ablate.served,
            has_gap=bool((behavior.metric[MODEL] - behavior.metric[EMPTY]).mean() > minimum_gap(context, rows)),
            earlier=list(map(_metric_of, test.earlier)),
            rows=[row.row for row in rows],
        )
        return evidence, clean, ablate, behavior

    evidence, clean, ablate, behavior = gather(
        looks, look, lambda found: combined(found[0].outcomes(test.thresholds)) == "inconclusive"
    )
    if not evidence.has_gap:
        return evidence

    rows, metric, generator = clean.rows, evidence.metric, random.Random(test.seed)
    gap = metric[MODEL] - metric[EMPTY]
    random_sets = matched_sets(context, rows, circuit, MAX_SETS, generator, by_layer=True)
    order = generator.sample(range(len(rows)), len(rows))
    controls = measure_controls(context, clean, ablate, circuit, random_sets, metric, order, test.thresholds.control)
    sample = order[: max(_SAMPLED_ROWS, len(rows) // 2)]
    needs_members = test.details or test.needs_padding or not random_sets
    losses = member_losses(context, clean, ablate, circuit, gap, sample) if needs_members else None

    def loss_with_only(kept: list[Site]) -> float:
        (values,) = context.measure(clean, [ablate.keeping(circuit, kept)], label="padding")
        return float((metric[ALONE] - values).mean() / gap.mean())

    padding = find_redundant({site: loss.value for site, loss in losses.items()}, loss_with_only) if losses else None
    by_template = _by_template(rows, behavior, gap)
    if test.mode == "mean":  # Only resampling gets fewer rows, since those would change a mean.
        rows = rows.with_examples(rows[index] for index in sorted(sample))
    other_mode: AblationMode = "resample" if test.mode == "mean" else "mean"
    other_ablation = _other_ablation(context, rows, circuit, other_mode) if test.details else None
    return replace(
        evidence,
        summary=_summary(behavior, by_template, other_ablation),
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
