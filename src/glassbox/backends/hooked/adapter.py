"""Gives any causal language model a uniform interface: its blocks, embedding, unembedding and architecture."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from glassbox.backends.hooked import families
from glassbox.backends.hooked.attention import IMPLEMENTATION
from glassbox.backends.hooked.block import Block, InlineMlp, Sublayer, first, frozen, input_of, is_norm
from glassbox.backends.hooked.routes import reference_kernels, routed
from glassbox.backends.tensors import FrozenNorm
from glassbox.core.architecture import QKV, Architecture, HookPoint, Layer
from glassbox.core.errors import GlassboxError

_VOCABULARY_STRIP = 8192


class ModelAdapter:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.config = model.config.get_text_config()
        self.trunk = _trunk(model)
        self.head = model.get_output_embeddings()
        self.final_norm = final_norm_of(model)
        embedding = model.get_input_embeddings()
        with align_module_device(embedding):
            self.device: torch.device = embedding.weight.device
        self.hooks_attention = True
        """Whether attention runs through our implementation.

        It is off for a family whose attention that cannot reproduce.
        """
        self.windows: dict[int, int] = {}
        """Maps a layer to the size of its sliding window, for the fast pass, which makes its own masks."""

        modules = blocks_of(model)
        self._attentions = list(map(_attention_of, modules))
        calls = self._observe(modules)
        self.blocks = [_block(module, calls) for module in modules]
        self.like = first(calls[modules[-1]][1])[0, 0]
        self.logit_scale = _named(self.config, families.LOGIT_MULTIPLIER, 1) / _named(
            self.config, families.LOGIT_DIVISOR, 1
        )
        self.architecture = Architecture(
            layers=tuple(self._layer(block, calls) for block in self.blocks),
            d_model=len(self.like),
            d_vocab=len(model.get_input_embeddings().weight),
            d_vocab_out=len(self.head.weight),
            n_ctx=int(_named(self.config, ("max_position_embeddings",), 2**20)),
            parallel=_is_parallel(self.blocks[0], calls),
            soft_cap=_named(self.config, families.LOGIT_CAP),
            has_sinks=any(hasattr(attention, "sinks") for attention in self._attentions),
            short_context=self._short_context(),
        )
        if any(getattr(attention, "is_kv_shared_layer", False) for attention in self._attentions):
            reason = "its later layers reuse the keys and values of earlier ones"
            self.architecture = replace(self.architecture, withdrawn=dict.fromkeys(QKV, reason))

    @cached_property
    def frozen_norm(self) -> FrozenNorm:
        return frozen(self.final_norm, self.like)

    def observe_windows(self) -> None:
        """Find the layers that use a sliding window, by shrinking the window and seeing whose masks change.

        Some families apply the window only in the mask, and never pass it to the attention function.
        """
        size = getattr(self.config, "sliding_window", None)
        if not size:
            return

        def note(layer: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            mask = kwargs.get("attention_mask")
            if mask is not None and mask.ndim == 4 and mask[0, 0, -1, 0] < 0:
                self.windows[layer] = size

        with ExitStack() as undo, torch.no_grad(), self.prepared():
            undo.callback(setattr, self.config, "sliding_window", size)
            self.config.sliding_window = 2
            for layer, attention in enumerate(self._attentions):
                undo.enter_context(attention.register_forward_pre_hook(partial(note, layer), with_kwargs=True))
            self.forward(torch.arange(4)[None])

    @property
    def has_plain_head(self) -> bool:
        """Return whether the unembedding is a plain float32 matrix on the CPU, which may have a faster kernel."""
        return type(self.head) is nn.Linear and self.head.weight.is_cpu and self.head.weight.dtype == torch.float32

    def forward(self, ids: Tensor) -> Any:
        """Run the model.

        It keeps the KV cache on, since otherwise transformers inspects values that a meta model lacks.
        """
        return self.model(input_ids=ids.to(self.device), use_cache=self.device.type == "meta")

    def embed(self, ids: Tensor) -> Tensor:
        return input_of(self.blocks[0].module, lambda: self.forward(ids))

    def sublayer(self, point: HookPoint) -> Sublayer:
        block = self.blocks[point.layer]
        return block.mlp if block.mlp and point.kind in ("mlp_in", "neuron", "mlp") else block.attention

    def writes(self, point: HookPoint, value: Tensor) -> Tensor:
        """Return what each unit of a hook point adds to the residual stream, `[..., unit, d]`."""
        if point.kind == "head":
            return self.sublayer(point).writer(value).by_unit(value, self.architecture.units(point))
        return value.float().unsqueeze(-2)

    def rotation(self, layer: int, resid: Tensor, positions: Tensor) -> dict[str, Any]:
        """Return the positional arguments of a layer's attention, such as its rotary embeddings."""
        attention, rotary = self._attentions[layer], _named(self.trunk, families.ROTARY)
        arguments: dict[str, Any] = {"shared_kv_states": {}} if hasattr(attention, "is_kv_shared_layer") else {}
        if hasattr(attention, "embed_positions"):  # GPT-J's attention holds its own table of angles.
            arguments["position_ids"] = positions
        if rotary is not None:
            by_type = [self.config.layer_types[layer]] if isinstance(getattr(rotary, "rope_type", None), dict) else []
            arguments["position_embeddings"] = rotary(resid, positions, *by_type)
        return arguments

    def logits(self, resid: Tensor, tokens: Tensor | None = None) -> Tensor:
        """Apply the final norm and the unembedding, in float32, for all tokens or only these."""
        normed = (self.final_norm(resid) if self.final_norm else resid).float()
        if tokens is None and self.has_plain_head:
            parts = [self.head.forward(normed.cpu())]
        else:
            columns = map(self.columns, self.strips() if tokens is None else [tokens])
            parts = [nn.functional.linear(normed.to(weight.device), weight, bias) for weight, bias in columns]
        logits = (torch.cat(parts, -1) if len(parts) > 1 else parts[0]).to(resid.device)
        logits = logits if self.logit_scale == 1 else logits * self.logit_scale
        cap = self.architecture.soft_cap
        return torch.tanh(logits / cap) * cap if cap else logits

    def columns(self, tokens: Tensor | slice) -> tuple[Tensor, Tensor | None]:
        """Return some tokens' rows of the unembedding, and their biases."""
        with align_module_device(self.head):  # A device map may have left it on the disk.
            bias = self.head.bias
            return self.head.weight[tokens].float(), None if bias is None else bias[tokens].float()

    def strips(self) -> list[Any]:
        """Split the vocabulary into chunks, to avoid a float32 copy of the whole unembedding."""
        size = len(self.head.weight)
        step = size if self.head.weight.dtype == torch.float32 else _VOCABULARY_STRIP
        return [slice(start, start + step) for start in range(0, size, step)]

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Put the model in evaluation mode with our attention function, and restore it afterwards."""
        with ExitStack() as undo:
            if self.model.training:
                self.model.eval()
                undo.callback(self.model.train)
            undo.enter_context(reference_kernels(self._attentions))
            if self.hooks_attention:
                undo.callback(setattr, self.config, "_attn_implementation", self.config._attn_implementation)
                self.config._attn_implementation = IMPLEMENTATION
                undo.enter_context(routed(self._attentions))
            yield

    def _observe(self, blocks: Sequence[nn.Module]) -> "Calls":
        calls: Calls = {}

        def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
            calls[module] = (args[0] if args else kwargs.get("hidden_states"), output)

        self.hooks_attention = False
        with ExitStack() as handles, torch.no_grad(), self.prepared():
            for module in (inner for block in blocks for inner in block.modules()):
                handles.enter_context(module.register_forward_hook(note, with_kwargs=True))
            self.forward(torch.arange(2)[None])
        self.hooks_attention = True
        return calls

    def _layer(self, block: Block, calls: "Calls") -> Layer:
        recurrent = _named(block.module, families.RECURRENT) is not None
        heads = self.config.linear_num_value_heads if recurrent else self.config.num_attention_heads
        attention = block.attention.module
        n_kv_heads = _named(attention, ("num_kv_heads",), heads // _named(attention, ("num_key_value_groups",), 1))
        carry = _named(block.module, families.CARRY)
        return Layer(
            n_heads=heads,
            n_kv_heads=heads if recurrent else n_kv_heads,
            d_head=calls[block.attention.out][0].shape[-1] // heads if block.attention.out else 0,
            has_mlp=block.mlp is not None,
            d_mlp=calls[block.mlp.out][0].shape[-1] if block.mlp and block.mlp.out else 0,
            recurrent=recurrent,
            carry=1 if carry is None or carry.is_meta else carry.item(),
        )

    def _short_context(self) -> int | None:
        settings = _named(self.config, ("rope_parameters",), {})
        for rope in (settings, *settings.values()):  # Each type of layer may have its own.
            if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
                return int(rope.get("original_max_position_embeddings") or self.config.original_max_position_embeddings)
        return None


Calls = dict[nn.Module, tuple[Any, Any]]
"""Each module's input and output in one forward pass."""


