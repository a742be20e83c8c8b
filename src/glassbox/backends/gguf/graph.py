"""Follows llama.cpp's compute graph node by node, and locates hook points by structure, since node names change.

    resid0     what the first norm or projection is given
    head       what the product with attn_output.weight (or ssm_out.weight) is given; neuron, with ffn_down.weight
    attn, mlp  the operand that comes from that product, where it is first added to something else than a bias
    mlp_in     the residual stream once attention is added, or in a parallel block what the MLP's norm is given
    resid      the residual stream once both are added
    pattern    the result of a block's first softmax. A second one routes among experts

The callback asks to hear of every node, so a node's operands are ready, and can be changed, just before it runs.
"""

import ctypes
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from glassbox.backends.gguf.library import Library, Node
from glassbox.backends.portable.kernel import HookPoint

_PROJECTION = re.compile(rb"blk\.(\d+)\.(attn_output|ssm_out|ffn_down|ffn_down_exps|ffn_down_shexp)\.weight")
_PRODUCTS = (b"MUL_MAT", b"MUL_MAT_ID")
NORMS = (b"NORM", b"RMS_NORM")
_BOTH = frozenset({"attn", "mlp"})
_NO_OPERATION = 0


class Walk:
    """Follows one forward pass through the graph.

    Values are `[token, d]`, and patterns `[sequence, head, query, key]`.
    """

    def __init__(
        self,
        library: Library,
        depth: int,
        points: Collection[HookPoint],
        visit: Callable[[HookPoint, Tensor], Tensor],
        start: int,
        parallel: bool = False,
    ) -> None:
        """Nodes before layer `start` are not computed. The walk ends with the last of `points`, unless that is the
        final residual stream of a walk that started there: then the logits are wanted."""
        self._library, self._points, self._left, self._visit, self._start = library, points, set(points), visit, start
        self._runs_on = start == depth
        self._layer, self._begun, self._skips = 0, False, start > 0
        self._parallel = parallel
        self._writes: dict[int, frozenset[str]] = {}
        """By address, the nodes that hold an attention or MLP output not yet added to the residual stream."""
        self._visited: set[str] = set()
        self._added: set[str] = set()
        """The outputs of the current block that have been added to the residual stream."""
        self._has_attended = False
        self._afterwards: Callable[[Node], None] | None = None
        self._operation = _NO_OPERATION
        self._shift: Tensor | None = None
        self.error: Exception | None = None

    def __call__(self, pointer: Any, before: bool, _: object) -> bool:
        """Handle one node. An exception cannot cross the library, so it is kept for the caller."""
        node = pointer.contents
        try:
            if before:
                self._before(node)
                self._operation, node.op = node.op, _NO_OPERATION if self._skips else node.op
            else:
                node.op = self._operation
                self._after(node)
        except Exception as error:
            self.error, self._skips, self._points = self.error or error, True, ()
            self._operation = node.op if before else self._operation
        return before or self._runs_on or bool(self._left and not self.error)

    def note(self, node: Node, operation: bytes) -> None:
        """Record a node before it runs."""

    def _before(self, node: Node) -> None:
        operation = self._library.ggml_op_name(node.op)
        self.note(node, operation)
        if not node.sources[0]:
            return
        operand = node.sources[0].contents
        if not self._begun and (operation in NORMS or operation in _PRODUCTS):
            self._begun = True
            self._hook(("resid", 0), operand if operation in NORMS else node.sources[1].contents)
        if operation in _PRODUCTS and (projection := _PROJECTION.fullmatch(operand.name)):
            self._on_projection(node, int(projection[1]), projection[2])
        elif operation == b"SOFT_MAX" and not self._has_attended:
            self._has_attended, self._afterwards = True, self._on_pattern
        elif operation in NORMS and self._parallel and self._has_attended and not self.kinds_in(operand):
            self._before_parallel_mlp(operand)
        elif self._writes:
            self._follow(node, operation)

    def _after(self, node: Node) -> None:
        afterwards, self._afterwards = self._afterwards, None
        if afterwards:
            afterwards(node)

    def kinds_in(self, node: Node) -> frozenset[str]:
        return self._writes.get(ctypes.addressof(node), frozenset())

    def _on_projection(self, node: Node, layer: int, name: bytes) -> None:
        is_mlp = name.startswith(b"ffn")
        self._layer, self._has_attended = layer, True
        self._writes[ctypes.addressof(node)] = frozenset({"mlp" if is_mlp else "attn"})
        self._hook(("neuron" if is_mlp else "head", layer), node.sources[1].contents)

    def _follow(self, node: Node, operation: bytes) -> None:
        """Track a sublayer's output from node to node, until it is added to the residual stream."""
        operands = [pointer.contents for pointer in node.sources[:2] if pointer]
        kinds = list(map(self.kinds_in, operands))
        joined = frozenset().union(*kinds)
        is_a_join = operation == b"ADD" and kinds[0] != kinds[1] and not operands[1].name.endswith(b".bias")
        if is_a_join:
            for operand, of_operand in zip(operands, kinds, strict=True):
                for kind in of_operand - self._visited:
                    self._visited.add(kind)
                    self._hook((kind, self._layer), operand)
        if is_a_join and not all(kinds):
            self._added |= joined
            self._afterwards = self._on_sum
        elif joined:
            self._writes[ctypes.addressof(node)] = joined

    def _on_sum(self, node: Node) -> None:
        if self._added == _BOTH:
            if self._shift is not None:
                self._write(node, self._read(node) - self._shift)
            self._layer, self._shift, self._has_attended = self._layer + 1, None, False
            self._writes, self._visited, self._added = {}, set(), set()
            self._skips &= self._layer != self._start
            self._hook(("resid", self._layer), node)
        elif not self._parallel:
            # The MLP's input is the residual stream itself, so what is added for the MLP alone is taken off behind it.
            self._shift = self._hook(("mlp_in", self._layer), node)

    def _before_parallel_mlp(self, resid: Node) -> None:
        if ("mlp_in", self._layer) in self._left:
            unchanged = self._read(resid)
            self._hook(("mlp_in", self._layer), resid)
            self._afterwards = lambda _: self._write(resid, unchanged)

    def _on_pattern(self, node: Node) -> None:
        for point in ("imposed", self._layer), ("pattern", self._layer):
            if point in self._points:
                self._left.discard(point)
                pattern = self._visit(point, self._read(node).view(*reversed(node.sizes)))
                if point[0] == "imposed":
                    self._write(node, pattern)

    def _hook(self, point: HookPoint, node: Node) -> Tensor | None:
        """Visit a hook point, and return the change that was made."""
        if point not in self._points:
            return None
        self._left.discard(point)
        self._skips |= not (self._left or self._runs_on)
        old = self._read(node)
        new = self._visit(point, old)
        if new is old:
            return None
        self._write(node, new)
        return new - old if point[0] == "mlp_in" else None

    def _read(self, node: Node) -> Tensor:
        if node.type != 0 or not self._library.ggml_is_contiguous(node):
            raise self._library.unknown(f"its node {node.name.decode()} is not a plain float32 tensor")
        value = torch.empty(*reversed(node.sizes)).view(-1, node.sizes[0])
        self._library.ggml_backend_tensor_get(node, value.data_ptr(), 0, value.nbytes)
        return value

    def _write(self, node: Node, value: Tensor) -> None:
        value = value.float().contiguous()
        self._library.ggml_backend_tensor_set(node, value.data_ptr(), 0, value.nbytes)
