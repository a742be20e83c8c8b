"""From rows and templates to the ids that the model sees."""

import json

import pytest
from support import zoo
from support.oracle import Oracle
from support.session import Session, close, pairs, refusal

from glassbox.core.tokenizer import joined

ENCODE = zoo.tokenizer(adds_bos=False).encode
TEMPLATES = {
    "name": "drawn",
    "templates": ["When {A} and {B} went to the store, {C} gave a drink to"],
    "slots": {"name": ["Mary", "John", "Tom", "Anna", "Paul", "Kate", "Xerxes"]},
    "fill": {"A": "name1", "B": "name2", "C": "name2"},
    "swap": [["A", "B"]],
    "answer": " {A}",
    "wrong": " {B}",
    "corruptions": {"third": {"C": "name3"}, "other": {"C": "name1"}},
}


def ids(session, prompt, **options):
    return session.run("tokens", session.dataset([{"prompt": prompt}], **options))["per_row"]["ids"][0]


@pytest.mark.parametrize("bos", [None, True, False])
def test_bos_follows_the_stated_policy_for_text_chat_and_ids(gpt2, llama, bos):
    text, chat = ENCODE(" the cat"), ENCODE("user: hi\nassistant:")
    for session, adds in ((gpt2, False), (llama, True)):
        assert ids(session, " the cat", bos=bos) == [0] * (adds if bos is None else bos) + text
        assert ids(session, "<s> the cat", bos=bos) == [0] * (bos is not False) + text
        assert ids(session, [{"role": "user", "content": "hi"}], bos=bos) == [0] * (bos is not False) + chat
        assert ids(session, text, bos=bos) == [0] * bool(bos) + text
        assert ids(session, [0, 0, *text], bos=bos) == [0] * {None: 2, True: 1, False: 0}[bos] + text


@pytest.mark.parametrize(
    ("prompt", "answer", "note"),
    [("a drink to", " Mary", None), ("a drink to", "Mary", "missing space"), ("a drink to ", "Mary", "trailing space")],
)
def test_the_answer_is_what_follows_the_prompt_when_both_are_tokenized_together(gpt2, prompt, answer, note):
    found = gpt2.run("tokens", [{"prompt": prompt, "answer": answer}])
    assert (found["per_row"]["ids"], found["per_row"]["answer"]) == ([ENCODE("a drink to")], [[[" Mary"]]])
    assert note in found["notes"][0] if note else not found["notes"]


def test_a_merge_at_the_join_is_named(gpt2):
    found = gpt2.run("tokens", gpt2.dataset([{"prompt": "to Ma", "answer": "ry"}], mend=False))
    assert "would merge" in found["notes"][0]


def test_answers_of_several_tokens_sum_their_log_probabilities(gpt2, checkpoint):
    oracle, rows = Oracle(checkpoint("gpt2")), []
    for prompt, corrupt in (("The capital is", "The cat is"), ("It is at the park or", "It is at the mat or")):
        rows.append({"prompt": prompt, "corrupt": corrupt, "answer": " New York", "wrong": " New Delhi"})
    found = gpt2.run("baseline", rows)["per_row"]
    for side, column in (("prompt", "clean"), ("corrupt", "corrupt")):
        expected = [
            oracle.logprob(ENCODE(r[side]), ENCODE(r["answer"])) - oracle.logprob(ENCODE(r[side]), ENCODE(r["wrong"]))
            for r in rows
        ]
        close(found[column], expected)
        assert min(map(abs, expected)) > 0.01
    close(gpt2.run("activation_patching", rows, sites=["resid1"])["effects"]["resid1"], 1)


def test_rows_that_cannot_be_used_are_set_aside_with_the_reason(gpt2):
    rows = [{"prompt": "fine"}, {"prompt": ""}, {"prompt": [5] * 65}, {"prompt": "a", "answer": 7, "wrong": 7}]
    reasons = {
        each["row"]: each["reason"] for each in gpt2.run("tokens", gpt2.dataset(rows, numbers="ids"))["set_aside"]
    }
    assert list(reasons) == [1, 2, 3]
    assert "context of 64" in reasons[2]


