"""A bracket is closed as it was opened. Heads at the last token fetch the open one, and write its partner."""

import random

from support.planted import at_end

OPEN = """\
def open_bracket(tokens, prompt):
    stack = []
    for character in prompt:
        if character in "([":
            stack.append(character)
        elif character in ")]" and stack:
            stack.pop()
    return stack[-1] if stack else None

"""
EITHER_KIND = OPEN + 'def predict(tokens, prompt):\n    return {"(": ")", "[": "]"}[open_bracket(tokens, prompt)]\n'
SINGLE_ANSWER = OPEN + 'def predict(tokens, prompt):\n    return ")" if open_bracket(tokens, prompt) == "(" else "."\n'
HEADS = {
    "gpt2": ["1.1", "2.10", "3.1", "4.5", "5.3", "7.4", "8.2", "8.5", "9.10", "10.3", "10.4", "10.5", "11.8"],
    "pythia": ["3.2", "4.5"],
}
HELPERS = {"gpt2": ["1.4", "2.3", "2.5", "2.6", "6.3", "9.3", "11.0"], "pythia": ["0.1", "1.5", "2.7", "5.7"]}
_NOUNS = str.split("apple river window garden pencil mountain candle doctor engine forest guitar island jacket kitchen")


def _claims(model):
    return {"circuit": HELPERS[model] + HEADS[model], "variables": {"open_bracket": at_end(HEADS[model])}}


def either_kind(session, seed=0, *, model):
    return {"dataset": {"name": "brackets", "task": "bracket", "seed": seed}, "predict": EITHER_KIND, **_claims(model)}


def single_answer(session, seed=0, *, model):
    """Every row's answer is the same, and its counterfactual is one token shorter, since it lacks the parenthesis."""
    draw, rows = random.Random(seed), {}
    while len(rows) < 512:
        one, other = draw.sample(_NOUNS, 2)
        start = draw.choice([f"We compared the {one} with the {other}", f"The {one} is larger than the {other}"])
        end = f"{draw.choice(['as in', 'shown in'])} {draw.choice(['figure', 'table'])} {draw.randint(2, 9)}"
        rows[start, end] = {"prompt": f"{start} ({end}", "corrupt": f"{start} {end}", "answer": ")", "wrong": "."}
    dataset = {"name": "parentheses", "rows": list(rows.values()), "candidates": True, "mend": False}
    return {"dataset": dataset, "predict": SINGLE_ANSWER, **_claims(model)}
