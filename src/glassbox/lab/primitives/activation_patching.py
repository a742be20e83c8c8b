from collections import defaultdict
from dataclasses import replace

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.architecture import Point
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Edit
from glassbox.core.sites import Feature, Site
from glassbox.lab import charts
from glassbox.lab.activations import in_chunks, require_readable
from glassbox.lab.bench import Bench
from glassbox.lab.patching import Patching, SweepParams
from glassbox.lab.primitive import Primitive, Result


class ExactParams(SweepParams):
    donor: str | None = Field(
        None, description="Patch from another model instead, on the clean prompts: its alias, or first."
    )
    together: bool = Field(False, description="Patch all the sites at once, as one effect called together.")


def activation_patching(bench: Bench, params: ExactParams) -> Result:
    """Exact: each site alone gets its activation from the row's other prompt (Vig et al. 2020). The effect is
    (patched - corrupt) / (clean - corrupt), on means; when noising, (clean - patched) / (clean - corrupt).
    Positive: the site carries what favours the answer. With a donor, it is (patched - own) / (donor - own)."""
    sites = params.chosen(bench)
    bench.require_sweep(len(sites))
    if params.donor:
        return _between_models(bench, params, params.donor, sites)
    patching = Patching(bench, params, [site.position for site in sites])
    variants = [patching.editor.of(sites)] if params.together else [patching.editor.of([site]) for site in sites]
    sites = [replace(sites[0], name="together")] if params.together else sites
    return patching.result("Activation patching", sites, patching.changes(variants, "patching"))


def _between_models(bench: Bench, params: ExactParams, alias: str, sites: list[Site]) -> Result:
    unused = params.model_fields_set & {"direction", "held", "held_mode", "corruption", "together"}
    if unused := unused | {bench.metric_name} & {"kl"}:
        raise GlassboxError("bad_argument", f"With a donor, {min(unused)} does not apply. Leave it out.")
    require_readable(sites)
    bench.require_metric()
    bench.require_positions(site.position for site in sites)
    assert bench.others
    donor, clean = replace(bench, backend=bench.others.backend(alias)), bench.clean()
    bench.notes += [f"{alias} is quantized, so this is screening."] * (donor.backend.stamp.grade != "full")
    (own,), (theirs,) = bench.measure(clean), donor.measure(clean)
    bench.require_gap(theirs - own, "the two models")
    by_point: dict[Point, list[Site]] = defaultdict(list)
    for site in sites:
        by_point[site.point].append(site)
    changes: dict[str, Array] = {}
    longest = max(map(len, clean.sequences))
    for point, members in by_point.items():
        source = np.zeros((len(clean.sequences), longest, bench.architecture.numbers(point, longest)), np.float32)
        for rows, found in in_chunks(donor, clean.sequences, [point]):
            source[rows, : found[point].shape[1]] = found[point].reshape(*found[point].shape[:2], -1)
        variants = [(_narrowed(bench, Edit(point, source, s.units, clean.where(s.position)), s),) for s in members]
        changes.update(
            zip((s.name for s in members), bench.measure(clean, variants, label="patching") - own, strict=True)
        )
    effects = dict(zip(changes, stats.ratios(np.array(list(changes.values())), theirs - own), strict=True))
    axis = f"share of the way to {alias}"
    summary = {"own": stats.mean(own), "donor": stats.mean(theirs), "effect": axis}
    summary["donor_fingerprint"] = donor.backend.stamp.fingerprint
    chart = charts.by_site(f"Patching from {alias}", axis, sites, effects)
    return Result(summary, chart, effects, {"own": own, "donor": theirs, "change": changes})


def _narrowed(bench: Bench, edit: Edit, site: Site) -> Edit:
    if isinstance(site.part, Feature):
        return replace(edit, features=bench.saved.sae(site.part.sae).part([site.part.index or 0]))
    return replace(edit, basis=bench.saved.axes(site)) if site.kind == "direction" else edit


PRIMITIVE = Primitive(activation_patching, ExactParams, needs=("edits",), example={"sites": "heads"})
