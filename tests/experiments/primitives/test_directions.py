"""Activation statistics, probes, directions and steering."""

import random
from itertools import takewhile

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import r2_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import zoo
from support.oracle import Oracle
from support.session import Session, close, pairs, refusal

ROWS = [row | {"label": "ab"[number % 2]} for number, row in enumerate(pairs((3, 7, 12, 7, 5, 5)))]


def difference(oracle, name):
    ends = torch.stack([oracle.run(row["prompt"])[1][name][-1] for row in ROWS])
    return ends[1::2].mean(0) - ends[::2].mean(0)


@pytest.fixture(scope="module")
def saved(session):
    return session.run("direction", ROWS, name="ab", sites=["resid1", "resid2", "mlp1"])


def test_activation_statistics(session, oracle):
    runs = [oracle.run(row["prompt"])[1] for row in ROWS]
    expected = {
        "resid2": [seen["resid2"][1:].norm(dim=-1).mean() for seen in runs],
        "attn1@0": [seen["attn1"][0].norm() for seen in runs],
    }
    if oracle.layout["down"]:
        expected["mlp1.4"] = [seen["neurons1"][1:, 4].mean() for seen in runs]
    found = session.run("activations", ROWS, sites=list(expected))
    close(found["per_row"]["size"], expected)
    largest = max(seen["resid2"][1:].norm(dim=-1).max() for seen in runs)
    close([found["statistics"]["resid2"]["most"], found["top"]["resid2"][0]["size"]], [largest] * 2)


def test_a_direction_is_the_difference_of_means_with_a_control_of_equal_norm(saved, oracle):
    for site in ("resid1", "resid2", "mlp1"):
        close(saved["vectors"][site][0], difference(oracle, site))
        close(np.linalg.norm(saved["controls"][site]), difference(oracle, site).norm())
    assert (saved["summary"]["positive"], saved["summary"]["negative"]) == ("b", "a")


def test_a_direction_is_a_site(session, saved, oracle):
    unit = difference(oracle, "resid2") / difference(oracle, "resid2").norm()
    patched, slopes, alone = [], [], []
    for row in ROWS:
        clean, corrupt = (oracle.run(row[side])[1]["resid2"] for side in ("prompt", "corrupt"))
        step, share = torch.outer((clean - corrupt) @ unit, unit), torch.zeros((), requires_grad=True)
        alone.append(oracle.logit_diff(row["corrupt"], row, {"resid2": lambda x, step=step: x + step}))
        patched.append(alone[-1] - oracle.logit_diff(row["corrupt"], row))
        value = oracle.logit_diff(row["corrupt"], row, {"resid2": lambda x, d=share * step: x + d})
        slopes.append(torch.autograd.grad(value, share)[0])
    close(session.run("activation_patching", ROWS, sites="resid2:ab")["per_row"]["change"]["resid2:ab"], patched)
    close(session.run("attribution_patching", ROWS, sites="resid2:ab")["per_row"]["change"]["resid2:ab"], slopes)
    if not oracle.has_per_layer_inputs:  # Those would still be the clean prompt's.
        close(session.run("ablation", ROWS, sites="resid2:ab", mode="resample", keep=True)["per_row"]["ablated"], alone)
    read = session.run("activations", ROWS, sites="resid2:ab@end")["per_row"]["size"]["resid2:ab@end"]
    close(read, [oracle.run(row["prompt"])[1]["resid2"][-1] @ unit for row in ROWS])


@pytest.mark.parametrize("site", ["resid2", "mlp1"])
def test_steering_adds_a_share_of_the_streams_norm(session, saved, oracle, site):
    stream = "resid" + site[-1]
    norm = torch.cat([oracle.run(row["prompt"])[1][stream][1:].norm(dim=-1) for row in ROWS]).mean()
    neutral = session.run("steering", ROWS, direction="ab", sites=[site], strengths=[-0.5], generate=0)
    for name, vector in (
        ("-0.5", difference(oracle, site)),
        ("control -0.5", torch.tensor(saved["controls"][site][0])),
    ):
        change = {site: lambda x, v=vector: x - 0.5 * norm * v / v.norm()}
        close(neutral["per_row"]["after"][name], [oracle.logit_diff(row["prompt"], row, change) for row in ROWS])


def test_greedy_text_under_steering_equals_transformers_own_with_its_cache(session, saved, oracle):
    found = session.run("steering", ROWS, direction="ab", sites=["resid1@end"], strengths=[2], generate=5, examples=2)
    vector = difference(oracle, "resid1")
    vector = 2 * found["summary"]["stream_norm"]["resid1@end"] * vector / vector.norm()

    def add(_, args):
        steered = args[0].clone()
        steered[:, -1] += vector
        return steered, *args[1:]

    def before_end(ids):
        return list(takewhile(lambda token: token != 1, ids))

    def written(row):
        ids = oracle.model.generate(torch.tensor([row["prompt"]]), max_new_tokens=5, do_sample=False, use_cache=True)
        return before_end(ids[0, len(row["prompt"]) :].tolist())

    for row, example in zip(ROWS, found["examples"], strict=False):
        assert before_end(example["ids"]["before"]) == written(row)
        with oracle.blocks[1].register_forward_pre_hook(add):
            assert before_end(example["ids"]["+2"]) == written(row)
    assert any(example["ids"]["+2"] != example["ids"]["before"] for example in found["examples"])


