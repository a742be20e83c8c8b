"""The tools' replies and refusals."""

import copy
import json
import pickle
import shutil
from operator import itemgetter, methodcaller

import pytest
from support import zoo
from support.session import Session, close, pairs, refusal

from glassbox import Lab

ROWS = {"name": "rows", "rows": pairs(), "holdout": 0}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def experiment(primitive="ablation", dataset=ROWS, **params):
    return "run_experiment", {"primitive": primitive, "dataset": dataset, "params": params}


@pytest.mark.parametrize(
    ("call", "code", "remedy"),
    [
        (experiment("ablaton"), "bad_argument", "Did you mean 'ablation'?"),
        (experiment(site=["0.1"]), "bad_argument", "Did you mean 'sites'?"),
        (experiment(sites=[0.1]), "bad_argument", "A site is a string"),
        (experiment(sites=["0.1"], mode="means"), "bad_argument", "'mean'"),
        (experiment(sites=["0.4"]), "bad_site", "heads 0 to 3"),
        (experiment(sites=["7.0"]), "bad_site", "from 0 to 2"),
        (experiment(sites=["head"]), "bad_site", "Did you mean 'heads'?"),
        (experiment(sites=["0.1@S2"]), "bad_dataset", "Use end"),
        (experiment("baseline", "rowz"), "not_found", "Did you mean 'rows'?"),
        (experiment("baseline", {"name": "x", "path": "none.csv"}), "bad_file", "working folder"),
        (experiment("baseline", {"name": "x", "rows": [{"prompt": [9999]}]}), "bad_dataset", "outside the vocabulary"),
        (experiment("baseline", {"name": "rows", "rows": pairs(seed=1)}), "bad_dataset", "another name"),
        (("load_model", {"model": "./no/such/folder"}), "bad_model", "list_models"),
        (("load_model", {"model": "gpt2", "backend": "local"}), "bad_argument", "local-full"),
        (("load_model", {"model": "gpt2", "device": "tpu"}), "bad_argument", "Use auto or cpu"),
        (("get_plot", {"id": "e9"}), "not_found", "Choose from"),
        (("notebook_read", {"id": "e1", "field": "sumary"}), "not_found", "Did you mean 'summary'?"),
        (("notebook_append", {"text": "It copies.", "kind": "finding"}), "bad_claim", "must cite"),
        (("verify_hypothesis", {"dataset": "rows", "predict": "def f(:", "circuit": ["0.1"]}), "bad_program", "line 1"),
    ],
)
def test_a_refusal_names_the_remedy_and_leaves_the_folder_as_it_was(gpt2, tmp_path, call, code, remedy):
    gpt2.run("baseline", ROWS)
    before = files(tmp_path)
    error = refusal(getattr(gpt2.lab, call[0]), investigation=gpt2.name, **call[1])
    assert (error.code, remedy in error.message) == (code, True), error.message
    assert files(tmp_path) == before
    assert gpt2.run("baseline", "rows")["id"] == "e2"


@pytest.mark.parametrize("name", ["../out", "a/b", "", ".hidden", "nul", "C:\\x"])
def test_an_investigations_name_cannot_leave_the_home(lab, name):
    assert refusal(lab.notebook_append, "A note.", investigation=name).code == "bad_argument"


def test_tokens_and_refused_calls_are_free_and_the_budget_is_enforced(lab, checkpoint):
    session = Session(lab, checkpoint("gpt2"), budget=1)
    session.run("tokens", ROWS)
    refusal(session.run, "ablation", ROWS, sites=["9.0"])
    session.run("baseline", ROWS)
    assert refusal(session.run, "baseline", ROWS).code == "budget_spent"
    assert session.run("tokens", ROWS)["rows"] == 5


def test_a_site_keeps_the_spelling_that_it_was_asked_by(gpt2):
    spellings = ["1.2", "L1H2", "blocks.1.attn.hook_z[2]"]
    effects = gpt2.run("activation_patching", ROWS, sites=spellings)["effects"]
    assert list(effects) == spellings
    close(list(effects.values()), [effects["1.2"]] * 3)


def test_other_weights_cannot_continue_an_investigation(lab, tmp_path):
    session = Session(lab, zoo.save("gpt2", tmp_path / "model"))
    session.run("baseline", ROWS)
    zoo.save("gpt2", tmp_path / "model", seed=1)
    assert "other weights" in refusal(session.run, "baseline", ROWS).message


def test_a_moved_investigation_opens_and_holds_no_absolute_path(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    before = Session(Lab(first / "home"), zoo.save("gpt2", first / "model")).run("baseline", ROWS)
    shutil.move(first, second)
    assert Lab(second / "home").run_experiment("baseline", "rows", investigation="test")["summary"]["clean"] == (
        pytest.approx(before["summary"]["clean"], rel=1e-5)
    )
    assert not any(str(tmp_path).encode() in data for data in files(second / "home").values())


def test_list_models_finds_folders(lab, tmp_path):
    zoo.save("llama", tmp_path / "models" / "mine")
    (tmp_path / "config.json").write_text("[]")
    found = [each for each in lab.list_models(folder=str(tmp_path))["models"] if each["where"] == "folder"]
    assert [(each["model"], each["family"]) for each in found] == [(str(tmp_path / "models" / "mine"), "llama")]


def test_a_long_field_is_read_whole_over_pages(gpt2):
    whole = gpt2.run("attribution_patching", ROWS, sites="neurons", positions="each")["effect_intervals"]
    first = gpt2.lab.notebook_read("e1", "effect_intervals", investigation=gpt2.name)
    pages = [
        gpt2.lab.notebook_read("e1", "effect_intervals", page=n + 1, investigation=gpt2.name)
        for n in range(first["pages"])
    ]
    assert len(pages) > 1
    assert [name for page in pages for name in page["value"]] == list(whole)
    assert max(len(json.dumps(page)) for page in pages) < 15_000


def test_a_reply_is_a_plain_dict_to_pickle_and_json(gpt2):
    reply = gpt2.lab.run_experiment("baseline", gpt2.dataset(pairs()), investigation=gpt2.name)
    assert pickle.loads(pickle.dumps(reply)) == json.loads(json.dumps(reply)) == reply


def test_a_stored_dataset_takes_other_options_under_another_name_and_keeps_its_split(gpt2):
    first = gpt2.run("tokens", {"name": "mine", "rows": pairs((7,) * 12)})
    again = gpt2.run("tokens", {"name": "choice", "task": "mine", "candidates": True})
    assert again["per_row"] == first["per_row"]
    assert (again["summary"]["candidates"], again["summary"]["sealed"]) == (True, first["summary"]["sealed"])
    assert first["summary"]["sealed"] > 0
    late = refusal(gpt2.run, "tokens", {"name": "late", "task": "mine", "columns": {"prompt": "text"}})
    assert "give them again" in late.message


def test_a_plot_is_drawn_however_its_path_is_read(gpt2, tmp_path):
    readers = [dict, repr, json.dumps, pickle.dumps, copy.copy, dict.copy, lambda reply: {**reply}]
    readers += [lambda reply: reply | {}, methodcaller("get", "plot"), methodcaller("pop", "plot"), itemgetter("plot")]
    for read in [*readers, methodcaller("values")]:
        reply = gpt2.lab.run_experiment("tokens", gpt2.dataset(pairs()), investigation="test")
        plot = tmp_path / f"home/test/plots/{reply['id']}.png"
        assert not plot.exists()
        read(reply)
        assert plot.exists()
