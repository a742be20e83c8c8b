"""Six more behaviors of small language models, for a fifth blind test of the automatic scientist.

Rows have the format that `unseen.behavior` describes. Each `expected` account was written before any model was run on
its rows. The word lists, sentences and accounts are model-written. Rows are seeded, so every call returns the same
ones.
"""

from __future__ import annotations

import random

from unseen.behavior import DISTILGPT2, PYTHIA, Behavior, Row, items, sample

SETTINGS = items("In the end, Even so, Of course, By then, After all, As it happened, To be fair, In any case")
NEIGHBORS = items("manager, neighbor, driver, owner, captain, visitor, mayor, clerk, landlord, stranger")


def _gaps() -> list[Row]:
    """Build embedded clauses, opened by 'what' or 'that', that stop after a transitive verb."""
    knowers = items("we, they, I, she, he, everyone")
    attitudes = items("knew, learned, remembered, discovered, forgot, understood")
    verbs = items("bought, taken, stolen, built, found, brought, made, ordered, hidden, broken")

    def draw(rng: random.Random) -> Row:
        link, answer, wrong = rng.choice([("what", ".", " the"), ("that", " the", ".")])
        clause = f"{link} the {rng.choice(NEIGHBORS)} had {rng.choice(verbs)}"
        prompt = f"{rng.choice(SETTINGS)}, {rng.choice(knowers)} {rng.choice(attitudes)} {clause}"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(51, draw)


def _assignment_spacing() -> list[Row]:
    """Build assignments, with or without spaces around the equals sign, that stop after a new name."""
    names = items("width, height, count, size, depth, limit, offset, speed, level, total, rate, score, step, port")

    def draw(rng: random.Random) -> Row:
        answer, wrong = rng.sample([" =", "="], 2)
        sign = " = " if answer == " =" else "="
        *earlier, last = rng.sample(names, 4)
        lines = "".join(f"{name}{sign}{rng.randint(1, 99)}\n" for name in earlier)
        return {"prompt": f"{lines}{last}", "answer": answer, "wrong": wrong}

    return sample(52, draw)


def _periods() -> list[Row]:
    """Build sentences that stop after a period, which ends either a title or the sentence."""
    verbs = items("spoke to, wrote to, waited for, argued with, sat beside, worked for, talked about, called")
    titles = items("Mr, Mrs, Ms, Dr, Prof, Sen, Gov, Rev")
    objects = items("them, us, everyone, him, her, friends, police, strangers")
    names = items("Smith, Johnson, Brown, Miller, Davis, Wilson")
    starters = items("The, He, It, But, They, She")

    def draw(rng: random.Random) -> Row:
        name, starter = f" {rng.choice(names)}", f" {rng.choice(starters)}"
        words, answer, wrong = rng.choice([(titles, name, starter), (objects, starter, name)])
        prompt = f"{rng.choice(SETTINGS)}, the {rng.choice(NEIGHBORS)} {rng.choice(verbs)} {rng.choice(words)}."
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(53, draw)


def _workplaces() -> list[Row]:
    """Build sentences about a worker that stop before the place where the worker goes."""
    workers = {
        "hospital": items("nurse, surgeon, doctor, paramedic"),
        "school": items("teacher, principal, tutor, pupil"),
        "church": items("priest, pastor, bishop, preacher"),
        "restaurant": items("chef, waiter, waitress, cook"),
        "court": items("judge, lawyer, prosecutor, attorney"),
        "farm": items("farmer, shepherd, rancher, grower"),
    }
    times = items("On Monday, The next morning, Last week, After lunch, That evening, Early on Friday")
    errands = items("woke up, got dressed, said goodbye, grabbed a coat, made a call, left home")
    motions = items("went back to, drove to, returned to, walked to, hurried to")

    def draw(rng: random.Random) -> Row:
        answer, wrong = rng.sample(list(workers), 2)
        worker = rng.choice(workers[answer])
        prompt = f"{rng.choice(times)}, the {worker} {rng.choice(errands)} and {rng.choice(motions)} the"
        return {"prompt": prompt, "answer": f" {answer}", "wrong": f" {wrong}"}

    return sample(54, draw)


