"""A span of years must end after it starts (Hanna et al. 2023). Heads bring the start, and MLPs make "later" of it."""

import random

import transformers

from support.ioi import MODEL
from support.planted import at_end

EVENTS = str.split("war siege voyage famine reign dispute truce project dynasty expedition rivalry marriage")
FETCHERS = ["5.1", "5.5", "6.1", "6.9", "7.10", "8.8", "8.11", "9.1"]
LATE_MLPS = ["mlp8", "mlp9", "mlp10", "mlp11"]
CIRCUIT = ["0.1", "0.3", "0.5", "mlp0", "mlp1", "mlp2", "mlp3", *FETCHERS, *LATE_MLPS]
PROGRAM = """\
def start_year(tokens, prompt):
    after_verb = tokens[tokens.index(" lasted") : -1]
    return int(next(token for token in after_verb if token.isdigit() and len(token) == 2))

def later_years(tokens, prompt):
    return [f"{year:02d}" for year in range(start_year(tokens, prompt) + 1, 100)]

def predict(tokens, prompt):
    return later_years(tokens, prompt)
"""
ONE_STEP = PROGRAM.replace("def later_years(tokens, prompt)", "def predict(tokens, prompt)").rpartition(
    "\ndef predict"
)[0]
PUBLISHED = ["5.5", "6.9", "7.10", "8.11", "9.1"]
VARIABLES = {
    "start_year": [f"{head}@end" for head in FETCHERS],
    "later_years": [f"{mlp}@end" for mlp in LATE_MLPS],
}


def dataset(seed=0, count=256):
    """Any later year is right, and the corrupt span starts in 01. A year that is one token is left out."""
    tokenize, draw, rows = transformers.AutoTokenizer.from_pretrained(MODEL).tokenize, random.Random(seed), {}
    while len(rows) < count:
        event, century, year = draw.choice(EVENTS), draw.randint(11, 17), draw.randint(2, 98)
        if all(tokenize(f" {century}{each:02d}")[1:] == [f"{each:02d}"] for each in (year, 1)):
            prompt, corrupt = (
                f"The {event} lasted from the year {century}{each:02d} to the year {century}" for each in (year, 1)
            )
            years = [f"{each:02d}" for each in range(100)]
            rows[prompt] = {
                "prompt": prompt,
                "corrupt": corrupt,
                "answer": years[year + 1 :],
                "wrong": years[: year + 1],
            }
    return {"name": "years", "rows": list(rows.values())}


def start_year_alone(session, seed=0):
    return account(session, seed) | {"predict": ONE_STEP, "variables": {"start_year": at_end(PUBLISHED)}}


def account(session, seed=0):
    return {"dataset": dataset(seed), "predict": PROGRAM, "circuit": CIRCUIT, "variables": VARIABLES}
