"""A record's figure and table, in the formats that papers and spreadsheets take."""

import csv
import io
from typing import Literal

from glassbox.core.schema import Json
from glassbox.notebook.investigation import Investigation
from glassbox.report.plots import plot, specification

Format = Literal["png", "svg", "pdf", "csv"]
_FORMULA_STARTS = tuple("=+-@\t\r")


def exported(investigation: Investigation, entry: Json, format: Format) -> str:
    """The file's path within the investigation."""
    drawn = plot(investigation, entry)
    if format == "png":
        return drawn
    record = investigation.record(entry)
    if format == "csv":
        data = _csv(table_of(record))
    else:
        import vl_convert

        convert = vl_convert.vegalite_to_svg if format == "svg" else vl_convert.vegalite_to_pdf
        data = made.encode() if isinstance(made := convert(specification(record), allowed_base_urls=[]), str) else made
    investigation.write(path := f"exports/{entry['id']}.{format}", data)
    return path


def table_of(record: Json) -> list[Json]:
    """A line for each estimate, with its interval and the weights that gave it."""
    if "table" in record:
        return [
            {
                "name": name,
                "model": alias,
                "step": record["steps"].get(alias),
                **_spread(each),
                **record["weights"][alias],
            }
            for name, own in record["table"].items()
            for alias, each in own.items()
        ]
    if "checks" in record:
        estimates = record["checks"]
    else:
        values, intervals = ("effects", "effect_intervals") if record["effects"] else ("summary", "intervals")
        estimates = {name: {"value": record[values][name], "interval": at} for name, at in record[intervals].items()}
    stamp = {key: record[key] for key in ("backend", "precision", "grade", "fingerprint", "rows")}
    return [{"name": name, **_spread(each), **stamp} for name, each in estimates.items()]


def _spread(estimate: Json) -> Json:
    low, high = estimate["interval"] or (None, None)
    return {"value": estimate["value"], "low": low, "high": high}


def _csv(lines: list[Json]) -> bytes:
    """A spreadsheet would read 5.10 as 5.1, so that head is written L5H10. Text that it would run gets a quote."""
    text = io.StringIO(newline="")
    writer = csv.writer(text)
    writer.writerow(lines[0] if lines else ["name", "value"])
    writer.writerows(map(_cell, line.values()) for line in lines)
    return text.getvalue().encode("utf-8-sig")


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    layer, dot, head = value.partition(".")
    if dot and layer.isdigit() and head.isdigit():
        return f"L{layer}H{head}"
    return f"'{value}" if value.lstrip(" ").startswith(_FORMULA_STARTS) else value
