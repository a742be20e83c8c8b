"""`information_flow` and `cue_features`, against the oracle and on models whose algorithms are planted."""

import random

import numpy as np
import pytest
from support import planted
from support.session import Session, close, pairs, refusal


def bare(model, count):
    return [{key: row[key] for key in ("prompt", "answer", "wrong")} for row in model.rows(count)]


def on(lab, model):
    return Session(lab, model.folder)


def test_a_stages_effect_is_that_of_patching_it_from_the_counterfactual(session, oracle):
    def logits(prompt, change=None):
        return oracle.run(prompt, change)[0][-1]

    rows = []
    for row in pairs((7,) * 8):
        corrupt = [*row["corrupt"][:-1], row["prompt"][-1]]
        gain = logits(row["prompt"]) - logits(corrupt)
        wrong = int(gain.masked_fill(logits(row["prompt"]) >= logits(row["prompt"])[gain.argmax()], np.inf).argmin())
        rows.append(row | {"corrupt": corrupt, "answer": int(gain.argmax()), "wrong": wrong})
    found = session.run("information_flow", rows)
    assert (found["summary"]["counterfactuals"], found["per_row"]["cue"]) == ("given", [[3]] * 8)

    def patched(row, sites, position):
        def of(name, columns):
            def change(value):
                value = value.clone()
                for each in columns:
                    value[position, each] = oracle.run(row["corrupt"])[1][name][position, each]
                return value

            return change

        columns = {}
        for site in sites:
            layer, _, head = site.partition(".")
            name = f"z{layer}" if head else site
            width = oracle.run(row["prompt"])[1][name].shape[1] // (oracle.heads(int(layer)) if head else 1)
            columns.setdefault(name, []).append(slice(int(head or 0) * width, (int(head or 0) + 1) * width))
        return logits(row["prompt"], {name: of(name, each) for name, each in columns.items()})

    def lost(of_row):
        changes = [(logits(row["prompt"]) - of_row(row), row) for row in rows[4:]]
        return sum(float(change[row["answer"]] - change[row["wrong"]]) for change, row in changes)

    positions = {"cue": 3, "after the cue": 4, "between": 5, "end": 6}
    assert any(stage["at"] == "end" and stage["source"] for stage in found["stages"])
    for stage in found["stages"]:
        expected = lost(lambda row, stage=stage: patched(row, stage["sites"], positions[stage["at"]]))
        close(stage["effect"]["value"], expected / lost(lambda row: logits(row["corrupt"])), 2e-3)


def test_from_bare_rows_of_any_length_it_finds_the_cue_and_the_heads_that_move_it(lab, tmp_path):
    model = planted.marked(tmp_path / "model")
    rows = bare(model, 48)
    found = on(lab, model).run("information_flow", rows)
    assert found["per_row"]["cue"] == [[next(at for at, word in enumerate(row["prompt"]) if word < 12)] for row in rows]
    (stage,) = found["stages"]
    assert (sorted(stage["sites"]), stage["source"], stage["at"]) == (sorted(model.circuit), "cue", "end")
    close([stage["effect"]["value"], found["summary"]["share"]], [1, 1], 0.05)


def test_a_head_whose_query_changes_reads_at_its_own_position(lab, plant):
    model = plant("pointer")
    rows = []
    for row in model.rows(32):
        corrupt = [next(word for word in range(24) if word not in row["prompt"] and (word - row["prompt"][0]) % 4)]
        corrupt += row["prompt"][1:]
        rows.append(row | {"corrupt": corrupt, "wrong": model.rule(corrupt)})
    stages = on(lab, model).run("information_flow", rows)["stages"]
    found = {stage["source"]: sorted(stage["sites"]) for stage in stages}
    assert found == dict(zip(("cue", "end"), map(sorted, model.stages), strict=True))


@pytest.mark.parametrize("count", [1, 5])
def test_features_select_one_cue_or_sum_spread_evidence(lab, tmp_path, count):
    model = planted.marked(tmp_path / "model", count=count)
    session = on(lab, model)
    rows = [
        row
        for row in bare(model, 400)
        if sum(w < 12 and w % model.outputs == row["answer"] for w in row["prompt"]) >= min(count, 4)
    ]
    summary = session.run("cue_features", rows, name="cue")["summary"]
    assert summary["averages"] == (count > 1)
    for each in summary["classes"]:
        assert each["cues"]
        assert all(int(word) < 12 and int(word) % model.outputs == int(each["name"]) for word in each["cues"])
    assert all(int(word) >= 12 for word in summary["passes_over"])


def test_a_score_alone_selects_the_cue_of_other_prompts(lab, tmp_path):
    model = planted.marked(tmp_path / "model")
    session, rows = on(lab, model), bare(model, 160)
    summary = session.run("cue_features", rows[:96], name="cue", score_only=True)["summary"]
    (readout,) = summary["readouts"]
    assert summary["classes"] == []
    score = 'feature("cue.score", at)' if readout["in_context"] else 'lookup("cue.score", tokens[at])'

    def agreement(pick):
        at = f"{pick}(range(len(tokens)), key=lambda at: {score} + {summary['recency']} * at)"
        source = f"def predict(tokens, prompt):\n    return str(int(tokens[{at}]) % 3)\n"
        return session.run("program", rows[96:], predict=source)["summary"]["agreement"]

    assert agreement("max") == 1
    assert agreement("min") < 0.6


def test_promote_ranks_any_candidates_by_the_direction_of_a_class(lab, tmp_path):
    model = planted.marked(tmp_path / "model")
    session = on(lab, model)
    session.run("cue_features", bare(model, 96), name="cue")
    dataset = {"name": "choice", "rows": bare(model, 200)[96:], "candidates": True, "holdout": 1}

    def agreement(shift):
        cue = "min(map(int, tokens))"
        source = f'def predict(tokens, prompt):\n    return promote("cue", str(({cue} + {shift}) % 3))\n'
        reply = session.verify(
            dataset | {"name": f"choice{shift}", "rows": dataset["rows"][shift::2]}, source, model.circuit
        )
        return reply["checks"]["agreement"]["value"]

    assert agreement(0) == 1
    assert agreement(1) < 0.75
    for call, words in (
        ('promote("cue", "7")', "has no class '7'"),
        ('promote("other", "0")', "cue_features saves them"),
        ('str(feature("cue.missing", 0))', "No feature 'cue.missing'"),
    ):
        source = f"def predict(tokens, prompt):\n    return {call}\n"
        assert words in refusal(session.run, "program", bare(model, 8), predict=source).message


def test_what_cannot_be_measured_is_refused_with_a_remedy(lab, plant):
    model = plant("pointer")
    session = on(lab, model)
    rows = bare(model, 200)
    assert (
        "use table"
        in refusal(
            session.run, "cue_features", [{"prompt": r["prompt"], "answer": r["answer"]} for r in rows], name="cue"
        ).message
    )
    swapped = [row | {"answer": row["wrong"], "wrong": row["answer"]} for row in random.Random(0).sample(rows, 16)]
    assert "check with baseline" in refusal(session.run, "information_flow", swapped).message
