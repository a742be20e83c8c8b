"""The commands that need no model: finding investigations, reading them, and setting up Claude Code."""

import webbrowser
from pathlib import Path
from typing import Annotated

import typer

from glassbox.cli.console import AsJson, Stored, finish, show, stored, working
from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.notebook.investigation import Investigation, home_folder, investigations
from glassbox.report.contents import findings, opening, verdict_of
from glassbox.tools.lab import Lab


def list_investigations(as_json: AsJson = False) -> None:
    """List the investigations under $GLASSBOX_HOME, with their verdicts.

    Example: glassbox list
    """
    home = home_folder()
    found = [_line(Investigation(home, name)) for name in investigations(home)]
    if as_json:
        finish({"investigations": found})
    width = max((len(each["name"]) for each in found), default=0)
    show(*(f"{each['name']:{width}}  {each['verdict']:15} {each['about']}" for each in found))
    if not found:
        show(f"There is no investigation in '{home}'. Start one with glassbox investigate, or set GLASSBOX_HOME.")


def _line(found: Investigation) -> Json:
    try:
        model = found.model()
        verdict, about = verdict_of(found)["verdict"], f"{model['model']}: {model['question'] or 'no question'}"
    except GlassboxError as error:
        verdict, about = "unreadable", error.message
    return {"name": found.name, "verdict": verdict, "about": about}


def show_investigation(investigation: Stored) -> None:
    """Print an investigation's verdict, findings and pseudocode.

    Example: glassbox show gpt2-ioi
    """
    with working():
        found = stored(investigation)
        contents = [*opening(found, None), *findings(found)]
    for block in contents:
        if block.kind in ("title", "heading", "verdict", "text", "code"):
            show(*[""] * (block.kind != "title"), *block.text.splitlines())
        show(*(f"- {item.text} {' '.join(item.cites)}".rstrip() for item in block.items))


def open_report(investigation: Stored) -> None:
    """Write an investigation's report afresh, and open it in the browser.

    Example: glassbox open gpt2-ioi
    """
    with working():
        found = stored(investigation)
        page = Path(Lab(found.folder.parent).write_report(investigation=found.name)["html"]).resolve()
    show(str(page))
    webbrowser.open(page.as_uri())


def install(folder: Annotated[Path, typer.Argument(help="The project.")] = Path()) -> None:
    """Give Claude Code /investigate and the lab's server in a project. Its other servers stay as they are.

    Example: glassbox install
    """
    from glassbox.scientist.protocol import install

    with working():
        written = install(folder)
    show(*(f"Wrote {path}" for path in written))
