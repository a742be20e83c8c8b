"""From a ranking to a circuit: grow it until it does the task alone, and then prune what it does as well without."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from glassbox.core.schema import Json
from glassbox.scientist.desk import Desk
from glassbox.scientist.survey import NOTABLE, ROWS, Survey

_MOST_CANDIDATES = 64
_GROWTH = 1.25
_TRIALS = 5
_FAITHFUL = 0.15
"""How far from 1 a circuit's share may be. Half of what verification allows, since those are other rows."""
_TOP1_KEPT = 0.8
_BROKEN = 0.35
_PRUNING_ROWS = 32
_SPARE = 6


@dataclass
class Circuit:
    ranking: list[str]
    size: int
    spared: Collection[str] = ()
    """Those that stay without being needed. A backup shows no effect while what it backs up is there."""

    @classmethod
    def of(cls, found: Survey) -> "Circuit":
        ranking = sorted(found.effects, key=lambda site: -found.weight(site))
        notable = sum(found.weight(site) >= NOTABLE for site in ranking[:_MOST_CANDIDATES])
        backups = [site for site, share in found.backing.items() if share >= NOTABLE and found.writes(site)]
        return cls(ranking, max(1, notable), [*found.writers, *backups])

    @property
    def sites(self) -> list[str]:
        return sorted(self.ranking[: self.size], key=place)

    def grow(self) -> bool:
        before, self.size = self.size, min(len(self.ranking), max(self.size + 1, round(self.size * _GROWTH)))
        return self.size > before

    def shrink(self) -> bool:
        before, self.size = self.size, max(1, min(self.size - 1, round(self.size / _GROWTH)))
        return self.size < before


def place(site: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", site.partition("@")[0])]


def settle(desk: Desk, circuit: Circuit, baseline: Json) -> bool:
    """Returns whether the circuit does the task alone and the model fails without it, or nearly so."""
    desk.say("Trying the circuit alone")
    misses: dict[int, float] = {}
    for _ in range(_TRIALS):
        if not (alone := _alone(desk, circuit.sites)):
            break
        misses[circuit.size] = abs(alone["share"] - 1)
        if _is_faithful(alone, baseline):
            _prune(desk, circuit, baseline)
            without = desk.attempt("ablation", sites=circuit.sites, rows=ROWS)
            gap = alone["clean"] - alone["empty"]
            if not without or without["summary"]["ablated"] - alone["empty"] <= _BROKEN * gap:
                return True
        if not circuit.grow():
            break
    if misses:
        circuit.size = min(misses, key=lambda size: (max(misses[size], _FAITHFUL), size))
    return bool(misses) and misses[circuit.size] <= 2 * _FAITHFUL


def _prune(desk: Desk, circuit: Circuit, baseline: Json) -> None:
    """Members that oppose the answer stay too, since leaving them out overshoots."""
    doubtful = [site for site in circuit.sites if site not in circuit.spared]
    each = doubtful and desk.attempt("ablation", 4, sites=circuit.sites, keep=True, each=True, rows=_PRUNING_ROWS)
    if not each:
        return
    gap, changes = each["summary"]["clean"] - each["summary"]["empty"], desk.read(each["id"], "effects")
    tried = {circuit.size}
    for least in (NOTABLE, NOTABLE / 2, NOTABLE / 4):
        kept = [site for site in circuit.sites if site not in doubtful or abs(changes[site]) >= least * gap]
        if len(kept) not in tried and adopt(desk, circuit, kept, baseline):
            return
        tried.add(len(kept))


def adopt(desk: Desk, circuit: Circuit, members: Collection[str], baseline: Json) -> bool:
    """Make these the circuit, if they are faithful."""
    sites = sorted(members, key=place)
    if not (sites and set(sites) != set(circuit.sites) and (alone := _alone(desk, sites))):
        return False
    if is_faithful := _is_faithful(alone, baseline):
        circuit.ranking = sorted(dict.fromkeys([*circuit.ranking, *sites]), key=lambda site: site not in sites)
        circuit.size = len(sites)
    return is_faithful


def shed(desk: Desk, circuit: Circuit, loose: list[str], baseline: Json) -> list[str]:
    """Drop these members: all at once, or else one by one from the weakest. Returns those that stay."""
    for dropped in (loose, *([site] for site in reversed(loose[-_TRIALS:]))):
        if loose and desk.affords(_SPARE) and adopt(desk, circuit, set(circuit.sites) - set(dropped), baseline):
            loose = [site for site in loose if site not in dropped]
    return loose


def _alone(desk: Desk, sites: list[str]) -> Json | None:
    reply = desk.attempt("ablation", sites=sites, keep=True, rows=ROWS)
    if reply:
        share, top1 = reply["summary"]["share"], reply["summary"]["top1"]
        desk.say(f"  {len(sites)} sites keep a share of {share:.2f}, with top-1 accuracy {top1:.2f}")
    return reply and reply["summary"]


def _is_faithful(alone: Json, baseline: Json) -> bool:
    return abs(alone["share"] - 1) <= _FAITHFUL and alone["top1"] >= _TOP1_KEPT * baseline["top1"]
