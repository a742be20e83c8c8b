"""Finds how the stages fit together: which input of which later stage each one feeds, and whether the writers copy."""

from collections import defaultdict
from collections.abc import Sequence

from glassbox.core.architecture import QKV, HookPoint, Kind
from glassbox.core.sites import Edge, Head, Site, component
from glassbox.core.thresholds import COPIES, NOTABLE
from glassbox.records.primitives import ActivationPatchingRecord, AttentionRecord, PathPatchingRecord
from glassbox.scientist.account import UNEXPLAINED, Clause, Stage
from glassbox.scientist.client import LabClient, quoted
from glassbox.scientist.constants import FEWEST_ROWS, KEPT_AFTER_DETAIL, MAJOR, ROWS, SMALL_SET
from glassbox.scientist.places import Places

_INPUT_WORDS: dict[Kind, str] = {"q": "queries", "k": "keys", "v": "values"}


def trace_paths(client: LabClient, stages: Sequence[Stage], places: Places) -> None:
    """Screen the edges between the stages' strongest heads, and then patch each stage's strongest path whole."""
    of_heads = [stage for stage in stages if isinstance(stage.sites[0], Head) and stage.role != UNEXPLAINED]
    major = [stage for stage in of_heads if not stage.role.is_backup and stage.effect >= MAJOR / 2][:SMALL_SET]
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
    # The gradient would be quicker, but misses the queries and keys of a head whose attention is saturated.
    screen = client.try_to_run(
        ActivationPatchingRecord,
        reserve=KEPT_AFTER_DETAIL,
        sites=list(edges),
        direction="noise",
        rows=FEWEST_ROWS,
        **places.program,
    )
    effects = client.effects(screen) if screen else {}
    target_of = {}
    for edge in sorted(effects, key=effects.__getitem__):  # Each sender's strongest edge comes last, and stands.
        sender_index, receiver_index, kind = edges[edge]
        if effects[edge] >= NOTABLE / 2:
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
        reserve=KEPT_AFTER_DETAIL,
        senders=heads,
        receivers=inputs,
        direction="noise",
        rows=client.rows(ROWS // 4),
    )
    if not record:
        return
    effects = client.effects(record)
    for stage in senders:
        feeding = [head for head in stage.members if effects.get(head, 0) >= NOTABLE]
        if feeding:
            text = f"feed the {_INPUT_WORDS[kind]} of the {receiver.role}"
            stage.clauses.append(Clause(stage.of_some(feeding, text), record.id))
            shares = quoted(record.id, feeding)
            client.write("finding", f"{stage.role.title} {text}. Corrupting that path alone loses: {shares}.")


def check_copying(client: LabClient, stages: Sequence[Stage], places: Places) -> None:
    """Ask whether the main stage that attends somewhere and writes the answer copies what it attends to."""
    writers = [stage for stage in stages if stage.writes and stage.role.noun in ("mover heads", "induction heads")]
    writers = [stage for stage in writers if not stage.role.is_negative]
    stage = min(writers, key=lambda stage: stage.role.is_backup, default=None)
    if not stage:
        return
    record = client.try_to_run(
        AttentionRecord,
        reserve=KEPT_AFTER_DETAIL,
        sites=stage.members,
        score="copy",
        key=stage.key or "end",
        rows=client.rows(ROWS),
        **places.program,
    )
    if not record:
        return
    copying = [head for head, score in client.strongest(record).items() if score >= COPIES]
    if copying:
        clause = Clause(stage.of_some(copying, "copy what they attend to"), record.id)
        stage.clauses.insert(1 if len(copying) == len(stage.sites) else len(stage.clauses), clause)
        measure = "The share of tokens that are among the five which a head's OV map promotes most"
        client.write("finding", f"{stage.role.title} copy. {measure}: {quoted(record.id, copying)}.")
