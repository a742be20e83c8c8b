"""Six more behaviors of small language models, for a third blind test of the automatic scientist.

Rows have the format that `unseen.behavior` describes. Each `expected` account was written before any model was run on
its rows. The word lists, sentences and accounts are model-written. Rows are seeded, so every call returns the same
ones.
"""

from __future__ import annotations

import random

from unseen.behavior import DISTILGPT2, PYTHIA, Behavior, Row, items, sample
from unseen.first import OPENERS, PEOPLE


def _fronted_clauses() -> list[Row]:
    """Build complete clauses that open with either a subordinating conjunction or an adverb."""
    conjunctions = items("When, If, Although, Because, After, Before, As soon as, While, Since")
    adverbs = items("Then, Yesterday, Later, Finally, Soon, Eventually, And then, Last week, Today")
    events = items(
        "opened the door, sold the house, read the letter, left the room, paid the bill, lost the key, "
        "finished the job, signed the contract, missed the train, answered the phone, found the money, won the prize"
    )
    leads = items("It was late., Nobody spoke., The rain had stopped., It had been a long day., The town was quiet.")

    def draw(rng: random.Random) -> Row:
        starts, answer, wrong = rng.choice([(conjunctions, ",", "."), (adverbs, ".", ",")])
        prompt = f"{rng.choice(leads)} {rng.choice(starts)} the {rng.choice(PEOPLE)} {rng.choice(events)}"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(22, draw)


def _fixed_phrases() -> list[Row]:
    """Build sentences that stop inside a fixed phrase, whose last given word is shared with other phrases."""
    families = [
        items("as a matter of fact, from a different point of view, for a long period of time, in a state of shock"),
        items("at the same time, in exactly the same way, one and the same person"),
        items("on the other hand, in other words, among other things"),
        items("for the first time, in the first place, at first glance"),
        items("more or less, sooner or later, whether or not, one way or another"),
    ]
    links = items("said that, added that, wrote that, explained that, agreed but, nodded and, knew that, felt that")

    def draw(rng: random.Random) -> Row:
        phrase, other = rng.sample(rng.choice(families), 2)
        start, answer = phrase.rsplit(" ", 1)
        prompt = f"The {rng.choice(PEOPLE)} {rng.choice(links)}, {start}"
        return {"prompt": prompt, "answer": f" {answer}", "wrong": f" {other.split()[-1]}"}

    return sample(23, draw)


def _block_indentation() -> list[Row]:
    """Build Python functions that stop after a line which either opens a block or does not."""
    functions = items("run, update, load, check, parse, build, handle, merge, render, save")
    names = items("data, items, text, rows, value, config, args, nodes, result, path")
    headers = items("if {}:, if not {}:, for x in {}:, while {}:, with open({}) as f:, if len({}) > 1:")
    statements = items("x = {}, n = len({}), f = open({}), x = {}[1:], ok = not {}, y = {} + 1")
    shallow, deep = " " * 4, " " * 8

    def draw(rng: random.Random) -> Row:
        lines, answer, wrong = rng.choice([(headers, deep, shallow), (statements, shallow, deep)])
        name = rng.choice(names)
        prompt = f"def {rng.choice(functions)}({name}):\n    {rng.choice(lines).format(name)}\n"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(24, draw)


def _verb_objects() -> list[Row]:
    """Build clauses that stop before the object of a verb which takes only one kind of thing."""
    kinds = [
        ("drank, sipped, poured, spilled", "water, wine, beer, coffee"),
        ("ate, cooked, chewed, baked", "bread, meat, chicken, cake"),
        ("wore, buttoned, unzipped, ironed", "shirt, jacket, coat, dress"),
        ("drove, parked, steered, crashed", "car, truck, van, bus"),
        ("read, wrote, published, edited", "book, letter, article, story"),
        ("sang, hummed, whistled, composed", "song, tune, melody, anthem"),
    ]
    determiners = items("the, his, her, that, their")

    def draw(rng: random.Random) -> Row:
        (verbs, objects), (_, others) = rng.sample(kinds, 2)
        subject = f"{rng.choice(OPENERS)}, the {rng.choice(PEOPLE)}"
        prompt = f"{subject} {rng.choice(items(verbs))} {rng.choice(determiners)}"
        answer, wrong = rng.choice(items(objects)), rng.choice(items(others))
        return {"prompt": prompt, "answer": f" {answer}", "wrong": f" {wrong}"}

    return sample(25, draw)