def test_templates_draw_distinct_rows_with_positions_and_only_values_that_line_up(gpt2):
    found = gpt2.run("tokens", TEMPLATES | {"holdout": 0})
    rows = found["per_row"]
    assert len(set(rows["text"])) == len(rows["text"]) == 60
    assert "Xerxes" in found["notes"][0]
    assert "only 60 distinct" in found["notes"][1]
    for tokens, at, (answer,), (wrong,) in zip(
        rows["tokens"], rows["positions"], rows["answer"], rows["wrong"], strict=True
    ):
        assert [tokens[at["A"]], tokens[at["B"]], tokens[at["C"]]] == answer + wrong + wrong
    assert {at["A"] < at["B"] for at in rows["positions"]} == {True, False}


def test_no_sealed_prompt_reaches_an_experiment_as_either_half(gpt2, tmp_path):
    shown = [gpt2.run("tokens", TEMPLATES, corruption=name)["per_row"] for name in ("third", "other")]
    used = {"".join(tokens) for rows in shown for tokens in rows["tokens"] + rows["corrupt"]}
    sealed = {row["text"] for row in json.loads((tmp_path / "home/test/datasets/d1.json").read_text())["sealed"]}
    assert 28 <= len(sealed) <= 32
    assert not used & sealed
    readable = json.dumps([gpt2.lab.notebook_read("d1", field, investigation="test") for field in (None, "rows")])
    assert not any(text in readable for text in sealed)


def test_duplicate_rows_are_kept_on_one_side(gpt2):
    rows = gpt2.run("tokens", {"name": "twice", "rows": pairs([5] * 20) * 2})["per_row"]["ids"]
    assert len(rows) == 20
    assert all(rows.count(row) == 2 for row in rows)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"templates": ["{A} {B} {C} {thing}"]}, "No slot fills {thing}"),
        ({"templates": ["{A} {B} {C.__class__}"]}, "No template has {C}"),
        ({"templates": ["{A} {B} {C!r}"]}, "Bad braces"),
        ({"slots": {"name": ["Mary", "John"]}}, "Add values"),
        ({"corruption": "thrd"}, "Did you mean 'third'?"),
    ],
)
def test_a_fault_in_templates_is_named(gpt2, change, cause):
    assert cause in refusal(gpt2.run, "tokens", TEMPLATES | change).message


@pytest.mark.parametrize("pair", ["rows", "noun"])
def test_rows_without_corrupt_prompts_get_them_from_their_own_side(gpt2, tmp_path, pair):
    rows = [{"prompt": [5, 10 + n, 50 + n], "answer": 2 + n % 2, "positions": {"noun": 1}} for n in range(24)]
    gpt2.run("activation_patching", {"name": "paired", "rows": rows, "pair": pair})
    stored = json.loads((tmp_path / "home/test/datasets/d1.json").read_bytes())
    for side in (stored["working"], stored["sealed"]):
        for row in side:
            (corrupt,) = row["corrupt"].values()
            assert corrupt[1] in [other["prompt"][1] for other in side if other["answers"] != row["answers"]]
            assert corrupt[2] == (corrupt[1] + 40 if pair == "rows" else row["prompt"][2])


def test_a_chat_templates_option_is_used_or_refused(lab, tmp_path):
    (zoo.save("llama", tmp_path) / "chat_template.jinja").write_text("{{ messages[0].content }}{{ ' cat' if think }}")
    session, rows = Session(lab, tmp_path), [{"prompt": [{"role": "user", "content": "the"}]}]
    assert session.run("tokens", session.dataset(rows, chat={"think": True}))["per_row"]["text"] == ["the cat"]
    assert "no option 'thinks'" in refusal(session.run, "tokens", session.dataset(rows, chat={"thinks": True})).message


