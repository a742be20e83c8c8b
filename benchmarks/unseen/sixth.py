"""Six more behaviors of small language models, for a sixth blind test of the automatic scientist.

Rows have the format that `unseen.behavior` describes. Each `expected` account was written before any model was run on
its rows. The word lists, sentences and accounts are model-written. Rows are seeded, so every call returns the same
ones.
"""

from __future__ import annotations

import random

from unseen.behavior import DISTILGPT2, PYTHIA, Behavior, Row, items, sample

TIMES = items("On Monday, Last week, On Friday, Yesterday, On Sunday, The next day, That day, Two days later")
PEOPLE = items("manager, neighbor, driver, owner, captain, visitor, mayor, clerk, teacher, officer")


def _datives() -> list[Row]:
    """Build clauses with a verb of giving that stop after its first object, a person or a thing."""
    verbs = items("gave, handed, offered, sent, sold, showed")
    recipients = items("boy, girl, woman, man, child, customer, waiter, student, guard, couple")
    things = items("letter, money, keys, package, book, ticket, documents, ring, photo, box")

    def draw(rng: random.Random) -> Row:
        nouns, answer, wrong = rng.choice([(recipients, " a", " to"), (things, " to", " a")])
        prompt = f"{rng.choice(TIMES)}, the {rng.choice(PEOPLE)} {rng.choice(verbs)} the {rng.choice(nouns)}"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(63, draw)


def _spellings() -> list[Row]:
    """Build sentences, in British or American spelling, that stop before another word with two spellings."""
    subjects = items("neighbours/neighbors, organisers/organizers, travellers/travelers, counsellors/counselors")
    verbs = items("criticised/criticized, recognised/recognized, analysed/analyzed, favoured/favored")
    objects = items("plan, report, design, proposal, idea, project")
    endings = {
        "at a meeting in the community": "centre/center",
        "and asked for a change of": "colour/color",
        "and talked about their bad": "behaviour/behavior",
        "and then voted in": "favour/favor",
        "and the high cost of": "labour/labor",
        "and said nothing in its": "defence/defense",
    }

    def draw(rng: random.Random) -> Row:
        side = rng.randrange(2)
        subject, verb = (rng.choice(words).split("/")[side] for words in (subjects, verbs))
        ending = rng.choice(list(endings))
        forms = endings[ending].split("/")
        prompt = f"The {subject} {verb} the {rng.choice(objects)} {ending}"
        return {"prompt": prompt, "answer": f" {forms[side]}", "wrong": f" {forms[1 - side]}"}

    return sample(64, draw)


def _ages() -> list[Row]:
    """Build news sentences that stop after a person's age."""
    sources = items("Police, Officers, Rescuers, Firefighters, Deputies, Paramedics")
    verbs = items("found, rescued, are looking for, helped, have identified, spoke to")

    def draw(rng: random.Random) -> Row:
        ages, answer, wrong = rng.choice([(range(2, 16), " boy", " man"), (range(21, 80), " man", " boy")])
        prompt = f"{rng.choice(sources)} {rng.choice(verbs)} a {rng.choice(ages)}-year-old"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(67, draw)


def _terminators() -> list[Row]:
    """Build the start of a function, in Python or in a language with braces, that stops after a statement."""
    functions = items("update, reset, setup, run, process, init, load, start")
    names = items("count, size, total, index, width, level, offset, result")
    arguments = items("x, n, value, data, item")
    python = ["def {}({}):", "async def {}({}):", "def {}(self, {}):"]
    braces = ["void {}(int {}) {{", "function {}({}) {{", "public void {}(int {}) {{"]

    def draw(rng: random.Random) -> Row:
        headers, answer, wrong = rng.choice([(python, "\n", ";"), (braces, ";", "\n")])
        header = rng.choice(headers).format(rng.choice(functions), rng.choice(arguments))
        prompt = f"{header}\n    {rng.choice(names)} = {rng.randint(0, 20)}"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(69, draw)


