"""A rule chooses positions, reads them, combines or compares two values, and maps a value through a table.

An operation is one Python expression. The search runs that same expression, so what is found is what is written down.
"""

import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

Type = Literal["positions", "position", "token", "number", "truth", "set"]


@dataclass(frozen=True)
class Operation:
    result: Type
    takes: tuple[Type, ...]
    expression: str
    """This is an expression of `tokens`, with `{0}` and `{1}` for its arguments."""
    name: str = ""
    """This names the step that it becomes. Without one, it is written in place."""
    about: str = ""
    cost: int = 1
    period: int | None = None
    """An operation that wraps numbers around has this."""
    index: int | None = None
    """A position that is the same in every prompt has this."""

    @cached_property
    def function(self) -> Callable[..., Any]:
        """Compile the expression. Expressions come from this file alone, never from a row."""
        function: Callable[..., Any] = eval(f"lambda tokens, a=None, b=None: {self.expression.format('a', 'b')}")
        return function

    def value(self, tokens: Sequence[str], arguments: Sequence[Any]) -> Any:
        try:
            value = None if None in arguments else self.function(tokens, *arguments)
        except (IndexError, ValueError):
            return None
        if self.result == "position" and value is not None and not 0 <= value < len(tokens):
            return None
        return tuple(value) if isinstance(value, list) else value


def _where(name: str, about: str, test: str) -> Operation:
    return Operation("positions", (), f"[i for i, token in enumerate(tokens) if {test}]", name, about)


def _among(name: str, about: str, test: str, *more: Type) -> Operation:
    return Operation("positions", ("positions", *more), f"[i for i in {{0}} if {test}]", name, about)


def _pick(name: str, about: str, choice: str, measure: str) -> Operation:
    return Operation("position", ("positions",), f"{choice}({{0}}, key=lambda i: {measure})", name, about)


def wrap(modulus: int) -> Operation:
    return Operation(
        "number", ("number",), f"{{0}} % {modulus}", "wrapped", f"That number modulo {modulus}.", 2, modulus
    )


SPELLINGS = Operation("token", ("number",), "str({0})"), Operation("token", ("number",), '" " + str({0})')
"""A number becomes the output in one of these ways."""
_COPIES = "[tokens[j].strip() for j in {0}].count(tokens[i].strip())"
_DIGITS = "len({0}.strip())"
_NUMBERS_LIKE = f"[{{0}}[: -{_DIGITS}] + str(n).zfill({_DIGITS}) for n in range(%s)]"

OPERATIONS = (
    _where(
        "capitalised",
        "The positions of capitalised words, after the first.",
        'token[:1] == " " and token[1:2].isupper()',
    ),
    _where("all_capitalised", "The positions of capitalised words.", "token.strip()[:1].isupper()"),
    _where("numerals", "The positions of numbers.", "token.strip().isdigit()"),
    _where("words", "The positions of words.", "token.strip().isalpha()"),
    _where("earlier", "The positions before the last.", "i < len(tokens) - 1"),
    _where("marks", "The positions of punctuation.", "not token.strip().isalnum()"),
    _among("unrepeated", "Of those, the ones whose token occurs only once.", f"{_COPIES} == 1"),
    _among("repeated", "Of those, the ones whose token occurs again.", f"{_COPIES} > 1"),
    _among("others", "Of those, all but that position.", "i != {1}", "position"),
    _among("like", "Of those, the ones that hold that token.", "tokens[i].strip() == {1}.strip()", "token"),
    _among("unlike", "Of those, the ones that hold another token.", "tokens[i].strip() != {1}.strip()", "token"),
    Operation("position", ("positions",), "{0}[0]", "first_of", "The first of them."),
    Operation("position", ("positions",), "{0}[-1]", "last_of", "The last of them."),
    Operation("position", ("positions",), "{0}[1]", "second_of", "The second of them."),
    _pick("largest", "Of those, the one with the largest number.", "max", "int(tokens[i])"),
    _pick("smallest", "Of those, the one with the smallest number.", "min", "int(tokens[i])"),
    _pick("commonest", "Of those, the first whose token is commonest.", "max", _COPIES),
    Operation("position", ("number",), "{0}"),
    Operation("position", ("position",), "{0} + 1", "after", "The position after that."),
    Operation("position", ("position",), "{0} - 1", "before", "The position before that."),
    Operation(
        "position",
        ("position",),
        "max([i for i in range({0}) if tokens[i].strip() == tokens[{0}].strip()])",
        "earlier_copy",
        "Where that position's token last stood before.",
    ),
    Operation("token", ("position",), "tokens[{0}]"),
    Operation("token", ("token",), '" " + {0}.strip()'),
    Operation("token", ("token",), "{0}[-1]", "ending", "That token's last letter."),
    Operation("token", ("token",), "{0}.strip()[0]", "initial", "That token's first letter."),
    Operation("number", ("token",), "int({0})", "value", "That token as a number."),
    Operation("number", ("positions",), "len({0})", "count", "How many they are.", 2),
    Operation("number", ("number",), "{0} + 1", "successor", "The next number.", 2),
    Operation("number", ("number",), "{0} - 1", "predecessor", "The number before.", 2),
    Operation("number", ("number", "number"), "{0} + {1}", "total", "Their sum."),
    Operation("number", ("number", "number"), "{0} - {1}", "difference", "Their difference."),
    Operation("number", ("number", "number"), "{0} * {1}", "product", "Their product."),
    Operation("number", ("number", "number"), "max({0}, {1})", "larger", "The larger of them."),
    Operation("number", ("number", "number"), "min({0}, {1})", "smaller", "The smaller of them."),
    *map(wrap, (2, 3, 4, 5, 10)),
    Operation("truth", ("token", "token"), "{0}.strip() == {1}.strip()", "same", "Whether they are the same."),
    Operation("truth", ("number", "number"), "{0} < {1}", "less", "Whether the first is less."),
    Operation(
        "set",
        ("token",),
        _NUMBERS_LIKE % f"int({{0}}) + 1, 10 ** min(3, {_DIGITS})",
        "",
        "Every larger number as long.",
    ),
    Operation("set", ("token",), _NUMBERS_LIKE % "min(1000, int({0}))", "", "Every smaller number as long."),
)


