"""Declares what a document is made of. All of a block's text is plain text, whoever wrote it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

Prose = Literal["title", "heading", "subheading", "verdict", "text", "items", "table", "code", "shell"]
Figure = Literal["plot", "diagram", "attention"]


@dataclass(frozen=True)
class Item:
    text: str
    cites: Sequence[str] = ()
    anchor: str = ""
    link: str = ""
    """Its text leads to this anchor."""


@dataclass(frozen=True)
class Block:
    kind: Prose | Figure
    text: str = ""
    id: str = ""
    """This is a heading's anchor, or the entry that a figure shows."""
    items: Sequence[Item] = ()
    rows: Sequence[Sequence[str | Item]] = ()
    """These are a table's rows, with the header first."""
    links: Mapping[str, str] = field(default_factory=dict)
    """These words of a program lead to these anchors."""
