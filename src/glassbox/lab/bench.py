"""What a primitive works with: a backend, the rows in use, and a tally of what was set aside on the way."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from glassbox.backends.protocol import Backend
from glassbox.core import stats
from glassbox.core.architecture import EMBEDDING, Architecture
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.plan import Array, Edit, Plan, Top, Variant
from glassbox.core.progress import Progress, silent
from glassbox.core.schema import Json
from glassbox.core.sites import Position, Site, Span, position_name
from glassbox.core.spelling import distinct, parse_position, parse_sites
from glassbox.data.dataset import Dataset
from glassbox.data.rows import Example, SetAside
from glassbox.lab.metrics import Metric, MetricName
from glassbox.lab.prompts import Prompts, counterparts
from glassbox.lab.saved import Saved
from glassbox.lab.sweeps import Parts, parts_of, require_size

Positions = Sequence[int | str] | str | int | None

_NOISE_ROWS = 16
_LEAST_GAP = 1e-4
"""Float32 rounding moves a metric by about a tenth of this."""


class Others(Protocol):
    """The investigation's models, by their aliases."""

    def names(self) -> dict[str, str]:
        """Each one's alias, with a name that may hold its training step."""

    def backend(self, alias: str) -> Backend: ...

    def repeat(self, id: str, alias: str) -> Json:
        """The record that an earlier experiment gives on that model."""


