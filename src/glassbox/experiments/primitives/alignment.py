"""The `alignment` primitive: searches for the sites and subspace that carry a program's step, and saves the best.

Subspaces come from a difference of means or from distributed alignment search (DAS).
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.estimate import Estimate
from glassbox.core.schema import Json
from glassbox.core.site_names import ARTIFACT_NAME
from glassbox.core.sites import ResidualStream, Site, component, position_name
from glassbox.core.thresholds import Thresholds
from glassbox.execution.artifact_files import as_safetensors, digest_of_tensors, direction_path
from glassbox.execution.artifacts import Artifact
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import at_positions, resolve_sites
from glassbox.execution.sweeps import require_sweep_size
from glassbox.experiments import charts
from glassbox.experiments.primitive import Positions, Primitive, Result, Sites
from glassbox.experiments.program_params import EXAMPLE_PROGRAM, ModelParams, program_on
from glassbox.methods.activations import axes_of, site_vectors
from glassbox.methods.screening import screen
from glassbox.programs.alignment import RANKS, Alignment, Candidate, find_in_layers, find_subspace
from glassbox.programs.carriers import Carriers, find_carriers
from glassbox.programs.informativeness import determining_slot
from glassbox.programs.interchange import design_interchange
from glassbox.programs.lookups import fitted_lookup
from glassbox.programs.pair_patching import PairTest
from glassbox.programs.pairs import PairFinder
from glassbox.programs.source import Program
from glassbox.records.charts import Chart, Panels
from glassbox.records.primitives import Axis, SavedLookup

_SWEPT_PAIRS = 32
_SCREENED_PAIRS = 8
_MATTERS = 0.5
"""A site is searched if patching it whole changes the model's output on this share of pairs."""
_MAX_SEARCHED = 32
_WEAK_EFFECT = 0.05
"""A screen drops a group that moves the model by less than this share of what the strongest layer does."""


class AlignmentParams(ModelParams):
    step: str = Field(description="The step to look for.")
    sites: Sites = Field("resid", description="Sites or groups. Subspaces are sought in resid, attn and mlps.")
    positions: Positions = Field(
        None, description="Take each site at each of these. By default, the residual stream is swept over positions."
    )
    name: str | None = Field(
        None,
        pattern=f"^{ARTIFACT_NAME}$",
        description='Saves the subspace as resid6:NAME and, if one token determines the step, lookup("NAME", token).',
    )
    das: bool = Field(True, description="Also train a subspace, where the backend has gradients.")
    rank: int | None = Field(
        None, ge=1, le=64, description="Train this rank alone, which is faster than 1, 2, 4 and 8."
    )
    together: bool = Field(
        False,
        description="Seek the set of these sites that carries the step, as summary.carriers. For the residual stream "
        "at one position, that is a subspace in each of a run of layers.",
    )
    screen: bool = Field(
        False,
        description="Patch whole layers first, and then only the sites of those that matter. For many heads.",
    )


