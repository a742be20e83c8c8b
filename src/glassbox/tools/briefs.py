"""What the tools say back: short enough for an agent to read, with a way to reach the rest."""

import json
from itertools import islice
from typing import Any

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.notebook.fields import follow
from glassbox.notebook.investigation import Investigation, budget

PAGE = 12_000
"""Characters. Clients cut a reply at a few times this."""

_TORN = "The last line is incomplete. It was never acknowledged, and the next entry moves it to notebook.torn."
_LONGEST_FIELD = 2_500
_BOOKKEEPING = ("format", "previous", "hash", "sha256", "record", "cost", "time")


def rounded(value: Any) -> Any:
    """Six significant digits are all that float32 has. Records keep every digit."""
    if isinstance(value, dict):
        return {key: rounded(child) for key, child in value.items()}
    if isinstance(value, list):
        return [rounded(child) for child in value]
    return float(f"{value:.6g}") if isinstance(value, float) else value


def brief(entry: Json, *without: str) -> Json:
    unsaid = (*_BOOKKEEPING, *without, *(key for key in ("model", "alias") if entry.get(key) is None))
    return {key: rounded(value) for key, value in entry.items() if key not in unsaid}


def model_brief(entry: Json) -> Json:
    architecture = entry["architecture"]

    def by_layer(name: str) -> Any:
        values = [layer[name] for layer in architecture["layers"]]
        return values[0] if len(set(values)) == 1 else values

    return {
        **brief(entry, "kind", "architecture", "options", "where", "budget"),
        "layers": len(architecture["layers"]),
        **{name: by_layer(name) for name in ("heads", "kv_heads", "neurons")},
        **{name: architecture[name] for name in ("width", "vocabulary", "context", "withdrawn")},
    }


def attempt(investigation: Investigation, entry: Json) -> Json:
    """A verification's entry, with what a scientist needs in order to revise."""
    record = investigation.record(entry)
    rows = record["per_row"]
    misses = [
        {"prompt": text[-200:], "model": said, "predict": predicted[:8] if isinstance(predicted, list) else predicted}
        for text, said, predicted, agrees in zip(
            rows["text"], rows["said"], rows["predicted"], rows["agrees"], strict=True
        )
        if not agrees
    ]
    more = {
        "variables": {name: brief(each, "claim", "sites") for name, each in record["variables"].items()},
        "evidence": rounded(record["evidence"]),
        "first_misses": misses[:3],
    }
    return brief(entry, "kind", "program", "refuted") | more


def read(investigation: Investigation, id: str | None, field: str | None, page: int) -> Json:
    if id:
        return _part(investigation, id, field, page)
    if field:
        raise GlassboxError("bad_argument", "field needs the id of an entry. Give both, or neither for the overview.")
    return _overview(investigation, page)


def _overview(investigation: Investigation, page: int) -> Json:
    contents = investigation.log.read()
    entries = contents.entries
    attempts = [entry for entry in entries if entry["kind"] == "verification"]
    models = {alias: model_brief(entry) for alias, entry in investigation.models().items()}
    shown = [_line(entry) for entry in entries if entry["kind"] not in ("model", "dataset")]
    return {
        "investigation": investigation.name,
        "model": models.pop(None, None),
        **({"other_models": list(models.values())} if models else {}),
        "budget": budget(entries),
        "verdict": {key: attempts[-1][key] for key in ("id", "verdict", "mechanism")} if attempts else None,
        "datasets": [brief(entry, "kind") for entry in entries if entry["kind"] == "dataset"],
        "problems": contents.problems + [_TORN] * contents.is_torn,
        **_paged("entries", shown, page),
    }


def _part(investigation: Investigation, id: str, field: str | None, page: int) -> Json:
    entry = investigation.entry(id)
    record = investigation.record(entry)
    if entry["kind"] == "dataset":
        # The file also holds the sealed rows, and the seed that they were drawn with.
        record = {**brief(entry), "rows": record["working"], "set_aside": record["set_aside"]}
    if field:
        value = rounded(follow(record, field))
        return {
            "id": id,
            "field": field,
            **(_paged("value", value, page) if isinstance(value, list | dict) else {"value": value}),
        }
    return {key: _folded(key, rounded(value)) for key, value in record.items()}


def _line(entry: Json) -> Json:
    line = brief(entry, "backend", "precision", "grade", "intervals", "program", "refuted", "more")
    if entry["kind"] == "experiment":
        line["strongest"] = {each["site"]: round(each["effect"], 4) for each in entry["strongest"][:8]}
        line["summary"].pop("examples", None)
    return {key: _folded(key, value) for key, value in line.items() if value not in (None, [], {})}


def _size(value: Any) -> int:
    return len(json.dumps(value))


def _folded(field: str, value: Any, limit: int = _LONGEST_FIELD) -> Any:
    """A long value gives way to a pointer to it."""
    if _size(value) <= limit:
        return value
    inside = f" Its first fields: {', '.join(islice(value, 12))}." if isinstance(value, dict) else ""
    return f"(long: read the field {field}.{inside})"


def _paged(name: str, whole: list[Any] | Json, page: int) -> Json:
    items = list(whole.items() if isinstance(whole, dict) else enumerate(whole))
    pages: list[dict[Any, Any]] = [{}]
    size = 0
    for key, value in items:
        value = value if isinstance(value, str) else _folded(f"[{key}] of this one", value, PAGE)
        if pages[-1] and size + _size([key, value]) > PAGE:
            pages, size = [*pages, {}], 0
        pages[-1][key] = value
        size += _size([key, value])
    if page > len(pages):
        raise GlassboxError("bad_argument", f"There is no page {page}. The last is {len(pages)}.")
    chosen = pages[page - 1]
    return {name: chosen if isinstance(whole, dict) else list(chosen.values()), "page": page, "pages": len(pages)}
