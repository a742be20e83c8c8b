"""Files that SAELens and sparsify saved give the features and the error that those libraries compute."""

import json

import pytest
import torch
from support.hub import hub
from support.oracle import Oracle
from support.session import close, refusal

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


@pytest.mark.parametrize("by", ["release", "folder"])
def test_a_release_of_the_registry_loads_through_sae_lens(gpt2, checkpoint, tmp_path, by):
    """SAEBench's files are in a format that only sae-lens reads."""
    import sae_lens

    release, id = "sae_bench_pythia70m_sweep_topk_ctx128_0730", "blocks.3.hook_resid_post__trainer_0"
    name = "canrager/lm_sae/pythia70m_sweep_topk_ctx128_0730/resid_post_layer_3/trainer_0"
    (folder := tmp_path / name).mkdir(parents=True)
    trainer = {"layer": 1, "dict_class": "AutoEncoderTopK", "k": 6, "activation_dim": 32, "dict_size": 64}
    (folder / "config.json").write_text(json.dumps({"trainer": trainer | {"lm_name": "toy"}, "buffer": {"ctx_len": 8}}))
    torch.manual_seed(0)
    shapes = {"encoder.weight": (64, 32), "encoder.bias": (64,), "decoder.weight": (32, 64), "b_dec": (32,)}
    torch.save({key: 0.3 * torch.randn(shape) for key, shape in shapes.items()}, folder / "ae.pt")
    with hub(tmp_path):
        sae, source = sae_lens.SAE.from_pretrained(release, id).requires_grad_(False), f"{release}/{id}"
        check(gpt2, checkpoint, source if by == "release" else name, "resid2", lambda x: (sae.encode(x), x - sae(x)))
        wrong = refusal(gpt2.run, "sae", [{"prompt": PROMPT}], name="t", source=source[:-2])
        assert "Did you mean" in wrong.message


def test_the_registrys_own_settings_are_applied(gpt2, checkpoint, tmp_path):
    """These files do not say that they read a centred residual stream. The registry does."""
    import sae_lens

    folder = tmp_path / "jbloom/GPT2-Small-SAEs-Reformatted/blocks.1.hook_resid_pre"
    sae = randomised(sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=32, d_sae=64)))
    sae.save_model(folder)
    config = {"d_in": 32, "d_sae": 64, "dtype": "float32", "hook_point": "blocks.1.hook_resid_pre"}
    (folder / "cfg.json").write_text(json.dumps(config))
    with hub(tmp_path):
        source = "gpt2-small-res-jb/blocks.1.hook_resid_pre"
        check(gpt2, checkpoint, source, "resid1", lambda x: (sae.encode(x := x - x.mean(1, keepdim=True)), x - sae(x)))


def test_an_sae_that_computes_something_else_is_refused(gpt2, monkeypatch):
    import sae_lens

    sae = randomised(sae_lens.StandardSAE(sae_lens.StandardSAEConfig(d_in=32, d_sae=64)))
    sae.activation_fn = torch.nn.Softplus()
    monkeypatch.setattr("glassbox.backends.sae_registry.published_sae", lambda _: sae)
    error = refusal(gpt2.run, "sae", [{"prompt": PROMPT}], name="s", source="some/release", site="resid1")
    assert "computes something else" in error.message
