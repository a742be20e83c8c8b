"""Runs an untrusted program in a sandbox, with no files, network or environment, and with time and memory limits.

Every call starts from a fresh interpreter, so a program cannot carry anything from one row to the next.
"""

import string
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import pydantic_monty as monty

from glassbox.data.rows import Label
from glassbox.programs.outputs import Output, parse_output
from glassbox.programs.source import PRELUDE, Program
from glassbox.programs.values import is_number

_SECONDS = 2.0
_LIMITS: monty.ResourceLimits = {"max_feed_duration_secs": _SECONDS, "max_memory": 2**27, "max_total_sleep_secs": 0}
_REPEATABLE: monty.OSPolicy = {"datetime": datetime(2000, 1, 1, tzinfo=UTC), "random_start": {"seed": 0}}
_STRING_CONSTANTS = ("ascii_letters", "ascii_lowercase", "ascii_uppercase", "digits", "punctuation", "whitespace")
_MAX_OVERRUNS = 3
_MAX_SCORES = 2**16
"""One call scores about this many pairs of a query and a key, so that a long prompt stays within the limits."""
_LONGEST_TOKEN = 1000
_LARGEST_OUTPUT = 100_000
_LARGEST_STEP = 10**6
"""Size limits count each character of a string, and one for any other value."""
_MAX_DEPTH = 16
_PROGRAM_FEED = "<python-input-1>"

_LABEL = """
def label(tokens, prompt):
    if _lab_label is None:
        raise ValueError("this row has no label")
    return _lab_label
"""
_LOOKUP = """
_lab_missing = []
def lookup(name, token):
    if token not in _lab_lookups[name]:
        _lab_missing.append((name, token))
        raise ValueError(
            f"lookup has no entry for {token!r}: it takes one of the prompt's tokens, "
            "and a table has none on the prompt that it would be read from"
        )
    return _lab_lookups[name][token]
"""
_FEATURE = """
_lab_lengths = [None]
def feature(name, position):
    return _lab_features[name][: _lab_lengths[-1]][position]
"""
_PROMOTE = """
def promote(name, value):
    if value not in _lab_classes[name]:
        raise ValueError(f"{name!r} has no class {value!r}, only {_lab_classes[name]}")
    return {"_lab_promote": (name, value)}
"""
_FORCED = """
def {step}(tokens, prompt):
    return _lab_data["{step}"]
"""
_FORCED_AT = """
_lab_own_{step} = {step}
def {step}(tokens, prompt, position):
    index = position + len(tokens) if position < 0 else position
    if index in _lab_data["{step}"]:
        return _lab_data["{step}"][index]
    return _lab_own_{step}(tokens, prompt, position)
"""
_SCORING = """
from collections import namedtuple
_lab_Query = namedtuple("Query", _lab_data["query_fields"])
_lab_Key = namedtuple("Key", _lab_data["key_fields"])
_lab_queries = [_lab_Query(*fields) for fields in _lab_data["queries"]]
_lab_keys = [_lab_Key(*fields) for fields in _lab_data["keys"]]
_lab_order = _lab_data["order"]
[
    [{selector}(_lab_query, _lab_key) for _lab_key in _lab_keys[: _lab_query.position + 1][::_lab_order]][::_lab_order]
    for _lab_query in _lab_queries[::_lab_order]
][::_lab_order]
"""


Directions = Mapping[str, Mapping[str, Output]]
"""What `promote` may return, by the saved name and then by the class."""


@dataclass(frozen=True)
class Input:
    """All that a program is shown. It never sees an answer."""

    tokens: Sequence[str]
    prompt: str
    label: Label | None = None
    lookups: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Each lookup's entries, by their tokens."""
    features: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """Each feature's value at every position."""


@dataclass(frozen=True)
class Trace:
    """What a program computed on one prompt."""

    output: Output
    values: Mapping[str, Any]
    """Each requested step's value, or a list of values by position. A step that failed is absent."""
    missing: Sequence[tuple[str, str]] = ()
    """The (lookup, token) entries that the program asked for and did not get."""


