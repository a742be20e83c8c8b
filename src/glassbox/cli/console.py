"""Console output for the commands. Standard output has only the result, and progress goes to standard error."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

from glassbox.core.progress import Progress, Say
from glassbox.core.schema import Json
from glassbox.core.text import printable
from glassbox.notebook.folder import ARCHIVE_SUFFIX, NOTEBOOK, home_folder, is_packed
from glassbox.notebook.investigation import Investigation
from glassbox.tools.call import error_reply

AsJson = Annotated[bool, typer.Option("--json", help="Print the outcome as one JSON object.")]
Stored = Annotated[str, typer.Argument(help="An investigation's name, or the path of its folder or archive.")]
Budget = Annotated[int, typer.Option(help="How many experiments and verification attempts may run.")]


def stored(name: str) -> Investigation:
    """Find an investigation by the path of its folder or its archive, or else by its name."""
    folder = Path(name.removesuffix(ARCHIVE_SUFFIX)).resolve()
    if (folder / NOTEBOOK).is_file() or is_packed(folder):
        return Investigation(folder.parent, folder.name)
    return Investigation(home_folder(), name).require()


def show(*lines: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # On Windows, a pipe's lacks most characters.
    for line in lines:
        typer.echo(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def finish(reply: Json, failed: bool = False) -> NoReturn:
    typer.echo(json.dumps(reply, allow_nan=False))
    raise typer.Exit(int(failed))


@contextmanager
def working(as_json: bool = False, reworded: Callable[[str], str] = str) -> Iterator[tuple[Progress, Say]]:
    """Yield a progress callback and a function that prints above the bar. An error or Ctrl-C exits with one line."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = TextColumn("  {task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    try:
        with Bars(*columns, console=console, transient=True, disable=not console.is_terminal) as bars:
            bar = bars.add_task("", total=1, visible=False)

            def advance(label: str, done: float) -> None:
                if done < bars.tasks[0].completed:
                    bars.reset(bar)
                bars.update(bar, description=printable(label), completed=done, visible=done < 1)

            yield advance, lambda line: console.print(printable(reworded(line)))
    except KeyboardInterrupt:
        console.print("Stopped. What has run is kept: run the same command again to go on.")
        raise typer.Exit(130) from None
    except Exception as error:
        reply = error_reply(error)
        reply["error"]["message"] = reworded(reply["error"]["message"])
        if as_json:
            finish(reply, failed=True)
        console.print(printable(f"Error: {reply['error']['message']}"))
        raise typer.Exit(1) from None
