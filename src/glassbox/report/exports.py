"""A record's figure and table, in the formats that papers and spreadsheets take."""

import csv
import io
from typing import Literal

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.notebook.fields import STAMP, estimates_in
from glassbox.notebook.investigation import Investigation
from glassbox.report.plots import specification

Format = Literal["png", "svg", "pdf", "csv"]
_FORMULA_STARTS = tuple("=+-@\t\r")


def exported(investigation: Investigation, entry: Json, format: Format) -> str:
    """The file's path within the investigation. A PNG is drawn only if it is missing."""
    if entry["kind"] not in ("experiment", "verification"):
        raise GlassboxError("not_found", f"{entry['id']} has no plot. Give the id of an experiment or a verification.")
    path = f"{'plots' if format == 'png' else 'exports'}/{entry['id']}.{format}"
    if format != "png" or not (investigation.folder / path).exists():
        investigation.write(path, _rendered(investigation.record(entry), format))
    return path


def _rendered(record: Json, format: Format) -> bytes:
    if format == "csv":
        return _csv(table_of(record))
    import vl_convert

    chart = specification(record)
    if format == "svg":
        return vl_convert.vegalite_to_svg(chart, allowed_base_urls=[]).encode()
    if format == "pdf":
        return vl_convert.vegalite_to_pdf(chart, allowed_base_urls=[])
    return vl_convert.vegalite_to_png(chart, scale=2, allowed_base_urls=[])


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
    estimates = record.get("checks") or estimates_in(record)
    stamp = {key: record[key] for key in ("model", *STAMP)}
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
