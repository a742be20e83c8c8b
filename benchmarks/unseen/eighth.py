"""Twelve more behaviors of small language models, for an eighth blind test of the automatic scientist.

Rows have the format that `unseen.behavior` describes. Each `expected` account was written before any model was run on
its rows. The word lists, sentences and accounts are model-written. Rows are seeded, so every call returns the same
ones.
"""

from __future__ import annotations

import random

from unseen.behavior import DISTILGPT2, PYTHIA, Behavior, Row, items, sample

NAMES = items("John, Mary, David, Sarah, Peter, Anna, Paul, Laura, Mark, Alice, Tom, Kate, James, Emma, Bob, Jane")
FIELDS = items("name, size, color, title, width, price, status, count, label, owner, level, score, path, index, height")


def _pairs(text: str) -> list[list[str]]:
    """Split a comma-separated list of entries whose parts are separated by slashes."""
    return [item.split("/") for item in items(text)]


def _person(rng: random.Random, male: str, female: str) -> tuple[str, str]:
    """Draw a first name and the word that suits it. Male and female names alternate in NAMES."""
    index = rng.randrange(len(NAMES))
    return NAMES[index], female if index % 2 else male


def _complements() -> list[Row]:
    """Build varied sentences that stop after a verb that takes a gerund or an infinitive."""
    openings = items(
        "After the accident my father, Most of the older workers, For reasons of her own Kate, Last spring the city, "
        "The rent went up again and we, Once the baby was born they, A friend of mine from college, "
        "Despite the warnings the crew, By the end of the war the army, When the money ran out he, "
        "The two sisters talked it over and, According to the report the firm, In her second year she, "
        "Nobody knows why the driver, It was a hard winter and the farmers, Like many people my age I, "
        "The man who lived upstairs, Under its new owner the club, With little to lose the rebels, Some of our readers"
    )
    adverbs = ["", "", " simply", " soon", " finally", " also", " never"]
    gerund = items("avoided, kept on, considered, ended up, tried to avoid, insisted on, succeeded in")
    infinitive = items("decided, refused, hoped, agreed, managed, wanted, promised, failed, chose, planned")

    def draw(rng: random.Random) -> Row:
        verbs, answer, wrong = rng.choice([(gerund, " getting", " to"), (infinitive, " to", " getting")])
        prompt = f"{rng.choice(openings)}{rng.choice(adverbs)} {rng.choice(verbs)}"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(91, draw)


def _trades() -> list[Row]:
    """Build varied accounts of a person, with two signs of the person's trade."""
    trades = {
        " doctor": "treated patients all night, ran a small clinic, studied medicine abroad, knew every disease, "
        "made the rounds at the hospital, prescribed the right drugs, cured a dying child",
        " lawyer": "argued cases in court, defended poor clients, never lost a trial, won over the jury, "
        "filed dozens of lawsuits, studied law at night, questioned each witness",
        " musician": "played the piano daily, toured with a jazz band, recorded three albums, wrote songs for friends, "
        "took up the guitar early, gave concerts in the park, led the orchestra",
        " soldier": "fought in two wars, joined the army young, carried a rifle, was wounded in battle, "
        "served in the infantry, held off the enemy, marched with the regiment",
        " chef": "cooked for hundreds, opened a restaurant, invented new recipes, ran a busy kitchen, "
        "made wonderful sauces, changed the menu weekly, served French dishes",
    }
    endings = [". {} was a very good", ". {} became a famous", ". {} was known as a great", ". {} was a born"]

    def draw(rng: random.Random) -> Row:
        answer, wrong = rng.sample(list(trades), 2)
        first, second = rng.sample(items(trades[answer]), 2)
        name, pronoun = _person(rng, "He", "She")
        prompt = f"{name} {first} and {second}{rng.choice(endings).format(pronoun)}"
        return {"prompt": prompt, "answer": answer, "wrong": wrong}

    return sample(92, draw)


def _anaphors() -> list[Row]:
    """Build varied sentences that stop before a pronoun for one thing or for several."""
    events = items(
        "I took the old {} back to the shop because/lamp/radio/chair/clock, "
        "She picked up the {} and saw that/letter/coin/bottle/shell, "
        "We looked for the {} all day but/key/ticket/ring/map, "
        "She loved the {} even though/house/painting/dress/song, "
        "Inspectors closed the {} because/bridge/road/tunnel/pool, "
        "He could not lift the {} because/bag/stone/crate/barrel, "
        "Critics praised the {} when/book/film/album/play, "
        "Do not touch the {} until/wire/cake/pan/plate, "
        "My uncle kept the {} even though/tool/photo/receipt/magazine, "
        "Engineers tested the {} to see if/engine/pump/sensor/cable, "
        "You can leave the {} outside as long as/plant/bike/table/tent, "
        "The police examined the {} and said that/document/weapon/video/package"
    )
    sizes = ["", "new ", "other ", "small ", "big ", "red "]

    def draw(rng: random.Random) -> Row:
        frame, *nouns = rng.choice(events).split("/")
        suffix, answer, wrong = rng.choice([("", " it", " they"), ("s", " they", " it")])
        size = "" if "old" in frame else rng.choice(sizes)
        return {"prompt": frame.format(size + rng.choice(nouns) + suffix), "answer": answer, "wrong": wrong}

    return sample(93, draw)


