"""The search for programs, on functions that are written out here. The printed program is what is run."""

import random
from collections import Counter
from itertools import islice

import pytest

from glassbox.records.primitives import PatchedOutput
from glassbox.scientist.observations import Observation
from glassbox.scientist.places import Places
from glassbox.scientist.rules.fits import Scorer
from glassbox.scientist.rules.kinds import kinds
from glassbox.scientist.rules.language import operations
from glassbox.scientist.rules.printing import Names, body, definitions, function
from glassbox.scientist.rules.search import Enumerator, search
from glassbox.scientist.rules.terms import Batch
from glassbox.scientist.sequences import Sequences
from glassbox.scientist.theory import Theory

NAMES = [" Ann", " Bob", " Cal", " Dee", " Eve", " Fay", " Gus", " Hal"]


def numbers(draw, count):
    return [str(number) for number in draw.sample(range(30), count)]


def addition(draw, size):
    a, b = draw.randrange(23), draw.randrange(23)
    return [str(a), str(b), "23"], str((a + b) % 23)


def unrepeated(draw, size):
    a, b = draw.sample(NAMES, 2)
    return ["So", *[" then"] * draw.randrange(size), *draw.sample([a, b], 2), " met", b, " waved", " to"], a


def induction(draw, size):
    tokens = numbers(draw, size)
    at = draw.randrange(size - 1)
    return [*tokens, tokens[at]], tokens[at + 1]


def reverse(draw, size):
    tokens, done = numbers(draw, size), draw.randrange(size)
    return ["40", *tokens, "41", *tokens[::-1][:done]], tokens[::-1][done]


def sort(draw, size):
    tokens, done = numbers(draw, size), draw.randrange(size)
    ordered = sorted(tokens, key=int)
    return ["40", *tokens, "41", *ordered[:done]], ordered[done]


def majority(draw, size):
    tokens = draw.choices("123", k=size)
    return [*tokens, *[winner := Counter(tokens).most_common()[0][0]], "9"], winner


def depth(draw, size):
    tokens = draw.sample(["("] * draw.randrange(size, 2 * size) + [")"] * size + ["x"] * 3, 2 * size + 3)
    tokens = ["("] * 3 + tokens
    return tokens, str(tokens.count("(") - tokens.count(")"))


def acronym(draw, size):
    words, done = draw.sample(NAMES, 3), draw.randrange(3)
    return ["the", *[" old"] * draw.randrange(size), *words, " (", *(word[1] for word in words[:done])], words[done][1]


def observed(task, count, size, draw):
    drawn = (task(draw, draw.randint(size - 2, size)) for _ in range(count))
    return [Observation(tuple(tokens), {said: 1}) for tokens, said in drawn]


def printed(rows):
    rule = search(Scorer(rows))[0].rule
    program = {}
    exec(Theory(rule, Places([rule.term], rows)).source(), program)
    return program["predict"]


@pytest.mark.parametrize("task", [addition, unrepeated, induction, reverse, sort, majority, depth, acronym])
def test_it_finds_a_rule_that_holds_on_longer_prompts(task):
    draw = random.Random(0)
    predict = printed(observed(task, 128, 7, draw))
    assert [row for row in observed(task, 200, 14, draw) if predict(list(row.tokens), "") != row.said] == []


def test_it_finds_a_rule_in_prompts_of_a_thousand_tokens():
    def needle(draw, size):
        tokens = [f" w{number}" for number in draw.sample(range(5000), size)]
        at = draw.randrange(size - 1)
        return [*tokens, tokens[at]], tokens[at + 1]

    draw = random.Random(0)
    predict = printed(observed(needle, 16, 1000, draw))
    assert all(predict(list(row.tokens), "") == row.said for row in observed(needle, 50, 30, draw))


def test_edited_prompts_decide_between_rules_that_the_rows_cannot_tell_apart():
    """In the rows, the token to copy is both the third and the one after the last token's earlier copy."""
    draw = random.Random(0)
    prompts = [(*tokens, tokens[1]) for tokens in (numbers(draw, 5) for _ in range(64))]
    rows = [Observation(prompt, {prompt[2]: 1}) for prompt in prompts]
    for at, expected in ((2, "3"), (4, "5")):
        edits = [Observation((*prompt[:-1], prompt[3]), {prompt[at]: 1}, "replaced") for prompt in prompts]
        assert printed(rows + edits)(["1", "2", "3", "4", "5", "4"], "") == expected


def test_prompts_without_the_cue_do_not_make_its_position_the_rule():
    """The cue always stands third in the rows. With an unseen word there, the model leaves the task."""
    draw, partners = random.Random(0), {" either": " or", " neither": " nor", " both": " and"}
    prompts = [(*draw.sample(NAMES, 2), draw.choice(list(partners)), *draw.sample(NAMES, 2)) for _ in range(64)]
    rows = [Observation(prompt, {partners[prompt[2]]: 1}, matters=frozenset([2])) for prompt in prompts]
    longer = [Observation((*row.tokens, " too"), row.says, "shifted") for row in rows[:4]]
    longer += [Observation((" So", *row.tokens), row.says, "shifted") for row in rows[:4]]
    unseen = [
        Observation((*prompt[:2], f" word{n}", *prompt[3:]), {".": 1}, "shifted", shift="unseen values")
        for n, prompt in enumerate(prompts[:16])
    ]
    rule = search(Scorer(rows + longer + unseen))[0].rule
    assert "in (' both', ' either', ' neither')" in Theory(rule, Places([rule.term], rows)).source()


