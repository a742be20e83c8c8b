"""The parameters of the primitives that take a program, and the compiling and running of it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from pydantic import Field

from glassbox.core.sites import Site
from glassbox.execution.context import ExperimentContext
from glassbox.execution.rows import Rows
from glassbox.experiments.primitive import Params, Sites
from glassbox.programs.causal_model import Alignments, compile_model
from glassbox.programs.runner import ProgramRunner, running
from glassbox.programs.selectors import require_selectors_run
from glassbox.programs.source import Program

EXAMPLE_PROGRAM = (
    "def slot(tokens, prompt):\n    return 1 if tokens[-5] == tokens[3] else 3\n"
    "def predict(tokens, prompt):\n    return tokens[slot(tokens, prompt)]"
)


class ProgramParams(Params):
    predict: str = Field(description="The program, as for verify_hypothesis.")


class ModelParams(ProgramParams):
    variables: dict[str, Sites] = Field({}, description="The sites of its steps, as for verify_hypothesis.")
    selectors: dict[str, Sites] = Field({}, description="The heads of its selectors, as for verify_hypothesis.")


@contextmanager
def program_on(
    context: ExperimentContext,
    rows: Rows,
    params: ProgramParams,
    variables: Alignments | None = None,
    other_sites: Sequence[Site] = (),
) -> Iterator[tuple[ProgramRunner, Rows]]:
    """Yield the program's runner, and the rows with the positions that its steps name. Raise if it predicts nothing."""
    given, selectors = (params.variables, params.selectors) if isinstance(params, ModelParams) else ({}, {})
    names = rows.dataset.position_names
    model = compile_model(
        context, Program(params.predict), {**given, **(variables or {})}, selectors, other_sites, names
    )
    with running(context, model) as runner:
        runner.require_runs(rows.examples)
        require_selectors_run(runner, rows.examples[:1])
        yield runner, runner.located(rows)
