"""The experiments that take a program: alignment, counterexamples and replacement."""

import random
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import planted
from support.hypotheses import small
from support.oracle import Oracle
from support.session import Session, record, refusal

from glassbox.edits.spelling import spelling_rule
from glassbox.programs.das import MAX_PASSES, SubspaceSearch
from glassbox.programs.pairs import PairFinder
from glassbox.programs.sandbox import sandboxed
from glassbox.programs.selectors import real_patterns
from glassbox.programs.source import Program

BY_LABEL = "def predict(tokens, prompt):\n    return tokens[1 + label(tokens, prompt)]\n"


@pytest.fixture
def model(plant):
    return plant("pointer")


@pytest.fixture
def pointer(lab, model):
    return Session(lab, model.folder)


@pytest.mark.plots
def test_alignment_finds_where_a_step_lives_and_saves_the_least_subspace(pointer, model):
    rows = {"name": "rows", "rows": model.rows(200)}
    found = pointer.run("alignment", rows, predict=model.program, step="slot", name="slot", das=False)
    assert {site for site, accuracy in found["effects"].items() if accuracy > 0.8} == {"resid0@0", "resid1@end"}
    summary = found["summary"]
    assert [summary[key] for key in ("found", "rank", "accuracy", "held_out")] == [True, 3, 1, "tokens"]
    assert summary["shuffled"] < 0.6

    reply = pointer.verify(rows, model.program, model.circuit, variables={"slot": [summary["site"]]})
    assert reply["explains"] == "variables"
    heads = pointer.run("alignment", rows, predict=model.program, step="slot", sites="heads@end")
    assert (heads["summary"]["best_whole_site"] in model.variables["slot"], heads["summary"]["found"]) == (True, False)


@pytest.mark.parametrize("damage", ["deleted", "cut short", "other numbers"])
def test_a_saved_subspace_is_refused_once_its_file_is_damaged(tmp_path, pointer, model, damage):
    found = pointer.run("alignment", model.rows(96), predict=model.program, step="slot", name="slot", das=False)
    (path,) = tmp_path.rglob("slot.safetensors")
    whole = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        path.write_bytes(whole[:-4] + (b"" if damage == "cut short" else b"1234"))
    error = refusal(pointer.run, "ablation", model.rows(96), sites=[found["summary"]["site"]])
    assert (error.code, str(path) in error.message) == ("damaged", True)
    path.write_bytes(whole)
    assert pointer.run("ablation", model.rows(96), sites=[found["summary"]["site"]])["effects"]


def test_das_finds_a_subspace_where_the_difference_of_means_fails(lab, tmp_path, monkeypatch):
    """One layer brings both summands, and in these rows they mostly go together, so their means are mixed up."""
    builder = planted.Builder(0, 2, left=4, right=4)
    for space, position in (("left", 0), ("right", 2)):
        builder.fetch(0, builder.read("position", lambda _, at=position: at), lambda word: word % 4, space)
    builder.table(1, "left", "right", lambda left, right: (left + right) % 4)
    adder = planted.adder(tmp_path / "rows")
    rows = [
        row for at, row in enumerate(adder.rows(600)) if (row["prompt"][0] - row["prompt"][2]) % 4 == 0 or at % 6 == 0
    ]
    session = Session(lab, builder.save(tmp_path / "model"))
    trainings, train = [], SubspaceSearch.trained
    monkeypatch.setattr(SubspaceSearch, "trained", lambda *given: trainings.append(train(*given)) or trainings[-1])
    found = session.run("alignment", rows, predict=adder.program, step="left", sites=["resid1@end"])
    assert [found["summary"][key] for key in ("found", "method", "rank")] == [True, "DAS", 4]
    assert found["ranks"]["difference of means, rank 3"]["value"] < 0.8
    *_, chosen, shuffled = trainings
    assert shuffled.passes == chosen.passes < MAX_PASSES


@pytest.mark.parametrize(("hits", "serves", "is_sampled"), [(64, 1, 1), (52, 1, 0), (51, 0, 0), (8, 0, 1)])
def test_a_sample_decides_whether_corrupt_prompts_serve_only_where_it_is_plain(hits, serves, is_sampled):
    shown = []
    finder = SimpleNamespace(_agreement=lambda runs: shown.extend(runs) or [run < hits for run in runs])
    assert PairFinder._agrees_on_most(finder, range(64), 64) == serves
    assert (len(shown) < 64) == is_sampled