@pytest.mark.parametrize("is_followed", [True, False])
def test_a_table_fits_only_if_the_model_follows_an_edit_of_its_key(is_followed):
    words = {" le": " et", " la": " et", " der": " und", " die": " und"}
    keys = enumerate(list(words) * 16)
    rows = [Observation((word, "="), {words[word]: 1}, row=n, matters=frozenset([0])) for n, word in keys]
    other = {" et": " der", " und": " le"}
    edits = [
        Observation((key, "="), {words[key] if is_followed else row.said: 1}, "replaced", row=row.row)
        for row, key in ((row, other[row.said]) for row in rows)
    ]
    assert any(fit.fits for fit in search(Scorer(rows + edits))) == is_followed


@pytest.mark.parametrize(
    ("matters", "ignored", "is_copied"), [([0], [1], True), ([1], [], True), ([1], [0], False), ([], [0, 1], False)]
)
def test_a_token_is_not_copied_if_replacing_it_did_not_matter(matters, ignored, is_copied):
    """The first word is always the answer, but the model may read the second one's case, or no single token."""
    draw = random.Random(0)
    prompts = [(case(" the"), case(f" w{draw.randrange(999)}")) for case in (str.lower, str.upper) * 32]
    rows = [Observation(prompt, {prompt[0]: 1}, matters=set(matters), ignored=set(ignored)) for prompt in prompts]
    assert any(fit.fits and fit.rule.is_copy for fit in search(Scorer(rows))) == is_copied


def test_the_summary_says_which_capitalised_words_the_code_skips():
    draw = random.Random(0)
    prompts = [(*draw.sample([name, " a", " b", " c"], 4), " to") for name in NAMES * 8]
    rows = [Observation(("Then", *prompt), {max(prompt, key=str.istitle): 1}) for prompt in prompts]
    rule = search(Scorer(rows))[0].rule
    assert Theory(rule, Places([rule.term], rows)).in_words.endswith("A word that opens a line does not count.")


def test_a_table_goes_by_tokens_and_not_by_their_spelling():
    words = {
        f" {initial}{letter}": said for initial, said in (("n", " any"), ("a", " some")) for letter in "bcdfghjklm"
    }
    rows = [Observation((word, " saw"), {words[word]: 1}) for word in list(words) * 6]
    assert {key for (key,) in search(Scorer(rows))[0].rule.table} == set(words)


def test_a_table_that_only_memorises_rows_does_not_fit():
    draw = random.Random(0)
    rows = [Observation((f"w{n}", "="), {draw.choice("abcdef"): 1}, matters=frozenset([0])) for n in range(64)]
    assert not any(fit.fits for fit in search(Scorer(rows)))


@pytest.mark.parametrize(("slips", "expected"), [(0, (True, True)), (8, (False, True)), (24, (False, False))])
@pytest.mark.slow
def test_a_rule_that_the_model_nearly_follows_may_still_fit(slips, expected):
    draw = random.Random(0)
    prompts = [tuple(numbers(draw, 5)) for _ in range(64)]
    rows = [Observation(prompt, {"slip" if at < slips else prompt[1]: 1}) for at, prompt in enumerate(prompts)]
    best = search(Scorer(rows))[0]
    assert (best.fits, best.may_fit) == expected


def test_every_operation_is_printed_as_it_is_searched():
    draw = random.Random(0)
    words = [*NAMES[:3], "Ann", " 3", " 12", "7", "4", "1", " the", ",", "{", "'", "\n"]
    rows = [Observation(tuple(draw.choices(words, k=draw.randint(9, 14))), {"": 1}) for _ in range(12)]
    rows = [Observation((*row.tokens, *row.tokens[2:4]), row.says) for row in rows]
    batch, every = Batch([row.tokens for row in rows]), [*kinds(rows), *operations(4, has_text=True)]
    enumerator, by_operation = Enumerator(batch, len(rows), every), {}
    for term, _ in (built for cost in range(1, 8) for built in islice(enumerator.of_cost(cost), 2000)):
        by_operation.setdefault(term.operation, []).append(term)
    assert len({operation.code for operation in by_operation}) > 45

    for term in (term for terms in by_operation.values() for term in terms[:3] if term.result != "positions"):
        program = {}
        exec("\n".join([*definitions([term]), function("value", "", body(term, Names({})))]), program)
        for row, expected in zip(rows, batch.plain(term), strict=True):
            if expected is not None:
                assert program["value"](list(row.tokens), "") == expected, body(term, Names({}))


def test_opposites_are_no_sequences():
    table = {" hot": " cold", " cold": " hot", " up": " down", " down": " up"}
    assert Sequences.of(table, [(key,) for key in table]) is None


def test_sequences_are_lined_up_by_what_the_model_says_under_a_patch():
    table = {" c": " d", " d": " e", " e": " f", " 7": " 8", " 8": " 9"}
    prompts = [(f" {a}", ",", f" {b}", ",", f" {c}") for a, b, c in ("abc", "bcd", "cde", "cde", "cde")]
    sequences = Sequences.of(table, prompts)
    assert sequences.chains == {"numerals": [" 7", " 8", " 9"], "a, b": [" a", " b", " c", " d", " e", " f"]}
    said = [PatchedOutput(base=0, source=1, said=" 14")] * 2 + [PatchedOutput(base=0, source=1, said=" 9")]
    assert sequences.lined_up(said, {0: " c"}).starts["a, b"] == 11
