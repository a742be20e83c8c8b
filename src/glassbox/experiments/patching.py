"""The setup that activation, attribution and path patching share: each row's clean and corrupt
prompts, and the *gap* between their metrics, by which effects are normalized.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import Field

from glassbox.core import stats
from glassbox.core.errors import GlassboxError
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array, Variant
from glassbox.core.progress import silent
from glassbox.core.schema import Json
from glassbox.core.sites import Position, Site
from glassbox.execution.context import ExperimentContext
from glassbox.execution.prompts import Prompts
from glassbox.execution.rows import Rows
from glassbox.execution.site_kinds import at_positions, resolve_sites
from glassbox.experiments import charts
from glassbox.experiments.primitive import Params, Positions, Result, Sites
from glassbox.methods.ablation import Ablation, Mode, held_sites
from glassbox.methods.patcher import Patcher
from glassbox.methods.rounding import arithmetic_for, check_gap, minimum_gap, rounding_noise

_MAX_CHANGES = 2**20
"""A record keeps each site's change on each row, up to this many numbers."""
_FIRST_ROWS = 32
_ROWS_TO_SHOW_A_REVERSAL = 10
"""With fewer rows, clean prompts that score below their corrupt ones may be exceptions rather than a mistake."""


class PatchingParams(Params):
    direction: Literal["denoise", "noise"] = Field(
        "denoise", description="denoise puts clean activations in the corrupt prompt; noise does the reverse."
    )
    held: Sites = Field([], description="Sites that stay ablated on both prompts throughout. This is how backups show.")
    held_mode: Mode = Field("mean", description="How the held sites are ablated.")
    normalize: bool = Field(True, description="False gives changes in the metric, and not shares of the gap.")


class SweepParams(PatchingParams):
    sites: Sites = Field("heads", description="Sites, or a group: heads, mlps, attn, neurons, or resid (by position).")
    positions: Positions = None

    def swept_sites(self, context: ExperimentContext, rows: Rows) -> list[Site]:
        # Patching the whole residual stream always restores everything, so that group goes by position.
        by_position = self.positions is None and self.sites in ("resid", ["resid"])
        return at_positions(resolve_sites(context, self.sites), "each" if by_position else self.positions, rows)


