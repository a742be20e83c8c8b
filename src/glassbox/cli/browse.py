"""The commands that need no model: finding investigations, reading them, and setting up Claude Code."""

import webbrowser
from pathlib import Path
from typing import Annotated

import typer

from glassbox.cli.console import AsJson, Stored, finish, show, stored, working
from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.notebook.folder import home_folder
from glassbox.notebook.investigation import Investigation, investigations
from glassbox.records.base import plain
from glassbox.report.conclusion import Conclusion, conclusion_of
from glassbox.report.contents import findings, summary
from glassbox.tools.lab import Lab
from glassbox.tools.reply_dict import typed


def list_investigations(as_json: AsJson = False) -> None:
    """List the investigations under $GLASSBOX_HOME, with their verdicts.

    Example: glassbox list
    """
    home = home_folder()
    lines = [_line(Investigation(home, name)) for name in investigations(home)]
    if as_json:
        finish({"investigations": lines})
    width = max((len(line["name"]) for line in lines), default=0)
    show(
        *(f"{line['name']:{width}}  {line['verdict']:15} {line['explains'] or '':9} {line['about']}" for line in lines)
    )
    if not lines:
        show(f"There is no investigation in '{home}'. Start one with glassbox investigate, or set GLASSBOX_HOME.")


def _line(investigation: Investigation) -> Json:
    try:
        model = investigation.model()
        conclusion = conclusion_of(investigation)
        about = f"{model.model}: {model.question or 'no question'}"
    except GlassboxError as error:
        conclusion, about = Conclusion("unreadable"), error.message
    shown = {"verdict": conclusion.verdict, "explains": conclusion.explains, "steps": plain(conclusion.steps)}
    return {"name": investigation.name, **shown, "about": about}


def show_investigation(investigation: Stored) -> None:
    """Print an investigation's verdict, findings and pseudocode.

    Example: glassbox show gpt2-ioi
    """
    with working():
        opened = stored(investigation)
        contents = [*summary(opened), *findings(opened)]
    for block in contents:
        if block.kind in ("title", "heading", "verdict", "text", "code"):
            if block.kind != "title":
                show("")
            show(*block.text.splitlines())
        show(*(f"- {item.text} {' '.join(item.cites)}".rstrip() for item in block.items))


def open_report(investigation: Stored) -> None:
    """Write an investigation's report afresh, and open it in the browser.

    Example: glassbox open gpt2-ioi
    """
    with working():
        opened = stored(investigation)
        reply = typed(Lab(opened.folder.parent).write_report(investigation=opened.name))
    page = Path(reply.html).resolve()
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