def _surnames() -> list[Row]:
    """Build news sentences that give a full name and then stop after a title."""
    surnames = items(
        "Bennett, Walsh, Porter, Hughes, Fisher, Murphy, Reed, Chen, Patel, Garcia, Weber, Foster, Larson, Kaplan, "
        "Brooks, Sullivan, Harper, Nguyen, Rossi, Dunn"
    )
    frames = [
        "The study was led by {} of {}.",
        "{} moved to {} two years ago.",
        "The board has hired {}, a native of {}.",
        "A clinic in {1} is run by {0} and two nurses.",
        "Reporters in {1} spoke to {0} on Friday.",
    ]
    cities = items("Boston, Denver, Toronto, Leeds, Chicago, Dublin, Seattle, Sydney")
    leads = ["", "Last week ", "According to ", "In an interview, "]

    def draw(rng: random.Random) -> Row:
        (first, title), last = _person(rng, "Mr.", "Ms."), rng.choice(surnames)
        sentence = rng.choice(frames).format(f"{first} {last}", rng.choice(cities))
        return {"prompt": f"{sentence} {rng.choice(leads)}{title}", "answer": f" {last}", "wrong": f" {first}"}

    return sample(94, draw)


def _currencies() -> list[Row]:
    """Build sentences that stop after a price paid in a named place."""
    places = _pairs(
        "Japan/yen, Tokyo/yen, Osaka/yen, China/yuan, Beijing/yuan, Shanghai/yuan, Germany/euros, France/euros, "
        "Spain/euros, Italy/euros, Britain/pounds, England/pounds, London/pounds"
    )
    frames = ["In {0}, a {1} costs about {2}", "A {1} in {0} sells for {2}", "While in {0} I bought a {1} for {2}"]
    goods = items("ticket, phone, bicycle, jacket, camera, watch, sofa, laptop")
    currencies = sorted({currency for _, currency in places})

    def draw(rng: random.Random) -> Row:
        place, currency = rng.choice(places)
        prompt = rng.choice(frames).format(place, rng.choice(goods), rng.choice([200, 300, 450, 500, 800]))
        wrong = rng.choice([other for other in currencies if other != currency])
        return {"prompt": prompt, "answer": f" {currency}", "wrong": f" {wrong}"}

    return sample(95, draw)


def _body_parts() -> list[Row]:
    """Build sentences that stop before the part of the body on which a thing is worn."""
    scenes = _pairs(
        "put a hat on/head, set the crown on/head, had a helmet on/head, wore a cap on/head, "
        "slipped the ring onto/finger, wore glasses over/eyes, wrapped a scarf around/neck, "
        "hung the medal around/neck, wore a necklace around/neck, had no shoes on/feet, had sandals on/feet, "
        "had heavy boots on/feet, wore a watch on/wrist, "
        "had a bracelet on/wrist, slung the bag over/shoulder, had a big smile on/face, wore a mask over/face"
    )
    leads = ["", "That morning ", "At the party ", "In the photo ", "Before leaving, ", "As usual, "]
    parts = sorted({part for _, part in scenes})

    def draw(rng: random.Random) -> Row:
        action, part = rng.choice(scenes)
        name, pronoun = _person(rng, "his", "her")
        prompt = f"{rng.choice(leads)}{name} {action} {pronoun}"
        wrong = rng.choice([other for other in parts if other != part])
        return {"prompt": prompt, "answer": f" {part}", "wrong": f" {wrong}"}

    return sample(96, draw)


