"""Screens for the sites that matter: under each corruption, by direct effect, and without the main writers."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from glassbox.core.sites import Site
from glassbox.core.thresholds import NOTABLE
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.primitives import (
    AblationRecord,
    ActivationPatchingRecord,
    AttributionPatchingRecord,
    LogitAttributionRecord,
    TokensRecord,
    least_effect,
)
from glassbox.scientist.client import LabClient, quoted

ROWS = 64
_SCREEN_ROWS = 32
_EXACT_ROWS = 16
_FEW_ROWS = 8
_CORRUPTIONS = 3
_CONFIRMED = 16
_MAIN_WRITER = 0.15
_SURVIVES = 0.25
"""With less of the behavior left without its main writers, there are no backups to look for."""
_MOST_POSITIONS = 48

Group = Literal["heads", "mlps"]


@dataclass
class Survey:
    """This is what the screens found. Effects are shares of the behavior."""

    group: Group
    has_sink: bool
    """No corruption changes the first token, so attention to it means that a head is idle."""
    effects: dict[Site, float] = field(default_factory=dict)
    """This is each site's largest effect in any screen, with its sign."""
    screens: list[dict[Site, float]] = field(default_factory=list)
    """These are the effects of each screen. The first is under the default corruption."""
    by_position: dict[Site, float] = field(default_factory=lambda: defaultdict(float))
    """This is the effect of each site at each position, summed over the screens."""
    direct: dict[Site, float] = field(default_factory=dict)
    writers: list[Site] = field(default_factory=list)
    """These write most of the answer."""
    as_backup: dict[Site, float] = field(default_factory=dict)
    """These are the direct effects once the writers are ablated."""
    strongest_in: dict[Site, tuple[float, str]] = field(default_factory=dict)
    """This is the experiment in which each site had its largest effect, in units of the least that counts there."""
    direct_id: str = ""
    as_backup_id: str = ""

    def add(self, effects: Mapping[Site, float], record: ExperimentRecord) -> None:
        least = least_effect(record) or math.inf
        for site in effects:
            size = abs(record.effects.get(site.name, 0)) / least, record.id
            self.strongest_in[site] = max(self.strongest_in.get(site, size), size)
        self.screens.append({site: effect for site, effect in effects.items() if site.position is None})
        for site, effect in effects.items():
            if site.position is not None:
                self.by_position[site] += effect
        self._gather()

    def correct(self, exact: Mapping[Site, float]) -> None:
        """Put exact effects in the place of the first screen's estimates, whether they are larger or smaller."""
        self.screens[0].update(exact)
        self._gather()

    def _gather(self) -> None:
        self.effects = {}
        for screen in self.screens:
            for site, effect in screen.items():
                self.effects[site] = max(self.effects.get(site, 0.0), effect, key=abs)

    def evidence(self, sites: Sequence[Site]) -> str | None:
        """Name the experiments that show an effect of these sites, or return None if one has shown none."""
        strongest = [self.strongest_in.get(site, (0, "")) for site in sites]
        if any(size < 1 for size, _ in strongest):
            return None
        return ", ".join(dict.fromkeys(id for _, id in strongest))

    def writes(self, site: Site) -> bool:
        """Say whether most of a site's effect goes straight to the logits."""
        direct = max(abs(self.direct.get(site, 0)), abs(self.as_backup.get(site, 0)))
        return direct >= max(NOTABLE, abs(self.effects[site]) / 2)

    def weight(self, site: Site) -> float:
        return max(abs(effects.get(site, 0)) for effects in (self.effects, self.direct, self.as_backup))


def positions_to_screen(tokens: TokensRecord) -> list[str]:
    """List the named positions, the tokens after them and the last; or without names, the shared indices."""
    positions = tokens.per_row.positions
    ends = tuple(len(prompt) - 1 for prompt in tokens.per_row.tokens)
    shared_names = [name for name in positions[0] if all(name in of_row for of_row in positions)]
    if not shared_names:
        shortest, longest = tokens.summary.lengths
        indices = range(shortest - 1) if shortest == longest else range(-shortest, -1)
        return [*map(str, indices[-_MOST_POSITIONS:]), "end"]
    name_of = {ends: "end"}  # Two names for the same tokens are screened once.
    for offset, suffix in ((0, ""), (1, "+1")):
        for name in shared_names:
            by_row = tuple(of_row[name] + offset for of_row in positions)
            if all(index <= end for index, end in zip(by_row, ends, strict=True)):
                name_of.setdefault(by_row, name + suffix)
    return list(name_of.values())


