"""A verb agrees with its subject across a distractor. Number is found on regular nouns, and tried on irregular ones."""

REGULAR = str.split("author farmer pilot teacher officer manager singer driver doctor lawyer student")
REGULAR += ["soldier", "player", "dancer", "worker", "nurse", "judge", "senator", "customer"]
IRREGULAR = {
    **{"child": "children", "man": "men", "woman": "women", "person": "people", "mouse": "mice", "tooth": "teeth"},
    **{"foot": "feet", "gentleman": "gentlemen", "policeman": "policemen", "businessman": "businessmen"},
    **{"bus": "buses", "boss": "bosses", "class": "classes", "witness": "witnesses", "virus": "viruses"},
    **{"glass": "glasses", "dress": "dresses", "lens": "lenses"},
}
_SUBJECT = """\
PREPOSITIONS = [" near", " behind", " beside", " with"]

def subject(tokens, prompt):
    return next(at for at, token in enumerate(tokens) if token in PREPOSITIONS) - 1

"""
_VERB = """
def predict(tokens, prompt):
    return " are" if number(tokens, prompt) == "plural" else " is"
"""
BY_LABEL = "def number(tokens, prompt):\n    return label(tokens, prompt)\n" + _VERB
BY_LOOKUP = f"""{_SUBJECT}def number(tokens, prompt):
    return lookup("number", tokens[subject(tokens, prompt)])
{_VERB}"""
BY_SPELLING = f"""{_SUBJECT}def number(tokens, prompt):
    return "plural" if tokens[subject(tokens, prompt)].endswith("s") else "singular"
{_VERB}"""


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


def account(session, seed=0):
    sites = find_number(session, seed)
    held_out = dataset("irregular", IRREGULAR.items(), seed, holdout=1)
    return {"dataset": held_out, "predict": BY_LOOKUP, "circuit": sites, "variables": {"number": sites}}
