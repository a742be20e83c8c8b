"""Tests whether a model does modular addition with Fourier components (Nanda et al. 2023).

If so, the circuit is those frequencies, and the account follows them from the embedding to the logits. For a sum of two
numbers it also says which of them are clocks and which pizzas (Zhong et al. 2023).
"""

from collections.abc import Iterator, Mapping
from typing import Any

from glassbox.core.architecture import HookPoint
from glassbox.core.sites import FourierComponent, Site, component
from glassbox.core.thresholds import MIN_EFFECT
from glassbox.records.claims import Claim
from glassbox.records.primitives import Algorithm, FourierRecord
from glassbox.scientist.account import Role, Stage
from glassbox.scientist.circuits import find_circuit, is_faithful
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import (
    FAITHFULNESS_MARGIN,
    MAJORITY,
    RESERVE_AFTER_DETAIL,
    RESERVE_AFTER_SPECTRUM,
    ROUNDS,
    ROWS,
    TABLE_ROWS,
)
from glassbox.scientist.roles import operand_stages, read_attention
from glassbox.scientist.rules.language import TOTAL, VALUE
from glassbox.scientist.study import Hypothesis, Study
from glassbox.scientist.symbolic import hypothesis_of
from glassbox.scientist.theory import Theory
from glassbox.scientist.waves import with_waves

_ALONE: dict[Algorithm, str] = {
    "clock": "cos w(a+b-c), as a product of the operands' waves does",
    "pizza": "|cos w(a-b)/2| cos w(a+b-c), as an average of the operands' waves does",
    "companion": "cos w(a-b) cos w(a+b-c), with w at half the frequency",
}
"""With one frequency alone in the embedding, each algorithm gives these logits."""


def waves(study: Study) -> Iterator[Hypothesis]:
    theories = study.rivals.theories if study.answers_are_like_cues else []
    if theories and (hypothesis := _of_frequencies(study.client, theories[0])):
        yield hypothesis


