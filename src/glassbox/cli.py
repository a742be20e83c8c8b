"""The command line. Standard output carries the result alone; progress goes to standard error."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.progress import Progress
from glassbox.core.schema import Json
from glassbox.core.text import printable
from glassbox.notebook.investigation import Investigation, home_folder
from glassbox.tools.call import call, error_reply
from glassbox.tools.lab import TOOLS, Lab

app = typer.Typer(
    help="Find the algorithm behind a model's behavior, and check it on unseen inputs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def tool(
    name: Annotated[str, typer.Argument(help=f"One of: {', '.join(TOOLS)}.")],
    arguments: Annotated[
        str, typer.Argument(help="A JSON object, @FILE that holds one, or - for standard input.")
    ] = "{}",
) -> None:
    """Call one of the nine tools, and print its reply as one JSON object.

    Example: glassbox tool load_model '{"investigation": "ioi", "model": "gpt2"}'
    """
    with _progress(_console()) as progress:
        try:
            reply = call(Lab(progress=progress), name, _arguments(arguments))
        except GlassboxError as error:
            reply = error_reply(error)
    _finish(reply)


@app.command()
def investigate(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face Hub, a local folder, or a GGUF file.")],
    question: Annotated[str | None, typer.Argument(help="The behavior to explain, and the report's title.")] = None,
    task: Annotated[str | None, typer.Option(help="A built-in task, such as ioi.")] = None,
    data: Annotated[Path | None, typer.Option(help="A file of rows: JSON Lines or CSV.")] = None,
    candidates: Annotated[
        bool, typer.Option("--candidates", help="The behavior is preferring answer to wrong.")
    ] = False,
    split_by: Annotated[
        list[str] | None, typer.Option(help="Seal whole groups: template, answer, or a position's tokens.")
    ] = None,
    backend: Annotated[str, typer.Option(help="local-full, local-gguf, local-4bit or ndif.")] = "local-full",
    name: Annotated[str | None, typer.Option(help="The investigation. An existing one is continued.")] = None,
    budget: Annotated[int, typer.Option(help="How many experiments and verification attempts may run.")] = 40,
    scientist: Annotated[str, typer.Option(help="builtin needs no account; claude runs Claude Code.")] = "builtin",
    as_json: Annotated[bool, typer.Option("--json", help="Print the outcome as one JSON object.")] = False,
) -> None:
    """Run a whole investigation, from the baseline to the report. Exits with 0 whatever the verdict.

    Example: glassbox investigate gpt2 --task ioi
    """
    from glassbox.scientist import builtin, claude
    from glassbox.scientist.request import Request

    console = _console()
    request = Request(model, backend, task, data, candidates, split_by or (), question, name, budget)
    scientists = {"builtin": builtin.run, "claude": claude.run}
    try:
        if scientist not in scientists:
            raise GlassboxError("bad_argument", f"Unknown scientist '{scientist}'. {suggest(scientist, scientists)}")
        with _progress(console) as progress:
            outcome = scientists[scientist](
                Lab(progress=progress), request, lambda line: console.print(printable(line))
            )
    except Exception as error:
        outcome = error_reply(error)
    except KeyboardInterrupt:
        console.print("Stopped. What has run is in the notebook: run the same command again to go on.")
        raise typer.Exit(130) from None
    _finish_unless_text(outcome, as_json, console)
    typer.echo(f"Verdict: {outcome['verdict']}. Mechanism: {outcome['mechanism']}.")
    for line in (f"Weights: {outcome['provenance']}.", *outcome["caveats"]):
        typer.echo(printable(f"  {line}"))
    typer.echo(f"Circuit: {', '.join(outcome['circuit']) or 'none'}")
    typer.echo(f"Report: {outcome['report']} and {outcome['html']}")


@app.command()
def replay(
    investigation: Annotated[str, typer.Argument(help="Its name, or the path of its folder.")],
    tolerance: Annotated[
        float, typer.Option(min=0, help="How far a number may move, absolutely or relatively.")
    ] = 1e-3,
    as_json: Annotated[bool, typer.Option("--json", help="Print the outcome as one JSON object.")] = False,
) -> None:
    """Run every recorded experiment and verification again, and report those that differ. Exits with 1 if any does.

    Example: glassbox replay gpt2-ioi
    """
    from glassbox.tools.replay import replay

    console, folder = _console(), Path(investigation).resolve()
    place = (folder.parent, folder.name) if (folder / "notebook.jsonl").is_file() else (home_folder(), investigation)
    try:
        with _progress(console) as progress:
            outcome = replay(Investigation(*place), tolerance, progress)
    except Exception as error:
        outcome = error_reply(error)
    differs = bool(outcome.get("differing") or outcome.get("problems"))
    _finish_unless_text(outcome, as_json, console, failed=differs)
    for line in (
        *outcome["problems"],
        *(f"{id}: {each}" for id, found in outcome["differing"].items() for each in found),
    ):
        typer.echo(printable(line))
    typer.echo(
        f"{outcome['replayed']} experiments and attempts were run again, and {len(outcome['differing'])} differ."
    )
    raise typer.Exit(int(differs))


def _arguments(given: str) -> Any:
    try:
        text = sys.stdin.buffer.read() if given == "-" else Path(given[1:]).read_bytes() if given[:1] == "@" else given
        return json.loads(text)  # Given bytes, this finds the encoding: Windows shells write UTF-16.
    except OSError as error:
        raise GlassboxError("bad_file", f"Cannot read '{given[1:]}': {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise GlassboxError(
            "bad_argument", f"The arguments are not JSON ({error}). If the shell ate the quotes, use @FILE or -."
        ) from None


def _finish(reply: Json, failed: bool = False) -> None:
    typer.echo(json.dumps(reply, allow_nan=False))
    raise typer.Exit(int(failed or "error" in reply))


def _finish_unless_text(outcome: Json, as_json: bool, console: Console, failed: bool = False) -> None:
    """Returns only if there is a result to print for a person."""
    if as_json:
        _finish(outcome, failed)
    if "error" in outcome:
        console.print(printable(f"Error: {outcome['error']['message']}"))
        raise typer.Exit(1)


def _console() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextmanager
def _progress(console: Console) -> Iterator[Progress]:
    columns = TextColumn("  {task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    with Bars(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
        bar = bars.add_task("", total=1, visible=False)

        def show(label: str, done: float) -> None:
            if done < bars.tasks[0].completed:
                bars.reset(bar)
            bars.update(bar, description=label, completed=done, visible=done < 1)

        yield show
