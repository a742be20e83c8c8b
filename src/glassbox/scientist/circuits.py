"""Turns a ranking into a circuit: grows it until it is faithful, and then prunes what it does as well without."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from glassbox.core.sites import FourierComponent, Head, Site
from glassbox.core.thresholds import NOTABLE
from glassbox.records.primitives import AblationRecord, AblationSummary, BaselineSummary
from glassbox.scientist.client import LabClient
from glassbox.scientist.survey import ROWS, Survey

_MOST_CANDIDATES = 64
_GROWTH = 1.25
_TRIALS = 5
_FAITHFUL = 0.15
"""A circuit's faithfulness may be this far from 1. That is half of what verification allows, on other rows."""
_TOP1_KEPT = 0.8
_BROKEN = 0.35
_PRUNING_ROWS = 32


@dataclass
class Circuit:
    """A circuit is the first `size` sites of a ranking."""

    ranking: list[Site]
    size: int
    spared: Collection[Site] = ()
    """These stay without being needed. A backup shows no effect while what it backs up is there."""

    @classmethod
    def of(cls, survey: Survey) -> "Circuit":
        ranking = sorted(survey.effects, key=lambda site: -survey.weight(site))
        notable = sum(survey.weight(site) >= NOTABLE for site in ranking[:_MOST_CANDIDATES])
        backups = [site for site, share in survey.as_backup.items() if share >= NOTABLE and survey.writes(site)]
        return cls(ranking, max(1, notable), [*survey.writers, *backups])

    @property
    def sites(self) -> list[Site]:
        return sorted(self.ranking[: self.size], key=_listing_order)

    def grow(self) -> bool:
        before = self.size
        self.size = min(len(self.ranking), max(before + 1, round(before * _GROWTH)))
        return self.size > before

    def shrink(self) -> bool:
        before = self.size
        self.size = max(1, min(before - 1, round(before / _GROWTH)))
        return self.size < before


def _listing_order(site: Site) -> tuple[int, ...]:
    if isinstance(site, FourierComponent):
        return (site.frequency,)
    return (site.layer, *site.units) if isinstance(site, Head) else (site.layer,)


def grow_until_faithful(client: LabClient, circuit: Circuit, baseline: BaselineSummary) -> bool:
    """Return whether the circuit ends up doing the task alone while the model fails without it, or nearly so."""
    client.say("Trying the circuit alone")
    misses: dict[int, float] = {}
    for _ in range(_TRIALS):
        alone = _run_alone(client, circuit.sites)
        if not alone:
            break
        misses[circuit.size] = abs(alone.faithfulness - 1)
        if alone.is_faithful(baseline):
            _prune(client, circuit, baseline)
            without = client.try_to_run(AblationRecord, sites=circuit.sites, rows=ROWS)
            if not without or without.summary.ablated - alone.empty <= _BROKEN * alone.gap:
                return True
        if not circuit.grow():
            break
    if not misses:
        return False
    circuit.size = min(misses, key=lambda size: (max(misses[size], _FAITHFUL), size))
    return misses[circuit.size] <= 2 * _FAITHFUL


def accept_if_faithful(
    client: LabClient, circuit: Circuit, members: Collection[Site], baseline: BaselineSummary
) -> bool:
    """Make these sites the circuit, if they are faithful."""
    sites = sorted(members, key=_listing_order)
    if not sites or set(sites) == set(circuit.sites):
        return False
    alone = _run_alone(client, sites)
    if not alone or not alone.is_faithful(baseline):
        return False
    circuit.ranking = sorted(dict.fromkeys([*circuit.ranking, *sites]), key=lambda site: site not in sites)
    circuit.size = len(sites)
    return True


def drop_if_faithful(client: LabClient, circuit: Circuit, members: list[Site], baseline: BaselineSummary) -> list[Site]:
    """Drop these members all at once, or else one by one from the weakest. Return those that have to stay."""
    for dropped in (members, *([site] for site in reversed(members[-_TRIALS:]))):
        rest = [site for site in circuit.sites if site not in dropped]
        if members and client.affords(experiments=6) and accept_if_faithful(client, circuit, rest, baseline):
            members = [site for site in members if site not in dropped]
    return members


def _prune(client: LabClient, circuit: Circuit, baseline: BaselineSummary) -> None:
    """Drop the members that change little. Those that oppose the answer stay, since leaving them out overshoots."""
    if all(site in circuit.spared for site in circuit.sites):
        return
    record = client.try_to_run(AblationRecord, reserve=4, sites=circuit.sites, keep=True, each=True, rows=_PRUNING_ROWS)
    if not record:
        return
    gap = _Alone.of(record.summary).gap
    changes = client.effects(record)
    tried_sizes = {circuit.size}
    for least in (NOTABLE, NOTABLE / 2, NOTABLE / 4):
        kept = [site for site in circuit.sites if site in circuit.spared or abs(changes[site]) >= least * gap]
        if len(kept) not in tried_sizes and accept_if_faithful(client, circuit, kept, baseline):
            return
        tried_sizes.add(len(kept))


class _Alone(NamedTuple):
    """This is how a circuit does with its complement ablated."""

    faithfulness: float
    top1: float
    empty: float
    gap: float

    @classmethod
    def of(cls, summary: AblationSummary) -> "_Alone":
        assert summary.share is not None and summary.top1 is not None and summary.empty is not None
        return cls(summary.share, summary.top1, summary.empty, summary.clean - summary.empty)

    def is_faithful(self, baseline: BaselineSummary) -> bool:
        return abs(self.faithfulness - 1) <= _FAITHFUL and self.top1 >= _TOP1_KEPT * (baseline.top1 or 0)


def _run_alone(client: LabClient, sites: list[Site]) -> _Alone | None:
    record = client.try_to_run(AblationRecord, sites=sites, keep=True, rows=ROWS)
    if not record:
        return None
    alone = _Alone.of(record.summary)
    client.say(
        f"  {len(sites)} sites have a faithfulness of {alone.faithfulness:.2f}, and top-1 accuracy {alone.top1:.2f}"
    )
    return alone