def _attention_to_operands(client: LabClient, theory: Theory) -> list[Stage]:
    """A circuit of frequencies leaves the heads on, so their part is told apart from it."""
    circuit = find_circuit(
        client, theory.places.positions(), [], FAITHFULNESS_MARGIN, rows=client.rows(ROWS // 2), **theory.places.program
    )
    attention = read_attention(client, circuit, theory) if circuit else None
    return operand_stages(client, theory, attention) if attention else []


def _of_frequencies(client: LabClient, theory: Theory) -> Hypothesis | None:
    """Return a circuit of frequencies, if the embedding is sparse in them and they alone do the task."""
    parts = theory.rule.term.parts()
    period = max(part.operation.period or 0 for part in parts)
    operands = [part for part in parts if part.operation == VALUE]
    positions = [theory.places.of(operand.arguments[0]) for operand in operands]
    if not period or len(operands) not in (1, 2) or None in positions or not client.offers(FourierRecord):
        return None
    client.say("Looking for Fourier components")
    spectrum = client.try_to_run(FourierRecord, reserve=RESERVE_AFTER_SPECTRUM, period=period)
    if not spectrum or not _is_mostly(spectrum.summary.key_share):
        return None
    frequencies = spectrum.summary.key_frequencies or []
    params = {"period": period, "variables": positions, **theory.places.program}
    # The embedding may hold frequencies that the logits do not use.
    fit = client.try_to_run(
        FourierRecord, reserve=RESERVE_AFTER_SPECTRUM, of="logits", rows=TABLE_ROWS, frequencies=frequencies, **params
    )
    used = [site for site, share in client.strongest(fit).items() if share >= MIN_EFFECT / 4] if fit else []
    is_sum = any(part.operation == TOTAL and set(part.arguments) == set(operands) for part in parts)
    adding = _algorithms(client, params, used) if is_sum and used else None
    circles = adding.circles or {} if adding else {}
    used = [FourierComponent.of(frequency, period) for frequency in circles] or used
    ranking = list(client.strongest(spectrum))
    tried = filter(None, [used, *(ranking[: len(frequencies) + more] for more in range(ROUNDS - 1))])
    sites = next((sites for sites in tried if is_faithful(client, sites, **theory.places.program)), None)
    if not sites or len(sites) > MAJORITY * len(ranking):
        return None
    client.write(
        "finding",
        f"The embedding is sparse in the Fourier basis: the frequencies {{{spectrum.id}.summary.key_frequencies}} hold "
        f"{{{spectrum.id}.summary.key_share:%}} of its variance.",
    )
    embedding = Stage(Role("frequencies"), sites, claims=[_prose("embed a number as cos and sin of wa", spectrum)])
    in_logits = {circle.frequency for circle in circles.values()}
    follower = _Follower(client, params, sorted(in_logits) or _frequencies_of(sites))
    neurons, tuning = follower.neurons()
    stages = [embedding, *(_stages_by_algorithm(client, adding) if adding else ()), neurons, follower.logits()]
    stages += _attention_to_operands(client, theory)
    if adding and theory.rule.term.arguments[0].operation.period:
        theory = with_waves(client, theory, operands, adding, tuning)
    return hypothesis_of(client, theory, sites, stages)


def _frequencies_of(sites: list[Site]) -> list[int]:
    return sorted(site.frequency for site in sites if isinstance(site, FourierComponent))


def _algorithms(client: LabClient, params: Mapping[str, Any], sites: list[Site]) -> FourierRecord | None:
    """Return the algorithm of each frequency, if those together explain most of the logits."""
    rest = {"rows": TABLE_ROWS, "frequencies": _frequencies_of(sites), **params}
    record = client.try_to_run(FourierRecord, reserve=RESERVE_AFTER_SPECTRUM, of="circles", **rest)
    return record if record and _is_mostly(record.summary.explained) else None


def _stages_by_algorithm(client: LabClient, record: FourierRecord) -> list[Stage]:
    stages = []
    for algorithm, logits in _ALONE.items():
        own = {k: circle for k, circle in (record.circles or {}).items() if circle.algorithm == algorithm}
        if not own:
            continue
        sites: list[Site] = [FourierComponent.of(k, record.params["period"]) for k in own]
        text = f"give logits of {logits}, when each is alone in the embedding"
        stages.append(Stage(Role(f"{algorithm}s"), sites, claims=[_prose(text, record)]))
        rivals = {k: [name for name in _ALONE if name in circle.explained] for k, circle in own.items()}
        shares = [
            f"{k}: " + ", ".join(f"{name} {{{record.id}.circles.{k}.explained.{name}:%}}" for name in names)
            for k, names in rivals.items()
        ]
        client.write(
            "finding",
            f"{stages[-1].role.title} {text}. The shares that each algorithm explains are {'; '.join(shares)}.",
        )
    return stages


class _Follower:
    """Follows the frequencies from the neurons to the logits. A clause stands only if its experiment bears it out."""

    def __init__(self, client: LabClient, params: Mapping[str, Any], frequencies: list[int]) -> None:
        self._client = client
        self._params = params
        self._frequencies = frequencies

    def _run(self, of: str, **params: Any) -> FourierRecord | None:
        return self._client.try_to_run(
            FourierRecord, reserve=RESERVE_AFTER_DETAIL, of=of, rows=TABLE_ROWS, **self._params, **params
        )

    def _state(self, stage: Stage, record: FourierRecord, text: str, evidence: str) -> None:
        """Add a clause. The braces in `evidence` name fields of the record's summary."""
        stage.claims.append(_prose(text, record))
        references = evidence.replace("{", f"{{{record.id}.summary.")
        self._client.write("finding", f"{stage.role.title} {text}: {references}.")

    def neurons(self) -> tuple[Stage, FourierRecord | None]:
        """Return the stage of the last MLP's neurons, and their tuning."""
        architecture = self._client.model.architecture
        points = architecture.points("neuron")
        if not points:
            return Stage(Role("neurons"), []), None
        mlp = component(HookPoint("mlp", points[-1].layer))
        stage = Stage(Role("neurons of the last MLP"), [], writes=True)
        every_neuron = [component(points[-1], unit) for unit in range(architecture.units(points[-1]))]
        tuning = self._run("activations", sites=every_neuron)
        if tuning and _is_mostly((tuning.summary.tuned or 0) / (tuning.summary.sites_that_vary or 1)):
            self._state(stage, tuning, "are each tuned to one frequency", "{tuned} of the {sites_that_vary} that vary")
        products = self._run("products", sites=mlp, frequencies=self._frequencies)
        if products and _is_mostly(products.summary.least_explained):
            evidence = "those explain at least {least_explained:%} along each frequency's readout"
            self._state(stage, products, "form the products that give cos and sin of w(a+b)", evidence)
        readout = self._run("readout", sites=mlp)
        if readout and _is_mostly(readout.summary.key_share):
            evidence = "{key_frequencies} hold {key_share:%} of the variance of the map from them to the logits"
            self._state(stage, readout, "are read out at a few frequencies", evidence)
        return stage, tuning

    def logits(self) -> Stage:
        stage = Stage(Role("logits"), [], writes=True)
        fit = self._run("logits", frequencies=self._frequencies)
        if fit and _is_mostly(fit.summary.explained):
            wave = "cos w(a+b-c)" if len(self._params["variables"]) == 2 else "cos w(a-c)"
            self._state(stage, fit, f"of each c are a sum of {wave}", "that explains {explained:%} of their variance")
        return stage


def _is_mostly(share: float | None) -> bool:
    return share is not None and share >= MAJORITY


def _prose(text: str, record: FourierRecord) -> Claim:
    return Claim(kind="prose", prose=text, cites=[record.id])
