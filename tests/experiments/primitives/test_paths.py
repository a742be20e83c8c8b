"""Path patching and edges, on every family, against the oracle."""

import numpy as np
import pytest
import torch
from support import zoo
from support.oracle import Oracle
from support.session import Session, close, pairs, refusal

ROWS = pairs((3, 7, 12))


def readers(oracle, receiver):
    """The oracle's names for a receiver."""
    if ".kv" in receiver:
        layer, shared, kind = receiver.split(".")
        size = 4 // oracle.kv_heads()
        return [f"{layer}.{head}.{kind}" for head in range(4) if head // size == int(shared[2:])]
    return [f"{receiver}.in" if receiver.startswith("mlp") else receiver]


def shifted(oracle, ids, row, receivers, delta):
    shift = {name: delta for receiver in receivers for name in readers(oracle, receiver)}
    change = {"resid3": lambda stream: stream + delta} if shift.pop("logits", None) is not None else {}
    return oracle.logit_diff(ids, row, change, shift)


def change_of(oracle, row, sender):
    return oracle.write(sender, oracle.run(row["prompt"])[1]) - oracle.write(sender, oracle.run(row["corrupt"])[1])


def path(oracle, row, sender, receivers):
    patched = shifted(oracle, row["corrupt"], row, receivers, change_of(oracle, row, sender))
    return float(patched - oracle.logit_diff(row["corrupt"], row))


@pytest.mark.parametrize(
    "receivers", [["logits"], ["mlp1"], ["1.1.q"], ["1.2.k"], ["1.0.v", "1.3.q", "mlp2"], ["1.kv1.k"]]
)
def test_paths(session, oracle, receivers):
    senders = ["embed", "0.2", "mlp0"]
    if receivers[0][0].isdigit() and not oracle.layout["attention"]:
        assert "not offered" in refusal(session.run, "path_patching", ROWS, receivers=receivers).message
        return
    if ".kv" in receivers[0] and oracle.kv_heads() == 1:
        receivers = ["1.kv0.k"]
    found = session.run("path_patching", ROWS, senders=senders, receivers=receivers)["per_row"]["change"]
    expected = {sender: [path(oracle, row, sender, receivers) for row in ROWS] for sender in senders}
    close(found, expected)
    assert np.abs(expected["mlp0"]).max() > 1e-4


def test_a_path_to_the_same_layers_mlp_exists_only_in_a_sequential_block(session, oracle):
    found = session.run("path_patching", ROWS, senders=["1.1", "2.0"], receivers="mlp1")
    expected = [0 if oracle.is_parallel else path(oracle, row, "1.1", ["mlp1"]) for row in ROWS]
    close(found["per_row"]["change"]["1.1"], expected)
    assert (found["effects"]["1.1"] == 0) == oracle.is_parallel
    assert found["effects"]["2.0"] == 0
    assert any("No edge leads" in note for note in found["notes"])


def test_all_paths_to_the_logits_together_restore_everything(session):
    found = session.run("path_patching", ROWS, senders=["embed", "heads", "mlps"], together=True)
    close(found["effects"], {"together": 1}, 2e-4)


def test_edge_gradients(session, oracle):
    edges = [("embed", "mlp0"), ("0.1", "mlp2"), ("mlp0", "logits"), ("2.3", "logits")]
    edges += [("0.2", "1.1.q"), ("mlp0", "1.2.k"), ("embed", "1.3.v")] * bool(oracle.layout["attention"])
    expected = {f"{sender}->{receiver}": [] for sender, receiver in edges}
    for row in ROWS:
        for (sender, receiver), values in zip(edges, expected.values(), strict=True):
            share = torch.zeros((), requires_grad=True)
            value = shifted(oracle, row["corrupt"], row, [receiver], share * change_of(oracle, row, sender))
            values.append(float(torch.autograd.grad(value, share)[0]))
    close(session.run("attribution_patching", ROWS, sites=list(expected))["per_row"]["change"], expected)


def test_a_circuit_of_edges_sees_corrupt_writes_on_all_other_edges(gpt2, checkpoint):
    """With these alone, 1.2 reads the clean embedding as its values, and the logits read 1.2."""
    oracle, expected = Oracle(checkpoint("gpt2")), []
    for row in ROWS:
        inside = oracle.run(row["corrupt"], shift={"1.2.v": change_of(oracle, row, "embed")})[1]
        delta = oracle.write("1.2", inside) - oracle.write("1.2", oracle.run(row["corrupt"])[1])
        expected.append(shifted(oracle, row["corrupt"], row, ["logits"], delta))
    found = gpt2.run("ablation", ROWS, sites=["embed->1.2.v", "1.2->logits"], mode="resample", keep=True)["per_row"]
    close(found["ablated"], expected)
    close(found["empty"], [oracle.logit_diff(row["corrupt"], row) for row in ROWS])


def test_edge_circuit_runs_from_the_corrupt_prompts_to_the_whole_model(session, oracle):
    if not oracle.layout["attention"]:
        assert refusal(session.run, "edge_circuit", ROWS).code == "unsupported"
        return
    rows = pairs((5, 5, 7, 7))
    found = session.run("edge_circuit", rows, sizes=[0.2, 1], steps=1)
    (few, part), (every, whole) = found["summary"]["faithfulness"].items()
    assert (int(every), whole) == (len(found["effects"]), pytest.approx(1, abs=1e-4))
    close(found["summary"]["cmd"], 0.8 * abs(1 - part) / 2)
    strongest = sorted(found["effects"], key=lambda edge: -abs(found["effects"][edge]))[: int(few)]
    others = [row for row, scored in zip(rows, found["per_row"]["scored"], strict=True) if not scored]
    close(session.run("ablation", others, sites=strongest, mode="resample", keep=True)["summary"]["share"], part)


def test_edge_circuit_finds_a_planted_circuit(lab, plant):
    model = plant("induction")
    (previous,), (matcher,) = ([head for head in model.circuit if head[0] == layer] for layer in "01")
    found = Session(lab, model.folder).run("edge_circuit", model.rows(32))
    planted = {f"embed->{previous}.v", f"{previous}->{matcher}.k", f"embed->{matcher}.q", f"embed->{matcher}.v"}
    assert {each["site"] for each in found["strongest"][:5]} == planted | {f"{matcher}->logits"}


def test_gpt2_has_32491_edges(lab):
    model = zoo.build("gpt2", num_hidden_layers=12, num_attention_heads=12, hidden_size=24)
    assert Session(lab, model).run("edge_circuit", pairs((3, 3)), sizes=[1], steps=1)["summary"]["edges"] == 32_491


@pytest.mark.parametrize(
    ("params", "remedy"),
    [
        ({"receivers": ["1.1"]}, "1.2.q"),
        ({"senders": ["resid1"]}, "cannot send"),
        ({"senders": ["0.1@1"], "receivers": ["mlp1@2"]}, "different positions"),
        ({"held": ["0.1->mlp1"]}, "cannot be held"),
    ],
)
def test_refusals(gpt2, params, remedy):
    assert remedy in refusal(gpt2.run, "path_patching", ROWS, **params).message
