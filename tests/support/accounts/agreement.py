"""A verb agrees with its subject across a distractor. Number is found on regular nouns, and tried on irregular ones."""

from support.planted import at_end

REGULAR = str.split("author farmer pilot teacher officer manager singer driver doctor lawyer student")
REGULAR += ["soldier", "player", "dancer", "worker", "nurse", "judge", "senator", "customer"]
IRREGULAR = {
    **{"child": "children", "man": "men", "woman": "women", "person": "people", "mouse": "mice", "tooth": "teeth"},
    **{"foot": "feet", "gentleman": "gentlemen", "policeman": "policemen", "businessman": "businessmen"},
    **{"bus": "buses", "boss": "bosses", "class": "classes", "witness": "witnesses", "virus": "viruses"},
    **{"glass": "glasses", "dress": "dresses", "lens": "lenses"},
}
SUBJECT = '''\
DETERMINERS = "the a an this these those my his her their our".split()
LINKS = "near behind beside with of in on at by for from to about under over inside outside between around like".split()
CLAUSES = "who that which whose whom where".split()

def word(token):
    return token.strip().lower()

def is_content(token):
    return word(token).isalpha() and word(token) not in DETERMINERS + LINKS + CLAUSES + ["and", "or"]

def subject(tokens, prompt):
    """The last word of the noun phrase after the last determiner that opens a clause of its own."""
    found, is_inside = None, False
    for at, token in enumerate(tokens[:-1]):
        if token.strip() in ("", ".", ":", "!", "?", "think", "said", "how"):
            is_inside = False
        elif found is not None and word(token) in LINKS + CLAUSES + [",", "(", "and"] and tokens[at + 1] != " The":
            is_inside = True
        elif word(token) in DETERMINERS and is_content(tokens[at + 1]):
            if token.strip() == "The" or not (is_inside or (at and word(tokens[at - 1]) in LINKS)):
                found, is_inside = at + 1, False
        if found == at and is_content(tokens[at + 1]) and not tokens[at + 1].endswith(("ed", "ing", "ly")):
            found += 1
    return found

'''
_VERB = """
def predict(tokens, prompt):
    return " are" if number(tokens, prompt) == "plural" else " is"
"""
BY_LABEL = "def number(tokens, prompt):\n    return label(tokens, prompt)\n" + _VERB
BY_LOOKUP = f"""{SUBJECT}def number(tokens, prompt):
    return lookup("number", tokens[subject(tokens, prompt)])
{_VERB}"""
BY_SPELLING = f"""{SUBJECT}def number(tokens, prompt):
    return "plural" if tokens[subject(tokens, prompt)].endswith("s") else "singular"
{_VERB}"""
MOVERS = {"gpt2": ["6.0", "7.4", "8.5", "10.5", "10.9", "11.10"], "pythia": ["4.0", "5.4", "5.5"]}
RELAYS = {"gpt2": ["3.7", "4.3", "4.11", "5.2"], "pythia": ["2.1", "2.3", "3.4"]}


def dataset(name, plurals, seed=0, **options):
    nouns = [{"word": one, "other": many, "verb": "is", "not": "are", "number": "singular"} for one, many in plurals]
    nouns += [{"word": many, "other": one, "verb": "are", "not": "is", "number": "plural"} for one, many in plurals]
    distractors = [noun + ending for noun in ("car", "tree", "building", "guard", "window") for ending in ("", "s")]
    return {
        "name": name,
        "templates": [{"prompt": "The {noun.word} {preposition} the {distractor}", "label": "{noun.number}"}],
        "slots": {"noun": nouns, "preposition": ["near", "behind", "beside", "with"], "distractor": distractors},
        "answer": " {noun.verb}",
        "wrong": " {noun.not}",
        "corruptions": {"other_number": {"noun.word": "noun.other"}},
        "candidates": True,
        "seed": seed,
        **options,
    }


def regular(seed=0):
    return dataset("regular", [(noun, noun + "s") for noun in REGULAR], seed, count=256)


def find_number(session, seed=0):
    """Return the subspaces of number at the subject, in the last two layers from which attention reads it."""
    sites = []
    for layer, name in ((2, "early_number"), (3, "number")):
        params = {"predict": BY_LABEL, "step": "number", "sites": [f"resid{layer}@noun"], "name": name}
        sites.append(session.run("alignment", regular(seed), **params)["summary"]["site"].replace("@noun", "@subject"))
    return sites


def at_heads(session, seed=0, *, model):
    """The built-in task's rows, half of whose subjects are irregular or end in s."""
    find_number(session, seed)
    return {
        "dataset": {"name": "nouns", "task": "agreement", "seed": seed},
        "predict": BY_LOOKUP,
        "circuit": RELAYS[model] + MOVERS[model],
        "variables": {"number": at_end(MOVERS[model])},
    }


def in_subspace(session, seed=0):
    sites = find_number(session, seed)
    held_out = dataset("irregular", IRREGULAR.items(), seed, holdout=1)
    return {"dataset": held_out, "predict": BY_LOOKUP, "circuit": sites, "variables": {"number": sites}}