def alignment(context: ExperimentContext, rows: Rows, params: AlignmentParams) -> Result:
    """Finds where a step is encoded.

    A site's effect is its interchange intervention accuracy when patched whole, on pairs whose output should change.
    Where that patch changes the model's output on half of the pairs, it searches for the lowest-rank subspace, by
    difference of means and by DAS (Geiger et al. 2023). accuracy is the lower of its held-out accuracies on pairs that
    should and should not change. shuffled is the same search with shuffled labels. found is true if accuracy passes,
    shuffled fails, and the program matches the model. With together, it finds the earliest set of heads or MLPs, or the
    shortest run of layers, that carries the step jointly.
    """
    if params.name:
        context.artifacts.require_new(params.name)
    sites = _swept_sites(context, rows, params)
    require_sweep_size(len(sites), rows)
    in_layers = params.together and all(isinstance(site, ResidualStream) for site in sites)
    if in_layers and len({site.position for site in sites}) > 1:
        raise GlassboxError(
            "bad_site", 'With together, take the residual stream at one position, as positions: ["end"].'
        )
    with program_on(context, rows, params, {params.step: [site.name for site in sites]}) as (runner, rows):
        variable = runner.model.variables[params.step]
        rows = rows.having(variable.positions)
        finder = PairFinder(context, rows, runner, variable, random.Random(0))
        planned = design_interchange(finder)
        if planned.untestable:
            raise GlassboxError(
                "bad_program", f"'{params.step}' cannot be tested: {planned.untestable}. Name another step."
            )
        swept = random.Random(0).sample(planned.changing, min(len(planned.changing), _SWEPT_PAIRS))
        test = PairTest(context, rows, swept, variable.positions)
        offered = len(sites)
        if params.screen:
            few = PairTest(context, rows, swept[:_SCREENED_PAIRS], variable.positions)
            sites = screen(
                sites, lambda groups: few.at(groups, "groups").moved, lambda most: _WEAK_EFFECT * most
            ).survivors
        outcomes = test.at([[site] for site in sites], "alignment")
        effects = {site.name: stats.proportion(follows) for site, follows in zip(sites, outcomes.follows, strict=True)}

        carriers = None
        if params.together and not in_layers:
            moved = outcomes.moved @ test.signs
            carriers = find_carriers(finder, planned.pairs, dict(zip(sites, moved.tolist(), strict=True)))
        searched = _worth_searching(sites, outcomes.output_changed.mean(1), variable.at_every_position)
        trains = params.das and "gradients" in context.backend.offers
        ranks = RANKS if params.rank is None else [params.rank]
        found = None
        if searched and in_layers:
            found = find_in_layers(finder, planned.pairs, sorted(searched, key=lambda site: site.layer))
        elif searched and not params.together:
            found = find_subspace(finder, planned.pairs, searched, ranks if trains else ())
        agreement = stats.proportion(finder.program_agrees(finder.bases))

    whole_site = max(effects, key=lambda name: effects[name].value)
    result = Result(
        rows,
        summary={"pairs": len(swept), "best_whole_site": whole_site, "agreement": agreement, "found": False},
        chart=charts.by_site(f"Where {params.step} lives", "interchange accuracy", sites, effects),
        effects=effects,
        notes=["No subspace was found: none of these sites can hold one and matters, or the rows are too few."],
        spent=sorted(finder.made - rows.dataset.keys(rows)) or None,
    )
    if params.together and not in_layers:
        result = _with_carriers(result, carriers, agreement)
    elif found:
        result = _with_subspace(result, finder, found, params, agreement, trains)
    if len(sites) < offered:
        note = f"{offered - len(sites)} of {offered} sites were patched only in groups, which hardly moved the model."
        result = replace(result, notes=[*result.notes, note])
    return result


def _with_carriers(sweep: Result, carriers: Carriers | None, agreement: Estimate) -> Result:
    if carriers is None:
        return replace(sweep, notes=["None of these sites moves the model towards the step's other value."])
    thresholds = Thresholds()
    is_found = agreement.value >= thresholds.behavior and carriers.accuracy.value >= thresholds.mechanism
    summary = {"found": is_found, "carriers": [site.name for site in carriers.sites], "accuracy": carriers.accuracy}
    note = "The set was chosen on the pairs that measure it, so its accuracy is a little high. interchange tests it."
    return replace(sweep, summary={**sweep.summary, **summary}, notes=[note])


def _swept_sites(context: ExperimentContext, rows: Rows, params: AlignmentParams) -> list[Site]:
    at_every_position = params.step in Program(params.predict).token_steps
    by_position = params.positions is None and params.sites in ("resid", ["resid"]) and not at_every_position
    sites = at_positions(resolve_sites(context, params.sites), "each" if by_position else params.positions, rows)
    if at_every_position and len({site.position for site in sites}) > 1:
        raise GlassboxError("bad_site", f"'{params.step}' has a value at every position. Sweep one position, or none.")
    return sites


def _worth_searching(sites: Sequence[Site], output_changed: Sequence[float], at_every_position: bool) -> list[Site]:
    shares = {
        site: share
        for site, share in zip(sites, output_changed, strict=True)
        if site.is_residual_vector and share >= _MATTERS and (at_every_position or site.position is not None)
    }
    strongest = sorted(shares, key=lambda site: -shares[site])[:_MAX_SEARCHED]
    return [site for site in shares if site in strongest]