@dataclass(frozen=True)
class Failure:
    message: str
    missing: Sequence[tuple[str, str]] = ()


class Sandbox:
    def __init__(self, program: Program, pool: monty.Monty, directions: Directions) -> None:
        self.program = program
        self._directions = directions
        self._code = program.runnable
        self._prelude = PRELUDE
        if program.reads_label:
            self._prelude += _LABEL
        if program.lookups:
            self._prelude += _LOOKUP
        if program.features:
            self._prelude += _FEATURE
        if program.promotes:
            self._prelude += f"{_PROMOTE}_lab_classes = { {name: list(each) for name, each in directions.items()}!r}\n"
        self._pool = pool
        self._overruns = 0
        self._defined: bytes | None = None
        """An interpreter that has read the program, and has not been shown a row."""

    def predict(self, given: Input) -> Output | Failure:
        trace = self.trace(given)
        return trace if isinstance(trace, Failure) else trace.output

    def trace(
        self, given: Input, steps: Sequence[str] = (), forced: Mapping[str, Any] | None = None
    ) -> Trace | Failure:
        """Run `predict`, and evaluate these steps. A step in `forced` returns the given value instead of computing one.

        For a step with a value at every position, the forced value is a dict by position.
        """
        reads = ", ".join(f"_lab_try(lambda: {self._call_of(step)})" for step in steps)
        code = f"{self._forcing(forced or {})}[predict(list(_lab_tokens), _lab_prompt), [{reads}]]"
        missing: list[tuple[str, str]] = []
        result = self._run(code, given, forced, missing)
        return replace(
            result if isinstance(result, Failure) else _trace_of(result, steps, self._directions), missing=missing
        )

    def looks_ahead(self, step: str, given: Input) -> bool:
        """Return whether a per-position step depends on later tokens, by running it on each prefix of the prompt."""
        cut = "_lab_tokens[: _lab_at + 1]"
        call = f"{step}({cut}, ''.join({cut}), _lab_at)"
        if self.program.features:
            call = f"_lab_lengths.append(_lab_at + 1) or {call}"
        alone = f"[{call} for _lab_at in range(len(_lab_tokens))]"
        code = f"_lab_try(lambda: {self._call_of(step)}) != _lab_try(lambda: {alone})"
        return self._run(code, given, None) is True

    def scores(
        self, selector: str, queries: Sequence[Mapping[str, Any]], keys: Sequence[Mapping[str, Any]], backwards: bool
    ) -> list[list[Any]] | Failure:
        """Return each query's scores of the keys up to its position. The selector is shown nothing else.

        `backwards` reverses the order of the calls, and not that of the scores.
        """
        data = {
            "query_fields": list(queries[0]),
            "key_fields": list(keys[0]),
            "keys": [list(key.values()) for key in keys],
            "order": -1 if backwards else 1,
        }
        scores: list[list[Any]] = []
        step = max(1, _MAX_SCORES // len(keys))
        for start in range(0, len(queries), step):
            data["queries"] = [list(query.values()) for query in queries[start : start + step]]
            result = self._run(_SCORING.format(selector=selector), Input((), ""), data)
            if isinstance(result, Failure):
                return result
            scores += result
        return scores

    def _call_of(self, step: str) -> str:
        if step in self.program.token_steps:
            return f"[{step}(list(_lab_tokens), _lab_prompt, _lab_at) for _lab_at in range(len(_lab_tokens))]"
        return f"{step}(list(_lab_tokens), _lab_prompt)"

    def _forcing(self, forced: Mapping[str, Any]) -> str:
        templates = {step: _FORCED_AT if step in self.program.token_steps else _FORCED for step in forced}
        return "".join(template.format(step=step) for step, template in templates.items())

    def _define(self, session: monty.MontySession, given: Input) -> None:
        if self._defined:
            session.load_session(self._defined)
            return
        of_row = {"_lab_label": given.label, "_lab_lookups": given.lookups, "_lab_features": given.features}
        reads_row = self.program.reads_label or bool(self.program.lookups or self.program.features)
        session.feed_run(self._prelude, inputs=of_row if reads_row else None, print_callback=_discard)
        session.feed_run(self._code, print_callback=_discard)
        self._defined = None if reads_row else session.dump()

    def _run(self, call: str, given: Input, data: Any, missing: list[tuple[str, str]] | None = None) -> Any:
        """Return the call's value or a `Failure`. The entries that its lookups lacked are added to `missing`."""
        if self._overruns >= _MAX_OVERRUNS:
            return Failure("predict had run out of time too often to be tried again")
        inputs = {"_lab_tokens": list(given.tokens), "_lab_prompt": given.prompt, "_lab_data": data}
        modules = {"string": monty.ExternalModule({name: getattr(string, name) for name in _STRING_CONSTANTS})}
        try:
            with self._pool.checkout(limits=_LIMITS, os_policy=_REPEATABLE, external_modules=modules) as session:
                self._define(session, given)
                try:
                    return session.feed_run(call, inputs=inputs, print_callback=_discard)
                finally:
                    if self.program.lookups and missing is not None:
                        with suppress(monty.MontyError):
                            missing += session.feed_run(
                                "[(str(_lab_n), str(_lab_t)) for _lab_n, _lab_t in _lab_missing]"
                            )
        except monty.MontyError as error:
            if isinstance(error.exception(), TimeoutError) or isinstance(error, monty.MontyCrashedError):
                self._overruns += 1
            frames = error.traceback() if isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError) else []
            lines = [frame.line for frame in frames if frame.filename == _PROGRAM_FEED]
            location = f"predict, line {lines[-1]}" if lines else "predict"
            return Failure(f"{location}: {str(error)[:200]}")


