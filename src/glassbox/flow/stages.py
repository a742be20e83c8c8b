"""Follows the difference between a prompt and its counterfactual from the cue to the logits.

Positions have *roles* that need no template: the cue, the token after it, the last token, and the rest.

1. On half of the pairs, prune the heads and MLPs in each role under resample ablation.
2. Find where each remaining head reads: change the residual stream that enters its layer in one role at a time, and
   see which change gives most of the change in its output.
3. Group the members into stages by their kind, their role, where they read, and the sign of their effect.
4. On the other half, patch each stage from the counterfactual in the whole model, and measure the circuit alone.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from glassbox.core import stats
from glassbox.core.architecture import HookPoint
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Activations, Array, Intervention, Plan, SourceRuns
from glassbox.core.sites import Mlp, Position, Site
from glassbox.core.thresholds import MIN_EFFECT
from glassbox.edits.counterfactuals import MinimalPair
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.methods.pruning import Masks, Node, Pruner, ablating, components_of
from glassbox.records.flow import CUE, FlowRole, FlowStage

_ROLES: dict[Position, FlowRole] = {CUE: "cue", f"{CUE}+1": "after the cue", None: "between", -1: "end"}
_MAX_PRUNED = 32
_TOLERANCE = 0.2


@dataclass(frozen=True)
class Flow:
    stages: list[FlowStage]
    effects: dict[Site, Estimate]
    """The circuit's members, each with the share that the circuit alone loses without it."""
    share: Estimate
    """The circuit's faithfulness under resampling."""
    left: Estimate
    measured_on: int
    """How many pairs did not choose the circuit. With none, the figures are of those that did."""


class _Pairs:
    """Some minimal pairs as prompts, with their counterfactuals as the source and a mask for each role."""

    def __init__(self, rows: Rows, pairs: Sequence[MinimalPair]) -> None:
        examples = (pair.base.model_copy(update={"corrupt": {CUE: pair.counterfactual}}) for pair in pairs)
        paired = Rows(rows.dataset, tuple(examples), CUE, "logit_diff")
        self.prompts = Prompts.clean(paired)
        self.source: SourceRuns = self.prompts.sources_from(Prompts.corrupt(paired), everywhere=True)
        indices = np.arange(self.prompts.longest)
        cue = np.array([np.isin(indices, pair.cue) for pair in pairs])[self.prompts.row_of]
        end = indices >= self.prompts.ends[self.prompts.row_of, None]
        after = np.pad(cue, ((0, 0), (1, 0)))[:, :-1]
        self.masks: Masks = {-1: end, CUE: cue & ~end, f"{CUE}+1": after & ~cue & ~end, None: ~(cue | after | end)}


def follow(context: ExperimentContext, rows: Rows, pairs: Sequence[MinimalPair]) -> Flow:
    count = min(_MAX_PRUNED, (len(pairs) + 1) // 2)
    chosen, tested = _Pairs(rows, pairs[:count]), _Pairs(rows, pairs[count : count + 2 * _MAX_PRUNED] or pairs)
    pruner = Pruner(context, chosen.prompts, chosen.source, chosen.masks)
    pruned = pruner.prune((), _TOLERANCE)
    sources = _sources(context, chosen, [node for node in pruned.nodes if not isinstance(node, Mlp)])

    groups: dict[tuple[Position, FlowRole | None, bool], list[Node]] = defaultdict(list)
    losses = {node: loss.mean() / pruner.gap.mean() for node, loss in pruned.nodes.items()}
    for node in sorted(losses, key=lambda node: -abs(losses[node])):
        source = max(sources[node], key=sources[node].__getitem__) if node in sources else None
        groups[node.position, source, node in sources and losses[node] <= -MIN_EFFECT].append(node)

    every_node = [site.at(position) for site in components_of(context.architecture) for position in tested.masks]
    others = [node for node in every_node if node not in losses]
    sets: list[Sequence[Node]] = [[], every_node, others, list(losses), *groups.values()]
    variants = [ablating(nodes, tested.source, tested.masks) for nodes in sets]
    model, empty, alone, without, *patched = context.measure(tested.prompts, variants, label="the stages")
    gap, stages = model - empty, []
    for ((position, source, _), nodes), metric in zip(groups.items(), patched, strict=True):
        effect = stats.ratio(model - metric, gap)
        stages.append(
            FlowStage(
                sites=[node.stem for node in nodes],
                layers=(min(node.layer for node in nodes), max(node.layer for node in nodes)),
                at=_ROLES[position],
                source=source,
                from_source=fmean(sources[node][source] for node in nodes) if source else None,
                effect=effect,
            )
        )
    order = list(_ROLES.values())
    return Flow(
        sorted(stages, key=lambda stage: (order.index(stage.at), stage.source is None, stage.layers)),
        {site: stats.ratio(loss, pruner.gap) for site, loss in pruned.losses.items()},
        share=stats.ratio(alone - empty, gap),
        left=stats.ratio(without - empty, gap),
        measured_on=len(tested.prompts.rows) if len(pairs) > count else 0,
    )


def _sources(context: ExperimentContext, pairs: _Pairs, heads: Sequence[Node]) -> dict[Node, dict[FlowRole, float]]:
    """Return for each head the share of the change in its output that a change in each role alone gives."""
    sources = {}
    for point in dict.fromkeys(head.point for head in heads):
        stream = HookPoint("resid", point.layer)
        variants = [(Intervention(stream, pairs.source, where=mask),) for mask in (None, *pairs.masks.values())]
        plan = Plan(pairs.prompts.sequences, [Activations(point)], [(), *variants])
        (outputs,) = context.run(plan, "where the heads read")
        lengths = np.array(list(map(len, pairs.prompts.sequences)))
        exists = np.arange(pairs.prompts.longest) < lengths[:, None]
        for head in (head for head in heads if head.point == point):
            own: Array = outputs[:, :, :, head.units[0] if head.units else 0][:, pairs.masks[head.position] & exists]
            whole, *by_role = (own[1:] - own[0]).reshape(len(variants), -1).astype(np.float64)
            shares = np.array(by_role) @ whole / max(whole @ whole, np.finfo(float).tiny)
            sources[head] = {_ROLES[at]: float(share) for at, share in zip(pairs.masks, shares, strict=True)}
    return sources
