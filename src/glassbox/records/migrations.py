"""Upgrades what earlier releases stored, as it is loaded. The files themselves are never rewritten.

Each migration adds the fields that are missing, so it leaves current files unchanged. Older fingerprints of models and
datasets cannot be upgraded without the model, so `backends/identity.py` and `execution/datasets.py` handle them.
"""

from contextlib import suppress

from glassbox.core.notes import NoteCode
from glassbox.core.schema import Json
from glassbox.core.thresholds import Thresholds
from glassbox.data.joins import ANY_KIND

_OLD_NOTES: dict[NoteCode, str] = {
    "hooks_changed": "The model's hooks have changed since it was handed over",
    "ambiguous_ids": "Numbers were read as token ids",
    "guessed_settings": "with no config.json, and assumed to have",
}
"""How each note was worded before notes had codes."""


def migrate(stored: Json) -> Json:
    """Upgrade a notebook entry or a record. A malformed one is returned as it is, for validation to report."""
    with suppress(LookupError, TypeError, AttributeError):
        if "note_codes" not in stored:
            texts = [*stored.get("notes", ()), *stored.get("caveats", ()), stored.get("provenance", "")]
            codes = [code for code, wording in _OLD_NOTES.items() if any(wording in text for text in texts)]
            stored = stored | {"note_codes": codes}
        if "verdict" in stored:
            return _migrate_attempt(stored)
        if "primitive" in stored:
            return _migrate_experiment(stored)
    return stored


def migrate_dataset(stored: Json) -> Json:
    """Before `spaces` was stored, a note said whether the answers were given a leading space."""
    return {"spaces": {ANY_KIND: any("a missing space was put" in note for note in stored["notes"])}} | stored


def migrate_verdict(stored: Json) -> Json:
    """A pass from before `explains` was stored has shown the outputs and no more."""
    is_pass = stored.get("verdict") in ("verified", "screening-pass", "relaxed-pass")
    return {"explains": "outputs" if is_pass else None} | stored


def _migrate_experiment(stored: Json) -> Json:
    summary = stored["summary"]
    if stored["primitive"] == "interchange" and "status" not in summary:
        passed = (
            min(summary["changed"], summary["unchanged"] or 0) >= Thresholds().mechanism > (summary["control"] or 0)
        )
        summary = summary | {"status": "confirmed" if passed else "untested"}
    return {"protocol": 1} | stored | {"summary": summary}


def _migrate_attempt(stored: Json) -> Json:
    stored = {"protocol": 1} | migrate_verdict(stored)
    checks = stored["checks"]
    if "mechanism" in checks:
        stored["checks"] = checks | {"mechanism": {"status": stored["mechanism"]} | checks["mechanism"]}
    if "variables" not in stored:  # A notebook entry has only the headline.
        return stored

    # The first release knew only the steps that were aligned with sites, and stored their accuracies without counts.
    variables = {name: {"counts": _counts(step)} | step for name, step in stored["variables"].items()}
    steps = {
        name: {"parents": [], "at_every_position": False, "sites": step["sites"], "status": step["status"]}
        for name, step in variables.items()
    }
    added = {
        "causal_model": {"steps": steps, "output_parents": list(steps), "selectors": {}},
        "steps": {"confirmed": sum(step["status"] == "confirmed" for step in steps.values()), "total": len(steps)},
    }
    return added | stored | {"variables": variables}


def _counts(step: Json) -> Json:
    return {
        kind: {"hits": round(step[kind]["value"] * pairs), "count": pairs}
        for kind, pairs in zip(("changed", "unchanged"), step["pairs"], strict=True)
        if step[kind]
    }
