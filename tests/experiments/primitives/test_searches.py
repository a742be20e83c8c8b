"""The primitives that search: edits of the prompt, tables, pruning, and sets of carriers."""

import random
from itertools import chain

import pytest
from support.oracle import Oracle
from support.planted import WORDS, Builder, at_end
from support.session import Session, close, pairs, refusal


def test_prompt_edits_give_the_models_own_probabilities(gpt2, checkpoint):
    oracle, rows = Oracle(checkpoint("gpt2")), pairs(lengths=(6,) * 4 + (30,) * 2)
    rows = [row | {"prompt": [40 + token % 50 for token in row["prompt"]]} for row in rows]  # Each has its own text.
    found = gpt2.run("prompt_edits", rows, places=3)
    table = gpt2.run("tokens", rows)["per_row"]
    piece = dict(zip(chain(*table["tokens"]), chain(*table["ids"]), strict=True))
    replaced = [edit for edit in found["prompts"] if edit["edit"] == "replaced"]
    assert len(replaced) == 3 * len(rows)
    for edit in replaced:
        ids = list(rows[edit["row"]]["prompt"])
        ((at, token),) = edit["tokens"].items()
        ids[int(at)] = piece[token]
        close(max(edit["says"].values()), oracle.run(ids)[0][-1].softmax(-1).max())


def test_prompt_edits_find_the_tokens_that_matter(lab, plant):
    model = plant("adder")
    effects = Session(lab, model.folder).run("prompt_edits", model.rows(48))["effects"]
    assert {position for position, effect in effects.items() if effect > 0.1} == {"-5", "-3"}


def first_word_rows(model, words, others):
    """The adder's output follows from its first word, and from its third, which has few values here."""
    draw = random.Random(0)
    prompts = [[word, draw.choice(others), third, draw.choice(others), 25] for word in words for third in (1, 2)]
    return [{"prompt": prompt, "answer": model.rule(prompt)} for prompt in prompts]


def test_a_table_has_the_models_entries_and_its_lookup_covers_new_tokens(lab, plant):
    model = plant("adder")
    session = Session(lab, model.folder)
    found = session.run("table", first_word_rows(model, range(4, 12), range(16, 22)), at=0, by=2, name="sums")
    assert found["entries"] == {str(a): {str(b): str((a + b) % 4) for b in (1, 2)} for a in range(4, 12)}
    assert (found["summary"]["agreement"], found["summary"]["classes"], found["summary"]["size"]) == (1, 4, 16)
    assert (
        session.run("table", first_word_rows(model, range(4, 12), range(16, 22)), at=0)["summary"]["agreement"] == 0.5
    )

    program = 'def predict(tokens, prompt):\n    return lookup("sums", tokens[0])[tokens[2]]'
    unseen = {"name": "unseen", "rows": first_word_rows(model, range(12, 20), [22, 23]), "holdout": 1}
    reply = session.verify(unseen, program, model.circuit)
    assert reply["checks"]["agreement"]["value"] == 1
    assert any("is memorised" in caveat for caveat in reply["caveats"])


def test_a_lookup_gets_no_credit_on_the_very_prompt_that_it_is_read_from(lab, plant):
    model = plant("adder")
    session = Session(lab, model.folder)
    assert "cannot test a table" in refusal(session.run, "table", first_word_rows(model, range(8), [20]), at=0).message
    frames = session.run("table", first_word_rows(model, range(4, 12), range(16, 24)), at=0, by=2, name="sums")["table"]
    prompts = [[word, *frame["prompt"][1:]] for frame in frames["frames"] for word in range(12, 16)]
    program = 'def predict(tokens, prompt):\n    return lookup("sums", tokens[0])[tokens[2]]'
    unseen = {"name": "unseen", "rows": [{"prompt": ids, "answer": model.rule(ids)} for ids in prompts], "holdout": 1}
    assert session.verify(unseen, program, model.circuit)["checks"]["agreement"]["value"] == 0


@pytest.mark.parametrize("is_exact", [True, False])
def test_pruning_finds_a_planted_circuit_at_its_positions(lab, plant, monkeypatch, is_exact):
    if not is_exact:
        monkeypatch.setattr("glassbox.methods.pruning._EXACT_FLOPS", 0)
    model = plant("adder")
    session, rows = Session(lab, model.folder), model.rows(32)
    idle = next(head for head in model.heads if head not in model.circuit)
    summary = session.run("pruning", rows, spare=[f"{idle}@1"])["summary"]
    assert (sorted(summary["circuit"]), summary["exact"]) == (sorted([*at_end(model.circuit), f"{idle}@1"]), is_exact)
    close(summary["share"], session.run("ablation", rows, sites=summary["circuit"], keep=True)["summary"]["share"])
    assert refusal(session.run, "pruning", rows, spare=["resid1"]).code == "bad_site"


def test_where_the_last_token_decides_the_circuit_holds_no_head(lab, tmp_path):
    model = Builder(0, 2)
    model.table(1, "token", "position", lambda word, _: word % 4)
    draw = random.Random(0)
    prompts = [draw.sample(range(WORDS), 4) for _ in range(32)]
    rows = [{"prompt": prompt, "answer": prompt[-1] % 4, "wrong": (prompt[-1] + 1) % 4} for prompt in prompts]
    assert Session(lab, model.save(tmp_path / "model")).run("pruning", rows)["summary"]["circuit"] == ["mlp1@end"]


def test_alignment_finds_the_heads_that_carry_a_step_together(lab, plant):
    model = plant("two_hops")
    session, rows = Session(lab, model.folder), model.rows(64)
    for step, sites in model.variables.items():
        summary = session.run("alignment", rows, predict=model.program, step=step, sites="heads@end", together=True)
        assert (summary["summary"]["found"], sorted(summary["summary"]["carriers"])) == (True, sorted(sites))
    later = [f"2.{head}@end" for head in range(8)]
    assert not session.run("alignment", rows, predict=model.program, step="first", sites=later, together=True)[
        "summary"
    ]["found"]


def test_a_program_names_positions_for_any_primitive(lab, plant):
    model = plant("pointer")
    session, rows = Session(lab, model.folder), model.rows(16)
    program = f"{model.program}\ndef target(tokens, prompt):\n    return 1 + slot(tokens, prompt)"
    found = session.run("attention", rows, sites=model.stages[1], key="target", locate=program)
    close(list(found["effects"].values()), 1, within=1e-3)
    assert refusal(session.run, "attention", rows, key="target").code == "bad_dataset"
