"""What matters, and where: a screen under each corruption, the direct effects, and both without the main writers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from glassbox.core.schema import Json
from glassbox.scientist.desk import Desk, quoted

ROWS = 64
NOTABLE = 0.02
"""The least share of the behavior that counts, in any experiment."""
_SCREEN_ROWS, _EXACT_ROWS = 32, 16
_CORRUPTIONS = 3
_CONFIRMED = 16
_MAIN_WRITER = 0.15
_SURVIVES = 0.25
"""With less of the behavior left without its main writers, there are no backups to look for."""
_MOST_PLACES = 48


@dataclass
class Survey:
    """Effects are shares of the behavior."""

    group: str
    has_sink: bool
    """Whether no corruption changes the first token. Attention to it then means that a head is idle."""
    effects: dict[str, float] = field(default_factory=dict)
    """Each site's largest in any screen, with its sign."""
    placed: Counter[str] = field(default_factory=Counter)
    """By site and position, summed over the screens."""
    direct: dict[str, float] = field(default_factory=dict)
    writers: list[str] = field(default_factory=list)
    """Those that write most of the answer."""
    backing: dict[str, float] = field(default_factory=dict)
    """The direct effects once those are ablated."""
    ids: dict[str, str] = field(default_factory=dict)
    """The experiments behind `placed`, `direct` and `backing`."""

    def add(self, found: dict[str, float]) -> None:
        for site, effect in found.items():
            if "@" in site:
                self.placed[site] += effect  # type: ignore[assignment]
            else:
                self.effects[site] = max(self.effects.get(site, 0.0), effect, key=abs)

    def writes(self, site: str) -> bool:
        """Whether most of a site's effect goes straight to the logits."""
        direct = max(abs(self.direct.get(site, 0)), abs(self.backing.get(site, 0)))
        return direct >= max(NOTABLE, abs(self.effects[site]) / 2)

    def weight(self, site: str) -> float:
        return max(abs(each.get(site, 0)) for each in (self.effects, self.direct, self.backing))


def places_of(desk: Desk, tokens: Json) -> list[str]:
    """The named positions, the tokens after them and the last; or without names, the indices that every row has."""
    positions, prompts = (desk.read(tokens["id"], f"per_row.{name}") for name in ("positions", "tokens"))
    rows = [(at, len(prompt) - 1) for at, prompt in zip(positions, prompts, strict=True)]
    names = [name for name in positions[0] if all(name in at for at in positions)]
    shortest, longest = tokens["summary"]["lengths"]
    if not names:
        indices = range(shortest - 1) if shortest == longest else range(-shortest, -1)
        return [*map(str, indices[-_MOST_PLACES:]), "end"]
    found = {tuple(end for _, end in rows): "end"}
    for step, suffix in enumerate(("", "+1")):
        for name in names:
            if all(at[name] + step <= end for at, end in rows):
                found.setdefault(tuple(at[name] + step for at, _ in rows), name + suffix)
    return list(found.values())


def survey(desk: Desk, group: str, tokens: Json, places: Sequence[str]) -> Survey:
    desk.say(f"Screening the {group}")
    pairs = zip(*(desk.read(tokens["id"], f"per_row.{side}") for side in ("tokens", "corrupt")), strict=True)
    found = Survey(group, has_sink=all(clean[0] == (corrupt or clean)[0] for clean, corrupt in pairs))
    corruptions = tokens["summary"]["corruptions"]
    for number, corruption in enumerate(corruptions[:_CORRUPTIONS]):
        _screen(desk, found, places, 6 * bool(number), corruption=corruption)
    if not found.effects:
        _ablate_each(desk, found)
    elif desk.offers("attribution_patching"):
        _confirm(desk, found)
    if found.effects and _direct(desk, found) and corruptions:
        _screen(desk, found, places, 6, held=found.writers)
    return found


def locate(desk: Desk, found: Survey, sites: Sequence[str], places: Sequence[str]) -> None:
    """Where the screens could not go by position, ask that of these sites alone."""
    if not found.placed and (reply := desk.attempt("ablation", 3, sites=sites, positions=places, each=True, rows=8)):
        found.add({site: -change for site, change in desk.read(reply["id"], "effects").items()})
        found.ids["placed"] = reply["id"]


def _screen(desk: Desk, found: Survey, places: Sequence[str], spare: int, **more: object) -> None:
    reply = None
    if desk.offers("attribution_patching"):
        sites = [found.group, *(f"{found.group}@{place}" for place in places)]
        method = {"method": "integrated_gradients", "steps": 3}
        reply = desk.attempt("attribution_patching", spare, sites=sites, rows=_SCREEN_ROWS, **method, **more)
    if not desk.offers("attribution_patching"):  # It may just have been refused.
        reply = desk.attempt("activation_patching", spare, sites=found.group, direction="noise", rows=8, **more)
    if reply:
        found.add(desk.read(reply["id"], "effects"))
        found.ids.setdefault("placed", reply["id"])


def _ablate_each(desk: Desk, found: Survey) -> None:
    """There are no pairs to patch between, so each site's effect is relative to the largest."""
    if reply := desk.attempt("ablation", sites=found.group, each=True, rows=_EXACT_ROWS):
        changes = desk.read(reply["id"], "effects")
        if largest := max(map(abs, changes.values())):
            found.add({site: -change / largest / 2 for site, change in changes.items()})
            found.ids["placed"] = reply["id"]


def _confirm(desk: Desk, found: Survey) -> None:
    desk.say("Confirming exactly")
    leading = sorted(found.effects, key=lambda site: -abs(found.effects[site]))[:_CONFIRMED]
    if exact := desk.attempt("activation_patching", 2, sites=leading, direction="noise", rows=_EXACT_ROWS):
        found.add(desk.read(exact["id"], "effects"))
        lost = quoted(exact, (each["site"] for each in exact["strongest"][:6] if abs(each["effect"]) >= NOTABLE))
        if lost:
            desk.write("finding", f"The largest shares that are lost when one site is corrupted: {lost}.")


def _direct(desk: Desk, found: Survey) -> bool:
    """Returns whether the behavior survives the loss of its main writers."""
    whole = desk.attempt("logit_attribution", 5, sites=found.group, rows=ROWS)
    if not whole or (total := whole["summary"]["total"]) <= 0:
        return False

    def shares(name: str, reply: Json) -> dict[str, float]:
        found.ids[name], logits = reply["id"], desk.read(reply["id"], "effects")
        return {site: logits[site] / total for site in found.effects}

    found.direct = shares("direct", whole)
    found.writers = [site for site, share in found.direct.items() if share >= _MAIN_WRITER]
    held = found.writers and desk.attempt("logit_attribution", 5, sites=found.group, held=found.writers, rows=ROWS)
    if not held or held["summary"]["total"] < _SURVIVES * total:
        return False
    found.backing = shares("backing", held)
    text = f"Without the main writers, the logit difference goes from {{{whole['id']}.summary.total}} to"
    desk.write("finding", f"{text} {{{held['id']}.summary.total}}.")
    return True
