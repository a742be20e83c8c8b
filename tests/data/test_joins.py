"""The space between a prompt and its answer, and the tokens on either side of it."""

import json
from datetime import datetime
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from support import zoo
from support.session import Session, close, refusal
from support.texts import logprob

from glassbox import Lab

TOKENIZER = zoo.tokenizer(adds_bos=False)
USER = "{% for m in messages %}{% if m.role == 'user' %}[Q] {{ m.content }}"
TEMPLATES = {
    "a space": (USER + " [/Q]{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}", "[Q] hi [/Q]", " Mary"),
    "a line end": (USER + "\nA\n{% else %}{{ m.content | trim }}</s>{% endif %}{% endfor %}", "[Q] hi\nA\n", "Mary"),
    "an empty thought": (
        USER + "\nA\n{% else %}<think></think>\n{{ m.content }}{% endif %}{% endfor %}",
        "[Q] hi\nA\n<think></think>\n",
        "Mary",
    ),
    "a thought that only the generation prompt opens": (
        USER + " A:{% else %}{{ m.content }}{% endif %}{% endfor %}{{ '<think>' if add_generation_prompt }}",
        "[Q] hi A:",
        "Mary",
    ),
    "a space in the header": (USER + " A: {% else %}{{ m.content }}{% endif %}{% endfor %}", "[Q] hi A:", " Mary"),
}
HI = [{"role": "user", "content": "hi"}]


def with_template(lab, template):
    tokenizer = zoo.tokenizer(adds_bos=False)
    tokenizer.chat_template = template
    return Session(lab, zoo.build("gpt2"), tokenizer=tokenizer)


@pytest.mark.parametrize("written", ["Mary", " Mary"])
@pytest.mark.parametrize("opening", TEMPLATES)
def test_a_reply_begins_as_its_template_begins_it(lab, opening, written):
    template, text, answer = TEMPLATES[opening]
    found = with_template(lab, template).run("baseline", [{"prompt": HI, "answer": written}])
    close(found["per_row"]["clean"], [logprob(zoo.build("gpt2"), TOKENIZER, text, answer)])


def test_a_system_prompt_stays_although_the_template_drops_it_before_a_reply(lab):
    template = "{{ messages[0].content if messages[-1].role == 'user' }}" + TEMPLATES["a space"][0]
    session = with_template(lab, template.replace("in messages", "in messages[1:]"))
    found = session.run("baseline", session.dataset([{"prompt": "hi", "answer": "Mary"}], system="Tom"))
    close(found["per_row"]["clean"], [logprob(zoo.build("gpt2"), TOKENIZER, "Tom[Q] hi [/Q]", " Mary")])


def test_without_mending_an_answer_follows_the_generation_prompt(lab):
    session = with_template(lab, TEMPLATES["an empty thought"][0])
    rows = [{"prompt": HI, "answer": "Mary"}]
    assert "mend: false" in session.run("tokens", rows)["notes"][0]
    found = session.run("baseline", session.dataset(rows, mend=False))
    close(found["per_row"]["clean"], [logprob(zoo.build("gpt2"), TOKENIZER, "[Q] hi\nA\n", "Mary")])


def test_a_prefill_keeps_the_line_ends_that_its_template_would_trim(lab):
    session = with_template(lab, TEMPLATES["a line end"][0])
    found = session.run("baseline", session.dataset([{"prompt": "hi", "answer": "Mary"}], prefill="So:\n\n"))
    close(found["per_row"]["clean"], [logprob(zoo.build("gpt2"), TOKENIZER, "[Q] hi\nA\nSo:\n\n", "Mary")])


def test_a_template_that_prints_the_date_gives_the_same_rows_on_every_day(lab, monkeypatch):
    class Clock(datetime):
        day_of_month = 1

        @classmethod
        def now(cls):
            return datetime(2030, 1, cls.day_of_month)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Clock)
    session = with_template(lab, "{{ strftime_now('%-d %b %y') }} " + zoo.CHAT)
    rows, working = [{"prompt": f"{number}"} for number in range(40)], []
    for Clock.day_of_month in (1, 2):
        dataset = {"name": f"day{Clock.day_of_month}", "rows": rows, "system": ""}
        working.append(session.run("tokens", dataset)["per_row"]["text"])
    assert working[0] == working[1] and len(working[0]) == 20
    assert working[0][0].startswith("26 Jul 24 <s>user")


def test_a_set_that_lists_both_spellings_keeps_both(gpt2):
    rows = [{"prompt": "a drink to", "answer": ["Mary", " Mary"], "wrong": "John"}]
    found = gpt2.run("baseline", gpt2.dataset(rows, space=True))
    *each, wrong = (logprob(zoo.build("gpt2"), TOKENIZER, "a drink to", text) for text in ("Mary", " Mary", " John"))
    close(found["per_row"]["clean"], [torch.tensor(each).logsumexp(0) - wrong])


def test_the_prompt_has_the_tokens_that_it_has_before_its_answer(lab):
    """Alone, a blank line is one token of this vocabulary. Before a word it is two."""
    settings = json.loads(TOKENIZER.backend_tokenizer.to_str())
    settings["model"]["vocab"]["ĊĊ"] = len(TOKENIZER)
    settings["model"]["merges"].append(["Ċ", "Ċ"])
    inner = tokenizers.Tokenizer.from_str(json.dumps(settings))
    tokenizer, model = transformers.PreTrainedTokenizerFast(tokenizer_object=inner), zoo.build("gpt2")
    assert len(tokenizer.encode("\n\n")) == 1
    row = {"prompt": "the cat\n\n", "corrupt": "the mat\n\n", "answer": "The"}
    found = Session(lab, model, tokenizer=tokenizer).run("baseline", [row])["per_row"]
    for side, text in (("clean", row["prompt"]), ("corrupt", row["corrupt"])):
        close(found[side], [logprob(model, tokenizer, text, "The")])


