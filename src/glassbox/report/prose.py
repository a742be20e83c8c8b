"""Takes the scientist's claims out of a program, so that none is printed without its standing."""

import ast
import inspect
import io
import tokenize
from collections.abc import Callable, Iterator
from typing import NamedTuple

from glassbox.notebook.sentences import Passage


class _Remark(NamedTuple):
    """A remark is a docstring or a comment. Its start and its end are each a line, from 0, and a column."""

    start: tuple[int, int]
    end: tuple[int, int]
    text: str


def split_program(source: str, makes_claims: Callable[[str], bool]) -> tuple[str, list[Passage]]:
    """Return the program without its opening docstring and without any remark that makes claims, and those."""
    tree = ast.parse(source)
    lines = source.split("\n")
    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef)]
    remarks = sorted([*_docstrings(tree, lines), *_comments(source, lines)])
    taken = [
        remark
        for remark in remarks
        if makes_claims(remark.text) or (remark is remarks[0] and remark.text == ast.get_docstring(tree))
    ]
    for remark in reversed(taken):
        (first, start), (last, stop) = remark.start, remark.end
        rest = (lines[first][:start] + lines[last][stop:]).rstrip()
        lines[first : last + 1] = [rest] if rest else []

    def function_of(remark: _Remark) -> str | None:
        line = remark.start[0] + 1
        return next((node.name for node in functions if node.lineno <= line <= (node.end_lineno or 0)), None)

    return "\n".join(lines).strip("\n") + "\n", [Passage(remark.text, function_of(remark)) for remark in taken]


def _docstrings(tree: ast.Module, lines: list[str]) -> Iterator[_Remark]:
    def located(line: int | None, offset: int | None) -> tuple[int, int]:
        index = (line or 1) - 1
        return index, len(lines[index].encode()[:offset].decode())  # The parser counts bytes.

    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str):
            start, end = located(node.lineno, node.col_offset), located(node.end_lineno, node.end_col_offset)
            yield _Remark(start, end, inspect.cleandoc(node.value.value))


def _comments(source: str, lines: list[str]) -> list[_Remark]:
    """List the comments. Those on successive lines of their own are one."""
    comments: list[_Remark] = []
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            line, column = token.start[0] - 1, token.start[1]
            remark = _Remark((line, column), (line, token.end[1]), token.string.lstrip("#").strip())
            if comments and comments[-1].end[0] == line - 1 and not lines[line][:column].strip():
                earlier = comments.pop()
                remark = _Remark(earlier.start, remark.end, f"{earlier.text}\n{remark.text}")
            comments.append(remark)
    return comments
