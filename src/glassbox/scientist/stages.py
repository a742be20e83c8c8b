"""Sorts a circuit's sites into stages. A head's role follows from where it acts and attends, and what it writes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import mean
from typing import NamedTuple

from glassbox.core.sites import Mlp, Position, Site, position_name
from glassbox.core.thresholds import ATTENDS, NOTABLE
from glassbox.records.primitives import AttentionRecord
from glassbox.scientist.client import LabClient, quoted
from glassbox.scientist.survey import ROWS, Survey

_NEARLY = 0.9
_CONCENTRATED = 0.3
"""A site acts at a position that holds this share of its effect at all of them."""
_PATTERNS = {
    "previous_token": ("previous-token heads", "the token before"),
    "duplicate_token": ("duplicate-token heads", "the earlier copy of that token"),
    "induction": ("induction heads", "the token after the earlier copy"),
}

Target = str | tuple[str, ...]
"""A head attends to one of the attention primitive's relations, or to some fixed positions."""


@dataclass(frozen=True)
class Role:
    noun: str
    is_backup: bool = False
    is_negative: bool = False

    def __str__(self) -> str:
        if self.is_backup:
            return f"backup {self.noun}"
        return f"negative {self.noun}" if self.is_negative else self.noun

    @property
    def title(self) -> str:
        """Return the role as it starts a sentence."""
        return str(self)[0].upper() + str(self)[1:]


UNEXPLAINED = Role("other heads")
MLPS = Role("MLPs")


class Clause(NamedTuple):
    """A clause says one thing that a stage does, and names the experiment that shows it."""

    text: str
    evidence: str


@dataclass
class Stage:
    role: Role
    sites: list[Site]
    """Each has its position, if it acts at one."""
    effect: float = 0
    writes: bool = False
    feeds: bool = False
    clauses: list[Clause] = field(default_factory=list)
    key: str | None = None
    """The stage attends to this position, where that is the same in every row."""

    @property
    def members(self) -> list[Site]:
        return [site.at(None) for site in self.sites]

    def of_some(self, heads: Sequence[Site], text: str) -> str:
        """Word a clause, which names its heads unless it holds for all the members."""
        if len(heads) == len(self.sites):
            return text
        return f"heads {', '.join(head.name for head in heads)} {text}"

    @property
    def depth(self) -> float:
        return mean(site.layer + 0.5 if isinstance(site, Mlp) else site.layer for site in self.sites)


class _Attention(NamedTuple):
    """This is where one head attends."""

    relations: Mapping[str, float]
    positions: Mapping[str, float]


def find_stages(client: LabClient, sites: Sequence[Site], survey: Survey) -> list[Stage]:
    """Return the stages with the strongest first. So are each one's sites."""
    client.say("Asking where the circuit acts and attends")
    acting = [_where_it_acts(site, survey) for site in sorted(sites, key=lambda site: -survey.weight(site))]
    record = None
    if survey.group == "heads":
        record = client.try_to_run(AttentionRecord, reserve=2, sites=acting, query="all", rows=ROWS)
    attention = {site: _attention_of(site, record) for site in acting}

    groups: dict[tuple[Role, Target, Position], list[Site]] = defaultdict(list)
    for site in acting:
        role, target = _role(site, survey, attention[site]) if survey.group == "heads" else (MLPS, ())
        groups[role, target, site.position].append(site)
    stages = []
    for (role, target, position), members in groups.items():
        stage = Stage(role, members)
        stage.effect = sum(survey.effects[site] for site in stage.members)
        stage.writes = all(map(survey.writes, stage.members))
        if record and target:
            _describe_attention(client, stage, record.id, attention, target)
        elif position is not None and (evidence := survey.evidence(members)):
            stage.clauses.append(Clause(f"act at {position_name(position)}", evidence))
        if stage.writes:
            _describe_writes(client, stage, survey)
        stages.append(stage)
    return sorted(stages, key=lambda stage: -abs(stage.effect))


def _where_it_acts(site: Site, survey: Survey) -> Site:
    if survey.writes(site):
        return site.at(-1)
    sizes = {
        other: abs(effect)
        for other, effect in survey.by_position.items()
        if (other.point, other.units) == (site.point, site.units)
    }
    best = max(sizes, key=sizes.__getitem__, default=site)
    return best if sizes.get(best, 0) > _CONCENTRATED * sum(sizes.values()) else site


