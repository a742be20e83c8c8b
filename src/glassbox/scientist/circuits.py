"""Finds a circuit of heads and MLPs at positions, including backup heads and the sites of the program's steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from glassbox.core.sites import Edge, Head, Mlp, Site, every_component
from glassbox.core.thresholds import MIN_EFFECT, Thresholds
from glassbox.records.primitives import (
    AblationRecord,
    EdgeCircuitRecord,
    LogitAttributionRecord,
    PathPatchingRecord,
    PruningRecord,
    TokensRecord,
)
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import (
    EDGE_SHARES,
    FAITHFULNESS_MARGIN,
    MAJOR_EFFECT,
    MAJORITY,
    OBSERVED_ROWS,
    RESERVE_AFTER_SITES,
    ROUNDS,
    ROWS,
)


@dataclass(frozen=True)
class DirectEffects:
    """These are shares of the behavior, by head and MLP."""

    shares: dict[Site, float] = field(default_factory=dict)
    evidence: str = ""


@dataclass(frozen=True)
class Writers:
    direct: DirectEffects = DirectEffects()
    as_backups: DirectEffects = DirectEffects()
    """The direct effects once the main heads are ablated."""

    @property
    def main(self) -> list[Site]:
        return [site for site, share in self.direct.shares.items() if isinstance(site, Head) and share >= MAJOR_EFFECT]

    @property
    def backups(self) -> list[Site]:
        """List the heads that write notably once the main ones are gone. Pruning would miss them."""
        shares = self.as_backups.shares.items()
        return [
            site for site, share in shares if isinstance(site, Head) and share >= MIN_EFFECT and site not in self.main
        ]


@dataclass(frozen=True)
class Circuit:
    effects: dict[Site, float]
    """The share that the circuit alone loses without each member."""
    evidence: str
    left: float = 0
    """This share of the behavior is left when the circuit is ablated."""

    @property
    def has_edges(self) -> bool:
        """Such a circuit was found under resampling, on paired rows."""
        return any(isinstance(site, Edge) for site in self.effects)

    @property
    def sites(self) -> list[Site]:
        return sorted(self.effects, key=lambda site: (site.point.order, site.units, str(site.position)))


def find_writers(client: LabClient, tokens: TokensRecord) -> Writers:
    members = [member for of_row in (*tokens.per_row.answer, *tokens.per_row.wrong) for member in of_row]
    has_wrong_answers = all(tokens.per_row.wrong) and all(len(member) == 1 for member in members)

    def direct_effects(total: float | None = None, **params: list[Site]) -> tuple[DirectEffects, float]:
        record = client.try_to_run(
            LogitAttributionRecord, reserve=RESERVE_AFTER_SITES, sites=client.groups, rows=client.rows(ROWS), **params
        )
        if not record or (total or record.summary.total) <= 0:
            return DirectEffects(), 0
        logits = {site: logit for site, logit in client.effects(record).items() if isinstance(site, Head | Mlp)}
        shares: dict[Site, float] = {site: logit / (total or record.summary.total) for site, logit in logits.items()}
        return DirectEffects(shares, record.id), record.summary.total

    if not has_wrong_answers:
        return Writers(_by_path_patching(client))
    direct, total = direct_effects()
    main = Writers(direct).main
    if not main:
        return Writers(direct)
    without, left = direct_effects(total, held=main)
    if left < Thresholds().ablated * total / 2:
        return Writers(direct)
    client.write(
        "finding",
        f"Without the main writers, the logit difference goes from {{{direct.evidence}.summary.total}} to "
        f"{{{without.evidence}.summary.total}}.",
    )
    return Writers(direct, without)


def _by_path_patching(client: LabClient) -> DirectEffects:
    """Without a logit difference, a direct effect is that of the path to the logits."""
    record = client.paired.try_to_run(
        PathPatchingRecord,
        reserve=RESERVE_AFTER_SITES,
        senders=client.groups,
        receivers=["logits"],
        direction="denoise",
        rows=client.rows(ROWS // 4),
    )
    return DirectEffects(client.effects(record), record.id) if record else DirectEffects()


def find_circuit(
    client: LabClient, positions: Sequence[int | str], spared: Sequence[Site], tolerance: float, **params: Any
) -> Circuit | None:
    client.say("Pruning the model to a circuit")
    spare = list(dict.fromkeys(site for site in spared if isinstance(site, Head | Mlp)))
    params |= {"spare": spare} if spare else {}
    record = client.try_to_run(
        PruningRecord,
        positions=[-1] if client.is_brief else list(positions),  # Few rows cannot place a site finely.
        tolerance=tolerance,
        **params,
    )
    if not record:
        client.say("  No circuit could be looked for, on these rows and with this budget.")
        return None
    summary = record.summary
    client.say(
        f"  {len(summary.circuit)} sites have a faithfulness of {summary.share:.2f}, and leave {summary.left:.2f}"
    )
    return Circuit(client.effects(record), record.id, summary.left)


def circuits_to_try(
    client: LabClient, positions: Sequence[int | str], spared: Sequence[Site], rows: int, **params: Any
) -> Iterator[Circuit]:
    """Yield a circuit and, after each attempt at one, the circuit that answers its failure.

    That is a more faithful one or, if random sets did as well as a faithful one, one of edges. Pruning stops short
    of most of the model's heads, since such a circuit could pass and would explain nothing.
    """
    heads = len(every_component(client.model.architecture, "head"))
    tried: list[list[Site]] = []
    for number in range(1, ROUNDS + 1):
        # A circuit that failed on other rows may have been fitted to too few.
        more_rows = client.rows(min(OBSERVED_ROWS, rows * number**2) if tried else rows)
        circuit = find_circuit(client, positions, spared, FAITHFULNESS_MARGIN / number**3, rows=more_rows, **params)
        if not circuit:
            return
        if tried and len({site.at(None) for site in circuit.sites if isinstance(site, Head)}) > MAJORITY * heads:
            return
        # If the model does well without the circuit, it has other ways, and those belong in it too.
        is_too_small = circuit.left > (1 - FAITHFULNESS_MARGIN) * Thresholds().ablated
        if circuit.sites not in tried and not (is_too_small and number < ROUNDS and client.affords(ROUNDS)):
            tried.append(circuit.sites)
            yield circuit
            checks = client.verified[-1].checks
            if checks.failed() == ["control"] and abs((checks.alone.value or 0) - 1) <= FAITHFULNESS_MARGIN:
                yield from filter(None, [_of_edges(client)])
                return


def _of_edges(client: LabClient) -> Circuit | None:
    """Where heads stand in for each other, their connections may still be particular."""
    client.say("Looking for a circuit of edges")
    record = client.paired.try_to_run(EdgeCircuitRecord, rows=client.rows(2 * ROWS), sizes=EDGE_SHARES)
    if not record or not record.circuit:
        return None
    client.say(f"  {len(record.circuit)} of {record.summary.edges} edges are faithful")
    return Circuit({site: record.effects[site.name] for site in client.parsed(record.circuit)}, record.id)


def is_faithful(client: LabClient, sites: Sequence[Site], **params: Any) -> bool:
    """Return whether some sites do the task alone, with a margin for verification's other rows."""
    record = client.try_to_run(AblationRecord, sites=list(sites), keep=True, rows=client.rows(ROWS), **params)
    if not record or record.summary.share is None:
        return False
    client.say(f"  {len(sites)} sites have a faithfulness of {record.summary.share:.2f}")
    return abs(record.summary.share - 1) <= (FAITHFULNESS_MARGIN + 1 - Thresholds().alone) / 2
