"""Asks whether the model computes with Fourier components, where the rule wraps numbers around."""

from typing import Any

from glassbox.core.architecture import HookPoint
from glassbox.core.sites import FourierComponent, Mlp, Site, component
from glassbox.records.primitives import FourierRecord
from glassbox.scientist.account import Clause, Role, Stage
from glassbox.scientist.circuits import Circuit, is_faithful
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import MOST, ROUNDS, TABLE_ROWS
from glassbox.scientist.theory import Theory


def find_fourier_circuit(client: LabClient, theory: Theory, circuit: Circuit) -> tuple[list[Site], list[Stage]] | None:
    """Return a circuit of frequencies, if the embedding is sparse in them and they alone do the task."""
    parts = theory.rule.term.parts()
    period = max(part.operation.period or 0 for part in parts)
    indices = sorted(part.operation.index for part in parts if part.operation.index is not None)
    if not (period and len(indices) in (1, 2) and client.offers(FourierRecord)):
        return None
    client.say("Looking for Fourier components")
    spectrum = client.try_to_run(FourierRecord, reserve=3, period=period)
    if not spectrum or not _is_mostly(spectrum.summary.key_share):
        return None
    ranking, count = list(client.strongest(spectrum)), len(spectrum.summary.key_frequencies or ())
    tried = (ranking[:size] for size in range(count, count + ROUNDS))
    sites = next((sites for sites in tried if is_faithful(client, sites, theory.places)), None)
    if not sites or len(sites) > MOST * len(ranking):
        return None
    client.write(
        "finding",
        f"The embedding is sparse in the Fourier basis: the frequencies {{{spectrum.id}.summary.key_frequencies}} hold "
        f"{{{spectrum.id}.summary.key_share:%}} of its variance.",
    )
    embedding = Stage(
        Role("frequencies"), sites, clauses=[Clause("embed each number a as cos and sin of wa", spectrum.id)]
    )
    frequencies = [site.frequency for site in sites if isinstance(site, FourierComponent)]
    mlps = [site for site in circuit.sites if isinstance(site, Mlp)]
    mlp = max(mlps, key=circuit.effects.__getitem__).at(None) if mlps else None
    return sites, [embedding, *_later_stages(client, period, indices, frequencies, mlp)]


def _later_stages(
    client: LabClient, period: int, indices: list[int], frequencies: list[int], mlp: Site | None
) -> list[Stage]:
    """Follow the frequencies from the neurons to the logits. Each clause stands only if its experiment bears it out."""

    def run(of: str, **params: Any) -> FourierRecord | None:
        return client.try_to_run(
            FourierRecord, reserve=2, of=of, period=period, rows=TABLE_ROWS, variables=indices, **params
        )

    def state(stage: Stage, record: FourierRecord, text: str, evidence: str) -> None:
        """Add a clause. The braces in `evidence` name fields of the record's summary."""
        stage.clauses.append(Clause(text, record.id))
        references = evidence.replace("{", f"{{{record.id}.summary.")
        client.write("finding", f"{stage.role.title} {text}: {references}.")

    angle = "a+b" if len(indices) == 2 else "a"
    stages = []
    if mlp:
        neurons = Stage(Role(f"neurons of {mlp.name}"), [], writes=True)
        stages.append(neurons)
        d_mlp = client.model.architecture.layers[mlp.layer].d_mlp
        tuning = run("activations", sites=[component(HookPoint("neuron", mlp.layer), unit) for unit in range(d_mlp)])
        if tuning and _is_mostly((tuning.summary.tuned or 0) / (tuning.summary.sites_that_vary or 1)):
            state(neurons, tuning, "are each tuned to one frequency", "{tuned} of the {sites_that_vary} that vary")
        products = run("products", sites=mlp, frequencies=frequencies)
        if products and _is_mostly(products.summary.least_explained):
            evidence = "those explain at least {least_explained:%} along each frequency's readout"
            state(neurons, products, f"form the products that give cos and sin of w({angle})", evidence)
        readout = run("readout", sites=mlp)
        if readout and _is_mostly(readout.summary.key_share):
            evidence = "{key_frequencies} hold {key_share:%} of the variance of the map from them to the logits"
            state(neurons, readout, "are read out at a few frequencies", evidence)

    output = Stage(Role("logits"), [], writes=True)
    logits = run("logits", frequencies=frequencies)
    if logits and _is_mostly(logits.summary.explained):
        evidence = "that explains {explained:%} of their variance"
        state(output, logits, f"of each c are a sum of cos w({angle}-c)", evidence)
    return [*stages, output]


def _is_mostly(share: float | None) -> bool:
    return share is not None and share >= MOST
