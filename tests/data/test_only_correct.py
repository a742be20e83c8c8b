"""The option `only_correct` keeps the rows that transformers itself gets right."""

from itertools import permutations

import pytest
import torch
import transformers
from support.session import Session

PROMPTS = [[5 + row, 40, 90 - row] for row in range(6)]


@pytest.fixture
def model(checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint("gpt2"))


@pytest.fixture
def ranked(model):
    return lambda prompt: model(torch.tensor([prompt])).logits[0, -1].argsort(descending=True).tolist()


@pytest.fixture
def kept(lab, checkpoint):
    def kept(rows, **options):
        session = Session(lab, checkpoint("gpt2"))
        dataset = {"name": "rows", "rows": rows, "only_correct": True, "holdout": 0, **options}
        return sorted(session.run("tokens", dataset)["per_row"]["row"])

    return kept


def test_every_token_of_an_answer_must_be_right(ranked, kept, checkpoint):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("gpt2"))
    rows, right = [], []
    for number, words in enumerate(permutations(["the", "cat", "sat", "on", "mat", "park"], 3)):
        prompt = tokenizer.encode(" ".join(words))
        first = ranked(prompt)[0]
        answer = [first, ranked([*prompt, first])[number % 2]]
        row = {"prompt": " ".join(words), "answer": tokenizer.decode(answer)}
        if row["answer"].strip().isalpha() and tokenizer.encode(row["prompt"] + row["answer"]) == prompt + answer:
            right += [] if number % 2 else [len(rows)]
            rows.append(row)
    assert 0 < len(right) < len(rows)
    assert kept(rows, mend=False) == right


def test_sets_of_answers_are_compared_by_their_summed_probability(model, kept):
    rows, right = [], []
    for number, prompt in enumerate(PROMPTS):
        probabilities, tokens = model(torch.tensor([prompt])).logits[0, -1].softmax(-1).topk(200)
        rows.append({"prompt": prompt, "answer": tokens[1:].tolist(), "wrong": tokens[:1].tolist()})
        right += [number] if probabilities[1:].sum() > probabilities[0] else []
    assert right and kept(rows) == right


def test_a_row_without_an_answer_is_set_aside(ranked, kept):
    rows = [{"prompt": prompt, "answer": ranked(prompt)[0]} for prompt in PROMPTS[:2]]
    assert kept([{"prompt": PROMPTS[2]}, *rows]) == [1, 2]
