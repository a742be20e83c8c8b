"""Six more behaviors of small language models, for a fourth blind test of the automatic scientist.

Rows have the format that `unseen.behavior` describes. Each `expected` account was written before any model was run on
its rows. The word lists, sentences and accounts are model-written. Rows are seeded, so every call returns the same
ones.
"""

from __future__ import annotations

import random

from unseen.behavior import DISTILGPT2, PYTHIA, Behavior, Row, items, sample
from unseen.first import OPENERS, PEOPLE


def _possessives() -> list[Row]:
    """Build sentences that stop before a possessive that refers to the subject."""
    persons = items("I my, we our, you your, they their")
    adverbs = items("finally, almost, really, simply, quickly, just, suddenly")
    verbs = items("lost, changed, packed, forgot, finished, raised, closed, washed, did, shook")

    def draw(rng: random.Random) -> Row:
        (subject, answer), (_, wrong) = (pair.split() for pair in rng.sample(persons, 2))
        prompt = f"{rng.choice(OPENERS)}, {subject} {rng.choice(adverbs)} {rng.choice(verbs)}"
        return {"prompt": prompt, "answer": f" {answer}", "wrong": f" {wrong}"}

    return sample(41, draw)


def _relative_pronouns() -> list[Row]:
    """Build sentences that stop before a relative pronoun for a person or a thing."""
    people = items("teacher, doctor, farmer, lawyer, woman, soldier, priest, singer, nurse, student, writer, boy")
    things = items("bridge, report, machine, building, law, project, road, device, letter, system, painting, engine")
    verbs = items("asked about, wrote about, mentioned, described, remembered, looked at, criticized, praised")
    determiners = items("the, a new, an old, a local, another, a famous")

    def draw(rng: random.Random) -> Row:
        nouns, answer, wrong = rng.choice([(people, " who", " which"), (things, " which", " who")])
        subject = rng.choice(items("I, we, they, he, she"))
        prompt = f"{rng.choice(OPENERS)}, {subject} {rng.choice(verbs)} {rng.choice(determiners)} {rng.choice(nouns)},"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(43, draw)


def _method_parameters() -> list[Row]:
    """Build Python definitions, inside or outside a class, that stop before the first parameter."""
    classes = items("Parser, Client, Node, Buffer, Model, Reader, Cache, Table, Worker, Session")
    modules = items("os, sys, re, json, math, time, random, logging, csv, glob")
    verbs = items("get, load, read, parse, check, update, find, write, clean, convert")
    nouns = items("data, text, path, name, value, url")

    def draw(rng: random.Random) -> Row:
        noun = rng.choice(nouns)
        head = f"def {rng.choice(verbs)}_{noun}("
        start = f"import {rng.choice(modules)}\n\n"
        if rng.random() < 0.5:
            return {"prompt": f"{start}class {rng.choice(classes)}:\n    {head}", "answer": "self", "wrong": noun}
        return {"prompt": f"{start}import {rng.choice(modules)}\n\n{head}", "answer": noun, "wrong": "self"}

    return sample(45, draw)


def _date_fields() -> list[Row]:
    """Build phrases with a month and a number that stop after a comma."""
    months = items("January, February, March, April, May, June, July, August, September, October, November, December")
    leads = items("The shop opened, It was published, She arrived, The vote was held, He resigned, The trial began")

    def draw(rng: random.Random) -> Row:
        year = f" {rng.randint(2005, 2018)}"
        word = f" {rng.choice(items('and, but, when, after'))}"
        start = f"{rng.choice(leads)} {rng.choice(items('around, before, by, after'))} {rng.choice(months)}"
        if rng.random() < 0.5:
            return {"prompt": f"{start} {rng.randint(1, 28)},", "answer": year, "wrong": word}
        return {"prompt": f"{start} {rng.randint(1990, 2018)},", "answer": word, "wrong": year}

    return sample(46, draw)


def _letter_case() -> list[Row]:
    """Build clauses, in capitals or in ordinary case, that stop before an article."""
    verbs = items("went to, looked at, waited for, spoke about, walked into, came from, asked for, stood by")

    def draw(rng: random.Random) -> Row:
        prompt = f"{rng.choice(OPENERS)}, the {rng.choice(PEOPLE)} {rng.choice(verbs)}"
        if rng.random() < 0.5:
            return {"prompt": prompt.upper(), "answer": " THE", "wrong": " the"}
        return {"prompt": prompt, "answer": " the", "wrong": " THE"}

    return sample(47, draw)


def _pronoun_case() -> list[Row]:
    """Build clauses that stop before a pronoun that is either an object or the subject of a new clause."""
    objects = items("helped, thanked, followed, visited, pushed, invited, attacked, joined")
    clauses = items("said, thought, hoped, realized, claimed, wished, insisted, admitted")
    pronouns = items("he him, they them, we us, I me")

    def draw(rng: random.Random) -> Row:
        nominative, accusative = rng.choice(pronouns).split()
        verbs, answer, wrong = rng.choice([(objects, accusative, nominative), (clauses, nominative, accusative)])
        prompt = f"{rng.choice(OPENERS)}, the {rng.choice(PEOPLE)} {rng.choice(verbs)}"
        return {"prompt": prompt, "answer": f" {answer}", "wrong": f" {wrong}"}

    return sample(49, draw)


BLIND: tuple[Behavior, ...] = (
    Behavior(
        name="possessive-person",
        model=PYTHIA,
        about="After a verb, the model prefers the possessive that matches the subject in person and number.",
        expected="The subject pronoun, two words before the verb, decides: 'I' gives 'my', 'we' 'our', 'you' 'your' "
        "and 'they' 'their'. The opener, the adverb and the verb matter little to which possessive wins.",
        rows=_possessives,
    ),
    Behavior(
        name="relative-pronoun-animacy",
        model=DISTILGPT2,
        about="After a noun and a comma, the model prefers 'who' for a person and 'which' for a thing.",
        expected="The noun just before the comma decides, by whether it names a person: people give 'who' and things "
        "give 'which'. The subject, the verb and the adjective matter little.",
        rows=_relative_pronouns,
    ),
    Behavior(
        name="method-self",
        model=PYTHIA,
        about="The model opens a Python method's parameters with 'self' and a plain function's with an ordinary name.",
        expected="The context before 'def' decides: a class header and indentation give 'self', and a definition at "
        "the top level gives the noun of the function's name. The class's and modules' names matter little.",
        rows=_method_parameters,
    ),
    Behavior(
        name="date-completeness",
        model=PYTHIA,
        about="After a month, a number and a comma, the model prefers a year only if the date still lacks one.",
        expected="The kind of number before the comma decides: a day of the month calls for a year, and a year ends "
        "the date and gives a linking word. The month and the words before the date matter little.",
        rows=_date_fields,
    ),
    Behavior(
        name="letter-case",
        model=PYTHIA,
        about="The model continues a text in capitals with 'THE' and an ordinary text with 'the'.",
        expected="The case of the earlier words decides, and all of them give evidence, the last word most: capitals "
        "give 'THE' and lower case gives 'the'. What the words mean matters little.",
        rows=_letter_case,
    ),
    Behavior(
        name="pronoun-case",
        model=DISTILGPT2,
        about="After a verb, the model prefers the pronoun case that fits what the verb takes.",
        expected="The last word decides: a verb that takes a clause, such as 'said', gives a subject pronoun, and "
        "one that takes an object, such as 'helped', gives an object pronoun. The earlier words matter little.",
        rows=_pronoun_case,
    ),
)
