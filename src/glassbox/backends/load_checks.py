"""The self-check at load. Correct logits do not prove that hook points are labelled correctly, so each kind is tested.

A kind of site that fails is *withdrawn*: it cannot be used with this model, and the reason is recorded.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

import numpy as np
import torch

from glassbox.backends.devices import is_device_failure, is_out_of_memory
from glassbox.core.architecture import QKV, Architecture, HookPoint, Kind
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import (
    Activations,
    Array,
    DirectLogitAttribution,
    Intervention,
    Plan,
    Read,
    Scores,
    SourceRuns,
    Variant,
)
from glassbox.core.tokenizer import Tokens

RunPlan = Callable[[Plan], list[Array]]

_TOKENS = 10
_COLUMNS = 256
_WHOLES: dict[Kind, Kind] = {"head": "attn", "neuron": "mlp"}
_TOLERANCE = {torch.float32: 2e-3, torch.float64: 2e-3, torch.float16: 5e-2, torch.bfloat16: 1e-1}
"""The relative error allowed. Rounding stays far below it, and a missing term far above."""


def holds(test: Callable[[], bool]) -> bool:
    """Run a test, treating any exception as a failure unless it comes from the machine or the service."""
    try:
        return test()
    except GlassboxError as error:
        if error.code not in ("unsupported", "not_finite"):
            raise
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError) as error:
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
        if is_out_of_memory(error):
            raise GlassboxError("out_of_memory", f"The check at load ran out of memory: {cause}. Free some.") from None
        if is_device_failure(error):
            raise GlassboxError(
                "crashed", f"The GPU failed during the check at load: {cause}. Start again, or use the device cpu."
            ) from None
    return False


def unreproducible() -> GlassboxError:
    return GlassboxError(
        "unsupported",
        "This model's logits cannot be reproduced from its final residual stream, so no site can be trusted. Use "
        "float32, or a model of a supported family.",
    )


class LoadCheck:
    def __init__(
        self, run: RunPlan, architecture: Architecture, dtype: torch.dtype, layers: Container[int] | None = None
    ) -> None:
        """`layers` are those to look at, if not all."""
        self._execute, self._architecture, self._dtype = run, architecture, dtype
        self._layers = range(architecture.n_layers) if layers is None else layers
        self._random = np.random.default_rng(0)
        self._length = length = min(_TOKENS, architecture.n_ctx)
        self._row, other = map(tuple, self._random.integers(architecture.d_vocab, size=(2, length)).tolist())
        self._other = SourceRuns([(self._row[: length // 2] + other[length // 2 :],)], [0], np.arange(length)[None])
        columns = self._random.permutation(architecture.d_vocab_out)[:_COLUMNS]
        self._scores = Scores(np.zeros_like(columns), np.full_like(columns, length - 1), columns, normalized=False)

    def sites(self) -> tuple[Architecture, list[str]]:
        """Return the architecture without the kinds of site that fail, and a note for each."""
        tests: list[tuple[Callable[[], bool], tuple[Kind, ...], str]] = [
            (
                self._writes,
                ("attn", "mlp", "head", "neuron", "mlp_in", *QKV),
                "the sublayers do not sum to the residual stream",
            ),
            (lambda: self._parts("head", "attn"), ("head", *QKV), "the heads do not sum to their sublayer"),
            (lambda: self._parts("neuron", "mlp"), ("neuron",), "the neurons do not sum to their MLP"),
            (self._patterns, ("pattern", *QKV), "its attention cannot be listened to"),
            (lambda: self._receivers(*QKV), QKV, "a head's input cannot be patched alone"),
            (lambda: self._receivers("mlp_in"), ("mlp_in",), "an MLP's input cannot be patched alone"),
        ]
        notes: list[str] = []
        for test, kinds, reason in tests:
            if self._architecture.points(kinds[0]) and not holds(test):
                withdrawn = {**dict.fromkeys(kinds, reason), **self._architecture.withdrawn}
                self._architecture = replace(self._architecture, withdrawn=withdrawn)
                notes.append(f"Sites of the kinds {', '.join(kinds)} are withdrawn: {reason}.")
        if not holds(self._interventions):
            raise GlassboxError(
                "unsupported", "Interventions on this model do not read back. Use another family or backend."
            )
        return self._architecture, notes

    def _points(self, *kinds: Kind) -> list[HookPoint]:
        return [point for point in self._architecture.points(*kinds) if point.layer in self._layers]

    def _run(self, reads: Sequence[Read], *variants: Variant) -> list[Array]:
        return self._execute(Plan([self._row], reads, variants or [()]))

    def _close(self, measured: Array, expected: Array) -> bool:
        error = np.linalg.norm(measured - expected)
        return bool(error <= _TOLERANCE[self._dtype] * np.linalg.norm(expected - expected.mean()))

    def logits(self, untouched: Callable[[Tokens, Array], Array]) -> bool:
        """Check that the last layer's lens equals the model's own logits, which `untouched` gives for a row and some
        tokens.
        """
        measured, expected = self._run([self._scores])[0][0], untouched(self._row, self._scores.tokens)
        # 16-bit logits are rounded at their own size, which may be far above their spread.
        return self._close(measured, expected) or np.allclose(measured, expected, 4 * torch.finfo(self._dtype).eps)

    def _writes(self) -> bool:
        summed = self._points("resid", "attn", "mlp")
        points = list({*summed, *(HookPoint("resid", point.layer + 1) for point in summed)})
        value = dict(zip(points, (v[:, :, 1:] for v in self._run([Activations(p) for p in points])), strict=True))

        def sums_up(layer: int) -> bool:
            total = np.sum([value[point] for point in summed if point.layer == layer], 0)
            return self._close(total * self._architecture.layers[layer].carry, value[HookPoint("resid", layer + 1)])

        return all(map(sums_up, {point.layer for point in summed}))

    def _parts(self, part: Kind, whole: Kind) -> bool:
        weights = self._random.normal(size=len(self._scores.tokens))
        parts = self._points(part)
        points = [*parts, *(HookPoint(whole, point.layer) for point in parts)]
        results = self._run([DirectLogitAttribution(point, self._scores, weights) for point in points])
        sizes = np.array([np.abs(result).sum() for result in results[: len(parts)]])
        summed, expected = np.array([result.sum() for result in results]).reshape(2, -1)
        return bool((np.abs(summed - expected) <= _TOLERANCE[self._dtype] * sizes).all())

    def _patterns(self) -> bool:
        patterns = self._run([Activations(point) for point in self._points("pattern")])
        later = np.triu(np.ones((self._length, self._length), bool), 1)[:, None]
        totals = np.concatenate([pattern.sum(-1).ravel() for pattern in patterns])
        least = 0 if self._architecture.has_sinks else 0.95
        is_causal = not any((pattern * later).any() for pattern in patterns)
        return is_causal and bool(totals.any() and least <= totals.min() and totals.max() <= 1.05)

    def _receivers(self, *kinds: Kind) -> bool:
        """Check that a receiver's input is wired as we think: weight zero changes nothing, and a real patch does."""
        points = [self._architecture.points(kind)[0] for kind in kinds]
        noise = self._random.normal(size=(1, self._length, self._architecture.d_model))
        idle = tuple(Intervention(point, noise, weight=0) for point in points)
        (logits,) = self._run([self._scores], (), idle, *((Intervention(point, noise),) for point in points))
        return self._close(logits[1], logits[0]) and not any(
            np.array_equal(patched, logits[0]) for patched in logits[2:]
        )

    def _samples(self) -> list[HookPoint]:
        """Return a hook point of each kind, in the last layer that has one."""
        kinds: tuple[Kind, ...] = ("resid", "head", "attn", "neuron", "mlp")
        return [point for kind in kinds for point in self._architecture.points(kind)[-1:]]

    def _interventions(self) -> bool:
        """Check that each intervention can be read back, and that one on an output moves the
        residual stream equally.
        """
        final = self._architecture.final
        points = self._samples()
        reads = [Activations(point) for point in (final, *points)]
        resid, *values = self._run(reads, (), *((Intervention(point, None),) for point in points))
        for index, (point, value) in enumerate(zip(points, values, strict=True), 1):
            is_last_write = point == HookPoint("mlp", final.layer - 1)
            carried = self._architecture.carried(point, final)
            moved = not is_last_write or self._close(resid[index] + carried * value[0], resid[0])
            # Early in training, a sublayer's output projection may still be zero.
            whole = point._replace(kind=_WHOLES.get(point.kind, point.kind))
            writes = np.ptp(values[points.index(whole)][0], axis=1).any() if whole in points else value[0].any()
            if value[index].any() or not moved or (writes and np.array_equal(resid[index], resid[0])):
                return False
        return True

    def same_as(self, other: RunPlan) -> bool:
        early = self._architecture.points("head", "mlp")[:2]
        variants = [(), *((Intervention(point, self._other),) for point in early + self._samples())]
        # Around a circuit, the fast pass leaves heads out. It does that only in a batch of such variants.
        heads = self._architecture.points("head")
        others = {point: tuple(range(1, self._architecture.units(point))) for point in heads[-1:]}
        around = tuple(Intervention(point, self._other, units) for point, units in others.items() if units)
        expected = self._run([self._scores], *variants, around)[0]
        measured = np.concatenate([other(Plan([self._row], [self._scores], some))[0] for some in (variants, [around])])
        return all(self._close(one, other) for one, other in zip(measured, expected, strict=True))
