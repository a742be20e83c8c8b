"""Finding a circuit by experiment: screen, confirm, look for backups, and grow until it does the task alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from glassbox.core.schema import Json
from glassbox.scientist.desk import Desk, quoted

ROWS = 64
_EXACT_ROWS = 32
_CORRUPTIONS = 3
_CONFIRMED = 32
_NOTABLE = 0.05
"""A share of the gap between clean and corrupt."""
_GROWTH = 1.25
_TRIALS = 6
_FAITHFUL = 0.15
"""How far from 1 a circuit's share may be. Half of what verification allows, since those are other rows."""
_TOP1_KEPT = 0.85
_BROKEN = 0.35
_NEEDED = (0.02, 0.005)
"""The least share that a member must add, tried in turn."""


@dataclass
class Circuit:
    ranking: list[str]
    size: int
    effects: dict[str, float] = field(default_factory=dict)
    """Each candidate's largest effect in any experiment, with its sign."""

    @property
    def sites(self) -> list[str]:
        return sorted(self.ranking[: self.size], key=_place)

    def grow(self) -> bool:
        before, self.size = self.size, min(len(self.ranking), max(self.size + 1, round(self.size * _GROWTH)))
        return self.size > before


def find_circuit(desk: Desk, corruptions: Sequence[str], baseline: Json) -> Circuit | None:
    """A circuit of heads or, where heads do not matter, of MLPs."""
    found = None
    for group in ("heads", "mlps"):
        if effects := _candidates(desk, group, corruptions):
            ranking = sorted(effects, key=lambda site: -abs(effects[site]))
            notable = sum(abs(effect) >= _NOTABLE for effect in effects.values())
            circuit = Circuit(ranking, max(1, notable), effects)
            if _grow(desk, circuit, baseline):
                return circuit
            found = found or circuit
    return found


def _candidates(desk: Desk, group: str, corruptions: Sequence[str]) -> dict[str, float]:
    desk.say(f"Screening the {group}")
    screens = {}
    for number, corruption in enumerate(corruptions[:_CORRUPTIONS]):
        if reply := _screen(desk, group, spare=4 * bool(number), corruption=corruption):
            screens[corruption] = desk.read(reply["id"], "effects")
    if not screens:
        # No pairs to patch between, or no gradients: take each site out instead.
        reply = desk.attempt("ablation", sites=group, each=True, rows=_EXACT_ROWS)
        changes = desk.read(reply["id"], "effects") if reply else {}
        largest = max(map(abs, changes.values()), default=0)
        return {site: -change / largest / 2 for site, change in changes.items()} if largest else {}

    desk.say("Confirming exactly")
    corruption, effects = next(iter(screens)), _largest(*screens.values())
    leading = sorted(effects, key=lambda site: -abs(effects[site]))[:_CONFIRMED]
    exact = desk.attempt(
        "activation_patching", 1, sites=leading, corruption=corruption, direction="noise", rows=_EXACT_ROWS
    )
    if exact:
        effects = _largest(effects, desk.read(exact["id"], "effects"))
        lost = quoted(exact, (each["site"] for each in exact["strongest"][:6]))
        desk.write(
            "finding", f"The largest shares that are lost when one site is patched from the corrupt prompt: {lost}."
        )
    return _largest(effects, _backups(desk, group, corruption, effects))


def _screen(desk: Desk, group: str, spare: int, **more: object) -> Json | None:
    return desk.attempt("attribution_patching", spare, sites=group, method="integrated_gradients", rows=ROWS, **more)


def _backups(desk: Desk, group: str, corruption: str, effects: dict[str, float]) -> dict[str, float]:
    """What carries the behavior once the sites that write the answer are gone."""
    if not (direct := desk.attempt("logit_attribution", 6, sites=group, rows=ROWS)):
        return {}
    total = direct["summary"]["total"]
    writers = [each["site"] for each in direct["strongest"] if each["effect"] > 3 * _NOTABLE * abs(total)][:3]
    if not writers:
        return {}
    whole = f"{{{direct['id']}.summary.total}}"
    desk.write(
        "finding", f"Of a logit difference of {whole}, the largest direct parts are those of {quoted(direct, writers)}."
    )
    if not (held := _screen(desk, group, 5, corruption=corruption, held=writers)) or held["notes"]:
        return {}
    found: dict[str, float] = desk.read(held["id"], "effects")
    if risen := [site for site in found if found[site] >= _NOTABLE and found[site] > 2 * abs(effects[site])]:
        text = f"With those writers ablated, the estimated effect more than doubles for {quoted(held, risen[:12])}."
        desk.write("finding", text)
    return found


def _grow(desk: Desk, circuit: Circuit, baseline: Json) -> bool:
    """Add sites in order of rank until the circuit does the task alone and the model fails without it."""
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
    """Drop the members that the circuit does as well without, if it then stays faithful."""
    if not (each := desk.attempt("ablation", 4, sites=circuit.sites, keep=True, each=True, rows=_EXACT_ROWS)):
        return
    gap, changes = each["summary"]["clean"] - each["summary"]["empty"], desk.read(each["id"], "effects")
    for least in _NEEDED:
        # A member that opposes the answer stays if it does so notably: leaving those out overshoots.
        kept = [site for site in circuit.sites if not -least * gap < changes[site] < _NOTABLE * gap]
        if 0 < len(kept) < circuit.size and (alone := _alone(desk, kept)) and _is_faithful(alone, baseline):
            circuit.ranking.sort(key=lambda site: site not in kept)
            circuit.size = len(kept)
            return


def _alone(desk: Desk, sites: list[str]) -> Json | None:
    reply = desk.attempt("ablation", sites=sites, keep=True, rows=ROWS)
    if reply:
        share, top1 = reply["summary"]["share"], reply["summary"]["top1"]
        desk.say(f"  {len(sites)} sites keep a share of {share:.2f}, with top-1 accuracy {top1:.2f}")
    return reply and reply["summary"]


def _is_faithful(alone: Json, baseline: Json) -> bool:
    return abs(alone["share"] - 1) <= _FAITHFUL and alone["top1"] >= _TOP1_KEPT * baseline["top1"]


def _largest(*measures: dict[str, float]) -> dict[str, float]:
    return {site: max((each.get(site, 0.0) for each in measures), key=abs) for site in measures[0]}


def _place(site: str) -> list[int]:
    return [int(number) for number in site.removeprefix("mlp").split(".")]