def test_projecting_out_and_its_damage(gpt2, checkpoint):
    oracle, texts = Oracle(checkpoint("gpt2")), ["the cat sat", "It is 17 or 42, Tom"]
    gpt2.run("direction", ROWS, name="ab")
    unit = difference(oracle, "resid2") / difference(oracle, "resid2").norm()
    change = {"resid2": lambda x: x - torch.outer(x @ unit, unit)}
    found = gpt2.run(
        "steering", ROWS, direction="ab", sites=["resid2"], operation="project_out", neutral=texts, label="b"
    )
    close(found["per_row"]["after"]["+1"], [oracle.logit_diff(row["prompt"], row, change) for row in ROWS[1::2]])
    divergences = []
    for ids in map(zoo.tokenizer(False).encode, texts):
        before, after = (oracle.run(ids, each)[0].log_softmax(-1) for each in (None, change))
        divergences += (before.exp() * (before - after)).sum(-1).tolist()
    close(found["damage"]["+1"]["value"], np.mean(divergences))
    close(
        found["examples"][0]["top"]["+1"][0]["logprob"],
        oracle.run(ROWS[1]["prompt"], change)[0][-1].log_softmax(-1).max(),
    )


def test_exports(gpt2):
    reply = gpt2.lab.run_experiment("direction", gpt2.dataset(ROWS), {"name": "ab"}, investigation=gpt2.name)
    tensors, control_vector = load_file(reply["files"][0]), gguf.GGUFReader(reply["files"][1])
    close(tensors["resid2"], gpt2.lab.notebook_read("e1", "vectors.resid2[0]", investigation=gpt2.name)["value"])
    assert control_vector.fields["general.architecture"].contents() == "controlvector"
    found = {tensor.name: tensor.data for tensor in control_vector.tensors}
    assert list(found) == ["direction.1", "direction.2"]
    close(found, {"direction.1": tensors["resid2"], "direction.2": tensors["resid3"]}, 0)


def test_the_control_holds_only_what_varies_within_a_class(gpt2, checkpoint):
    embedding = Oracle(checkpoint("gpt2")).model.transformer.wte.weight
    words = {"a": [10, 11] * 3 + [10], "b": [12, 13, 13] * 5}
    rows = [{"prompt": [50 + n, word], "label": k} for k, own in words.items() for n, word in enumerate(own)]
    control = gpt2.run("direction", rows, name="ab", sites=["resid0"])["controls"]["resid0"][0]
    within = (embedding[[10, 12]] - embedding[[11, 13]]).T.double().numpy()
    close(within @ np.linalg.lstsq(within, control)[0], control)
    uniform = gpt2.run("direction", [row for row in rows if row["prompt"][1] % 2 == 0], name="c", sites=["resid0"])
    assert "the control is a random direction" in uniform["notes"][0]


def test_a_direction_finds_a_planted_variable(lab, plant):
    model = plant("pointer")
    session, rows = Session(lab, model.folder), [row | {"label": row["prompt"][0] % 4} for row in model.rows(400)]
    assert session.run("direction", rows, name="slot", sites=["resid1"], positive=1)["effects"]["resid1"] == 1
    assert session.run("direction", rows, name="slots", sites=["resid1"])["summary"]["rank"] == 3


@pytest.mark.parametrize(
    ("primitive", "params", "remedy"),
    [
        ("direction", {"name": "AB"}, "another name"),
        ("direction", {"name": "../x"}, "pattern"),
        ("direction", {"name": "x", "positive": "c"}, "Choose from: a, b"),
        ("direction", {"name": "x", "sites": ["1.1"]}, "streams"),
        ("steering", {"direction": "abc", "sites": ["resid1"]}, "Did you mean 'ab'?"),
        ("steering", {"direction": "ab", "sites": ["resid2"]}, "Use one of resid1"),
        ("probe", {"target": "S9"}, "no position S9"),
    ],
)
def test_refusals(gpt2, primitive, params, remedy):
    gpt2.run("direction", ROWS, name="ab", sites=["resid1"])
    assert remedy in refusal(gpt2.run, primitive, ROWS, **params).message


def test_a_probe_equals_scikit_learns_on_the_oracles_activations(session, oracle):
    rows = [row | {"label": row["prompt"][-1] % 3, "template": n % 3} for n, row in enumerate(pairs((3, 7, 12, 5) * 6))]
    found = session.run("probe", rows, sites=["resid1", "mlp1@1"], group="template")
    labels, groups = ([row[field] for row in rows] for field in ("label", "template"))
    for site, name, at in (("resid1", "resid1", -1), ("mlp1@1", "mlp1", 1)):
        values = np.array([oracle.run(row["prompt"])[1][name][at].numpy() for row in rows], float)
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
        shares, classes = np.zeros((len(rows), 3)), np.array(labels)
        for train, test in LeaveOneGroupOut().split(values, groups=groups):
            # Each class weighs as much in training as it does among all the rows.
            weights = {each: np.mean(classes == each) / np.mean(classes[train] == each) for each in range(3)}
            model.set_params(logisticregression__class_weight=weights).fit(values[train], classes[train])
            shares[test] = model.predict_proba(values[test])
        is_a_tie = np.diff(np.sort(shares))[:, -1] < 1e-3  # The solver stops at about this precision.
        close(found["effects"][site], np.mean(shares.argmax(1) == labels), 1e-4 + is_a_tie.mean())