def test_a_subspace_is_patched_in_each_of_a_run_of_layers(lab, tmp_path):
    """The summand reaches the last token twice, in two layers, so one layer's patch carries only half of it."""
    builder = planted.Builder(0, 3, early=4, late=4)
    for layer, space in enumerate(("early", "late")):
        builder.fetch(layer, builder.read("position", lambda _: 0), lambda word: word % 4, space)
    both = builder.read("early", lambda slot: 1 + slot) + builder.read("late", lambda slot: 1 + slot)
    builder.fetch(2, both, lambda word: word, "output")
    pointer = planted.pointer(tmp_path / "rows")
    session = Session(lab, builder.save(tmp_path / "model"))
    params = {"predict": pointer.program, "step": "slot", "das": False}
    rows = {"name": "rows", "rows": pointer.rows(200)}

    assert not session.run("alignment", rows, sites=["resid1@end"], **params)["summary"]["found"]
    found = session.run("alignment", rows, sites=["resid1@end", "resid2@end"], together=True, name="slot", **params)
    assert found["summary"]["carriers"] == ["resid1:slot@end", "resid2:slot@end"]
    tested = session.run("interchange", rows, predict=pointer.program, step="slot", sites=found["summary"]["carriers"])
    assert (tested["summary"]["status"], tested["summary"]["idle"]) == ("confirmed", ["resid1:slot@end"])

    scattered = {"sites": ["resid1@0", "resid2@end"], "together": True}
    assert "at one position" in refusal(session.run, "alignment", rows, **scattered, **params).message


def test_the_further_tokens_of_a_mean_are_none_that_verification_uses(pointer, model):
    dataset = {"name": "rows", "rows": [row for row in model.rows(3000) if max(row["prompt"][:-1]) < 16][:200]}
    found = pointer.run("alignment", dataset, predict=model.program, step="slot", sites=["resid1@end"], das=False)
    further = {prompt[0] for prompt in found["spent"] if prompt[0] >= 16}
    table = {str(word): word % 4 for word in {*range(16), *further}}
    program = model.program.replace("int(tokens[0]) % 4", f"{table}.get(tokens[0], 0)")
    reply = pointer.verify(dataset, program, model.circuit, variables=model.variables)
    assert further
    assert (reply["verdict"], reply["shifted"]["passed"]) == ("partial", False)


def test_a_lookup_covers_tokens_that_no_row_had(lab, tmp_path):
    model = planted.embedded_pointer(tmp_path / "model")
    rows = [row | {"label": row["prompt"][1] % 4} for row in model.rows(400)]
    seen, unseen = ([row for row in rows if (row["prompt"][1] < 16) == side] for side in (True, False))
    session = Session(lab, model.folder)
    by_label = BY_LABEL.replace("1 +", "2 +")
    found = session.run(
        "alignment", seen[:128], predict=by_label, step="label", sites=["resid0@1"], name="slot", das=False
    )
    assert (found["summary"]["found"], found["summary"]["lookup"]) == (True, True)

    source = (
        "def slot(tokens, prompt):\n    return lookup('slot', tokens[1])\n"
        "def predict(tokens, prompt):\n    return tokens[2 + slot(tokens, prompt)]\n"
    )
    dataset = {"name": "unseen", "rows": unseen, "holdout": 1}
    reply = session.verify(dataset, source, model.circuit, variables=model.variables)
    assert (reply["checks"]["agreement"]["value"], reply["mechanism"]) == (1, "confirmed")
    assert (
        "Run alignment with that name"
        in refusal(session.verify, dataset, source.replace("'slot'", "'x'"), model.stages[1]).message
    )


def test_no_subspace_is_found_in_random_weights(lab, model):
    session = Session(lab, small.untrained_subject(model).model)
    found = session.run("alignment", model.rows(96), predict=model.program, step="slot", sites=["resid1@end"])
    assert not found["summary"]["found"]


def test_counterexamples_refute_a_table_and_tell_it_from_the_rule(pointer, model):
    rows = [row for row in model.rows(300) if row["prompt"][0] < 8]
    table = model.program.replace(
        "int(tokens[0]) % 4", f"{ {str(word): word % 4 for word in range(8)} }.get(tokens[0], 0)"
    )
    found = pointer.run("counterexamples", rows, predict=table, rival=model.program)
    summary = found["summary"]
    assert (summary["rival_agreement"], summary["sides_with_predict"]) == (1, 0)
    assert summary["sides_with_rival"] == len(found["disagreements"]) == len(found["apart"]) > 8
    for miss in found["disagreements"]:
        prompt = list(map(int, miss["prompt"].split()))
        assert (prompt[0] >= 8, miss["model"]) == (True, str(model.rule(prompt)))
    assert set(found["effects"]) == {"unseen values", "other lengths", "other orders"}


def test_a_table_of_the_counterexamples_does_not_pass_verification(pointer, model):
    dataset = {"name": "rows", "rows": [row for row in model.rows(600) if row["prompt"][0] < 8]}

    def with_table(words):
        return model.program.replace(
            "int(tokens[0]) % 4", f"{ {str(word): word % 4 for word in words} }.get(tokens[0], 0)"
        )

    found = pointer.run("counterexamples", dataset, predict=with_table(range(8)), count=200)
    shown = {int(miss["prompt"].split()[0]) for miss in found["disagreements"] if miss["shift"] == "unseen values"}
    reply = pointer.verify(dataset, with_table({*range(8), *shown}), model.circuit, variables=model.variables)
    assert (reply["verdict"], reply["explains"], reply["shifted"]["passed"]) == ("partial", None, False)
    assert set(map(tuple, found["spent"])).isdisjoint(tuple(row["prompt"]) for row in record(reply)["examples"])


