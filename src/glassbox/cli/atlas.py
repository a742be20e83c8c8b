"""The commands over many investigations: the atlas, and ladders."""

import webbrowser
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from glassbox.atlas import index
from glassbox.cli import flags
from glassbox.cli.console import AsJson, Budget, finish, show, working
from glassbox.core.errors import GlassboxError
from glassbox.notebook.folder import home_folder

Ray = Annotated[str | None, typer.Option(help="Spread the work over the Ray cluster at this address, or auto.")]
Index = Annotated[Path | None, typer.Option("--index", help="Another atlas.json than that in $GLASSBOX_HOME.")]


def build_atlas(
    models: Annotated[list[str], typer.Argument(help="Names on the Hugging Face Hub, folders or GGUF files.")],
    task: Annotated[list[str] | None, typer.Option(help="Only this built-in task. It can be repeated.")] = None,
    backend: flags.Backend = None,
    precision: flags.Precision = None,
    device: flags.Device = None,
    memory: flags.Memory = None,
    layout: flags.Layout = None,
    revision: flags.Revision = None,
    budget: Budget = 40,
    ray: Ray = None,
    as_json: AsJson = False,
) -> None:
    """Investigate every built-in task in each model. Exits with 1 if one could not be run.

    Example: glassbox atlas build gpt2 EleutherAI/pythia-70m --task ioi --task pronoun
    """
    from glassbox.atlas.build import build, requests_for

    options = flags.given(precision=precision, device=device, memory=memory, layout=layout, revision=revision)
    with working(as_json) as (progress, say):
        requests = requests_for(models, task or (), backend or "local-full", budget, options)
        entries = build(home_folder(), requests, ray, progress, say)
    _list(entries, as_json, failed=any(entry.verdict == index.NOT_RUN for entry in entries))


def search_atlas(
    behavior: Annotated[str, typer.Argument(help="Part of a behavior's name, area or description.")] = "",
    model: Annotated[str, typer.Option(help="Part of a model's name.")] = "",
    verdict: Annotated[str, typer.Option(help="Such as verified, partial or failed.")] = "",
    site: Annotated[str, typer.Option(help="A member of the circuit.")] = "",
    path: Index = None,
    as_json: AsJson = False,
) -> None:
    """List the atlas's entries that match.

    Example: glassbox atlas search --site 9.9 --model gpt2
    """
    with working(as_json):
        matching = index.search(
            _stored(path)[1], index.Query(behavior=behavior, model=model, verdict=verdict, site=site)
        )
    _list(matching, as_json)


def open_atlas(path: Index = None) -> None:
    """Write the atlas's web page afresh, and open it in the browser.

    Example: glassbox atlas open --index atlas/atlas.json
    """
    from glassbox.atlas.page import write_page

    with working() as (progress, _):
        path, entries = _stored(path)
        page = write_page(entries, path, progress).resolve()
    show(str(page))
    webbrowser.open(page.as_uri())


def ladder(
    file: Annotated[Path, typer.Argument(help="The predictions and the rungs, in TOML.")],
    rung: Annotated[list[str] | None, typer.Option(help="Only this rung. It can be repeated.")] = None,
    ray: Ray = None,
) -> None:
    """Try fixed predictions on each rung's model, and write LADDER.md beside the file. Exits with 1 if one cannot run.

    Example: glassbox ladder ladder/ioi.toml --rung gpt2
    """
    from glassbox.atlas.ladder import climb, read_ladder
    from glassbox.atlas.ladder_page import write_ladder_page

    with working() as (progress, say):
        described = read_ladder(file)
        errors = climb(described, file.parent, rung or (), ray, progress, say)
        page = write_ladder_page(described, file.parent)
    show(*(f"{name} was not run: {message}" for name, message in errors.items()), str(page))
    raise typer.Exit(int(bool(errors)))


def _stored(path: Path | None) -> tuple[Path, list[index.AtlasEntry]]:
    path = path or home_folder() / index.INDEX
    entries = index.read(path)
    if not entries:
        raise GlassboxError("not_found", f"There is no atlas at '{path}'. Run glassbox atlas build, or give --index.")
    return path, entries


def _list(entries: Sequence[index.AtlasEntry], as_json: bool, failed: bool = False) -> None:
    if as_json:
        finish({"entries": [entry.model_dump(mode="json") for entry in entries]}, failed)
    width = max((len(entry.model) for entry in entries), default=0)
    for entry in entries:
        about = " ".join(entry.circuit or entry.caveats[:1])
        show(f"{entry.model:{width}}  {entry.behavior:13} {entry.verdict:15} {entry.explains or '':9} {about}")
    if not entries:
        show("No entry matches.")
    raise typer.Exit(int(failed))
