"""Runs forward passes of a GGUF file in llama.cpp, as a *host* for `portable/kernel.py`.

It first surveys one whole pass, to learn the model's weights, its norms and the structure of its blocks.
"""

import ctypes
import ctypes as c
import os
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import psutil
import torch
from torch import Tensor

from glassbox.backends.gguf.graph import NORMS, Walk
from glassbox.backends.gguf.library import Batch, EvalCallback, Library, Node
from glassbox.backends.portable.kernel import HookPoint
from glassbox.backends.tensors import FrozenNorm, OutputProjection
from glassbox.core.architecture import Architecture, Layer
from glassbox.core.errors import GlassboxError


class Norm(NamedTuple):
    is_rms: bool
    eps: float
    name: str
    """The name of its gain and bias tensors."""


class Survey(Walk):
    def __init__(self, library: Library) -> None:
        super().__init__(library, 0, (), lambda _, value: value, 0)
        self.weights: dict[str, Node] = {}
        self.last_norm = Norm(True, 0, "")
        self.post_norms: dict[HookPoint, Norm] = {}
        """The norms that follow the output projection of some heads or neurons."""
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


_CELLS = 256
"""llama.cpp rounds each sequence's cache up to a multiple of this."""
_CACHE_BYTES, _LOGITS = 2**29, 2**25


