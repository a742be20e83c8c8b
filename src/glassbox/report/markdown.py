"""Renders blocks as Markdown. Text is escaped, so a prompt or a claim can never become markup."""

import re
from collections.abc import Iterable

from glassbox.core.text import printable
from glassbox.report.blocks import Block, Item

_MARKUP = re.compile(r"[\\`*<>\[\]|~$&#!]|(?<![^\W_])_|_(?![^\W_])|(?<=\w):(?=//)|(?<=www)\.|^[-+=]|(?<=^\d)[.)](?=\s)")


def to_markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, map(_render, blocks))) + "\n"


def _escaped(text: str) -> str:
    return _MARKUP.sub(lambda match: "\\" + match[0], printable(text.strip()))


def _item(item: str | Item) -> str:
    if isinstance(item, str):
        return _escaped(item)
    text = _escaped(item.text)
    if item.label:
        label = f"[{_escaped(item.label)}](#{item.link})" if item.link else _escaped(item.label)
        text = f"**{label}**{f' ({item.mark})' if item.mark else ''}: {text}"
    elif item.link:
        text = f"[{text}](#{item.link})"
    return _anchor(item.anchor) + text + "".join(f" [{id}](#{id})" for id in item.cites)


def _anchor(id: str) -> str:
    return f'<a id="{id}"></a>' if id else ""


def _render(block: Block) -> str:
    text = _escaped(block.text)
    match block.kind:
        case "title":
            return f"# {text}"
        case "heading":
            return f"## {_anchor(block.id)}{text}"
        case "subheading":
            return f"### {_anchor(block.id)}{text}"
        case "verdict":
            return f"**{text}**"
        case "text":
            return text
        case "lead":
            return f"**{block.id}.** {text}"
        case "example":
            names = [f"{token.name} is {token.text.strip()!r}" for token in block.tokens if token.name]
            prompt = _escaped("".join(token.text for token in block.tokens))
            return f"> {prompt}\n\n{text}" + (f" Here {_escaped(', '.join(names))}." if names else "")
        case "walk":
            columns = ["", *(f"{token.name} {token.text.strip()}" for token in block.tokens)]
            return _render(Block("table", rows=[columns, *block.rows]))
        case "fold":
            return f"<details><summary>{text}</summary>"
        case "unfold":
            return "</details>"
        case "items" | "trust":
            return "\n".join(f"- {_item(item)}" for item in block.items)
        case "shell":
            return f"```sh\n{block.text}\n```"
        case "code":
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
            return f"{fence}python\n{block.text.strip()}\n{fence}"
        case "table":
            header, *rows = (f"| {' | '.join(map(_item, row))} |" for row in block.rows)
            return "\n".join([header, "|" + "---|" * len(block.rows[0]), *rows])
        case "plot":
            return f"![{text}](plots/{block.id}.png)"
        case "diagram":
            return f"![The circuit](plots/{block.id}-circuit.svg)\n\n{text}."
        case "attention" | "graph":
            return "report.html has this figure, which needs a browser."
        case "contents":
            return ""
