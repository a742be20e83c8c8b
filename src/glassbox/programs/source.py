"""Parses a program's source: finds its steps and selectors, hashes it, and rewrites idioms that the sandbox lacks."""

import ast
import hashlib
from collections.abc import Collection, Iterator

from glassbox.core.errors import GlassboxError, suggest

MAX_CHARACTERS = 100_000

PRELUDE = """
def _lab_next(items, *default):
    return next(iter(items), *default)

def _lab_try(compute):
    try:
        return [compute()]
    except Exception:
        return []
"""
"""Helpers that the sandbox defines before the program."""
LABEL = "label"
"""A program that calls `label(tokens, prompt)` without defining it gets the row's label. That is a step too."""
LOOKUP = "lookup"
"""A program that calls `lookup("NAME", token)` without defining it gets a property of that token from the model."""
FEATURE = "feature"
"""`feature("NAME", position)` likewise gets the activation at a position of this prompt, along a saved direction."""
PROMOTE = "promote"
"""`promote("NAME", value)` likewise gives an output: the direction of one of the saved classes of answers."""
SELECTOR_PARAMETERS = ["query", "key"]

_SECOND_ARGUMENT = {LOOKUP: "token", FEATURE: "position", PROMOTE: "class_name"}
_COLLECTIONS = ast.List | ast.Tuple | ast.Set | ast.Dict
_Splice = tuple[int, int, int, int, str]
"""An edit of the source: start line and byte column, end line and byte column, and the replacement text."""


