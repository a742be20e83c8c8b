"""An ordinary mistake gives a clear error or none, and leaves the investigation usable."""

import errno
import json
from pathlib import Path

import pytest
import torch
from support import zoo
from support.oracle import Oracle
from support.session import Session, close, pairs, refusal

from glassbox.tools.call import call

ROWS = pairs()
DEEP = "def deep():\n    x = []\n    for _ in range(500):\n        x = [x]\n    return x\n"


@pytest.mark.parametrize("value", ["10**5000", "'x' * 5_000_000", "['x'] * 1_000_001", "deep()"])
def test_what_a_program_returns_has_a_limit(gpt2, value):
    as_output = f"{DEEP}def predict(tokens, prompt):\n    return {value}"
    predict = "def predict(tokens, prompt):\n    return s(tokens, prompt) and 'a'"
    as_step = f"{DEEP}def s(tokens, prompt):\n    return {value}\n{predict}"
    for program, variables in ((as_output, {}), (as_step, {"s": ["0.0"]})):
        error = refusal(gpt2.verify, {"name": "rows", "rows": ROWS}, program, ["0.0"], variables=variables)
        assert (error.code, "over" in error.message, len(error.message) < 400) == ("bad_program", True, True)


def test_a_plot_that_finds_no_room_does_not_fail_the_call(gpt2, monkeypatch):
    replace = Path.replace

    def without_room(draft, path):
        if path.suffix == ".png":
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(draft, path)

    arguments = {"primitive": "baseline", "dataset": gpt2.dataset(ROWS), "investigation": "test"}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", without_room)
        reply = call(gpt2.lab, "run_experiment", arguments)
    assert (reply["id"], reply["plot"]) == ("e1", None) and "No space left" in reply["notes"][-1]
    assert Path(gpt2.lab.get_plot("e1", investigation="test")["path"]).is_file()


def test_paths_that_open_with_a_tilde_and_lists_of_paths_outside_the_roots(gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.txt").write_text("the cat sat")

    def error(path):
        arguments = {"primitive": "tokens", "dataset": {"name": "x", "path": path}, "investigation": "test"}
        return call(gpt2.lab, "run_experiment", arguments, is_served=True)["error"]["message"]

    assert "There is no file '~$rows.xlsx'" in error("~$rows.xlsx")
    assert "outside the folders" in error(["rows.txt", "../other.txt"])


def test_text_stays_text_in_notes_and_reports(gpt2):
    gpt2.run("baseline", [{"prompt": "a \x1b[2J \u202e cat", "answer": " sat"}])
    text = "Print {x1.shape} and {v1.shape} \x1b[2J \u202e"
    assert gpt2.lab.notebook_append(text, investigation="test")["text"] == text
    report = gpt2.lab.write_report(title=text, investigation="test")
    for page in (Path(report[kind]).read_text("utf-8") for kind in ("report", "html")):
        assert "\x1b" not in page and "\u202e" not in page and "u202e" in page


def test_a_hook_that_is_added_later_counts_for_as_long_as_it_is_there(lab):
    model = zoo.build("llama")
    session = Session(lab, model)
    before = session.run("baseline", ROWS)["per_row"]["clean"]
    with model.model.layers[0].register_forward_hook(lambda _, __, output: output.flip(-1)):
        hooked = session.run("baseline", ROWS)
        logits = [model(torch.tensor([row["prompt"]])).logits[0, -1] for row in ROWS]
    close(hooked["per_row"]["clean"], [x[row["answer"]] - x[row["wrong"]] for x, row in zip(logits, ROWS, strict=True)])
    model(torch.tensor([[3, 4]]), output_hidden_states=True)
    after = session.run("baseline", ROWS)
    close(after["per_row"]["clean"], before)
    assert "hooks have changed" in hooked["notes"][-1] and not after["notes"]


def test_gradients_under_inference_mode(lab, checkpoint):
    with torch.inference_mode():
        found = Session(lab, checkpoint("llama")).run("attribution_patching", ROWS)["effects"]
        made_inside = Session(lab, zoo.build("llama"), "inside")
    assert "inference_mode" in refusal(made_inside.run, "attribution_patching", ROWS).message
    close(found, Session(lab, zoo.build("llama"), "outside").run("attribution_patching", ROWS)["effects"])


def test_a_one_token_prompt_does_not_set_the_size_of_steering(gpt2):
    gpt2.run("direction", ROWS, name="d", sites="resid1@end")
    for site in ("resid1@end", "resid1"):
        without, with_one = (
            gpt2.run("steering", rows, direction="d", sites=site, metric="kl")["summary"]["stream_norm"]
            for rows in (ROWS, [*ROWS, {"prompt": [9]}])
        )
        close(with_one, without)


def test_a_probe_of_a_constant_input_is_at_chance(gpt2):
    rows = [{"prompt": [10 + number, 5], "label": number % 2} for number in range(20)]
    assert gpt2.run("probe", rows, sites="resid0@end")["summary"]["best"] == 0.5


def test_without_wrong_answers_attribution_is_against_the_runner_up(gpt2, checkpoint):
    oracle, rows = Oracle(checkpoint("gpt2")), [{"prompt": row["prompt"], "answer": row["answer"]} for row in ROWS]
    rows[0]["answer"] = int(oracle.run(rows[0]["prompt"])[0][-1].argmax())
    expected = []
    for row in rows:
        logits = oracle.run(row["prompt"])[0][-1].tolist()
        expected.append(logits.pop(row["answer"]) - max(logits))
    found = gpt2.run("logit_attribution", rows)
    close(found["per_row"]["total"], expected)
    close(sum(found["effects"].values()), sum(expected) / len(rows), 1e-3)


def test_an_interchange_scores_an_output_of_several_tokens_whole(lab, checkpoint, tmp_path):
    model, tokenizer = zoo.build("gpt2"), zoo.tokenizer(adds_bos=False)
    written = {}
    for token in range(10, 400):
        ids = model.generate(torch.tensor([[token, 5]]), max_new_tokens=2, do_sample=False)[0, 2:].tolist()
        if tokenizer.decode(token).isalpha() and tokenizer.encode(tokenizer.decode(ids)) == ids and min(ids) > 1:
            written[token] = tokenizer.decode(ids)
    table = {tokenizer.decode(token): text for token, text in list(written.items())[:6]}
    rows = [{"prompt": [token, 5], "answer": written[token]} for token in list(written)[:6]] * 3
    predict = f"def predict(tokens, prompt):\n    return {json.dumps(table)}[first(tokens, prompt)]"
    program = f"def first(tokens, prompt):\n    return tokens[0]\n{predict}"
    session = Session(lab, checkpoint("gpt2"))
    found = session.run(
        "interchange", session.dataset(rows, mend=False), predict=program, step="first", sites="embed@0"
    )
    assert (found["summary"]["changed"], found["summary"]["unchanged"]) == (1, 1)
