"""Draws rows from templates.

A template holds placeholders, such as `{IO}`. Each names a position, and is filled by a *variable*: a slot's name with
an optional number. `name1` and `name2` are two different values of the slot `name`. A corruption fills some
placeholders with other variables. A field that is a list gives a set of answers.
"""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import count, product
from string import Formatter

from pydantic import Field, StrictStr

from glassbox.core.errors import GlassboxError, listed, suggest
from glassbox.core.schema import Schema
from glassbox.core.tokenizer import Tokenizer
from glassbox.data.rows import DEFAULT_CORRUPTION, Label, Prompt, Row, Span

Value = StrictStr | int | dict[str, StrictStr | int | list[StrictStr | int]]
Texts = StrictStr | list[StrictStr]

_MAX_CHARACTERS = 100_000
_MAX_MEMBERS = 10_000
_MAX_DUPLICATES = 2000
"""The templates count as exhausted after this many consecutive duplicates."""


class Template(Schema):
    prompt: str
    corrupt: str | None = None
    answer: Texts | None = None
    wrong: Texts | None = None
    label: Label | None = None
    template: str | None = None
    """Templates with the same name here share their means, as if they were one."""


class TemplateOptions(Schema):
    """The options of a dataset whose rows are drawn from templates."""

    templates: list[StrictStr | Template] = Field(
        [],
        description="Prompts with {placeholders}, or objects with prompt and any of corrupt, answer, wrong, label and "
        "template.",
    )
    slots: dict[str, list[Value]] = Field(
        {},
        description="Values by slot. {name1} and {name2} draw different values of name; {noun.plural} takes a field. "
        "In an answer, a field that is a list gives a set.",
    )
    fill: dict[str, str] = Field(
        {}, description='The variable behind a placeholder, as {"S1": "name1", "S2": "name1"}.'
    )
    swap: list[tuple[str, str]] = Field(
        [], max_length=16, description="Pairs of placeholders that trade places in half of the rows."
    )
    answer: Texts | None = Field(None, description='The templates\' answer, as " {name1}".')
    wrong: Texts | None = Field(None, description="The templates' wrong answer.")
    corruptions: dict[str, dict[str, str]] = Field(
        {}, description='By name, the placeholders that a corruption fills otherwise, as {"third": {"S2": "name3"}}.'
    )


class Drawer:
    def __init__(self, options: TemplateOptions, tokenizer: Tokenizer) -> None:
        self._options = options
        self.notes: list[str] = []
        shared = {"answer": options.answer, "wrong": options.wrong}
        self._templates = [
            Template.model_validate(
                {**shared, **({"prompt": t} if isinstance(t, str) else t.model_dump(exclude_none=True))}
            )
            for t in options.templates
        ]
        pieces = [piece for template in self._templates for text in _texts(template) for piece in _pieces(text)]
        placeholders = {name for _, name in pieces if name}
        for name in [
            *(n for change in options.corruptions.values() for n in change),
            *(n for p in options.swap for n in p),
        ]:
            if name not in placeholders:
                raise GlassboxError("bad_dataset", f"No template has {{{name}}}. {suggest(name, sorted(placeholders))}")
        references = {options.fill.get(name, name) for name in placeholders}
        references.update(name for change in options.corruptions.values() for name in change.values())
        self._variables: dict[str, list[str]] = defaultdict(list)
        for variable in sorted({reference.partition(".")[0] for reference in references}):
            self._variables[self._slot(variable)].append(variable)
        spaced = {self._slot(options.fill.get(name, name)) for before, name in pieces if name and before.endswith(" ")}
        self._values = {slot: self._fitting(slot, " " if slot in spaced else "", tokenizer) for slot in self._variables}

    def rows(self, seed: str) -> Iterator[Row]:
        """Yield distinct rows, with the templates and the swaps in turn, until they are used up."""
        generator, repeats = random.Random(seed), 0
        drawn: set[str] = set()
        for turn in count():
            row = self._row(generator, turn)
            repeats = repeats + 1 if str(row.prompt) in drawn else 0
            if repeats > _MAX_DUPLICATES + 10 * len(drawn):
                return
            if not repeats:
                drawn.add(str(row.prompt))
                yield row

    def _row(self, generator: random.Random, turn: int) -> Row:
        options = self._options
        turn, swaps = divmod(turn, 2 ** len(options.swap))
        template = self._templates[turn % len(self._templates)]
        traded = {a: b for bit, pair in enumerate(options.swap) if swaps >> bit & 1 for a, b in (pair, pair[::-1])}
        bound = {
            variable: value
            for slot, variables in self._variables.items()
            for variable, value in zip(variables, generator.sample(self._values[slot], len(variables)), strict=True)
        }

        def written(text: str, change: Mapping[str, str], trade: Mapping[str, str]) -> tuple[str, dict[str, Span]]:
            result = ""
            spans: dict[str, Span] = {}
            for before, name in _pieces(text):
                result += before
                name = trade.get(name, name)
                if name:
                    start = len(result)
                    result += _lookup(bound, change.get(name) or options.fill.get(name, name))
                    if len(result) > _MAX_CHARACTERS:
                        raise GlassboxError("bad_dataset", "A template expands to over 100,000 characters. Shorten it.")
                    spans[name.partition(".")[0]] = start, len(result)
            return result, spans

        def answer(texts: Texts | None) -> list[str | int] | None:
            if texts is None:
                return None
            return [member for text in _as_list(texts) for member in _members(text, bound, options.fill)]

        prompt, spans = written(template.prompt, {}, traded)
        corrupt: dict[str, Prompt] = (
            {DEFAULT_CORRUPTION: written(template.corrupt, {}, traded)[0]} if template.corrupt else {}
        )
        corrupt.update(
            {name: written(template.prompt, change, traded)[0] for name, change in options.corruptions.items()}
        )
        return Row(
            prompt=prompt,
            answer=answer(template.answer),
            wrong=answer(template.wrong),
            corrupt=corrupt,
            label=written(template.label, {}, {})[0] if isinstance(template.label, str) else template.label,
            positions={name: prompt[start:end] for name, (start, end) in spans.items()},
            spans=spans,
            template=template.template or template.prompt,
        )

    def _slot(self, reference: str) -> str:
        variable = reference.partition(".")[0]
        slot = variable if variable in self._options.slots else re.sub(r"\d+$", "", variable)
        if slot not in self._options.slots:
            raise GlassboxError("bad_dataset", f"No slot fills {{{variable}}}. {suggest(slot, self._options.slots)}")
        return slot

    def _fitting(self, slot: str, space: str, tokenizer: Tokenizer) -> list[Value]:
        """Return the slot's values that have its most common token count, so that any two line up."""
        values = list({repr(value): value for value in self._options.slots[slot]}.values())
        sizes = [frozenset(len(tokenizer.encode(f"{space}{text}")) for text in _single(value)) for value in values]
        tally = Counter(sizes)
        usual = min(tally, key=lambda size: (-tally[size], sorted(size)), default=None)
        kept = [value for value, size in zip(values, sizes, strict=True) if size == usual]
        dropped = [value for value, size in zip(values, sizes, strict=True) if size != usual]
        if dropped:
            self.notes.append(f"Slot {slot}: left out for a token count unlike the others': {listed(dropped)}.")
        if len(kept) < len(self._variables[slot]):
            raise GlassboxError(
                "bad_dataset",
                f"Slot {slot} has {len(kept)} values of one token count, but {listed(self._variables[slot])} need "
                f"{len(self._variables[slot])}. Add values.",
            )
        return kept