def _replies() -> list[Row]:
    """Build questions that stop before the first word of the reply."""
    verbs = items("leave, call, resign, come back, agree, stop, complain, move, pay, wait")
    openers = {"Why did": " Because", "Did": " Yes", "When did": " In"}

    def draw(rng: random.Random) -> Row:
        opener, other = rng.sample(list(openers), 2)
        first, second = rng.choice([("Q:", "A:"), ("Question:", "Answer:")])
        prompt = f"{first} {opener} the {rng.choice(PEOPLE)} {rng.choice(verbs)}?\n{second}"
        return {"prompt": prompt, "answer": openers[opener], "wrong": openers[other]}

    return sample(68, draw)


def _origins() -> list[Row]:
    """Build sentences about a named person that stop before a city."""
    names = {
        " Tokyo": items("Hiroshi Tanaka, Yuki Sato, Kenji Suzuki, Akira Yamamoto, Takeshi Ito"),
        " Moscow": items("Ivan Petrov, Sergei Volkov, Olga Ivanova, Dmitri Sokolov, Boris Popov"),
        " Paris": items("Pierre Dubois, Jacques Moreau, Claude Laurent, Henri Lefebvre, Michel Girard"),
        " Berlin": items("Hans Schmidt, Klaus Weber, Wolfgang Becker, Dieter Hoffmann, Helmut Fischer"),
        " Rome": items("Giovanni Rossi, Marco Bianchi, Luigi Romano, Paolo Ricci, Giuseppe Conti"),
    }
    jobs = items("painter, writer, composer, chemist, photographer, singer")
    links = items("was born in, grew up in, died in, went to school in")

    def draw(rng: random.Random) -> Row:
        answer, wrong = rng.sample(list(names), 2)
        prompt = f"The {rng.choice(jobs)} {rng.choice(names[answer])} {rng.choice(links)}"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(72, draw)


BLIND: tuple[Behavior, ...] = (
    Behavior(
        name="dative-animacy",
        model=DISTILGPT2,
        about="After a verb of giving and one object, the model expects a gift after a person and 'to' after a thing.",
        expected="The last noun decides by whether it is animate: a person is the recipient and gives 'a', which "
        "opens the second object, and a thing is the gift and gives 'to'. The verb shifts the margin, and the time "
        "and the subject matter little.",
        rows=_datives,
    ),
    Behavior(
        name="spelling-dialect",
        model=PYTHIA,
        about="The model spells a word the British or the American way, as other words of the sentence are spelled.",
        expected="Two cues combine. The words at the end select which word comes next, and the spellings of the "
        "subject and the verb, which each give evidence, select its form: British ones give 'centre' or 'colour', "
        "and American ones 'center' or 'color'. The object matters little.",
        rows=_spellings,
    ),
    Behavior(
        name="age-noun",
        model=DISTILGPT2,
        about="After an age, the model prefers 'boy' if the number is small and 'man' if it is large.",
        expected="The number before '-year-old' decides by its size, against a threshold near 18: ages up to 15 give "
        "'boy', and ages from 21 give 'man'. The verb shifts the margin, and the subject matters little.",
        rows=_ages,
    ),
    Behavior(
        name="statement-end",
        model=PYTHIA,
        about="The model ends a statement with a semicolon or a new line, as the function's language requires.",
        expected="The function's header, on the line before, decides by its keyword and its last sign: 'def' and a "
        "colon give a new line, and 'void' or 'function' and a brace give a semicolon. The names and the number "
        "matter little.",
        rows=_terminators,
    ),
    Behavior(
        name="reply-type",
        model=DISTILGPT2,
        about="The model opens a reply with the kind of word that the question asks for.",
        expected="The first word of the question decides: 'Why' gives 'Because', 'When' gives 'In', and a bare 'Did' "
        "gives 'Yes'. The labels, the subject and the verb matter little.",
        rows=_replies,
    ),
    Behavior(
        name="name-origin",
        model=DISTILGPT2,
        about="The model places a person in a city of the country that the name suggests.",
        expected="The given name and the surname decide, and each gives evidence: Japanese names give 'Tokyo', Russian "
        "'Moscow', French 'Paris', German 'Berlin' and Italian 'Rome'. The occupation and the verb matter little.",
        rows=_origins,
    ),
)
