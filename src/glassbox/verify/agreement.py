"""Measures how often a program says what the model says, beside what rules that know nothing would score."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from glassbox.core import stats
from glassbox.core.estimate import Estimate
from glassbox.core.tokenizer import Tokenizer, Tokens
from glassbox.data.rows import Example
from glassbox.experiments.inputs.rows import Rows
from glassbox.experiments.programs.sandbox import Failure, Output, Sandbox, program_input

_MOST_CONSTANTS = 200


@dataclass(frozen=True)
class Agreement:
    share: Estimate
    best_constant: float
    """This is the score of the best constant guess."""
    best_copy: tuple[int, float]
    """This is the best fixed position to copy from, and its score."""
    said: list[str]
    predicted: list[Output | None]
    hits: list[bool]
    failures: list[str]


@dataclass(frozen=True)
class _Target:
    """This is what a program must output on one row."""

    right: set[str]
    """These are the spellings of what the model said."""
    wrong: set[str]
    set_size: int

    def is_hit(self, output: Output | None) -> bool:
        if not isinstance(output, tuple):
            return output in self.right
        # A list may be as long as the row's set of answers and no longer, or listing the vocabulary would always hit.
        return len(output) <= self.set_size and self.wrong.isdisjoint(output) and not self.right.isdisjoint(output)


def measure_agreement(sandbox: Sandbox, rows: Rows, said: Sequence[Tokens], tokenizer: Tokenizer) -> Agreement:
    """Compare the program with `said`: the model's top token on each row, or its choice among the row's candidates."""
    inputs = [program_input(row, tokenizer) for row in rows]
    results = [sandbox.predict(given) for given in inputs]
    predicted = [None if isinstance(result, Failure) else result for result in results]
    targets = [_target(row, ids, tokenizer) for row, ids in zip(rows, said, strict=True)]

    def hits(outputs: Sequence[Output | None]) -> list[bool]:
        return [target.is_hit(output) for target, output in zip(targets, outputs, strict=True)]

    def score(outputs: Sequence[Output | None]) -> float:
        return sum(hits(outputs)) / len(rows)

    shortest = min(len(given.tokens) for given in inputs)
    positions = (*range(shortest), *range(-shortest, 0))
    copy_scores = {position: score([given.tokens[position] for given in inputs]) for position in positions}
    return Agreement(
        share=stats.proportion(hits(predicted)),
        best_constant=max(score([constant] * len(rows)) for constant in _constants(targets)),
        best_copy=max(copy_scores.items(), key=lambda item: item[1]),
        said=[_text(ids, tokenizer) for ids in said],
        predicted=predicted,
        hits=hits(predicted),
        failures=[
            f"row {row.row}: {result.message}"
            for row, result in zip(rows, results, strict=True)
            if isinstance(result, Failure)
        ],
    )


def _text(ids: Tokens, tokenizer: Tokenizer) -> str:
    return "".join(map(tokenizer.piece, ids))


def _target(row: Example, said: Tokens, tokenizer: Tokenizer) -> _Target:
    """A candidate of several tokens also goes by its first, unless one on the other side starts the same way."""
    right = {_text(said, tokenizer)}
    opposite = row.wrongs if said in row.answers else row.answers
    if all(ids[0] != said[0] for ids in opposite):
        right.add(_text(said[:1], tokenizer))
    return _Target(right, {_text(ids, tokenizer) for ids in row.wrongs}, max(1, len(row.answers)))


def _constants(targets: Sequence[_Target]) -> list[Output]:
    """List constant guesses. Where answers are sets, so may a guess be: common tokens, less the often wrong ones."""
    counts = Counter(spelling for target in targets for spelling in sorted(target.right))
    common = [spelling for spelling, _ in counts.most_common(_MOST_CONSTANTS)]
    by_risk = sorted(common, key=lambda token: sum(token in target.wrong for target in targets))
    return [common[0], *(tuple(by_risk[:size]) for size in range(2, len(by_risk) + 1))]
