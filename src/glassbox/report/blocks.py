"""The blocks that a report is made of, such as headings and tables. Their text is always plain text, never markup."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Prose = Literal["title", "heading", "subheading", "verdict", "lead", "text", "items", "table", "code", "shell"]
Figure = Literal["plot", "diagram", "attention", "graph", "example", "walk"]
Layout = Literal["fold", "unfold", "contents", "trust"]


@dataclass(frozen=True)
class Item:
    text: str
    cites: Sequence[str] = ()
    anchor: str = ""
    link: str = ""
    """Its text leads to this anchor."""
    keys: Sequence[str] = ()
    """All that share a key light up together."""
    mark: str = ""
    """A word for how the item stands, such as "shown"."""
    label: str = ""
    """This opens the item, in bold."""


class Token(NamedTuple):
    text: str
    name: str = ""


@dataclass(frozen=True)
class Block:
    kind: Prose | Figure | Layout
    text: str = ""
    id: str = ""
    """A heading's anchor, the entry that a figure shows, or the small print over a title or a lead."""
    items: Sequence[Item] = ()
    rows: Sequence[Sequence[str | Item]] = ()
    """A table's rows, with the header first."""
    links: Mapping[str, Item] = field(default_factory=dict)
    """These words of a program are links."""
    tokens: Sequence[Token] = ()
    """An example or a walk stands on these."""
    keys: Sequence[str] = ()
