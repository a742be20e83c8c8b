"""Assembles the command line."""

import atexit
import gc
from typing import Any

import typer
from typer.core import TyperGroup

from glassbox.cli import atlas, browse, run, side_by_side

# A full collection walks through all of torch's objects. Make them rare, and skip the one at exit.
gc.set_threshold(*gc.get_threshold()[:2], 100)
atexit.register(gc.freeze)


class _Literal(TyperGroup):
    """Passes arguments through unchanged.

    On Windows, typer would expand $NAME, %NAME% and wildcards inside a prompt.
    """

    def main(self, *args: Any, **kwargs: Any) -> Any:
        kwargs["windows_expand_args"] = False
        return super().main(*args, **kwargs)


def _group(about: str) -> typer.Typer:
    return typer.Typer(
        cls=_Literal,
        help=about,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


app = _group("Find the algorithm behind a model's behavior, and check it on unseen inputs.")
for command in (run.investigate, run.tool, run.replay, atlas.ladder, run.doctor, browse.install):
    app.command()(command)
app.command("try")(side_by_side.try_program)
app.command("list")(browse.list_investigations)
app.command("show")(browse.show_investigation)
app.command("open")(browse.open_report)

atlas_group = _group("Many small circuits for each model, searchable.\n\nExample: glassbox atlas build gpt2")
atlas_group.command("build")(atlas.build_atlas)
atlas_group.command("search")(atlas.search_atlas)
atlas_group.command("open")(atlas.open_atlas)
app.add_typer(atlas_group, name="atlas")
