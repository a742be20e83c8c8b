"""Finds a circuit of heads and MLPs at positions by iterative pruning, under mean or resample ablation.

1. Divide each component into *nodes*: one for each given position, and one for the rest of the prompt.
2. Measure what the current circuit loses without each head: exactly if that is cheap, otherwise by attribution
   patching, or by groups of heads if the backend has no gradients.
3. Ablate as many of the weakest heads as leave the circuit faithful, by bisection if there are many, and repeat from 2.
   Every accepted circuit has been run; gradients only rule some out.
4. Add backup heads: while the model does much of the task without the circuit's heads, add those it then needs.
5. Prune the nodes of these heads and of the MLPs, as in 2 and 3.

If the MLPs are faithful without any head, as when the last token decides the answer, the circuit has no heads. A
component with a notable effect of either sign always stays, so the result is not simply the smallest circuit that
passes.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from glassbox.core import stats
from glassbox.core.architecture import Architecture, HookPoint
from glassbox.core.plan import Array, GradientAttribution, Intervention, Plan, SourceRuns, Variant
from glassbox.core.sites import Mlp, Position, Site, every_component
from glassbox.core.thresholds import MIN_EFFECT
from glassbox.execution.context import ExperimentContext
from glassbox.execution.metrics import Metric
from glassbox.execution.prompts import Prompts
from glassbox.methods.screening import Screened, screen

_ROUNDS = 10
_SHARES_REMOVED = (1, 0.8, 0.5, 0.2)
_GRADIENT_ERROR = 0.1
"""The error allowed for a gradient estimate, as a share of the summed effects, before a set is ruled out unrun."""
_JUMP = 0.1
"""A part that loses this share when it is really ablated stays, whatever its gradient."""
_MANY_PARTS = 512
"""With this many weak parts or more, bisect, since fixed shares would take too many rounds."""
_MARGIN = 2
"""Bisection keeps this multiple of the weak parts that are needed, since their ranking is only an estimate."""
_HEADS_SHARE_OF_TOLERANCE = 0.75
"""Leaving out whole heads may use this share of the tolerance."""
_LEFT = 0.25
"""Without the circuit's heads, the model may keep this much more of the behavior than with no head at all."""
_EXACT_FLOPS = 2e11
"""Leaving out each node in turn is cheap up to this much arithmetic."""

Node = Site
"""A node without a position stands for the rest of the prompt."""
Parts = Mapping[Site, Sequence[Node]]
"""A part is some nodes that stay or go together: a whole component, or one node."""
Masks = Mapping[Position, Array]
"""Divides the positions `[sequence, pos]` between the nodes of a component."""


@dataclass(frozen=True)
class Pruned:
    sites: list[Site]
    losses: dict[Site, Array]
    """What the circuit alone loses without each site, by row, in the metric."""
    nodes: dict[Node, Array]
    """The same for each node. A site without a position may have several."""
    is_exact: bool


def components_of(architecture: Architecture) -> list[Site]:
    return every_component(architecture, "head" if architecture.points("head") else "attn", "mlp")


def masks_at(prompts: Prompts, positions: Sequence[int | str]) -> Masks:
    """Give each token to the first of these positions that it is at, or else to the rest."""
    masks: dict[Position, Array] = {}
    taken = np.zeros((len(prompts.sequences), prompts.longest), bool)
    for position in positions:
        mask = np.asarray(prompts.mask(position)) & ~taken
        if mask.any():
            masks[position] = mask
            taken |= mask
    return masks | {None: ~taken}


def ablating(nodes: Sequence[Node], source: SourceRuns, masks: Masks) -> Variant:
    positions_of: dict[Site, list[Position]] = defaultdict(list)
    for node in nodes:
        positions_of[node.at(None)].append(node.position)
    units_at: dict[tuple[HookPoint, tuple[Position, ...]], list[int]] = defaultdict(list)
    for site, positions in positions_of.items():
        units_at[site.point, tuple(positions)] += site.units
    return tuple(
        Intervention(point, source, tuple(units), np.any([masks[at] for at in positions], axis=0))
        for (point, positions), units in units_at.items()
    )


