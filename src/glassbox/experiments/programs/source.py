"""Parses a program's source: what it defines, what identifies it, and the spelling that the sandbox accepts."""

import ast
import hashlib
from collections.abc import Iterator

from glassbox.core.errors import GlassboxError, suggest

MOST_CHARACTERS = 100_000

PRELUDE = """
def _lab_next(items, *default):
    return next(iter(items), *default)
"""

_Splice = tuple[int, int, int, int, str]
"""A splice gives a start and an end, each as a line and a byte column, and the text that replaces what is between."""


class Program:
    def __init__(self, source: str) -> None:
        if len(source) > MOST_CHARACTERS:
            raise GlassboxError("bad_program", f"predict is over {MOST_CHARACTERS:,} characters. State a rule instead.")
        self.source = source.replace("\r\n", "\n").replace("\r", "\n")
        try:
            self._tree = ast.parse(self.source)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            line = getattr(error, "lineno", None) or 1
            raise GlassboxError(
                "bad_program", f"predict, line {line}: {getattr(error, 'msg', error)}. Mend it."
            ) from None
        functions = [node for node in self._tree.body if isinstance(node, ast.FunctionDef)]
        names = [node.name for node in functions if len(node.args.posonlyargs + node.args.args) == 2]
        if "predict" not in names:
            raise GlassboxError("bad_program", "The source must define predict(tokens, prompt), which returns a token.")
        self.steps = [name for name in names if name != "predict"]

    def require_step(self, name: str) -> None:
        if name not in self.steps:
            raise GlassboxError(
                "bad_program", f"'{name}' is not a step: define {name}(tokens, prompt). {suggest(name, self.steps)}"
            )

    def identity(self, step: str | None = None) -> str:
        """Return a hash of the program, or of one step in it, that comments, layout and renaming leave the same."""
        tree = ast.parse(self.source)
        bound = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        aliases: dict[str, str] = {}
        for node in ast.walk(tree):
            if isinstance(node, ast.Module | ast.FunctionDef):
                node.body = [statement for statement in node.body if not _is_remark(statement)]
            if isinstance(node, ast.FunctionDef | ast.arg):
                bound.add(node.name if isinstance(node, ast.FunctionDef) else node.arg)
            for field in ("name", "arg", "id"):
                name = getattr(node, field, "")
                if name in bound:
                    setattr(node, field, aliases.setdefault(name, f"_{len(aliases)}"))
        return hashlib.sha256(f"{ast.dump(tree)}{aliases.get(step or '')}".encode()).hexdigest()[:16]

    @property
    def runnable(self) -> str:
        """Return the source with the idioms that the sandbox lacks spelled out. Every line keeps its number."""
        lines = [line.encode() for line in self.source.split("\n")]
        splices = [splice for node in ast.walk(self._tree) for splice in _splices(node)]
        for first, start, last, stop, text in sorted(splices, reverse=True):
            if first == last:
                lines[first - 1] = lines[first - 1][:start] + text.encode() + lines[first - 1][stop:]
        return b"\n".join(lines).decode()


def _is_remark(node: ast.stmt) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _splices(node: ast.AST) -> Iterator[_Splice]:
    def over(target: ast.expr | ast.stmt, text: str) -> _Splice:
        return target.lineno, target.col_offset, target.end_lineno or 0, target.end_col_offset or 0, text

    if isinstance(node, ast.Delete) and len(node.targets) == 1:
        target = node.targets[0]
        if isinstance(target, ast.Subscript) and not isinstance(target.slice, ast.Slice):
            yield over(node, f"{ast.unparse(target.value)}.pop({ast.unparse(target.slice)})")
    if not isinstance(node, ast.Call):
        return
    called = node.func.id if isinstance(node.func, ast.Name) else None
    if called == "next":
        yield over(node.func, "_lab_next")
    # The sandbox has no bound methods as values, as in key=counts.get or map(str.strip, tokens).
    passed = [keyword.value for keyword in node.keywords if keyword.arg == "key"]
    if called in ("map", "filter"):
        passed += node.args[:1]
    for method in passed:
        if isinstance(method, ast.Attribute):
            unbound = isinstance(method.value, ast.Name) and method.value.id == "str"
            call = f"_item.{method.attr}()" if unbound else f"{ast.unparse(method)}(_item)"
            yield over(method, f"(lambda _item: {call})")