def test_a_model_without_a_preference_is_no_ground_for_a_guess(lab):
    model = zoo.build("gpt2")
    model.transformer.wte.weight.zero_()
    session, rows = Session(lab, model, tokenizer=TOKENIZER), [{"prompt": "the cat", "answer": "a"}]
    message = refusal(session.run, "tokens", rows).message
    assert "space: true" in message and "mend: false" in message
    for options, spelled in (({"space": True}, " a"), ({"mend": False}, "a")):
        ((answer,),) = session.run("tokens", session.dataset(rows, **options))["per_row"]["answer"]
        assert "".join(answer) == spelled
    # Whoever changes a stored dataset's options is shown none of its rows.
    hidden = refusal(session.run, "tokens", {"name": "again", "task": "rows1", "space": None}).message
    assert "the cat" in message and "the cat" not in hidden and "space: true" in hidden


def test_decomposed_accents_are_scored_as_written_and_named(gpt2):
    found = gpt2.run("baseline", [{"prompt": "a cafe\u0301 or", "answer": " cafe\u0301"}])
    close(found["per_row"]["clean"], [logprob(zoo.build("gpt2"), TOKENIZER, "a cafe\u0301 or", " cafe\u0301")])
    assert ["NFC" in note for note in found["notes"]] == [True, True]


@pytest.mark.slow
class TestOnARealModel:
    NAME = "distilbert/distilgpt2"

    @pytest.fixture(scope="class")
    def real(self, tmp_path_factory):
        with Lab(tmp_path_factory.mktemp("home")) as lab:
            yield Session(lab, self.NAME)

    @pytest.fixture(scope="class")
    def plain(self):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.NAME)
        return model, transformers.AutoTokenizer.from_pretrained(self.NAME)

    @pytest.mark.parametrize(
        ("prompt", "answer"),
        [
            ("The capital of Italy is", " Rome"),
            ("Overnight it dropped to", " -4"),
            ("3 4 5 6 7", " 8"),
            ("21 , 22 , 23 ,", " 24"),
            ("4 + 4 =", " 8"),
            ("The price is", " $5"),
            ("Столица Франции —", " Париж"),
            ("4+4=", "8"),
            ("The war lasted from 1732 to 17", "45"),
            ("中国的首都是", "北京"),
            ('He said "', "hello"),
            ("on the 23", "rd"),
            ("Dear Ann,\n\n", "I"),
        ],
    )
    def test_an_answer_gets_the_space_of_running_text(self, real, plain, prompt, answer):
        found = real.run("baseline", [{"prompt": prompt, "answer": answer.lstrip()}])
        close(found["per_row"]["clean"], [logprob(*plain, prompt, answer)], 1e-3)

    def test_a_compound_is_not_split_on_a_guess(self, real):
        rows = [{"prompt": "She flew in from the air", "answer": "port"}]
        assert real.run("tokens", rows)["per_row"]["answer"] == [[["port"]]]
        assert "unclear" in refusal(real.run, "tokens", [{"prompt": "It is some", "answer": "thing"}]).message

    def test_a_sets_order_does_not_matter(self, real):
        rows = [{"prompt": "Answer:\n\n", "answer": answers} for answers in (["Yes", " Yes"], [" Yes", "Yes"])]
        close(*real.run("baseline", rows)["per_row"]["clean"])

    def test_words_and_suffixes_in_one_file(self, real):
        rows = [{"prompt": "on the 23", "answer": "rd"}, {"prompt": "The dog is in the", "answer": "yard"}]
        assert real.run("tokens", rows)["per_row"]["answer"] == [[["rd"]], [[" yard"]]]
        # These two joins are of one kind, so a sample of a larger file could not tell them apart.
        rows[0] = {"prompt": "The dog is bark", "answer": "ing"}
        assert "unlike in other rows" in refusal(real.run, "tokens", rows).message

    def test_the_models_own_top_tokens_stay_as_they_are(self, real, plain):
        model, tokenizer = plain
        ids = tokenizer.encode((Path(__file__).parents[2] / "LICENSE").read_text("utf-8"))[:200]
        tops = model(torch.tensor([ids])).logits[0].argmax(-1).tolist()
        rows = [{"prompt": ids[: end + 1], "answer": tokenizer.decode(top)} for end, top in enumerate(tops)]
        found = real.run("tokens", rows)["per_row"]
        assert ["".join(answer) for (answer,) in found["answer"]] == [row["answer"] for row in rows]

    def test_fresh_rows_are_spelled_as_the_stored_ones(self, real):
        names = ["Ann", "Bob", "Joe", "Kim", "Max", "Sam"]
        dataset = {"name": "drawn", "templates": ["{name1} met {name2}, who thanked"], "slots": {"name": names}}
        dataset |= {"answer": "{name1}", "wrong": "{name2}", "count": 4, "corruptions": {"c": {"name1": "name3"}}}
        reply = real.verify(dataset, "def predict(tokens, prompt):\n    return ' ' + tokens[0]", ["4.1"], rows=12)
        examples = json.loads(Path(reply["record"]).read_bytes())["examples"]
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.NAME)
        assert len(examples) == 12
        assert all(tokenizer.decode(row["answers"][0]) == " " + row["text"].split()[0] for row in examples)
