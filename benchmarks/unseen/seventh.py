"""Twelve more behaviors of small language models, for a seventh blind test of the automatic scientist.

Rows have the format that `unseen.behavior` describes. Each `expected` account was written before any model was run on
its rows. The word lists, sentences and accounts are model-written. Rows are seeded, so every call returns the same
ones.
"""

from __future__ import annotations

import random

from unseen.behavior import DISTILGPT2, PYTHIA, Behavior, Row, items, sample

NAMES = items("John, Mary, David, Sarah, Peter, Anna, Paul, Laura, Mark, Alice, Tom, Kate, James, Emma, Bob, Jane")


def _clause_types() -> list[Row]:
    """Build varied sentences that stop after a verb of asking or of asserting."""
    openings = items(
        "After the second power cut the tenants, My aunt read the letter twice and, Nobody answered the door so we, "
        "When the results came back her doctor, Several people at the back of the hall, On the long drive home I, "
        "The bridge was still closed and the drivers, A woman who had waited since dawn, Years later his daughter, "
        "Looking at the muddy tracks the farmer, In a note to investors the bank, It was getting dark and Tom, "
        "Although the tests had passed the engineers, Both lawyers stood up and, Over dinner one of the guests, "
        "The author of the earlier study, As soon as the train stopped a passenger, Even the youngest students, "
        "She put down her coffee and, With two minutes left the coach, Critics of the new tax, "
        "The shop had changed hands and its customers, Before signing anything the buyer, "
        "He counted the coins again and, At the end of a very long week our landlord, Those who knew the family"
    )
    adverbs = ["", "", " openly", " quietly", " again", " then", " also"]
    asking = items("wondered, asked, inquired, questioned, debated, wanted to know, began to wonder, kept asking")
    asserting = items("insisted, claimed, realized, concluded, announced, pointed out, began to believe, kept saying")

    def draw(rng: random.Random) -> Row:
        verbs, answer, wrong = rng.choice([(asking, " whether", " that"), (asserting, " that", " whether")])
        prompt = f"{rng.choice(openings)}{rng.choice(adverbs)} {rng.choice(verbs)}"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(81, draw)


def _conditionals() -> list[Row]:
    """Build varied conditional sentences, real or unreal, that stop before the modal of the main clause."""
    conditions = items(
        "the rain stops/had stopped before noon, anyone asks/had asked about the money, "
        "the council approves/had approved the plan, my brother calls/had called from the station, "
        "prices keep/had kept rising at this rate, the old bridge is/were closed to traffic, "
        "nobody finds/had found the key, there is/were enough room in the car, the test comes/had come back negative, "
        "your flight is/had been delayed, the baby wakes/had woken up again, this story is/were true, "
        "the other side refuses/had refused to talk, something goes/had gone wrong with the engine, "
        "the shop is/were still open, our team wins/had won on Saturday, the judge agrees/had agreed to hear the case, "
        "the river rises/had risen any higher, it is/were too cold to swim, the package arrives/had arrived on time"
    )
    leads = ["If", "But if", "So if", "And if", "Now, if", "However, if"]
    subjects = items("we, they, you, she, he, it, there, the whole town, the company, things")

    def draw(rng: random.Random) -> Row:
        before, after = rng.choice(conditions).split("/")
        *subject, present = before.split()
        words = after.split()
        length = 2 if words[0] == "had" else 1
        forms = [([present], " will", " would"), (words[:length], " would", " will")]
        verb, answer, wrong = rng.choice(forms)
        clause = " ".join([*subject, *verb, *words[length:]])
        return {"prompt": f"{rng.choice(leads)} {clause}, {rng.choice(subjects)}", "answer": answer, "wrong": wrong}

    return sample(82, draw)


