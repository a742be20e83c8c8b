"""The command line."""

import typer

from glassbox.cli import shelf, work

app = typer.Typer(
    help="Find the algorithm behind a model's behavior, and check it on unseen inputs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (work.investigate, work.tool, work.replay, work.doctor, shelf.install):
    app.command()(command)
app.command("list")(shelf.list_investigations)
app.command("show")(shelf.show_investigation)
app.command("open")(shelf.open_report)
