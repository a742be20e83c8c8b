import random
from dataclasses import replace
from typing import Annotated

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array
from glassbox.core.sites import Site, every_edge
from glassbox.lab import charts
from glassbox.lab.ablations import Ablation
from glassbox.lab.bench import Bench
from glassbox.lab.gradients import GradientParams, Method, estimated_changes
from glassbox.lab.patching import Patching, PatchingParams
from glassbox.lab.primitive import Params, Primitive, Result

_SIZES = [0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0]
_MOST_EDGES = 10**6
_FAITHFUL = 0.15


class EdgeParams(GradientParams, Params):
    method: Method = Field("integrated_gradients", description="plain takes one pass, and ranks less well.")
    sizes: list[Annotated[float, Field(gt=0, le=1)]] = Field(
        _SIZES, min_length=1, max_length=40, description="The circuits to try, as shares of all edges."
    )
    drawn: int = Field(50, ge=1, le=300, description="How many of the strongest edges the graph shows.")


def edge_circuit(bench: Bench, params: EdgeParams) -> Result:
    """Scores every edge in a few passes (EAP-IG, Hanna et al. 2024), on half of the rows: the estimated share lost
    when the edge alone is corrupted. On the other half, tries the strongest edges alone, with all others resampled:
    faithfulness is (circuit - empty) / (model - empty). cmd is the area of |1 - faithfulness| over the sizes (Mueller
    et al. 2025), and the record's circuit lists the smallest of them within 0.15 of 1."""
    edges = _edges(bench)
    bench.require_metric()
    bench.require_pairs([None])
    scoring, testing = _halves(bench)
    patching = Patching(scoring, PatchingParams(direction="noise"), [None])
    scores = patching.shares(estimated_changes(scoring, patching, edges, params))
    effects = dict(zip((edge.name for edge in edges), scores, strict=True))
    ranked = sorted(edges, key=lambda edge: -abs(effects[edge.name].value))

    sizes = sorted(set(params.sizes))
    counts = [max(1, int(size * len(edges))) for size in sizes]
    kept, gap = _kept(testing, ranked, counts)
    curve: dict[float, stats.Estimate] = dict(zip(counts, stats.ratios(kept, gap), strict=True))
    enough = next((count for count in counts if abs(1 - curve[count].value) <= _FAITHFUL), 0)
    summary = {
        "edges": len(edges),
        "cmd": stats.bootstrap(
            lambda rows: np.trapezoid(np.abs(1 - kept[:, rows].sum(-1) / gap[rows].sum()), sizes), len(gap)
        ),
        "faithfulness": {count: share.value for count, share in curve.items()},
        "circuit_edges": enough or None,
        "scored_on": len(scoring.rows),
        "tested_on": len(testing.rows),
    }
    graph = charts.graph(
        "The strongest edges", patching.axis, {e: effects[e.name].value for e in ranked[: params.drawn]}
    )
    line = charts.lines("Faithfulness on other rows", "edges kept", "faithfulness", {"circuit": curve}, log_x=True)
    details = {"circuit": [edge.name for edge in ranked[:enough]], "curve": curve}
    scored = {row.row for row in scoring.rows}
    per_row = {"scored": [row.row in scored for row in bench.rows]}
    return Result(summary, charts.panels("Edge circuit", graph, line), effects, per_row, details)


def _edges(bench: Bench) -> list[Site]:
    architecture = bench.architecture
    if reason := architecture.withdrawn.get("q") or architecture.withdrawn.get("mlp_in"):
        raise GlassboxError("unsupported", f"This model's edges are not offered: {reason}. Use attribution_patching.")
    if 1.5 * sum(layer.heads for layer in architecture.layers) ** 2 > _MOST_EDGES:
        raise GlassboxError(
            "unsupported", f"This model has over {_MOST_EDGES:,} edges. Use path_patching among chosen heads."
        )
    if any(layer.recurrent for layer in architecture.layers):
        bench.notes.append("Linear-attention heads send, but have no edges of their own: they read the whole stream.")
    return every_edge(architecture)


def _halves(bench: Bench) -> tuple[Bench, Bench]:
    """Rows with one prompt stay together, so the ranking is never tried on a prompt that it came from."""
    prompts = list(dict.fromkeys(row.prompt for row in bench.rows))
    if len(prompts) < 2:
        raise GlassboxError("bad_dataset", "Edges are scored on some prompts and tried on others. Add rows.")
    first = set(random.Random(0).sample(prompts, len(prompts) // 2))
    scoring, testing = ([row for row in bench.rows if (row.prompt in first) == side] for side in (True, False))
    return replace(bench, rows=scoring), replace(bench, rows=testing)


def _kept(bench: Bench, ranked: list[Site], counts: list[int]) -> tuple[Array, Array]:
    """What each circuit keeps above the empty one, `[circuit, row]`, and what the model does."""
    clean = bench.clean()
    ablate = Ablation(bench, clean, "resample")
    variants = [(), ablate.empty(ranked[:1]), *(ablate.around(ranked[:count]) for count in counts)]
    values = bench.measure(clean, variants, label="faithfulness")
    bench.require_gap(values[0] - values[1], "the whole model and the empty circuit")
    return values[2:] - values[1], values[0] - values[1]


PRIMITIVE = Primitive(edge_circuit, EdgeParams, needs=("gradients", "edits", "head inputs"), example={})
