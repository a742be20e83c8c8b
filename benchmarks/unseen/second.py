"""Six more behaviors of small language models, for a second blind test of the automatic scientist.

Rows have the format that `unseen.behavior` describes. Each `expected` account was written before any model was run on
its rows. The word lists, sentences and accounts are model-written. Rows are seeded, so every call returns the same
ones.
"""

from __future__ import annotations

import random

from unseen.behavior import DISTILGPT2, PYTHIA, Behavior, Row, items, sample
from unseen.first import OPENERS, PEOPLE


def _loop_variables() -> list[Row]:
    """Build Python loops that stop where the body first needs the loop variable."""
    names = items("item, row, node, word, key, entry, value, line, name, path, token, user, task, record, point, job")
    sources = items("data, results, queue, batch, self.cache, load(), sorted(pool), pending, inputs, reversed(stack)")
    uses = items("print(, out.append(, seen.add(, process(, total += len(, yield str(, check(, f.write(")
    values = items("0, None, [], {}, 1, False")

    def draw(rng: random.Random) -> Row:
        answer, wrong = rng.sample(names, 2)
        setup = f"{wrong} = {rng.choice(values)}"
        loop = f"for {answer} in {rng.choice(sources)}:"
        return {"prompt": f"{setup}\n{loop}\n    {rng.choice(uses)}", "answer": answer, "wrong": wrong}

    return sample(11, draw)


def _list_categories() -> list[Row]:
    """Build lists of three members of a category, with a lead-in that does not give the category away."""
    categories = [
        items("red, blue, green, yellow, purple, pink, white"),
        items("cows, pigs, sheep, goats, horses, chickens, ducks"),
        items("gold, silver, copper, iron, zinc, nickel, tin"),
        items("wheat, rice, corn, barley, oats, beans, potatoes"),
        items("soccer, tennis, golf, baseball, hockey, basketball"),
        items("physics, chemistry, biology, history, mathematics, economics"),
        items("piano, guitar, violin, drums, trumpet, bass"),
        items("anger, fear, joy, sadness, shame, guilt"),
    ]
    leads = items("talked about, wrote about, listed, mentioned, asked about, read a book on, kept notes on")

    def draw(rng: random.Random) -> Row:
        members, others = rng.sample(categories, 2)
        *listed, answer = rng.sample(members, 4)
        prompt = f"The {rng.choice(PEOPLE)} {rng.choice(leads)} {', '.join(listed)},"
        return {"prompt": prompt, "answer": f" {answer}", "wrong": f" {rng.choice(others)}"}

    return sample(12, draw)


def _article_sounds() -> list[Row]:
    """Build sentences that end in 'a' or 'an', with two near synonyms of which one begins with a vowel."""
    pairs = items(
        "enormous huge, old new, unusual strange, excellent great, expensive cheap, awful terrible, easy simple, "
        "important significant, elegant beautiful, ordinary normal, extra second, interesting curious"
    )
    verbs = items("found, described, wanted, had chosen, asked for, was given, came up with, talked about, needed")

    def draw(rng: random.Random) -> Row:
        vowel, consonant = rng.choice(pairs).split()
        article, answer, wrong = rng.choice([("an", vowel, consonant), ("a", consonant, vowel)])
        prompt = f"{rng.choice(OPENERS)}, the {rng.choice(PEOPLE)} {rng.choice(verbs)} {article}"
        return {"prompt": prompt, "answer": f" {answer}", "wrong": f" {wrong}"}

    return sample(13, draw)


def _negative_polarity() -> list[Row]:
    """Build clauses with or without a negation, which stop before an indefinite object."""
    negative = items("did not, could not, would not, didn't, couldn't, would never, could hardly")
    positive = items("did, would, will, had to, would always, decided to, would often")
    verbs = items("find, see, buy, bring, hear, notice, say, eat, learn, remember, offer, write")

    def draw(rng: random.Random) -> Row:
        auxiliaries, answer, wrong = rng.choice(
            [(negative, " anything", " something"), (positive, " something", " anything")]
        )
        prompt = f"{rng.choice(OPENERS)}, the {rng.choice(PEOPLE)} {rng.choice(auxiliaries)} {rng.choice(verbs)}"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(14, draw)


