"""Sorts a circuit's members into stages. A role follows from what a member reads and what it writes.

A head reads the position that it attends to. It writes the steps that it carries, or the answer. A classic name, such
as induction, needs the head's score on repeated random tokens too, since patterns coincide on one template.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from glassbox.core.sites import Head, Position, Site, position_name
from glassbox.core.thresholds import ATTENDS, NOTABLE
from glassbox.records.primitives import AttentionRecord
from glassbox.scientist.account import UNEXPLAINED, Clause, Role, Stage
from glassbox.scientist.carriers import pattern_heads
from glassbox.scientist.circuits import Circuit, Writers
from glassbox.scientist.client import LabClient, quoted
from glassbox.scientist.constants import MAJOR, MOST, ROWS
from glassbox.scientist.rules.language import MATCHING, OTHERS, UNLIKE
from glassbox.scientist.theory import Theory

_PATTERNS = {
    "previous_token": ("previous-token heads", "the token before"),
    "duplicate_token": ("duplicate-token heads", "the earlier copy of that token"),
    "induction": ("induction heads", "the token after the earlier copy"),
}


class _Part(NamedTuple):
    """Members with the same part form a stage."""

    role: Role
    position: Position
    pattern: str | None
    key: str | None
    carries: tuple[str, ...]
    writes: bool


def read_attention(client: LabClient, circuit: Circuit, theory: Theory) -> AttentionRecord | None:
    heads = [site for site in circuit.sites if isinstance(site, Head)]
    if not heads or not client.offers(AttentionRecord):
        return None
    client.say("Asking where the circuit attends")
    # A head that is kept at every position is read at the last too.
    sites = list(dict.fromkeys([*heads, *(head.at(-1) for head in heads if head.position is None)]))
    return client.try_to_run(AttentionRecord, sites=sites, query="all", rows=client.rows(ROWS), **theory.places.program)


def find_stages(
    client: LabClient, theory: Theory, circuit: Circuit, writers: Writers, attention: AttentionRecord | None
) -> list[Stage]:
    """Return the stages with the strongest first. So are each one's sites."""
    members: dict[_Part, list[Site]] = defaultdict(list)
    effects: dict[_Part, float] = defaultdict(float)
    for site, effect in sorted(circuit.effects.items(), key=lambda item: -abs(item[1])):
        part = _part_of(client, site, effect, theory, writers, attention)
        members[part].append(site.at(part.position))
        effects[part] += effect

    stages = []
    for part, sites in members.items():
        stage = Stage(part.role, sites, effects[part], part.writes, key=part.key)
        if attention and (part.pattern or part.key):
            _describe_attention(client, stage, attention.id, part)
        for name in (name for name in part.carries if theory.ties[name].is_confirmed):
            stage.clauses.append(Clause(f"carry the step {name}", theory.ties[name].evidence))
        if part.writes:
            _describe_writes(client, stage, writers)
        if not stage.clauses:
            stage.sites = [site for site in sites if abs(circuit.effects.get(site, 0)) >= NOTABLE]
            text = "have an effect" if part.position is None else f"act at {position_name(part.position)}"
            stage.clauses = [Clause(text, circuit.evidence)] if stage.sites else []
        stages += [stage] if stage.sites else []
    return sorted(stages, key=lambda stage: -abs(stage.effect))


def operand_stages(client: LabClient, theory: Theory, attention: AttentionRecord) -> list[Stage]:
    """Group the heads by the operands that they attend to from the last token, which may be several at once."""
    operands = list(map(position_name, theory.read_positions))
    attends = attention.attends or {}
    heads: dict[tuple[str, ...], list[Site]] = defaultdict(list)
    for head in client.parsed(list(attends)):
        keys = tuple(key for key in operands if attends[head.name].get(key, 0) >= ATTENDS)
        if keys and head.position == -1:
            heads[keys].append(head)
    stages = []
    for keys, own in heads.items():
        text = f"attend from end to position {' and to '.join(keys)}"
        stages.append(Stage(Role("fetching heads"), own, clauses=[Clause(text, attention.id)]))
        weights = {head: [f"{{{attention.id}.attends[{head.name}][{key}]}}" for key in keys] for head in own}
        quotes = [f"head {head.stem} ({' and '.join(of_head)})" for head, of_head in weights.items()]
        client.write("finding", f"The fetching heads {text}: {', '.join(quotes)}.")
    return stages


