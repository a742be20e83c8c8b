"""Indirect object identification (Wang et al. 2022). S-inhibition heads send a name's position and token."""

from support.accounts.induction import PREVIOUS_TOKEN_HEADS
from support.ioi import CIRCUIT, CLASSES, NAMES
from support.planted import at_end

_STEPS = """\
def previous(tokens, prompt, position):
    return tokens[position - 1] if position else None

def repeated_position(tokens, prompt):
    return 0 if names(tokens)[0] == names(tokens)[2] else 1

"""
_BY_POSITION = """\
def predict(tokens, prompt):
    return names(tokens)[1 - repeated_position(tokens, prompt)]

"""
_BY_BOTH = """\
def repeated_token(tokens, prompt):
    return names(tokens)[2]

def predict(tokens, prompt):
    logits = {}
    for position, name in enumerate(names(tokens)[:2]):
        by_position = 2.3 if position == repeated_position(tokens, prompt) else 0
        by_token = 1.0 if name == repeated_token(tokens, prompt) else 0
        logits[name] = -by_position - by_token
    return logits
"""
_BY_COPYING = """\
def other_name(tokens, prompt):
    first, second, again = names(tokens)
    return first if again == second else second

def predict(tokens, prompt):
    return other_name(tokens, prompt)
"""
_SELECTORS = """\
def previous_token(query, key):
    return key.position == query.position - 1

def same_token(query, key):
    return -key.position if key.token == query.token and key.position else None

def after_same_token(query, key):
    return key.previous == query.token and key.position < query.position

def conjunction(query, key):
    return -key.position if is_name(query.token) and key.token == " and" else None

def last_name(query, key):
    return key.position if is_name(key.token) else None

def any_name(query, key):
    return is_name(key.token)

def uninhibited_name(query, key):
    is_inhibited = (key.position <= 2) == (query.repeated_position == 0)
    return -key.position if is_name(key.token) and not is_inhibited else None
"""
PROGRAM = NAMES + _STEPS + _BY_POSITION + _SELECTORS
INHIBITORS = at_end(CLASSES["S-inhibition"])
VARIABLES = {"previous": PREVIOUS_TOKEN_HEADS, "repeated_position": INHIBITORS}
_MOVERS = CLASSES["name mover"] + CLASSES["negative name mover"] + CLASSES["backup name mover"]
SELECTORS = {
    "previous_token": CLASSES["previous token"],
    "same_token": CLASSES["duplicate token"],
    "after_same_token": [head for head in CLASSES["induction"] if head != "5.9"],
    "conjunction": ["5.9"],
    "last_name": at_end(CLASSES["S-inhibition"]),
    "uninhibited_name": at_end([head for head in _MOVERS if head != "9.7"]),
    "any_name": ["9.7@end"],
}


def account(session, seed=0):
    dataset = {"name": "names", "task": "ioi", "seed": seed}
    return {"dataset": dataset, "predict": PROGRAM, "circuit": CIRCUIT, "variables": VARIABLES, "selectors": SELECTORS}


def with_both_signals(session, seed=0):
    variables = dict.fromkeys(["repeated_position", "repeated_token"], INHIBITORS)
    return account(session, seed) | {"predict": NAMES + _STEPS + _BY_BOTH, "variables": variables, "selectors": {}}


def as_copying(session, seed=0):
    variables = {"other_name": at_end(_MOVERS)}
    return account(session, seed) | {"predict": NAMES + _BY_COPYING, "variables": variables, "selectors": {}}