def _scenes() -> list[Row]:
    """Build short passages whose clauses describe one scene, and that stop before the person in charge of it."""
    scenes = {
        " doctor": items(
            "her fever had not gone down, the wound was still bleeding, a nurse changed the bandage, "
            "the pills did nothing for the pain, his cough kept getting worse, the blood tests came back, "
            "an ambulance pulled up outside, the rash had spread overnight"
        ),
        " judge": items(
            "the jury filed back in, a witness changed her testimony, both lawyers objected at once, "
            "the defendant pleaded not guilty, new evidence had been filed, bail was still undecided, "
            "the prosecution rested its case, the trial had run for weeks"
        ),
        " coach": items(
            "the team was down by ten points, our goalkeeper missed practice, fans booed from the stands, "
            "two players sat on the bench, the playoffs were a week away, the locker room fell silent, "
            "we had lost three games, the quarterback fumbled again"
        ),
        " teacher": items(
            "the homework was due today, half the class failed the quiz, pupils opened their textbooks, "
            "the school bell rang, someone had wiped the blackboard, the math lesson ran late, "
            "our essays were not yet graded, children sat at their desks"
        ),
        " pilot": items(
            "the plane began to shake, one wing was covered in ice, fog hid the runway, "
            "the flight was an hour late, we were losing altitude, an alarm rang in the cockpit, "
            "the landing gear was stuck, the jet circled the airport"
        ),
    }
    joins = ["{}, {}, and {}.", "{} and {}, while {}.", "{}; {}, and {}.", "{}, and {} as {}."]
    endings = items("Everyone watched the, Then the, At last the, We asked the, Finally the, So the")

    def draw(rng: random.Random) -> Row:
        answer, wrong = rng.sample(list(scenes), 2)
        text = rng.choice(joins).format(*rng.sample(scenes[answer], 3))
        return {"prompt": f"{text[0].upper()}{text[1:]} {rng.choice(endings)}", "answer": answer, "wrong": wrong}

    return sample(83, draw)


def _majorities() -> list[Row]:
    """Build shuffled records of two outcomes, of which one is about seven times as frequent as the other."""
    labels = items("Results, Log, Record, Outcomes, Data")
    pairs = items("red/blue, yes/no, left/right, true/false, win/loss, up/down, cat/dog, pass/fail")

    def draw(rng: random.Random) -> Row:
        common, rare = rng.sample(rng.choice(pairs).split("/"), 2)
        words = [common] * rng.randint(17, 19) + [rare] * rng.randint(2, 3)
        rng.shuffle(words)
        return {"prompt": f"{rng.choice(labels)}: {' '.join(words)}", "answer": f" {common}", "wrong": f" {rare}"}

    return sample(84, draw)


def _magnitudes() -> list[Row]:
    """Build unordered lists of numbers from one range, and compare a new number in the range with one outside it."""
    labels = items("Scores, Values, Readings, Weights, Counts, Samples")
    ranges = [range(21, 40), range(61, 80), range(121, 140)]

    def draw(rng: random.Random) -> Row:
        inside, outside = rng.sample(ranges, 2)
        answer, wrong = inside[9], outside[9]
        numbers = rng.sample([number for number in inside if number != answer], 7)
        prompt = f"{rng.choice(labels)}: {', '.join(map(str, numbers))},"
        return {"prompt": prompt, "answer": f" {answer}", "wrong": f" {wrong}"}

    return sample(85, draw)


def _attributes() -> list[Row]:
    """Build the start of an HTML element that stops before the name of its second attribute."""
    parents = items("div, li, p, td, span, section")
    classes = items("main, item, left, header, logo, content, small, active, top, footer")
    attributes = {"a": " href", "img": " src", "input": " type", "form": " action"}

    def draw(rng: random.Random) -> Row:
        tag, other = rng.sample(list(attributes), 2)
        outer, inner = rng.sample(classes, 2)
        prompt = f'<{rng.choice(parents)} class="{outer}"><{tag} class="{inner}"'
        return {"prompt": prompt, "answer": attributes[tag], "wrong": attributes[other]}

    return sample(89, draw)


def _sports() -> list[Row]:
    """Build sentences about a team that stop before the name of its sport."""
    teams = {
        " baseball": items("New York Yankees, Boston Red Sox, Chicago Cubs, Los Angeles Dodgers, New York Mets"),
        " basketball": items("Los Angeles Lakers, Boston Celtics, Chicago Bulls, New York Knicks, Houston Rockets"),
        " football": items("Dallas Cowboys, Green Bay Packers, Chicago Bears, New York Jets, Denver Broncos"),
        " hockey": items("Boston Bruins, Toronto Maple Leafs, Chicago Blackhawks, Detroit Red Wings, Edmonton Oilers"),
    }
    frames = [
        "{} joined the {} and became a professional",
        "{} is a fan of the {} and loves to watch",
        "{} signed with the {} after years of playing",
        "{} writes about the {} and other news from the world of",
    ]

    def draw(rng: random.Random) -> Row:
        answer, wrong = rng.sample(list(teams), 2)
        prompt = rng.choice(frames).format(rng.choice(NAMES), rng.choice(teams[answer]))
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(90, draw)