def test_a_probes_controls_show_what_the_model_added(lab, plant):
    model = plant("adder")
    session = Session(lab, model.folder)
    found = session.run("probe", model.rows(200), sites=["resid2"], target="answer")["summary"]
    assert found["best"] > 0.95
    assert max(found["shuffled"], found["embedding"], found["bag_of_words"]) < 0.4
    numbers = session.run("probe", [row | {"label": row["answer"] / 3} for row in model.rows(200)], sites=["mlp1"])[
        "summary"
    ]
    assert (numbers["score"], numbers["best"] > 0.95, numbers["shuffled"] < 0.1) == ("r_squared", True, True)


def test_folds_by_group_stop_a_probe_from_memorising(gpt2):
    draw = random.Random(0)
    labels = {word: draw.randrange(2) for word in range(2, 26)}
    rows = [{"prompt": [100 + n, word], "label": label} for word, label in labels.items() for n in range(6)]
    by_prompt, by_word = (gpt2.run("probe", rows, sites=["resid0"], group=group) for group in ("prompt", "end"))
    assert by_prompt["effects"]["resid0"] > 0.95
    assert by_word["effects"]["resid0"] < 0.75


def test_a_subspace_is_read_by_the_lens_and_sends_along_a_path(session, saved, oracle):
    unit = difference(oracle, "resid1") / difference(oracle, "resid1").norm()
    lenses, paths = [], []
    for row in ROWS:
        clean, corrupt = (oracle.run(row[side])[1]["resid1"] for side in ("prompt", "corrupt"))
        logits = oracle.unembed(clean[-1] @ unit * unit)
        lenses.append(logits[row["answer"]] - logits[row["wrong"]])
        shift = {"mlp2.in": torch.outer((clean - corrupt) @ unit, unit) * oracle.carry(1)}
        paths.append(oracle.logit_diff(row["corrupt"], row, None, shift) - oracle.logit_diff(row["corrupt"], row))
    close(session.run("logit_lens", ROWS, sites=["resid1:ab"])["per_row"]["metric"]["resid1:ab"], lenses, 1e-3)
    found = session.run("path_patching", ROWS, senders=["resid1:ab"], receivers=["mlp2"])
    close(found["per_row"]["change"]["resid1:ab"], paths)
    mixed = {"senders": ["resid1:ab", "mlp0"], "receivers": ["mlp2"], "together": True}
    assert "Name it alone" in refusal(session.run, "path_patching", ROWS, **mixed).message


def test_a_prompt_of_one_token_does_not_decide_a_direction(gpt2, checkpoint):
    rows = [*ROWS, {"prompt": [9], "label": "b"}]
    found = gpt2.run("direction", rows, name="ab", sites=["resid2"])
    close(found["vectors"]["resid2"][0], difference(Oracle(checkpoint("gpt2")), "resid2"))
    assert [each["row"] for each in found["set_aside"]] == [len(ROWS)]


@pytest.mark.parametrize("column", ["year", "label"])
def test_whole_numbers_that_seldom_repeat_are_regressed_on(gpt2, checkpoint, column):
    oracle, rows = Oracle(checkpoint("gpt2")), pairs([4] * 120)
    ends = np.array([oracle.run(row["prompt"])[1]["resid1"][-1].numpy() for row in rows])
    years = np.round(1950 + 20 * ends[:, 0] / ends[:, 0].std())
    rows = [
        row | {column: str(int(year)), "fold": n % 4} for n, (row, year) in enumerate(zip(rows, years, strict=True))
    ]
    found = gpt2.run("probe", rows, sites=["resid1"], target=column, group="fold")["summary"]
    folds = {"cv": LeaveOneGroupOut(), "groups": np.arange(120) % 4}
    predicted = cross_val_predict(make_pipeline(StandardScaler(), Ridge()), ends, years, **folds)
    assert (found["score"], found["best"]) == ("r_squared", pytest.approx(r2_score(years, predicted), abs=1e-3))


def test_a_missing_number_does_not_turn_a_quantity_into_classes(gpt2):
    rows = [row | {"label": str(1900 + n // 3) if n else "NA"} for n, row in enumerate(pairs([4] * 48))]
    assert "'NA' is not a number" in refusal(gpt2.run, "probe", rows, sites=["resid1"]).message


def test_a_probe_is_refused_classes_that_it_could_never_learn(gpt2):
    rows = [row | {"label": f"class {min(n, 17)}"} for n, row in enumerate(pairs([4] * 20))]
    assert "training folds lack" in refusal(gpt2.run, "probe", rows, sites=["resid1"]).message
