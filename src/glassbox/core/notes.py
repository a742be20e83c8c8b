"""Notes that code must recognize. Each has a code that is stored beside its text, so its wording is free to change."""

from collections.abc import Iterable
from typing import Literal, Self

NoteCode = Literal["hooks_changed", "ambiguous_ids", "guessed_settings"]


class Note(str):
    """A sentence for the user, with a code for programs."""

    code: NoteCode

    def __new__(cls, code: NoteCode, text: str) -> Self:
        note = super().__new__(cls, text)
        note.code = code
        return note

    def __getnewargs__(self) -> tuple[NoteCode, str]:  # type: ignore[override]
        return self.code, str(self)


def coded(notes: Iterable[str]) -> list[Note]:
    return [note for note in notes if isinstance(note, Note)]


def codes_of(notes: Iterable[str]) -> list[NoteCode]:
    return [note.code for note in coded(notes)]
