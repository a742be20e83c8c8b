"""`atlas.json`: one entry for each behavior on each model, and how to search them."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, Field, FiniteFloat

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.schema import Json, Schema, parse
from glassbox.notebook.investigation import write_whole
from glassbox.notebook.log import require_format
from glassbox.tools.confined import confinement

FORMAT = 1
INDEX = "atlas.json"
NOT_RUN = "not run"
VERDICTS = ("verified", "screening-pass", "relaxed-pass", "partial", "failed", "unverified", NOT_RUN)


class Entry(BaseModel):
    behavior: str
    area: str
    about: str
    model: str
    backend: str
    budget: int
    verdict: str
    caveats: list[str]
    investigation: str | None = None
    fingerprint: str | None = None
    precision: str | None = None
    accuracy: FiniteFloat | None = None
    """The share of working rows on which the model prefers the answer."""
    mechanism: str = "untested"
    circuit: list[str] = []
    checks: dict[str, Json] = {}
    predict: str | None = None

    @property
    def key(self) -> tuple[str, str, str]:
        return self.model, self.backend, self.behavior

    @property
    def sites(self) -> set[str]:
        """Without their positions, and an edge by its two ends."""
        return {_stem(end) for site in self.circuit for end in site.split("->")}


class _Index(BaseModel):
    format: int
    entries: list[Entry]


class Query(Schema):
    behavior: str = Field("", description="Part of a behavior's name, area or description.")
    model: str = Field("", description="Part of a model's name.")
    verdict: str = ""
    site: str = Field("", description="A member of the circuit, as 9.9.")


def read(path: Path) -> list[Entry]:
    if confinement():
        raise GlassboxError("unsupported", "A blind run cannot see the atlas. Unset GLASSBOX_ONLY.")
    if not path.is_file():
        return []
    try:
        stored = json.loads(path.read_bytes())
        require_format(stored, f"'{path}'", FORMAT)
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        raise GlassboxError("damaged", f"'{path}' is no atlas. Restore it, or delete it and build again.") from None
    return parse(_Index, stored, f"'{path}'", "damaged").entries


def add(path: Path, entry: Entry) -> list[Entry]:
    """In the place of any earlier one, though an error never replaces a result. Returns all the entries."""
    with FileLock(path.with_name(".atlas.lock")):
        ranked = sorted([*read(path), entry], key=lambda each: each.verdict != NOT_RUN)
        entries = sorted({each.key: each for each in ranked}.values(), key=lambda each: each.key)
        write_whole(path, (_Index(format=FORMAT, entries=entries).model_dump_json(indent=1) + "\n").encode())
    return entries


def search(entries: Iterable[Entry], query: Query) -> list[Entry]:
    if query.verdict not in ("", *VERDICTS):
        raise GlassboxError("bad_argument", f"Unknown verdict '{query.verdict}'. {suggest(query.verdict, VERDICTS)}")
    return [
        entry
        for entry in entries
        if query.behavior.casefold() in f"{entry.behavior} {entry.area} {entry.about}".casefold()
        and query.model.casefold() in entry.model.casefold()
        and query.verdict in ("", entry.verdict)
        and (not query.site or _stem(query.site) in entry.sites)
    ]


def _stem(site: str) -> str:
    plain = re.sub(r"\.([qkv]|in)$", "", site.partition("@")[0].strip())
    return re.sub(r"^L(\d+)H(\d+)$", r"\1.\2", plain, flags=re.IGNORECASE)
