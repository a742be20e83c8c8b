"""Edits that take sites out, or all sites but some, and the means that stand in for them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np

from glassbox.core.architecture import Kind, Point
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Array, Donors, Edit, Variant
from glassbox.core.sites import Position, Site
from glassbox.core.tokenizer import Tokens
from glassbox.lab.bench import Bench
from glassbox.lab.prompts import Prompts

Mode = Literal["mean", "zero", "resample"]

COMPONENTS: dict[Kind, str] = {"head": "heads", "attn": "attention layers", "mlp": "MLPs", "neuron": "neurons"}
"""The kinds of site that a circuit can be made of."""

PARTS_AND_WHOLES: tuple[tuple[Kind, Kind], ...] = (("head", "attn"), ("neuron", "mlp"))


def replacing(side: Prompts, sites: Iterable[Site], source: Donors | None) -> Variant:
    """Edits that give the sites the source's activations."""
    units: dict[tuple[Point, Position], list[int]] = defaultdict(list)
    for site in sites:
        units[site.point, site.position] += site.units
    return tuple(Edit(point, source, tuple(sorted(set(own))), side.where(at)) for (point, at), own in units.items())


def require_ablation(bench: Bench, mode: Mode, positions: Iterable[Position]) -> None:
    (bench.require_pairs if mode == "resample" else bench.require_positions)(positions)


def kinds_of(circuit: Sequence[Site]) -> list[Kind]:
    """The kinds of component that a circuit lists. Only those are ablated around it."""
    for site in circuit:
        if site.point.kind not in COMPONENTS:
            raise GlassboxError(
                "bad_site", f"'{site.name}' cannot be part of a circuit. List heads, MLPs, neurons or attention layers."
            )
    kinds = {site.point.kind for site in circuit}
    for part, whole in PARTS_AND_WHOLES:
        if {part, whole} <= kinds:
            raise GlassboxError(
                "bad_site", f"A circuit lists {COMPONENTS[part]} or whole {COMPONENTS[whole]}, not both."
            )
    return [kind for kind in COMPONENTS if kind in kinds]


class Ablation:
    def __init__(self, bench: Bench, side: Prompts, mode: Mode) -> None:
        self._architecture, self._side = bench.architecture, side
        self.source: Donors | None = None
        self.served = "zeros"
        """What stands in for an ablated site, in words."""
        if mode == "resample":
            self.source, self.served = side.donors(bench.corrupt()), "each row's own corrupt prompt"
        elif mode == "mean":
            self.source, self.served = _means(bench, side)

    def of(self, sites: Iterable[Site]) -> Variant:
        return replacing(self._side, sites, self.source)

    def all_but(self, circuit: Iterable[Site], kinds: Sequence[Kind]) -> Variant:
        kept: dict[Point, dict[int, set[Position]]] = defaultdict(lambda: defaultdict(set))
        for site in circuit:
            for unit in site.units:
                kept[site.point][unit].add(site.position)
        edits = []
        for point in self._architecture.points(*kinds):
            sparing: dict[frozenset[Position], list[int]] = defaultdict(list)
            for unit in range(self._architecture.units(point)):
                sparing[frozenset(kept[point].get(unit, ()))].append(unit)
            for positions, units in sparing.items():
                if None not in positions:
                    spared: Array = np.array([self._side.where(at) for at in positions])
                    where = np.asarray(~spared.any(0)) if positions else None
                    edits.append(Edit(point, self.source, tuple(units), where))
        return tuple(edits)


def _means(bench: Bench, side: Prompts) -> tuple[Donors, str]:
    """Position by position, over the corrupt prompts of the row's template; failing that, the nearest thing."""
    corrupt = [(row.template, row.corrupt[bench.corruption or ""]) for row in bench.rows if bench.has_corrupt(row)]
    pool = corrupt or [(row.template, row.prompt) for row in bench.rows]
    if not corrupt and len({prompt for _, prompt in pool}) < 2:
        raise GlassboxError(
            "bad_dataset", "A mean needs corrupt prompts, or two different prompts. Add rows, or use zero."
        )
    groups: dict[tuple[str | None, int], list[Tokens]] = defaultdict(list)
    for template, prompt in pool:
        groups[template, len(prompt)].append(prompt)
        groups[None, len(prompt)].append(prompt)

    chosen: dict[tuple[str | None, int], int] = {}
    group_of, borrowed, stretched = [], 0, 0
    for row, prompt in zip(side.examples, side.prompts, strict=True):
        # A mean of nothing but the row's own prompt would ablate nothing.
        usable = [
            key for key in groups if key[0] in (row.template, None) and (corrupt or _has_other(groups[key], prompt))
        ]
        key = min(usable, key=lambda key: (abs(key[1] - len(prompt)), key[0] is None))
        stretched += key[1] != len(prompt)
        borrowed += key[1] == len(prompt) and key[0] is None
        group_of.append(chosen.setdefault(key, len(chosen)))

    served = (
        "the mean over the corrupt prompts" if corrupt else "the mean over the clean prompts, for want of corrupt ones"
    )
    served += ", position by position, within each template"
    if alone := sum(len(groups[key]) == 1 for key in chosen):
        served += f"; {alone} of these {len(chosen)} means hold a single prompt"
    if borrowed:
        served += f"; {borrowed} rows took the mean of other templates with their length"
    if stretched:
        served += f"; {stretched} rows took the mean of the nearest length, lined up from the end"
    if any(tail for tails in side.tails for tail in tails):
        served += "; an answer's later tokens took the mean at the prompt's last token"
    return side.means([tuple(groups[key]) for key in chosen], group_of), served


def _has_other(group: Sequence[Tokens], prompt: Tokens) -> bool:
    return any(other != prompt for other in group)
