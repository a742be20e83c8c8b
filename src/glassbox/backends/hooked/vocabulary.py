"""Reads next-token distributions. Unembedding a position costs a small model half of a whole token's pass."""

import hashlib
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from glassbox.backends.hooked.tokenwise import tokenwise
from glassbox.backends.tensors import top_tokens
from glassbox.core.plan import Array

Slots = tuple[Array, Array]
Answers = dict[tuple[bytes, Hashable], object]
"""This holds what was read of earlier distributions, by a hash of the final residual stream and by what was asked."""

_MOST_ANSWERS = 2**17
_MOST_TOKENS = 16
"""A read of more tokens than this at each position is not remembered."""


class Distributions:
    """Gives the distributions at one batch's slots. With `answers`, one that was read before is not computed again."""

    def __init__(self, unembed: Callable[[Tensor], Tensor], final: Tensor, answers: Answers | None = None) -> None:
        self._unembed = unembed
        self._final = final
        self._answers = answers
        self._kept: tuple[Slots, Tensor] | None = None

    def logits(self, slots: Slots) -> Tensor:
        """Return `[slot, vocabulary]`. The last are kept, since a plan's reads mostly want the same ones."""
        if not (self._kept and np.array_equal(self._kept[0], slots)):
            self._kept = slots, tokenwise(self._unembed, self._final[slots])
        return self._kept[1]

    def logprobs(self, slots: Slots, slot_of: Array, tokens: Array) -> Tensor:
        """Return each token's log-probability. `slot_of` gives its index among the slots."""

        def compute(slots: Slots, slot_of: Array, entries: Array) -> Tensor:
            return self.logits(slots).log_softmax(-1)[slot_of, tokens[entries]]

        if len(tokens) > _MOST_TOKENS * len(slots[0]):
            return compute(slots, slot_of, np.arange(len(tokens)))
        return self._recalled(slots, slot_of, tokens.tolist(), compute)

    def top(self, slots: Slots, slot_of: Array, k: int) -> Tensor:
        def compute(slots: Slots, slot_of: Array, _: Array) -> Tensor:
            return top_tokens(self.logits(slots), k)[slot_of]

        if k > _MOST_TOKENS:
            return compute(slots, slot_of, slot_of)
        return self._recalled(slots, slot_of, [("top", k)] * len(slot_of), compute)

    def _recalled(
        self,
        slots: Slots,
        slot_of: Array,
        questions: Sequence[Hashable],
        compute: Callable[[Slots, Array, Array], Tensor],
    ) -> Tensor:
        answers = self._answers
        if answers is None:
            return compute(slots, slot_of, np.arange(len(slot_of)))
        if len(answers) > _MOST_ANSWERS:
            answers.clear()
        vectors = self._final[slots].float().cpu().numpy()
        hashes = [hashlib.blake2b(vector.tobytes(), digest_size=16).digest() for vector in vectors]
        keys = [(hashes[slot], question) for slot, question in zip(slot_of.tolist(), questions, strict=True)]
        missing = np.flatnonzero([key not in answers for key in keys])
        if len(missing):
            wanted, among_wanted = np.unique(slot_of[missing], return_inverse=True)
            values = compute((slots[0][wanted], slots[1][wanted]), among_wanted, missing)
            answers.update(zip((keys[entry] for entry in missing), values.tolist(), strict=True))
        return torch.tensor([answers[key] for key in keys])
