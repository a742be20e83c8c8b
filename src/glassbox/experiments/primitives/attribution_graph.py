"""Explains one prompt by a graph of embeddings, heads, neurons and SAE features, with no transcoder.

1. Make the model linear around the prompt, and score every node (`backends/hooked/attribution_graph.py`).
2. Keep the strongest nodes, and find the edges among them.
3. Group them, and give each group its top tokens and its examples (`methods/node_groups.py`).
4. Set each group to zero in the real model, which shows how far the linear picture holds.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from pydantic import Field

from glassbox.core.architecture import EMBEDDING
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.estimate import Estimate
from glassbox.core.graph import Attributions, ByNode, GraphRequest, NodeAt
from glassbox.core.plan import Array, Plan, Scores
from glassbox.core.sae import Sae
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Primitive, Result
from glassbox.methods.activations import top_tokens
from glassbox.methods.node_groups import GroupKey, example_texts, examples_of, grouped, site_of
from glassbox.methods.patcher import Patcher
from glassbox.records.graph import GraphEdge, GraphNode, GroupAblation, GroupExample, NodeGroup, PromptGraph

_EDGE_SHARE = 0.8
"""The strongest edges are kept, up to this share of all their sizes."""
_SMALL_LOGIT = 1.0
_MAX_EDGES = 2000
_OTHER_ROWS = 64
_PLOTTED_GROUPS = 16
_SUMMARISED_GROUPS = 8


class GraphParams(Params):
    row: int | None = Field(None, description="Which working row to explain, by its number. By default the first.")
    nodes: int = Field(200, ge=1, le=2000, description="How many nodes to keep.")
    saes: list[str] | None = Field(None, description="Saved SAEs whose features are nodes. By default all of them.")


def attribution_graph(context: ExperimentContext, rows: Rows, params: GraphParams) -> Result:
    """Explains one prompt's answer with a graph of embeddings, heads, neurons and SAE features at positions.

    The target is the answer's logit minus the vocabulary's mean or, with logit_diff, minus the wrong answer's. A node's
    score is its direct effect, so all scores and the biases sum to the target; explained is the share of the kept nodes
    and biases. An effect is a node's total effect with norms, attention patterns and gates frozen, so it is an
    estimate. Each group of nodes is then zero-ablated in the real model. The record's graph has the nodes, edges and
    groups.
    """
    if params.metric not in (None, "logit_diff"):
        raise GlassboxError("bad_argument", "A graph splits a logit. Leave out metric, or use logit_diff.")
    if params.by is not None:
        raise GlassboxError("bad_argument", "A graph is of one prompt, so it has no groups of rows. Leave out by.")
    others = [row.prompt for row in rows.examples[:_OTHER_ROWS]]
    rows = _one_row(rows.with_metric(params.metric or "logprob").scorable(), params.row)
    row, piece = rows[0], context.tokenizer.piece
    weights = _weights(context, rows)
    request = GraphRequest(row.prompt, weights, _saes(context, params.saes), partial(_strongest, params.nodes))
    context.model.progress("attributing", 0)
    graph = context.backend.attribute(request)
    if not graph.logit:
        raise GlassboxError("bad_dataset", "The answer's logit is zero, so it has no shares. Give another answer.")

    members = grouped(graph, context.architecture.n_layers)
    (whole, *tests) = _ablations(context, rows, weights, graph, list(members.values()))
    opening = row.prompt[:1] if row.prompt[0] == context.tokenizer.bos else ()
    texts = [*(prompt for prompt in others if prompt != row.prompt), *example_texts(context, opening)]
    tokens = list(map(piece, row.prompt))
    examples = examples_of(context, row.prompt, graph, list(members.values()), texts)
    stored = _stored(context, graph, members, tests, tokens, examples)

    kept = sum(node.score for node in stored.nodes)
    of_all = sum(float(scores.sum()) for scores in graph.scores.values())
    biases = graph.logit - of_all
    strongest = sorted(stored.groups, key=lambda group: -abs(group.influence))
    bars = {
        f"{group.name}: {label}": Estimate(value, None)
        for group in strongest[:_PLOTTED_GROUPS]
        for label, value in (("estimate", group.influence), ("set to zero", group.test.lost))
    }
    return Result(
        rows,
        summary={
            "answer": piece(row.answers[0][0]),
            "against": piece(row.wrongs[0][0]) if rows.metric == "logit_diff" else None,
            "probability": whole.probability,
            "says": whole.says,
            "logit": graph.logit,
            "scores": {"kept": kept, "biases": biases, "pruned": of_all - kept},
            "explained": (kept + biases) / graph.logit,
            "inputs_kept": _inputs_kept(graph),
            "nodes": len(stored.nodes),
            "groups": len(stored.groups),
            "borne_out": sum(group.is_borne_out for group in stored.groups),
            "strongest_groups": [
                {"name": group.name, "influence": group.influence, "lost": group.test.lost, "promotes": group.promotes}
                for group in strongest[:_SUMMARISED_GROUPS]
            ],
        },
        chart=charts.bars("The graph's strongest groups", "logits lost without the group", bars),
        effects={node.site: Estimate(node.influence, None) for node in stored.nodes},
        details={"graph": stored},
        notes=_notes(context, rows, graph),
    )


def _one_row(rows: Rows, number: int | None) -> Rows:
    chosen = [row for row in rows if number in (None, row.row)][:1]
    if not chosen:
        numbers = listed(row.row for row in rows)
        raise GlassboxError(
            "bad_argument", f"Row {number} is not a working row with an answer. Choose from: {numbers}."
        )
    return rows.with_examples(chosen)


def _weights(context: ExperimentContext, rows: Rows) -> Array:
    """Return the weight of each token's logit. A softmax ignores what all logits share, so the weights sum to zero."""
    row, size = rows[0], context.architecture.d_vocab_out
    weights = np.zeros(size) if rows.metric == "logit_diff" else np.full(size, -1 / size)
    weights[row.answers[0][0]] += 1
    if rows.metric == "logit_diff":
        weights[row.wrongs[0][0]] -= 1
    if not weights.any():
        raise GlassboxError(
            "bad_dataset", "The answer and the wrong answer start alike. Set answer_token to the token where they part."
        )
    return weights