def test_unseen_values_reach_the_one_token_that_a_program_reads_in_a_long_prompt(lab, tmp_path):
    draw, marker, known = random.Random(0), planted.OPEN, range(4)
    builder = planted.Builder(0, 1)
    builder.state["pos_embed.W_pos"] = torch.zeros(200, builder.width)
    session, rows = Session(lab, builder.save(tmp_path / "model")), []
    for _ in range(16):
        prompt = [*draw.choices(range(4, 12), k=198), planted.EQUALS]
        at = draw.randrange(190)
        prompt[at : at + 2] = marker, draw.choice(known)
        rows.append({"prompt": prompt, "answer": prompt[at + 1]})
    program = (
        f"def behind(tokens, prompt):\n    return tokens.index('{marker}') + 1\n"
        "def predict(tokens, prompt):\n    return tokens[behind(tokens, prompt)]\n"
    )
    shifted = session.run("counterexamples", rows, predict=program, count=16)["shifted"]
    read = [row["tokens"][row["tokens"].index(str(marker)) + 1] for row in shifted if row["shift"] == "unseen values"]
    assert sum(int(token) not in known for token in read) >= 8


@pytest.mark.parametrize("backwards", [False, True])
def test_a_selector_scores_a_prompt_of_a_thousand_tokens(backwards):
    source = (
        "def gap(query, key):\n    return query.position - key.position\ndef predict(tokens, prompt):\n    return ''"
    )
    held = [{"token": "a", "position": position} for position in range(1000)]
    with sandboxed(Program(source)) as sandbox:
        assert sandbox.scores("gap", held, held, backwards) == [list(range(at, -1, -1)) for at in range(1000)]


def test_a_spelling_rule_is_found_only_where_one_fits():
    words = [(f" {noun}{ending}", (len(ending),)) for noun in ("cat", "dog", "hen", "cow") for ending in ("", "s")]
    rule = spelling_rule(words)
    assert [rule.is_broken_by(*each) for each in ((" mice", (1,)), (" bus", (0,)), (" pigs", (1,)))] == [
        True,
        True,
        False,
    ]
    assert spelling_rule([(word, (number,)) for number, (word, _) in enumerate(words)]) is None


@pytest.mark.plots
def test_tables_over_the_variables_stand_in_for_an_mlp(lab, plant):
    model = plant("adder")
    truth, session = small.planted_subject("adder", model).truth, Session(lab, model.folder)

    def recovered(*steps):
        variables = {step: truth.variables[step] for step in steps}
        params = {"predict": truth.predict, "selectors": truth.selectors, "circuit": truth.circuit}
        return session.run("replacement", model.rows(256), variables=variables, **params)["summary"]

    both, one = recovered("left", "right"), recovered("left")
    assert (both["tables"] > 0.99, one["tables"] < 0.2) == (True, True)
    assert (both["recovered"] > 0.99, abs(both["beyond_mean_pattern"]) < 0.01) == (True, True)


def test_an_answer_may_have_several_tokens(gpt2, checkpoint):
    oracle, pieces = Oracle(checkpoint("gpt2")), transformers.AutoTokenizer.from_pretrained(checkpoint("gpt2"))
    rows, outputs = [], {}
    for token in range(260, len(pieces)):
        ids = [token, 270]
        for _ in range(2):
            ids.append(int(oracle.run(ids)[0][-1].argmax()))
        if (
            max(ids) < len(pieces)
            and "\ufffd" not in "".join(map(pieces.decode, ids))
            and pieces.encode(pieces.decode(ids[2:])) == ids[2:]
        ):
            rows.append({"prompt": ids[:2], "answer": ids[2]})
            outputs[pieces.decode(ids[:2])] = pieces.decode(ids[2:])
    source = f"def predict(tokens, prompt):\n    return {outputs!r}[prompt]"
    for name, program, agreement in (("right", source, 1), ("wrong", source + " + ' the'", 0)):
        half = rows[agreement::2]
        reply = gpt2.verify({"name": name, "rows": half, "holdout": 1}, program, ["0.1"])
        assert reply["checks"]["agreement"]["value"] == agreement, reply["first_misses"]


def test_a_replacement_is_refused_where_a_heads_own_pattern_changes_the_output(pointer, model, monkeypatch):
    truth = small.planted_subject("pointer", model).truth
    monkeypatch.setattr(
        "glassbox.programs.replacement.real_patterns",
        lambda *given: [pattern / 8 for pattern in real_patterns(*given)],
    )
    error = refusal(pointer.run, "replacement", model.rows(16), predict=truth.predict, selectors=truth.selectors)
    assert (error.code, "own patterns" in error.message) == ("unsupported", True)
