"""Computes an attribution graph, by linearizing the model around one prompt (as RelP does; Jafari et al. 2025).

The forward pass is the model's own. Only its gradients change:

1. Every norm's scale and every attention pattern is frozen at its value on this prompt.
2. A neuron keeps the ratio of its activation to its input. A gated one splits its gradient between its two inputs.
3. A part that cannot be linearized, such as a mixture of experts, is a source: no gradient passes through it.

A *connected* pass gives each node's influence, its total effect along all paths. A *cut* pass stops the gradient at
every node, and so gives direct effects on the logit and on other nodes.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from glassbox.backends.hooked.adapter import ModelAdapter
from glassbox.backends.hooked.attention import AttentionCall
from glassbox.backends.hooked.attention_scores import with_fixed_scale
from glassbox.backends.hooked.block import Sublayer, is_norm
from glassbox.backends.hooked.plain import plain_pass
from glassbox.backends.tensors import SaeFormulas
from glassbox.core.architecture import EMBEDDING, HookPoint
from glassbox.core.graph import Attributions, GraphRequest, NodeAt, NodeSet
from glassbox.core.plan import Array
from glassbox.core.sae import Sae


@dataclass
class _Nodes:
    """The nodes of one set, at every position. Tensors are `[1, pos, ...]`."""

    computed: Tensor
    """The nodes' value, as a function of earlier nodes."""
    used: Tensor
    """The same value, as the rest of the pass uses it."""
    count: int
    writes_to: HookPoint
    is_after_sae: bool
    write: Callable[[int, int], Tensor]
    """The vector that one unit adds there, at one position."""

    def times(self, gradient: Tensor) -> Tensor:
        """Return each node's activation times its gradient, as `[pos, unit]`."""
        return (self.used.detach().float() * gradient.float())[0].unflatten(-1, (self.count, -1)).sum(-1)


def attribute(adapter: ModelAdapter, request: GraphRequest) -> Attributions:
    with adapter.prepared(), torch.enable_grad():
        logit, gradients, connected = _run(adapter, request, is_cut=False)
        influences = {name: _numbers(nodes.times(gradients[name])) for name, nodes in connected.nodes.items()}
        del connected
        _, direct, cut = _run(adapter, request, is_cut=True)
        scores = {name: _numbers(nodes.times(direct[name])) for name, nodes in cut.nodes.items()}
        kept = request.choose(scores, influences)
        writes = [cut.nodes[node.set].write(node.position, node.unit).detach().float().cpu() for node in kept]
        edges = np.stack([_edges_into(cut, node, gradients[node.set], kept, writes) for node in kept], 1)
    return Attributions(logit, scores, influences, kept, edges, _numbers(torch.stack(writes)), cut.sources)


def _run(adapter: ModelAdapter, request: GraphRequest, is_cut: bool) -> tuple[float, dict[NodeSet, Tensor], "_Pass"]:
    """Return the logit, its gradient at every set of nodes, and the pass."""
    linear = _Pass(adapter, request.saes, is_cut)
    with ExitStack() as handles:
        linear.prepare(handles)
        final = plain_pass(linear, torch.tensor([request.prompt]))
    normed = adapter.frozen_norm.linear(final[0, -1]).float()
    direction, bias = _readout(adapter, request.weights)
    logit = adapter.logit_scale * (normed @ direction.to(normed) + bias)
    used = [nodes.used for nodes in linear.nodes.values()]
    gradients = torch.autograd.grad(logit, used, retain_graph=is_cut, materialize_grads=True)
    return logit.item(), dict(zip(linear.nodes, gradients, strict=True)), linear


def _readout(adapter: ModelAdapter, weights: Array) -> tuple[Tensor, float]:
    """Return the weighted sum of the unembedding's rows, and of its biases."""
    directions, bias = [], 0.0
    for strip in adapter.strips():
        columns, biases = adapter.columns(strip)
        of_strip = torch.from_numpy(weights[strip]).to(columns)
        directions.append(of_strip @ columns.detach())
        bias += 0 if biases is None else (of_strip @ biases).item()
    return torch.stack(directions).sum(0), bias


def _edges_into(cut: "_Pass", receiver: NodeAt, gradient: Tensor, kept: list[NodeAt], writes: list[Tensor]) -> Array:
    """Return each kept node's direct contribution to a node's influence."""
    nodes, edges = cut.nodes[receiver.set], np.zeros(len(kept))
    if not nodes.computed.requires_grad:
        return edges
    only = torch.zeros_like(gradient).unflatten(-1, (nodes.count, -1))
    at = 0, receiver.position, receiver.unit
    only[at] = gradient.unflatten(-1, (nodes.count, -1))[at]
    written = list(cut.written)
    into = torch.autograd.grad(
        nodes.computed, list(cut.written.values()), only.flatten(-2), retain_graph=True, allow_unused=True
    )
    reaching = {key: each[0].float().cpu() for key, each in zip(written, into, strict=True) if each is not None}
    for index, (sender, write) in enumerate(zip(kept, writes, strict=True)):
        key = cut.nodes[sender.set].writes_to, cut.nodes[sender.set].is_after_sae
        if key in reaching:
            edges[index] = reaching[key][sender.position] @ write
    return edges


def _numbers(values: Tensor) -> Array:
    return values.detach().cpu().numpy().astype(np.float64)


