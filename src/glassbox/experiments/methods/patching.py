"""Holds what activation, attribution and path patching share: the two prompts of each row, and their gap."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from glassbox.core import stats
from glassbox.core.estimate import Estimate
from glassbox.core.plan import Array, Variant
from glassbox.core.schema import Json
from glassbox.core.sites import Position, Site
from glassbox.experiments import charts
from glassbox.experiments.inputs.prompts import Prompts
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.kinds import at_positions, resolve_sites
from glassbox.experiments.methods.ablation import Ablation, Mode, held_sites
from glassbox.experiments.methods.gaps import check_gap, rounding_noise
from glassbox.experiments.methods.patcher import Patcher
from glassbox.experiments.primitive import Params, Positions, Result, Sites
from glassbox.experiments.running.context import ExperimentContext

_MOST_CHANGES = 2**20
"""A record keeps each site's change on each row, up to this many numbers."""


class PatchingParams(Params):
    direction: Literal["denoise", "noise"] = Field(
        "denoise", description="denoise puts clean activations in the corrupt prompt; noise does the reverse."
    )
    held: Sites = Field([], description="Sites that stay ablated on both prompts throughout. This is how backups show.")
    held_mode: Mode = Field("mean", description="How the held sites are ablated.")


class SweepParams(PatchingParams):
    sites: Sites = Field("heads", description="Sites, or a group: heads, mlps, attn, neurons, or resid (by position).")
    positions: Positions = None

    def swept_sites(self, context: ExperimentContext, rows: Rows) -> list[Site]:
        # Patching the whole residual stream always restores everything, so that group goes by position.
        by_position = self.positions is None and self.sites in ("resid", ["resid"])
        return at_positions(resolve_sites(context, self.sites), "each" if by_position else self.positions, rows)


class Patching:
    """Patches one prompt of each row from the other, and gives effects as shares of the gap between the two.

    The `base` prompts are run: the corrupt ones when denoising, and the clean ones when noising. `source` is the runs
    of the others. `positions` are those that will be patched, and `rows` keeps the rows that line up there.
    """

    def __init__(
        self, context: ExperimentContext, rows: Rows, params: PatchingParams, positions: Sequence[Position]
    ) -> None:
        held = held_sites(context, params.held)
        self.rows = rows.scorable().paired([*positions, *(site.position for site in held)])
        self._context = context
        self._denoises = params.direction == "denoise"

        def held_on(prompts: Prompts) -> Variant:
            return Ablation(context, prompts, params.held_mode).of(held) if held else ()

        clean, corrupt = Prompts.clean(self.rows), Prompts.corrupt(self.rows)
        held_on_clean, held_on_corrupt = held_on(clean), held_on(corrupt)
        (self.clean,) = context.measure(clean, held=held_on_clean)
        (self.corrupt,) = context.measure(corrupt, held=held_on_corrupt)
        self.notes = check_gap(context, self.rows, self.clean - self.corrupt, "the clean and corrupt prompts")

        if self._denoises:
            self.base, self.held = corrupt, held_on_corrupt
            self.source = corrupt.sources_from(clean, held_on_clean)
        else:
            self.base, self.held = clean, held_on_clean
            self.source = clean.sources_from(corrupt, held_on_corrupt)
        self.patcher = Patcher(context, self.base, self.source)

    def changes(self, variants: Sequence[Variant], label: str) -> Array:
        """Return how far each variant moves the metric, as `[variant, row]`."""
        values = self._context.measure(self.base, [(), *variants], self.held, label)
        return values[1:] - values[0]

    def shares(self, changes: Array) -> list[Estimate]:
        """Return the share of the gap that each change restores by denoising, or loses by noising."""
        # Subtracting from 0 keeps a change of nothing from becoming -0.0.
        return stats.ratios(changes if self._denoises else 0 - changes, self.clean - self.corrupt)

    @property
    def axis(self) -> str:
        return f"share of {self.rows.metric} {'restored' if self._denoises else 'lost'}"

    def result(
        self, title: str, sites: Sequence[Site], changes: Array, notes: Sequence[str] = (), is_exact: bool = True
    ) -> Result:
        """A gradient estimate is no difference of two rounded runs, so only an exact change has that noise."""
        effects = dict(zip((site.name for site in sites), self.shares(changes), strict=True))
        per_row: Json = {"clean": self.clean, "corrupt": self.corrupt}
        if changes.size <= _MOST_CHANGES:
            per_row["change"] = dict(zip(effects, changes, strict=True))
        return Result(
            self.rows,
            summary={"clean": stats.mean(self.clean), "corrupt": stats.mean(self.corrupt), "effect": self.axis},
            chart=charts.by_site(title, self.axis, sites, effects),
            effects=effects,
            per_row=per_row,
            notes=[*notes, *self.notes],
            noise=rounding_noise(self._context, self.rows, self.clean - self.corrupt) if is_exact else None,
        )
