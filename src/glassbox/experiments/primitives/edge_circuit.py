"""Finds a circuit of edges by edge attribution patching, and measures its faithfulness on other rows."""

import random
from typing import Annotated

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.architecture import Architecture
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array
from glassbox.core.sites import Edge, Site, every_component, every_edge
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.attribution import GradientParams, Method, estimated_changes
from glassbox.experiments.patching import Patching, PatchingParams
from glassbox.experiments.primitive import Params, Primitive, Result
from glassbox.methods.ablation import Ablation
from glassbox.methods.rounding import check_gap

_SIZES = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0]
_ALL_HEADS = 816
"""Above this many heads, the graph has over a million edges, so weak heads are dropped first."""
_NARROWED = 256
_FAITHFUL_WITHIN = 0.15


class EdgeParams(GradientParams, Params):
    method: Method = Field("integrated_gradients", description="plain takes one pass, and ranks less well.")
    sizes: list[Annotated[float, Field(gt=0, le=1)]] = Field(
        _SIZES, min_length=1, max_length=40, description="The circuits to try, as shares of the scored edges."
    )
    heads: int | None = Field(
        None,
        ge=1,
        le=_ALL_HEADS,
        description=f"Take edges only among this many heads, those of the largest estimated effect. The others are "
        f"resampled in every circuit. By default all, or {_NARROWED} in a model of over {_ALL_HEADS}.",
    )
    drawn: int = Field(50, ge=1, le=300, description="How many of the strongest edges the graph shows.")


def edge_circuit(context: ExperimentContext, rows: Rows, params: EdgeParams) -> Result:
    """Scores every edge by edge attribution patching (EAP-IG, Hanna et al. 2024) on half of the rows, as the estimated
    share lost when that edge alone is corrupted.

    On the other half, it keeps the strongest edges and resamples all others: faithfulness is (circuit - empty) / (model
    - empty). cmd is the area of |1 - faithfulness| over circuit sizes (Mueller et al. 2025). The record's circuit is
    the smallest one within 0.15 of 1.
    """
    _require_edges(context.architecture)
    rows = rows.scorable().paired([None])
    scoring, testing = _halves(rows)
    patching = Patching(context, scoring, PatchingParams(direction="noise"), [None])
    left_out = _weak_heads(context, patching, params)
    edges = every_edge(context.architecture, left_out)
    scores = patching.shares(estimated_changes(context, patching, edges, params))
    effects = dict(zip((edge.name for edge in edges), scores, strict=True))
    ranked = sorted(edges, key=lambda edge: -abs(effects[edge.name].value))

    sizes = sorted(set(params.sizes))
    counts = [max(1, int(size * len(edges))) for size in sizes]
    kept, gap = _above_empty(context, testing, ranked, counts, left_out)
    notes = patching.notes() + check_gap(context, testing, gap, "the whole model and the empty circuit")
    if left_out:
        notes.append(
            f"The {len(left_out):,} weakest heads have no edges here, and are resampled in every circuit. So the "
            "sizes are shares of the other edges, and there is no cmd."
        )
    if any(layer.recurrent for layer in context.architecture.layers):
        notes.append(
            "Linear-attention heads send, but have no edges of their own: they read the whole residual stream."
        )
    curve: dict[float, Estimate] = dict(zip(counts, stats.ratios(kept, gap), strict=True))
    enough = next((count for count in counts if abs(1 - curve[count].value) <= _FAITHFUL_WITHIN), 0)

    def circuit_model_distance(sample: Array) -> float:
        faithfulness = kept[:, sample].sum(-1) / gap[sample].sum()
        return float(np.trapezoid(np.abs(1 - faithfulness), sizes))

    drawn = {edge: effects[edge.name].value for edge in ranked[: params.drawn]}
    scored = {row.row for row in scoring}
    return Result(
        rows,
        summary={
            "edges": len(edges),
            "cmd": None if left_out else stats.bootstrap(circuit_model_distance, len(gap)),
            "faithfulness": {count: share.value for count, share in curve.items()},
            "circuit_edges": enough or None,
            "scored_on": len(scoring),
            "tested_on": len(testing),
        },
        chart=charts.panels(
            "Edge circuit",
            charts.graph("The strongest edges", patching.axis, drawn),
            charts.lines("Faithfulness on other rows", "edges kept", "faithfulness", {"circuit": curve}, log_x=True),
        ),
        effects=effects,
        per_row={"scored": [row.row in scored for row in rows]},
        details={"circuit": [edge.name for edge in ranked[:enough]], "curve": curve},
        notes=notes,
    )


def _require_edges(architecture: Architecture) -> None:
    reason = architecture.withdrawn.get("q") or architecture.withdrawn.get("mlp_in")
    if reason:
        raise GlassboxError("unsupported", f"This model's edges are not offered: {reason}. Use attribution_patching.")


def _weak_heads(context: ExperimentContext, patching: Patching, params: EdgeParams) -> list[Site]:
    """Narrow from heads to edges, since the edges grow with the square of the heads."""
    heads = every_component(context.architecture, "head")
    count = params.heads or (len(heads) if len(heads) <= _ALL_HEADS else _NARROWED)
    if count >= len(heads):
        return []
    sizes = np.abs(estimated_changes(context, patching, heads, params)).mean(1)
    return [heads[index] for index in np.argsort(-sizes, kind="stable")[count:]]


def _halves(rows: Rows) -> tuple[Rows, Rows]:
    """Split the rows by prompt, so that the ranking is never tried on a prompt that it came from."""
    prompts = list(dict.fromkeys(row.prompt for row in rows))
    if len(prompts) < 2:
        raise GlassboxError("bad_dataset", "Edges are scored on some prompts and tried on others. Add rows.")
    first = set(random.Random(0).sample(prompts, len(prompts) // 2))
    scoring = rows.with_examples(row for row in rows if row.prompt in first)
    testing = rows.with_examples(row for row in rows if row.prompt not in first)
    return scoring, testing


def _above_empty(
    context: ExperimentContext, rows: Rows, ranked: list[Edge], counts: list[int], left_out: list[Site]
) -> tuple[Array, Array]:
    """Return the metric above the empty circuit's: of each circuit as `[circuit, row]`, and of the whole model."""
    clean = Prompts.clean(rows)
    ablate = Ablation(context, clean, "resample")
    beside = ablate.of(left_out)
    variants = [(), *(beside + ablate.of(ranked[count:]) for count in (0, *counts))]
    model, empty, *circuits = context.measure(clean, variants, label="faithfulness")
    return np.array(circuits) - empty, model - empty


PRIMITIVE = Primitive(edge_circuit, EdgeParams, needs=("gradients", "interventions", "head inputs"), example={})
