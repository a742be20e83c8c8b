"""Converts multiple-choice questions to rows whose answer is the right choice and whose wrong answers are the rest."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, Literal, get_args

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.data.cells import structured
from glassbox.data.matching import column_named
from glassbox.data.names import plain

ChoiceKey = Literal["text", "from_0", "from_1"]
"""An answer picks a choice by its text or by its position. A letter gives the position under either count."""

_CHOICE_LISTS = ("choices", "options", "endings")
_ONE_CHOICE = re.compile(r"(?:(?:option|choice|ending|sol|answer)_?[a-j\d]|[a-j])")
_LETTER = re.compile(r"\s*\(?([A-Za-z])[.)]?\s*")


def choice_columns(names: Sequence[str], chosen: str | None) -> list[str]:
    """Return the column that lists the choices, or the columns that hold one each."""
    if chosen is not None:
        return [column_named(names, chosen, "columns")] if chosen else []
    lists = [name for name in names if plain(name) in _CHOICE_LISTS]
    singles = sorted((name for name in names if _ONE_CHOICE.fullmatch(plain(name))), key=plain)
    keys = "".join(plain(name)[-1] for name in singles)
    is_a_series = len(keys) > 1 and any(series.startswith(keys) for series in ("abcdefghij", "0123456789", "123456789"))
    return lists[-1:] or (singles if is_a_series else [])


def picked_choices(
    records: Sequence[Json], wholes: Sequence[Json], columns: Sequence[str], mode: str | None, key: ChoiceKey | None
) -> list[tuple[list[str], int] | None] | None:
    """Return each row's choices and the index of the right one, or None if the rows are to be read as they stand."""
    listed = [_choices_in(whole, columns) for whole in wholes]
    if mode is None and not any(listed):
        return None
    has_answers = any(record.get("answer") is not None for record in records)
    answers = [str(record.get("answer" if has_answers else "label")).strip() for record in records]
    readings = _best_readings(answers, listed, [key] if key else get_args(ChoiceKey))
    if mode is None:
        are_operands = all(len(name) == 1 and name.islower() for name in columns) and not any(
            map(_LETTER.fullmatch, answers)
        )
        are_positions = bool(readings) and list(readings) != ["text"]
        are_shown = all(_shows(str(row["prompt"]), choices) for row, choices in zip(records, listed, strict=True))
        if has_answers and are_positions and not (are_shown or are_operands):
            raise GlassboxError(
                "bad_dataset",
                f"The answer {answers[0]!r} seems to pick one of the choices, which the prompt does not list. Use "
                'choices: "text" to score each choice after the prompt, choices: "letters" to list them in the prompt '
                'and score their letters, or columns: {"choices": ""} to score the answer as it stands.',
            )
        return None
    if not readings:
        raise GlassboxError(
            "bad_dataset",
            "choices: each row needs a list of choices, and an answer that is one of them, its letter or its number. "
            'Name their columns, as in columns: {"choices": "options", "answer": "gold"}.',
        )
    if len(readings) > 1:
        options = " or ".join(f'choice_key: "{name}"' for name in readings)
        raise GlassboxError(
            "bad_dataset", f"An answer such as {answers[0]!r} can pick a choice in several ways. Use {options}."
        )
    (indices,) = readings.values()
    return [None if index is None else (choices, index) for choices, index in zip(listed, indices, strict=True)]


def _best_readings(
    answers: Sequence[str], listed: Sequence[list[str]], keys: Sequence[ChoiceKey]
) -> dict[ChoiceKey, list[int | None]]:
    """Return the interpretations of the answer column under which the most answers select a choice, if most do."""
    readings: dict[ChoiceKey, list[int | None]] = {}
    for key in keys:
        indices = [_index(answer, choices, key) for answer, choices in zip(answers, listed, strict=True)]
        if indices not in readings.values():
            readings[key] = indices
    counts = {key: len(indices) - indices.count(None) for key, indices in readings.items()}
    most = max(counts.values())
    has_most = most and 2 * most >= sum(map(bool, listed))
    return {key: indices for key, indices in readings.items() if has_most and counts[key] == most}


def _index(answer: str, choices: Sequence[str], key: ChoiceKey) -> int | None:
    if key == "text":
        return choices.index(answer) if answer in choices else None
    if letter := _LETTER.fullmatch(answer):
        index = ascii_uppercase.index(letter[1].upper())
    else:
        index = int(float(answer)) - (key == "from_1") if re.fullmatch(r"[0-9]{1,2}(\.0)?", answer) else -1
    return index if 0 <= index < len(choices) else None


def _shows(prompt: str, choices: Sequence[str]) -> bool:
    """Return whether a prompt lists each choice behind a letter or a number."""
    return all(re.search(rf"(?<!\w)\w[.):\]-]\s*{re.escape(choice)}", prompt) for choice in choices)


def _choices_in(whole: Json, columns: Sequence[str]) -> list[str]:
    cells: Any = [whole.get(column) for column in columns]
    if len(cells) == 1:
        cells = structured(cells[0]) if isinstance(cells[0], str) else cells[0]
        if isinstance(cells, str):
            cells = re.split("[|;]", cells)
        elif isinstance(cells, dict):
            cells = _in_order_of_labels(cells)
    choices = ["" if cell is None else str(cell).strip() for cell in cells] if isinstance(cells, list) else []
    while choices and not choices[-1]:  # This row has fewer choices than others.
        choices.pop()
    return choices if 2 <= len(choices) <= len(ascii_uppercase) else []


def _in_order_of_labels(cell: Json) -> Any:
    """Order choices that have their labels as keys, or in a list beside their texts."""
    labels, texts = (cell.get("label"), cell["text"]) if "text" in cell else (list(cell), list(cell.values()))
    if not (isinstance(labels, list) and isinstance(texts, list) and len(labels) == len(texts)):
        return texts
    return [text for _, text in sorted(zip(labels, texts, strict=True), key=lambda pair: str(pair[0]))]


def ask_choices(record: Json, choices: Sequence[str], right: int, mode: str | None) -> None:
    """Make the right choice a row's answer, and the others its wrong answers."""
    if mode == "letters":
        listing = "".join(f"\n{letter}. {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False))
        for field in ("prompt", "corrupt"):
            if isinstance(record.get(field), str):
                record[field] += f"{listing}\nAnswer:"
        choices = [f" {letter}" for letter in ascii_uppercase[: len(choices)]]
    record |= {"answer": choices[right], "wrong": [choice for choice in choices if choice != choices[right]]}
