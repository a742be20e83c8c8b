"""Fills the placeholder of prompts such as "The capital of {} is" from a column of subjects."""

import re
from collections.abc import Sequence
from typing import Any

from glassbox.core.schema import Json
from glassbox.core.text import counted
from glassbox.data.matching import column_named
from glassbox.data.names import plain

_PLACEHOLDER = re.compile(r"(?<![A-Za-z\\])\{(?:0|subject)?\}")
"""Braces right behind a letter are LaTeX's."""


def subject_column(names: Sequence[str], prompt: str, chosen: str | None) -> str | None:
    if chosen is not None:
        return column_named(names, chosen, "columns") if chosen else None
    beside = prompt[: prompt.rfind(".") + 1]
    return next((name for name in names if plain(name) in (plain(f"{beside}subject"), "subject")), None)


def fill_subjects(
    records: Sequence[Json], wholes: Sequence[Json], column: str | None, notes: list[str]
) -> dict[str, str]:
    """Put each row's subject in its prompt. If any was, return the position that then marks it."""
    rows = [(record, whole) for record, whole in zip(records, wholes, strict=True) if whole]
    templates = [(record, whole) for record, whole in rows if _has_placeholder(record["prompt"])]
    # A subject such as "algebra" is a topic. Then most prompts neither hold it nor have a place for it.
    naming = sum(
        _has_placeholder(record["prompt"]) or str(whole.get(column or "")) in str(record["prompt"])
        for record, whole in rows
    )
    if not templates or 2 * naming <= len(rows):
        return {}
    if column is None:
        notes.append('Most prompts hold {}, which is run as it stands. To fill it, use columns: {"subject": "NAME"}.')
        return {}
    for record, whole in templates:
        is_other = record.get("corrupt") != record["prompt"]
        of_corrupt = (
            whole.get(f"corrupt_{column}") or whole.get(f"corrupted_{column}") or (is_other and whole.get(column))
        )
        for field, subject in (("prompt", whole.get(column)), ("corrupt", of_corrupt)):
            if _has_placeholder(record.get(field)):
                record[field] = str(subject).join(_PLACEHOLDER.split(record[field])) if subject else None
        record["prompt"] = record["prompt"] or ""
    notes.append(
        f"In {counted(len(templates), 'row')}, '{column}' was put in the place of {{}}, and is the position subject. "
        'To keep the braces, use columns: {"subject": ""}.'
    )
    return {"subject": column}


def _has_placeholder(prompt: Any) -> bool:
    return isinstance(prompt, str) and bool(_PLACEHOLDER.search(prompt))
