"""The first round of the blind test: six behaviors for the built-in scientist, and two for a language model."""

from __future__ import annotations

import random

from unseen.behavior import DISTILGPT2, GPT2, PYTHIA, Behavior, Row, items, sample

PEOPLE = items(
    "teacher, farmer, doctor, driver, student, lawyer, nurse, pilot, artist, manager, soldier, writer, singer, coach, "
    "engineer, waiter, judge, neighbor, officer, scientist, captain, mayor, chef, reporter"
)
OPENERS = items(
    "In the end, As usual, Of course, Last year, At first, Apparently, By all accounts, To be fair, Even so, "
    "That winter, In any case, Back then"
)


def _correlatives() -> list[Row]:
    pairs = [("either", " or", " and"), ("neither", " nor", " or"), ("both", " and", " or")]
    verbs = items("wanted, bought, ordered, brought, needed, liked, sold, mentioned, found, used, chose, packed")
    things = items(
        "coffee, tea, bread, rice, cheese, milk, wine, soup, paint, paper, blanket, camera, map, ladder, lamp, "
        "jacket, radio, rope, soap, sugar, butter, hammer, bicycle, newspaper"
    )

    def draw(rng: random.Random) -> Row:
        first, answer, wrong = rng.choice(pairs)
        subject = f"{rng.choice(OPENERS)}, the {rng.choice(PEOPLE)}"
        prompt = f"{subject} {rng.choice(verbs)} {first} the {rng.choice(things)}"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(1, draw)


def _ordinal_suffixes() -> list[Row]:
    subjects = items(
        "The club, The school, The city, The museum, The company, The church, The library, The band, The festival, "
        "The union, The hospital, The magazine, The orchestra, The college, The charity, The village"
    )
    leads = items(
        "is celebrating its, will celebrate its, recently celebrated its, held a party for its, is preparing for its, "
        "threw a gala to mark its, will soon hold its, is proud to announce its"
    )

    def draw(rng: random.Random) -> Row:
        last = rng.choice([1, 2, 3, rng.randint(4, 9)])
        number = 10 * rng.randint(2, 9) + last
        answer = {1: "st", 2: "nd", 3: "rd"}.get(last, "th")
        return {"prompt": f"{rng.choice(subjects)} {rng.choice(leads)} {number}", "answer": answer}

    return sample(2, draw)


def _adjective_prepositions() -> list[Row]:
    adjectives = {
        " of": items("fond, capable, aware, afraid, ashamed, devoid, wary, unaware"),
        " to": items("accustomed, allergic, opposed, prone, devoted, addicted, similar, loyal"),
        " with": items("familiar, obsessed, acquainted, satisfied, unfamiliar, dissatisfied"),
        " on": items("dependent, reliant, focused, intent"),
        " in": items("interested, involved, immersed, engaged"),
        " for": items("responsible, eligible, famous, notorious"),
    }
    links = items("was, had become, seemed, was not, was quite, was clearly, had always been, was no longer")

    def draw(rng: random.Random) -> Row:
        answer = rng.choice(list(adjectives))
        subject = f"{rng.choice(OPENERS)}, the {rng.choice(PEOPLE)}"
        return {"prompt": f"{subject} {rng.choice(links)} {rng.choice(adjectives[answer])}", "answer": answer}

    return sample(3, draw)


