"""Writes terms as Python. A step becomes a function, and a position or a set of them a line of its own."""

import builtins
import keyword
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from glassbox.scientist.rules.language import END, TOKEN, VALUE
from glassbox.scientist.rules.terms import Operation, Term

_WIDTH = 100
_LONGEST_NAME = 28
_TAKEN = {"tokens", "prompt", "token", "position", "predict", "previous", "preceding", "lookup", "label", "copies", "i"}
_TAKEN |= {"numeral", "index", "kind", "query", "key", *keyword.kwlist, *dir(builtins)}


class Names:
    """Gives each term one name. A position that the dataset has named lends its name."""

    def __init__(self, given: Mapping[Term, str], taken: Collection[str] = ()) -> None:
        self._taken = taken
        self.given = given
        self._names: dict[Term, str] = {}

    def of(self, term: Term) -> str:
        if term.operation.is_step:
            return term.operation.name
        term = term.without_steps
        if not term.operation.compute:  # There is one such value of a name, however the lab reads it.
            return self.unused(self._stem(term))
        if term not in self._names:
            stem = self._stem(term)
            if stem in self._taken and term not in self.given:
                stem = f"found_{stem}"
            self._names[term] = self.unused(f"{stem}_positions" if term.result == "positions" else stem)
        return self._names[term]

    def _stem(self, term: Term) -> str:
        if term in self.given:
            return self.given[term]
        name = term.operation.name.format(*map(self._stem, term.arguments))
        short = term.operation.name.format(*(argument.result.rstrip("s") for argument in term.arguments))
        return name if len(name) <= _LONGEST_NAME else short

    def unused(self, name: str) -> str:
        name = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_") or "value"
        name = f"the_{name}" if name in _TAKEN or name[0].isdigit() else name
        names = (name if number == 1 else f"{name}_{number}" for number in range(1, len(self._names) + 2))
        return next(each for each in names if each not in self._names.values())

    def about(self, term: Term) -> str:
        if term.operation.is_step:
            return self.about(term.arguments[0])
        return term.operation.about.format(*map(self.about, term.arguments))


def step(name: str, about: str, term: Term) -> Term:
    """Make a term a variable of the causal model."""
    return Operation(term.result, (term.result,), "{0}", lambda batch, values: values, name, about, 0, is_step=True)(
        term
    )


def function(name: str, about: str, body: Sequence[str], parameters: str = "tokens, prompt") -> str:
    sentence = re.sub(r'"(?="|$)', r'\\"', about.replace("\\", "\\\\"))
    docstring = textwrap.wrap(f'"""{sentence}"""', _WIDTH - 4, break_long_words=False) if about else []
    return "\n    ".join([f"def {name}({parameters}):", *docstring, *body])


def comment(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="# ", subsequent_indent="# ")


def definitions(terms: Iterable[Term]) -> list[str]:
    parts = (part for term in terms for part in term.parts())
    return list(dict.fromkeys(definition for part in parts for definition in part.operation.definitions))


def body(term: Term, names: Names) -> list[str]:
    """Return the lines that compute a term and return it."""
    lines: dict[str, str] = {}

    def written(part: Term) -> str:
        if part.operation.is_step:
            return f"{names.of(part)}(tokens, prompt)"
        if part.result == "positions":
            tests = " and ".join(_conditions(part, bound, i="i", token="token", end="len(tokens) - 1"))
            return f"[i for i, token in enumerate(tokens) if {tests}]"
        if part.arguments == (END,) and part.operation in (TOKEN, VALUE):
            return part.operation.code.format(-1)
        code = part.operation.code
        in_loop = " for " in code
        arguments = [bound(argument) if in_loop else operand(argument, code) for argument in part.arguments]
        return code.format(*arguments)

    def operand(part: Term, code: str) -> str:
        if part.result.startswith("position") and part.operation.index is None and not part.operation.is_step:
            return bound(part)
        text = written(part)
        is_enclosed = code == "{0}" or "[{0}]" in code or "({0})" in code
        return f"({text})" if _has_operator(text) and not is_enclosed else text

    def bound(part: Term) -> str:
        """Give a value a line of its own. A step's value needs another name than its function."""
        name = names.of(part)
        if part.operation.is_step:
            name = names.of(part.without_steps) if part.result == "position" else f"{name}_here"
        if name not in lines:
            lines[name] = written(part)
        return name

    result = written(term)
    statements = [*(f"{name} = {text}" for name, text in lines.items()), f"return {result}"]
    return [line for statement in statements for line in _broken(statement)]


def _broken(statement: str) -> list[str]:
    """Give each condition of a long list of positions a line of its own."""
    match = re.fullmatch(r"(\w+ = \[)(i for .*?) (if .*?)(\](?:\[-1\]|\[0\])?)", statement)
    if not match or len(statement) <= _WIDTH - 8:
        return [statement]
    start, loop, tests, end = match.groups()
    return [start, *(f"    {line}" for line in (loop, *re.split(r" (?=and (?:token|int|i\b))", tests))), end]


def _has_operator(text: str) -> bool:
    outside = text
    while (shorter := re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "", outside)) != outside:
        outside = shorter
    return " " in outside


def _conditions(term: Term, argument: Callable[[Term], str], **words: str) -> list[str]:
    if not term.arguments:
        return [term.operation.code.format(**words)]
    among, *others = term.arguments
    return [*_conditions(among, argument, **words), term.operation.code.format("", *map(argument, others), **words)]


def selector_body(position: Term) -> list[str] | None:
    """Write how a head at the last token could pick a position, or return None if it takes more than one hop.

    A query knows its own token and position, and the program's steps. A key knows its own.
    """

    def of_query(term: Term) -> str:
        known = {END: "query.position", TOKEN(END): "query.token", VALUE(END): "int(query.token)"}
        if term.operation.is_step:
            return f"query.{term.operation.name}"
        if term in known:
            return known[term]
        if term.operation.index is not None:
            index = term.operation.index
            return str(index) if index >= 0 else f"query.position - {-1 - index}"
        if term.operation.code.startswith("{0}") and "positions" not in (term.result, *term.operation.takes):
            return term.operation.code.format(*map(of_query, term.arguments))
        raise LookupError

    try:
        if position.operation.score:
            words = {"i": "key.position", "token": "key.token", "end": "query.position"}
            among, *others = position.arguments
            tests = _conditions(among, of_query, **words) + [f"key.position != {of_query(each)}" for each in others]
            score = position.operation.score.format("", *map(of_query, others), **words)
            return [f"return {score} if {' and '.join(tests)} else None"]
        return [f"return key.position == {of_query(position)}"]
    except LookupError:
        return None
