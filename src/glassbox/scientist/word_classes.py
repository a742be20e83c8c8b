"""Finds rules whose output is a class of words, such as any plural noun, where each row has its own two candidates.

1. For each token that a cheap term reads, group its values by the words that win and lose after them.
2. Keep the grouping under which most rows choose a word of their token's class over one of another.
3. Search as usual, with each word replaced by its class.
"""

import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from glassbox.core.progress import Say
from glassbox.core.thresholds import Thresholds
from glassbox.scientist.constants import CHEAP, MAJOR_EFFECT, MAJORITY, SHOWN_TOKENS, SMALL_SET
from glassbox.scientist.lexicon import comment
from glassbox.scientist.observations import Observation, has_text
from glassbox.scientist.rules.fits import Rule, Scorer
from glassbox.scientist.rules.kinds import kinds
from glassbox.scientist.rules.language import TOKEN, operations
from glassbox.scientist.rules.search import Enumerator, search
from glassbox.scientist.rules.terms import Batch, Operation, Term, Values

_CLASS_OF = "def class_of(word):\n    return [name for name, words in WORDS.items() if word in words][0]"


def rule_of_word_classes(observations: Sequence[Observation], say: Say) -> Rule | None:
    """Return a rule that gives a class of words, if the candidates fall into classes and some rule picks the class."""
    class_of = _word_classes([row for row in observations if row.source == "working" and row.said not in row.wrong])
    if not class_of:
        return None
    say(f"The candidates fall into {len(set(class_of.values()))} classes of words. Searching again")
    fits = search(Scorer([_by_class(row, class_of) for row in observations if row.said in class_of]), say)
    if not fits or not fits[0].fits or not fits[0].rule.table:
        return None
    # If several tokens give evidence for the class, a rule that reads one of them is not the model's.
    if not fits[0].is_followed_on(Thresholds().mechanism):
        return None
    rule = fits[0].rule
    about = "the class of words that {0} calls for"
    of_keys = replace(rule.term.operation, result="token", name="word_class", about=about, keeps_all=False)
    return replace(rule, term=_listing(class_of)(of_keys(*rule.term.arguments)))


def with_unseen_keys(term: Term, lookup: str) -> Term:
    """Return such a rule's term, with the model asked about a token that the printed table lacks."""
    (of_key,) = term.arguments
    seen = of_key.operation
    remark = comment(f"For another token, the lookup {lookup!r} gives the word that the model picks in one prompt.")
    code = f'{seen.code} if {{0}} in TABLE else class_of(lookup("{lookup}", {{0}}))'
    covering = replace(seen, code=code, definitions=(*seen.definitions, f"{remark}\n{_CLASS_OF}"))
    return term.operation(covering(*of_key.arguments))


def read_from_activation(term: Term, lookup: str, table: Mapping[tuple[str, ...], str]) -> Term:
    """Return such a rule's term with the class read by a subspace's lookup, which covers unseen tokens too."""
    (of_key,) = term.arguments
    tokens: dict[str, list[str]] = defaultdict(list)
    for (token,), name in table.items():
        tokens[name].append(token.strip())
    shown = "; ".join(f"{name} ({', '.join(own[:SHOWN_TOKENS])})" for name, own in tokens.items())
    remark = comment(f"The lab reads the class that a token calls for from the model's activation for it: {shown}.")
    looked_up = replace(of_key.operation, code=f'lookup("{lookup}", {{0}})', definitions=(remark,))
    return term.operation(looked_up(*of_key.arguments))


def _word_classes(rows: Sequence[Observation]) -> dict[str, str]:
    """Map each candidate to its class's name. Return nothing unless some token of the prompt decides the class."""
    words = sorted({word for row in rows for word in (row.said, *row.wrong)})
    outcomes = np.array([[(word == row.said) - (word in row.wrong) for word in words] for row in rows])
    shortest = min(len(row.tokens) for row in rows)
    batch = Batch([row.tokens for row in rows])
    enumerator = Enumerator(batch, len(rows), [*kinds(rows), *operations(shortest, has_text(rows))])

    best, classes = Thresholds().agreement, None
    for cost in range(1, CHEAP):
        for term, values in enumerator.of_cost(cost):
            # A key must recur, or any words could be put into classes that fit it.
            if term.operation == TOKEN and len(np.unique(values)) <= MAJORITY**2 * len(rows):
                share, of_words = _grouped(values, outcomes)
                if share > best:
                    best, classes = share, of_words
    if classes is None:
        return {}
    by_wins = np.argsort(-(outcomes > 0).sum(0), kind="stable")
    names = {classes[index]: f"like {words[index].strip()}" for index in by_wins[::-1]}
    return {word: names[number] for word, number in zip(words, classes, strict=True)}


def _grouped(keys: Values, outcomes: Values) -> tuple[float, Values]:
    """Merge the keys after which the same words win. Return the share of rows that this explains, and words' classes.

    `outcomes` is `[row, word]`, with 1 for the word that the model chose and -1 for one that it did not.
    """
    distinct, group_of_row = np.unique(keys, return_inverse=True)
    records = np.zeros((len(distinct), outcomes.shape[1]))
    np.add.at(records, group_of_row, outcomes)
    while True:
        unit = records / np.linalg.norm(records, axis=1, keepdims=True).clip(1)
        likeness = np.triu(unit @ unit.T, 1)
        kept, merged = np.unravel_index(likeness.argmax(), likeness.shape)
        if likeness[kept, merged] < MAJOR_EFFECT:
            break
        records[kept] += records[merged]
        records[merged] = 0
        group_of_row[group_of_row == merged] = kept
    groups = np.unique(group_of_row)
    of_words = groups[records[groups].argmax(0)]
    if len(groups) > 2 * SMALL_SET:
        return 0, of_words
    is_in_class = of_words == group_of_row[:, None]
    return float((is_in_class == (outcomes > 0)).all(1, where=outcomes != 0).mean()), of_words


def _by_class(row: Observation, class_of: Mapping[str, str]) -> Observation:
    says: dict[str, float] = {}
    for word, credit in row.says.items():
        if word in class_of:
            says.setdefault(class_of[word], credit)
    return replace(row, says=says, wrong=frozenset())


def _listing(class_of: Mapping[str, str]) -> Operation:
    lines = []
    for name in sorted(set(class_of.values())):
        # Spaces inside the words are hidden from the wrapping.
        listed = " ".join(f"{word!r},".replace(" ", "\0") for word, own in class_of.items() if own == name)
        wrapped = textwrap.wrap(listed, 92, break_long_words=False, break_on_hyphens=False)
        lines += [f"    {name!r}: [", *(f"        {line}".replace("\0", " ") for line in wrapped), "    ],"]
    remark = comment("These classes are memorised from the working rows. The model prefers any word of the class.")
    definition = "\n".join([remark, "WORDS = {", *lines, "}"])
    return Operation(
        "output",
        ("token",),
        "WORDS[{0}]",
        None,
        "answer",
        "the words of {0}",
        0,
        (definition,),
        keeps_all=True,
        is_word_class=True,
    )