def _with_subspace(
    sweep: Result, finder: PairFinder, found: Alignment, params: AlignmentParams, agreement: Estimate, trains: bool
) -> Result:
    best, thresholds = found.best, Thresholds()
    doubts = {
        "The model does not do what the program says, so no subspace can carry its step.": (
            agreement.value < thresholds.behavior
        ),
        "The best subspace falls short of verification's threshold.": best.accuracy.value < thresholds.mechanism,
        "The search also succeeds with shuffled labels, so its success means nothing.": (
            found.shuffled.value >= thresholds.mechanism
        ),
    }
    notes = [doubt for doubt, applies in doubts.items() if applies]
    is_found = not notes
    if params.das and not trains and not params.together:
        notes.append("This backend has no gradients, so only the difference of means was tried.")

    saved = [_saved_as(site, params.name) for site in best.bases]
    lookup = _lookup(finder, best) if params.name else None
    summary = {
        **sweep.summary,
        "found": is_found,
        **({"carriers": saved} if params.together else {"site": saved[0]}),
        "method": best.method,
        "rank": len(best.basis),
        "accuracy": best.accuracy,
        "shuffled": found.shuffled,
        "held_out": found.held_out,
        "held_out_pairs": (best.changed.count, best.unchanged.count),
        "lookup": lookup is not None,
    }
    details: Json = {
        "lookup": lookup,
        "difference_of_means": {each.site.name: each.accuracy for each in found.by_site},
        "outputs": [
            {"base": pair.base.example.row, "source": pair.source.example.row, "said": finder.runner.piece(said)}
            for pair, said in found.outputs
        ],
        "ranks": {_label(each): each.accuracy for each in found.tried},
    }
    files = {}
    if params.name:
        data = _as_file(best, finder.context.backend.stamp.fingerprint)
        details["axes"] = _axes(finder, best)
        files[direction_path(params.name)] = data
        details["subspace"] = digest_of_tensors(data)
    if lookup and lookup.misread:
        notes.append(f"The lookup gives the wrong value for {listed(map(repr, lookup.misread))}.")
    return replace(sweep, summary=summary, chart=_chart(sweep.chart, found), details=details, notes=notes, files=files)


def _axes(finder: PairFinder, best: Candidate) -> list[Axis] | None:
    """Describe each axis of the subspace by its top tokens. Return None if the site has no position."""
    if best.site.position is None:
        return None
    prompts, variable = finder.prompts(finder.bases), finder.variable
    (values,) = site_vectors(finder.context, prompts, [best.site])
    upto = prompts.up_to(best.site.position)
    of_step = [base.values[variable.name] for base in finder.bases]
    if variable.at_every_position:
        of_step = [value[len(ids) - 1] for value, ids in zip(of_step, upto, strict=True)]
    return axes_of(finder.context, best.site, best.basis, values, upto, [str(value)[:60] for value in of_step])


def _as_file(best: Candidate, fingerprint: str) -> bytes:
    """Each site's control is a random subspace of the same rank."""
    generator = np.random.default_rng(0)
    vectors = {site.point: basis for site, basis in best.bases.items()}
    controls = {point: np.linalg.qr(generator.normal(size=basis.T.shape)).Q.T for point, basis in vectors.items()}
    return as_safetensors(vectors, controls, fingerprint)


def _saved_as(site: Site, name: str | None) -> str:
    suffix = "" if site.position is None else f"@{position_name(site.position)}"
    return f"{component(site.point).name}:{name}{suffix}" if name else site.name


def _label(candidate: Candidate) -> str:
    layers = f", in {len(candidate.bases)} layers" if len(candidate.bases) > 1 else ""
    return f"{candidate.method}, rank {len(candidate.basis)}{layers}"


def _chart(sweep: Chart, found: Alignment) -> Chart:
    estimates = {_label(each): each.accuracy for each in found.tried} | {"shuffled labels": found.shuffled}
    ranks = charts.bars(f"Subspaces of {found.best.site.name}", "held-out interchange accuracy", estimates)
    assert not isinstance(sweep, Panels)
    return charts.panels("Alignment", sweep, ranks)


def _lookup(finder: PairFinder, best: Candidate) -> SavedLookup | None:
    """Fit a lookup, if the token at the subspace's position alone gives the step a simple value."""
    slot, position = determining_slot(finder), best.site.position
    if slot is None or position is None:
        return None
    tokens_of = defaultdict(set)
    for base in finder.bases:
        value, index = base.values[finder.variable.name], slot[base.example.row]
        if base.example.index(position) != index or not isinstance(value, str | int | float):
            return None
        tokens_of[value].add(base.example.prompt[index])
    opening = finder.bases[0].example.prompt[0]
    return fitted_lookup(finder.context, opening, tokens_of, {site.point: basis for site, basis in best.bases.items()})


PRIMITIVE = Primitive(
    alignment,
    AlignmentParams,
    needs=("interventions", "activations"),
    example={"predict": EXAMPLE_PROGRAM, "step": "slot", "sites": ["resid1"], "positions": ["end"], "das": False},
    saves=lambda params: Artifact("direction", params["name"]) if params.get("name") else None,
    spends_prompts=True,
    on_other_model=lambda params: params | {"name": None},
)
