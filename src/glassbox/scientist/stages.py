"""Sorting a circuit's heads into stages, by where they act and where they look from there."""

from collections import defaultdict
from dataclasses import dataclass

from glassbox.scientist.circuits import ROWS, Circuit
from glassbox.scientist.desk import Desk, quoted

_NOTABLE = 0.1
_LOOKS = 0.1
"""The least attention that is worth naming."""


@dataclass(frozen=True)
class Stage:
    sites: list[str]
    """With their position."""
    effect: float
    writes: bool
    """Whether most of its effect goes straight to the logits."""


def find_stages(desk: Desk, circuit: Circuit) -> list[Stage]:
    """Strongest first."""
    desk.say("Asking where the circuit acts and looks")
    placed = desk.attempt(
        "attribution_patching", 1, sites=circuit.sites, positions="each", direction="noise", rows=ROWS
    )
    if not placed:
        return []
    by_position: dict[str, float] = desk.read(placed["id"], "effects")
    acts = [
        max((n for n in by_position if n.startswith(f"{site}@")), key=lambda n: abs(by_position[n]))
        for site in circuit.sites
    ]
    looks = None if acts[0].startswith("mlp") else desk.attempt("attention", 1, sites=acts, rows=ROWS)
    keys: dict[str, str] = desk.read(looks["id"], "key") if looks else {}
    attention: dict[str, float] = desk.read(looks["id"], "effects") if looks else {}
    direct = desk.attempt("logit_attribution", 1, sites="mlps" if acts[0].startswith("mlp") else "heads", rows=ROWS)
    written = desk.read(direct["id"], "effects") if direct else {}

    groups: dict[tuple[str, str | None, bool], list[str]] = defaultdict(list)
    for site in acts:
        key = keys[site] if attention.get(site, 0) >= _LOOKS else None
        groups[site.partition("@")[2], key, by_position[site] > 0].append(site)
    stages = []
    for (position, key, helps), sites in groups.items():
        heads = [site.partition("@")[0] for site in sites]
        effect = sum(circuit.effects[head] for head in heads)
        share = sum(written.get(head, 0) for head in heads) / direct["summary"]["total"] if direct else 0
        stages.append(Stage(sites, effect, position == "end" and share > effect / 2))
        if looks and key and abs(effect) >= _NOTABLE:
            net = "for" if helps else "against"
            text = f"Attending from {position} to {key}, with a net effect {net} the answer: {quoted(looks, sites)}."
            desk.write("finding", text, [placed["id"]])
    return sorted(stages, key=lambda stage: -stage.effect)