def _at_fixed_ratio(actual: Tensor, inputs: Tensor) -> Tensor:
    """Return a value whose gradient is that of its inputs `[..., k, d]`, each at its ratio and with an equal share."""
    inputs = inputs.to(actual.device)
    ratios = torch.where(inputs == 0, 0, actual.float().unsqueeze(-2) / inputs.float()).detach()
    return actual.detach() + ((inputs - inputs.detach()) * ratios).mean(-2).to(actual.dtype)


class _Pass:
    """Observes one plain pass, linearizes it and collects its nodes."""

    def __init__(self, adapter: ModelAdapter, saes: Mapping[str, Sae], is_cut: bool) -> None:
        self.adapter = adapter
        self.nodes: dict[NodeSet, _Nodes] = {}
        self.written: dict[tuple[HookPoint, bool], Tensor] = {}
        """The tensors to which nodes write: before a hook point's SAE, and after it."""
        self.sources: list[HookPoint] = []
        self._saes = {sae.point: (name, sae) for name, sae in saes.items()}
        self._is_cut = is_cut
        self._inputs: list[Tensor] = []
        """The heads or neurons that come next are linear in these."""

    def prepare(self, handles: ExitStack) -> None:
        sublayers = [each for block in self.adapter.blocks for each in (block.attention, block.mlp) if each]
        of_values = [getattr(sublayer.module, "v_norm", None) for sublayer in sublayers]
        for norm in {*of_values, *(norm for sublayer in sublayers for norm in (sublayer.pre, sublayer.post))} - {None}:
            assert norm
            handles.enter_context(norm.register_forward_hook(with_fixed_scale))
        for point in self.adapter.architecture.points("neuron"):
            for projection in _input_projections(self.adapter.sublayer(point)):
                hook = projection.register_forward_hook(lambda _, __, output: self._inputs.append(output))
                handles.enter_context(hook)

    def touches(self, point: HookPoint) -> bool:
        return False

    def attend(self, layer: int, call: AttentionCall, project: object, resid: Tensor) -> None:
        """No head's input is changed."""

    def pattern(self, layer: int, call: AttentionCall) -> None:
        call.imposed = call.pattern().detach()
        self._inputs.append(call.output().flatten(2))

    def __call__(self, point: HookPoint, value: Tensor) -> Tensor:
        architecture = self.adapter.architecture
        if point.kind == "mlp_in":
            return value
        if point.kind in ("head", "neuron"):
            return self._units(point, value) if architecture.units(point) else value
        parts = HookPoint("head" if point.kind == "attn" else "neuron", point.layer)
        if point == EMBEDDING or (point.kind != "resid" and not architecture.units(parts)):
            self.sources += [] if point == EMBEDDING else [point]
            whole = value.detach()
            value = self._add(NodeSet(point), whole, 1, point, lambda position, unit: whole[0, position])
        if point == EMBEDDING or point.kind != "resid":
            self.written[point, False] = value = value.view_as(value)
            self._inputs.clear()
        if point in self._saes:
            self.written[point, True] = value = self._through_sae(point, value)
        return value

    def _units(self, point: HookPoint, value: Tensor) -> Tensor:
        count, width = self.adapter.architecture.units(point), value.shape[-1]
        inputs = torch.cat(self._inputs, -1) if self._inputs else None
        if inputs is None or inputs.shape[-1] % width:
            self.sources.append(point)
            value = value.detach()
        else:
            value = _at_fixed_ratio(value, inputs.unflatten(-1, (-1, width)))
        write = partial(_write, self.adapter.sublayer(point), value.detach(), count)
        whole = HookPoint("attn" if point.kind == "head" else "mlp", point.layer)
        return self._add(NodeSet(point), value, count, whole, write)

    def _through_sae(self, point: HookPoint, value: Tensor) -> Tensor:
        """Rebuild a value from an SAE's features and its error term, which has all that they leave out."""
        name, sae = self._saes[point]
        formulas = SaeFormulas(sae.select(range(sae.size)).data(), value.device)
        activations, preactivations, decoder = formulas.linear_parts(value)
        features = _at_fixed_ratio(activations, preactivations.unsqueeze(-2))
        error = value.float() - features @ decoder

        def feature_write(position: int, unit: int) -> Tensor:
            return activations[0, position, unit] * decoder[unit]

        used = self._add(NodeSet(point, name), features, sae.size, point, feature_write)
        rest = self._add(NodeSet(point, name, is_error=True), error, 1, point, lambda position, _: error[0, position])
        return (used @ decoder + rest).to(value.dtype)

    def _add(
        self, name: NodeSet, computed: Tensor, count: int, writes_to: HookPoint, write: Callable[[int, int], Tensor]
    ) -> Tensor:
        is_a_leaf = self._is_cut or not computed.requires_grad
        used = computed.detach().requires_grad_() if is_a_leaf else computed.view_as(computed)
        self.nodes[name] = _Nodes(computed, used, count, writes_to, name.sae is not None, write)
        return used


def _input_projections(mlp: Sublayer) -> list[nn.Module]:
    children = (child for child in mlp.module.children() if child is not mlp.out and not is_norm(child))
    return [child for child in children if any(weight.ndim > 1 for weight in child.parameters())]


def _write(sublayer: Sublayer, units: Tensor, count: int, position: int, unit: int) -> Tensor:
    with torch.no_grad():
        return sublayer.writer(units).of_unit(units[0, position], count, unit)
