from glassbox.lab.bench import Bench
from glassbox.lab.patching import Patching, SweepParams
from glassbox.lab.primitive import Primitive, Result


def activation_patching(bench: Bench, params: SweepParams) -> Result:
    """Exact: each site alone gets its activation from the row's other prompt (Vig et al. 2020). The effect is
    (patched - corrupt) / (clean - corrupt), on means; when noising, (clean - patched) / (clean - corrupt).
    Positive: the site carries what favours the answer."""
    sites = params.chosen(bench)
    patching = Patching(bench, params, [site.position for site in sites])
    variants = [patching.editor.of([site]) for site in sites]
    return patching.result("Activation patching", sites, patching.changes(variants, "patching"))


PRIMITIVE = Primitive(activation_patching, SweepParams, needs=("edits",), example={"sites": "heads"})
