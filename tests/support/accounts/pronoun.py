"""In pythia-70m, a question tag takes he or she from the subject's name."""

from support.planted import at_end

NAME = '''\
def name(tokens, prompt):
    """The first capitalized word after the one that opens the sentence."""
    start = max(at for at, token in enumerate(tokens) if token.strip().lower() in ("so", "well"))
    return next(at for at in range(start + 1, len(tokens)) if tokens[at][1:2].isupper())

'''
_PRONOUN = '\ndef predict(tokens, prompt):\n    return " she" if gender(tokens, prompt) == "female" else " he"\n'
BY_LABEL = "def gender(tokens, prompt):\n    return label(tokens, prompt)\n" + _PRONOUN
BY_LOOKUP = NAME + 'def gender(tokens, prompt):\n    return lookup("gender", tokens[name(tokens, prompt)])\n' + _PRONOUN
MOVERS = ["2.3", "3.2", "3.3", "4.0", "4.5", "5.1"]
CIRCUIT = [*MOVERS, "5.6", "5.7"]
_MEN = str.split("Adam Brian David Eric George Henry James Kevin Mark Paul Peter Robert Scott Tom Daniel Michael")
_WOMEN = str.split("Alice Amy Anna Emily Emma Jane Kate Laura Linda Lisa Mary Nancy Rachel Sarah Susan Helen")


def dataset(seed=0):
    people = [
        {"name": name, "other": other, "pronoun": pronoun, "opposite": opposite, "gender": gender}
        for names, others, pronoun, opposite, gender in (
            (_MEN, _WOMEN, "he", "she", "male"),
            (_WOMEN, _MEN, "she", "he", "female"),
        )
        for name, other in zip(names, others, strict=True)
    ]
    prompts = (
        "So {person.name} is a really {adjective} {role}, isn't",
        "Well, {person.name} was a very {adjective} {role}, wasn't",
    )
    return {
        "name": "tags",
        "templates": [{"prompt": prompt, "label": "{person.gender}"} for prompt in prompts],
        "slots": {
            "person": people,
            "adjective": ["good", "nice", "smart", "great", "kind", "funny"],
            "role": ["friend", "person", "teacher", "student", "writer", "singer"],
        },
        "answer": " {person.pronoun}",
        "wrong": " {person.opposite}",
        "corruptions": {"other_gender": {"person.name": "person.other"}},
        "candidates": True,
        "count": 256,
        "seed": seed,
    }


def find_gender(session, seed):
    params = {"predict": BY_LABEL, "step": "gender", "sites": ["resid2@person"], "name": "gender", "rank": 1}
    return session.run("alignment", dataset(seed), **params)["summary"]["site"].replace("@person", "@name")


def at_heads(session, seed=0):
    find_gender(session, seed)
    return {"dataset": dataset(seed), "predict": BY_LOOKUP, "circuit": CIRCUIT, "variables": {"gender": at_end(MOVERS)}}


def in_subspace(session, seed=0):
    variables = {"gender": [find_gender(session, seed)]}
    return {"dataset": dataset(seed), "predict": BY_LOOKUP, "circuit": CIRCUIT, "variables": variables}


def with_feature(session, seed, site, position):
    """Return a program that reads gender off a direction, at a position that is given as code."""
    name = site.replace("@", "_")
    session.run("direction", dataset(seed), name=name, sites=[site], target="label", positive="female")
    source = f'{NAME}def gender(tokens, prompt):\n    is_high = feature("{name}", {position}) > MIDDLE\n'
    source += '    return "female" if is_high else "male"\n' + _PRONOUN
    found = session.run("program", dataset(seed), predict=source.replace("MIDDLE", "0"))
    ends = found["summary"]["numbers"][f"feature {name}"].values()
    return source.replace("MIDDLE", f"{sum(sum(end.values()) / len(end) for end in ends) / 2:.3f}")


def by_feature(session, seed=0):
    return {
        "dataset": dataset(seed),
        "predict": with_feature(session, seed, "resid2@person", "name(tokens, prompt)"),
        "circuit": CIRCUIT,
        "variables": {"gender": at_end(MOVERS)},
    }
