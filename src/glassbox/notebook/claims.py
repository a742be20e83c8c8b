"""A claim's numbers are the records' numbers: filled in by reference, or checked against what it cites."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from glassbox.core.errors import GlassboxError, listed
from glassbox.core.schema import Json
from glassbox.notebook.fields import follow, numbers_in
from glassbox.notebook.investigation import Investigation

_EVIDENCE = ("experiment", "verification")
_MEASURED = ("summary", "effects", "strongest", "checks", "evidence")
"""Where a bare number may come from. Among thousands of per-row values, any number would find a match."""

_REFERENCE = re.compile(r"\{([a-z]\d+)\.([^{}]+?)(:%)?\}")
_HEAD = r"\d+\.\d+(?:\.[qkv])?(?:@-?\w+)?"
_SITE_NAMES = re.compile(
    rf"`{_HEAD}`|\d+\.\d+(?:\.[qkv]\b|@|(?=->))|\bheads?:?\s+{_HEAD}(?:(?:,\s*|,?\s+(?:and|or)\s+){_HEAD})*",
    re.IGNORECASE,
)
_BARE = re.compile(
    r"(?<![\w.])(?P<sign>[-\u2212](?<!\d[-\u2212]))?(?P<digits>\d*\.\d+|\d+(?=\s?(?:%|percent\b)|e-\d))"
    r"(?:e(?P<exponent>[-+]?\d{1,2}))?(?!\.?\d)(?P<percent>\s?(?:%|percent\b))?"
)


@dataclass(frozen=True)
class Claim:
    text: str
    """With its references filled in."""
    cites: list[str]


def check_claim(investigation: Investigation, text: str, cites: Sequence[str], *, finding: bool) -> Claim:
    """Any entry's citations must exist. A finding must have some, and no number that they do not hold."""
    cited = list(dict.fromkeys([*cites, *(match[1] for match in _REFERENCE.finditer(text))]))
    records = {id: _evidence(investigation, id) for id in cited}
    if finding and not cited:
        raise GlassboxError(
            "bad_claim", 'A finding must cite the experiments behind it, as cites: ["e1"]. Or make it a hypothesis.'
        )
    if finding:
        heads = [layer["heads"] for layer in investigation.model()["architecture"]["layers"]]
        _check_bare_numbers(_REFERENCE.sub(" ", text), records, heads)
    return Claim(_REFERENCE.sub(lambda match: _filled(match, records), text), cited)


def spelled(value: Any) -> str:
    """A number as the lab prints it."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(spelled, value))}]"
    if not isinstance(value, float):
        return str(value)
    return f"{value:.3f}" if abs(value) >= 0.001 or value == 0 else f"{value:.1e}"


def with_interval(value: float | None, interval: Sequence[float] | None) -> str:
    return "none" if value is None else spelled(value) + (f" {spelled(interval)}" if interval else "")


def _evidence(investigation: Investigation, id: str) -> Json:
    entries = {entry["id"]: entry for entry in investigation.entries(*_EVIDENCE)}
    if id not in entries:
        ran = f"These ran: {listed(entries, 40)}." if entries else "None has run yet."
        raise GlassboxError("bad_claim", f"'{id}' is not an experiment or a verification of this investigation. {ran}")
    return investigation.record(entries[id])


def _filled(reference: re.Match[str], records: dict[str, Json]) -> str:
    try:
        value = follow(records[reference[1]], reference[2])
    except GlassboxError as error:
        raise GlassboxError("bad_claim", f"{reference[0]}: {error.message}") from None
    if value is None or isinstance(value, dict) or len(spelled(value)) > 200:
        raise GlassboxError("bad_claim", f"{reference[0]} is not a single value. Name a field inside it.")
    return f"{value:.1%}" if reference[3] and isinstance(value, int | float) else spelled(value)


def _check_bare_numbers(text: str, records: dict[str, Json], heads: Sequence[int]) -> None:
    values = [number for record in records.values() for part in _MEASURED for number in numbers_in(record.get(part))]
    prominent = {name.partition("@")[0] for record in records.values() for name in record.get("named", ())}
    site_spans = [match.span() for match in _SITE_NAMES.finditer(text)]
    for match in _BARE.finditer(text):
        whole, _, decimals = match["digits"].partition(".")
        could_be_head = match[0] == match["digits"] and whole and int(whole) < len(heads)
        could_be_head = could_be_head and str(int(decimals)) == decimals and int(decimals) < heads[int(whole)]
        if could_be_head and (match[0] in prominent or any(a <= match.start() < b for a, b in site_spans)):
            continue
        if re.match(r"95\s?% (confidence|interval|CI\b)", text[match.start() :]):
            continue
        unit = 10.0 ** int(match["exponent"] or 0) / (100 if match["percent"] else 1)
        stated = float(match["digits"]) * unit * (-1 if match["sign"] else 1)
        nearest = min(values, key=lambda value: abs(value - stated), default=None)
        if nearest is None or abs(nearest - stated) > 0.500001 * 10 ** -len(decimals) * unit:
            found = f" The nearest value is {spelled(nearest)}." if nearest is not None else ""
            as_head = f" If it is a head, write 'head {match[0]}'." if could_be_head else ""
            raise GlassboxError(
                "bad_claim",
                f"{match[0]} does not round from any result of {listed(records)}.{found} Write a reference such as "
                f"{{{next(iter(records))}.summary.FIELD}}, and the lab fills in the number.{as_head}",
            )
