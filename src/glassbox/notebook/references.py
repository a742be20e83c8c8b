"""Ensures that the numbers in a finding come from its cited records: fills in references, and checks typed numbers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from glassbox.core.errors import GlassboxError, listed
from glassbox.core.schema import Json
from glassbox.core.text import format_number
from glassbox.notebook.fields import follow, numbers_in
from glassbox.notebook.investigation import Investigation

_MEASURED = ("summary", "effects", "strongest", "checks", "evidence")
"""The fields that a typed number may come from. Among thousands of per-row values, any number would find a match."""

_REFERENCE = re.compile(r"\{([ev]\d+)\.([^{}]+?)(:%)?\}")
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
class CitedText:
    text: str
    """The text with its references filled in."""
    cites: list[str]


def check_references(investigation: Investigation, text: str, cites: Sequence[str], *, finding: bool) -> CitedText:
    """Check that the citations exist. A finding must have some, and no number that they do not hold."""
    ran = {entry.id for entry in investigation.results()}
    # Outside a finding, {v1.shape} is code unless there is a v1.
    referred = [match[1] for match in _REFERENCE.finditer(text) if finding or match[1] in ran]
    cited = list(dict.fromkeys([*cites, *referred]))
    records = {id: _evidence(investigation, id) for id in cited}
    if finding and not cited:
        raise GlassboxError(
            "bad_claim", 'A finding must cite the experiments behind it, as cites: ["e1"]. Or make it a hypothesis.'
        )
    if finding:
        heads = [layer.n_heads for layer in investigation.model().architecture.layers]
        _check_bare_numbers(_REFERENCE.sub(" ", text), records, heads)
    return CitedText(
        _REFERENCE.sub(lambda match: _filled(match, records) if match[1] in records else match[0], text), cited
    )


def _evidence(investigation: Investigation, id: str) -> Json:
    entries = {entry.id: entry for entry in investigation.results()}
    if id not in entries:
        ran = f"These ran: {listed(entries, 40)}." if entries else "None has run yet."
        raise GlassboxError("bad_claim", f"'{id}' is not an experiment or a verification of this investigation. {ran}")
    return investigation.stored_json(entries[id])


def _filled(reference: re.Match[str], records: dict[str, Json]) -> str:
    try:
        value = follow(records[reference[1]], reference[2])
    except GlassboxError as error:
        raise GlassboxError("bad_claim", f"{reference[0]}: {error.message}") from None
    if value is None or isinstance(value, dict) or len(format_number(value)) > 200:
        raise GlassboxError("bad_claim", f"{reference[0]} is not a single value. Name a field inside it.")
    return f"{value:.1%}" if reference[3] and isinstance(value, int | float) else format_number(value)


def _check_bare_numbers(text: str, records: dict[str, Json], heads: Sequence[int]) -> None:
    """Refuse a decimal or a percentage that does not round from a cited result. `heads` counts each layer's."""
    values = [number for record in records.values() for part in _MEASURED for number in numbers_in(record.get(part))]
    named = {name.partition("@")[0] for record in records.values() for name in record.get("named", ())}
    site_spans = [range(*match.span()) for match in _SITE_NAMES.finditer(text)]
    for match in _BARE.finditer(text):
        could_be_head = _could_be_head(match[0], heads)
        if could_be_head and (match[0] in named or any(match.start() in span for span in site_spans)):
            continue
        if re.match(r"95\s?% (confidence|interval|CI\b)", text[match.start() :]):
            continue
        stated, rounding = _stated(match)
        nearest = min(values, key=lambda value: abs(value - stated), default=None)
        if nearest is not None and abs(nearest - stated) <= rounding:
            continue
        hint = "" if nearest is None else f" The nearest value is {format_number(nearest)}."
        as_head = f" If it is a head, write 'head {match[0]}'." if could_be_head else ""
        raise GlassboxError(
            "bad_claim",
            f"{match[0]} does not round from any result of {listed(records)}.{hint} Write a reference such as "
            f"{{{next(iter(records))}.summary.FIELD}}, and the lab fills in the number.{as_head}",
        )


def _could_be_head(number: str, heads: Sequence[int]) -> bool:
    layer, _, head = number.partition(".")
    if not (layer.isdecimal() and head.isdecimal() and str(int(head)) == head):
        return False
    return int(layer) < len(heads) and int(head) < heads[int(layer)]


def _stated(match: re.Match[str]) -> tuple[float, float]:
    """Return a bare number's value, and how far a result may be from it and still round to it."""
    unit = 10.0 ** int(match["exponent"] or 0) / (100 if match["percent"] else 1)
    sign = -1 if match["sign"] else 1
    decimals = len(match["digits"].partition(".")[2])
    return sign * float(match["digits"]) * unit, 0.500001 * 10**-decimals * unit
