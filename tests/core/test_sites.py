import pytest
from hypothesis import given
from hypothesis import strategies as st

from glassbox import GlassboxError
from glassbox.core.architecture import Architecture, HookPoint, Layer
from glassbox.core.site_names import parse_sites
from glassbox.core.sites import every_component, every_edge

MODEL = Architecture((Layer(12, 3, 8, True, 20),) * 6, d_model=32, d_vocab=9, d_vocab_out=9, n_ctx=9, parallel=False)


@pytest.mark.parametrize(
    ("name", "point", "units", "position"),
    [
        ("5.10", ("head", 5), (10,), None),
        ("5.1", ("head", 5), (1,), None),
        ("l5h1@end", ("head", 5), (1,), -1),
        ("mlp2.19@-2", ("neuron", 2), (19,), -2),
        ("resid6@S1+1", ("resid", 6), (0,), "S1+1"),
        ("blocks.2.hook_resid_post@3", ("resid", 3), (0,), 3),
        ("blocks.2.attn.hook_z", ("head", 2), tuple(range(12)), None),
        ("3.4.k", ("k", 3), (4,), None),
        ("3.kv1.v", ("v", 3), (4, 5, 6, 7), None),
    ],
)
def test_spellings(name, point, units, position):
    (site,) = parse_sites(name, MODEL)
    assert (site.point, site.units, site.position, site.name) == (HookPoint(*point), units, position, name)


def test_every_site_reads_back_from_its_name():
    sites = every_component(MODEL, "resid", "q", "k", "v", "head", "attn", "mlp_in", "neuron", "mlp") + every_edge(
        MODEL
    )
    assert parse_sites([site.name for site in sites], MODEL) == sites


@given(
    st.lists(
        st.sampled_from(
            [*"0159.@-+:LHqkv >²", "mlp", "resid", "end", "kv", "->", "heads", "freq", "/", "embed", "logits"]
        ),
        max_size=7,
    ).map("".join)
)
def test_any_text_is_a_site_of_the_model_or_a_clear_error(name):
    try:
        sites = parse_sites(name, MODEL)
    except GlassboxError as error:
        assert error.code == "bad_site"
    else:
        assert all(0 <= unit < MODEL.units(site.point) for site in sites for unit in site.units)
