"""Runs a program that is not trusted: no files, network or environment, and limits on time and memory.

Every call starts from a fresh interpreter, so a program cannot carry anything from one row to the next.
"""

import string
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

import pydantic_monty as monty

from glassbox.data.rows import Label
from glassbox.experiments.programs.source import PRELUDE, Program

_SECONDS = 2.0
_LIMITS: monty.ResourceLimits = {"max_feed_duration_secs": _SECONDS, "max_memory": 2**27, "max_total_sleep_secs": 0}
_REPEATABLE: monty.OSPolicy = {"datetime": datetime(2000, 1, 1, tzinfo=UTC), "random_start": {"seed": 0}}
_STRING_CONSTANTS = ("ascii_letters", "ascii_lowercase", "ascii_uppercase", "digits", "punctuation", "whitespace")
_MOST_OVERRUNS = 3
_MOST_SCORES = 2**16
"""One call scores about this many pairs of a query and a key, so that a long prompt stays within the limits."""
_LONGEST_TOKEN = 1000
_LARGEST_OUTPUT = 100_000
_LARGEST_STEP = 10**6
"""These count the characters of all texts, and one for each other value."""
_DEEPEST = 16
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
        raise ValueError(f"lookup has no entry for {token!r}: it takes one of the prompt's tokens")
    return _lab_lookups[name][token]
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

Output = str | tuple[str, ...]
"""A program outputs a token, or a set of them."""


@dataclass(frozen=True)
class Input:
    """This is all that a program is shown. It never sees an answer."""

    tokens: Sequence[str]
    prompt: str
    label: Label | None = None
    lookups: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """This gives each lookup's entries, by their tokens."""


@dataclass(frozen=True)
class Trace:
    """This is what a program computed on one prompt."""

    output: Output
    logits: Mapping[str, float] | None
    """A graded program gives a logit for each token that it considers, and its output is the highest."""
    values: Mapping[str, Any]
    """A step that failed has no value. One that has a value at every position has a list."""
    missing: Sequence[tuple[str, str]] = ()
    """The program asked these lookups for these tokens in vain."""


@dataclass(frozen=True)
class Failure:
    message: str
    missing: Sequence[tuple[str, str]] = ()


class Sandbox:
    def __init__(self, program: Program, pool: monty.Monty) -> None:
        self.program = program
        self._code = program.runnable
        self._prelude = PRELUDE
        if program.reads_label:
            self._prelude += _LABEL
        if program.lookups:
            self._prelude += _LOOKUP
        self._pool = pool
        self._overruns = 0
        self._defined: bytes | None = None
        """This is an interpreter that has read the program, and has not been shown a row."""

    def predict(self, given: Input) -> Output | Failure:
        trace = self.trace(given)
        return trace if isinstance(trace, Failure) else trace.output

    def trace(
        self, given: Input, steps: Sequence[str] = (), forced: Mapping[str, Any] | None = None
    ) -> Trace | Failure:
        """Run `predict`, and read these steps. A forced step returns the given value, whatever it is asked.

        For a step at every position, that is a dict of the positions that are forced.
        """
        reads = ", ".join(f"_lab_attempt(lambda: {self._call_of(step)})" for step in steps)
        code = f"{self._forcing(forced or {})}[predict(list(_lab_tokens), _lab_prompt), [{reads}]]"
        missing: list[tuple[str, str]] = []
        result = self._run(code, given, forced, missing)
        return replace(result if isinstance(result, Failure) else _trace_of(result, steps), missing=missing)

    def looks_ahead(self, step: str, given: Input) -> bool:
        """Say whether a step at every position has other values when the prompt is cut off behind each."""
        cut = "_lab_tokens[: _lab_at + 1]"
        alone = f"[{step}({cut}, ''.join({cut}), _lab_at) for _lab_at in range(len(_lab_tokens))]"
        code = f"_lab_attempt(lambda: {alone}) != _lab_attempt(lambda: {self._call_of(step)})"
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
        step = max(1, _MOST_SCORES // len(keys))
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
        of_row = {"_lab_label": given.label, "_lab_lookups": given.lookups}
        reads_row = self.program.reads_label or bool(self.program.lookups)
        session.feed_run(self._prelude, inputs=of_row if reads_row else None, print_callback=_discard)
        session.feed_run(self._code, print_callback=_discard)
        self._defined = None if reads_row else session.dump()

    def _run(self, call: str, given: Input, data: Any, missing: list[tuple[str, str]] | None = None) -> Any:
        """Return the call's value or a `Failure`. The entries that its lookups lacked are added to `missing`."""
        if self._overruns >= _MOST_OVERRUNS:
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
            if "TimeoutError" in str(error) or isinstance(error, monty.MontyCrashedError):
                self._overruns += 1
            frames = error.traceback() if isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError) else []
            lines = [frame.line for frame in frames if frame.filename == _PROGRAM_FEED]
            location = f"predict, line {lines[-1]}" if lines else "predict"
            return Failure(f"{location}: {str(error)[:200]}")


@contextmanager
def sandboxed(program: Program) -> Iterator[Sandbox]:
    with monty.Monty(max_processes=1, request_timeout=5 * _SECONDS) as pool:
        yield Sandbox(program, pool)


def _trace_of(result: Any, steps: Sequence[str]) -> Trace | Failure:
    returned, attempts = result
    values = {step: attempt[0] for step, attempt in zip(steps, attempts, strict=True) if attempt}
    excess = {step: _excess(value, _LARGEST_STEP, _LARGEST_STEP) for step, value in values.items()}
    for name, what in (excess | {"predict": _excess(returned, _LARGEST_OUTPUT, _LONGEST_TOKEN)}).items():
        if what:
            return Failure(f"{name} returned {what}")
    if isinstance(returned, str):
        return Trace(returned, None, values)
    if isinstance(returned, list | tuple | set) and all(isinstance(token, str) for token in returned):
        return Trace(tuple(sorted(set(returned))), None, values)
    if _is_logits(returned):
        return Trace(max(returned, key=returned.__getitem__), returned, values)
    return Failure(f"predict returned {str(returned)[:40]}, not a token as text, a list of them, or their logits")


def _excess(value: Any, largest: int, longest_text: int) -> str | None:
    """Say in what way a value is too much to be stored and shown."""
    level, size = [value], 0
    for _ in range(_DEEPEST):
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
    return f"a value that is nested over {_DEEPEST} deep"


def _is_logits(returned: Any) -> bool:
    if not isinstance(returned, dict) or not returned:
        return False
    return all(isinstance(token, str) and is_number(logit) for token, logit in returned.items())


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def _discard(stream: str, text: str) -> None:
    """Drop what a program prints, since standard output belongs to the MCP protocol."""
