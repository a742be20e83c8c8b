"""In pythia-70m, a text's language is a vote: each word adds its own lean towards French or German."""

import random

from support.planted import at_end

FRENCH = str.split("toujours aussi très comme avec pour dans mais sont être cette nous vous leur tout fait peut bien")
GERMAN = str.split("nicht ist sich auch mit für auf werden wird sind oder aber nach noch über durch wenn haben")
PROGRAM = '''\
def lean(tokens, prompt, position):
    return lookup("french", tokens[position]) - MIDDLE

def vote(tokens, prompt):
    """The mean of the words' leans, in which later words count more."""
    weights = {at: 0.9 ** (len(tokens) - at) for at in range(2, len(tokens) - 1)}
    return sum(weight * lean(tokens, prompt, at) for at, weight in weights.items()) / sum(weights.values())

def predict(tokens, prompt):
    return {" et": SCALE * vote(tokens, prompt), " und": 0}
'''
HEADS = ["2.5", "2.7", "3.3", "4.0", "4.5", "5.1", "5.2", "5.7"]
_WORDS = 5


def dataset(seed=0):
    """Five words, of which three to five are in one language. The counterfactual swaps the language of each."""
    draw, rows = random.Random(seed), []
    for _ in range(512):
        is_french, majority = draw.random() < 0.5, draw.randint(3, _WORDS)
        votes = draw.sample([is_french] * majority + [not is_french] * (_WORDS - majority), _WORDS)
        pairs = list(zip(draw.sample(GERMAN, _WORDS), draw.sample(FRENCH, _WORDS), strict=True))
        prompt, corrupt = (
            "Words:" + "".join(f" {pair[vote == side]}" for pair, vote in zip(pairs, votes, strict=True)) + ","
            for side in (True, False)
        )
        answer, wrong = (" et", " und") if is_french else (" und", " et")
        rows.append({"prompt": prompt, "corrupt": corrupt, "answer": answer, "wrong": wrong})
    return {"name": "mixed", "rows": rows, "candidates": True}


def account(session, seed=0):
    rows = [
        {"prompt": f"Words: {word}", "label": language}
        for language, words in (("french", FRENCH), ("german", GERMAN))
        for word in words
    ]
    session.run("direction", rows, name="french", sites=["resid2"], target="label", positive="french")
    trial = PROGRAM.replace("MIDDLE", "0").replace("SCALE", "1")
    ends = session.run("program", dataset(seed), predict=trial)["summary"]["numbers"]["lookup french"]
    low, high = (sum(ends[end].values()) / len(ends[end]) for end in ("lowest", "highest"))
    program = PROGRAM.replace("MIDDLE", f"({(low + high) / 2:.3f})").replace("SCALE", f"{12 / (high - low):.3f}")
    return {
        "dataset": dataset(seed),
        "predict": program,
        "circuit": ["0.2", "1.1", *HEADS],
        "variables": {"vote": at_end(HEADS)},
    }


def in_subspace(session, seed=0):
    """Each word's lean lies along one direction, where the strongest of the heads reads it."""
    return account(session, seed) | {"variables": {"lean": ["resid2:french"]}}