def _named(owner: Any, names: Sequence[str], default: Any = None) -> Any:
    values = (getattr(owner, name, None) for name in names)
    return next((value for value in values if value is not None), default)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return list(_named(_trunk(model), families.BLOCKS))


def final_norm_of(model: nn.Module) -> nn.Module | None:
    return _named(_trunk(model), families.FINAL_NORM)


def _trunk(model: nn.Module) -> nn.Module:
    """Return the innermost module that holds both the token embedding and a list of blocks."""
    embedding = model.get_input_embeddings()  # type: ignore[operator]
    for module in model.modules():
        if isinstance(_named(module, families.BLOCKS), nn.ModuleList) and embedding in module.children():
            return module
    raise GlassboxError("unsupported", f"{type(model).__name__} has no list of blocks. Use a decoder-only transformer.")


def _attention_of(block: nn.Module) -> nn.Module:
    attention = _named(block, families.ATTENTION + families.RECURRENT)
    if attention is None:
        raise GlassboxError("unsupported", f"{type(block).__name__} has no attention that glassbox knows by name.")
    return _named(attention, families.INNER_ATTENTION, attention)


def _block(module: nn.Module, calls: Calls) -> Block:
    norms = [child for child in module.children() if is_norm(child) and child in calls]
    attention, mlp = _attention_of(module), _named(module, families.MLP)
    if attention not in calls:
        raise GlassboxError("unsupported", f"{type(module).__name__} has no attention that glassbox knows by name.")
    mlp_out = _named(mlp, families.MLP_OUT)
    if mlp is None and all(hasattr(module, name) for name in families.INLINE_MLP):
        mlp = InlineMlp(*(getattr(module, name) for name in families.INLINE_MLP))
        mlp_out = mlp[-1]
        calls[mlp] = calls[mlp[0]][0], calls[mlp_out][1]
    # Where a module adds the residual inside itself, the next sublayer's norm is given its output too.
    pre = {inner: norm for inner in (attention, mlp) if inner for norm in norms if calls[norm][1] is calls[inner][0]}

    def sublayer(inner: nn.Module, out: nn.Module | None) -> Sublayer:
        made = first(calls[inner][1])
        return Sublayer(
            module=inner,
            out=out,
            pre=pre.get(inner),
            post=next((norm for norm in norms if calls[norm][0] is made and norm not in pre.values()), None),
            multiplier=_named(module, families.WRITE_MULTIPLIER, 1),
            like=made.flatten(0, -2)[0],
        )

    has_implicit_mlp = _named(module, families.BESIDE_MLP) is not None
    of_mlp = sublayer(mlp, None if has_implicit_mlp else mlp_out) if mlp else None
    return Block(module, sublayer(attention, _named(attention, families.ATTENTION_OUT)), of_mlp, has_implicit_mlp)


def _is_parallel(block: Block, calls: Calls) -> bool:
    if block.mlp is None:
        return False
    read, entered = calls[block.mlp.pre or block.mlp.module][0], calls[block.module][0]
    return read is entered or (not read.is_meta and torch.equal(read, entered.to(read)))
