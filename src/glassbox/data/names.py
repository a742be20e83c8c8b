"""The column names that people use for each field of a row, and the detection of a header line."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

USUAL = {
    "prompt": "prompt clean clean_prompt clean_prefix one_prefix_prefix prefix messages input_ids text input sentence",
    "corrupt": "corrupt corrupted corrupt_prompt corrupted_prompt patch_prefix counterfactual",
    "answer": "answer answers correct correct_answer clean_answer one_prefix_word_good target correct_idx answer_id",
    "wrong": "wrong wrongs incorrect wrong_answer incorrect_answer patch_answer one_prefix_word_bad "
    "incorrect_idx wrong_id",
    "label": "label class",
    "positions": "positions",
    "template": "template",
}
"""The usual names of each field. A file with two names for one field is ambiguous."""
FURTHER = {
    "prompt": "prompts clean_prompts clean_text clean_input question questions instruction statement query context "
    "conversation",
    "corrupt": "corrupt_prompts corrupted_prompts corrupt_text corrupted_text corrupt_input corrupted_input",
    "answer": "target_true ground_truth correct_answers answer_matching_behavior clean_answer_idx "
    "clean_answer_id correct_id answer_idx answer_ids attribute output completion continuation targets response "
    "answerkey answer_key obj_label",
    "wrong": "wrong_answers incorrect_answers target_false target_new answer_not_matching_behavior corrupted_answer "
    "corrupt_answer corrupted_answer_idx corrupt_answer_idx corrupted_answer_id incorrect_id wrong_idx wrong_ids",
    "label": "labels",
}
"""Fallback names, in order of preference, for a field that has none of its usual names."""
SENTENCES = {"answer": ("sentence_good", "good_sentence"), "wrong": ("sentence_bad", "bad_sentence")}
"""In a file without a prompt, these columns are a minimal pair of whole sentences."""
SUBJECT = "subject"
SUBJECT_NAMES = (SUBJECT, "sub_label")
_PLACEHOLDER = re.compile(r"\\[A-Za-z]+(?:\{\w*\})+|\{\{|\}\}|(?<![A-Za-z])(\{0?\}|\[X\])|\{([^\W\d]\w*)\}")
"""In a file's prompts, braces behind a LaTeX command are text, and so are double ones."""
_ANY_PLACEHOLDER = re.compile(r"\{\{|\}\}|(\{0?\}|\[X\])|\{([^{}]+)\}")
WHOLE_LINE = "#line"
"""As the prompt's column, this takes each line of a text file whole."""

_FIELD_OF = {name: field for tier in (USUAL, FURTHER) for field, names in tier.items() for name in names.split()}
_FIELD_OF |= dict.fromkeys(SENTENCES["answer"], "prompt")  # A line that names one is a header too.
_LONGEST_NAME = 4
"""A column's name has at most this many words."""


def is_known(name: str) -> bool:
    return plain(name) in _FIELD_OF


def placeholders_in(text: object, is_a_template: bool = False) -> list[tuple[int, int, str]]:
    """Return each placeholder's start, end and name. `{}`, `{0}` and `[X]` all stand for the subject.

    In a text that the user gave as a template, all single braces count.
    """
    matches = (_ANY_PLACEHOLDER if is_a_template else _PLACEHOLDER).finditer(text) if isinstance(text, str) else ()
    return [(*match.span(), match[2] or SUBJECT) for match in matches if match[1] or match[2]]


def is_template(cell: object) -> bool:
    """Return whether a cell is a text with a placeholder, or a list that starts with one."""
    return bool(placeholders_in(next(iter(cell), None) if isinstance(cell, list) else cell))


def plain(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


@dataclass(frozen=True)
class Header:
    """Recognizes the line that names a file's columns."""

    chosen: Mapping[str, str]
    """The user's `columns`."""

    @property
    def is_absent(self) -> bool:
        """Whether the file has no header, which the user signals by naming a column by its number."""
        return bool(re.fullmatch(rf"#\d+|{WHOLE_LINE}", self.chosen.get("prompt", "")))

    def index_among(self, lines: Sequence[Sequence[str]]) -> int | None:
        """Return the first line that names a prompt column. Those above it are titles."""
        filled = [[cell for cell in line if cell.strip()] for line in lines]
        for index, cells in enumerate(filled):
            known = self._fields_in(cells)
            if self.is_absent or "prompt" not in known:
                continue
            is_sure = any(plain(cell) == "prompt" or self._chosen_field(cell) == "prompt" for cell in cells)
            following = self._fields_in(next((line for line in filled[index + 1 :] if line), []))
            is_a_title = "prompt" in following and len(following) > len(known) and (len(cells) == 1 or not is_sure)
            # In a file without a header, some cell may be the word "text" or "clean".
            is_a_row = not is_sure and any(len(line) >= len(cells) for line in filled[:index])
            if not (is_a_title or is_a_row):
                return index
        return None

    def may_be(self, cells: Sequence[str]) -> bool:
        """Return whether a first line that names no prompt column looks like names all the same."""
        words = [re.split("[_ ]+", cell.strip().lower()) for cell in cells if cell.strip()]
        if self.is_absent or "prompt" in self.chosen:
            return not self.is_absent
        are_short = all(len(of_cell) <= _LONGEST_NAME for of_cell in words)
        has_known_word = any(word in _FIELD_OF for of_cell in words for word in of_cell)
        return all(len(cell.split()) <= 2 for cell in cells) or (are_short and has_known_word)

    def _fields_in(self, cells: Sequence[str]) -> set[str]:
        by_name = {_FIELD_OF.get(plain(cell)) for cell in cells} - self.chosen.keys()
        return {field for field in (*by_name, *map(self._chosen_field, cells)) if field}

    def _chosen_field(self, cell: str) -> str | None:
        """A chosen name may join several columns, or reach into one."""
        for field, name in self.chosen.items():
            if name and plain(cell) in map(plain, (name, *re.split("[.+]", name)[:1])):
                return field
        return None
