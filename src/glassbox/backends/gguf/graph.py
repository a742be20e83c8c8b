"""Follows llama.cpp's graph node by node, and finds a block's points in it by structure, since names change.

    resid0     what the first norm is given
    head       what the product with attn_output.weight (or ssm_out.weight) is given; neuron, with ffn_down.weight
    attn, mlp  the first operand of the next sum that adds no bias
    mlp_in     the result of the first of those sums; the next block's resid, of the second
    pattern    the result of a softmax

The callback asks to hear of every node, so a node's operands are ready, and can be changed, just before it runs.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from glassbox.backends.gguf.library import Library, Node
from glassbox.backends.portable.kernel import HookPoint

_PROJECTION = re.compile(rb"blk\.(\d+)\.(attn_output|ssm_out|ffn_down)\.weight")
_WRITES = {"head": "attn", "neuron": "mlp"}
_NO_OPERATION = 0


class Walk:
    """Follows one pass. Values are `[token, d]`, and patterns `[sequence, head, query, key]`."""

    def __init__(
        self,
        library: Library,
        depth: int,
        points: Collection[HookPoint],
        visit: Callable[[HookPoint, Tensor], Tensor],
        start: int,
    ) -> None:
        """Nodes before layer `start` are not computed. The walk ends with the last of `points`, unless that is the
        final residual stream of a walk that started there: then the logits are wanted."""
        self._library, self._points, self._left, self._visit, self._start = library, points, set(points), visit, start
        self._runs_on = start == depth
        self._layer, self._begun, self._skips = 0, False, start > 0
        self._open: str | None = None
        """The next sum adds this kind of output to the residual stream."""
        self._closing: str | None = None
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
        """Take note of a node, before it runs."""

    def _before(self, node: Node) -> None:
        operation = self._library.ggml_op_name(node.op)
        self.note(node, operation)
        if not self._begun and operation in (b"NORM", b"RMS_NORM"):
            self._begun = True
            self._hook(("resid", 0), node.sources[0].contents)
        elif operation == b"MUL_MAT" and (projection := _PROJECTION.fullmatch(node.sources[0].contents.name)):
            kind = "neuron" if projection[2] == b"ffn_down" else "head"
            self._open, self._layer = _WRITES[kind], int(projection[1])
            self._hook((kind, self._layer), node.sources[1].contents)
        elif operation == b"ADD" and self._open and not node.sources[1].contents.name.endswith(b".bias"):
            self._hook((self._open, self._layer), node.sources[0].contents)
            self._open, self._closing = None, self._open
        elif operation == b"SOFT_MAX":
            self._closing = "pattern"

    def _after(self, node: Node) -> None:
        closing, self._closing = self._closing, None
        if closing == "pattern":
            for point in ("imposed", self._layer), ("pattern", self._layer):
                if point in self._points:
                    self._left.discard(point)
                    pattern = self._visit(point, self._read(node).view(*reversed(node.sizes)))
                    if point[0] == "imposed":
                        self._write(node, pattern)
        elif closing == "attn":
            # The MLP's input is the residual stream itself, so what is added for the MLP alone is taken off behind it.
            self._shift = self._hook(("mlp_in", self._layer), node)
        elif closing == "mlp":
            if self._shift is not None:
                self._write(node, self._read(node) - self._shift)
            self._layer, self._shift = self._layer + 1, None
            self._skips &= self._layer != self._start
            self._hook(("resid", self._layer), node)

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
