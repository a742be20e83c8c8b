"""Formats sites, tokens and shares as plain English."""

from collections import Counter
from collections.abc import Sequence

from glassbox.core.errors import listed
from glassbox.core.estimate import Estimate
from glassbox.core.sites import Site
from glassbox.core.text import counted, with_interval
from glassbox.records.verification import Check

_NOUNS = {
    "heads": "attention head",
    "MLPs": "MLP",
    "directions": "subspace",
    "residual streams": "whole residual stream",
    "features": "SAE feature",
}
_SHOWN_SITES = 12


def estimate(measured: Estimate | Check | None) -> str:
    return with_interval(measured.value, measured.interval) if measured else "none"


def percent(share: float | None) -> str:
    """Word a share. One that is not quite 0 or 1 is never rounded to that."""
    if share is None:
        return "none"
    if 0 < abs(share) < 0.001:
        return "under 0.1%"
    if 0.999 < share < 1:
        return "over 99.9%"
    return f"{share:.1%}" if 0 < abs(share) < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def layers_of(layers: Sequence[int]) -> str:
    return f"layer {layers[0]}" if min(layers) == max(layers) else f"layers {min(layers)}-{max(layers)}"


def kinds_of(sites: Sequence[Site]) -> str:
    """Count sites by their kind, as "4 attention heads and 2 MLPs". One at several positions counts once."""
    counts = Counter(single.plural for single in {single for site in sites for single in site.singles()})
    return " and ".join(
        counted(count, _NOUNS[plural]) if plural in _NOUNS else f"{count} {plural}"
        for plural, count in sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    )


def place_of(sites: Sequence[Site]) -> str:
    return f"{kinds_of(sites)} in {layers_of([site.layer for site in sites])}" if sites else "its sites"


def some_of(names: Sequence[str]) -> str:
    return listed(names, _SHOWN_SITES)


def quoted(tokens: Sequence[str]) -> str:
    return ", ".join(map(repr, tokens))