@contextmanager
def sandboxed(program: Program, directions: Directions | None = None) -> Iterator[Sandbox]:
    with monty.Monty(max_processes=1, request_timeout=5 * _SECONDS) as pool:
        yield Sandbox(program, pool, directions or {})


def _trace_of(result: Any, steps: Sequence[str], directions: Directions) -> Trace | Failure:
    returned, attempts = result
    values = {step: attempt[0] for step, attempt in zip(steps, attempts, strict=True) if attempt}
    excess = {step: _excess(value, _LARGEST_STEP, _LARGEST_STEP) for step, value in values.items()}
    for name, what in (excess | {"predict": _excess(returned, _LARGEST_OUTPUT, _LONGEST_TOKEN)}).items():
        if what:
            return Failure(f"{name} returned {what}")
    for name, classes in directions.items():
        for value, direction in classes.items():
            if returned == {"_lab_promote": (name, value)}:
                return Trace(direction, values)
    if output := parse_output(returned):
        return Trace(output, values)
    return Failure(f"predict returned {str(returned)[:40]}, not a token as text, a list of them, their logits or None")


def _excess(value: Any, largest: int, longest_text: int) -> str | None:
    """Describe how a value exceeds the size limits, or return None."""
    level, size = [value], 0
    for _ in range(_MAX_DEPTH):
        inner: list[Any] = []
        for item in level:
            size += len(item) if isinstance(item, str | bytes) else 1
            if isinstance(item, str) and len(item) > longest_text:
                return f"a text of over {longest_text:,} characters"
            if isinstance(item, int) and not is_number(item):
                return "a number of over 308 digits"
            if isinstance(item, list | tuple | set | frozenset | dict):
                inner += [*item, *item.values()] if isinstance(item, dict) else item
        if size > largest:
            return f"over {largest:,} characters or items"
        if not inner:
            return None
        level = inner
    return f"a value that is nested over {_MAX_DEPTH} deep"


def _discard(stream: str, text: str) -> None:
    """Drop what a program prints, since standard output belongs to the MCP protocol."""
