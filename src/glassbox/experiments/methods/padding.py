"""Finds padding: those of some sites that can go, all together, and leave their joint effect as it was."""

from collections.abc import Callable, Mapping

from glassbox.core.estimate import Estimate
from glassbox.core.sites import Site

_IDLE = 0.01
"""A site may be padding if the effect moves by less than this share without it."""
_ROUNDING = 1e-4
_TOGETHER = 0.05
"""Backups look idle one at a time, so the effect may move by only this share without all the padding."""


def may_be_idle_or_not(loss: Estimate) -> bool:
    """Say whether a loss's interval reaches to both sides of the line below which a site is idle.

    An interval of no width says nothing, since the site may serve a kind of row that has not come yet.
    """
    if loss.interval is None or max(map(abs, loss.interval)) < _ROUNDING:
        return True
    return any(loss.interval[0] <= line <= loss.interval[1] for line in (-_IDLE, _IDLE))


def find_padding(losses: Mapping[Site, float], loss_with_only: Callable[[list[Site]], float]) -> list[Site]:
    """`losses` is the share that is lost without each site, and the function measures it when only some are kept."""
    idle = sorted((site for site in losses if abs(losses[site]) < _IDLE), key=lambda site: abs(losses[site]))
    while idle and abs(loss_with_only([site for site in losses if site not in idle])) > _TOGETHER:
        idle = idle[: len(idle) * 3 // 4]
    return [site for site in losses if site in idle]
