"""Settings that act only on rows longer than those of the check at load."""

import pytest
import torch
import transformers
from support import zoo
from support.oracle import Oracle
from support.session import Session, close, pairs

LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}


def agrees(session, oracle, rows, site):
    found = session.run("activation_patching", rows, sites=[site], normalize=False)["per_row"]
    patches = [oracle.replacing([site], oracle.run(row["prompt"])[1]) for row in rows]
    close(found["clean"], [oracle.logit_diff(row["prompt"], row) for row in rows])
    close(
        [corrupt + change for corrupt, change in zip(found["corrupt"], found["change"][site], strict=True)],
        [oracle.logit_diff(row["corrupt"], row, patch) for row, patch in zip(rows, patches, strict=True)],
    )


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen2_moe", zoo.SHARED_EXPERT | {"use_sliding_window": True, "layer_types": zoo.MIXED}),
        ("phimoe", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
)
def test_a_window_that_only_the_mask_has(lab, kind, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **zoo.GROUPED, **settings, sliding_window=12, initializer_range=0.3
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    rows, session = pairs((8, 30, 40)), Session(lab, model)
    with torch.no_grad():
        logits = [model(torch.tensor([row["prompt"]])).logits[0, -1] for row in rows]
    expected = [each[row["answer"]] - each[row["wrong"]] for each, row in zip(logits, rows, strict=True)]
    close(session.run("baseline", rows)["per_row"]["clean"], expected)
    assert [note for note in session.loaded["notes"] if "GPU" not in note] == []
    assert model.config.sliding_window == 12


def test_longrope_gives_each_row_the_angles_of_its_own_length(lab, tmp_path):
    folder = zoo.save("phi3", tmp_path, rope_parameters=LONGROPE, original_max_position_embeddings=16)
    long, *rows = pairs((40, 5, 16, 17))
    rows += [long, long | {"prompt": long["prompt"][:12], "corrupt": [*long["corrupt"][:11], 3]}]
    session = Session(lab, folder)
    for some in (rows[:2], rows, rows[-1:]):
        agrees(session, Oracle(folder), some, "1.2")


def test_longrope_in_one_type_of_layer(lab, tmp_path):
    long = {"short_factor": [1.0] * 6, "long_factor": [3.0] * 6, "original_max_position_embeddings": 16}
    rope = {"full_attention": LONGROPE | long, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
    folder = zoo.save("gemma3", tmp_path, rope_parameters=rope)
    agrees(Session(lab, folder), Oracle(folder), pairs((8, 30)), "1.2")


def test_sparse_attention_stays_sparse(lab):
    torch.manual_seed(0)
    shape = zoo.SHAPE | {"num_key_value_heads": 4, "intermediate_size": 40, "first_k_dense_replace": 3}
    shape |= {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    shape |= {"index_topk": 16, "index_n_heads": 8, "index_head_dim": 16, "initializer_range": 0.3}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("deepseek_v32", **shape))
    (row,) = pairs((40,))
    logits = model.eval().requires_grad_(False)(torch.tensor([row["prompt"]])).logits[0, -1]
    found = Session(lab, model).run("baseline", [row])
    close(found["per_row"]["clean"], [logits[row["answer"]] - logits[row["wrong"]]])