class _Gap:
    """Measures the clean and corrupt prompts a few rows at a time, while a sweep has their runs cached."""

    def __init__(self, context: ExperimentContext, sides: Sequence[tuple[Prompts, Variant]], upcast: bool) -> None:
        self._context = context
        self._sides = sides
        self._values = np.zeros((2, len(sides[0][0].rows)))
        self._is_measured = np.zeros(self._values.shape, bool)
        self._rows = np.arange(self._values.shape[1])
        self._upcast = upcast
        # These steps are part of the sweep, whose progress they must not start anew.
        self._quiet = replace(context, model=replace(context.model, progress=silent))

    def measure(self, rows: Array, is_quiet: bool = True) -> None:
        context = self._quiet if is_quiet else self._context
        for side, (prompts, held) in enumerate(self._sides):
            new = rows[~self._is_measured[side, rows]]
            if len(new):
                (self._values[side, new],) = context.measure(prompts, background=held, only=new, upcast=self._upcast)
                self._is_measured[side, new] = True

    def take(self, side: int, values: Array) -> None:
        self._values[side], self._is_measured[side] = values, True

    def is_plain(self) -> bool:
        """Return whether there are many rows, and a few of them already show a gap that favours the clean prompts."""
        if len(self._rows) <= _FIRST_ROWS or self._is_measured.all():
            return False
        few = np.linspace(0, len(self._rows) - 1, _FIRST_ROWS // 2).astype(int)
        self.measure(few, is_quiet=False)
        gap = (self._values[0, few] - self._values[1, few]).mean()
        rows = self._sides[0][0].rows
        return bool(_favouring_clean(rows) * gap > minimum_gap(self._context, rows))

    def sides(self) -> Array:
        """Return the clean prompts' metric and the corrupt ones', as `[side, row]`."""
        self.measure(self._rows, is_quiet=False)
        return self._values

    def by_row(self) -> Array:
        clean, corrupt = self.sides()
        return clean - corrupt


def _favouring_clean(rows: Rows) -> int:
    """Return the sign of clean - corrupt where the clean prompts do better. Only for kl is less better."""
    return -1 if rows.metric == "kl" else 1


class Patching:
    """Patches one prompt of each row from the other, and gives effects as shares of the gap between the two.

    The `base` prompts are run: the corrupt ones when denoising, and the clean ones when noising. `source` is the runs
    of the others. `positions` are those that will be patched, and `rows` keeps the rows that line up there.
    """

    def __init__(
        self,
        context: ExperimentContext,
        rows: Rows,
        params: PatchingParams,
        positions: Sequence[Position],
        tolerance: float = 0,
    ) -> None:
        held = held_sites(context, params.held)
        self.rows = rows.scorable().paired([*positions, *(site.position for site in held)])
        self._context = context
        self._denoises = params.direction == "denoise"
        self._normalizes = params.normalize

        def held_on(prompts: Prompts) -> Variant:
            return Ablation(context, prompts, params.held_mode).of(held) if held else ()

        clean, corrupt = Prompts.clean(self.rows), Prompts.corrupt(self.rows)
        held_on_clean, held_on_corrupt = held_on(clean), held_on(corrupt)
        self._arithmetic = arithmetic_for(context, tolerance)
        self._upcast = bool(tolerance) and context.backend.can_upcast()
        self._gap = _Gap(context, [(clean, held_on_clean), (corrupt, held_on_corrupt)], self._upcast)
        if self._denoises:
            self.base, self.held = corrupt, held_on_corrupt
            self.source = corrupt.sources_from(clean, held_on_clean)
        else:
            self.base, self.held = clean, held_on_clean
            self.source = clean.sources_from(corrupt, held_on_corrupt)
        self.patcher = Patcher(context, self.base, self.source)

    def require_gap(self) -> None:
        """Raise if the rows have no gap, before a sweep is wasted on them."""
        if self._normalizes and not self._gap.is_plain():
            self.notes()

    def note_base(self, values: Array) -> None:
        """Take the base prompts' metric from a pass that gave it anyway."""
        self._gap.take(1 if self._denoises else 0, values)

    def notes(self) -> list[str]:
        """Raise if normalizing by the gap would mislead. Return a note if the gap is only weak."""
        if not self._normalizes:
            return []
        notes = check_gap(self._context, self.rows, self._gap.by_row(), "the clean and corrupt prompts")
        clean, corrupt = self._gap.sides().mean(1)
        if not self._is_reversed():
            return notes
        reversal = (
            f"{self.rows.metric} is lower on the clean prompts ({clean:.3g}) than on the corrupt ones ({corrupt:.3g}), "
            "so a patch that favours the answer has a negative share of the gap."
        )
        if notes or len({row.prompt for row in self.rows}) < _ROWS_TO_SHOW_A_REVERSAL:
            return [*notes, reversal]
        raise GlassboxError(
            "bad_dataset",
            f"{reversal} Check that the answers are those of the clean prompts. For changes in the metric itself, set "
            "normalize to false in activation_patching, attribution_patching or path_patching.",
        )

    def _is_reversed(self) -> bool:
        return bool(_favouring_clean(self.rows) * self._gap.by_row().mean() < 0)

    def changes(self, variants: Sequence[Variant], label: str) -> Array:
        """Return the change in the metric under each variant, as `[variant, row]`."""
        self.require_gap()
        values = self._context.measure(
            self.base, [(), *variants], self.held, label, upcast=self._upcast, after_rows=self._gap.measure
        )
        return values[1:] - values[0]

    def _unit(self) -> Array:
        """Return what divides each row's change."""
        return self._gap.by_row() if self._normalizes else np.ones(len(self.rows))

    def shares(self, changes: Array) -> list[Estimate]:
        """Return the share of the gap that each change restores by denoising, or loses by noising."""
        self.require_gap()
        # Subtracting from 0 keeps a change of nothing from becoming -0.0.
        changes = changes if self._denoises else 0 - changes
        return stats.ratios(changes, self._unit()) if self._normalizes else stats.means(changes)

    @property
    def axis(self) -> str:
        if not self._normalizes:
            return f"{self.rows.metric} {'gained' if self._denoises else 'lost'}"
        if self._is_reversed():  # Nothing is restored or lost, since the clean prompts are the worse ones.
            way = "down from corrupt to clean" if self._denoises else "up from clean to corrupt"
            return f"share of the way {way} in {self.rows.metric}"
        return f"share of {self.rows.metric} {'restored' if self._denoises else 'lost'}"

    def result(
        self, title: str, sites: Sequence[Site], changes: Array, notes: Sequence[str] = (), is_exact: bool = True
    ) -> Result:
        """Build the result. Only exact changes have rounding noise, since a gradient estimate subtracts no two runs."""
        effects = dict(zip((site.name for site in sites), self.shares(changes), strict=True))
        clean, corrupt = self._gap.sides()
        base = corrupt if self._denoises else clean
        is_noisy = is_exact and not self._upcast
        per_row: Json = {"clean": clean, "corrupt": corrupt}
        if changes.size <= _MAX_CHANGES:
            per_row["change"] = dict(zip(effects, changes, strict=True))
        return Result(
            self.rows,
            summary={"clean": stats.mean(clean), "corrupt": stats.mean(corrupt), "effect": self.axis},
            chart=charts.by_site(title, self.axis, sites, effects),
            effects=effects,
            patched=dict(zip(effects, (base + changes).mean(1).tolist(), strict=True)) if is_exact else {},
            per_row=per_row,
            notes=[*notes, *self.notes()],
            noise=rounding_noise(self._context, self.rows, self._unit()) if is_noisy else None,
            arithmetic=self._arithmetic,
        )