def _language_of_context() -> list[Row]:
    # The word for "and", then subjects, verbs and objects.
    languages = {
        " et": (
            "Mon frère, Le professeur, Notre voisin, La jeune femme, Ma mère, Le médecin, Son ami, La fille",
            "a acheté, cherche, apporte, a trouvé, regarde, veut",
            "un livre, une table, du pain, une voiture, des fleurs, une lampe, du fromage, un journal",
        ),
        " und": (
            "Mein Bruder, Der Lehrer, Unser Nachbar, Die junge Frau, Meine Mutter, Der Arzt, Sein Freund, Das Kind",
            "kauft, sucht, bringt, findet, sieht, braucht",
            "ein Buch, einen Tisch, das Brot, ein Auto, die Blumen, eine Lampe, den Käse, eine Zeitung",
        ),
        " y": (
            "Mi hermano, El profesor, Nuestro vecino, La mujer joven, Mi madre, El médico, Su amigo, La niña",
            "compró, busca, trae, encontró, mira, quiere",
            "un libro, una mesa, el pan, un coche, las flores, una lámpara, el queso, un periódico",
        ),
        " e": (
            "Mio fratello, Il professore, Il nostro vicino, La giovane donna, Mia madre, Il medico, Il suo amico",
            "ha comprato, cerca, porta, ha trovato, guarda, vuole",
            "un libro, un tavolo, il pane, una macchina, dei fiori, una lampada, il formaggio, un giornale",
        ),
    }

    def draw(rng: random.Random) -> Row:
        answer, wrong = rng.sample(list(languages), 2)
        prompt = " ".join(rng.choice(items(part)) for part in languages[answer])
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(4, draw)


def _auxiliary_verb_forms() -> list[Row]:
    verbs = items(
        "take taken, give given, write written, eat eaten, see seen, speak spoken, choose chosen, forget forgotten, "
        "break broken, steal stolen, drive driven, know known, go gone, begin begun, throw thrown, wear worn, "
        "draw drawn, fly flown, grow grown, hide hidden, fall fallen, sing sung"
    )
    perfects = items("has, had, must have, could have, would have")
    modals = items("will, would, could, should, might, must")
    adverbs = items("never, also, probably, certainly, always, simply, finally, often")

    def draw(rng: random.Random) -> Row:
        base, participle = rng.choice(verbs).split()
        if rng.random() < 0.5:
            auxiliary, answer, wrong = rng.choice(perfects), participle, base
        else:
            auxiliary, answer, wrong = rng.choice(modals), base, participle
        prompt = f"{rng.choice(OPENERS)}, the {rng.choice(PEOPLE)} {auxiliary} {rng.choice(adverbs)}"
        return {"prompt": prompt, "answer": f" {answer}", "wrong": f" {wrong}"}

    return sample(5, draw)


def _review_sentiment() -> list[Row]:
    topics = items("movie, book, hotel, restaurant, show, album, game, concert, course, tour, play, exhibition")
    aspects = items("beginning, ending, atmosphere, quality, music, design, presentation, overall experience")
    praise = items("wonderful, excellent, beautiful, delightful, superb, charming, fantastic, lovely, brilliant")
    blame = items("lousy, boring, horrible, dreadful, disgusting, dull, annoying, ugly, pathetic")
    closers = ["Overall, it was", "In short, it was", "I thought it was", "The whole thing was just"]
    verdicts = [(" terrific", " terrible"), (" amazing", " awful")]

    def draw(rng: random.Random) -> Row:
        good, bad = rng.choice(verdicts)
        words, answer, wrong = (praise, good, bad) if rng.random() < 0.5 else (blame, bad, good)
        first, second = rng.sample(words, 2)
        review = f"The {rng.choice(topics)} was {first} and the {rng.choice(aspects)} was {second}."
        return {"prompt": f"{review} {rng.choice(closers)}", "answer": answer, "wrong": wrong}

    return sample(6, draw)


def _question_marks() -> list[Row]:
    auxiliaries = items("will, can, should, could, would, did")
    actions = items(
        "open the shop, finish the report, visit the museum, bring the keys, call the office, fix the roof, "
        "sell the house, join the team, read the letter, pay the bill, clean the kitchen, take the train, "
        "sign the contract, leave the city, cook the dinner, watch the game"
    )
    times = items("today, tonight, this week, on Monday, this year, in the morning, after lunch, again")

    def draw(rng: random.Random) -> Row:
        auxiliary, person = rng.choice(auxiliaries), rng.choice(["you", "we", "they", "he", "she", "I"])
        lead = f"The {rng.choice(PEOPLE)} looked up."
        rest = f"{rng.choice(actions)} {rng.choice(times)}"
        if rng.random() < 0.5:
            return {"prompt": f"{lead} {auxiliary.capitalize()} {person} {rest}", "answer": "?", "wrong": "."}
        return {"prompt": f"{lead} {person.capitalize()} {auxiliary} {rest}", "answer": ".", "wrong": "?"}

    return sample(7, draw)


