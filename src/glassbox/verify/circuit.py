"""Measures a circuit's faithfulness, what the model does without it, and what random sets of its size do.

Each is a share of the behavior: share(x) = (x - empty) / (model - empty). Here `empty` is the metric with every site of
the circuit's kinds ablated. The circuit's faithfulness is the share that it keeps alone.
"""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array, Variant
from glassbox.core.sites import Site, Subspace
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.methods.ablation import Ablation, ablatable
from glassbox.experiments.methods.behavior import Behavior, measure_behavior
from glassbox.experiments.methods.circuits import ablated_positions
from glassbox.experiments.methods.controls import matched_sets
from glassbox.experiments.methods.gaps import least_gap
from glassbox.experiments.methods.padding import find_padding
from glassbox.experiments.running.context import ExperimentContext
from glassbox.records.verification import AblationMode, OtherAblation, TemplateResult, VerificationRecord

CONTROLS = 19
"""This is the fewest random sets with which a p-value can reach 0.05."""

MODEL, EMPTY, ALONE, ABLATED = range(4)
"""These index the four variants: nothing ablated, everything, the circuit's complement, and the circuit."""
_MOST_MEMBERS = 64
_MOST_SCREENED = 512
"""A circuit of up to this many members is screened for padding, on a few rows."""
_SCREENED_PASSES = 2048
_MEMBER_TOKENS = 2**18
"""Leaving out each member runs about this many tokens at most, so long prompts come in fewer rows."""
_MEMBER_FLOPS = 2**44
"""In a large model, it runs fewer tokens still, to stay within this much arithmetic."""
_FEWEST_ROWS_IF_LARGE = 12
_FEWEST_MEMBER_ROWS = 4


@dataclass(frozen=True)
class CircuitEvidence:
    behavior: Behavior
    """Its variants are MODEL, EMPTY, ALONE and ABLATED."""
    served: str
    alone: Estimate | None = None
    """This is None where the model and the empty circuit do the same, so that there is nothing to take a share of."""
    ablated: Estimate | None = None
    controls: Sequence[float] = ()
    """This is each random set's share alone."""
    controls_ablated: Sequence[float] = ()
    """For subspaces, this is the share that is left when each random one is projected out."""
    members: dict[str, Estimate] | None = None
    """This is the share that the circuit alone loses without each member."""
    padding: list[Site] | None = None
    is_mostly_padding: bool = True
    """This is also true where the padding is not known."""
    by_template: dict[str, TemplateResult] = field(default_factory=dict)
    other_ablation: OtherAblation | None = None


def measure_circuit(
    context: ExperimentContext, rows: Rows, circuit: Sequence[Site], mode: AblationMode, generator: random.Random
) -> CircuitEvidence:
    clean = Prompts.clean(rows)
    ablate = Ablation(context, clean, mode)
    variants = _four_variants(ablate, circuit)
    behavior = measure_behavior(context, clean, variants, "the circuit")
    metric = behavior.metric
    gap = metric[MODEL] - metric[EMPTY]
    if gap.mean() <= least_gap(context, rows):
        return CircuitEvidence(behavior, ablate.served)

    random_sets = matched_sets(context, rows, circuit, CONTROLS, generator, by_layer=context.protocol > 1)
    control_variants = [ablate.around(sites) for sites in random_sets]
    if any(isinstance(site, Subspace) for site in circuit):
        control_variants += [ablate.of(sites) for sites in random_sets]
    control_shares = []
    if random_sets:
        values = context.measure(clean, control_variants, label="random controls")
        control_shares = [share.value for share in stats.ratios(values - metric[EMPTY], gap)]

    losses = None
    if len(circuit) <= _MOST_SCREENED:
        count = _rows_for_members(context, rows, len(circuit))
        losses = _losses(context, rows.with_examples(rows.examples[:count]), circuit, mode, gap[:count])

    def loss_with_only(kept: list[Site]) -> float:
        (values,) = context.measure(clean, [ablate.keeping(circuit, kept)], label="padding")
        return float((metric[ALONE] - values).mean() / gap.mean())

    padding = find_padding({site: loss.value for site, loss in losses.items()}, loss_with_only) if losses else None
    return CircuitEvidence(
        behavior,
        ablate.served,
        alone=stats.ratio(metric[ALONE] - metric[EMPTY], gap),
        ablated=stats.ratio(metric[ABLATED] - metric[EMPTY], gap),
        controls=control_shares[: len(random_sets)],
        controls_ablated=control_shares[len(random_sets) :],
        members={site.name: losses[site] for site in circuit} if losses and len(circuit) <= _MOST_MEMBERS else None,
        padding=padding,
        is_mostly_padding=padding is None or 2 * len(padding) > len(circuit),
        by_template=_by_template(rows, behavior, gap),
        other_ablation=_other_ablation(context, rows, circuit, "resample" if mode == "mean" else "mean"),
    )


def pooled_shares(
    own: CircuitEvidence, earlier: Sequence[VerificationRecord]
) -> tuple[Estimate | None, Estimate | None]:
    """Return the circuit's shares alone and ablated, over this attempt's rows and those of the earlier ones."""
    if own.alone is None:
        return None, None
    columns = [own.behavior.metric]
    for rows in (attempt.per_row for attempt in earlier):
        of_attempt = np.array([rows.model, rows.empty, rows.alone, rows.ablated], float)
        columns.append(of_attempt[:, np.isfinite(of_attempt).all(0)])
    metric = np.concatenate(columns, axis=1)
    alone, ablated = stats.ratios(metric[[ALONE, ABLATED]] - metric[EMPTY], metric[MODEL] - metric[EMPTY])
    return alone, ablated


def _rows_for_members(context: ExperimentContext, rows: Rows, members: int) -> int:
    count = len(rows) if members <= _MOST_MEMBERS else _SCREENED_PASSES // members
    if context.protocol == 1:
        return count
    longest = max(len(row.prompt) for row in rows)
    if context.architecture.is_large:
        affordable = _MEMBER_FLOPS // context.architecture.flops_per_token // (members * longest)
        count = min(count, max(_FEWEST_ROWS_IF_LARGE, affordable))
    return min(count, max(_FEWEST_MEMBER_ROWS, _MEMBER_TOKENS // (members * longest)))


def _losses(
    context: ExperimentContext, rows: Rows, circuit: Sequence[Site], mode: AblationMode, gap: Array
) -> dict[Site, Estimate]:
    """Return the share that the circuit alone loses without each member."""
    clean = Prompts.clean(rows)
    ablate = Ablation(context, clean, mode)
    around = ablate.around(circuit)
    left_out, held = ablate.leave_one_out(circuit, around)
    values = context.measure(clean, [() if held else around, *left_out], held, "each member")
    return dict(zip(circuit, stats.ratios(values[0] - values[1:], gap), strict=True))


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
