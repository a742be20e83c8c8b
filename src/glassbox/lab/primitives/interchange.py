from pydantic import Field

from glassbox.core.errors import GlassboxError
from glassbox.lab import charts
from glassbox.lab.bench import Bench
from glassbox.lab.primitive import Params, Primitive, Result, Sites
from glassbox.lab.programs import interchange as method
from glassbox.lab.programs.sandbox import require_runs, sandboxed
from glassbox.lab.programs.source import Program


class InterchangeParams(Params):
    predict: str = Field(description="The program, as for verify_hypothesis.")
    step: str = Field(description="One of its steps: a function of (tokens, prompt) that predict calls.")
    sites: Sites = Field(description="The sites said to carry the step's value.")


def interchange(bench: Bench, params: InterchangeParams) -> Result:
    """Verification's test of a mechanism, on working rows (Geiger et al. 2021): the step and the sites both take their
    values from another prompt. changed and unchanged are the shares of pairs on which the model follows the program,
    where the output should change and where it should not; control is changed at matched other sites. The step may not
    be simply the output. Verification needs 16 pairs of each kind from its rows, and sites that are in the circuit."""
    program, sites = Program(params.predict), bench.sites(params.sites)
    program.require_step(params.step)
    bench.require_positions(site.position for site in sites)
    with sandboxed(program) as sandbox:
        require_runs(sandbox, {row.row: method.program_input(row, bench.backend.tokenizer) for row in bench.rows})
        found = method.interchange(bench, sandbox, params.step, sites, seed=program.identity())
    if found.untestable:
        raise GlassboxError("bad_program", f"'{params.step}' cannot be tested: {found.untestable}. Name another step.")
    if found.fixes_output:
        bench.notes.append("This step alone fixes the output, so its sites may carry nothing but the output.")
    shares = {"changed": found.changed, "unchanged": found.unchanged, "control": found.control}
    chart = charts.bars(f"Interchange of {params.step}", "share of pairs", {k: v for k, v in shares.items() if v})
    return Result({**shares, "pairs": found.pairs}, chart)


PRIMITIVE = Primitive(
    interchange,
    InterchangeParams,
    needs=("edits",),
    example={
        "predict": "def slot(tokens, prompt):\n    return 1 if tokens[-5] == tokens[3] else 3\n"
        "def predict(tokens, prompt):\n    return tokens[slot(tokens, prompt)]",
        "step": "slot",
        "sites": ["1.0@end"],
    },
)
