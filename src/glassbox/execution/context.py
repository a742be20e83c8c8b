"""The context through which an experiment runs the model.

A primitive never touches a model. It describes the forward passes that it needs as a `Plan`, and calls
`ExperimentContext.run`, or `measure` for the common case of one metric under several interventions.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from glassbox.backends.protocol import Backend
from glassbox.core.architecture import Architecture, HookPoint
from glassbox.core.plan import Activations, Array, Plan, Top, Variant
from glassbox.core.progress import Progress
from glassbox.core.tokenizer import Tokenizer, Tokens
from glassbox.data.dataset import Dataset
from glassbox.execution.artifacts import ArtifactStore
from glassbox.execution.datasets import require_same_tokens
from glassbox.execution.metrics import Metric
from glassbox.execution.prompts import Prompts
from glassbox.execution.sweeps import SweepCheckpoints, parts_of
from glassbox.notebook.investigation import FIRST_MODEL, Investigation

_MAX_ACTIVATIONS = 2**25
"""How many activation values are fetched from the model at a time."""


@dataclass(frozen=True)
class ModelContext:
    """One of an investigation's models, loaded."""

    investigation: Investigation
    backend: Backend
    alias: str | None
    """None for the investigation's first model."""
    progress: Progress
    open_beside: Callable[[str | None, Backend], Backend]
    """Opens another of the investigation's models by its alias, while keeping the given one in memory."""


@dataclass(frozen=True)
class ExperimentContext:
    """Runs one experiment's plans on a model, and offers the directions and SAEs that the investigation has saved."""

    model: ModelContext
    artifacts: ArtifactStore
    checkpoints: SweepCheckpoints = field(default_factory=SweepCheckpoints)

    @property
    def backend(self) -> Backend:
        return self.model.backend

    @property
    def architecture(self) -> Architecture:
        return self.backend.architecture

    @property
    def tokenizer(self) -> Tokenizer:
        return self.backend.tokenizer

    def on_model(self, name: str, dataset: Dataset) -> "ExperimentContext":
        """Return the context of another of the investigation's models, which must tokenize the dataset alike."""
        alias = None if name == FIRST_MODEL else name
        backend = self.model.open_beside(alias, self.backend)
        require_same_tokens(dataset, backend)
        return replace(self, model=replace(self.model, backend=backend, alias=alias))

    def run(self, plan: Plan, label: str, start: float = 0, share: float = 1) -> list[Array]:
        """Return one array for each of the plan's reads. Progress is reported from `start` to `start + share`."""

        def progress(done: float, state: str = "") -> None:
            self.model.progress(f"{label} ({state})" if state else label, start + share * done)

        return self.backend.run(plan, progress)

    def measure(
        self,
        prompts: Prompts,
        variants: Sequence[Variant] = ((),),
        background: Variant = (),
        label: str = "baseline",
        *,
        only: Array | None = None,
        upcast: bool = False,
        after_rows: Callable[[Array], None] = lambda rows: None,
    ) -> Array:
        """Return the metric under each variant as `[variant, row]`, for all rows or `only` some.

        A large sweep runs in checkpointed parts. `after_rows` is called with each batch of finished rows.
        """
        metric = Metric(prompts.rows.metric, prompts)
        plan = Plan(prompts.sequences, [metric.read], variants, background, upcast=upcast)
        rows = np.arange(len(prompts.rows)) if only is None else only
        sequences = np.flatnonzero(np.isin(prompts.row_of, rows))
        if len(variants) > 2:
            tokens = sum(len(plan.rows[sequence]) for sequence in sequences.tolist())
            flops = self.architecture.flops_per_token * len(variants) * tokens
            label += f": {len(variants):,} variants of {len(rows):,} rows, at most {flops / 1e12:.2g} TFLOP"
            self.model.progress(label, 0)

        results = None
        done = 0.0
        for part in parts_of(plan, sequences):
            share = len(part.plan.variants) * len(part.rows) / len(variants) / len(sequences)
            about = f"-{len(part.plan.variants)}x{len(part.entries)}"
            result = self.checkpoints.next(partial(self.run, part.plan, label, done, share), about)
            if results is None:
                results = np.zeros((len(variants), len(metric.read.rows), *result.shape[2:]), result.dtype)
            results[part.variants, part.entries] = result
            done += share
            if part.variants.stop >= len(variants):
                after_rows(np.unique(prompts.row_of[part.rows]))
        assert results is not None
        return metric.values(results)[:, rows]

    def top_tokens(self, prompts: Prompts, variants: Sequence[Variant] = ((),), is_temporary: bool = False) -> Array:
        """Return the likeliest next token's id, as `[variant, row]`."""
        plan = Plan(prompts.sequences, [Top(prompts.first, prompts.ends)], variants, is_temporary=is_temporary)
        (top,) = self.run(plan, "top tokens")
        return top["token"][..., 0]

    def activations(
        self, sequences: Sequence[Tokens], points: Sequence[HookPoint], positions: Array | None = None
    ) -> Iterator[tuple[slice, dict[HookPoint, Array]]]:
        """Yield some of the sequences at a time, with each hook point's `[row, pos, unit, d]`.

        With `positions`, which is `[row, n]`, only those are read.
        """
        longest = max(map(len, sequences))
        per_token = sum(self.architecture.numbers_per_token(point, longest) for point in points)
        per_row = per_token * (longest if positions is None else positions.shape[1])
        step = max(1, _MAX_ACTIVATIONS // per_row)
        for start in range(0, len(sequences), step):
            chunk = slice(start, start + step)
            reads = [Activations(point, None if positions is None else positions[chunk]) for point in points]
            values = self.run(Plan(sequences[chunk], reads), "activations")
            yield chunk, {point: value[0] for point, value in zip(points, values, strict=True)}
