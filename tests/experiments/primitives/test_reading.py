"""The lens, direct attribution and attention patterns, on every family, against the oracle."""

import numpy as np
import pytest
import torch
from support.session import close, pairs, refusal

ROWS = pairs()


def test_logit_lens_norms_each_stream_afresh(session, oracle):
    expected = {f"resid{layer}": [] for layer in range(oracle.depth + 1)}
    for row in ROWS:
        seen = oracle.run(row["prompt"])[1]
        for name, values in expected.items():
            logits = oracle.unembed(seen[name][-1])
            values.append(logits[row["answer"]] - logits[row["wrong"]])
    found = session.run("logit_lens", ROWS)["per_row"]["metric"]
    close(found, expected)
    close(found["resid3"], [oracle.logit_diff(row["prompt"], row) for row in ROWS])


def direct(oracle, row, sender):
    """A write's part of the logit difference, through the final norm written out by hand."""
    seen, norm = oracle.run(row["prompt"])[1], oracle.model.get_submodule(oracle.layout["final"])
    final, write = seen[f"resid{oracle.depth}"][-1], oracle.write(sender, seen)[-1]
    if isinstance(norm, torch.nn.LayerNorm):
        normed = (write - write.mean()) / (final.var(correction=0) + norm.eps).sqrt() * norm.weight
    else:
        gain = norm.weight + oracle.plus_one
        normed = write / (final.square().mean() + oracle.config.rms_norm_eps).sqrt() * gain
    columns = oracle.model.get_output_embeddings().weight
    return float(normed @ (columns[row["answer"]] - columns[row["wrong"]])) / getattr(
        oracle.config, "logits_scaling", 1
    )


def test_logit_attribution_is_right_and_adds_up(session, oracle):
    found = session.run("logit_attribution", ROWS)
    effects = found["effects"]
    senders = {"0.1": "0.1", "1.3": "1.3", "2.0": "2.0", "mlp0": "mlp0", "mlp2": "mlp2", "embedding": "embed"}
    close(effects, {name: np.mean([direct(oracle, row, sender) for row in ROWS]) for name, sender in senders.items()})
    close(sum(effects.values()), np.mean([oracle.logit_diff(row["prompt"], row) for row in ROWS]))
    assert ("soft_cap" in effects) == bool(oracle.cap)


def test_neurons_and_their_bias_add_up_to_their_mlp(session, oracle):
    if not oracle.layout["down"]:
        assert "no such part" in refusal(session.run, "logit_attribution", ROWS, sites=["mlp0.1"]).message
        return
    effects = session.run("logit_attribution", ROWS, sites=["heads", "neurons"])["effects"]
    close(sum(effects.values()), np.mean([oracle.logit_diff(row["prompt"], row) for row in ROWS]))
    assert {"mlp1.5", "mlp_biases", "attention_biases"} <= effects.keys()


def test_answer_sets_add_up_too(gpt2):
    rows = [row | {"answer": [row["answer"], 1, 0]} for row in ROWS]
    found = gpt2.run("logit_attribution", rows)
    close(sum(found["effects"].values()), gpt2.run("baseline", rows)["summary"]["clean"])


def test_attention_between_positions(session, oracle):
    if not oracle.layout["attention"]:
        assert "cannot be listened to" in refusal(session.run, "attention", ROWS).message
        return
    patterns = [oracle.run(row["prompt"])[1] for row in ROWS]
    expected = {
        f"{layer}.{head}": np.mean([seen[f"pattern{layer}"][head, -1, -3] for seen in patterns])
        for layer in range(oracle.depth)
        if oracle.has_patterns(layer)
        for head in range(4)
    }
    found = session.run("attention", ROWS, query="end", key=-3)
    assert found["effects"].keys() == expected.keys()
    close(found["effects"], expected)
    close(session.run("attention", ROWS, sites=["1.2"])["patterns"]["heads"]["1.2"], patterns[0]["pattern1"][2], 2e-4)


@pytest.mark.parametrize(
    ("primitive", "params", "column"),
    [
        ("baseline", {}, ["clean"]),
        ("activation_patching", {"sites": ["0.1"]}, ["change", "0.1"]),
        ("attribution_patching", {"sites": ["0.1"]}, ["change", "0.1"]),
        ("ablation", {"sites": ["0.1"], "mode": "resample"}, ["ablated"]),
        ("logit_lens", {}, ["metric", "resid1"]),
        ("logit_attribution", {}, ["attention"]),
    ],
)
def test_rows_are_the_same_alone_batched_and_shuffled(session, primitive, params, column):
    rows = pairs((3, 7, 12), seed=1)

    def values(order):
        found = session.run(primitive, [rows[index] for index in order], **params)["per_row"]
        for key in column:
            found = found[key]
        return dict(zip(order, found, strict=True))

    alone = values([0]) | values([1]) | values([2])
    close(values([0, 1, 2]), alone)
    close(values([2, 0, 1]), alone)
