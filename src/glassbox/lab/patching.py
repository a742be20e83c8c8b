"""What exact, estimated and path patching share: the two sides of each row, and effects as shares of their gap."""

from collections.abc import Sequence
from typing import Any, Literal

from pydantic import Field

from glassbox.core import stats
from glassbox.core.plan import Array, Variant
from glassbox.core.sites import Position, Site
from glassbox.lab import charts
from glassbox.lab.ablations import Ablation, Mode, held_sites
from glassbox.lab.bench import Bench
from glassbox.lab.edits import Editor
from glassbox.lab.primitive import Params, Positions, Result, Sites

_MOST_SITES_BY_ROW = 200


class PatchingParams(Params):
    direction: Literal["denoise", "noise"] = Field(
        "denoise", description="denoise puts clean activations in the corrupt prompt; noise does the reverse."
    )
    held: Sites = Field([], description="Sites that stay ablated on both prompts throughout. This is how backups show.")
    held_mode: Mode = Field("mean", description="How the held sites are ablated.")


class SweepParams(PatchingParams):
    sites: Sites = Field("heads", description="Sites, or a group: heads, mlps, attn, neurons, or resid (by position).")
    positions: Positions = None

    def chosen(self, bench: Bench) -> list[Site]:
        # The whole stream at once always restores everything, so that group goes by position.
        by_position = self.positions is None and self.sites in ("resid", ["resid"])
        return bench.sites(self.sites, "each" if by_position else self.positions)


class Patching:
    """The `target` prompts are run, and get activations from `donors`, which are the other side of each row."""

    def __init__(self, bench: Bench, params: PatchingParams, positions: Sequence[Position]) -> None:
        held = held_sites(bench, params.held)
        bench.require_metric()
        bench.require_pairs([*positions, *(site.position for site in held)])
        self._bench, self._denoise = bench, params.direction == "denoise"
        sides = [bench.clean(), bench.corrupt()]
        helds = [Ablation(bench, side, params.held_mode).of(held) if held else () for side in sides]
        self.clean, self.corrupt = (bench.measure(side, held=own)[0] for side, own in zip(sides, helds, strict=True))
        bench.require_gap(self.clean - self.corrupt, "the clean and corrupt prompts")
        target = int(self._denoise)
        self.target, self.held = sides[target], helds[target]
        self.donors = self.target.donors(sides[1 - target], helds[1 - target])
        self.editor = Editor(bench, self.target, self.donors)

    def changes(self, variants: Sequence[Variant], label: str) -> Array:
        """How far each variant moves the metric, `[variant, row]`."""
        values = self._bench.measure(self.target, [(), *variants], self.held, label)
        changes: Array = values[1:] - values[0]
        return changes

    def shares(self, changes: Array) -> list[stats.Estimate]:
        """The share of the gap that is restored by denoising, or lost by noising."""
        return stats.ratios(changes if self._denoise else 0 - changes, self.clean - self.corrupt)

    @property
    def axis(self) -> str:
        return f"share of {self._bench.metric_name} {'restored' if self._denoise else 'lost'}"

    @property
    def summary(self) -> dict[str, Any]:
        return {"clean": stats.mean(self.clean), "corrupt": stats.mean(self.corrupt), "effect": self.axis}

    def result(self, title: str, sites: Sequence[Site], changes: Array) -> Result:
        effects = dict(zip((site.name for site in sites), self.shares(changes), strict=True))
        per_row: dict[str, Any] = {"clean": self.clean, "corrupt": self.corrupt}
        if len(sites) <= _MOST_SITES_BY_ROW:
            per_row["change"] = dict(zip(effects, changes, strict=True))
        return Result(self.summary, charts.by_site(title, self.axis, sites, effects), effects, per_row)