class Pruner:
    def __init__(self, context: ExperimentContext, prompts: Prompts, source: SourceRuns, masks: Masks) -> None:
        self._context = context
        self._prompts = prompts
        self._source = source
        self._masks = masks
        self._nodes = [site.at(position) for site in components_of(context.architecture) for position in masks]
        self._has_gradients = "gradients" in context.backend.offers and prompts.rows.metric != "accuracy"

        self._shares: dict[frozenset[Node], float] = {frozenset(self._nodes): 1}
        self._gradients: dict[frozenset[Node], dict[HookPoint, Array]] = {}

        model, self._empty = context.measure(prompts, [(), self._ablating(self._nodes)], label="pruning")
        self.gap: Array = model - self._empty

    def prune(self, spared: Collection[Site], tolerance: float) -> Pruned:
        """Return a circuit whose faithfulness is within `tolerance` of 1, and which includes every `spared` site."""
        nodes_of: dict[Site, list[Node]] = defaultdict(list)
        for node in self._nodes:
            nodes_of[node.at(None)].append(node)
        heads = {site: nodes for site, nodes in nodes_of.items() if not isinstance(site, Mlp)}
        kept: list[Node] = [node for node in self._nodes if isinstance(node, Mlp)]
        headless = self._share(kept) if kept else 0
        if abs(headless - 1) > tolerance or not all(isinstance(site, Mlp) for site in spared):
            kept, _ = self._rounds(
                self._nodes, heads, {site.at(None) for site in spared}, _HEADS_SHARE_OF_TOLERANCE * tolerance
            )
        while stand_ins := self._stand_ins(kept, heads, _LEFT + max(0, headless)):
            kept = [node for node in self._nodes if node.at(None) in stand_ins or node in kept]
            spared = [*spared, *(head for head in heads if heads[head][0] in kept)]  # Each could do without the rest.
        kept, losses = self._rounds(kept, {node: [node] for node in kept}, spared, tolerance)

        whole = {node for node in kept if node.position is None}
        by_site: dict[Site, Array] = defaultdict(lambda: np.zeros_like(self.gap))
        for node in kept:
            by_site[node.at(None) if node.at(None) in whole else node] += losses[node]
        return Pruned(list(by_site), dict(by_site), {node: losses[node] for node in kept}, self._is_exact(len(losses)))

    def _rounds(
        self, kept: list[Node], parts: Parts, spared: Collection[Site], tolerance: float
    ) -> tuple[list[Node], dict[Site, Array]]:
        """Ablate some of these parts. Return the nodes that are left, and the parts' losses as last measured."""
        losses: dict[Site, Array] = {}
        trusts_gradient = False
        staying: set[Site] = set()  # A notable part stays, even if its effect fades as its inputs are ablated.
        unmeasured = 0.0  # This much has been ablated since the losses were measured.
        for _ in range(_ROUNDS):
            if trusts_gradient and unmeasured < MIN_EFFECT and not self._is_exact(len(parts)):
                losses = {part: losses[part] for part in parts}
            else:
                losses, unmeasured = self._losses(kept, parts), 0
            trusts_gradient = self._goes_by_gradient(len(parts))
            sizes = {part: abs(loss.mean() / self.gap.mean()) for part, loss in losses.items()}
            # An effect that differs widely from row to row may be luck, so it is notable only beyond its error.
            errors = {part: loss.std() / np.sqrt(len(loss)) / abs(self.gap.mean()) for part, loss in losses.items()}
            staying |= {part for part in parts if sizes[part] - errors[part] >= MIN_EFFECT}
            # Many weak positive parts outweigh the negative ones, so of two equally weak, the negative goes first.
            order = {
                part: size if losses[part].mean() * self.gap.mean() > 0 else size / 4 for part, size in sizes.items()
            }
            fixed = staying | _parts_of(spared, sizes)
            weak = sorted((part for part in parts if part not in fixed), key=order.__getitem__)
            estimates = np.array([losses[part].mean() / self.gap.mean() for part in weak])
            nodes = [parts[part] for part in weak]
            count = self._removable(kept, nodes, estimates if trusts_gradient else None, tolerance)
            missed = self._underrated(kept, nodes, count, tolerance) if trusts_gradient else None
            if missed is not None:
                staying.add(weak[missed])
                count = missed if abs(self._share(_without(kept, nodes[:missed])) - 1) <= tolerance else count
            elif not count:
                break
            unmeasured += np.abs(estimates[:count]).sum()
            kept = _without(kept, nodes[:count])
            parts = {part: parts[part] for part in parts if part not in weak[:count]}
        return kept, losses

    def _removable(
        self, kept: Sequence[Node], weak: Sequence[Sequence[Node]], estimates: Array | None, tolerance: float
    ) -> int:
        """Return how many of the weakest parts can be ablated together.

        `estimates` has the share that each would lose.
        """

        def is_faithful(count: int) -> bool:
            fewer = _without(kept, weak[:count])
            if not (count and fewer):
                return False
            if estimates is not None:
                expected = self._share(kept) - estimates[:count].sum()
                if expected + _GRADIENT_ERROR * np.abs(estimates[:count]).sum() < 1 - tolerance:
                    return False
            return abs(self._share(fewer) - 1) <= tolerance

        counts = [int(share * len(weak)) for share in _SHARES_REMOVED]
        if len(weak) >= _MANY_PARTS:
            staying = np.unique(np.geomspace(1, len(weak), 2 * len(weak).bit_length()).astype(int)).tolist()
            fewest = bisect_left(staying[:-1], True, key=lambda size: is_faithful(len(weak) - size))
            counts[:1] = [max(0, len(weak) - margin * staying[fewest]) for margin in (_MARGIN, 1)]
        return next(filter(is_faithful, counts), 0)

    def _underrated(
        self, kept: Sequence[Node], weak: Sequence[Sequence[Node]], removed: int, tolerance: float
    ) -> int | None:
        """Find by bisection a part that keeps the next weakest from being ablated, although its gradient is small.

        That happens where a nonlinearity is saturated. It is sought only if few parts went and there is room for more.
        """

        def share(count: int) -> float:
            return self._share(_without(kept, weak[:count]))

        if 2 * removed >= len(weak) or abs(share(removed) - 1) > tolerance / 2:
            return None
        counts = range(removed + 1, min(len(weak), len(kept) - 1) + 1)
        first = bisect_left(counts, True, key=lambda count: abs(share(count) - share(removed)) > 2 * _JUMP)
        is_a_jump = first < len(counts) and abs(share(counts[first]) - share(counts[first] - 1)) > _JUMP
        return counts[first] - 1 if is_a_jump else None

    def _stand_ins(self, kept: Sequence[Node], heads: Parts, allowed: float) -> list[Site]:
        """Return the backup heads: those that the model needs when it still does the task without
        the circuit's heads.
        """
        inside = {node.at(None) for node in kept} & heads.keys()
        others = {head: nodes for head, nodes in heads.items() if head not in inside}
        without = [node for node in self._nodes if node.at(None) not in inside]
        if not others or self._share(without) <= allowed:
            return []
        losses = {head: loss.mean() / self.gap.mean() for head, loss in self._losses(without, others).items()}
        least = max(losses.values()) / 2
        return [head for head, loss in losses.items() if loss >= least > 0]

    def _share(self, kept: Sequence[Node]) -> float:
        if frozenset(kept) not in self._shares:
            label = f"a circuit of {len(kept)} nodes"
            (alone,) = self._context.measure(self._prompts, [self._around(kept)], label=label)
            self._shares[frozenset(kept)] = stats.ratio(alone - self._empty, self.gap).value
        return self._shares[frozenset(kept)]

    def _goes_by_gradient(self, parts: int) -> bool:
        return self._has_gradients and not self._is_exact(parts)

    def _is_exact(self, parts: int) -> bool:
        tokens = sum(map(len, self._prompts.sequences))
        return parts * tokens * self._context.architecture.flops_per_token <= _EXACT_FLOPS

    def _losses(self, kept: Sequence[Node], parts: Parts) -> dict[Site, Array]:
        if self._goes_by_gradient(len(parts)):
            return self._estimated_losses(kept, parts)
        around = self._around(kept)

        def losses_of(groups: Sequence[Sequence[Site]], label: str) -> Array:
            variants = [self._ablating([node for part in group for node in parts[part]]) for group in groups]
            values = self._context.measure(self._prompts, [(), *variants], around, label)
            return values[0] - values[1:]

        screened = Screened(list(parts), {})
        if not self._is_exact(len(parts)):
            least = MIN_EFFECT * abs(self.gap.mean())
            screened = screen(list(parts), partial(losses_of, label="groups"), lambda _: least)
        alone = losses_of([[part] for part in screened.survivors], "each part")
        losses = screened.weak | dict(zip(screened.survivors, alone, strict=True))
        return {part: losses[part] for part in parts}

    def _estimated_losses(self, kept: Sequence[Node], parts: Parts) -> dict[Site, Array]:
        if frozenset(kept) not in self._gradients:  # The last round of whole heads has the first round's nodes.
            self._gradients = {frozenset(kept): self._attributions(kept)}
        by_point, positions = self._gradients[frozenset(kept)], list(self._masks)
        return {
            part: -by_point[part.point][:, [positions.index(node.position) for node in nodes], part.units[0]].sum(1)
            for part, nodes in parts.items()
        }

    def _attributions(self, kept: Sequence[Node]) -> dict[HookPoint, Array]:
        """Estimate how far ablating each node of a circuit would move the metric, as `[row, position, unit]`."""
        context, prompts, around = self._context, self._prompts, self._around(kept)
        metric = Metric(prompts.rows.metric, prompts)
        outputs = np.zeros((1, len(metric.read.rows)))
        if not metric.is_linear:
            (outputs,) = context.run(Plan(prompts.sequences, [metric.read], background=around), "linearizing")
        points = list(dict.fromkeys(node.point for node in kept))
        reads = [GradientAttribution(point, self._source, tuple(self._masks.values())) for point in points]
        plan = Plan(prompts.sequences, reads, background=around, objective=metric.objective(outputs))
        return {
            point: np.add.reduceat(result[0].astype(np.float64), prompts.first)
            for point, result in zip(points, context.run(plan, "gradients"), strict=True)
        }

    def _around(self, kept: Sequence[Node]) -> Variant:
        staying = set(kept)
        return self._ablating([node for node in self._nodes if node not in staying])

    def _ablating(self, nodes: Sequence[Node]) -> Variant:
        return ablating(nodes, self._source, self._masks)


def _without(kept: Sequence[Node], parts: Sequence[Sequence[Node]]) -> list[Node]:
    removed = {node for nodes in parts for node in nodes}
    return [node for node in kept if node not in removed]


def _parts_of(spared: Collection[Site], sizes: dict[Node, float]) -> set[Node]:
    """Return the spared parts. For a site without a position, that is its strongest."""
    nodes = {site for site in spared if site.position is not None}
    for site in set(spared) - nodes:
        own = [node for node in sizes if node.at(None) == site]
        nodes.update(sorted(own, key=sizes.__getitem__)[-1:])
    return nodes
