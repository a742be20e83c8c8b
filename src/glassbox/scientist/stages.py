"""Sorting a circuit's sites into stages. A head's role follows from where it acts and looks, and what it writes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import mean

from glassbox.core.schema import Json
from glassbox.scientist.circuits import place
from glassbox.scientist.desk import Desk, quoted
from glassbox.scientist.survey import NOTABLE, ROWS, Survey

_LOOKS = 0.1
"""The least attention that is worth naming."""
_NEARLY = 0.9
_CONCENTRATED = 0.3
"""A site acts at a position that holds this share of its effect at all of them."""
_PATTERNS = {
    "previous_token": ("previous-token heads", "the token before"),
    "duplicate_token": ("duplicate-token heads", "the earlier copy of that token"),
    "induction": ("induction heads", "the token after the earlier copy"),
}
UNEXPLAINED = "other heads"

Target = str | tuple[str, ...]
"""What a head attends to: one of attention's relations, or some fixed positions."""


@dataclass
class Stage:
    role: str
    sites: list[str]
    """With their position, if they have one."""
    effect: float = 0
    writes: bool = False
    feeds: bool = False
    deeds: list[tuple[str, list[str]]] = field(default_factory=list)
    """What the stage does, as clauses, each with the experiments that show it."""
    key: str | None = None
    """The position that it attends to, where that is the same in every row."""

    @property
    def members(self) -> list[str]:
        return [site.partition("@")[0] for site in self.sites]

    @property
    def depth(self) -> float:
        return mean(place(site)[0] + site.startswith("mlp") / 2 for site in self.sites)


def find_stages(desk: Desk, sites: Sequence[str], found: Survey) -> list[Stage]:
    """Strongest first, and so are each one's sites."""
    desk.say("Asking where the circuit acts and looks")
    acts = [_acting(site, found) for site in sorted(sites, key=lambda site: -found.weight(site))]
    looks = found.group == "heads" and desk.attempt("attention", 2, sites=acts, query="all", rows=ROWS)
    seen = {name: desk.read(looks["id"], name) for name in ("relations", "attends")} if looks else {}
    groups: dict[tuple[str, Target, str], list[str]] = defaultdict(list)
    for site in acts:
        groups[*_role(site, found, seen), site.partition("@")[2]].append(site)
    stages = []
    for (role, target, position), own in groups.items():
        stages.append(stage := Stage(role, own))
        stage.effect = sum(found.effects[site] for site in stage.members)
        stage.writes = all(map(found.writes, stage.members))
        if looks and target:
            _describe_looks(desk, stage, looks["id"], seen, target, position)
        elif position:
            stage.deeds.append((f"act at {position}", [found.ids["placed"]]))
        if stage.writes:
            _describe_writes(desk, stage, found)
    return sorted(stages, key=lambda stage: -abs(stage.effect))


def _acting(site: str, found: Survey) -> str:
    if found.writes(site):
        return f"{site}@end"
    sizes = {name: abs(effect) for name, effect in found.placed.items() if name.startswith(f"{site}@")}
    best = max(sizes, key=sizes.__getitem__, default=site)
    return best if sizes.get(best, 0) > _CONCENTRATED * sum(sizes.values()) else site


def _role(site: str, found: Survey, seen: Json) -> tuple[str, Target]:
    if found.group != "heads":
        return "MLPs", ()
    head, _, position = site.partition("@")
    related: dict[str, float] = seen["relations"][site] if seen else defaultdict(float)
    attends: dict[str, float] = seen["attends"][site] if seen else {}
    keys = [key for key, weight in attends.items() if weight >= 2 * _LOOKS and key != position]
    keys = [key for key in keys if key.isidentifier()] or [key for key in keys if key != "0" or not found.has_sink]
    pattern = max(_PATTERNS, key=related.__getitem__)
    rivals = (_LOOKS, related["itself"], *(_NEARLY * attends[key] for key in keys))
    is_patterned = related[pattern] >= max(rivals)
    if found.writes(head):
        backing = 0 if head in found.writers else found.backing.get(head, 0)
        kind = "backup " if backing >= max(NOTABLE, -found.direct[head]) else "negative " * (found.direct[head] < 0)
        if is_patterned and related[pattern] >= related["answer"] / 2 and len(keys) < 2:
            return kind + _PATTERNS[pattern][0], pattern
        return (f"{kind}mover heads", "answer") if related["answer"] >= _LOOKS else (f"{kind}writing heads", (*keys,))
    if is_patterned and related[pattern] >= related["wrong"] / 2 and len(keys) < 2:
        return _PATTERNS[pattern][0], pattern
    if position == "end" and found.effects[head] > 0 and related["wrong"] >= max(_LOOKS, 2 * related["answer"]):
        return "inhibition heads", "wrong"
    return "fetching heads" if keys else UNEXPLAINED, (*keys,)


def _describe_looks(desk: Desk, stage: Stage, id: str, seen: Json, target: Target, position: str) -> None:
    if isinstance(target, tuple):
        stage.key, where = target[0], f"position{'s' * (len(target) > 1)} {_joined(target)}"
        paths = [f"attends[{{}}][{key}]" for key in target]
    else:
        attends = {key: mean(seen["attends"][s][key] for s in stage.sites) for key in seen["attends"][stage.sites[0]]}
        strength = mean(seen["relations"][site][target] for site in stage.sites)
        named = [key for key in attends if key.isidentifier() and strength / 2 <= attends[key] <= 1.01 * strength]
        stage.key, paths = max(named, key=attends.__getitem__, default=None), [f"relations[{{}}].{target}"]
        where = _PATTERNS[target][1] if target in _PATTERNS else f"the {'wrong ' * (target == 'wrong')}answer's token"
        where += f", at {stage.key}" * bool(stage.key)
    deed = f"attend from {position or 'each token'} to {where}"
    stage.deeds.append((deed, [id]))
    weights = (_joined([f"{{{id}.{path.format(site)}}}" for path in paths]) for site in stage.sites)
    shown = ", ".join(f"head {head} ({own})" for head, own in zip(stage.members, weights, strict=True))
    desk.write("finding", f"{stage.role.capitalize()} {deed}: {shown}.")


def _joined(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _describe_writes(desk: Desk, stage: Stage, found: Survey) -> None:
    is_backup = stage.role.startswith("backup")
    id = found.ids["backing" if is_backup else "direct"]
    deed = f"write {'against ' * stage.role.startswith('negative')}the answer"
    deed += " when the main writers are ablated" * is_backup
    stage.deeds.append((deed, [id]))
    desk.write("finding", f"{stage.role.capitalize()} {deed}, in logits: {quoted({'id': id}, stage.members)}.")