def _sql_clauses() -> list[Row]:
    """Build SQL statements that stop after the table's name."""
    leads = ['query = "', 'sql = "', 'cursor.execute("', 'db.query("', 'String sql = "', "mysql> "]
    statements = {"UPDATE": " SET", "DELETE FROM": " WHERE", "INSERT INTO": " VALUES", "ALTER TABLE": " ADD"}
    prefixes = ["", "app_", "old_", "shop_", "test_"]
    tables = items("users, orders, products, customers, posts, accounts, items, events, books, messages, jobs, files")

    def draw(rng: random.Random) -> Row:
        command, other = rng.sample(list(statements), 2)
        prompt = f"{rng.choice(leads)}{command} {rng.choice(prefixes)}{rng.choice(tables)}"
        return {"prompt": prompt, "answer": statements[command], "wrong": statements[other]}

    return sample(57, draw)


def _voice() -> list[Row]:
    """Build clauses, passive or perfect, that stop after the participle."""
    passives = items("was, is, got, had been, has been")
    perfects = items("had, has, would have, may have, must have")
    adverbs = items("also, already, often, never, once, repeatedly, recently")
    verbs = items("attacked, criticized, praised, hired, followed, contacted, interviewed, rescued, sued, replaced")

    def draw(rng: random.Random) -> Row:
        auxiliaries, answer, wrong = rng.choice([(passives, " by", " the"), (perfects, " the", " by")])
        predicate = f"{rng.choice(auxiliaries)} {rng.choice(adverbs)} {rng.choice(verbs)}"
        prompt = f"{rng.choice(SETTINGS)}, the {rng.choice(NEIGHBORS)} {predicate}"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(56, draw)


BLIND: tuple[Behavior, ...] = (
    Behavior(
        name="filler-gap",
        model=DISTILGPT2,
        about="After a transitive verb, the model prefers to end the sentence only if the object has been fronted.",
        expected="The word that opens the embedded clause, four words before the verb, decides: 'what' already stands "
        "for the object and gives a period, and 'that' leaves the object to come and gives 'the'. The last verb "
        "shifts the margin, and the opener and the two subjects matter little.",
        rows=_gaps,
    ),
    Behavior(
        name="assignment-spacing",
        model=PYTHIA,
        about="After a new variable's name, the model spaces the equals sign as the earlier lines do.",
        expected="The equals signs of the three earlier lines decide, and each gives evidence: spaced ones give ' =' "
        "and unspaced ones give '='. The names and the values of the numbers matter little.",
        rows=_assignment_spacing,
    ),
    Behavior(
        name="abbreviation-period",
        model=DISTILGPT2,
        about="After a period, the model prefers a name if the period ends a title, and a new sentence otherwise.",
        expected="The word just before the period decides: an abbreviated title, such as 'Mr' or 'Gov', gives a "
        "name, and an ordinary word ends the sentence and gives a word that opens the next. The opener, the subject "
        "and the verb matter little.",
        rows=_periods,
    ),
    Behavior(
        name="occupation-workplace",
        model=DISTILGPT2,
        about="The model sends a worker to the place that goes with the occupation rather than to another workplace.",
        expected="The subject noun, early in the sentence, decides by its field of work: medicine gives 'hospital', "
        "teaching 'school', religion 'church', cooking and serving 'restaurant', law 'court' and agriculture 'farm'. "
        "The time, the first action and the verb of motion matter little.",
        rows=_workplaces,
    ),
    Behavior(
        name="sql-clause",
        model=PYTHIA,
        about="After a table's name, the model prefers the SQL keyword that continues this kind of statement.",
        expected="The command before the table's name decides: 'UPDATE' gives 'SET', 'DELETE FROM' gives 'WHERE', "
        "'INSERT INTO' gives 'VALUES' and 'ALTER TABLE' gives 'ADD'. The code around the statement and the table's "
        "name matter little.",
        rows=_sql_clauses,
    ),
    Behavior(
        name="passive-agent",
        model=PYTHIA,
        about="After a participle, the model prefers 'by' in a passive clause and an object in an active one.",
        expected="The auxiliary just before the adverb decides: a form of 'be' or 'get' makes the clause passive and "
        "gives 'by', and a form of 'have' makes it active and gives 'the'. In 'had been' and 'has been', 'been' "
        "wins. The participle shifts the margin, and the opener, the subject and the adverb matter little.",
        rows=_voice,
    ),
)
