"""How often a program says what the model says, beside what rules that know nothing would score."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from glassbox.core import stats
from glassbox.core.stats import Estimate
from glassbox.core.tokenizer import Tokenizer, Tokens
from glassbox.data.rows import Example
from glassbox.lab.programs.interchange import program_input
from glassbox.lab.programs.sandbox import Failure, Output, Sandbox


@dataclass(frozen=True)
class Agreement:
    share: Estimate
    constant: float
    """The score of the best constant guess."""
    position: tuple[int, float]
    """The best fixed position to copy from, and its score."""
    said: list[str]
    predicted: list[Output | None]
    hits: list[bool]
    failures: list[str]


def agreement(sandbox: Sandbox, rows: Sequence[Example], chosen: Sequence[Tokens], tokenizer: Tokenizer) -> Agreement:
    """`chosen` is the model's top token on each row, or its choice among the row's candidates."""
    inputs = [program_input(row, tokenizer) for row in rows]
    results = [sandbox.predict(given) for given in inputs]
    predicted = [None if isinstance(result, Failure) else result for result in results]

    def text(ids: Tokens) -> str:
        return "".join(map(tokenizer.piece, ids))

    def spellings(row: Example, ids: Tokens) -> set[str]:
        """A candidate of several tokens also goes by its first, unless one on the other side starts the same way."""
        opposite = row.wrongs if ids in row.answers else row.answers
        return {text(ids)} | (set() if len(ids) > 1 and any(o[0] == ids[0] for o in opposite) else {text(ids[:1])})

    right = [spellings(row, ids) for row, ids in zip(rows, chosen, strict=True)]
    wrong = [{text(ids) for ids in row.wrongs} for row in rows]

    def hits(outputs: Sequence[Output | None]) -> list[bool]:
        return list(map(_is_hit, outputs, rows, right, wrong))

    def score(outputs: Sequence[Output | None]) -> float:
        return sum(hits(outputs)) / len(rows)

    said = [text(ids) for ids in chosen]
    common = [spelling for spelling, _ in Counter(each for own in right for each in sorted(own)).most_common(200)]
    # Where answers are sets, so may a constant be: the commonest tokens, less those that are often wrong.
    by_risk = sorted(common, key=lambda token: sum(token in own for own in wrong))
    constants: list[Output] = [*common[:1], *(tuple(by_risk[:size]) for size in range(2, len(by_risk) + 1))]
    shortest = min(len(given.tokens) for given in inputs)
    copies = {at: score([given.tokens[at] for given in inputs]) for at in (*range(shortest), *range(-shortest, 0))}
    return Agreement(
        share=stats.proportion(hits(predicted)),
        constant=max(score([constant] * len(rows)) for constant in constants),
        position=max(copies.items(), key=lambda item: item[1]),
        said=said,
        predicted=predicted,
        hits=hits(predicted),
        failures=[
            f"row {row.row}: {r.message}" for row, r in zip(rows, results, strict=True) if isinstance(r, Failure)
        ],
    )


def _is_hit(output: Output | None, row: Example, right: set[str], wrong: set[str]) -> bool:
    if not isinstance(output, tuple):
        return output in right
    # A list may be as long as the row's set of answers and no longer, or listing the vocabulary would always hit.
    return len(output) <= max(1, len(row.answers)) and not wrong & set(output) and bool(right & set(output))
