"""The check at load. Right logits do not prove right labels, so each kind of site must prove its own.

A kind that fails is withdrawn, with the reason. If the fast pass disagrees with the plain one, the plain one serves.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from glassbox.backends.hooked import families
from glassbox.backends.hooked.anatomy import Anatomy
from glassbox.backends.hooked.executor import Executor
from glassbox.core.architecture import QKV, Kind, Point
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Activations, Array, Direct, Donors, Edit, Plan, Read, Scores, Variant

_TOKENS = 10
_COLUMNS = 256
_TOLERANCE = {torch.float32: 2e-3, torch.float64: 2e-3, torch.float16: 5e-2, torch.bfloat16: 1e-1}
"""Relative error. Rounding stays far below it, and a missing term far above."""


def checked_executor(model: nn.Module, memory: int) -> tuple[Executor, list[str]]:
    """An executor that offers only what passed, and a note for each thing that did not."""
    executor = Executor(Anatomy(model), memory)
    anatomy, notes = executor.anatomy, []
    executor.fast = False
    check = _Check(executor)
    if not _holds(check.logits):
        anatomy.listens = False
        if not _holds(check.logits):
            raise GlassboxError(
                "unsupported",
                f"{type(model).__name__}'s logits cannot be reproduced from its last stream, so no site can be "
                "trusted. Use float32, or a model of a supported family.",
            )

    tests: list[tuple[Callable[[], bool], tuple[Kind, ...], str]] = [
        (check.writes, ("attn", "mlp", "head", "neuron", "mlp_in", *QKV), "the sublayers do not sum to the stream"),
        (lambda: check.parts("head", "attn"), ("head", *QKV), "the heads do not sum to their sublayer"),
        (lambda: check.parts("neuron", "mlp"), ("neuron",), "the neurons do not sum to their MLP"),
        (check.patterns, ("pattern", *QKV), "its attention cannot be listened to"),
        (lambda: check.receivers(*QKV), QKV, "a head's input cannot be edited alone"),
        (lambda: check.receivers("mlp_in"), ("mlp_in",), "an MLP's input cannot be edited alone"),
    ]
    for test, kinds, reason in tests:
        if anatomy.architecture.points(kinds[0]) and not _holds(test):
            withdrawn = {**dict.fromkeys(kinds, reason), **anatomy.architecture.withdrawn}
            anatomy.architecture = replace(anatomy.architecture, withdrawn=withdrawn)
            notes.append(f"Sites of the kinds {', '.join(kinds)} are withdrawn: {reason}.")
    if not _holds(check.edits):
        raise GlassboxError("unsupported", f"Edits to {type(model).__name__} do not read back. Use another family.")

    executor.fast = _has_shortcuts(anatomy) and _holds(check.fast)
    if not executor.fast:
        notes.append("Every variant runs a whole forward pass, since the shortcuts do not hold in this model.")
    executor.cache.clear()
    return executor, notes


def _holds(test: Callable[[], bool]) -> bool:
    """An unknown family may fail in any way."""
    try:
        return test()
    except (GlassboxError, RuntimeError, TypeError, ValueError, LookupError, AttributeError):
        return False


def _has_shortcuts(anatomy: Anatomy) -> bool:
    architecture = anatomy.architecture
    return not (
        architecture.withdrawn.keys() - {"neuron"}
        or any(layer.recurrent for layer in architecture.layers)
        or any(getattr(anatomy.config, name, None) for name in families.LOCAL_ATTENTION)
        or any(parameter.is_meta for parameter in anatomy.model.parameters())
    )


class _Check:
    def __init__(self, executor: Executor) -> None:
        self._executor, self._anatomy = executor, executor.anatomy
        architecture = self._anatomy.architecture
        self._random = np.random.default_rng(0)
        self._length = length = min(_TOKENS, architecture.context)
        self._row, other = map(tuple, self._random.integers(architecture.vocabulary, size=(2, length)).tolist())
        self._other = Donors([(self._row[: length // 2] + other[length // 2 :],)], [0], np.arange(length)[None])
        columns = self._random.permutation(architecture.outputs)[:_COLUMNS]
        self._scores = Scores(np.zeros_like(columns), np.full_like(columns, length - 1), columns, normalized=False)

    def _run(self, reads: Sequence[Read], *variants: Variant) -> list[Array]:
        return self._executor.run(Plan([self._row], reads, variants or [()]))

    def _close(self, found: Array, expected: Array) -> bool:
        error = np.linalg.norm(found - expected)
        return bool(error <= _TOLERANCE[self._anatomy.like.dtype] * np.linalg.norm(expected - expected.mean()))

    def logits(self) -> bool:
        """The last lens equals the logits of the untouched model."""
        listens, self._anatomy.listens = self._anatomy.listens, False
        with torch.no_grad(), self._anatomy.prepared():
            expected = self._anatomy.forward(torch.tensor([self._row])).logits[0, -1].float().cpu().numpy()
        self._anatomy.listens = listens
        found, expected = self._run([self._scores])[0][0], expected[self._scores.tokens]
        # 16-bit logits are rounded at their own size, which may be far above their spread.
        return self._close(found, expected) or np.allclose(
            found, expected, 4 * torch.finfo(self._anatomy.like.dtype).eps
        )

    def writes(self) -> bool:
        points = self._anatomy.architecture.points("resid", "attn", "mlp")
        value = dict(zip(points, self._run([Activations(point) for point in points]), strict=True))
        return all(
            self._close(
                np.sum([value[p][:, :, 1:] for p in points if p.layer == layer], 0),
                value[Point("resid", layer + 1)][:, :, 1:],
            )
            for layer in range(self._anatomy.architecture.depth)
        )

    def parts(self, part: Kind, whole: Kind) -> bool:
        weights = self._random.normal(size=len(self._scores.tokens))
        parts = self._anatomy.architecture.points(part)
        points = [*parts, *(Point(whole, point.layer) for point in parts)]
        found = self._run([Direct(point, self._scores, weights) for point in points])
        sizes = np.array([np.abs(each).sum() for each in found[: len(parts)]])
        summed, expected = np.array([each.sum() for each in found]).reshape(2, -1)
        return bool((np.abs(summed - expected) <= _TOLERANCE[self._anatomy.like.dtype] * sizes).all())

    def patterns(self) -> bool:
        found = self._run([Activations(point) for point in self._anatomy.architecture.points("pattern")])
        later = np.triu(np.ones((self._length, self._length), bool), 1)[:, None]
        return all(np.allclose(each.sum(-1), 1, atol=0.05) and not (each * later).any() for each in found)

    def receivers(self, *kinds: Kind) -> bool:
        """An edit of weight zero changes nothing, so the receiver's input is wired as we think. A real one does."""
        points = [self._anatomy.architecture.points(kind)[0] for kind in kinds]
        noise = self._random.normal(size=(1, self._length, self._anatomy.architecture.width))
        idle = tuple(Edit(point, noise, weight=0) for point in points)
        (found,) = self._run([self._scores], (), idle, *((Edit(point, noise),) for point in points))
        return self._close(found[1], found[0]) and not any(np.array_equal(each, found[0]) for each in found[2:])

    def _samples(self) -> list[Point]:
        """A point of each kind, in the last layer that has one."""
        kinds: tuple[Kind, ...] = ("resid", "head", "attn", "neuron", "mlp")
        return [points[-1] for kind in kinds if (points := self._anatomy.architecture.points(kind))]

    def edits(self) -> bool:
        """Each edit reads back, and an edit to a write moves the stream by as much."""
        final = self._anatomy.architecture.final
        points = self._samples()
        reads = [Activations(point) for point in (final, *points)]
        stream, *found = self._run(reads, (), *((Edit(point, None),) for point in points))
        for index, (point, value) in enumerate(zip(points, found, strict=True), 1):
            moved = (
                point.kind != "mlp"
                or point.layer != final.layer - 1
                or self._close(stream[index] + value[0], stream[0])
            )
            if value[index].any() or not moved or (value[0].any() and np.array_equal(stream[index], stream[0])):
                return False
        return True

    def fast(self) -> bool:
        early = self._anatomy.architecture.points("head", "mlp")[:2]
        variants = [(), *((Edit(point, self._other),) for point in early + self._samples())]
        (expected,) = self._run([self._scores], *variants)
        self._executor.fast = True
        self._executor.cache.clear()
        (found,) = self._run([self._scores], *variants)
        return all(self._close(one, other) for one, other in zip(found, expected, strict=True))