def _part_of(
    client: LabClient, site: Site, effect: float, theory: Theory, writers: Writers, attention: AttentionRecord | None
) -> _Part:
    whole = site.at(None)
    carried = {
        name: carrier
        for name, tie in theory.ties.items()
        for carrier in tie.members
        if carrier.at(None) == whole
        and (None in (carrier.position, site.position) or carrier.position == site.position)
    }
    direct, as_backup = (effects.shares.get(whole, 0) for effects in (writers.direct, writers.as_backups))
    # Whatever is carried to the last token leaks into the logits a little.
    least = max(MAJOR / 2 if carried else NOTABLE, MOST * abs(effect))
    is_backup = whole in writers.backups and as_backup >= max(-direct, (1 + MAJOR) * direct) and not carried
    writes = site.position in (None, -1) and (is_backup or abs(direct) >= least)
    is_negative = writes and not is_backup and direct < 0
    if site.position is None:
        site = site.at(-1 if writes else next((carrier.position for carrier in carried.values()), None))

    pattern, key, noun = None, None, site.plural
    if isinstance(site, Head):
        pattern, key, noun = _reading(client, theory, site, attention, writes)
    if carried and not pattern and noun != "mover heads":
        name = next(iter(carried))
        noun = (
            "inhibition heads" if name in _excluded(theory) and isinstance(site, Head) else f"{name} {noun.split()[-1]}"
        )
    elif writes and not pattern and noun != "mover heads":
        # A head that reads where the rule does, and writes what is no copy, computes the rule's last step.
        output = theory.rule.term
        computes = key in map(position_name, theory.read_positions) if key else False
        what = theory.name_of(output) if computes and not theory.rule.is_copy else "writing"
        noun = f"{what} {noun.split()[-1]}"
    return _Part(Role(noun, writes and is_backup, is_negative), site.position, pattern, key, tuple(carried), writes)


def _reading(
    client: LabClient, theory: Theory, head: Site, attention: AttentionRecord | None, writes: bool
) -> tuple[str | None, str | None, str]:
    """Return the classic pattern that a head follows, the position that it attends to, and what that makes it."""
    if not attention or not attention.relations or not attention.attends or head.name not in attention.attends:
        return None, None, UNEXPLAINED.noun
    relations, attends = attention.relations[head.name], attention.attends[head.name]
    own = [] if head.position is None else [position_name(head.position)]

    def favourite(positions: Sequence[int | str]) -> str | None:
        keys = [key for key in map(position_name, positions) if key not in own and attends.get(key, 0) >= ATTENDS]
        return max(keys, key=attends.__getitem__, default=None)

    # Idle heads rest on the first token, so that counts only where the rule reads it.
    read = favourite(theory.read_positions)
    key = read or favourite([at for at in theory.places.positions() if not theory.places.may_be_first(at)])
    pattern = max(_PATTERNS, key=relations.__getitem__)
    is_strongest = relations[pattern] >= max(ATTENDS, MOST * attends[key] if key else 0, MOST * relations["itself"])
    # Where the rule matches no tokens, a head that seems to do so may just be reading the rule's position.
    matches = any(part.operation in MATCHING for part in theory.rule.term.parts())
    if is_strongest and (matches or not (read or writes)) and head.at(None) in pattern_heads(client, pattern):
        return pattern, None, _PATTERNS[pattern][0]
    if writes and theory.rule.is_copy and relations["answer"] >= ATTENDS:
        return None, key, "mover heads"
    return None, key, "fetching heads" if key else UNEXPLAINED.noun


def _excluded(theory: Theory) -> list[str]:
    """List the steps whose value a selector passes over."""
    parts = theory.with_steps(theory.rule.term).parts()
    return [part.arguments[1].operation.name for part in parts if part.operation in (OTHERS, UNLIKE)]


def _describe_attention(client: LabClient, stage: Stage, id: str, part: _Part) -> None:
    if part.pattern:
        where, field = _PATTERNS[part.pattern][1], f"relations[{{}}].{part.pattern}"
    else:
        where, field = f"position {part.key}", f"attends[{{}}][{part.key}]"
    text = f"attend from {'each token' if part.position is None else position_name(part.position)} to {where}"
    stage.clauses.append(Clause(text, id))
    weights: Sequence[str] = [f"head {site.stem} ({{{id}.{field.format(site.name)}}})" for site in stage.sites]
    client.write("finding", f"{stage.role.title} {text}: {', '.join(weights)}.")


def _describe_writes(client: LabClient, stage: Stage, writers: Writers) -> None:
    id = (writers.as_backups if stage.role.is_backup else writers.direct).evidence
    text = "write against the answer" if stage.role.is_negative else "write the answer"
    if stage.role.is_backup:
        text += " when the main writers are ablated"
    stage.clauses.append(Clause(text, id))
    client.write("finding", f"{stage.role.title} {text}: {quoted(id, stage.members)}.")
