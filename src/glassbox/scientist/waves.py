"""Writes the program of a model that adds with Fourier components, and aligns its sum with neurons.

Each frequency holds the sum as an angle, and adds a cosine to the logits. The sum is aligned with the neurons of each
half of the frequencies. Patching one half alone often gives an output that neither prompt has, which shows that they
hold the sum and not just the output.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from glassbox.records.primitives import Algorithm, Circle, FourierRecord
from glassbox.scientist.carriers import tested
from glassbox.scientist.client import LabClient
from glassbox.scientist.rules.terms import Operation, Term
from glassbox.scientist.sites import StepAlignment
from glassbox.scientist.theory import Theory


class _Wording(NamedTuple):
    comment: str
    factor: str
    """The algorithm's height is multiplied by this code."""
    mean_square: float
    """This is of the factor, over all pairs of operands."""


_ALGORITHMS: dict[Algorithm, _Wording] = {
    "clock": _Wording("A clock multiplies the operands' waves, so its height is fixed.", "", 1),
    "pizza": _Wording(
        "A pizza averages the operands' points on a circle, so it is weak where they lie opposite.",
        " * abs(math.cos(w * difference / 2))",
        1 / 2,
    ),
    "companion": _Wording(
        "A companion averages them on the circle of twice the frequency, and makes up for the pizza there.",
        " * math.cos(w * difference)",
        1 / 2,
    ),
}

_WAVES = '''\
# These give each frequency's height in the logits.
{tables}


def waves(frequencies, {held}):
    """Each frequency adds a cosine to the logit of every number c."""
    logits = [0] * {period}
    for k in frequencies:
        w = 2 * math.pi * k / {period}
        height = {height}
        for c in range({period}):
            logits[c] += height * math.cos(w * (total - c))
    return logits


def highest(one, other):
    """Where two numbers are closer than the error of this fit, it predicts nothing."""
    second, best = sorted([(one[c] + other[c], c) for c in range({period})])[-2:]
    return {spelled} if best[0] - second[0] >= {margin:.1f} else ""\
'''


def with_waves(
    client: LabClient, theory: Theory, operands: Sequence[Term], fit: FourierRecord, tuning: FourierRecord | None
) -> Theory:
    """Write the logits as a sum over two halves of the frequencies, and align each half's sum with its neurons."""
    period, circles = fit.params["period"], list((fit.circles or {}).values())
    strongest_first = sorted(circles, key=lambda circle: -abs(circle.height))
    frequencies = list(dict.fromkeys(circle.frequency for circle in strongest_first))
    if len(frequencies) < 2:
        return theory
    reads_difference = any(circle.algorithm != "clock" for circle in circles)

    def held_by(half: list[int]) -> Term:
        code, about = f"({{0}} + {{1}}) % {period}", f"the sum modulo {period}"
        if reads_difference:
            code, about = f"{code}, abs({{0}} - {{1}})", f"{about}, and the difference"
        name = f"sum_at_{'_'.join(map(str, half))}"
        step = Operation("token", ("number", "number"), code, None, name, f"{about}, at the frequencies {half}")
        return step(*operands)

    halves = [sorted(frequencies[::2]), sorted(frequencies[1::2])]
    parts = [f"waves({half}, {'*' * reads_difference}{{{number}}})" for number, half in enumerate(halves)]
    definitions = ("import math", _source(fit, circles, reads_difference, theory.rule.term.operation.code))
    code, about = f"highest({', '.join(parts)})", "the number on which the waves of {0} and {1} peak together"
    output = Operation("output", ("token", "token"), code, None, "answer", about, 1, definitions)
    theory = replace(theory, rule=replace(theory.rule, term=output(*map(held_by, halves))), alignments={})
    client.write(
        "finding",
        "The program predicts nothing where its two highest logits are within the error of its fit. Such pairs are "
        "left out of its steps' tests, so those show the clear cases alone.",
        [fit.id],
    )
    for half in halves:
        if tuning and (neurons := _tuned_to(half, tuning)):
            name = theory.name_of(held_by(half))
            theory = tested(
                client, theory.aligned(name, StepAlignment(client.parsed(neurons), tuning.id, is_assumed=True)), name
            )
    return theory


def _source(fit: FourierRecord, circles: Sequence[Circle], reads_difference: bool, spelling: str) -> str:
    heights: dict[Algorithm, dict[int, float]] = {algorithm: {} for algorithm in _ALGORITHMS}
    for circle in sorted(circles, key=lambda circle: circle.frequency):
        heights[circle.algorithm][circle.frequency] = round(circle.height, 1)
    used = {algorithm: table for algorithm, table in heights.items() if table}
    tables = [f"# {_ALGORITHMS[name].comment}\n{name.upper()} = {table}" for name, table in used.items()]

    explained = fit.summary.explained or 0
    variance = sum(circle.height**2 * _ALGORITHMS[circle.algorithm].mean_square for circle in circles) / 2
    return _WAVES.format(
        tables="\n".join(tables),
        period=fit.params["period"],
        held="total, difference" if reads_difference else "total",
        height="\n        height += ".join(_heights_code(used)),
        spelled=spelling.format("best[1]"),
        margin=2 * math.sqrt(variance * (1 - explained) / explained),
    )


def _heights_code(tables: Mapping[Algorithm, Mapping[int, float]]) -> list[str]:
    key = "[k]" if len(tables) == 1 else ".get(k, 0)"
    return [f"{algorithm.upper()}{key}{_ALGORITHMS[algorithm].factor}" for algorithm in tables]


def _tuned_to(frequencies: Sequence[int], tuning: FourierRecord) -> list[str]:
    return [f"{name}@end" for name, best in (tuning.tuning or {}).items() if best.frequency in frequencies]