def _units_of_measure() -> list[Row]:
    frames = {
        " pounds": items("lifted a box that weighed, caught a fish weighing, carried a bag that weighs"),
        " minutes": items("waited at the station for, gave a talk that lasted, baked the bread for"),
        " miles": items("drove north for a distance of, lived far away at a distance of, walked down the road"),
        " degrees": items("said the temperature was, set the thermostat to, heated the water to"),
    }
    hedges = items("about, nearly, almost, roughly, around, at least")

    def draw(rng: random.Random) -> Row:
        answer, wrong = rng.sample(list(frames), 2)
        prompt = f"The {rng.choice(PEOPLE)} {rng.choice(frames[answer])} {rng.choice(hedges)} {rng.randint(12, 95)}"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(8, draw)


BLIND: tuple[Behavior, ...] = (
    Behavior(
        name="correlative-conjunctions",
        model=PYTHIA,
        about="After 'either', 'neither' or 'both' and a noun phrase, the model gives the matching conjunction.",
        expected="The word before the noun phrase decides: 'either' gives 'or', 'neither' gives 'nor' and 'both' "
        "gives 'and', whatever the subject, verb and noun.",
        rows=_correlatives,
    ),
    Behavior(
        name="ordinal-suffix",
        model=GPT2,
        about="After a two-digit number used as an ordinal, the model gives its suffix.",
        expected="The number's last digit decides: 1 gives 'st', 2 'nd', 3 'rd' and any other 'th'. The words before "
        "it only signal that an ordinal is due.",
        rows=_ordinal_suffixes,
    ),
    Behavior(
        name="adjective-preposition",
        model=DISTILGPT2,
        about="After a predicative adjective, the model gives the preposition that the adjective takes.",
        expected="The last word alone decides, by a memorized pairing such as 'fond of', 'prone to' or 'reliant on'.",
        rows=_adjective_prepositions,
    ),
    Behavior(
        name="language-of-context",
        model=PYTHIA,
        about="After a French, German, Spanish or Italian clause, the model prefers that language's word for 'and'.",
        expected="The clause's language decides, and all of its words give evidence for it: French gives 'et', German "
        "'und', Spanish 'y' and Italian 'e', whatever the clause means.",
        rows=_language_of_context,
    ),
    Behavior(
        name="auxiliary-verb-form",
        model=PYTHIA,
        about="After an auxiliary and an adverb, the model prefers the verb form that the auxiliary requires.",
        expected="The nearest auxiliary, just before the adverb, decides: a form of 'have' calls for a past "
        "participle and a bare modal for the base form.",
        rows=_auxiliary_verb_forms,
    ),
    Behavior(
        name="review-sentiment",
        model=GPT2,
        about="The model sums up a short review with a verdict of the same sentiment.",
        expected="The polarity of the two adjectives decides: praise gives a positive verdict and blame a negative "
        "one, whatever is being reviewed.",
        rows=_review_sentiment,
    ),
)

FOR_A_MODEL: tuple[Behavior, ...] = (
    Behavior(
        name="question-mark",
        model=PYTHIA,
        about="The model ends a yes/no question with a question mark and a statement with a period.",
        expected="The start of the last sentence decides: an auxiliary before the subject gives '?', and the subject "
        "before the auxiliary gives '.'.",
        rows=_question_marks,
    ),
    Behavior(
        name="unit-of-measure",
        model=PYTHIA,
        about="After a number, the model prefers the unit that fits the quantity being described.",
        expected="The words that name the kind of quantity decide: weight gives 'pounds', duration 'minutes', "
        "distance 'miles' and temperature 'degrees'. The number and the subject matter little.",
        rows=_units_of_measure,
    ),
)
