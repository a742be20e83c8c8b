"""Lists the operations that programs are made of. They are those of a transformer: a head narrows the positions by
conditions, picks one and reads it, and an MLP combines or compares what was read.

Each operation is given twice, as the code that is printed and as arrays for the search. A test holds the two together.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from glassbox.scientist.constants import SHORT_PROMPT
from glassbox.scientist.rules.terms import LARGEST_NUMBER, NO_NUMBER, Batch, Operation, Type, Values

# Narrowing positions


def _narrowing(takes: Type, code: str, name: str, about: str, test: Callable[[Batch, Values], Values]) -> Operation:
    def compute(batch: Batch, among: Values, other: Values) -> Values:
        narrowed: Values = among & test(batch, other[:, None])
        narrowed[:, -1] = among[:, -1]
        narrowed[other == (NO_NUMBER if takes == "number" else -1)] = False
        return narrowed

    return Operation("positions", ("positions", takes), code, compute, name, about)


def _is_like(batch: Batch, token: Values) -> Values:
    alike: Values = batch.words == batch.respelled(token, str.strip)
    return alike


OTHERS = _narrowing("position", "{i} != {1}", "other_{0}", "{0} that is not {1}", lambda b, at: b.indices != at)
UNLIKE = _narrowing(
    "token", "{token}.strip() != {1}.strip()", "other_{0}", "{0} that differs from {1}", lambda b, t: ~_is_like(b, t)
)


_NUMERIC = "{token}.strip().isdecimal() and int({token})"
_NARROWINGS = (
    OTHERS,
    UNLIKE,
    _narrowing("token", "{token}.strip() == {1}.strip()", "like_{0}", "{0} that equals {1}", _is_like),
    _narrowing("position", "{i} < {1}", "{0}", "{0} before {1}", lambda batch, at: batch.indices < at),
    _narrowing("position", "{i} > {1}", "{0}", "{0} after {1}", lambda batch, at: batch.indices > at),
    _narrowing("number", _NUMERIC + " > {1}", "above", "{0} above {1}", lambda batch, n: batch.numbers > n),
    _narrowing(
        "number", _NUMERIC + " < {1}", "below", "{0} below {1}", lambda b, n: (b.numbers < n) & (b.numbers >= 0)
    ),
)

# Picking a position


def _best(among: Values, scores: Values) -> Values:
    """Return the first of the marked positions with the highest score."""
    marked = among[:, :-1]
    best = np.where(marked, scores[..., :-1], NO_NUMBER).argmax(1)
    return np.where(marked.any(1), best, -1)


def _by_number(sign: int, batch: Batch, among: Values) -> Values:
    has_others = (among & (batch.numbers < 0))[:, :-1].any(1)
    return np.where(has_others, -1, _best(among, sign * batch.numbers))


def _copies(batch: Batch, among: Values) -> Values:
    """Count for each position the marked ones with the same token."""
    keys = batch.words + 1 + batch.rows[:, None] * (len(batch.texts) + 1)
    counts: Values = np.bincount(keys[among], minlength=keys.max() + 1)[keys]
    return counts


def _nth(batch: Batch, among: Values, number: Values) -> Values:
    number = np.where(number < 0, NO_NUMBER, number)
    return _best(among & (among.cumsum(1) == number[:, None] + 1), batch.indices)


def _second(batch: Batch, among: Values) -> Values:
    return _nth(batch, among, np.ones_like(batch.ends))


def _second_last(batch: Batch, among: Values) -> Values:
    return _nth(batch, among, among[:, :-1].sum(1) - 2)


def _pick(code: str, word: str, compute: Callable[..., Values], score: str = "", cost: int = 1) -> Operation:
    name, about = f"{word.replace('-', '_')}_{{0}}", f"the {word} {{0}}"
    definitions = (_COPIES,) if "copies" in code else ()
    return Operation("position", ("positions",), code, compute, name, about, cost, definitions, score=score)


_COPIES = (
    "def copies(tokens, positions):\n"
    "    counts = {}\n"
    "    for i in positions:\n"
    "        counts[tokens[i].strip()] = counts.get(tokens[i].strip(), 0) + 1\n"
    "    return [(counts[tokens[i].strip()], i) for i in positions]"
)
FIRST = _pick("{0}[0]", "first", lambda batch, among: _best(among, -batch.indices), "-{i}")
LAST = _pick("{0}[-1]", "last", lambda batch, among: _best(among, batch.indices), "{i}")


def _nearest(batch: Batch, among: Values, at: Values) -> Values:
    distances = np.abs(batch.indices - at[:, None])
    return np.where(at < 0, -1, _best(among & (distances > 0), -distances))


NEAREST = Operation(
    "position",
    ("positions", "position"),
    "min([i for i in {0} if i != {1}], key=lambda i: abs(i - {1}))",
    _nearest,
    "other_{0}",
    "the nearest other {0} to {1}",
    cost=2,
    score="-abs({i} - {1})",
)


def _last_repeated(batch: Batch, among: Values) -> Values:
    keys = batch.words + 1 + batch.rows[:, None] * (len(batch.texts) + 1)
    is_first = np.zeros(keys.size, bool)
    is_first[np.unique(keys, return_index=True)[1]] = True
    return _best(among & ~is_first.reshape(keys.shape), batch.indices)


REPEATED = Operation(
    "position",
    ("positions",),
    "[i for i in {0} if tokens[i].strip() in [token.strip() for token in tokens[:i]]][-1]",
    _last_repeated,
    "repeated_{0}",
    "the last {0} that has occurred before",
    cost=2,
    score="{i}",  # A key cannot see the other tokens, so a selector takes the last, repeated or not.
)
_PICKS = (
    LAST,
    FIRST,
    NEAREST,
    REPEATED,
    _pick("min({0}, key=lambda i: int(tokens[i]))", "smallest", partial(_by_number, -1), "-int({token})"),
    _pick("max({0}, key=lambda i: int(tokens[i]))", "largest", partial(_by_number, 1), "int({token})"),
    replace(_pick("{0}[1]", "second", _second, cost=2), counts_positions=True),
    replace(_pick("{0}[-2]", "second-last", _second_last, cost=2), counts_positions=True),
    _pick(
        "max(copies(tokens, {0}), key=lambda pair: pair[0])[1]",
        "commonest",
        lambda batch, among: _best(among, _copies(batch, among)),
        cost=4,
    ),
    _pick(
        "min(copies(tokens, {0}), key=lambda pair: pair[0])[1]",
        "rarest",
        lambda batch, among: _best(among, -_copies(batch, among)),
        cost=4,
    ),
    Operation("position", ("positions", "number"), "{0}[{1}]", _nth, "next_{0}", "the {0} whose rank is {1}"),
)

# From one position to another


def _moved(code: str, name: str, about: str, function: Callable[[Values, Values], Values]) -> Operation:
    def compute(batch: Batch, at: Values) -> Values:
        return np.where(at < 0, -1, batch.inside(function(at, batch.ends)))

    return Operation("position", ("position",), code, compute, name, about, counts_positions=True)


def _after_match(width: int, batch: Batch, at: Values) -> Values:
    """Find the latest position, up to this one, that comes behind the same tokens as end here."""
    matches = (batch.indices <= at[:, None]) & (batch.indices >= width) & (at[:, None] >= width - 1)
    for back in range(width):
        matches &= np.roll(batch.words, 1 + back, axis=1) == batch.words[batch.rows, at - back][:, None]
    return _best(matches, batch.indices)


def _earlier_copy(batch: Batch, at: Values) -> Values:
    return _best((batch.indices < at[:, None]) & (batch.words == batch.words[batch.rows, at][:, None]), -batch.indices)


PREVIOUS_STEP = (
    "def previous(tokens, prompt, position):\n"
    '    """Each position holds the token before it."""\n'
    "    return tokens[position - 1].strip() if position else None"
)
PRECEDING_STEP = (
    "def preceding(tokens, prompt, position):\n"
    '    """Each position holds the two tokens before it."""\n'
    "    return [token.strip() for token in tokens[max(0, position - 2) : position]]"
)
AFTER_MATCH = Operation(
    "position",
    ("position",),
    "[i for i in range({0} + 1) if previous(tokens, prompt, i) == tokens[{0}].strip()][-1]",
    partial(_after_match, 1),
    "after_match",
    "the token that follows an earlier copy of {0}",
    definitions=(PREVIOUS_STEP,),
    token_steps=("previous",),
)
AFTER_TWO_MATCHES = Operation(
    "position",
    ("position",),
    "[i for i in range(2, {0} + 1) if preceding(tokens, prompt, i) == "
    "[tokens[{0} - 1].strip(), tokens[{0}].strip()]][-1]",
    partial(_after_match, 2),
    "after_match",
    "the token that follows an earlier copy of the two tokens up to {0}",
    cost=2,
    definitions=(PRECEDING_STEP,),
    token_steps=("preceding",),
)
MATCHING_STEPS = (*AFTER_MATCH.token_steps, *AFTER_TWO_MATCHES.token_steps)
EARLIER_COPY = Operation(
    "position",
    ("position",),
    "[i for i in range({0}) if tokens[i].strip() == tokens[{0}].strip()][0]",
    _earlier_copy,
    "earlier_copy",
    "the earliest copy of {0}",
)
MATCHING = (AFTER_MATCH, AFTER_TWO_MATCHES, EARLIER_COPY, UNLIKE, REPEATED)
_MOVES = (
    AFTER_MATCH,
    AFTER_TWO_MATCHES,
    EARLIER_COPY,
)
_NEIGHBOURS = (
    _moved("{0} + 1", "after_{0}", "the position after {0}", lambda at, end: at + 1),
    _moved("{0} - 1", "before_{0}", "the position before {0}", lambda at, end: at - 1),
)
_BY_INDEX = (
    _moved(
        "len(tokens) - {0}",
        "in_step",
        "the position whose index is one more than the number of tokens after {0}",
        lambda at, end: end + 1 - at,
    ),
    _moved(
        "2 * {0} - len(tokens)",
        "mirrored",
        "the mirror image of the next position in {0}",
        lambda at, end: 2 * at - end - 1,
    ),
)

# Reading, and computing with what was read


def _letters_after(batch: Batch, at: Values) -> Values:
    letters = batch.measured(batch.words, len).clip(0)
    return np.where(at < 0, NO_NUMBER, (letters * (batch.indices > at[:, None])).sum(1))


def _numeral(batch: Batch, at: Values) -> Values:
    """Read a number whose digits are tokens of their own."""
    values, scales = np.zeros_like(at), np.ones_like(at)
    goes_on = is_number = batch.numbers[batch.rows, at] >= 0
    for back in range(len(str(LARGEST_NUMBER)) - 1):
        digit = batch.numbers[batch.rows, np.maximum(at - back, -1)]
        goes_on = (
            goes_on & (digit >= 0) & (batch.measured(batch.tokens[batch.rows, np.maximum(at - back, -1)], len) == 1)
        )
        values, scales = values + goes_on * digit.clip(0, 9) * scales, scales * 10
        is_number = is_number & goes_on if back == 0 else is_number
    return np.where(is_number, values, NO_NUMBER)


def _initial(token: str) -> str | None:
    return token.strip()[:1] or None


def arithmetic(code: str, name: str, about: str, cost: int = 1, result: Type = "number") -> Operation:
    """The same expression serves for integers and for arrays. It comes from this package alone, never from a row."""
    function = eval(f"lambda a, b=None: {code.format('a', 'b')}", {"max": np.maximum, "min": np.minimum})

    def compute(batch: Batch, *numbers: Values) -> Values:
        fails = np.logical_or.reduce([np.abs(each) > LARGEST_NUMBER for each in numbers])
        return np.where(fails, NO_NUMBER, function(*(each * ~fails for each in numbers)))

    takes: tuple[Type, ...] = ("number", "number") if "{1}" in code else ("number",)
    return Operation(result, takes, code, compute, name, about, cost)


def _shifted(code: str, name: str, about: str) -> Operation:
    return replace(arithmetic(code, name, about), keeps_all=True)


def wrap(modulus: int) -> Operation:
    operation = arithmetic(f"{{0}} % {modulus}", f"{{0}}_mod_{modulus}", f"the remainder modulo {modulus} of {{0}}", 2)
    return replace(operation, period=modulus)


def _is_same(batch: Batch, one: Values, other: Values) -> Values:
    is_same = batch.respelled(one, str.strip) == batch.respelled(other, str.strip)
    return np.where((one < 0) | (other < 0), NO_NUMBER, is_same)


TOKEN = Operation(
    "token", ("position",), "tokens[{0}]", lambda batch, at: batch.tokens[batch.rows, at], "{0}_token", "{0}", cost=0
)
VALUE = Operation(
    "number",
    ("position",),
    "int(tokens[{0}])",
    lambda batch, at: batch.numbers[batch.rows, at],
    "{0}_value",
    "the value of {0}",
    cost=0,
)
INITIAL = Operation(
    "token",
    ("token",),
    "{0}.strip()[0]",
    lambda batch, token: batch.respelled(token, _initial),
    "initial",
    "the first letter of {0}",
)
_NUMERAL = (
    "def numeral(tokens, end):\n"
    '    digits = ""\n'
    "    while end >= 0 and len(tokens[end]) == 1 and tokens[end].isdecimal():\n"
    "        digits, end = tokens[end] + digits, end - 1\n"
    "    return int(digits)"
)
_OF_TEXT = (
    INITIAL,
    Operation(
        "number",
        ("position",),
        'len("".join(token.strip() for token in tokens[{0} + 1 :]))',
        _letters_after,
        "letters_written",
        "the number of letters after {0}",
    ),
    Operation(
        "number",
        ("position",),
        "numeral(tokens, {0})",
        _numeral,
        "numeral",
        "the number that ends at {0}",
        1,
        (_NUMERAL,),
    ),
)
TOTAL = arithmetic("{0} + {1}", "total", "the sum of {0} and {1}")
DIFFERENCE = arithmetic("{0} - {1}", "difference", "{0} less {1}")
_COMPUTING = (
    Operation(
        "number",
        ("positions",),
        "len({0})",
        lambda batch, among: np.where(among[:, -1], among[:, :-1].sum(1), NO_NUMBER),
        "{0}_count",
        "the count of the positions with any {0}",
    ),
    Operation(
        "position",
        ("number",),
        "{0}",
        lambda batch, n: batch.inside(n),
        "pointed_at",
        "the position that is {0}",
    ),
    _shifted("{0} + 1", "successor", "{0} plus one"),
    _shifted("{0} - 1", "predecessor", "{0} less one"),
    TOTAL,
    DIFFERENCE,
    arithmetic("{0} * {1}", "product", "the product of {0} and {1}", 2),
    arithmetic("max({0}, {1})", "larger", "the larger of {0} and {1}", 2),
    arithmetic("min({0}, {1})", "smaller", "the smaller of {0} and {1}", 2),
    *map(wrap, (2, 3, 4, 5, 10)),
    arithmetic("{0} < {1}", "is_less", "whether {0} is less than {1}", result="truth"),
    arithmetic("{0} == {1}", "is_equal", "whether {0} equals {1}", result="truth"),
    Operation("truth", ("token", "token"), "{0}.strip() == {1}.strip()", _is_same, "is_same", "whether {0} equals {1}"),
)


def _fixed(index: int, cost: int) -> Operation:
    def compute(batch: Batch) -> Values:
        return batch.inside(np.full_like(batch.ends, index) if index >= 0 else batch.ends + 1 + index)

    if index >= 0:
        return Operation("position", (), str(index), compute, f"place_{index}", f"position {index}", cost, index=index)
    name, about = (f"back_{-index}", f"position {index}") if index < -1 else ("end", "the last token")
    return Operation("position", (), f"len(tokens) - {-index}", compute, name, about, cost, index=index)


END = _fixed(-1, 1)()


def operations(shortest: int, has_text: bool) -> Iterator[Operation]:
    """Yield all operations but the token classes. In text, counting positions is costly: one word upsets it."""
    yield END.operation
    index_cost = 5 if has_text else 2
    for index in range(min(shortest, SHORT_PROMPT)):
        yield from (replace(_fixed(at, index_cost), counts_positions=True) for at in (index, -2 - index))
    by_index = (replace(operation, cost=index_cost) for operation in _BY_INDEX)
    neighbours = (replace(operation, cost=2 if has_text else 1) for operation in _NEIGHBOURS)
    yield from (*_PICKS, *_MOVES, *neighbours, *by_index, *_NARROWINGS, *_COMPUTING, *(_OF_TEXT if has_text else ()))
