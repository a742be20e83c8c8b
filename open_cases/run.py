"""Two behaviors of GPT-2 that have no published answer to score against. They are reported as they come out.

python run.py --extra test python open_cases/run.py
"""

import json
import random
import shutil
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "benchmarks"))

from archive import keep  # noqa: E402
from run_blind import WORK, glassbox  # noqa: E402

NOUNS = "key cabinet door table book letter picture car road window lamp bag chair map wall bridge"
PLACES = ("to", "near", "behind", "beside")
AN = "apple orange egg onion umbrella elephant airplane engine island owl actor engineer"
A = "banana lemon carrot potato blanket tiger train motor valley crow singer doctor"
NAMES = "Tom Anna Mark Lisa Paul Kate John Emma Eric Jane"


def agreement(draw: random.Random) -> dict:
    """The distractor has either number. The corrupt prompt changes the subject's."""
    (subject, other), is_plural = draw.sample(NOUNS.split(), 2), draw.random() < 0.5
    rest = f" {draw.choice(PLACES)} the {other}{draw.choice(['', 's'])}"
    prompt, corrupt = (f"The {subject}{'s' * own}{rest}" for own in (is_plural, not is_plural))
    answer, wrong = (" are", " is") if is_plural else (" is", " are")
    positions = {"subject": 1, "preposition": 2, "article": 3}
    return {"prompt": prompt, "corrupt": corrupt, "answer": answer, "wrong": wrong, "positions": positions}


def article(draw: random.Random) -> dict:
    """The noun is named but not yet due, so the article must be chosen for a word that is still to come."""
    nouns, name = (
        draw.sample([(draw.choice(AN.split()), " an"), (draw.choice(A.split()), " a")], 2),
        draw.choice(NAMES.split()),
    )
    prompt, corrupt = (f"{name} saw the word {noun} on the card, so {name} drew" for noun, _ in nouns)
    return {"prompt": prompt, "corrupt": corrupt, "answer": nouns[0][1], "wrong": nouns[1][1]}


QUESTIONS = {
    agreement: "How does the verb agree with its subject across a distractor, as in 'The keys to the cabinet are'?",
    article: "Does the model choose between 'a' and 'an' by the noun that is to come?",
}

for row, question in QUESTIONS.items():
    name, draw = row.__name__, random.Random(0)
    rows = {each["prompt"]: each for each in (row(draw) for _ in range(480))}
    (home := WORK / "open").mkdir(parents=True, exist_ok=True)
    (data := home / f"{name}.json").write_text(json.dumps(list(rows.values())))
    shutil.rmtree(home / name, ignore_errors=True)
    outcome = glassbox(
        home, "investigate", "gpt2", question, "--data", str(data), "--candidates", "--name", name, "--json"
    )
    keep(home / name, HERE / name)
    print(name, outcome["verdict"], outcome["mechanism"])
