"""Files that SAELens and sparsify saved give the features and the error that those libraries compute."""

import json

import pytest
import torch
from support.oracle import Oracle
from support.session import close

pytestmark = pytest.mark.slow
PROMPT = [5, 17, 99, 230, 41, 7]


def randomised(sae):
    torch.manual_seed(0)
    for name, parameter in sae.named_parameters():
        parameter.data = torch.rand_like(parameter) if "threshold" in name else 0.3 * torch.randn_like(parameter)
    return sae.requires_grad_(False)


def check(gpt2, checkpoint, folder, site, coded, /, **options):
    """`coded` gives the library's features and reconstruction of a site's value."""
    rows, read = [{"prompt": PROMPT}], Oracle(checkpoint("gpt2")).run(PROMPT)[1][site]
    assert gpt2.run("sae", rows, name="s", source=str(folder), **options)["summary"]["site"] == site
    found = gpt2.run("activations", rows, sites=f"{site}:s.*", positions=list(range(-6, 0)))["effects"]
    features, error = coded(read)
    assert 0 < (features > 0).float().mean() < 1
    close(torch.tensor(list(found.values())).view(-1, 6).T, torch.cat([features, error.norm(dim=1, keepdim=True)], 1))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Standard", {}),
        ("Standard", {"apply_b_dec_to_input": False}),
        ("Standard", {"normalize_activations": "constant_norm_rescale"}),
        ("JumpReLU", {}),
        ("Gated", {}),
        ("TopK", {"k": 5}),
        ("TopK", {"k": 5, "rescale_acts_by_decoder_norm": True}),
        ("TopK", {"k": 5, "normalize_activations": "layer_norm"}),
    ],
    ids=str,
)
def test_sae_lens(gpt2, checkpoint, tmp_path, kind, settings):
    import sae_lens

    metadata = sae_lens.saes.sae.SAEMetadata(hook_name="blocks.1.hook_resid_post")
    config = getattr(sae_lens, f"{kind}SAEConfig")(d_in=32, d_sae=64, metadata=metadata, **settings)
    randomised(getattr(sae_lens, f"{kind}SAE")(config)).save_model(tmp_path / "sae")
    sae = sae_lens.SAE.load_from_disk(tmp_path / "sae").requires_grad_(False)
    check(gpt2, checkpoint, tmp_path / "sae", "resid2", lambda x: (sae.encode(x), x - sae(x)))


def test_an_older_file_that_is_top_k_and_was_trained_on_a_centred_stream(gpt2, checkpoint, tmp_path):
    import sae_lens

    randomised(sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=32, d_sae=64))).save_model(
        folder := tmp_path / "sae"
    )
    config = {"d_in": 32, "d_sae": 64, "dtype": "float32", "hook_point": "blocks.1.hook_mlp_out"}
    config |= {"architecture": "standard", "activation_fn_str": "topk", "activation_fn_kwargs": {"k": 7}}
    (folder / "cfg.json").write_text(
        json.dumps(config | {"model_from_pretrained_kwargs": {"center_writing_weights": True}})
    )
    sae = sae_lens.SAE.load_from_disk(folder).requires_grad_(False)
    check(gpt2, checkpoint, folder, "mlp1", lambda x: (sae.encode(x := x - x.mean(1, keepdim=True)), x - sae(x)))


@pytest.mark.parametrize(
    ("activation", "module", "site"), [("topk", "h.1", "resid2"), ("groupmax", "h.2.attn", "attn2")]
)
def test_sparsify(gpt2, checkpoint, tmp_path, activation, module, site):
    import sparsify

    config = sparsify.SaeConfig(num_latents=64, k=8, activation=activation)
    randomised(sparsify.Sae(32, config)).save_to_disk(tmp_path / module)
    sae = sparsify.Sae.load_from_disk(tmp_path / module).requires_grad_(False)

    def coded(x):
        found = sae(x)
        return torch.zeros(len(x), 64).scatter(1, found.latent_indices, found.latent_acts), x - found.sae_out

    check(gpt2, checkpoint, tmp_path / module, site, coded, **({"site": site} if "attn" in module else {}))