def run_survey(client: LabClient, group: Group, tokens: TokensRecord, positions: Sequence[str]) -> Survey:
    client.say(f"Screening the {group}")
    pairs = zip(tokens.per_row.tokens, tokens.per_row.corrupt, strict=True)
    survey = Survey(group, has_sink=all(clean[0] == (corrupt or clean)[0] for clean, corrupt in pairs))
    corruptions = tokens.summary.corruptions
    for number, corruption in enumerate(corruptions[:_CORRUPTIONS]):
        _screen(client, survey, positions, reserve=6 if number else 0, corruption=corruption)
    if not survey.effects:
        _ablate_each(client, survey)
    elif client.offers(AttributionPatchingRecord):
        _confirm(client, survey)
    if survey.effects and _direct_effects(client, survey) and corruptions:
        _screen(client, survey, positions, reserve=6, held=survey.writers)
    return survey


def locate(client: LabClient, survey: Survey, sites: list[Site], positions: Sequence[str]) -> None:
    """Where the screens could not go by position, ask that of these sites alone."""
    if survey.by_position:
        return
    record = client.try_to_run(AblationRecord, reserve=3, sites=sites, positions=positions, each=True, rows=_FEW_ROWS)
    if record:
        survey.add({site: -change for site, change in client.effects(record).items()}, record)


def _screen(client: LabClient, survey: Survey, positions: Sequence[str], reserve: int, **params: Any) -> None:
    record: ExperimentRecord | None = None
    if client.offers(AttributionPatchingRecord):
        sites = [survey.group, *(f"{survey.group}@{position}" for position in positions)]
        params_of_estimate = {"rows": _SCREEN_ROWS, "method": "integrated_gradients", "steps": 3, **params}
        record = client.try_to_run(AttributionPatchingRecord, reserve=reserve, sites=sites, **params_of_estimate)
    if not client.offers(AttributionPatchingRecord):  # It may just have been refused.
        record = client.try_to_run(
            ActivationPatchingRecord, reserve=reserve, sites=survey.group, direction="noise", rows=_FEW_ROWS, **params
        )
    if record:
        survey.add(client.effects(record), record)


def _ablate_each(client: LabClient, survey: Survey) -> None:
    """Screen by ablation, where there are no pairs to patch between. Each effect is then relative to the largest."""
    record = client.try_to_run(AblationRecord, sites=survey.group, each=True, rows=_EXACT_ROWS)
    if not record:
        return
    changes = client.effects(record)
    largest = max(map(abs, changes.values()))
    if largest:
        survey.add({site: -change / largest / 2 for site, change in changes.items()}, record)


def _confirm(client: LabClient, survey: Survey) -> None:
    client.say("Confirming exactly")
    leading = sorted(survey.effects, key=lambda site: -abs(survey.effects[site]))[:_CONFIRMED]
    exact = client.try_to_run(ActivationPatchingRecord, reserve=2, sites=leading, direction="noise", rows=_EXACT_ROWS)
    if not exact:
        return
    survey.correct(client.effects(exact))
    notable = [site for site, effect in client.strongest(exact).items() if abs(effect) >= NOTABLE]
    if notable:
        lost = quoted(exact.id, notable[:6])
        client.write("finding", f"The largest shares that are lost when one site is corrupted: {lost}.")


def _direct_effects(client: LabClient, survey: Survey) -> bool:
    """Find the writers and their backups. Return whether the behavior survives the loss of its main writers."""
    whole = client.try_to_run(LogitAttributionRecord, reserve=5, sites=survey.group, rows=ROWS)
    if not whole or whole.summary.total <= 0:
        return False
    total = whole.summary.total

    def shares(record: LogitAttributionRecord) -> dict[Site, float]:
        logits = client.effects(record)
        return {site: logits[site] / total for site in survey.effects}

    survey.direct = shares(whole)
    survey.direct_id = whole.id
    survey.writers = [site for site, share in survey.direct.items() if share >= _MAIN_WRITER]
    if not survey.writers:
        return False
    without = client.try_to_run(LogitAttributionRecord, reserve=5, sites=survey.group, held=survey.writers, rows=ROWS)
    if not without or without.summary.total < _SURVIVES * total:
        return False
    survey.as_backup = shares(without)
    survey.as_backup_id = without.id
    client.write(
        "finding",
        f"Without the main writers, the logit difference goes from {{{whole.id}.summary.total}} to "
        f"{{{without.id}.summary.total}}.",
    )
    return True
