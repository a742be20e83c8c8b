"""The next item of a sequence has the last one's kind, and its index plus one (Gould et al. 2023)."""

PROGRAM = """\
SEQUENCES = {
    "digits": [str(number) for number in range(1, 101)],
    "words": "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
    "seventeen eighteen nineteen twenty".split(),
    "months": "January February March April May June July August September October November December".split(),
}

def kind_of(token):
    return next((name for name, items in SEQUENCES.items() if token.strip() in items), None)

def kind(tokens, prompt, position):
    return kind_of(tokens[position])

def index(tokens, prompt, position):
    token = tokens[position]
    return SEQUENCES[kind_of(token)].index(token.strip()) if kind_of(token) else None

def falls(tokens, last):
    items = SEQUENCES[kind_of(tokens[last])]
    run = [items.index(token.strip()) for token in tokens if token.strip() in items][-3:]
    return len(run) == 3 and run[0] > run[1] > run[2]

def predict(tokens, prompt):
    kinds = [kind_of(token) for token in tokens]
    last = max(at for at, each in enumerate(kinds) if each and kinds.count(each) > 1)
    items = SEQUENCES[kind(tokens, prompt, last)]
    return " " + items[(index(tokens, prompt, last) + (-1 if falls(tokens, last) else 1)) % len(items)]
"""
CIRCUIT = ["0.1", "0.5", "1.5", "4.4", "6.1", "7.10", "7.11", "8.8", "8.11", "9.1", "10.2", "10.3", "10.7"]
_SEQUENCES = [
    [str(number) for number in range(1, 12)],
    ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"],
    ["January", "February", "March", "April", "May", "June", "July", "August", "September", "October", "November"],
]
_OPENINGS = str.split("Next Then Now First Also Here Again List Items Order Note Count Series Steps Example Sequence")


def dataset(seed=0):
    runs = [dict(zip(("a", "b", "c", "next"), items[at:], strict=False)) for items in _SEQUENCES for at in range(8)]
    return {
        "name": "sequences",
        "templates": ["{opening}: {first}, {second}, {last},"],
        "slots": {"opening": _OPENINGS, "run": runs},
        "fill": {"first": "run1.a", "second": "run1.b", "last": "run1.c"},
        "answer": " {run1.next}",
        "wrong": " {run2.next}",
        "corruptions": {"other_run": {"first": "run2.a", "second": "run2.b", "last": "run2.c"}},
        "count": 256,
        "seed": seed,
    }


def account(session, seed=0):
    sequences, variables = dataset(seed), {}
    for step in ("index", "kind"):
        sites = ["resid2", "resid4", "resid6"]
        found = session.run("alignment", sequences, predict=PROGRAM, step=step, sites=sites, name=step)
        variables[step] = [found["summary"]["site"]]
    return {"dataset": sequences, "predict": PROGRAM, "circuit": CIRCUIT, "variables": variables}
