"""How the stages fit together: which input of which later stage each one feeds, and whether the writers copy."""

from collections import defaultdict
from collections.abc import Sequence

from glassbox.scientist.circuits import place
from glassbox.scientist.desk import Desk, quoted
from glassbox.scientist.stages import UNEXPLAINED, Stage
from glassbox.scientist.survey import NOTABLE, ROWS

_INPUTS = {"q": "queries", "k": "keys", "v": "values"}
_MOST_STAGES = 6
_SCREEN_ROWS, _PATH_ROWS = 8, 24
_COPIES = 0.5
_SPARE = 5


def trace_paths(desk: Desk, stages: Sequence[Stage]) -> None:
    """Screens the edges between the stages' strongest heads, and then patches each stage's strongest path whole."""
    major = [s for s in stages if s.role != UNEXPLAINED and s.effect >= 2 * NOTABLE and not s.role.startswith("backup")]
    edges = {
        f"{sender.members[0]}->{receiver.members[0]}.{kind}": (index, other, kind)
        for index, sender in enumerate(major[:_MOST_STAGES])
        for other, receiver in enumerate(major[:_MOST_STAGES])
        for kind in _INPUTS
        if not sender.writes and place(sender.sites[0])[0] < place(receiver.sites[0])[0]
    }
    if not edges:
        return
    desk.say("Tracing the paths between the stages")
    screen = desk.attempt("activation_patching", _SPARE, sites=list(edges), direction="noise", rows=_SCREEN_ROWS)
    effects: dict[str, float] = desk.read(screen["id"], "effects") if screen else {}
    strongest = {edges[edge][0]: edges[edge][1:] for edge in sorted(effects, key=effects.__getitem__)}
    feeders: dict[tuple[int, str], list[Stage]] = defaultdict(list)
    for sender, target in strongest.items():
        feeders[target].append(major[sender])
    for (receiver, kind), senders in feeders.items():
        _confirm(desk, senders, major[receiver], kind)


def _confirm(desk: Desk, senders: Sequence[Stage], receiver: Stage, kind: str) -> None:
    last = max(place(site)[0] for site in receiver.sites)
    heads = [head for stage in senders for head in stage.members if place(head)[0] < last]
    inputs = [f"{head}.{kind}" for head in receiver.members]
    reply = desk.attempt("path_patching", _SPARE, senders=heads, receivers=inputs, direction="noise", rows=_PATH_ROWS)
    effects = desk.read(reply["id"], "effects") if reply else {}
    for stage in senders:
        if reply and (feeding := [head for head in stage.members if effects.get(head, 0) >= NOTABLE]):
            deed = f"feed the {_INPUTS[kind]} of the {receiver.role}"
            stage.deeds.append((deed, [reply["id"]]))
            stage.feeds = True
            shares = quoted(reply, feeding)
            desk.write("finding", f"{stage.role.capitalize()} {deed}. Corrupting that path alone loses: {shares}.")


def try_copying(desk: Desk, stages: Sequence[Stage]) -> None:
    """Of the strongest stage that attends somewhere and writes the answer."""
    if not (stage := next((s for s in stages if s.writes and s.effect > 0 and len(s.deeds) > 1), None)):
        return
    reply = desk.attempt("attention", _SPARE, sites=stage.members, score="copy", key=stage.key or "end", rows=ROWS)
    if reply and (copying := [each["site"] for each in reply["strongest"] if each["effect"] >= _COPIES]):
        stage.deeds.insert(1, ("copy what they attend to", [reply["id"]]))
        text = "The share of tokens that are among the five which a head's OV map promotes most"
        desk.write("finding", f"{stage.role.capitalize()} copy. {text}: {quoted(reply, copying)}.")


def weigh_mlps(desk: Desk) -> Stage | None:
    """A circuit of heads leaves the MLPs on, so ask which of them matter."""
    if not any(desk.neurons):
        return None
    reply = desk.attempt("activation_patching", _SPARE, sites="mlps", direction="noise", rows=_SCREEN_ROWS)
    if not reply or not (needed := [each["site"] for each in reply["strongest"] if each["effect"] >= 5 * NOTABLE]):
        return None
    desk.write("finding", f"The MLPs that lose the largest shares when one is corrupted: {quoted(reply, needed[:6])}.")
    return Stage("MLPs", needed, deeds=[("are needed too", [reply["id"]])])
