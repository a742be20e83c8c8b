"""An attention function for transformers' attention interface, which lets a listener read and change each call.

The checkpoint's own module still computes, rotates and normalizes the queries, keys and values. The listener arrives as
a keyword argument of the forward pass, so no state is kept between passes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

IMPLEMENTATION = "glassbox"
_POSITIONS = ("position_ids", "cache_position")
"""Models pass these on to their attention function, which has no use for them."""


@dataclass
class AttentionCall:
    """One call of attention. Tensors are `[line, head, cell, d]`, as transformers has them."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    """The mask is added to the scores."""
    scaling: float
    softcap: float | None
    window: int | None
    sinks: Tensor | None = None
    """Attention sinks: one extra score for each head, for attending to nothing, as in gpt-oss."""
    imposed: Tensor | None = None
    """A pattern that replaces the one computed from the queries and keys."""

    def ungroup(self) -> None:
        """Give each query head its own copy of its keys and values."""
        copies = self.q.shape[1] // self.k.shape[1]
        if copies > 1:
            self.k, self.v = self.k.repeat_interleave(copies, 1), self.v.repeat_interleave(copies, 1)

    def pattern(self) -> Tensor:
        self.ungroup()
        if self.imposed is not None:
            return self.imposed
        scores = self.q @ self._centred_keys().mT * self.scaling
        if self.softcap:
            scores = torch.tanh(scores / self.softcap) * self.softcap
        if self.mask is not None:
            scores = scores + self.mask
        n_keys = scores.shape[-1]
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.to(scores)[:, None, None].expand(*scores.shape[:-1], 1)], -1)
        return scores.softmax(-1, dtype=torch.float32)[..., :n_keys].to(self.q.dtype)

    def output(self) -> Tensor:
        """Return the heads' outputs, as `[line, cell, head, d]`."""
        self.ungroup()
        if self.softcap or self.sinks is not None or self.imposed is not None:
            return (self.pattern() @ self.v).transpose(1, 2)
        keys = self._centred_keys()
        return scaled_dot_product_attention(self.q, keys, self.v, self.mask, scale=self.scaling).transpose(1, 2)

    def _centred_keys(self) -> Tensor:
        """Subtract a common vector from all keys, which leaves the softmax unchanged and reduces rounding error.

        In Pythia the shared part is so large that its rounding moves the logits. The second token's key is subtracted,
        since the first token's is an outlier.
        """
        if self.softcap or self.sinks is not None or self.k.dtype != torch.float32:
            return self.k
        return self.k - self.k[:, :, :2][:, :, -1:].detach()


Listener = Callable[[AttentionCall], None]
"""A listener may change the call before it is computed."""


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    listener: Listener | None = None,
    **more: Any,
) -> tuple[Tensor, None]:
    # Such an argument may matter only in long rows, as sparse attention's indices do. The model's own attention serves.
    if unknown := [name for name, given in more.items() if isinstance(given, Tensor) and name not in _POSITIONS]:
        raise TypeError(f"This attention cannot apply {unknown[0]}.")
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    call = AttentionCall(query, key, value, attention_mask, scaling, softcap, sliding_window, s_aux)
    if listener:
        listener(call)
    return call.output().contiguous(), None


AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, eager_mask)