def _registers() -> list[Row]:
    """Build varied archaic or modern speech that stops before a possessive of the second person."""
    archaic = items(
        "Thou hast done well, The hour of judgment cometh, Thy father hath spoken, Fear not the wrath of thine enemy, "
        "Thou art weary, The king hath heard thy prayer, Whither thou goest I know not, Lift up thine eyes, "
        "Thy brother dwelleth afar, Thou shalt not want, Verily thy faith is great, Thou knowest the way"
    )
    modern = items(
        "The meeting ran late, My phone is almost dead, Dad has already called, The traffic is terrible, "
        "That sounds pretty tough, The boss has seen the email, It's really no big deal, Just check the website, "
        "My brother lives downtown, The tickets are sold out, Honestly the plan is great, We know the address"
    )
    endings = items("and all, and in, and with all, and I know, and so is")

    def draw(rng: random.Random) -> Row:
        clauses, answer, wrong = rng.choice([(archaic, " thy", " your"), (modern, " your", " thy")])
        first, second = rng.sample(clauses, 2)
        return {"prompt": f"{first}. {second}, {rng.choice(endings)}", "answer": answer, "wrong": wrong}

    return sample(97, draw)


def _booleans() -> list[Row]:
    """Build Python or JavaScript functions that stop before the value of a flag."""
    functions = items("update, reset, load, render, check, start, close, parse")
    flags = items("done, found, valid, ready, enabled, changed, visible, running")

    def draw(rng: random.Random) -> Row:
        name, field, flag = rng.choice(functions), rng.choice(FIELDS), rng.choice(flags)
        if rng.random() < 0.5:
            body = rng.choice([f"print({field})", f"self.{field} = {field}", f"if not {field}: return"])
            head, answer, wrong = f"def {name}({'self, ' * ('self' in body)}{field}):", " False", " false"
        else:
            body = rng.choice([f"console.log({field});", f"this.{field} = {field};", f"if (!{field}) return;"])
            head, answer, wrong = f"function {name}({field}) {{", " false", " False"
        return {"prompt": f"{head}\n    {body}\n    {flag} =", "answer": answer, "wrong": wrong}

    return sample(98, draw)


def _getters() -> list[Row]:
    """Build Java accessors that stop before the field that they return."""
    fields = FIELDS + items("email, address, weight, message, version, date, port, password, location, description")

    def draw(rng: random.Random) -> Row:
        modifier = rng.choice(["public", "protected", "public final", "public synchronized"])
        kind, (field, wrong) = rng.choice(items("String, int, long, Object, double, Integer")), rng.sample(fields, 2)
        gap = rng.choice([" ", "\n    ", "\n\t\t"])
        prompt = f"{modifier} {kind} get{field.title()}() {{{gap}return"
        return {"prompt": prompt, "answer": f" {field}", "wrong": f" {wrong}"}

    return sample(99, draw)


def _elements() -> list[Row]:
    """Build scientific sentences that stop before the symbol of a chemical element."""
    elements = _pairs(
        "iron/Fe, copper/Cu, zinc/Zn, sodium/Na, calcium/Ca, magnesium/Mg, silver/Ag, gold/Au, lead/Pb, nickel/Ni, "
        "cadmium/Cd, mercury/Hg, manganese/Mn, aluminum/Al, silicon/Si, titanium/Ti, chromium/Cr, platinum/Pt"
    )
    leads = items(
        "We measured the concentration of, The samples were rich in, The soil contained traces of, "
        "The alloy consists mainly of, This study examines the uptake of, The water was tested for"
    )
    kinds = ["", "dissolved ", "metals such as ", "the element ", "elemental ", "pure "]

    def draw(rng: random.Random) -> Row:
        (element, symbol), (_, wrong) = rng.sample(elements, 2)
        return {"prompt": f"{rng.choice(leads)} {rng.choice(kinds)}{element} (", "answer": symbol, "wrong": wrong}

    return sample(100, draw)


def _markers() -> list[Row]:
    """Build lists with numbered or lettered items that stop before the next marker."""
    things = items("bread, paper, salt, rope, tea, glue, soap, rice, tape, milk, wood, ink, oil, sand, wire, paint")
    titles = ["Supplies", "Options", "Choose one", "We need"]

    def draw(rng: random.Random) -> Row:
        marks, count = rng.choice(["123456", "abcdef", "ABCDEF"]), rng.randint(2, 4)
        lines = "".join(f"({mark}) {thing}\n" for mark, thing in zip(marks, rng.sample(things, count), strict=False))
        return {"prompt": f"{rng.choice(titles)}:\n{lines}(", "answer": marks[count]}

    return sample(101, draw)


