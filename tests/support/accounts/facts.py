"""A fact is looked up by its subject and its relation, which the model keeps apart (Merullo et al. 2023)."""

_FACTS = """\
France Paris French, Germany Berlin German, Italy Rome Italian, Spain Madrid Spanish, Russia Moscow Russian,
Japan Tokyo Japanese, China Beijing Chinese, Greece Athens Greek, Poland Warsaw Polish, Sweden Stockholm Swedish,
Norway Oslo Norwegian, Hungary Budapest Hungarian, Denmark Copenhagen Danish, Finland Helsinki Finnish,
Portugal Lisbon Portuguese, Thailand Bangkok Thai, Turkey Ankara Turkish, Ukraine Kiev Ukrainian,
Netherlands Amsterdam Dutch, Holland Amsterdam Dutch, England London English, Britain London English,
Scotland Edinburgh English, Wales Cardiff Welsh, Ireland Dublin Irish, Austria Vienna German, Belgium Brussels French,
Switzerland Bern German, Iceland Reykjavik Icelandic, Romania Bucharest Romanian, Bulgaria Sofia Bulgarian,
Serbia Belgrade Serbian, Croatia Zagreb Croatian, Estonia Tallinn Estonian, Latvia Riga Latvian,
Lithuania Vilnius Lithuanian, Slovakia Bratislava Slovak, Slovenia Ljubljana Slovenian, Belarus Minsk Russian,
Czech Prague Czech, Georgia Tbilisi Georgian, Armenia Yerevan Armenian, Korea Seoul Korean, Vietnam Hanoi Vietnamese,
Indonesia Jakarta Indonesian, Malaysia Kuala Malay, Philippines Manila Filipino, Taiwan Taipei Chinese,
India Delhi Hindi, Pakistan Islamabad Urdu, Afghanistan Kabul Persian, Iran Tehran Persian, Iraq Baghdad Arabic,
Syria Damascus Arabic, Lebanon Beirut Arabic, Jordan Amman Arabic, Israel Jerusalem Hebrew, Egypt Cairo Arabic,
Libya Tripoli Arabic, Tunisia Tunis Arabic, Morocco Rabat Arabic, Algeria Algiers Arabic, Qatar Doha Arabic,
Brazil Brasilia Portuguese, Argentina Buenos Spanish, Chile Santiago Spanish, Peru Lima Spanish,
Colombia Bogota Spanish, Venezuela Caracas Spanish, Cuba Havana Spanish, Mexico Mexico Spanish,
Canada Ottawa English, Australia Canberra English, America Washington English, Kenya Nairobi Swahili,
Nigeria Abuja English, Ethiopia Addis Amharic"""
FACTS = [dict(zip(("name", "capital", "language"), fact.split(), strict=True)) for fact in _FACTS.split(",")]
PROGRAM = f"""\
MEMORISED = { {fact["name"]: {"capital": fact["capital"], "language": fact["language"]} for fact in FACTS}!r}

def subject(tokens, prompt):
    return [token.strip() for token in tokens if token.strip() in MEMORISED][-1]

def relation(tokens, prompt):
    return "capital" if " capital" in tokens else "language"

def predict(tokens, prompt):
    return " " + MEMORISED[subject(tokens, prompt)][relation(tokens, prompt)]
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
    sites = [f"resid{layer}@end" for layer in (7, 8, 9)]
    found = session.run("alignment", dataset(seed), predict=PROGRAM, step="relation", sites=sites, name="relation")
    variables = {"subject": [f"{head}@end" for head in MOVERS], "relation": [found["summary"]["site"]]}
    return {"dataset": dataset(seed), "predict": PROGRAM, "circuit": CIRCUIT, "variables": variables}