def _separators() -> list[Row]:
    """Build two rows of a table that stop after a field of the second row."""
    things = items("apple, chair, paper, glass, stone, water, table, bread, metal, wood")
    colors = items("red, green, blue, black, white, brown")

    def draw(rng: random.Random) -> Row:
        answer, wrong = rng.sample([",", ";", "|", "\t"], 2)
        header = answer.join([rng.choice(items("name, item, type, label")), "color", "count"])
        first, second = rng.sample(things, 2)
        record = answer.join([first, rng.choice(colors), str(rng.randint(1, 50))])
        return {"prompt": f"{header}\n{record}\n{second}", "answer": answer, "wrong": wrong}

    return sample(94, draw)


def _states() -> list[Row]:
    """Build sentences that stop after a city of the United States and a comma."""
    cities = {
        " Texas": items("Houston, Dallas, Austin, San Antonio, El Paso"),
        " California": items("Los Angeles, San Diego, Sacramento, Oakland, San Jose"),
        " Florida": items("Miami, Orlando, Tampa, Jacksonville, Fort Lauderdale"),
        " Ohio": items("Cleveland, Cincinnati, Columbus, Dayton, Toledo"),
        " Michigan": items("Detroit, Ann Arbor, Grand Rapids, Lansing, Flint"),
    }
    links = items("was born in, lives in, opened a store in, moved to, went to college in")

    def draw(rng: random.Random) -> Row:
        answer, wrong = rng.sample(list(cities), 2)
        prompt = f"{rng.choice(NAMES)} {rng.choice(links)} {rng.choice(cities[answer])},"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(95, draw)


def _branches() -> list[Row]:
    """Build a JavaScript block, opened by `try` or by `if`, that stops after its closing brace."""
    names = items("value, result, data, item, count, text, config, row")
    functions = items("load, parse, read, fetch, convert, compute, lookup")
    arguments = items("path, key, name, line, url, x")

    def draw(rng: random.Random) -> Row:
        name, argument = rng.choice(names), rng.choice(arguments)
        header, answer, wrong = rng.choice([("try", " catch", " else"), (f"if ({argument})", " else", " catch")])
        body = [f"{name} = {rng.choice(functions)}({argument});", *rng.choice([[], [f"return {name};"]])]
        prompt = f"{header} {{\n" + "".join(f"  {line}\n" for line in body) + "}"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(86, draw)


def _numerals() -> list[Row]:
    """Build contract clauses that spell out a number and stop before its repetition in digits."""
    words = items("two, three, four, five, six, seven, eight, nine, ten, twelve, fifteen, twenty, thirty, sixty")
    values = dict(zip(words, [*range(2, 11), 12, 15, 20, 30, 60], strict=True))
    parties = items("tenant, buyer, seller, contractor, employee, applicant, borrower")
    duties = items("shall reply within, must give notice of, shall pay within, may keep up to, shall provide at least")

    def draw(rng: random.Random) -> Row:
        word, other = rng.sample(words, 2)
        prompt = f"The {rng.choice(parties)} {rng.choice(duties)} {word} ("
        return {"prompt": prompt, "answer": str(values[word]), "wrong": str(values[other])}

    return sample(96, draw)


def _domains() -> list[Row]:
    """Build notices about an organization that stop before the last part of its web address."""
    kinds = {
        "edu": items("university, college, law school, medical school"),
        "gov": items("federal agency, state government, Department of Labor, governor's office"),
        "com": items("company, store, hotel, restaurant"),
    }
    leads = items("For more about the, To contact the, For news from the, To find a job at the")
    hosts = items("lakeside, northfield, westbrook, fairview, oakhill, riverton, ashford, belmont, redwood, kingsley")

    def draw(rng: random.Random) -> Row:
        answer, wrong = rng.sample(list(kinds), 2)
        prompt = f"{rng.choice(leads)} {rng.choice(kinds[answer])}, visit www.{rng.choice(hosts)}."
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(97, draw)