def _saes(context: ExperimentContext, names: Sequence[str] | None) -> dict[str, Sae]:
    saes = {name: context.artifacts.sae(name) for name in (context.artifacts.names("sae") if names is None else names)}
    if len({sae.point for sae in saes.values()}) < len(saes):
        raise GlassboxError("bad_argument", f"Two of the SAEs {listed(saes)} are of one site. Choose with saes.")
    return saes


def _strongest(count: int, scores: ByNode, influences: ByNode) -> list[NodeAt]:
    """Keep the nodes whose score and influence are largest together, in the order of the forward pass."""
    sizes = {name: np.abs(scores[name]) + np.abs(influences[name]) for name in scores}
    every = np.concatenate([of_set.ravel() for of_set in sizes.values()])
    least = np.sort(every)[-min(count, len(every))]
    nodes = [
        NodeAt(name, position, unit)
        for name, of_set in sizes.items()
        for position, unit in np.argwhere((of_set >= least) & (of_set > 0)).tolist()
    ]
    if not nodes:
        raise GlassboxError("bad_dataset", "No node has any influence on this logit. Give another answer.")
    return nodes[:count]


def _ablations(
    context: ExperimentContext, rows: Rows, weights: Array, graph: Attributions, groups: Sequence[list[int]]
) -> list[GroupAblation]:
    """Run the real model as it is, and then with each group set to zero."""
    row, prompts, piece = rows[0], Prompts.clean(rows, tails=False), context.tokenizer.piece
    patcher = Patcher(context, prompts, None)
    variants = [(), *(patcher.of(site_of(graph.kept[index]) for index in members) for members in groups)]
    tokens = np.arange(len(weights))
    every_token = Scores(0 * tokens, np.full(len(tokens), prompts.ends[0]), tokens)
    (logprobs,) = context.run(Plan(prompts.sequences, [every_token], variants), "testing the groups")
    lost = (logprobs[0] - logprobs) @ weights
    return [
        GroupAblation(lost=logits, probability=np.exp(of_all[row.answers[0][0]]), says=piece(int(of_all.argmax())))
        for logits, of_all in zip(lost, logprobs, strict=True)
    ]