@dataclass
class Bench:
    backend: Backend
    dataset: Dataset
    rows: list[Example]
    corruption: str | None
    metric_name: MetricName
    saved: Saved
    progress: Progress = silent
    parts: Parts = field(default_factory=Parts)
    others: "Others | None" = None
    notes: list[str] = field(default_factory=list)
    set_aside: list[SetAside] = field(default_factory=list)

    @property
    def architecture(self) -> Architecture:
        return self.backend.architecture

    # Choosing rows. A primitive states all that it needs before it lays any out.

    def require(self, has: Callable[[Example], object], lack: str, remedy: str) -> None:
        """Set aside the rows that lack something. If all do, that is an error."""
        kept = [example for example in self.rows if has(example)]
        if not kept:
            raise GlassboxError("bad_dataset", f"In every row of '{self.dataset.name}', {lack}. {remedy}")
        if lacking := [example.row for example in self.rows if not has(example)]:
            self.set_aside += [SetAside(row=row, reason=lack) for row in lacking]
            self.notes.append(
                f"Set aside {len(lacking)} of {len(self.rows)} rows, in which {lack}: {listed(lacking, 5)}."
            )
        self.rows = kept

    def require_metric(self) -> None:
        if self.metric_name != "kl":
            self.require(lambda row: row.answers, "there is no answer", "Add one, or use the metric kl.")
        if self.metric_name in ("logit_diff", "prob_diff"):
            self.require(lambda row: row.wrongs, "there is no wrong answer", "Add one, or use the metric logprob.")

    def require_positions(self, positions: Iterable[Position]) -> None:
        names = listed(self.dataset.overview()["positions"], 20) or "none"
        for position in dict.fromkeys(position for position in positions if position is not None):
            self.require(
                lambda row, position=position: row.index(position) is not None,  # type: ignore[misc]
                f"there is no position {position_name(position)}",
                f"Use end, an index inside the prompts, or a named position ({names}).",
            )

    def require_pairs(self, positions: Iterable[Position]) -> None:
        """Rows with a corrupt prompt that has a counterpart for each of these positions."""
        wanted = set(positions)
        self.require_positions(wanted)
        self.require(self.has_corrupt, "there is no corrupt prompt", 'Add a corrupt column, or set pair to "rows".')

        def lines_up(row: Example) -> bool:
            corrupt = row.corrupt[self.corruption or ""]
            if None in wanted:
                return len(corrupt) == len(row.prompt)
            return all(counterparts(row, corrupt)[row.index(at) or 0] >= 0 for at in wanted if at is not None)

        self.require(
            lines_up,
            "the clean and corrupt prompts differ in length and do not line up",
            "Make them equally long, or patch at a position that both have, as SITE@end.",
        )

    def has_corrupt(self, row: Example) -> bool:
        return self.corruption in row.corrupt

    # Sites

    def sites(self, names: str | Sequence[str], positions: Positions = None) -> list[Site]:
        """With `positions`, each site that has none of its own is taken at each of them."""
        sites = []
        for site in parse_sites(names, self.architecture):
            if isinstance(site.part, Span):
                self.saved.basis(site.point, [site.part])
            sites += self.saved.features(site) if site.kind == "feature" else [site]
        if positions is None:
            return distinct(sites)
        asked = [positions] if isinstance(positions, str | int) else positions
        places = self.each_position() if asked == ["each"] else [parse_position(position) for position in asked]
        sites = [each for site in sites for each in ([site.at(p) for p in places] if site.position is None else [site])]
        return distinct(sites)

    def each_position(self) -> list[int | str]:
        """Indices where all prompts are equally long; else the named positions; else indices from the end."""
        lengths = {len(row.prompt) for row in self.rows}
        if len(lengths) == 1:
            return [*range(min(lengths) - 1), -1]
        return [*(self.named_positions() or range(-min(lengths), -1)), -1]

    def named_positions(self) -> list[str]:
        """Those that every row has, in the order in which they tend to stand."""
        names = [name for name in self.rows[0].positions if all(name in row.positions for row in self.rows)]
        return sorted(names, key=lambda name: sum(row.positions[name] for row in self.rows))

    # Running

    def clean(self) -> Prompts:
        return Prompts(self.rows)

    def corrupt(self) -> Prompts:
        return Prompts(self.rows, [row.corrupt[self.corruption or ""] for row in self.rows])

    def run(self, plan: Plan, label: str, start: float = 0, share: float = 1) -> list[Array]:
        """The plan is this share of the work that the label names."""
        return self.backend.run(
            plan, lambda done, state="": self.progress(f"{label} ({state})" if state else label, start + share * done)
        )

    def require_sweep(self, variants: int) -> None:
        require_size(variants, sum(len(row.prompt) for row in self.rows))

    def metric(self, side: Prompts, name: MetricName | None = None) -> Metric:
        return Metric(name or self.metric_name, side, Prompts(side.examples))

    def measure(self, side: Prompts, variants: Sequence[Variant] = ((),), held: Variant = (), label: str = "") -> Array:
        """The metric, `[variant, row]`."""
        metric = self.metric(side)
        plan, label, done = Plan(side.sequences, [metric.read], variants, held), label or "baseline", 0.0
        if len(variants) > 2:
            operations = self.architecture.operations * len(variants) * sum(map(len, side.sequences))
            label += (
                f": {len(variants):,} variants of {len(side.prompts):,} rows, at most {operations / 1e12:.2g} TFLOP"
            )
            self.progress(label, 0)
        results = None
        for span, entries, part in parts_of(plan):
            share = len(part.variants) * len(part.rows) / len(variants) / len(plan.rows)
            found = self.parts.next(lambda: self.run(part, label, done, share)[0])  # noqa: B023
            if results is None:
                results = np.zeros((len(variants), len(metric.read.rows), *found.shape[2:]), found.dtype)
            results[span, entries], done = found, done + share
        assert results is not None
        return metric.values(results)

    def top_tokens(self, side: Prompts, variants: Sequence[Variant] = ((),)) -> Array:
        """The likeliest next token's id, `[variant, row]`."""
        return self.run(Plan(side.sequences, [Top(side.first, side.ends)], variants), "top tokens")[0]["token"][..., 0]

    def noise_floor(self) -> float:
        """How far rounding moves a row's metric: its mean change when the embeddings move by one rounding step."""
        clean = Prompts(self.rows[:_NOISE_ROWS])
        nudge = Edit(EMBEDDING, clean.donors(clean), operation="add", weight=self.backend.epsilon)
        plain, nudged = self.measure(clean, [(), (nudge,)], label="noise floor")
        return float(np.abs(nudged - plain).mean())

    def least_gap(self) -> float:
        """The smallest difference of means that is more than rounding."""
        return _LEAST_GAP if self.backend.epsilon < 1e-6 else max(_LEAST_GAP, self.noise_floor())

    def require_gap(self, gap: Array, between: str) -> None:
        """Effects are shares of this difference, so it must be real."""
        estimate = stats.mean(gap)
        if abs(estimate.value) <= self.least_gap():
            raise GlassboxError(
                "bad_dataset",
                f"{self.metric_name} is the same on {between} (they differ by {estimate.value:.1e}), so there is "
                "nothing to take a share of. Use a corruption that changes the answer.",
            )
        if not estimate.excludes_zero:
            self.notes.append(f"The gap between {between} is within its own noise, so shares of it mean little.")