BLIND: tuple[Behavior, ...] = (
    Behavior(
        name="clause-type",
        model=PYTHIA,
        about="In varied sentences, the model opens a question after a verb of asking and a statement after others.",
        expected="The last verb decides by the kind of clause that it takes: 'wondered', 'asked' or 'wanted to know' "
        "give 'whether', and 'insisted', 'concluded' or 'pointed out' give 'that'. The opening of the sentence and "
        "the adverb matter little.",
        rows=_clause_types,
    ),
    Behavior(
        name="conditional-mood",
        model=DISTILGPT2,
        about="In varied sentences, the model follows a real condition with 'will' and an unreal one with 'would'.",
        expected="The verb of the if-clause decides, wherever it stands: a present form gives 'will', and 'were' or "
        "'had' with a participle gives 'would'. The subject of the main clause shifts the margin, and the other words "
        "matter little.",
        rows=_conditionals,
    ),
    Behavior(
        name="scene-authority",
        model=DISTILGPT2,
        about="After three varied clauses about one scene, the model names the person in charge of such a scene.",
        expected="The content words of all three clauses add evidence for a topic, and no single one is needed: "
        "illness gives 'doctor', a trial 'judge', a game 'coach', a lesson 'teacher' and a flight 'pilot'. The order "
        "of the clauses, the conjunctions and the closing words matter little.",
        rows=_scenes,
    ),
    Behavior(
        name="majority-outcome",
        model=PYTHIA,
        about="After a shuffled record of two outcomes, the model prefers the one that has been more frequent.",
        expected="Every entry adds evidence for its own word, so the word with the larger count wins and no single "
        "entry decides. Recent entries weigh somewhat more. The label matters little.",
        rows=_majorities,
    ),
    Behavior(
        name="number-range",
        model=PYTHIA,
        about="The model continues an unordered list of numbers with a new number of about the same size.",
        expected="All seven numbers add evidence by their size, and no single one is needed: numbers near 30, 70 or "
        "130 give that number, which is never in the list and so is not copied. The last numbers weigh somewhat more. "
        "The label matters little.",
        rows=_magnitudes,
    ),
    Behavior(
        name="tag-attribute",
        model=PYTHIA,
        about="The model gives an HTML element the attribute that its tag needs.",
        expected="The name of the open tag, a few tokens back, decides: 'a' gives 'href', 'img' gives 'src', 'input' "
        "gives 'type' and 'form' gives 'action'. The parent element and the classes matter little.",
        rows=_attributes,
    ),
    Behavior(
        name="team-sport",
        model=DISTILGPT2,
        about="The model recalls which sport a team plays.",
        expected="The team's nickname decides: 'Yankees' gives 'baseball', 'Lakers' 'basketball', 'Packers' "
        "'football' and 'Bruins' 'hockey'. The city adds little, since several sports share it. The closing words "
        "shift the margin, and the person matters little.",
        rows=_sports,
    ),
    Behavior(
        name="field-separator",
        model=PYTHIA,
        about="The model separates the fields of a table's row with the sign that the earlier rows use.",
        expected="The four separators of the earlier rows each give evidence, and the model copies their sign: a "
        "comma, a semicolon, a bar or a tab. The words and the number matter little.",
        rows=_separators,
    ),
    Behavior(
        name="city-state",
        model=DISTILGPT2,
        about="The model recalls the state that a city of the United States is in.",
        expected="The city before the comma decides: 'Houston' gives 'Texas', 'Miami' gives 'Florida', and so on. The "
        "person and the verb matter little.",
        rows=_states,
    ),
    Behavior(
        name="block-continuation",
        model=PYTHIA,
        about="The model continues a JavaScript block with the clause that belongs to the keyword that opened it.",
        expected="The keyword on the first line decides: 'try' gives 'catch', and 'if' gives 'else'. The names and "
        "the length of the body matter little.",
        rows=_branches,
    ),
    Behavior(
        name="number-in-digits",
        model=PYTHIA,
        about="The model repeats a spelled-out number in digits, as contracts do.",
        expected="The number word before the parenthesis decides, and the model maps it to the digits of the same "
        "value: 'five' gives '5', and 'thirty' gives '30'. The party and the duty matter little.",
        rows=_numerals,
    ),
    Behavior(
        name="web-domain",
        model=DISTILGPT2,
        about="The model ends a web address with the domain that suits the kind of organization.",
        expected="The noun for the organization decides: a school gives 'edu', a public office 'gov' and a business "
        "'com'. The host name shifts the margin, and the opening words matter little.",
        rows=_domains,
    ),
)
