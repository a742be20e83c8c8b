"""Asks whether the model adds by Fourier components, where the rule wraps a sum around.

If so, the program becomes the model's own: each frequency holds the sum as an angle, and adds a cosine to the logits.
In the Clock algorithm that has a fixed height, and in the Pizza algorithm one that follows the operands' difference
(Zhong et al. 2023). The sum is tied to the neurons of each half of the frequencies. Patching one half alone often
gives an output that neither prompt has, which shows that they hold the sum and not just the output.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from glassbox.core.architecture import HookPoint
from glassbox.core.sites import FourierComponent, Site, component
from glassbox.core.thresholds import NOTABLE
from glassbox.records.primitives import FourierRecord
from glassbox.scientist.account import Clause, Role, Stage
from glassbox.scientist.carriers import tested
from glassbox.scientist.circuits import is_faithful
from glassbox.scientist.client import LabClient
from glassbox.scientist.constants import KEPT_AFTER_DETAIL, KEPT_AFTER_SPECTRUM, MOST, ROUNDS, TABLE_ROWS
from glassbox.scientist.rules.language import TOTAL, VALUE
from glassbox.scientist.rules.terms import Operation, Term
from glassbox.scientist.theory import Theory, Tie

_WAVES = '''\
# These are the frequencies, each with its height in the logits.
HEIGHTS = {heights}


def waves(frequencies, {held}):
    """Each frequency adds a cosine to the logit of every number c."""
    logits = [0] * {period}
    for k in frequencies:
        height = HEIGHTS[k]{factor}
        for c in range({period}):
            logits[c] += height * math.cos(2 * math.pi * k * (total - c) / {period})
    return logits


def highest(one, other):
    """Where two numbers are closer than the error of this fit, it predicts nothing."""
    second, best = sorted([(one[c] + other[c], c) for c in range({period})])[-2:]
    return {spelled} if best[0] - second[0] >= {margin:.1f} else ""\
'''


@dataclass(frozen=True)
class FourierAccount:
    theory: Theory
    circuit: list[Site]
    stages: list[Stage]


def find_fourier_account(client: LabClient, theory: Theory) -> FourierAccount | None:
    """Return a circuit of frequencies, if the embedding is sparse in them and they alone do the task."""
    parts = theory.rule.term.parts()
    period = max(part.operation.period or 0 for part in parts)
    operands = [part for part in parts if part.operation == VALUE]
    positions = [theory.places.of(operand.arguments[0]) for operand in operands]
    if not period or len(operands) not in (1, 2) or None in positions or not client.offers(FourierRecord):
        return None
    client.say("Looking for Fourier components")
    spectrum = client.try_to_run(FourierRecord, reserve=KEPT_AFTER_SPECTRUM, period=period)
    if not spectrum or not _is_mostly(spectrum.summary.key_share):
        return None
    frequencies = spectrum.summary.key_frequencies or []
    params = {"period": period, "variables": positions, **theory.places.program}
    # The embedding may hold frequencies that the logits do not use.
    fit = client.try_to_run(
        FourierRecord, reserve=KEPT_AFTER_SPECTRUM, of="logits", rows=TABLE_ROWS, frequencies=frequencies, **params
    )
    used = [site for site, share in client.strongest(fit).items() if share >= NOTABLE / 4] if fit else []
    ranking = list(client.strongest(spectrum))
    tried = filter(None, [used, *(ranking[: len(frequencies) + more] for more in range(ROUNDS - 1))])
    sites = next((sites for sites in tried if is_faithful(client, sites, theory.places)), None)
    if not sites or len(sites) > MOST * len(ranking):
        return None
    client.write(
        "finding",
        f"The embedding is sparse in the Fourier basis: the frequencies {{{spectrum.id}.summary.key_frequencies}} hold "
        f"{{{spectrum.id}.summary.key_share:%}} of its variance.",
    )
    embedding = Stage(Role("frequencies"), sites, clauses=[Clause("embed a number as cos and sin of wa", spectrum.id)])
    frequencies = sorted(site.frequency for site in sites if isinstance(site, FourierComponent))
    follower = _Follower(client, params, frequencies)
    neurons, tuning = follower.neurons()
    output, fit = follower.logits()
    is_sum = any(part.operation == TOTAL and set(part.arguments) == set(operands) for part in parts)
    if fit and is_sum and theory.rule.term.arguments[0].operation.period:
        theory = _with_waves(client, theory, operands, fit, tuning)
    return FourierAccount(theory, sites, [embedding, neurons, output])


class _Follower:
    """Follows the frequencies from the neurons to the logits. A clause stands only if its experiment bears it out."""

    def __init__(self, client: LabClient, params: Mapping[str, Any], frequencies: list[int]) -> None:
        self._client = client
        self._params = params
        self._frequencies = frequencies

    def _run(self, of: str, **params: Any) -> FourierRecord | None:
        return self._client.try_to_run(
            FourierRecord, reserve=KEPT_AFTER_DETAIL, of=of, rows=TABLE_ROWS, **self._params, **params
        )

    def _state(self, stage: Stage, record: FourierRecord, text: str, evidence: str) -> None:
        """Add a clause. The braces in `evidence` name fields of the record's summary."""
        stage.clauses.append(Clause(text, record.id))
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

    def logits(self) -> tuple[Stage, FourierRecord | None]:
        """Return the stage of the logits, and their fit if it is good."""
        stage = Stage(Role("logits"), [], writes=True)
        fit = self._run("logits", frequencies=self._frequencies)
        if not fit or not _is_mostly(max(fit.summary.explained or 0, fit.summary.pizza or 0)):
            return stage, None
        wave = "cos w(a+b-c)" if fit.summary.pizza is not None else "cos w(a-c)"
        text = f"of each c are a sum of {'|cos w(a-b)/2| ' if _is_pizza(fit) else ''}{wave}"
        evidence = "the cosines alone explain {explained:%} of their variance"
        if fit.summary.pizza is not None:
            evidence += ", and with the factor |cos w(a-b)/2| they explain {pizza:%}"
        self._state(stage, fit, text, evidence)
        return stage, fit