def test_a_field_that_is_a_list_gives_a_set_of_answers(gpt2):
    years = [{"start": start, "later": list(range(start + 1, 6))} for start in (1, 2, 3)]
    dataset = {"name": "years", "templates": ["from {year.start} to"], "slots": {"year": years}, "holdout": 0}
    found = gpt2.run("tokens", dataset | {"answer": " {year.later}"})["per_row"]
    answers = {text: list(map("".join, answer)) for text, answer in zip(found["text"], found["answer"], strict=True)}
    assert answers == {
        "from 1 to": [" 2", " 3", " 4", " 5"],
        "from 2 to": [" 3", " 4", " 5"],
        "from 3 to": [" 4", " 5"],
    }
    in_prompt = dataset | {"name": "other", "templates": ["from {year.later} to"]}
    assert "is a list" in refusal(gpt2.run, "tokens", in_prompt).message


def test_pairing_replaces_the_whole_of_a_marked_text(gpt2):
    subjects = ["New York", "the park", "Mary and John", "金"]
    rows = [{"prompt": f"It is {each} or", "who": each, "answer": 5 + n} for n, each in enumerate(subjects)]
    rows.append({"prompt": "Tom or", "who": "Tom", "answer": 20})
    found = gpt2.run("tokens", gpt2.dataset(rows, mark={"subject": "who"}, pair="subject", numbers="ids"))["per_row"]
    corrupt = [tokens and joined(tokens) for tokens in found["corrupt"]]
    assert corrupt[:2] == ["It is the park or", "It is New York or"]
    assert all(text in found["text"][:4] and text != own for text, own in zip(corrupt[:4], found["text"], strict=False))
    assert corrupt[4] is None  # No other subject opens its prompt.


def test_pairing_replaces_the_whole_value_of_a_slot(gpt2):
    slots = {"place": ["New York", "the park"], "name": ["Mary", "John"]}
    dataset = {"name": "drawn", "templates": ["When {name} went to {place} or"], "slots": slots, "answer": " {place}"}
    found = gpt2.run("tokens", dataset | {"pair": "place", "holdout": 0})["per_row"]
    for text, corrupt in zip(found["text"], found["corrupt"], strict=True):
        own, other = slots["place"] if "York" in text else slots["place"][::-1]
        assert "".join(corrupt) == text.replace(own, other)


def test_a_chain_of_corrupt_prompts_is_cut_in_few_places(gpt2):
    rows = [{"prompt": [5, 10 + n], "corrupt": [5, 10 + (n + 1) % 20], "answer": 3} for n in range(20)]
    found = gpt2.run("tokens", {"name": "chain", "rows": rows})["per_row"]
    assert len(found["row"]) == 10 and found["corrupt"].count(None) <= 2


def test_a_sample_is_of_rows_that_can_be_used(gpt2):
    rows = [row | ({} if n % 3 == 0 else {"corrupt": [5]}) for n, row in enumerate(pairs([6] * 48))]
    found = gpt2.run("activation_patching", rows, sites="0.0", rows=12)["per_row"]["row"]
    assert len(set(found)) == 12 and all(row % 3 == 0 for row in found)


def test_several_files_are_as_many_labels(gpt2, tmp_path):
    (tmp_path / "cats.txt").write_text("the cat sat\nthe cat is\n")
    (tmp_path / "parks.json").write_text('["at the park"]')
    dataset = {"name": "both", "path": [str(tmp_path / "cats.txt"), str(tmp_path / "parks.json")], "holdout": 0}
    assert gpt2.run("tokens", dataset)["per_row"]["label"] == ["cats", "cats", "parks"]


def test_a_source_that_is_null_counts_as_not_given(gpt2):
    nulls = dict.fromkeys(("path", "rows", "templates", "task"))
    dataset = nulls | {"name": "inline", "rows": [{"prompt": [5, 6]}], "holdout": 0}
    for given in (dataset, nulls | {"name": "inline"}):
        assert gpt2.run("tokens", given)["per_row"]["ids"] == [[5, 6]]
    assert "has path and rows" in refusal(gpt2.run, "tokens", dataset | {"path": "rows.csv"}).message


def test_a_long_prompt_says_that_it_is_cut(gpt2):
    short, long = gpt2.run("tokens", [{"prompt": [5] * 40}, {"prompt": [5] * 41}])["summary"]["examples"]
    assert "cut" not in short and "tokens has 41" in long["cut"]
