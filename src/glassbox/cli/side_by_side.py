"""The `try` command."""

from typing import Annotated

import typer

from glassbox.cli import flags
from glassbox.cli.console import AsJson, Stored, finish, show, stored, working
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.text import counted

_SHOWN_MEMBERS = 4


def try_program(
    investigation: Stored,
    prompts: Annotated[list[str] | None, typer.Argument(metavar="[PROMPT]...", help="Your own prompts.")] = None,
    data: flags.Data = None,
    columns: flags.Columns = None,
    numbers: flags.Numbers = None,
    mend: flags.Mend = None,
    space: flags.Space = None,
    encoding: flags.Encoding = None,
    prompt_template: flags.PromptTemplate = None,
    blank: flags.Blank = None,
    choices: flags.Choices = None,
    choice_key: flags.ChoiceKey = None,
    separator: flags.Separator = None,
    as_json: AsJson = False,
) -> None:
    """Run the reported program and the model side by side. It spends no budget and no held-out row.

    Examples: glassbox try gpt2-ioi "When Ann and Bob left, Bob gave a pen to"; glassbox try gpt2-ioi --data rows.csv
    """
    from glassbox.tools.side_by_side import side_by_side

    with working(as_json, flags.with_flags) as (progress, _):
        if not prompts and not data:
            raise GlassboxError("bad_argument", "There is nothing to try. Give prompts, or a file with --data.")
        of_file = flags.given(
            path=[str(path) for path in data] if data else None,
            columns=flags.pairs("--columns", columns),
            numbers=numbers,
            mend=mend,
            space=space,
            encoding=encoding,
            prompt_template=prompt_template,
            blank=blank,
            choices=choices,
            choice_key=choice_key,
            separator=separator,
        )
        result = side_by_side(stored(investigation), prompts or [], of_file, progress)
    if as_json:
        finish(result.dump())
    for number, row in enumerate(result.rows):
        if row.problem:
            show(f"{'not run':9}{row.prompt!r}: {row.problem}")
            continue
        mark = "abstains" if row.program is None else "DIFFERS" if number in result.misses else "agrees"
        program = (
            f"one of {listed(map(repr, row.program), _SHOWN_MEMBERS)}"
            if isinstance(row.program, list)
            else row.exception or repr(row.program)
        )
        show(f"{mark:9}{row.prompt!r}  program: {program}  model: {row.model!r}")
    if result.among:
        show(f"The behavior is a choice, so the model's output is its choice among {listed(map(repr, result.among))}.")
    count = sum(not row.problem for row in result.rows)
    show(f"The program agrees with the model on {round(result.agreement * count)} of {counted(count, 'prompt')}.")