def places(shortest: int) -> Iterator[Operation]:
    """Yield the positions that every prompt has."""
    for index in range(min(shortest, 24)):
        yield Operation("position", (), str(index), cost=2, index=index)
        yield Operation("position", (), f"len(tokens) - {index + 1}", cost=1 + (index > 0), index=-1 - index)


@dataclass(frozen=True)
class Term:
    operation: Operation
    arguments: tuple["Term", ...] = ()

    def value(self, tokens: Sequence[str]) -> Any:
        """Evaluate the term, or return None where it fails."""
        return self.operation.value(tokens, [argument.value(tokens) for argument in self.arguments])

    @property
    def period(self) -> int | None:
        return max(part.operation.period or 0 for part in self.parts()) or None

    @property
    def indices(self) -> list[int]:
        """List the fixed positions that it reads."""
        return sorted(index for part in self.parts() if (index := part.operation.index) is not None)

    def parts(self) -> list["Term"]:
        """List every distinct part, each after its own arguments."""
        return list(dict.fromkeys([*(part for argument in self.arguments for part in argument.parts()), self]))


@dataclass(frozen=True)
class Rule:
    """A rule is a term whose value is the output, or is looked up in a table."""

    term: Term
    table: Mapping[Any, str] | None = None
    default: str = ""

    @cached_property
    def steps(self) -> dict[Term, str]:
        """Return the parts that become functions, with their names."""
        names: dict[Term, str] = {}
        for part in self.term.parts():
            name = part.operation.name
            if name:
                earlier = sum(other.operation.name == name for other in names)
                names[part] = f"{name}_{earlier + 1}" if earlier else name
        return names

    def source(self, guarded: bool = False, remarks: Mapping[str, str] | None = None) -> str:
        """Write the program.

        A `guarded` one answers with nothing, instead of failing, on a prompt that the rule does not fit.
        """
        functions = [
            self._function(name, f"{part.operation.about} {(remarks or {}).get(name, '')}".strip(), *self._body(part))
            for part, name in self.steps.items()
        ]
        lines, result = ([], self._call(self.term)) if self.term in self.steps else self._body(self.term)
        if self.table is not None:
            entries = "".join(f"    {key!r}: {output!r},\n" for key, output in self.table.items())
            functions.insert(0, f"TABLE = {{\n{entries}}}")
            result = f"TABLE.get({result}, {self.default!r})"
        about = "" if self.term in self.steps else self.term.operation.about
        return "\n\n\n".join([*functions, self._function("predict", about, lines, result, guarded)]) + "\n"

    def _body(self, term: Term) -> tuple[list[str], str]:
        """Return the lines that fetch a term's arguments, and its expression."""
        lines: list[str] = []

        def written(part: Term) -> str:
            if part is not term and part in self.steps:
                variable = f"{part.operation.result}{len(lines) + 1 if lines else ''}"
                lines.append(f"{variable} = {self._call(part)}")
                return variable
            text = part.operation.expression.format(*map(written, part.arguments))
            return f"({text})" if part is not term and text.startswith('" " +') else text

        return lines, written(term)

    def _call(self, term: Term) -> str:
        return f"{self.steps[term]}(tokens, prompt)"

    @staticmethod
    def _function(name: str, about: str, lines: list[str], result: str, guarded: bool = False) -> str:
        body = [*lines, f"return {result}"]
        if guarded:
            body = ["try:", *(f"    {line}" for line in body), "except (IndexError, ValueError):", '    return ""']
        remark = textwrap.wrap(f'"""{about}"""', 92) if about else []
        return "\n    ".join([f"def {name}(tokens, prompt):", *remark, *body])
