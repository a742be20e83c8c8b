"""Reads, writes and searches `atlas.json`, which has one entry for each behavior on each model."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock
from pydantic import BaseModel, Field, FiniteFloat, SerializeAsAny, model_validator

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.schema import Schema, parse
from glassbox.core.site_names import without_input
from glassbox.notebook.folder import write_whole
from glassbox.records.base import require_format
from glassbox.records.migrations import migrate_verdict
from glassbox.records.verification import Check, Explains, StepCount
from glassbox.tools.confinement import confinement

FORMAT = 1
INDEX = "atlas.json"
NOT_RUN = "not run"
VERDICTS = ("verified", "screening-pass", "relaxed-pass", "partial", "failed", "unverified", NOT_RUN)


class AtlasEntry(BaseModel):
    behavior: str
    area: str
    about: str
    model: str
    backend: str
    budget: int
    verdict: str
    explains: Explains | None = None
    steps: StepCount | None = None
    caveats: list[str]
    investigation: str | None = None
    fingerprint: str | None = None
    precision: str | None = None
    accuracy: FiniteFloat | None = None
    """The model prefers the answer on this share of working rows."""
    mechanism: str = "untested"
    circuit: list[str] = []
    checks: dict[str, SerializeAsAny[Check]] = {}
    predict: str | None = None

    _migrate = model_validator(mode="before")(migrate_verdict)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.model, self.backend, self.behavior

    @property
    def sites(self) -> set[str]:
        """Return the circuit's sites without their positions, and an edge as its two ends."""
        return {_stem(end) for site in self.circuit for end in site.split("->")}


class _Index(BaseModel):
    format: int
    entries: list[AtlasEntry]


class Query(Schema):
    behavior: str = Field("", description="Part of a behavior's name, area or description.")
    model: str = Field("", description="Part of a model's name.")
    verdict: str = ""
    site: str = Field("", description="A member of the circuit, as 9.9.")


def read(path: Path) -> list[AtlasEntry]:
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


def add(path: Path, entry: AtlasEntry) -> list[AtlasEntry]:
    """Enter a result in place of any earlier one, though an error never replaces a result. Return all the entries."""
    with FileLock(path.with_name(".atlas.lock")):
        by_key = {stored.key: stored for stored in read(path)}
        earlier = by_key.get(entry.key)
        if earlier is None or earlier.verdict == NOT_RUN or entry.verdict != NOT_RUN:
            by_key[entry.key] = entry
        entries = [by_key[key] for key in sorted(by_key)]
        write_whole(path, (_Index(format=FORMAT, entries=entries).model_dump_json(indent=1) + "\n").encode())
    return entries


def search(entries: Iterable[AtlasEntry], query: Query) -> list[AtlasEntry]:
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
    plain = without_input(site.partition("@")[0].strip())
    return re.sub(r"^L(\d+)H(\d+)$", r"\1.\2", plain, flags=re.IGNORECASE)