def _extensions() -> list[Row]:
    """Build Python calls that stop before the extension of a file name."""
    calls = _pairs(
        "df = pd.read_csv(/csv, df.to_csv(/csv, plt.savefig(/png, img = Image.open(/png, img = cv2.imread(/png, "
        "tree = ET.parse(/xml, conn = sqlite3.connect(/db, archive = zipfile.ZipFile(/zip, "
        "page = render_template(/html, df = pd.read_json(/json"
    )
    stems = items("train, output, sample, result, test, users, report, input, example, final, sales, main")
    extensions = sorted({extension for _, extension in calls})

    def draw(rng: random.Random) -> Row:
        call, extension = rng.choice(calls)
        path = rng.choice(["'", '"']) + rng.choice(["", "./", "files/", "../"]) + rng.choice(stems)
        wrong = rng.choice([other for other in extensions if other != extension])
        return {"prompt": f"{call}{path}.", "answer": extension, "wrong": wrong}

    return sample(102, draw)


BLIND: tuple[Behavior, ...] = (
    Behavior(
        name="gerund-or-infinitive",
        model=DISTILGPT2,
        about="The model follows a verb with the kind of complement that it takes, a gerund or an infinitive.",
        expected="The last verb decides: 'decided', 'refused' and the like give 'to', and 'avoided', 'kept on' and the "
        "like give a gerund. The opening and the adverb matter little.",
        rows=_complements,
    ),
    Behavior(
        name="trade-from-deeds",
        model=DISTILGPT2,
        about="The model infers a person's trade from two things that the person did.",
        expected="Topic words in both clauses add evidence: patients and medicine give 'doctor', courts and trials "
        "'lawyer', and so on. The name and the closing words matter little.",
        rows=_trades,
    ),
    Behavior(
        name="pronoun-number",
        model=DISTILGPT2,
        about="The model refers back to an object with a pronoun of the same number.",
        expected="The number of the object noun decides: a singular gives 'it', and a plural gives 'they'. The rest of "
        "the sentence shifts the margin, and the adjective matters little.",
        rows=_anaphors,
    ),
    Behavior(
        name="surname-after-title",
        model=DISTILGPT2,
        about="The model follows a title with the surname of the person named earlier, not the first name.",
        expected="The title calls for a surname, and the model copies the second word of the earlier full name. The "
        "first name, the city and the other words matter little.",
        rows=_surnames,
    ),
    Behavior(
        name="place-currency",
        model=DISTILGPT2,
        about="The model gives a price in the currency of the place that the sentence names.",
        expected="The country or city decides: Japan gives 'yen', China 'yuan', Britain 'pounds', and the rest of "
        "Europe 'euros'. The goods and the amount matter little.",
        rows=_currencies,
    ),
    Behavior(
        name="body-part",
        model=DISTILGPT2,
        about="The model names the part of the body on which a thing is worn.",
        expected="The thing worn decides: a hat gives 'head', a ring 'finger', shoes 'feet', and so on. The "
        "preposition adds evidence, and the person and the opening matter little.",
        rows=_body_parts,
    ),
    Behavior(
        name="archaic-register",
        model=DISTILGPT2,
        about="The model addresses the listener in the register of the earlier speech, archaic or modern.",
        expected="Archaic words in both sentences, such as 'thou', 'thy' and 'hath', each add evidence for 'thy'. "
        "Without them the model gives 'your'. The closing words matter little.",
        rows=_registers,
    ),
    Behavior(
        name="boolean-spelling",
        model=PYTHIA,
        about="The model spells a Boolean literal as the programming language of the function requires.",
        expected="Several signs of the language add evidence: 'def', the colon and 'self' give 'False', and "
        "'function', the brace and the semicolon give 'false'. The names matter little.",
        rows=_booleans,
    ),
    Behavior(
        name="getter-field",
        model=PYTHIA,
        about="The model returns the field that a Java accessor is named for.",
        expected="The word after 'get' decides, and the model copies it in lower case: 'getColor' gives 'color'. The "
        "modifier, the type and the white space matter little.",
        rows=_getters,
    ),
    Behavior(
        name="element-symbol",
        model=PYTHIA,
        about="The model recalls the symbol of a chemical element.",
        expected="The element before the parenthesis decides: 'iron' gives 'Fe', 'copper' gives 'Cu', and so on. The "
        "earlier words matter little.",
        rows=_elements,
    ),
    Behavior(
        name="list-marker",
        model=PYTHIA,
        about="The model starts the next item of a list with the next number or letter.",
        expected="The last marker decides, and the model gives its successor in the same series: '3' gives '4', and "
        "'b' gives 'c'. The earlier markers add evidence, and the title and the items matter little.",
        rows=_markers,
    ),
    Behavior(
        name="file-extension",
        model=PYTHIA,
        about="The model ends a file name with the extension that suits the function that receives it.",
        expected="The words of the call decide, often several together: 'read_csv' gives 'csv', 'savefig' and 'Image' "
        "give 'png', 'sqlite3' gives 'db', and so on. The directory, the stem and the quote matter little.",
        rows=_extensions,
    ),
)
