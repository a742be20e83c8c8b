"""Where the rule wraps numbers around, ask whether the model computes it with waves."""

from collections.abc import Sequence

from glassbox.core.schema import Json
from glassbox.scientist.circuits import Circuit, place, settle
from glassbox.scientist.desk import Desk
from glassbox.scientist.rules.language import Rule
from glassbox.scientist.stages import Stage

_ROWS = 2048
_MOSTLY = 0.5


def find_waves(desk: Desk, rule: Rule, baseline: Json, mlp: str | None) -> tuple[Circuit, list[Stage]] | None:
    """A circuit of frequencies, if the embedding is sparse in them and they alone do the task."""
    period, indices = rule.term.period, rule.term.indices
    if not (period and len(indices) in (1, 2) and desk.offers("fourier")):
        return None
    desk.say("Looking for waves")
    spectrum = desk.attempt("fourier", 3, period=period)
    if not spectrum or spectrum["summary"]["key_share"] < _MOSTLY:
        return None
    id, shares = spectrum["id"], desk.read(spectrum["id"], "effects")
    desk.write(
        "finding",
        f"The embedding is sparse in the Fourier basis: the frequencies {{{id}.summary.key_frequencies}} hold "
        f"{{{id}.summary.key_share:%}} of its variance.",
    )
    circuit = Circuit(sorted(shares, key=lambda site: -shares[site]), len(spectrum["summary"]["key_frequencies"]))
    if not settle(desk, circuit, baseline):
        return None
    stages = [
        Stage("frequencies", [f"{site}@{index}" for site in circuit.sites], 1, deeds=[(deed, [id])])
        for name, index in zip("ab", indices, strict=False)
        for deed in [f"embed {name}, the number at position {index}, as cos and sin of w{name}"]
    ]
    later = _follow(desk, {"period": period, "rows": _ROWS}, indices, [place(s)[0] for s in circuit.sites], mlp)
    return circuit, stages + later


def _follow(desk: Desk, common: Json, indices: Sequence[int], frequencies: list[int], mlp: str | None) -> list[Stage]:
    """From the neurons to the logits. Each clause stands only if its experiment bears it out."""
    stages, common = [], common | {"variables": list(indices)}

    def shown(of: str, field: str, **params: object) -> str | None:
        reply = desk.attempt("fourier", 2, of=of, **common, **params)
        if not reply:
            return None
        summary = reply["summary"]
        return reply["id"] if summary[field] / summary.get("sites_that_vary", 1) >= _MOSTLY else None

    def state(stage: Stage, id: str | None, deed: str, evidence: str) -> None:
        if id:
            stage.deeds.append((deed, [id]))
            desk.write("finding", f"{stage.role.capitalize()} {deed}: {evidence.replace('{', f'{{{id}.summary.')}.")

    angle = "w(a+b" if len(indices) == 2 else "w(a"
    if mlp:
        stages.append(stage := Stage(f"the neurons of {mlp}", [], writes=True))
        neurons = [f"{mlp}.{number}" for number in range(desk.neurons[place(mlp)[0]])]
        tuned = shown("activations", "tuned", sites=neurons)
        state(stage, tuned, "are each tuned to one frequency", "{tuned} of the {sites_that_vary} that vary")
        products = shown("products", "least_explained", sites=mlp, frequencies=frequencies)
        evidence = "those explain at least {least_explained:%} along each frequency's readout"
        state(stage, products, f"form the products that give cos and sin of {angle})", evidence)
        evidence = "{key_frequencies} hold {key_share:%} of the variance of the map from them to the logits"
        state(stage, shown("readout", "key_share", sites=mlp), "are read out at a few frequencies", evidence)
    stages.append(stage := Stage("the logits", [], writes=True))
    logits = shown("logits", "explained", frequencies=frequencies)
    state(stage, logits, f"of each c are a sum of cos {angle}-c)", "that explains {explained:%} of their variance")
    return stages