def _with_waves(
    client: LabClient, theory: Theory, operands: Sequence[Term], fit: FourierRecord, tuning: FourierRecord | None
) -> Theory:
    """Write the logits as a sum over frequencies, in two halves, and tie each half's sum to its neurons."""
    assert fit.gains
    period, is_pizza = fit.params["period"], _is_pizza(fit)
    heights = {k: round(height, 1) for k, height in fit.gains["pizza" if is_pizza else "clock"].items()}
    if len(heights) < 2:
        return theory
    explained = max(fit.summary.explained or 0, fit.summary.pizza or 0)
    variance = sum(height**2 for height in heights.values()) / (4 if is_pizza else 2)
    definition = _WAVES.format(
        heights=heights,
        period=period,
        held="total, difference" if is_pizza else "total",
        factor=f" * abs(math.cos(math.pi * k * difference / {period}))" if is_pizza else "",
        spelled=theory.rule.term.operation.code.format("best[1]"),
        margin=2 * math.sqrt(variance * (1 - explained) / explained),
    )

    def held_by(frequencies: list[int]) -> Term:
        code = f"({{0}} + {{1}}) % {period}" + (", abs({0} - {1})" if is_pizza else "")
        about = f"the sum modulo {period}{', and the difference' if is_pizza else ''}, at the frequencies {frequencies}"
        name = f"sum_at_{'_'.join(map(str, frequencies))}"
        return Operation("token", ("number", "number"), code, None, name, about)(*operands)

    by_height = sorted(heights, key=lambda frequency: -heights[frequency])
    halves = [sorted(by_height[::2]), sorted(by_height[1::2])]
    parts = [f"waves({half}, {'*' * is_pizza}{{{number}}})" for number, half in enumerate(halves)]
    definitions = ("import math", definition)
    output = Operation("output", ("token", "token"), f"highest({', '.join(parts)})", None, "answer", "", 1, definitions)
    theory = replace(theory, rule=replace(theory.rule, term=output(*map(held_by, halves))), ties={})

    client.write(
        "finding",
        "The program predicts nothing where its two highest logits are within the error of its fit. Such pairs are "
        "left out of its steps' tests, so those show the clear cases alone.",
        [fit.id],
    )
    tuned = tuning.tuning if tuning else None
    for half in halves if tuning and tuned else ():
        neurons = [f"{name}@end" for name, best in (tuned or {}).items() if best.frequency in half]
        if tuning and neurons:
            name = theory.name_of(held_by(half))
            theory = tested(client, theory.tied(name, Tie(client.parsed(neurons), tuning.id, is_assumed=True)), name)
    return theory


def _is_pizza(fit: FourierRecord) -> bool:
    return (fit.summary.pizza or 0) > (fit.summary.explained or 0)


def _is_mostly(share: float | None) -> bool:
    return share is not None and share >= MOST