def _opposites() -> list[Row]:
    """Build contrasts that give one adjective and stop before its opposite."""
    pairs = items(
        "good bad, hot cold, large small, high low, rich poor, young old, long short, strong weak, fast slow, "
        "positive negative, public private, wet dry, hard soft, male female, true false, black white"
    )
    frames = items(
        "asked whether it was {} or, did not care if they were {} or, could not tell if it was {} or, "
        "said they were neither {} nor, compared the {} with the, sorted them into {} and, wrote about both {} and"
    )

    def draw(rng: random.Random) -> Row:
        pair, other = rng.sample(pairs, 2)
        cue, answer = rng.sample(pair.split(), 2)
        prompt = f"The {rng.choice(PEOPLE)} {rng.choice(frames).format(cue)}"
        return {"prompt": prompt, "answer": f" {answer}", "wrong": f" {rng.choice(other.split())}"}

    return sample(15, draw)


def _narrative_tense() -> list[Row]:
    """Build short narratives in the past or the present, which stop before the next verb."""
    firsts = items(
        "opens/opened the door, enters/entered the room, leaves/left the house, finds/found the letter, "
        "crosses/crossed the street, reaches/reached the gate, hears/heard a noise, drops/dropped the bag"
    )
    seconds = items(
        "waits/waited a moment, sits/sat on the bench, stands/stood by the wall, stares/stared at the floor, "
        "walks/walked to the window, thinks/thought for a while"
    )
    links = items("Then he, Then she, Finally he, Suddenly she, After that he, At last she")
    lasts = items("turns/turned, looks/looked, says/said, takes/took, goes/went, sees/saw, starts/started")

    def inflect(phrase: str, tense: int) -> str:
        forms, *rest = phrase.split()
        return " ".join([forms.split("/")[tense], *rest])

    def draw(rng: random.Random) -> Row:
        tense, last = rng.randrange(2), rng.choice(lasts)
        story = f"{inflect(rng.choice(firsts), tense)} and {inflect(rng.choice(seconds), tense)}"
        prompt = f"The {rng.choice(PEOPLE)} {story}. {rng.choice(links)}"
        return {"prompt": prompt, "answer": f" {inflect(last, tense)}", "wrong": f" {inflect(last, 1 - tense)}"}

    return sample(16, draw)


BLIND: tuple[Behavior, ...] = (
    Behavior(
        name="loop-variable",
        model=PYTHIA,
        about="In the body of a Python loop, the model prefers the loop variable to another variable in scope.",
        expected="The name between 'for' and 'in' decides: the model copies it into the open call, whatever the name, "
        "the collection and the function. The name assigned before the loop matters little.",
        rows=_loop_variables,
    ),
    Behavior(
        name="list-category",
        model=DISTILGPT2,
        about="The model continues a list with a new member of the same category rather than with one of another.",
        expected="The category that the three listed words share decides, and each of them gives evidence for it: "
        "colors give a color, metals a metal, and so on, whatever their order and the lead-in.",
        rows=_list_categories,
    ),
    Behavior(
        name="article-sound",
        model=PYTHIA,
        about="After 'a' or 'an', the model prefers an adjective whose first sound fits the article.",
        expected="The last word alone decides: 'an' raises words that begin with a vowel and 'a' words that begin "
        "with a consonant, whatever they mean and whatever came before.",
        rows=_article_sounds,
    ),
    Behavior(
        name="negative-polarity",
        model=PYTHIA,
        about="The model prefers 'anything' as the object of a negated verb and 'something' otherwise.",
        expected="A negative word before the verb decides: 'not', \"n't\", 'never' or 'hardly' gives 'anything', and "
        "without one the answer is 'something', whatever the subject and the verb.",
        rows=_negative_polarity,
    ),
    Behavior(
        name="opposite-adjective",
        model=PYTHIA,
        about="In a contrast, the model prefers the opposite of the first adjective to an unrelated adjective.",
        expected="The adjective before the conjunction decides, by a memorized pairing that works in both directions, "
        "such as 'hot' with 'cold'. The frame only signals that a contrast is due.",
        rows=_opposites,
    ),
    Behavior(
        name="narrative-tense",
        model=DISTILGPT2,
        about="The model keeps a story's tense, past or present, in the verb of the next sentence.",
        expected="The tense of the first sentence's two verbs decides, and both give evidence: past verbs give a past "
        "form and present verbs a present form, whatever the verbs mean and whichever words open the next sentence.",
        rows=_narrative_tense,
    ),
)
