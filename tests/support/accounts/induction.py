"""Induction (Olsson et al. 2022): find the token that came after the last two before, and say it.

Matching the last token alone is not GPT-2's algorithm: it follows that step on under three quarters of the pairs.
This program makes no prediction where only the last token matches.
"""

import random

from support.planted import at_end

_WORDS = str.split(
    "apple river window garden pencil mountain candle doctor engine forest guitar island jacket kitchen ladder "
    "market needle orange pocket rabbit silver table valley winter basket castle dragon finger hammer lemon "
    "monkey ocean pepper rocket shadow tiger wallet bottle camera button bridge carpet desert flower hotel letter "
    "mirror"
)
PROGRAM = """\
def preceding(tokens, prompt, position):
    return tokens[max(0, position - 2) : position]

def predict(tokens, prompt):
    return next(token for at, token in enumerate(tokens) if preceding(tokens, prompt, at) == tokens[-2:])

def previous_token(query, key):
    return key.position == query.position - 1

def itself(query, key):
    return key.position == query.position

def same_token(query, key):
    return -key.position if key.token == query.token and key.position else None

def after_same_token(query, key):
    return key.preceding[-1:] == [query.token] and key.position < query.position
"""
COPYING = """\
def follower(tokens, prompt):
    return next(token for at, token in enumerate(tokens) if at > 1 and tokens[at - 2 : at] == tokens[-2:])

def predict(tokens, prompt):
    return follower(tokens, prompt)
"""
PREVIOUS_TOKEN_HEADS = ["2.2", "2.4", "2.9", "3.2", "3.3", "3.6", "3.7", "4.3", "4.11"]
"""These come before the first induction head. The two strongest alone do not carry the step."""
SELECTORS = {
    "previous_token": ["0.7", "1.0", "2.2", "2.9", "3.3", "3.6", "3.7", "4.3", "4.6", "4.11", "5.6", "6.8", "8.7"],
    "itself": ["0.3", "0.4"],
    "same_token": ["0.1", "0.5", "0.10", "3.0"],
    "after_same_token": str.split(
        "5.0 5.1 5.5 6.9 7.1 7.2 7.10 7.11 8.1 8.6 9.0 9.2 9.6 9.9 10.0 10.1 10.3 10.6 10.7 10.10 10.11 11.9 11.10"
    ),
}
_REPEATED = 3


def dataset(seed=0, count=128):
    """A list of words is followed by three of them again, from any offset. The corruptions keep those three."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        length = draw.randint(8, 10)
        start, elsewhere = draw.sample(range(length - _REPEATED), 2)
        drawn = draw.sample(_WORDS, 3 * length)
        words, others, fresh = (drawn[part::3] for part in range(3))
        again = words[start : start + _REPEATED]
        lists = {
            "prompt": words,
            "other_words": fresh,
            "moved": others[:elsewhere] + again + others[elsewhere + _REPEATED :],
            "same_place": others[:start] + again + others[start + _REPEATED :],
        }
        texts = {name: "".join(f" {word}" for word in first + again) for name, first in lists.items()}
        answer, wrong = words[start + _REPEATED], words[elsewhere + _REPEATED]
        rows.append({"prompt": texts.pop("prompt"), "corrupt": texts, "answer": f" {answer}", "wrong": f" {wrong}"})
    return {"name": "repeats", "rows": rows, "bos": True}


def as_copying(session, seed=0):
    """The induction heads copy the token that followed before, and write it."""
    copiers = SELECTORS["after_same_token"]
    claimed = account(session, seed)
    return {
        "dataset": claimed["dataset"],
        "predict": COPYING,
        "circuit": claimed["circuit"],
        "variables": {"follower": at_end(copiers)},
    }


def account(session, seed=0):
    return {
        "dataset": dataset(seed),
        "predict": PROGRAM,
        "circuit": [head for heads in SELECTORS.values() for head in heads],
        "variables": {"preceding": PREVIOUS_TOKEN_HEADS},
        "selectors": SELECTORS,
    }