class Program:
    """A parsed program. Its functions are classified by their parameters:

    predict(tokens, prompt)       the output
    f(tokens, prompt)             a step
    f(tokens, prompt, position)   a step with a value at every position
    f(query, key)                 a selector, which says where a head attends
    """

    def __init__(self, source: str) -> None:
        if len(source) > MAX_CHARACTERS:
            raise GlassboxError("bad_program", f"predict is over {MAX_CHARACTERS:,} characters. State a rule instead.")
        self.source = source.replace("\r\n", "\n").replace("\r", "\n")
        try:
            self._tree = ast.parse(self.source)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            line = getattr(error, "lineno", None) or 1
            raise GlassboxError(
                "bad_program", f"predict, line {line}: {getattr(error, 'msg', error)}. Fix it."
            ) from None
        self._functions = {node.name: node for node in self._tree.body if isinstance(node, ast.FunctionDef)}
        self._parameters = {
            name: [argument.arg for argument in node.args.posonlyargs + node.args.args]
            for name, node in self._functions.items()
        }
        if len(self._parameters.get("predict", ())) != 2:
            raise GlassboxError("bad_program", "The source must define predict(tokens, prompt), which returns a token.")

        self.reads_label = bool(self._calls_to_builtin(LABEL))
        self.lookups = list(dict.fromkeys(map(_saved_name, self._calls_to_builtin(LOOKUP))))
        self.features = list(dict.fromkeys(map(_saved_name, self._calls_to_builtin(FEATURE))))
        self.promotes = list(dict.fromkeys(map(_saved_name, self._calls_to_builtin(PROMOTE))))
        self.selectors = [name for name, given in self._parameters.items() if given == SELECTOR_PARAMETERS]
        self.token_steps = [name for name, given in self._parameters.items() if given[2:] == ["position"]]
        """The steps that have a value at every position."""
        self.steps = [LABEL] if self.reads_label else []
        self.steps += [name for name in self._functions if name in self.token_steps or self._takes_the_prompt(name)]

    def _takes_the_prompt(self, name: str) -> bool:
        given = self._parameters[name]
        return name != "predict" and (given == self._parameters["predict"] or given[1:] == ["prompt"])

    def _calls_to_builtin(self, name: str) -> list[ast.Call]:
        """List the calls to one of the lab's functions. There are none if the program has its own of that name."""
        if name in self._functions or any(name in _assigned_names(statement) for statement in self._tree.body):
            return []
        calls = []
        for function in self._functions.values():
            if name not in _local_names(function):
                calls += [node for node in ast.walk(function) if _called_name(node) == name]
        return [call for call in calls if isinstance(call, ast.Call)]

    def require_step(self, name: str) -> None:
        """Refuse a name that cannot be a step.

        A function of two arguments may be named as one, even if `steps` lacks it.
        """
        if name not in self.steps and (name == "predict" or len(self._parameters.get(name, ())) != 2):
            raise GlassboxError(
                "bad_program", f"'{name}' is not a step: define {name}(tokens, prompt). {suggest(name, self.steps)}"
            )

    def require_selector(self, name: str) -> None:
        if name not in self.selectors:
            raise GlassboxError(
                "bad_program", f"'{name}' is not a selector: define {name}(query, key). {suggest(name, self.selectors)}"
            )
        # Through the sandbox's own variables, a selector could see more than its query and its key.
        if any(isinstance(node, ast.Name) and node.id.startswith("_lab") for node in ast.walk(self._tree)):
            raise GlassboxError("bad_program", "Names that start with _lab are the lab's own. Rename them.")

    def steps_called_by(self, function: str, steps: Collection[str]) -> list[str]:
        """List those of the steps that a function calls, itself or through helpers."""
        names = {node.id for node in self._reached(function, steps) if isinstance(node, ast.Name)}
        return [step for step in steps if step in names and step != function]

    def lookups_behind(self, step: str) -> set[str]:
        """Return the lookups that a step reads, itself or through any function."""
        reached = set(self._reached(step, ()))
        return {_saved_name(call) for call in self._calls_to_builtin(LOOKUP) if call in reached}

    @property
    def words(self) -> list[str]:
        """List the words in the code's string literals. Those of short literals and collections come first.

        The names of saved lookups, features and classes are no words of a prompt, and are left out.
        """
        sizes: dict[str, int] = {}
        saved_names = {call.args[0] for name in _SECOND_ARGUMENT for call in self._calls_to_builtin(name)}

        def visit(node: ast.AST, size: int) -> None:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in saved_names:
                for word in (words := node.value.split()):
                    sizes[word] = min(sizes.get(word, MAX_CHARACTERS), size * len(words))
            elif not (isinstance(node, ast.stmt) and _is_remark(node)):
                children = list(ast.iter_child_nodes(node))
                for child in children:
                    visit(child, size * len(children) if isinstance(node, _COLLECTIONS) else size)

        visit(self._tree, 1)
        return sorted(sizes, key=sizes.__getitem__)

    def attributes_read_by(self, selector: str, side: str) -> list[str]:
        """List what a selector reads of its `query` or its `key`, as `previous` in `key.previous`."""
        attributes = (
            node.attr
            for node in self._reached(selector, ())
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == side
        )
        return sorted(set(attributes))

    def _reached(self, function: str, stops: Collection[str]) -> Iterator[ast.AST]:
        """Yield the nodes of a function, and of those that it names. The `stops` are not entered."""
        waiting = [function] if function in self._functions else []
        entered = {function, *stops}
        while waiting:
            body = self._functions[waiting.pop()]
            local = _local_names(body)
            for node in ast.walk(body):
                if isinstance(node, ast.Name) and node.id in local:
                    continue
                yield node
                if isinstance(node, ast.Name) and node.id in self._functions and node.id not in entered:
                    entered.add(node.id)
                    waiting.append(node.id)

    def identity(self, step: str | None = None) -> str:
        """Hash the whole program, and which step is meant if one is, ignoring comments, layout and names."""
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
        """Return the source with idioms that the sandbox lacks rewritten, unless they span lines. Line numbers stay."""
        lines = [line.encode() for line in self.source.split("\n")]
        splices = [splice for node in ast.walk(self._tree) for splice in _splices(node)]
        for first, start, last, stop, text in sorted(splices, reverse=True):
            if first == last:
                lines[first - 1] = lines[first - 1][:start] + text.encode() + lines[first - 1][stop:]
        return b"\n".join(lines).decode()


def _called_name(node: ast.AST) -> str | None:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def _assigned_names(statement: ast.AST) -> set[str]:
    """Return the names that a statement binds in its own scope."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.alias):
        return {statement.asname or statement.name}
    if isinstance(statement, ast.Name) and isinstance(statement.ctx, ast.Store):
        return {statement.id}
    return {name for child in ast.iter_child_nodes(statement) for name in _assigned_names(child)}


def _local_names(function: ast.FunctionDef) -> set[str]:
    arguments = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    return arguments.union(*map(_assigned_names, function.body))


def _saved_name(call: ast.Call) -> str:
    name = call.args[0] if len(call.args) == 2 else None
    if not isinstance(name, ast.Constant) or not isinstance(name.value, str):
        called = _called_name(call) or ""
        form = f'{called}("NAME", {_SECOND_ARGUMENT[called]})'
        raise GlassboxError(
            "bad_program", f"predict, line {call.lineno}: write {form}, with a name that an experiment saved."
        )
    return name.value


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
    called = _called_name(node)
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