def _as_list(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


def _texts(template: Template) -> Iterator[str]:
    for texts in (template.prompt, template.corrupt, template.answer, template.wrong, template.label):
        if isinstance(texts, str | list):
            yield from _as_list(texts)


def _pieces(text: str) -> list[tuple[str, str]]:
    """Yield each stretch of plain text, with the placeholder that follows it. Nothing in braces is ever evaluated."""
    try:
        parts = list(Formatter().parse(text))
        if not any(name == "" or style or conversion for _, name, style, conversion in parts):
            return [(before, name or "") for before, name, _, _ in parts]
    except ValueError:
        pass
    raise GlassboxError(
        "bad_dataset", f"Bad braces in {text[:60]!r}. Write {{name}}, and {{{{ or }}}} for a brace itself."
    )


def _single(value: Value) -> list[str | int]:
    """List those of a value's fields that are not lists."""
    fields = value.values() if isinstance(value, dict) else [value]
    return [field for field in fields if not isinstance(field, list)]


def _field(bound: Mapping[str, Value], reference: str) -> str | int | list[str | int]:
    variable, _, field = reference.partition(".")
    value = bound[variable]
    fields = value if isinstance(value, dict) else {"": value}
    if field not in fields:
        raise GlassboxError(
            "bad_dataset",
            f"{{{reference}}} does not fit the value {value!r:.200}. Give all of a slot's values the same fields.",
        )
    return fields[field]


def _lookup(bound: Mapping[str, Value], reference: str) -> str:
    field = _field(bound, reference)
    if isinstance(field, list):
        raise GlassboxError("bad_dataset", f"{{{reference}}} is a list. Use it only in an answer or a wrong answer.")
    return str(field)


def _members(text: str, bound: Mapping[str, Value], fill: Mapping[str, str]) -> list[str]:
    """Write an answer once for each item of the lists that fill it."""
    choices = []
    for before, name in _pieces(text):
        field = _field(bound, fill.get(name, name)) if name else ""
        choices.append([f"{before}{item}" for item in (field if isinstance(field, list) else [field])])
    longest = sum(max(map(len, parts), default=0) for parts in choices)
    if math.prod(map(len, choices)) > _MAX_MEMBERS or longest > _MAX_CHARACTERS:
        raise GlassboxError(
            "bad_dataset", "An answer expands to over 10,000 members or 100,000 characters. Shorten it."
        )
    return ["".join(parts) for parts in product(*choices)]
