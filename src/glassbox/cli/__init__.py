"""The command line."""

import typer

from glassbox.cli import many, shelf, work


def _group(about: str) -> typer.Typer:
    return typer.Typer(
        help=about, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )


app = _group("Find the algorithm behind a model's behavior, and check it on unseen inputs.")
for command in (work.investigate, work.tool, work.replay, many.ladder, work.doctor, shelf.install):
    app.command()(command)
app.command("list")(shelf.list_investigations)
app.command("show")(shelf.show_investigation)
app.command("open")(shelf.open_report)

atlas = _group("Many small circuits for each model, searchable.\n\nExample: glassbox atlas build gpt2")
atlas.command("build")(many.build_atlas)
atlas.command("search")(many.search_atlas)
atlas.command("open")(many.open_atlas)
app.add_typer(atlas, name="atlas")
