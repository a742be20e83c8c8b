"""local-4bit's stamps and layouts, and the way from a screening result to a full one."""

from pathlib import Path

import pytest
import transformers
from support import twins, zoo
from support.oracle import Oracle
from support.session import Session, close, pairs, record, refusal

from glassbox.notebook.investigation import Investigation
from glassbox.tools.replay import replay


def test_a_checkpoint_that_is_already_quantized_is_screening_on_every_backend(lab, tmp_path):
    source, twin = twins.four_bit("llama", tmp_path)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, quantization_config=settings, device_map="cpu")
    model.save_pretrained(tmp_path / "packed")
    for name, given, backend in (
        ("a", tmp_path / "packed", "local-full"),
        ("b", tmp_path / "packed", "local-4bit"),
        ("c", model, "local-full"),
    ):
        found = Session(lab, given, name, backend=backend).run("baseline", pairs())
        assert (found["grade"], found["precision"]) == ("screening", "nf4 in float32")
        close(found["per_row"]["clean"], [Oracle(twin).logit_diff(row["prompt"], row) for row in pairs()])


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ({"layers": {"cpu": 2}}, "the model has 3"),
        ({"layers": {"cuda:7": 3}}, "There are only"),
        ({"layer": {}}, "'layers'"),
    ],
)
def test_a_wrong_layout_is_refused(lab, checkpoint, layout, cause):
    assert cause in refusal(Session, lab, checkpoint("llama"), backend="local-4bit", layout=layout).message


def test_an_attempt_is_repeated_on_other_weights_with_its_directions(lab, tmp_path):
    source, _ = twins.four_bit("llama", tmp_path)
    session = Session(lab, source, backend="local-4bit", layout={"layers": {"cpu": 3}})
    dataset = {"name": "rows", "rows": pairs((5,) * 60)}
    session.run("direction", dataset, name="d", sites=["resid1"])
    first = session.verify("rows", "def predict(tokens, prompt):\n    return tokens[0]", ["resid1:d@end"], rows=10)
    again = lab.verify_hypothesis(repeat="v1", model=str(source), backend="local-full", rows=10, investigation="test")
    assert [(reply["grade"], reply["attempt"]) for reply in (first, again)] == [("screening", 1), ("full", 2)]
    assert record(again)["circuit"] == ["resid1:d@end"]
    assert set(record(first)["per_row"]["row"]).isdisjoint(record(again)["per_row"]["row"])
    scope = Path(lab.write_report(investigation="test")["report"]).read_text("utf-8").split("##")[0]
    assert all(words in scope for words in ("local-full, float32", "local-4bit, nf4 in float32"))
    assert replay(Investigation(tmp_path / "home", "test"), 1e-6, lambda *_: None).differing == {}


def test_a_model_of_another_shape_cannot_join_an_investigation(llama, tmp_path):
    other = str(zoo.save("llama", tmp_path / "deeper", num_hidden_layers=4))
    assert "other layers" in refusal(llama.lab.load_model, other, alias="deep", investigation=llama.name).message