class GgufHost:
    def __init__(self, library: Library, path: Path, gpu_layers: int | None, tensor_split: Sequence[float]) -> None:
        self.library = library
        self.model = library.llama_model_load_from_file(
            os.fsencode(path), library.model_params(gpu_layers, tensor_split)
        )
        if not self.model:
            cause = library.errors[0].split(": ", 1)[-1][:300] if library.errors else "it gave no reason"
            raise GlassboxError(
                "bad_model",
                f"llama.cpp cannot load '{path.name}': {cause}. If it is cut short, fetch it again. If its family is "
                "new, name a newer build in GLASSBOX_LLAMA_DIR.",
            )
        self._depth, self._width = library.llama_model_n_layer(self.model), library.llama_model_n_embd(self.model)
        self._vocabulary = library.llama_vocab_n_tokens(library.llama_model_get_vocab(self.model))
        self.tokens = min(512, max(64, _LOGITS // self._vocabulary))
        self._context, self._cells, self._sequences = None, 0, 0
        self._walk: Walk | None = None
        self._short_context: int | None = None
        self._callback = EvalCallback(lambda *given: self._walk(*given))  # type: ignore[misc]
        self.writer = lru_cache(2)(self._writer)
        survey = Survey(library)
        self._decode(torch.zeros(1, 2), survey)
        self.weights, self._survey = survey.weights, survey
        if any(name.startswith("rope_factors") for name in self.weights):
            self._short_context = int(self.setting("*.rope.scaling.original_context_length"))

    def setting(self, key: str) -> str:
        """Read one of the file's settings. `*` stands for the file's architecture."""
        if key.startswith("*"):
            key = self.setting("general.architecture") + key[1:]
        text = c.create_string_buffer(256)
        self.library.llama_model_meta_val_str(self.model, key.encode(), text, len(text))
        return text.value.decode(errors="replace")

    @cached_property
    def architecture(self) -> Architecture:
        layers = []
        for layer in range(self._depth):
            out, down = self._projection(("head", layer)), self._projection(("neuron", layer))
            has_experts = f"{down}_exps.weight" in self.weights
            has_mlp = has_experts or f"{down}.weight" in self.weights
            if not has_mlp and layer and self.setting("*.nextn_predict_layers"):
                break  # Layers for drafting further tokens, which an ordinary pass does not run.
            if not has_mlp or f"{out}.weight" not in self.weights:
                family = self.setting("general.architecture")
                raise GlassboxError(
                    "unsupported", f"local-gguf cannot follow a {family} graph. Use local-full or ndif."
                )
            recurrent = out.endswith("ssm_out")
            heads = int(self.setting("*.ssm.time_step_rank")) if recurrent else self._heads("head_count")
            inputs = self.weights[f"{out}.weight"].sizes[0]
            neurons = 0 if has_experts else self.weights[f"{down}.weight"].sizes[0]
            shared = heads if recurrent else self._heads("head_count_kv") or heads
            layers.append(Layer(heads, shared, inputs // heads, True, neurons, recurrent))
        self._depth, context = len(layers), self.library.llama_model_n_ctx_train(self.model)
        cap = float(self.setting("*.final_logit_softcapping") or 0) or None
        return Architecture(
            layers=tuple(layers),
            d_model=self._width,
            d_vocab=self._vocabulary,
            d_vocab_out=self._vocabulary,
            n_ctx=context,
            parallel=self._survey.is_parallel,
            soft_cap=cap,
            has_sinks="blk.0.attn_sinks.weight" in self.weights,
            short_context=self._short_context,
        )

    def forward(
        self, ids: Tensor, points: list[HookPoint], visit: Callable[[HookPoint, Tensor], Tensor], start: int
    ) -> None:
        """Run a pass.

        The last hook point is visited once the library has returned, since reading the logits calls it again.
        """
        last, background = points[-1], [torch.zeros(*ids.shape, self._width)]

        def shaped(point: HookPoint, value: Tensor) -> Tensor:
            if point[0] == "pattern":
                return visit(point, value[..., : ids.shape[1]].transpose(1, 2))
            if point[0] == "imposed":
                own = value[..., : ids.shape[1]]  # The cache has more cells than there are tokens.
                imposed = visit(point, torch.zeros_like(own).transpose(1, 2)).transpose(1, 2)
                own.copy_(torch.where(imposed.any(-1, keepdim=True), imposed, own))
                return value
            before = self._reordered(point, value.view(*ids.shape, -1))
            if point == last:
                background[0] = before
                return value
            after = visit(point, before)
            return value if after is before else self._reordered(point, after, back=True).view_as(value)

        # llama.cpp chooses LongRoPE's factors by the size of its context, which an earlier row may have enlarged.
        if self._short_context and ids.shape[1] <= self._short_context < self._cells:
            self._open_context(self._cells_for(ids.shape[1]))
        if start < self._depth:
            self._decode(ids, Walk(self.library, self._depth, points, shaped, start, self._survey.is_parallel))
        visit(last, background[0])

    def output(self, row: Sequence[int]) -> Tensor:
        self._decode(torch.tensor([row]), Survey(self.library))
        return self._logits(len(row))[-1]

    def lines(self, length: int) -> int:
        """Return how many prompts a pass may hold.

        Each has a cache of its own, so none can affect another's rounding.
        """
        cached = self._cells_for(length) * self._depth * 8 * self._width // max(1, self._heads("head_count"))
        return max(1, min(self.tokens // length, 64, _CACHE_BYTES // (cached * max(1, self._heads("head_count_kv")))))

    def logits(self, resid: Tensor) -> Tensor:
        """Return llama.cpp's own logits, from a pass that skips every block and goes on from this residual stream."""
        final, parts = ("resid", self._depth), []
        for part in resid.split(self.tokens // 4):
            # A single token would go through other kernels, which round otherwise.
            padded = torch.cat([part, part[-1:].expand(-len(part) % 4, -1)])
            walk = Walk(self.library, self._depth, [final], lambda *_, padded=padded: padded, self._depth)
            self._decode(torch.zeros(1, len(padded)), walk)
            parts.append(self._logits(len(part)))
        return torch.cat(parts)

    def norm(self, resid: Tensor) -> Tensor:
        return self._normed(self._survey.last_norm, resid)

    def _normed(self, norm: Norm, value: Tensor) -> Tensor:
        gain = self._dequantized(f"{norm.name}.weight")[0] if norm.name else torch.ones(self._width)
        if norm.is_rms:
            return torch.nn.functional.rms_norm(value, gain.shape, gain, norm.eps)
        return torch.nn.functional.layer_norm(value, gain.shape, gain, self._bias(norm.name, self._width), norm.eps)

    def columns(self, tokens: tuple[int, ...], like: Tensor) -> tuple[Tensor, Tensor]:
        name = "output.weight" if "output.weight" in self.weights else "token_embd.weight"
        return self._dequantized(name, tokens), self._bias("output", self._vocabulary)[list(tokens)]

    def _writer(self, point: HookPoint) -> OutputProjection:
        name = self._projection(point)
        weight, bias = self._reordered(point, self._dequantized(f"{name}.weight")).T, self._bias(name, self._width)
        post = self._survey.post_norms.get(point)
        return OutputProjection(weight, bias, FrozenNorm(partial(self._normed, post), bias) if post else None)

    def _projection(self, point: HookPoint) -> str:
        kind, layer = point
        mixer = "ssm_out" if f"blk.{layer}.ssm_out.weight" in self.weights else "attn_output"
        return f"blk.{layer}.{mixer if kind == 'head' else 'ffn_down'}"

    def _heads(self, name: str) -> int:
        text = self.setting(f"*.attention.{name}")
        return int(text) if text.isdigit() else 0

    def _reordered(self, point: HookPoint, value: Tensor, back: bool = False) -> Tensor:
        """Reorder the value heads of linear attention, which a checkpoint groups by key head and a
        GGUF file interleaves.
        """
        if point[0] != "head" or not self.architecture.layers[point[1]].recurrent:
            return value
        layer = self.architecture.layers[point[1]]
        keys = int(self.setting("*.ssm.group_count"))
        shape = (keys, layer.n_heads // keys) if back else (layer.n_heads // keys, keys)
        return value.unflatten(-1, (*shape, -1)).transpose(-3, -2).flatten(-3)

    def _bias(self, name: str, size: int) -> Tensor:
        return self._dequantized(f"{name}.bias")[0] if f"{name}.bias" in self.weights else torch.zeros(size)

    def _dequantized(self, name: str, rows: Sequence[int] | None = None) -> Tensor:
        """Return a weight matrix as floats, `[out, in]`."""
        node = self.weights[name]
        data = np.empty((node.sizes[1] if rows is None else len(rows), node.strides[1]), np.uint8)
        for part, row in [(data, 0)] if rows is None else zip(data, rows, strict=True):
            self.library.ggml_backend_tensor_get(node, part.ctypes.data, row * node.strides[1], part.nbytes)
        return torch.tensor(gguf.dequantize(data, gguf.GGMLQuantizationType(node.type)))

    def _logits(self, count: int) -> Tensor:
        return torch.tensor(
            np.ctypeslib.as_array(self.library.llama_get_logits(self._context), (count, self._vocabulary))
        )

    def _cells_for(self, length: int) -> int:
        return -(-length // _CELLS) * _CELLS

    def _decode(self, ids: Tensor, walk: Walk) -> None:
        library, (lines, length) = self.library, ids.shape
        if lines > self._sequences or length > self._cells:
            self._open_context(self._cells_for(length))
        owners = np.arange(lines, dtype=np.int32)
        arrays = (
            ids.numpy().astype(np.int32),
            np.tile(np.arange(length, dtype=np.int32), lines),
            np.ones(ids.numel(), np.int32),
            (owners.ctypes.data + owners.itemsize * owners.astype(np.uintp)).repeat(length),
            np.ones(ids.numel(), np.int8),  # The last block keeps only the tokens whose output is asked for.
        )
        tokens, *others = (array.ctypes.data for array in arrays)
        self._walk = walk
        library.llama_memory_clear(library.llama_get_memory(self._context), False)
        status = library.llama_decode(self._context, Batch(ids.numel(), tokens, None, *others))
        if walk.error:
            raise walk.error
        if status:
            raise GlassboxError("crashed", f"llama.cpp failed a pass ({status}): {' '.join(library.errors[-1:])}")

    def _open_context(self, cells: int) -> None:
        if self._context:
            self.library.llama_free(self._context)
        sequences = self.lines(max(1, cells - _CELLS + 1))
        threads = min(psutil.cpu_count(logical=False) or 1, len(getattr(os, "sched_getaffinity", range)(0)) or 2**10)
        allowed = os.environ.get("OMP_NUM_THREADS", "")  # Its threads spin, so two processes on one core crawl.
        threads = min(threads, int(allowed) or threads) if allowed.isdecimal() else threads
        params = self.library.context_params(sequences, cells, max(self.tokens, cells), threads, self._callback)
        self._context = self.library.llama_init_from_model(self.model, params)
        self._cells, self._sequences = (cells, sequences) if self._context else (0, 0)
        if not self._context:
            cause = " ".join(self.library.errors[-1:])
            raise GlassboxError("out_of_memory", f"llama.cpp has no room for a pass: {cause} Lower gpu_layers.")
