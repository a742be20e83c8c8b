"""Declares the options with which a command loads its model. A continued investigation keeps its own."""

from typing import Annotated

import typer

from glassbox.core.schema import Json

Backend = Annotated[str | None, typer.Option(help="local-full, which is the default, local-gguf, local-4bit or ndif.")]
Precision = Annotated[
    str | None,
    typer.Option(
        help="float32, bfloat16 or float16. The default, auto, is float32 where it fits, else the checkpoint's own."
    ),
]
Device = Annotated[str | None, typer.Option(help="auto, cpu, cuda, cuda:1 or mps.")]
Memory = Annotated[float | None, typer.Option(help="Gigabytes for activations, beside the weights.")]
Layout = Annotated[
    str | None, typer.Option(help="""As JSON: {"layers": {"cuda:0": 30, "cuda:1": 34}, "embedding": "cpu"}.""")
]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the Hub.")]


def given(**options: object) -> Json:
    return {name: value for name, value in options.items() if value is not None}
