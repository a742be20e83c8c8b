"""Groups the nodes of an attribution graph into supernodes, and finds the texts on which each group is most active."""

from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from glassbox.core.architecture import EMBEDDING
from glassbox.core.graph import Attributions, NodeAt
from glassbox.core.plan import Array
from glassbox.core.sites import ERROR, SaeFeature, Site, component
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext
from glassbox.execution.site_kinds import by_kind
from glassbox.records.graph import GroupExample

_DEPTHS = 3
_MAINLY = 0.5
_EXAMPLES = 3
_CONTEXT = 10


class GroupKey(NamedTuple):
    position: int
    kind: str
    depth: int
    is_against: bool
    reads: int | None
    """For a group of heads, the other position from which it takes most of its input."""


def site_of(node: NodeAt) -> Site:
    point, sae, is_error = node.set
    site = SaeFeature.of(point, sae, ERROR if is_error else node.unit) if sae else component(point, node.unit)
    return site.at(node.position)


def grouped(graph: Attributions, n_layers: int) -> dict[GroupKey, list[int]]:
    """Group nodes by kind, position, sign and third of the model's depth, and heads also by the
    token that they read.
    """
    positions = np.array([node.position for node in graph.kept])
    groups: dict[GroupKey, list[int]] = defaultdict(list)
    for index, (node, influence) in enumerate(zip(graph.kept, graph.of_kept(graph.influences), strict=True)):
        point, sae, is_error = node.set
        kind = "SAE error" if is_error else "features" if sae else site_of(node).plural
        kind = "embedding" if point == EMBEDDING and not sae else kind
        inflow = np.bincount(positions, np.sign(influence) * graph.edges[:, index]).clip(0)
        source = int(inflow.argmax())
        is_fetched = source != node.position and inflow[source] > _MAINLY * inflow.sum()
        depth = point.layer if sae else point.layer * _DEPTHS // n_layers
        groups[GroupKey(node.position, kind, depth, bool(influence < 0), source if is_fetched else None)].append(index)
    return dict(sorted(groups.items(), key=lambda item: (item[0].position, graph.kept[item[1][0]].set.point.order)))


def example_texts(context: ExperimentContext, opening: Tokens) -> list[Tokens]:
    """Return the built-in example sentences, each preceded by the tokens that open a prompt."""
    if not context.tokenizer.has_text:
        return []
    lines = (files("glassbox.data") / "examples.txt").read_text("utf-8").splitlines()
    return [(*opening, *context.tokenizer.encode(line))[: context.architecture.n_ctx] for line in lines]


def examples_of(
    context: ExperimentContext,
    prompt: Tokens,
    graph: Attributions,
    groups: Sequence[list[int]],
    texts: Sequence[Tokens],
) -> list[list[GroupExample]]:
    """Find the tokens of some texts at which each group is most active.

    A node's activity is its projection on its own value in the prompt. A group's is its nodes' mean, weighted by their
    influence, so it is 1 in the prompt itself.
    """
    if not texts:
        return [[] for _ in groups]
    sites = [site_of(node).at(None) for node in graph.kept]
    distinct = list(dict.fromkeys(sites))
    weights = np.zeros((len(groups), len(sites)))
    sizes = np.abs(graph.of_kept(graph.influences))
    for number, members in enumerate(groups):
        weights[number, members] = sizes[members] / (sizes[members].sum() or 1)

    own: list[Array] = []
    activity = np.full((len(groups), 1 + len(texts), max(map(len, (prompt, *texts)))), -np.inf)
    for chunk, activations in context.activations([prompt, *texts], list({site.point for site in sites})):
        values: dict[Site, Array] = {}
        for kind, members_of_kind in by_kind(distinct).items():
            values.update(zip(members_of_kind, kind(context).values(members_of_kind, activations), strict=True))
        own = own or [values[site][0, node.position] for site, node in zip(sites, graph.kept, strict=True)]
        by_node = np.stack(
            [values[site] @ value / (value @ value or 1) for site, value in zip(sites, own, strict=True)]
        )
        activity[:, chunk, : by_node.shape[-1]] = np.tensordot(weights, by_node, 1)

    examples = []
    for of_group in activity[:, 1:]:
        # The first token's activations are outsized in any text, so it is passed over.
        peaks = [1 + int(row[1 : len(ids)].argmax()) for row, ids in zip(of_group, texts, strict=True) if len(ids) > 1]
        usable = [number for number, ids in enumerate(texts) if len(ids) > 1]
        ranked = sorted(zip(usable, peaks, strict=True), key=lambda at: -of_group[at])[:_EXAMPLES]
        examples.append([_example(context, texts[number], peak, of_group[number, peak]) for number, peak in ranked])
    return examples


def _example(context: ExperimentContext, ids: Tokens, peak: int, activity: float) -> GroupExample:
    before = context.tokenizer.decode(ids[max(0, peak - _CONTEXT) : peak])
    return GroupExample(before=before, token=context.tokenizer.piece(ids[peak]), activity=float(activity))
