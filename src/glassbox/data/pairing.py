"""Makes corrupt prompts for rows that have none, from other rows. Held-out and working rows are paired separately."""

import random
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.tokenizer import Tokens
from glassbox.data.rows import Example, Marked

ROWS = "rows"
_TRIES = 200


def corruption_name(pair: str) -> str:
    return "other_row" if pair == ROWS else f"other_{pair}"


def paired(examples: Sequence[Example], pair: str, seed: int) -> list[Example]:
    """Pair the rows. `pair` is "rows", to use another prompt of equal length, or a position to fill from another row.

    The other row has a different answer or label and, if possible, the same template, a text of equal length, and this
    row's wrong answer.
    """
    names = dict.fromkeys(name for example in examples for name in example.positions)
    if examples and pair != ROWS and pair not in names:
        raise GlassboxError("bad_dataset", f"pair: no row has a position '{pair}'. {suggest(pair, [ROWS, *names])}")
    generator, pools = random.Random(seed), defaultdict(list)
    for example in examples:
        pools[len(example.prompt) if pair == ROWS else pair in example.positions].append(example)
    result = []
    for example in examples:
        pool = pools[len(example.prompt) if pair == ROWS else pair in example.positions]
        others = [other for other in generator.sample(pool, min(len(pool), _TRIES)) if _differs(example, other)]
        others.sort(key=partial(_unlikeness, example, pair))
        prompts = (_corrupt(example, other, pair) for other in others)
        corrupt = next((prompt for prompt in prompts if prompt != example.prompt), None)
        more = {} if corrupt is None else {corruption_name(pair): corrupt}
        result.append(example.model_copy(update={"corrupt": example.corrupt | more}))
    return result


def _differs(one: Example, other: Example) -> bool:
    if one.label is not None and not one.answers:
        return one.label != other.label
    return set(one.answers).isdisjoint(other.answers) or (bool(one.wrongs) and one.wrongs[0] in other.answers)


def _unlikeness(example: Example, pair: str, other: Example) -> tuple[bool, ...]:
    lengths = {each.last - each.first for each in (_marked(example, pair), _marked(other, pair)) if each}
    return len(lengths) > 1, other.answers != example.wrongs, other.template != example.template


def _marked(example: Example, pair: str) -> Marked | None:
    at = example.positions.get(pair)
    return None if pair == ROWS or at is None else example.marked.get(pair, Marked(at, at))


def _corrupt(example: Example, other: Example, pair: str) -> Tokens:
    """Return the corrupt prompt, or the row's own if the other's text does not fit, as when only
    one starts the prompt.
    """
    if pair == ROWS:
        return other.prompt
    own, given = _marked(example, pair), _marked(other, pair)
    if not (own and given) or own.opens_with_space != given.opens_with_space:
        return example.prompt
    return (*example.prompt[: own.first], *other.prompt[given.first : given.last + 1], *example.prompt[own.last + 1 :])
