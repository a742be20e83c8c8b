"""Collects the model's outputs on the working rows, their edits and counterexamples, as data for the program search."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from statistics import quantiles
from typing import Literal

from glassbox.records.primitives import BaselineRecord, CounterexamplesRecord, PromptEditsRecord, TokensRecord
from glassbox.scientist.constants import LOW_CONFIDENCE_WEIGHT, MAJORITY, NEARLY_ALL


@dataclass(frozen=True)
class Observation:
    tokens: tuple[str, ...]
    says: Mapping[str, float]
    """The credit for each output, from 0 to 1. The model's own comes first, with 1."""
    source: Literal["working", "shifted", "replaced", "swapped", "continued", "cut"] = "working"
    weight: float = 1
    wrong: frozenset[str] = frozenset()
    set_size: int = 1
    shift: str = ""
    """The kind of a shifted prompt."""
    is_counterexample: bool = False
    row: int = -1
    template: str = ""
    names: Mapping[str, int] = field(default_factory=dict)
    """The dataset's named positions."""
    matters: frozenset[int] = frozenset()
    """Replacing the token at one of these positions takes most of the output's probability."""
    ignored: frozenset[int] = frozenset()
    """Replacing the token at one of these does not. The positions in neither set were not tried."""

    @property
    def said(self) -> str:
        return next(iter(self.says))

    @property
    def has_unseen_value(self) -> bool:
        return self.shift in ("unseen values", "look-alikes")


def has_text(rows: Iterable[Observation]) -> bool:
    """Return whether the model has a tokenizer. Without one, a token's text is its id."""
    return not all(token.isdecimal() for row in rows for token in row.tokens)


def working_rows(tokens: TokensRecord, baseline: BaselineRecord, edits: PromptEditsRecord | None) -> list[Observation]:
    """An answer of several tokens goes by its first, unless the rows' answers mostly start alike."""
    table, outputs = tokens.per_row, baseline.per_row
    tops = outputs.choice if tokens.summary.candidates else outputs.top
    top_of = dict(zip(outputs.row, tops or [], strict=True))
    is_greedy = dict(zip(outputs.row, outputs.top1 or [], strict=False))
    starts_alike = max(Counter(top_of.values()).values()) >= NEARLY_ALL * len(top_of)
    replaced = _replaced_positions(edits) if edits else {}

    observations = []
    for index, row in enumerate(table.row):
        if row in top_of:
            spellings, answers = [top_of[row]], table.answer[index]
            if is_greedy.get(row) and len(answers) == 1:
                spellings.insert(0 if starts_alike else 1, "".join(answers[0]))
            observations.append(
                Observation(
                    tuple(table.tokens[index]),
                    dict.fromkeys(spellings, 1),
                    wrong=frozenset(map("".join, table.wrong[index])),
                    set_size=len(answers),
                    row=row,
                    template=table.template[index],
                    names=table.positions[index],
                    matters=frozenset(replaced.get((row, True), ())),
                    ignored=frozenset(replaced.get((row, False), ())),
                )
            )
    return observations


def _replaced_positions(edits: PromptEditsRecord) -> dict[tuple[int, bool], set[int]]:
    """Group the replaced positions by their row, and by whether the output lost most of its probability."""
    unedited = {prompt.row: prompt.says for prompt in edits.prompts if prompt.edit == "none"}
    positions: dict[tuple[int, bool], set[int]] = defaultdict(set)
    for prompt in edits.prompts:
        output, probability = next(iter(unedited[prompt.row].items()))
        if prompt.edit == "replaced":
            positions[prompt.row, prompt.says.get(output, 0) < MAJORITY * probability].update(prompt.tokens)
    return positions


def edited_prompts(working: list[Observation], edits: PromptEditsRecord) -> Iterator[Observation]:
    """An edit counts fully where the model is as sure as on three quarters of the rows, or nearly so."""
    prompts = {observation.row: observation.tokens for observation in working}
    confidence = [max(prompt.says.values()) for prompt in edits.prompts if prompt.edit == "none"]
    sure = NEARLY_ALL * quantiles(2 * confidence)[0]
    for prompt in edits.prompts:
        if prompt.edit != "none" and prompt.row in prompts:
            tokens = dict(enumerate(prompts[prompt.row])) | prompt.tokens
            top = max(prompt.says.values())
            yield Observation(
                tuple(tokens[index] for index in range(prompt.length)),
                {output: probability / top for output, probability in prompt.says.items()},
                prompt.edit,
                weight=1 if top >= sure else LOW_CONFIDENCE_WEIGHT * top / sure,
                row=prompt.row,
            )


def shifted_prompts(record: CounterexamplesRecord) -> list[Observation]:
    return [
        Observation(
            tuple(prompt.tokens),
            {prompt.model: 1},
            "shifted",
            shift=prompt.shift,
            is_counterexample=prompt.agrees is False,
        )
        for prompt in record.shifted or ()
    ]
