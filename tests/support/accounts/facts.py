"""A fact is looked up by its subject and its relation, which the model keeps apart (Merullo et al. 2023)."""

_FACTS = """\
France Paris French, Germany Berlin German, Italy Rome Italian, Spain Madrid Spanish, Russia Moscow Russian,
Japan Tokyo Japanese, China Beijing Chinese, Greece Athens Greek, Poland Warsaw Polish, Sweden Stockholm Swedish,
Norway Oslo Norwegian, Hungary Budapest Hungarian, Denmark Copenhagen Danish, Finland Helsinki Finnish,
Portugal Lisbon Portuguese, Thailand Bangkok Thai, Austria Vienna German, Iraq Baghdad Arabic, Syria Damascus Arabic,
Israel Jerusalem Hebrew, Egypt Cairo Arabic, Chile Santiago Spanish, Peru Lima Spanish, Cuba Havana Spanish"""
FACTS = [dict(zip(("name", "capital", "language"), fact.split(), strict=True)) for fact in _FACTS.split(",")]
PROGRAM = """\
def last_of(tokens):
    return max(at for at, token in enumerate(tokens) if token == " of" and tokens[at - 1] in (" capital", " language"))

def subject(tokens, prompt):
    return tokens[last_of(tokens) + 1]

def relation(tokens, prompt):
    return tokens[last_of(tokens) - 1]

def predict(tokens, prompt):
    return lookup("facts", subject(tokens, prompt))[relation(tokens, prompt)]
"""
MOVERS = ["8.11", "9.8", "10.0", "10.7", "10.10", "11.10"]
CIRCUIT = ["0.1", "0.3", "0.4", "0.5", *MOVERS, "9.6", "11.2"]
_EXAMPLES = ("Egypt", "Peru", "Austria", "Iraq", "Cuba", "Israel", "Syria", "Chile")


def dataset(seed=0):
    prompt = "The {0} of {{example.name}} is {{example.{0}}}. The {0} of {{country}} is"
    return {
        "name": "facts",
        "templates": [
            {"prompt": prompt.format(relation), "answer": f" {{land1.{relation}}}", "wrong": f" {{land2.{relation}}}"}
            for relation in ("capital", "language")
        ],
        "slots": {"example": [fact for fact in FACTS if fact["name"] in _EXAMPLES], "land": FACTS[:16]},
        "fill": {"country": "land1.name"},
        "corruptions": {"other_country": {"country": "land2.name"}},
        "seed": seed,
    }


def account(session, seed=0):
    session.run("table", dataset(seed), at=-2, by=-4, name="facts")
    sites = [f"resid{layer}@end" for layer in (7, 8, 9)]
    found = session.run("alignment", dataset(seed), predict=PROGRAM, step="relation", sites=sites, name="relation")
    variables = {"subject": [f"{head}@end" for head in MOVERS], "relation": [found["summary"]["site"]]}
    return {"dataset": dataset(seed), "predict": PROGRAM, "circuit": CIRCUIT, "variables": variables}
