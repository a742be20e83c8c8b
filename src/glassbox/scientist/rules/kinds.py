"""Proposes the classes of token that a program may search for, by their shape and by the tokens that matter."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from glassbox.scientist.constants import MAJORITY, SMALL_SET
from glassbox.scientist.observations import Observation, has_text
from glassbox.scientist.rules.terms import Batch, Operation, Values, literal


def marked(batch: Batch, test: Callable[[str], bool]) -> Values:
    is_marked: Values = batch.measured(batch.tokens, test) > 0
    is_marked[:, -1] = True
    return is_marked


def _by_shape(name: str, about: str, expression: str, caveat: str = "", cost: int = 1) -> Operation:
    """The search runs the very expression that is printed. Expressions come from this file alone, never from a row."""
    test = eval(f"lambda token: {expression}")
    definition = f"def is_{name}(token):\n    return {expression}"
    code, compute = f"is_{name}({{token}})", partial(marked, test=test)
    return Operation("positions", (), code, compute, name, about, cost, definitions=(definition,), caveat=caveat)


def _earlier(batch: Batch) -> Values:
    is_marked: Values = batch.indices < batch.ends[:, None]
    is_marked[:, -1] = True
    return is_marked


EARLIER = Operation("positions", (), "{i} < {end}", _earlier, "token", "earlier token")
_SHAPES = (
    _by_shape(
        "name",
        "capitalised word",
        'token[:1] == " " and token[1:2].isupper()',
        "A word that opens a line does not count.",
    ),
    _by_shape("number", "number", "token.strip().isdecimal()"),
    _by_shape("word", "word", "token.strip().isalpha()"),
    # A rule that finds its token from a landmark is often a coincidence, so this costs as much as any other marker.
    _by_shape("mark", "punctuation mark", 'token.strip() != "" and not token.strip().isalnum()', cost=2),
    _by_shape("capitalised", "capitalised token", "token.strip()[:1].isupper()"),
)


def one_of(tokens: Collection[str], cost: int) -> Operation:
    members = tuple(sorted(tokens))
    test = frozenset(members).__contains__
    word = members[0].strip().lower()
    if len(members) == 1:
        code, about = f"{{token}} == {literal(members[0])}", literal(members[0].strip() or members[0])
        name = word if word.isalpha() else f"token_{word}" if word.isdecimal() else "marker"
    else:
        code, about = f"{{token}} in {literal(members)}", f"of the {len(members)} markers"
        name = "marker"
    return Operation("positions", (), code, lambda batch: marked(batch, test), name, about, cost)


def _items(separators: tuple[str, ...]) -> Operation:
    """Without text, tokens have no looks. But those that every row has are set apart from the rest."""
    compute = partial(marked, test=lambda token: token not in separators)
    return Operation("positions", (), f"{{token}} not in {literal(separators)}", compute, "item", "item")


def kinds(working: Sequence[Observation]) -> Iterator[Operation]:
    """Yield the kinds with the likeliest to hold on other prompts first, since the first of equals is kept."""
    if has_text(working):
        yield from _SHAPES
    yield EARLIER
    rows_with = Counter(token for row in working for token in dict.fromkeys(row.tokens))
    answers = {row.said for row in working}
    if 1 < len(answers) <= SMALL_SET and answers <= rows_with.keys():
        yield replace(one_of(answers, 2), name="answer_token", about="token that could be an answer")
    separators = sorted(token for token, count in rows_with.items() if count == len(working) and token not in answers)
    if separators and not has_text(working):
        yield _items(tuple(separators))
    common = [token for token, count in rows_with.most_common() if count >= MAJORITY * len(working)]
    # A word that every row has belongs to the template, and another wording would lack it.
    common = [token for token in common if rows_with[token] < len(working) or not token.strip().isalpha()]
    # What stands beside the tokens that matter is likelier to mark them than what is common anyway.
    beside = {offset: _beside(working, offset) for offset in (1, -1, 0, 2, -2)}
    nearness = sum(beside.values(), Counter[str]())
    for token in sorted(common, key=lambda token: -nearness[token])[:SMALL_SET]:
        yield one_of([token], 2)
    for counts in beside.values():
        usual = [token for token, count in counts.items() if count > max(1, max(counts.values()) / 4)]
        if 1 < len(usual) <= SMALL_SET:
            yield one_of(usual, len(usual))


def _beside(working: Sequence[Observation], offset: int) -> Counter[str]:
    """Count the tokens at an offset from those that matter."""
    indices = ((row, np.array(sorted(row.matters), int) + offset) for row in working)
    return Counter(row.tokens[index] for row, of_row in indices for index in of_row if 0 <= index < len(row.tokens))