def _stored(
    context: ExperimentContext,
    graph: Attributions,
    members: Mapping[GroupKey, list[int]],
    tests: Sequence[GroupAblation],
    tokens: list[str],
    examples: Sequence[list[GroupExample]],
) -> PromptGraph:
    scores, influences = graph.of_kept(graph.scores), graph.of_kept(graph.influences)
    belongs = np.array([np.isin(range(len(graph.kept)), indices) for indices in members.values()], float)
    between = belongs @ graph.edges @ belongs.T
    extremes = top_tokens(context, belongs @ graph.writes)
    groups = []
    for number, (key, indices) in enumerate(members.items()):
        layers = [graph.kept[index].set.point.layer for index in indices]
        groups.append(
            NodeGroup(
                name=_name(key, min(layers), max(layers), tokens),
                kind=key.kind,
                position=key.position,
                layers=(min(layers), max(layers)),
                reads=key.reads,
                score=scores[indices].sum(),
                influence=influences[indices].sum() - between[number, number],
                promotes=extremes[number][0],
                suppresses=extremes[number][1],
                examples=examples[number],
                test=tests[number],
            )
        )
    np.fill_diagonal(between, 0)
    nodes = [
        GraphNode(site=site_of(node).name, score=score, influence=influence, group=group)
        for node, score, influence, group in zip(
            graph.kept, scores, influences, belongs.argmax(0).tolist(), strict=True
        )
    ]
    return PromptGraph(
        tokens=tokens, nodes=nodes, edges=_links(graph.edges), groups=groups, group_edges=_links(between)
    )


def _inputs_kept(graph: Attributions) -> float | None:
    """Return the share of the inner nodes' influence that reaches them from kept nodes."""
    is_inner = [node.set.point not in (EMBEDDING, *graph.sources) or bool(node.set.sae) for node in graph.kept]
    influences = graph.of_kept(graph.influences)[is_inner]
    inflow = graph.edges.sum(0)[is_inner]
    return float(np.sign(influences) @ inflow / np.abs(influences).sum()) if influences.any() else None


def _links(values: Array) -> list[GraphEdge]:
    sizes = np.abs(values).ravel()
    order = np.argsort(-sizes, kind="stable")[:_MAX_EDGES]
    kept = order[sizes[order].cumsum() - sizes[order] < _EDGE_SHARE * sizes.sum()]
    ends = zip(*np.unravel_index(kept, values.shape), strict=True)
    return [
        GraphEdge(sender=int(sender), receiver=int(receiver), value=values[sender, receiver])
        for sender, receiver in ends
    ]


def _name(key: GroupKey, first: int, last: int, tokens: Sequence[str]) -> str:
    def at(position: int) -> str:
        return f"{tokens[position].strip() or tokens[position]!r} ({position})"

    if key.kind == "embedding":
        return f"embedding of {at(key.position)}"
    layers = f"layer {first}" if first == last else f"layers {first}-{last}"
    reading = "" if key.reads is None else f", reading {at(key.reads)}"
    return f"{'opposing ' if key.is_against else ''}{key.kind} of {layers} at {at(key.position)}{reading}"


def _notes(context: ExperimentContext, rows: Rows, graph: Attributions) -> list[str]:
    row = rows[0]
    notes = ["The graph holds for this prompt alone."]
    if graph.logit < _SMALL_LOGIT:
        notes.append(f"The logit is only {graph.logit:.2f}, so shares of it, such as explained, mean little.")
    if len(row.answers) > 1:
        notes.append("The row has a set of answers, and the graph explains the first.")
    if len(row.answers[0]) > 1:
        notes.append("The answer has several tokens, and the graph explains the first. Set answer_token for another.")
    if graph.sources:
        names = listed(
            f"{'mlp' if point.kind in ('mlp', 'neuron') else 'attn'}{point.layer}" for point in graph.sources
        )
        notes.append(f"No edge leads into {names}, which cannot be made linear. What they read has no credit for them.")
    if context.architecture.soft_cap:
        notes.append("The logit is taken before the model's soft cap, and the tests' after it.")
    return notes


PRIMITIVE = Primitive(attribution_graph, GraphParams, needs=("gradients", "weights"), example={"nodes": 20})