def _attention_of(site: Site, record: AttentionRecord | None) -> _Attention:
    if record and record.relations and record.attends:
        return _Attention(record.relations[site.name], record.attends[site.name])
    return _Attention(defaultdict(float), {})


def _role(site: Site, survey: Survey, attention: _Attention) -> tuple[Role, Target]:
    head = site.at(None)
    related = attention.relations
    keys = _fixed_keys(site, survey, attention)
    pattern = max(_PATTERNS, key=related.__getitem__)
    rivals = [ATTENDS, related["itself"], *(_NEARLY * attention.positions[key] for key in keys)]
    follows_pattern = related[pattern] >= max(rivals) and len(keys) < 2

    if survey.writes(head):
        as_backup = 0 if head in survey.writers else survey.as_backup.get(head, 0)
        is_backup = as_backup >= max(NOTABLE, -survey.direct[head])
        is_negative = not is_backup and survey.direct[head] < 0
        if follows_pattern and related[pattern] >= related["answer"] / 2:
            return Role(_PATTERNS[pattern][0], is_backup, is_negative), pattern
        if related["answer"] >= ATTENDS:
            return Role("mover heads", is_backup, is_negative), "answer"
        return Role("writing heads", is_backup, is_negative), keys

    if follows_pattern and related[pattern] >= related["wrong"] / 2:
        return Role(_PATTERNS[pattern][0]), pattern
    attends_to_wrong = related["wrong"] >= max(ATTENDS, 2 * related["answer"])
    if site.position == -1 and survey.effects[head] > 0 and attends_to_wrong:
        return Role("inhibition heads"), "wrong"
    return Role("fetching heads") if keys else UNEXPLAINED, keys


def _fixed_keys(site: Site, survey: Survey, attention: _Attention) -> tuple[str, ...]:
    """Return the positions that a head attends to, other than its own. Named ones come before indices."""
    query = position_name(site.position)
    keys = [key for key, weight in attention.positions.items() if weight >= 2 * ATTENDS and key != query]
    named = tuple(key for key in keys if key.isidentifier())
    return named or tuple(key for key in keys if key != "0" or not survey.has_sink)


def _describe_attention(
    client: LabClient, stage: Stage, id: str, attention: Mapping[Site, _Attention], target: Target
) -> None:
    if isinstance(target, tuple):
        stage.key = target[0]
        where = f"{'positions' if len(target) > 1 else 'position'} {_joined(target)}"
        fields = [f"attends[{{}}][{key}]" for key in target]
    else:
        stage.key = _key_of_relation([attention[site] for site in stage.sites], target)
        if target in _PATTERNS:
            where = _PATTERNS[target][1]
        else:
            where = "the wrong answer's token" if target == "wrong" else "the answer's token"
        fields = [f"relations[{{}}].{target}"]
        if stage.key and all(attention[site].positions[stage.key] >= ATTENDS for site in stage.sites):
            where += f", at {stage.key}"
            fields = [f"attends[{{}}][{stage.key}]"]

    position = stage.sites[0].position
    text = f"attend from {'each token' if position is None else position_name(position)} to {where}"
    stage.clauses.append(Clause(text, id))
    weights = []
    for site in stage.sites:
        references = [f"{{{id}.{field.format(site.name)}}}" for field in fields]
        weights.append(f"head {site.stem} ({_joined(references)})")
    client.write("finding", f"{stage.role.title} {text}: {', '.join(weights)}.")


def _key_of_relation(heads: Sequence[_Attention], relation: str) -> str | None:
    """Return the named position that gets about as much attention as a relation does, and so is where it leads."""
    strength = mean(head.relations[relation] for head in heads)
    weights = {key: mean(head.positions[key] for head in heads) for key in heads[0].positions}
    alike = [key for key in weights if key.isidentifier() and strength / 2 <= weights[key] <= 1.01 * strength]
    return max(alike, key=weights.__getitem__, default=None)


def _joined(words: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(words[:-1]), words[-1])))


def _describe_writes(client: LabClient, stage: Stage, survey: Survey) -> None:
    id = survey.as_backup_id if stage.role.is_backup else survey.direct_id
    text = "write against the answer" if stage.role.is_negative else "write the answer"
    if stage.role.is_backup:
        text += " when the main writers are ablated"
    stage.clauses.append(Clause(text, id))
    client.write("finding", f"{stage.role.title} {text}, in logits: {quoted(id, stage.members)}.")
