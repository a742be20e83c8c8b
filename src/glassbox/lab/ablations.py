"""What stands in for a site that is taken out, and which sites can make a circuit."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from glassbox.core.architecture import Kind
from glassbox.core.dictionary import ERROR
from glassbox.core.errors import GlassboxError
from glassbox.core.plan import Donors
from glassbox.core.sites import Edge, Feature, Position, Site, SiteKind, Span, Wave
from glassbox.core.tokenizer import Tokens
from glassbox.lab.bench import Bench
from glassbox.lab.edits import Editor
from glassbox.lab.prompts import Prompts

Mode = Literal["mean", "zero", "resample"]

COMPONENTS: dict[SiteKind, str] = {
    "head": "heads",
    "attn": "attention layers",
    "mlp": "MLPs",
    "neuron": "neurons",
    "edge": "edges",
    "direction": "directions",
    "frequency": "frequencies",
    "feature": "features",
}
"""The kinds of site that a circuit can be made of."""

PARTS_AND_WHOLES: tuple[tuple[Kind, Kind], ...] = (("head", "attn"), ("neuron", "mlp"))


class Ablation(Editor):
    def __init__(self, bench: Bench, side: Prompts, mode: Mode) -> None:
        source, self.served = None, "zeros"
        """What stands in for an ablated site, in words."""
        if mode == "resample":
            source, self.served = side.donors(bench.corrupt()), "each row's own corrupt prompt"
        elif mode == "mean":
            source, self.served = _means(bench, side)
        super().__init__(bench, side, source)


def require_ablation(bench: Bench, mode: Mode, positions: Iterable[Position]) -> None:
    (bench.require_pairs if mode == "resample" else bench.require_positions)(positions)


def held_sites(bench: Bench, names: str | Sequence[str]) -> list[Site]:
    """Edits to edges, frequencies and features add a difference, so one made on top of another would count twice."""
    sites = bench.sites(names) if names else []
    if additive := [site.name for site in sites if isinstance(site.part, Edge | Wave | Feature)]:
        raise GlassboxError("bad_site", f"'{additive[0]}' cannot be held. Hold heads, MLPs, neurons or directions.")
    return sites


def kinds_of(circuit: Sequence[Site]) -> list[SiteKind]:
    """The kinds of component that a circuit lists. Only those are ablated around it."""
    for site in circuit:
        if site.kind not in COMPONENTS or (isinstance(site.part, Edge) and site.part.sender.kind == "attn"):
            raise GlassboxError(
                "bad_site", f"'{site.name}' cannot be part of a circuit. List {', '.join(COMPONENTS.values())}."
            )
        if isinstance(site.part, Feature) and site.part.index == ERROR:
            raise GlassboxError("bad_site", f"'{site.name}' always stays on around a circuit. Leave it out.")
    kinds = [kind for kind in COMPONENTS if any(site.kind == kind for site in circuit)]
    rivals: list[tuple[SiteKind, SiteKind]] = [
        *PARTS_AND_WHOLES,
        ("direction", "feature"),
        *(("edge", kind) for kind in COMPONENTS if kind != "edge"),
    ]
    for one, other in rivals:
        if one in kinds and other in kinds:
            raise GlassboxError("bad_site", f"A circuit lists {COMPONENTS[one]} or {COMPONENTS[other]}, not both.")
    for site in circuit:
        if isinstance(site.part, Span | Feature) and site.point.kind in kinds:
            wholes = COMPONENTS[site.point.kind]
            raise GlassboxError("bad_site", f"A circuit lists whole {wholes} or parts such as '{site.name}', not both.")
    if len({site.part.period for site in circuit if isinstance(site.part, Wave)}) > 1:
        raise GlassboxError("bad_site", "A circuit's frequencies have different periods. Give them all the same one.")
    return kinds


def ablated_positions(circuit: Sequence[Site]) -> list[Position]:
    """Those that are edited in trying a circuit: every position, unless it holds directions alone."""
    return [site.position for site in circuit] + [None] * any(site.kind != "direction" for site in circuit)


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
