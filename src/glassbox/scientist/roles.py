"""Groups a circuit's members into stages with roles, and traces the paths between the stages.

A role follows from what a member reads (the position that it attends to) and what it writes (a step or the answer). A
classic name, such as induction head, also needs the head's score on repeated random tokens, since different patterns
coincide on one template.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from glassbox.core.architecture import QKV, HookPoint, Kind
from glassbox.core.sites import Edge, Head, Position, Site, component, position_name
from glassbox.core.thresholds import MIN_ATTENTION, MIN_COPY_SCORE, MIN_EFFECT
from glassbox.records.claims import EVERY_TOKEN, Claim, Relation
from glassbox.records.primitives import ActivationPatchingRecord, AttentionRecord, PathPatchingRecord
from glassbox.scientist.account import UNEXPLAINED, Role, Stage
from glassbox.scientist.carriers import pattern_heads
from glassbox.scientist.circuits import Circuit, Writers
from glassbox.scientist.client import LabClient, quoted
from glassbox.scientist.constants import (
    MAJOR_EFFECT,
    MAJORITY,
    MAX_TRACED_STAGES,
    MIN_EXPERIMENT_ROWS,
    RESERVE_AFTER_DETAIL,
    ROWS,
)
from glassbox.scientist.places import Places
from glassbox.scientist.rules.language import MATCHING, NEAREST, OTHERS, UNLIKE
from glassbox.scientist.theory import Theory

_PATTERNS: dict[Relation, str] = {
    "previous_token": "previous-token heads",
    "duplicate_token": "duplicate-token heads",
    "induction": "induction heads",
}


class _Part(NamedTuple):
    """Members with the same part form a stage."""

    role: Role
    position: Position
    pattern: Relation | None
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
        for name in (name for name in part.carries if theory.alignments[name].is_confirmed):
            stage.claims.append(Claim(kind="carries", step=name, cites=[theory.alignments[name].evidence]))
        if part.writes:
            _describe_writes(client, stage, writers)
        if not stage.claims:
            stage.sites = [site for site in sites if abs(circuit.effects.get(site, 0)) >= MIN_EFFECT]
            position = None if part.position is None else position_name(part.position)
            stage.claims = [Claim(kind="matters", position=position, cites=[circuit.evidence])] if stage.sites else []
        stages += [stage] if stage.sites else []
    return sorted(stages, key=lambda stage: -abs(stage.effect))


def operand_stages(client: LabClient, theory: Theory, attention: AttentionRecord) -> list[Stage]:
    """Group the heads by the operands that they attend to from the last token, which may be several at once."""
    operands = list(map(position_name, theory.read_positions))
    attends = attention.attends or {}
    heads: dict[tuple[str, ...], list[Site]] = defaultdict(list)
    for head in client.parsed(list(attends)):
        keys = tuple(key for key in operands if attends[head.name].get(key, 0) >= MIN_ATTENTION)
        if keys and head.position == -1:
            heads[keys].append(head)
    stages = []
    for keys, own in heads.items():
        claim = Claim(kind="attends", position="end", keys=list(keys), cites=[attention.id])
        stages.append(Stage(Role("fetching heads"), own, claims=[claim]))
        weights = {head: [f"{{{attention.id}.attends[{head.name}][{key}]}}" for key in keys] for head in own}
        quotes = [f"head {head.stem} ({' and '.join(of_head)})" for head, of_head in weights.items()]
        client.write("finding", f"The fetching heads {claim.predicate()}: {', '.join(quotes)}.")
    return stages


def _part_of(
    client: LabClient, site: Site, effect: float, theory: Theory, writers: Writers, attention: AttentionRecord | None
) -> _Part:
    whole = site.at(None)
    carried = {
        name: carrier
        for name, alignment in theory.alignments.items()
        for carrier in alignment.members
        if carrier.at(None) == whole
        and (None in (carrier.position, site.position) or carrier.position == site.position)
    }
    direct, as_backup = (effects.shares.get(whole, 0) for effects in (writers.direct, writers.as_backups))
    # Whatever is carried to the last token leaks into the logits a little.
    least = max(MAJOR_EFFECT / 2 if carried else MIN_EFFECT, MAJORITY * abs(effect))
    is_backup = whole in writers.backups and as_backup >= max(-direct, (1 + MAJOR_EFFECT) * direct) and not carried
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
) -> tuple[Relation | None, str | None, str]:
    """Return the classic pattern that a head follows, the position that it attends to, and what that makes it."""
    if not attention or not attention.relations or not attention.attends or head.name not in attention.attends:
        return None, None, UNEXPLAINED.noun
    relations, attends = attention.relations[head.name], attention.attends[head.name]
    own = [] if head.position is None else [position_name(head.position)]

    def favourite(positions: Sequence[int | str]) -> str | None:
        keys = [key for key in map(position_name, positions) if key not in own and attends.get(key, 0) >= MIN_ATTENTION]
        return max(keys, key=attends.__getitem__, default=None)

    # Idle heads rest on the first token, so that counts only where the rule reads it.
    read = favourite(theory.read_positions)
    key = read or favourite([at for at in theory.places.positions() if not theory.places.may_be_first(at)])
    pattern = max(_PATTERNS, key=relations.__getitem__)
    is_strongest = relations[pattern] >= max(
        MIN_ATTENTION, MAJORITY * attends[key] if key else 0, MAJORITY * relations["itself"]
    )
    # Where the rule matches no tokens, a head that seems to do so may just be reading the rule's position.
    matches = any(part.operation in MATCHING for part in theory.rule.term.parts())
    if is_strongest and (matches or not (read or writes)) and head.at(None) in pattern_heads(client, pattern):
        return pattern, None, _PATTERNS[pattern]
    if writes and theory.rule.is_copy and relations["answer"] >= MIN_ATTENTION:
        return None, key, "mover heads"
    return None, key, "fetching heads" if key else UNEXPLAINED.noun


def _excluded(theory: Theory) -> list[str]:
    """List the steps whose value a selector passes over."""
    parts = theory.with_steps(theory.rule.term).parts()
    return [part.arguments[1].operation.name for part in parts if part.operation in (NEAREST, OTHERS, UNLIKE)]


def _describe_attention(client: LabClient, stage: Stage, id: str, part: _Part) -> None:
    query = EVERY_TOKEN if part.position is None else position_name(part.position)
    claim = Claim(
        kind="attends", position=query, relation=part.pattern, keys=[part.key] if part.key else [], cites=[id]
    )
    stage.claims.append(claim)
    field = f"relations[{{}}].{part.pattern}" if part.pattern else f"attends[{{}}][{part.key}]"
    weights: Sequence[str] = [f"head {site.stem} ({{{id}.{field.format(site.name)}}})" for site in stage.sites]
    client.write("finding", f"{stage.role.title} {claim.predicate()}: {', '.join(weights)}.")


def _describe_writes(client: LabClient, stage: Stage, writers: Writers) -> None:
    id = (writers.as_backups if stage.role.is_backup else writers.direct).evidence
    claim = Claim(kind="writes", is_negative=stage.role.is_negative, is_backup=stage.role.is_backup, cites=[id])
    stage.claims.append(claim)
    client.write("finding", f"{stage.role.title} {claim.predicate()}: {quoted(id, stage.members)}.")


def trace_paths(client: LabClient, stages: Sequence[Stage], places: Places) -> None:
    """Screen the edges between the stages' strongest heads, and then patch each stage's strongest path whole."""
    of_heads = [stage for stage in stages if isinstance(stage.sites[0], Head) and stage.role != UNEXPLAINED]
    major = [stage for stage in of_heads if not stage.role.is_backup and stage.effect >= MAJOR_EFFECT / 2][
        :MAX_TRACED_STAGES
    ]
    edges: dict[Site, tuple[int, int, Kind]] = {
        _edge(sender.sites[0], receiver.sites[0], kind): (sender_index, receiver_index, kind)
        for sender_index, sender in enumerate(major)
        for receiver_index, receiver in enumerate(major)
        for kind in QKV
        if not sender.writes and sender.sites[0].layer < receiver.sites[0].layer
        if places.mean_index(sender.sites[0].position) <= places.mean_index(receiver.sites[0].position or -1)
    }
    if not edges:
        return
    client.say("Tracing the paths between the stages")
    client = client.paired
    # The gradient would be faster, but misses the queries and keys of a head whose attention is saturated.
    screen = client.try_to_run(
        ActivationPatchingRecord,
        reserve=RESERVE_AFTER_DETAIL,
        sites=list(edges),
        direction="noise",
        rows=MIN_EXPERIMENT_ROWS,
        **places.program,
    )
    effects = client.effects(screen) if screen else {}
    target_of = {}
    for edge in sorted(effects, key=effects.__getitem__):  # Each sender's strongest edge comes last, and stands.
        sender_index, receiver_index, kind = edges[edge]
        if effects[edge] >= MIN_EFFECT / 2:
            target_of[sender_index] = receiver_index, kind
    senders_into: dict[tuple[int, Kind], list[Stage]] = defaultdict(list)
    for sender_index, target in target_of.items():
        senders_into[target].append(major[sender_index])
    for (receiver_index, kind), senders in senders_into.items():
        _confirm(client, senders, major[receiver_index], kind)


def _edge(sender: Site, receiver: Site, kind: Kind) -> Site:
    """A query is read where the receiver acts, and a key or a value where the sender does."""
    position = receiver.position if kind == "q" else sender.position
    return Edge.between(sender, _input(receiver, kind)).at(position)


def _input(head: Site, kind: Kind) -> Site:
    return component(HookPoint(kind, head.layer), head.units[0])


def _confirm(client: LabClient, senders: Sequence[Stage], receiver: Stage, kind: Kind) -> None:
    last_layer = max(site.layer for site in receiver.sites)
    heads = [head for stage in senders for head in stage.members if head.layer < last_layer]
    inputs = [_input(head, kind) for head in receiver.members]
    record = client.try_to_run(
        PathPatchingRecord,
        reserve=RESERVE_AFTER_DETAIL,
        senders=heads,
        receivers=inputs,
        direction="noise",
        rows=client.rows(ROWS // 4),
    )
    if not record:
        return
    effects = client.effects(record)
    for stage in senders:
        feeding = [head for head in stage.members if effects.get(head, 0) >= MIN_EFFECT]
        if feeding:
            claim = Claim(kind="feeds", receiver=kind, receiver_role=str(receiver.role), cites=[record.id])
            stage.claims.append(claim.model_copy(update={"only": stage.subset(feeding)}))
            shares = quoted(record.id, feeding)
            client.write(
                "finding", f"{stage.role.title} {claim.predicate()}. Corrupting that path alone loses: {shares}."
            )


def check_copying(client: LabClient, stages: Sequence[Stage], places: Places) -> None:
    """Ask whether the main stage that attends somewhere and writes the answer copies what it attends to."""
    writers = [stage for stage in stages if stage.writes and stage.role.noun in ("mover heads", "induction heads")]
    writers = [stage for stage in writers if not stage.role.is_negative]
    stage = min(writers, key=lambda stage: stage.role.is_backup, default=None)
    if not stage:
        return
    record = client.try_to_run(
        AttentionRecord,
        reserve=RESERVE_AFTER_DETAIL,
        sites=stage.members,
        score="copy",
        key=stage.key or "end",
        rows=client.rows(ROWS),
        **places.program,
    )
    if not record:
        return
    copying = [head for head, score in client.strongest(record).items() if score >= MIN_COPY_SCORE]
    if copying:
        claim = Claim(kind="copies", only=stage.subset(copying), cites=[record.id])
        stage.claims.insert(len(stage.claims) if claim.only else 1, claim)
        measure = "The share of tokens that are among the five which a head's OV map promotes most"
        client.write("finding", f"{stage.role.title} copy. {measure}: {quoted(record.id, copying)}.")
