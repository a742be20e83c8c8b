"""Routes the attention of older families, which predate transformers' attention interface, through ours.

Each keeps its own projections and rotary embedding. Only the mixing of values is replaced, and the self-check at load
compares the result with the model's own logits.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from glassbox.backends.hooked.attention import Listener, attend

AttentionOutput = tuple[Tensor, None]

_GPU_KERNELS = ("causal_conv1d_fn", "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
"""Where flash-linear-attention is installed, these call it on any device, though it needs a GPU and 16 bits."""


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Temporarily replace an attribute."""
    attributes = vars(owner)
    had, before = name in attributes, attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if had:
            attributes[name] = before
        else:
            del attributes[name]


def has_route(attention: nn.Module) -> bool:
    """Return whether a module's attention can be routed. Falcon with ALiBi cannot, as its mask encodes positions."""
    return type(attention).__name__ in _ROUTES and not getattr(attention.config, "alibi", False)


@contextmanager
def routed(attentions: Sequence[nn.Module]) -> Iterator[None]:
    with ExitStack() as undo:
        for module in filter(has_route, attentions):
            name = "_old_forward" if hasattr(module, "_old_forward") else "forward"  # A device map wraps the forward.
            undo.enter_context(replaced(module, name, partial(_ROUTES[type(module).__name__], module)))
        yield


@contextmanager
def reference_kernels(attentions: Sequence[nn.Module]) -> Iterator[None]:
    """Run linear attention in plain torch, which is exact on every device and in every precision."""
    with ExitStack() as undo:
        for family in {sys.modules[type(module).__module__] for module in attentions}:
            for name in vars(family).keys() & set(_GPU_KERNELS):
                undo.enter_context(replaced(family, name, inspect.unwrap(getattr(family, name))))
        yield


def _own_forward(
    module: Any, scaling: float, window: int | None, listener: Listener | None, *args: Any, **kwargs: Any
) -> AttentionOutput:
    """Run GPT-J's or GPT-Neo's forward with ours as its `_attn`. Both take their scores in float32."""

    def mixed(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> AttentionOutput:
        mask = None if mask is None else mask.float()
        if window and mask is not None:
            too_far = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril(-window)
            mask = mask.masked_fill(too_far, torch.finfo(mask.dtype).min)
        heads, _ = attend(
            module,
            query.float(),
            key.float(),
            value.float(),
            mask,
            scaling=scaling,
            sliding_window=window,
            listener=listener,
        )
        return heads.transpose(1, 2).to(value.dtype), None

    with replaced(module, "_attn", mixed):
        return type(module).forward(module, *args, **kwargs)


def _gpt_j(module: Any, *args: Any, listener: Listener | None = None, **kwargs: Any) -> AttentionOutput:
    return _own_forward(module, 1 / module.scale_attn, None, listener, *args, **kwargs)


def _gpt_neo(module: Any, *args: Any, listener: Listener | None = None, **kwargs: Any) -> AttentionOutput:
    window = module.config.window_size if module.attention_type == "local" else None
    return _own_forward(module, 1, window, listener, *args, **kwargs)


def _falcon(
    module: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None,
    position_embeddings: tuple[Tensor, Tensor],
    listener: Listener | None = None,
    **_: Any,
) -> AttentionOutput:
    query, key, value = (part.transpose(1, 2) for part in module._split_heads(module.query_key_value(hidden_states)))
    query, key = sys.modules[type(module).__module__].apply_rotary_pos_emb(query, key, *position_embeddings)
    heads, _weights = attend(module, query, key, value, attention_mask, listener=listener)
    return module.dense(heads.flatten(2)), None


_ROUTES: dict[str, Callable[..., AttentionOutput]] = {
    "GPTJAttention": _gpt_j,
    "GPTNeoSelfAttention": _gpt_neo,
    "FalconAttention": _falcon,
}
