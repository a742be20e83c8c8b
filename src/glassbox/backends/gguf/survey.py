"""Follows one whole pass of llama.cpp, to learn a model's weights, its norms and the form of its blocks."""

import ctypes
from typing import NamedTuple

from glassbox.backends.gguf.graph import NORMS, Walk
from glassbox.backends.gguf.library import Library, Node
from glassbox.backends.portable.kernel import HookPoint


class Norm(NamedTuple):
    is_rms: bool
    eps: float
    name: str
    """Its gain and bias go by this name."""


class Survey(Walk):
    def __init__(self, library: Library) -> None:
        super().__init__(library, 0, (), lambda _, value: value, 0)
        self.weights: dict[str, Node] = {}
        self.last_norm = Norm(True, 0, "")
        self.post_norms: dict[HookPoint, Norm] = {}
        """These norms stand behind the output projection of some heads or neurons."""
        self.is_parallel = False

    def note(self, node: Node, operation: bytes) -> None:
        if self._library.ggml_get_name(node) != ctypes.addressof(node) + Node.name.offset:
            raise self._library.unknown("its tensors are laid out in a new way")
        operands = [pointer.contents for pointer in node.sources if pointer]
        names = [each.name.decode() for each in operands if each.op == 0 and each.name.endswith((b".weight", b".bias"))]
        self.weights |= {each.name.decode(): each for each in operands if each.name.decode() in names}
        if operation in NORMS:
            self.last_norm = Norm(operation == b"RMS_NORM", node.op_params[0], "")
        elif operation == b"MUL" and names and self._library.ggml_op_name(operands[0].op) in NORMS:
            self.last_norm = self.last_norm._replace(name=names[0].removesuffix(".weight"))
            for kind in self.kinds_in(operands[0]):
                self.post_norms["head" if kind == "attn" else "neuron", self._layer] = self.last_norm
        if names and ".ffn_down" in names[0] and "attn" not in self._added:
            self.is_parallel = True
