"""Spells a workbook's cell as its number format shows it, since a prompt or an answer is that text."""

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any, NamedTuple

_LITERAL = r'(?:"[^"]*"|\\.|[_*].|\[[^\]]*\]|[^0#?"\\_*\[/Ee@])*'
_NUMBER = re.compile(rf"(?P<before>{_LITERAL})(?P<whole>[#,]*[0,]*)(?:\.(?P<fraction>0*#*))?(?P<after>{_LITERAL})")
_PART = re.compile(r'"([^"]*)"|\\(.)|[_*].|\[\$([^\]-]*)[^\]]*\]|\[[^\]]*\]|(.)')
_DATE_PARTS = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "mm": "%m", "dddd": "%A", "ddd": "%a", "dd": "%d"}
_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")


class Cell(NamedTuple):
    text: str
    doubt: str = ""
    """This names the kind of cell, if its text may not be what its author saw."""


def shown(cell: Any) -> Cell:
    value = cell.value
    if isinstance(value, str | None):
        text = _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value or "")
        return Cell(text, "errors" if cell.data_type == "e" else "")
    if isinstance(value, bool):
        return Cell(str(value), "truth values")
    if isinstance(value, int | float):
        return _number(value, cell.number_format)
    return Cell(_date(value, cell.number_format), "dates or times")


def _number(value: float, number_format: str) -> Cell:
    exact = Decimal(f"{value:.15g}" if isinstance(value, float) else value)  # A sheet shows no more digits.
    general = Cell(f"{exact:f}")
    if number_format in ("General", "@"):
        return general
    sections = number_format.split(";")
    has_own_sign = value < 0 and len(sections) > 1
    match = _NUMBER.fullmatch(sections[1] if has_own_sign else sections[0])
    if not match or not match["whole"] or match["whole"].endswith(",") or re.search(r"\[[<>=]", number_format):
        return general._replace(doubt="numbers in an unusual format")

    fraction = match["fraction"] or ""
    is_percent = any(part[4] == "%" for part in _PART.finditer(match["before"] + match["after"]))
    with localcontext(rounding=ROUND_HALF_UP):
        digits = format(abs(exact) * (100 if is_percent else 1), f"{',' * (',' in match['whole'])}.{len(fraction)}f")
    whole, _, decimals = digits.partition(".")
    whole = whole.lstrip("0").zfill(match["whole"].count("0"))
    decimals = decimals.rstrip("0").ljust(fraction.count("0"), "0")
    sign = "-" if value < 0 and not has_own_sign else ""
    return Cell(
        f"{sign}{_literal(match['before'])}{whole}{'.' if fraction else ''}{decimals}{_literal(match['after'])}"
    )


def _literal(part_of_format: str) -> str:
    """Return the text among a format's quotes, escapes, colours and padding."""
    return "".join("".join(groups) for groups in _PART.findall(part_of_format))


def _date(value: Any, number_format: str) -> str:
    """Spell a date by its format. A time of day is spelled in one way, since formats of those vary by country."""
    pattern = _literal(number_format.split(";")[0]).lower()
    if not isinstance(value, datetime.date) or re.search("[hs]", pattern):
        return str(value)
    parts = {name: value.strftime(code) for name, code in _DATE_PARTS.items()} | {"m": value.month, "d": value.day}
    return re.sub("y+|m+|d+", lambda match: str(parts.get(match[0], match[0])), pattern)
