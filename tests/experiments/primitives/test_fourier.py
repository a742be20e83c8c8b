"""On a model that adds with two known frequencies, and on the zoo against plain projections."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from support import clock
from support.clock import PERIOD
from support.session import Session, close, refusal

from glassbox.methods.clock_pizza import Sums, read_circles

ROWS = clock.rows()[::2]
A, B = np.array([row["prompt"][:2] for row in ROWS]).T


@pytest.fixture
def adder(lab, tmp_path):
    return Session(lab, clock.save(tmp_path))


def pair(frequency, numbers, period=PERIOD):
    return np.stack([f(2 * np.pi * frequency * numbers / period) for f in (np.cos, np.sin)], 1)


def component(table, frequency):
    waves = pair(frequency, np.arange(len(table)), len(table))
    return waves @ np.linalg.pinv(waves, rcond=1e-8) @ table


def adjusted(inputs, values):
    score = r2_score(values, LinearRegression().fit(inputs, values).predict(inputs), multioutput="variance_weighted")
    return 1 - (1 - score) * (len(values) - 1) / (len(values) - 1 - inputs.shape[1])


@pytest.mark.parametrize("of", ["embedding", "unembedding", "readout"])
def test_the_key_frequencies_are_the_planted_ones(adder, of):
    found = adder.run("fourier", ROWS, period=PERIOD, of=of)["summary"]
    assert (found["key_frequencies"], found["key_share"]) == ([3, 7], pytest.approx(1))


def test_an_embeddings_spectrum_and_the_removal_of_a_frequency(session, oracle):
    """With an even period, whose highest frequency has no sine."""
    digits = session.dataset([{"prompt": str(number)} for number in range(10)], bos=False)
    tokens = [token for (token,) in session.run("tokens", digits)["per_row"]["ids"]]
    table = np.array([oracle.run([token])[1]["resid0"][0].numpy() for token in tokens], float)
    total = np.square(table - table.mean(0)).sum()
    rows = [{"prompt": [tokens[a], 300, tokens[b]], "answer": 7, "wrong": 8} for a, b in ((1, 2), (9, 0), (4, 4))]
    expected = {f"freq{k}/10": np.square(component(table, k)).sum() / total for k in range(1, 6)}
    close(session.run("fourier", rows, period=10)["effects"], expected)

    parts = dict(zip(tokens, torch.tensor(component(table, 2) + component(table, 5)).float(), strict=True))
    removed = []
    for row in rows:
        delta = torch.stack([parts.get(token, 0 * parts[tokens[0]]) for token in row["prompt"]])
        removed.append(oracle.logit_diff(row["prompt"], row, {"resid0": lambda x, delta=delta: x - delta}))
    close(session.run("fourier", rows, period=10, of="remove", frequencies=[2, 5])["per_row"]["ablated"], removed)


@pytest.mark.parametrize("variables", [[0], [0, 1]])
def test_neurons_tuning(adder, variables):
    neurons = np.array([clock.forward(a, b)[0].numpy() for a, b in zip(A, B, strict=True)], float)
    found = adder.run("fourier", ROWS, period=PERIOD, of="activations", sites="neurons", variables=variables)
    for frequency in (3, 5):
        a, b = pair(frequency, A), pair(frequency, B)
        inputs = np.hstack([a, b, a[:, :1] * b, a[:, 1:] * b]) if len(variables) == 2 else a
        close(found["effects"][f"freq{frequency}/{PERIOD}"], adjusted(inputs, neurons))
    assert [each["frequency"] for each in found["tuning"].values()] == [3] * 16 + [7] * 16
    assert found["summary"]["tuned"] == (32 if len(variables) == 2 else 0)


def test_the_product_test_shows_the_identities(adder):
    found = adder.run("fourier", ROWS, period=PERIOD, of="products")
    outputs = np.array([clock.forward(a, b)[1].numpy() for a, b in zip(A, B, strict=True)], float)
    close(found["effects"][f"freq3/{PERIOD}"], adjusted(pair(3, A + B), outputs[:, [4, 6]]))
    cos, sin = found["coefficients"][f"freq7/{PERIOD}"].values()
    size = cos["cos_cos"]
    assert size > 1
    close(
        [cos["sin_sin"], sin["sin_cos"], sin["cos_sin"], cos["sin_cos"], sin["cos_cos"]],
        [-size, size, size, 0, 0],
        0.1 * size,
    )


def centred_logits(embedding=None):
    logits = np.array([clock.forward(a, b, embedding)[2].numpy() for a, b in zip(A, B, strict=True)], float)
    return logits - logits.mean(1, keepdims=True)


def share_along(term, logits):
    return 1 - np.linalg.lstsq(term.reshape(-1, 1), logits.ravel())[1][0] / np.square(logits).sum()


def wave(frequency):
    return np.cos(2 * np.pi * frequency * ((A + B)[:, None] - np.arange(PERIOD)) / PERIOD)


def test_the_logits_as_cosines(adder):
    found = adder.run("fourier", ROWS, period=PERIOD, of="logits")
    close(found["effects"], {f"freq{k}/{PERIOD}": share_along(wave(k), centred_logits()) for k in clock.FREQUENCIES})


def test_a_circle_that_is_averaged_is_a_pizza(adder):
    circles = adder.run("fourier", ROWS, period=PERIOD, of="circles")["circles"]
    assert {k: circle["algorithm"] for k, circle in circles.items()} == {"3": "pizza", "7": "pizza"}
    embedding = clock.state()["embed.W_E"]
    embedding[:, [1, 3]] = 0
    alone = centred_logits(embedding) - centred_logits(embedding).mean(0)
    length = np.abs(np.cos(np.pi * 3 * (A - B) / PERIOD))[:, None]
    close(
        circles["3"]["explained"], {"clock": share_along(wave(3), alone), "pizza": share_along(length * wave(3), alone)}
    )


def test_a_companion_does_not_make_a_pizza_pass_for_a_clock(lab, tmp_path):
    session = Session(lab, clock.save(tmp_path, companions=True))
    assert session.run("fourier", ROWS, period=PERIOD, of="logits")["summary"]["explained"] > 0.97
    found = session.run("fourier", ROWS, period=PERIOD, of="circles", frequencies=clock.FREQUENCIES)
    roles = {k: (circle["algorithm"], circle["frequency"]) for k, circle in found["circles"].items()}
    assert roles == {"3": ("pizza", 3), "6": ("companion", 3), "7": ("pizza", 7), "9": ("companion", 7)}
    close(found["circles"]["6"]["height"], 20 * 2 / 3 * clock.COMPANION, 0.1)


def test_logits_of_a_fixed_height_are_a_clocks():
    circles, explained = read_circles(Sums(A, B, PERIOD), 5 * wave(3), {3: 4 * wave(3), 6: 0.01 * wave(6)})
    assert ({k: circle.algorithm for k, circle in circles.items()}, explained.value) == ({3: "clock"}, pytest.approx(1))
    assert circles[3].height == pytest.approx(5)


def test_keeping_the_key_frequencies_keeps_the_behavior_and_removing_them_ends_it(adder):
    kept, removed = (adder.run("fourier", ROWS, period=PERIOD, of=of)["summary"] for of in ("keep", "remove"))
    assert kept["top1"] == removed["control_top1"] == kept["clean_top1"] > 0.9
    assert max(removed["top1"], kept["control_top1"]) < 0.15


def test_a_frequency_is_a_site_that_can_be_patched(adder):
    rows = [
        row | {"corrupt": other["prompt"], "wrong": other["answer"]}
        for row, other in zip(ROWS[:8], ROWS[41:], strict=False)
    ]
    close(
        adder.run("ablation", rows, sites=[f"freq3/{PERIOD}", f"freq7/{PERIOD}"], mode="resample")["per_row"][
            "ablated"
        ],
        adder.run("baseline", rows)["per_row"]["corrupt"],
    )
    close(adder.run("activation_patching", rows, sites=[f"freq4/{PERIOD}"])["effects"][f"freq4/{PERIOD}"], 0)


@pytest.mark.parametrize(
    ("params", "remedy"),
    [
        ({"period": 50}, "shorter period"),
        ({"period": PERIOD, "of": "keep", "frequencies": [12]}, "at most 11"),
        ({"period": PERIOD, "of": "activations", "variables": [2]}, "positions as variables"),
        ({"period": PERIOD, "of": "activations", "sites": "resid0"}, "same on every row"),
        ({"period": PERIOD, "of": "products", "sites": "neurons"}, "one MLP or residual stream"),
        ({"period": PERIOD, "of": "circles", "variables": [0]}, "both positions"),
    ],
)
def test_refusals(adder, params, remedy):
    assert remedy in refusal(adder.run, "fourier", ROWS, **params).message
