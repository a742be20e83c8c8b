"""Activation patching: patches each site from the row's other prompt, or from another model."""

from dataclasses import replace

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.architecture import HookPoint
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Intervention
from glassbox.core.sites import Site
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import kind_of
from glassbox.execution.sweeps import require_sweep_size
from glassbox.experiments import charts
from glassbox.experiments.patching import Patching, SweepParams
from glassbox.experiments.primitive import Primitive, Result
from glassbox.methods.activations import require_readable
from glassbox.methods.rounding import Tolerance, check_gap, rounding_noise


class ActivationPatchingParams(SweepParams):
    donor: str | None = Field(
        None, description="Patch from another model instead, on the clean prompts: its alias, or first."
    )
    together: bool = Field(False, description="Patch all the sites at once, as one effect called together.")
    tolerance: Tolerance = 0


def activation_patching(context: ExperimentContext, rows: Rows, params: ActivationPatchingParams) -> Result:
    """Patches each site alone with its activation on the row's other prompt, exactly (Vig et al. 2020). The effect is
    (patched - corrupt) / (clean - corrupt), on means; when noising, (clean - patched) / (clean - corrupt). It is
    positive where the site carries what favours the answer. With a donor, it is (patched - own) / (donor - own).
    The reply also has each site's patched metric.
    """
    sites = params.swept_sites(context, rows)
    require_sweep_size(len(sites), rows)
    if params.donor:
        return _between_models(context, rows, params, params.donor, sites)
    patching = Patching(context, rows, params, [site.position for site in sites], params.tolerance)
    if params.together:
        variants = [patching.patcher.of(sites)]
        sites = [replace(sites[0], name="together")]
    else:
        variants = [patching.patcher.of([site]) for site in sites]
    return patching.result("Activation patching", sites, patching.changes(variants, "patching"))


def _between_models(
    context: ExperimentContext, rows: Rows, params: ActivationPatchingParams, alias: str, sites: list[Site]
) -> Result:
    unusable = params.model_fields_set & {"direction", "held", "held_mode", "corruption", "together", "normalize"}
    if params.tolerance:
        unusable.add("tolerance")
    if rows.metric == "kl":
        unusable.add("kl")
    if unusable:
        raise GlassboxError("bad_argument", f"With a donor, {min(unusable)} does not apply. Leave it out.")
    require_readable(sites)
    rows = rows.scorable().having(site.position for site in sites)
    clean = Prompts.clean(rows)
    donor = context.on_model(alias, rows.dataset)
    (base_values,) = context.measure(clean)
    (donor_values,) = donor.measure(clean)
    gap = donor_values - base_values
    notes = [] if donor.backend.stamp.grade == "full" else [f"{alias} is quantized, so this is screening."]
    notes += check_gap(context, rows, gap, "the two models")

    changes: dict[str, Array] = {}
    for point in dict.fromkeys(site.point for site in sites):
        source = _activations_of(donor, clean, point)
        at_point = [site for site in sites if site.point == point]
        variants = []
        for site in at_point:
            whole = Intervention(point, source, site.units, clean.mask(site.position))
            variants.append((kind_of(site)(context).restrict(whole, site),))
        patched = context.measure(clean, variants, label="patching")
        changes.update(zip((site.name for site in at_point), patched - base_values, strict=True))

    effects = dict(zip(changes, stats.ratios(np.array(list(changes.values())), gap), strict=True))
    axis = f"share of the way to {alias}"
    return Result(
        rows,
        summary={
            "own": stats.mean(base_values),
            "donor": stats.mean(donor_values),
            "effect": axis,
            "donor_fingerprint": donor.backend.stamp.fingerprint,
        },
        chart=charts.by_site(f"Patching from {alias}", axis, sites, effects),
        effects=effects,
        patched={name: float((base_values + change).mean()) for name, change in changes.items()},
        per_row={"own": base_values, "donor": donor_values, "change": changes},
        notes=notes,
        noise=rounding_noise(context, rows, gap),
    )


def _activations_of(donor: ExperimentContext, prompts: Prompts, point: HookPoint) -> Array:
    """Return a model's activations as a constant source, `[row, pos, d]`."""
    width = donor.architecture.numbers_per_token(point, prompts.longest)
    source = np.zeros((len(prompts.sequences), prompts.longest, width), np.float32)
    for chunk, activations in donor.activations(prompts.sequences, [point]):
        value = activations[point]
        source[chunk, : value.shape[1]] = value.reshape(*value.shape[:2], -1)
    return source


PRIMITIVE = Primitive(
    activation_patching, ActivationPatchingParams, needs=("interventions",), example={"sites": "heads"}
)
