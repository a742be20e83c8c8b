"""Published findings on GPT-2, and the oracle on a real Llama."""

import pytest
import transformers
from support import ioi, planted
from support.accounts import ACCOUNTS
from support.oracle import Oracle
from support.session import Session, close

from glassbox import Lab

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [
    ("The capital of France is", "The capital of Spain is", " Paris", " Madrid"),
    ("When Mary and John left, John gave a book to", "When Mary and John left, Mary gave a book to", " Mary", " John"),
    ("The keys to the old cabinet", "The key to the old cabinet", " are", " is"),
]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("home")) as lab:
        yield Session(lab, ioi.MODEL, device="cpu")


def test_the_s_inhibition_heads_lead_into_the_name_movers_queries(real):
    queries = [f"{head}.q@end" for head in ioi.CLASSES["name mover"]]
    found = real.run("path_patching", "ioi", senders="heads", receivers=queries, direction="noise", rows=32)
    assert set(sorted(found["effects"], key=found["effects"].get)[-4:]) == set(ioi.CLASSES["S-inhibition"])


@pytest.mark.long
def test_the_edge_ranking_holds_on_other_prompts(real):
    found = real.run("edge_circuit", "ioi", corruption="other_name")["summary"]
    assert (found["edges"], found["tested_on"], found["cmd"] <= 0.03) == (32491, 32, True)


def test_the_s_inhibition_heads_carry_the_repeated_names_slot(real):
    sites = planted.at_end(ioi.CLASSES["S-inhibition"])
    by_slot = real.verify("ioi", ioi.BY_SLOT, ioi.CIRCUIT, variables={"repeated_slot": sites})
    assert (by_slot["verdict"], by_slot["explains"], by_slot["mechanism"]) == ("verified", "variables", "confirmed")


@pytest.mark.long
def test_the_s_inhibition_heads_are_not_confirmed_to_carry_the_name(real):
    sites = planted.at_end(ioi.CLASSES["S-inhibition"])
    by_name = real.verify("ioi", ioi.BY_NAME, ioi.CIRCUIT, variables={"repeated_name": sites})
    assert (by_name["explains"], by_name["mechanism"]) == ("outputs", "untested")


@pytest.mark.long
@pytest.mark.parametrize("name", ACCOUNTS)
def test_an_account_that_was_written_by_hand_gets_its_due(lab, name):
    account = ACCOUNTS[name]
    session = Session(lab, account.model, device="cpu")
    reply = session.verify(**account.write(session))
    assert (reply["verdict"], reply["explains"]) == ("verified", account.deserves)


def test_smollm2_agrees_with_the_oracle(lab):
    session, oracle, encode = (
        Session(lab, SMOL, device="cpu"),
        Oracle(SMOL),
        transformers.AutoTokenizer.from_pretrained(SMOL).encode,
    )
    texts = [dict(zip(("prompt", "corrupt", "answer", "wrong"), pair, strict=True)) for pair in PAIRS]
    rows = [
        {k: encode(text)[0] if k in ("answer", "wrong") else encode(text) for k, text in row.items()} for row in texts
    ]
    runs = [(row, *(oracle.run(row[side])[1] for side in ("prompt", "corrupt"))) for row in rows]

    def change(row, *given):
        return oracle.logit_diff(row["corrupt"], row, *given) - oracle.logit_diff(row["corrupt"], row)

    sites = ["0.3", "18.4@end", "27.8", "mlp11", "mlp3.100", "attn23", "resid12@3"]
    expected = {site: [change(row, oracle.replacing([site], clean)) for row, clean, _ in runs] for site in sites}
    close(session.run("activation_patching", texts, sites=sites)["per_row"]["change"], expected)
    for receiver in ("23.4.q", "23.4.k", "23.4.v", "mlp9.in"):
        paths = [change(row, None, {receiver: oracle.write("mlp0", a) - oracle.write("mlp0", b)}) for row, a, b in runs]
        close(
            session.run("path_patching", texts, senders="mlp0", receivers=receiver)["per_row"]["change"]["mlp0"], paths
        )
    direct = session.run("logit_attribution", texts)
    close(sum(direct["effects"].values()), sum(oracle.logit_diff(row["prompt"], row) for row in rows) / len(rows))
