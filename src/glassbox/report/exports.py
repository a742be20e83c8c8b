"""Exports a record's figure and table, in the formats that papers and spreadsheets take."""

import csv
import io
from pathlib import Path
from typing import Literal

from glassbox.core.estimate import Estimate
from glassbox.core.schema import Json
from glassbox.notebook.investigation import Investigation
from glassbox.records.entries import ResultEntry
from glassbox.records.experiment import ArithmeticResult, ExperimentRecord
from glassbox.records.primitives import CompareRecord
from glassbox.records.verification import Check, VerificationRecord
from glassbox.report.plots import specification

Format = Literal["png", "svg", "pdf", "csv"]
_FORMULA_STARTS = tuple("=+-@\t\r")


def export_path(entry: ResultEntry, format: Format) -> str:
    return f"{'plots' if format == 'png' else 'exports'}/{entry.id}.{format}"


def exported(investigation: Investigation, entry: ResultEntry, format: Format) -> Path:
    """Write a result's figure or table, and return its path. A PNG is drawn only if it is missing."""
    relative = export_path(entry, format)
    if format != "png" or not (investigation.folder / relative).exists():
        investigation.write(relative, _rendered(investigation.record(entry), format))
    return investigation.folder / relative


def _rendered(record: ExperimentRecord | VerificationRecord, format: Format) -> bytes:
    if format == "csv":
        return _csv(table_of(record))
    import vl_convert

    chart = specification(record)
    if format == "svg":
        return vl_convert.vegalite_to_svg(chart, allowed_base_urls=[]).encode()
    if format == "pdf":
        return vl_convert.vegalite_to_pdf(chart, allowed_base_urls=[])
    return vl_convert.vegalite_to_png(chart, scale=2, allowed_base_urls=[])


def table_of(record: ExperimentRecord | VerificationRecord) -> list[Json]:
    """Return a line for each estimate, with its interval and the weights that gave it."""
    if isinstance(record, CompareRecord):
        return [
            {
                "name": name,
                "model": alias,
                "step": record.steps.get(alias),
                **_spread(estimate),
                **record.weights[alias].dump(),
            }
            for name, by_model in record.table.items()
            for alias, estimate in by_model.items()
        ]
    estimates = record.checks.by_name() if isinstance(record, VerificationRecord) else record.estimates()
    weights: Json = {
        "model": record.model,
        "backend": record.backend,
        "precision": record.precision,
        "grade": record.grade,
        "fingerprint": record.fingerprint,
        "rows": record.rows,
    }
    lines = [{"name": name, **_spread(estimate), **weights} for name, estimate in estimates.items()]
    if isinstance(record, ExperimentRecord) and record.rounding_noise and not record.groups:
        lines = [{**line, "within_noise": abs(line["value"]) <= record.rounding_noise} for line in lines]
    if isinstance(record, ExperimentRecord):
        lines = [line | _arithmetic(record.arithmetic) for line in lines]
    if isinstance(record, VerificationRecord) or not record.groups:
        return lines
    return [{**line, "group": None} for line in lines] + [
        {
            "name": name,
            **_spread(estimate),
            **weights,
            "rows": group.rows,
            **_arithmetic(group.arithmetic),
            "group": value,
        }
        for value, group in record.groups.items()
        for name, estimate in (group.effects or group.summary).items()
    ]


def _arithmetic(result: ArithmeticResult | None) -> Json:
    return {"arithmetic": result.served, "error": result.error} if result else {}


def _spread(estimate: Estimate | Check) -> Json:
    low, high = estimate.interval or (None, None)
    return {"value": estimate.value, "low": low, "high": high}


def _csv(lines: list[Json]) -> bytes:
    """Write CSV that a spreadsheet reads rightly. Head 5.10 becomes L5H10, and text that it would run gets a quote."""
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
