"""What a circuit does alone, what the model does without it, and what random sets of its size do.

share(x) = (x - empty) / (model - empty), where `empty` is the metric with all of the circuit's kinds ablated.
"""

import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Variant
from glassbox.core.schema import Json
from glassbox.core.sites import Site
from glassbox.core.stats import Estimate
from glassbox.lab.ablations import Ablation, Mode, ablated_positions, require_ablation
from glassbox.lab.behavior import Behavior, behavior
from glassbox.lab.bench import Bench
from glassbox.lab.controls import matched_sets

CONTROLS = 19
"""The fewest with which a p-value can reach 0.05."""

MODEL, EMPTY, ALONE, ABLATED = range(4)
_MOST_MEMBERS = 64


@dataclass(frozen=True)
class CircuitEvidence:
    shown: Behavior
    """Its variants are MODEL, EMPTY, ALONE and ABLATED."""
    served: str
    alone: Estimate | None = None
    """None where the model and the empty circuit do the same, so that there is nothing to take a share of."""
    ablated: Estimate | None = None
    controls: Sequence[float] = ()
    """Each random set's share alone."""
    controls_ablated: Sequence[float] = ()
    """For directions, also the share that is left when each random one is projected out."""
    members: dict[str, Estimate] | None = None
    """The share that the circuit alone loses without each member."""
    by_template: dict[str, Json] | None = None
    other_mode: Json | None = None


def circuit_evidence(bench: Bench, circuit: Sequence[Site], mode: Mode, generator: random.Random) -> CircuitEvidence:
    clean = bench.clean()
    ablate = Ablation(bench, clean, mode)
    four = _four_variants(ablate, circuit)
    shown = behavior(bench, clean, four, "the circuit")
    empty, gap = shown.metric[EMPTY], shown.metric[MODEL] - shown.metric[EMPTY]
    if gap.mean() <= bench.least_gap():
        return CircuitEvidence(shown, ablate.served)

    sets = matched_sets(bench, circuit, CONTROLS, generator)
    variants = [ablate.around(sites) for sites in sets]
    if any(site.kind == "direction" for site in circuit):
        variants += map(ablate.of, sets)
    controls = stats.ratios(bench.measure(clean, variants, label="random controls") - empty, gap) if sets else []
    members = None
    if len(circuit) <= _MOST_MEMBERS:
        without = bench.measure(clean, *ablate.around_all_but_one(circuit, four[ALONE]), "each member")
        members = dict(zip((s.name for s in circuit), stats.ratios(shown.metric[ALONE] - without, gap), strict=True))
    return CircuitEvidence(
        shown,
        ablate.served,
        alone=stats.ratio(shown.metric[ALONE] - empty, gap),
        ablated=stats.ratio(shown.metric[ABLATED] - empty, gap),
        controls=[control.value for control in controls[: len(sets)]],
        controls_ablated=[control.value for control in controls[len(sets) :]],
        members=members,
        by_template=_by_template(bench, shown, gap),
        other_mode=_other_mode(bench, circuit, "resample" if mode == "mean" else "mean"),
    )


def _four_variants(ablate: Ablation, circuit: Sequence[Site]) -> list[Variant]:
    return [(), ablate.empty(circuit), ablate.around(circuit), ablate.of(circuit)]


def _by_template(bench: Bench, shown: Behavior, gap: Array) -> dict[str, Json]:
    templates = np.array([row.template for row in bench.rows])
    kept = shown.metric[ALONE] - shown.metric[EMPTY]
    return {
        name: {"rows": mine.sum(), "alone": stats.ratio(kept[mine], gap[mine]), "top1": shown.top1[ALONE, mine].mean()}
        for name in dict.fromkeys(templates.tolist())
        if gap[mine := templates == name].mean() > 0
    }


def _other_mode(bench: Bench, circuit: Sequence[Site], mode: Mode) -> Json | None:
    """Shown beside the deciding one, where the rows allow it."""
    bench = replace(bench, notes=[], set_aside=[])
    with suppress(GlassboxError):
        require_ablation(bench, mode, ablated_positions(circuit))
        clean = bench.clean()
        values = bench.measure(clean, _four_variants(Ablation(bench, clean, mode), circuit), label=f"{mode} ablation")
        if (gap := values[MODEL] - values[EMPTY]).mean() > bench.least_gap():
            alone, ablated = stats.ratios(values[ALONE:] - values[EMPTY], gap)
            return {"mode": mode, "rows": len(bench.rows), "alone": alone, "ablated": ablated}
    return None