def _counted_nouns() -> list[Row]:
    """Build noun phrases that stop after a quantity word and an adjective."""
    singular = items("one, a single, another, each, every, just one")
    plural = items("two, three, several, many, a few, a dozen")
    verbs = items("saw, painted, counted, described, photographed, inspected, remembered, visited")
    adjectives = items("small, large, new, white, beautiful, tiny, strange, wooden")
    nouns = items("house, boat, room, table, door, bridge, building, chair, wall, tower")

    def draw(rng: random.Random) -> Row:
        noun = rng.choice(nouns)
        quantities, answer, wrong = rng.choice([(singular, noun, f"{noun}s"), (plural, f"{noun}s", noun)])
        subject = f"{rng.choice(OPENERS)}, the {rng.choice(PEOPLE)}"
        prompt = f"{subject} {rng.choice(verbs)} {rng.choice(quantities)} {rng.choice(adjectives)}"
        return {"prompt": prompt, "answer": f" {answer}", "wrong": f" {wrong}"}

    return sample(26, draw)


def _import_aliases() -> list[Row]:
    """Build Python imports that stop before the module's customary alias."""
    aliases = items(
        "numpy np, pandas pd, tensorflow tf, torch.nn nn, torch.nn.functional F, "
        "datetime dt, scipy.sparse sp, multiprocessing mp, xml.etree.ElementTree ET, sqlalchemy sa"
    )
    modules = items("os, sys, re, json, math, time, random, logging, argparse, csv, glob, copy")

    def draw(rng: random.Random) -> Row:
        (module, answer), (_, wrong) = (pair.split() for pair in rng.sample(aliases, 2))
        earlier = "".join(f"import {name}\n" for name in rng.sample(modules, rng.randint(1, 3)))
        return {"prompt": f"{earlier}import {module} as", "answer": f" {answer}", "wrong": f" {wrong}"}

    return sample(28, draw)


BLIND: tuple[Behavior, ...] = (
    Behavior(
        name="fronted-clause-comma",
        model=DISTILGPT2,
        about="The model ends an opening subordinate clause with a comma and a main clause with a period.",
        expected="The words that open the last sentence decide: a subordinating conjunction such as 'When' or 'If' "
        "means that a main clause is still due and gives ',', and an adverb gives '.', whatever the clause says.",
        rows=_fronted_clauses,
    ),
    Behavior(
        name="fixed-phrase",
        model=PYTHIA,
        about="The model completes a fixed phrase with its own last word rather than with that of a similar phrase.",
        expected="The last word and the one to three words before it decide together, as a memorized sequence: 'on "
        "the other' gives 'hand' but 'in other' gives 'words'. The last word alone is not enough, and the words "
        "before the phrase matter little.",
        rows=_fixed_phrases,
    ),
    Behavior(
        name="block-indentation",
        model=PYTHIA,
        about="In a Python function, the model indents further after a block header and not after a plain statement.",
        expected="The token before the last line break decides: a closing colon gives deeper indentation, and any "
        "other ending gives the same depth. The keyword adds little, and the names do not matter.",
        rows=_block_indentation,
    ),
    Behavior(
        name="verb-object-fit",
        model=DISTILGPT2,
        about="After a verb and a determiner, the model prefers an object of the kind that the verb takes.",
        expected="The verb's meaning decides, and it raises a whole class of nouns: drinks after 'sipped', vehicles "
        "after 'parked', and so on. The opener, the subject and the determiner matter little.",
        rows=_verb_objects,
    ),
    Behavior(
        name="counted-noun-number",
        model=PYTHIA,
        about="After a quantity word and an adjective, the model prefers the noun form that fits the quantity.",
        expected="The quantity word before the adjective decides: 'one', 'single', 'another', 'each' or 'every' "
        "gives a singular and a larger quantity a plural, whatever the adjective and the noun.",
        rows=_counted_nouns,
    ),
    Behavior(
        name="import-alias",
        model=PYTHIA,
        about="In a Python import, the model prefers the module's customary alias to that of another module.",
        expected="The module's name before 'as' decides, by a memorized pairing such as 'numpy' with 'np'. The "
        "earlier imports matter little.",
        rows=_import_aliases,
    ),
)
