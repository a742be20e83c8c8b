"""Runs a program that is not trusted: no files, network or environment, and limits on time and memory.

Every call starts from a fresh interpreter, so a program cannot carry anything from one row to the next.
"""

import string
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pydantic_monty as monty

from glassbox.core.errors import GlassboxError
from glassbox.core.tokenizer import Tokenizer
from glassbox.data.rows import Example
from glassbox.experiments.programs.source import PRELUDE, Program

_SECONDS = 2.0
_LIMITS: monty.ResourceLimits = {"max_feed_duration_secs": _SECONDS, "max_memory": 2**27, "max_total_sleep_secs": 0}
_REPEATABLE: monty.OSPolicy = {"datetime": datetime(2000, 1, 1, tzinfo=UTC), "random_start": {"seed": 0}}
_STRING_CONSTANTS = ("ascii_letters", "ascii_lowercase", "ascii_uppercase", "digits", "punctuation", "whitespace")
_MOST_OVERRUNS = 3
_PROGRAM_FEED = "<python-input-1>"

Output = str | tuple[str, ...]
"""A program outputs a token, or a set of them."""


@dataclass(frozen=True)
class Input:
    """This is all that a program is shown. It never sees an answer."""

    tokens: Sequence[str]
    prompt: str


@dataclass(frozen=True)
class Failure:
    message: str


class Sandbox:
    def __init__(self, program: Program, pool: monty.Monty) -> None:
        self.program = program
        self._code = program.runnable
        self._pool = pool
        self._overruns = 0

    def predict(self, given: Input, step: str | None = None, value: Any = None) -> Output | Failure:
        """Run `predict`. With `step`, that step returns `value` whatever it is asked."""
        forced = f"def {step}(tokens, prompt):\n    return _lab_value\n" if step else ""
        result = self._run(f"{forced}predict(_lab_tokens, _lab_prompt)", given, value)
        if isinstance(result, str | Failure):
            return result
        if isinstance(result, list | tuple | set) and all(isinstance(token, str) for token in result):
            return tuple(sorted(set(result)))
        return Failure(f"predict returned {str(result)[:40]}, not a token as text or a list of them")

    def step(self, name: str, given: Input) -> Any:
        return self._run(f"{name}(_lab_tokens, _lab_prompt)", given)

    def _run(self, call: str, given: Input, value: Any = None) -> Any:
        if self._overruns >= _MOST_OVERRUNS:
            return Failure("predict had run out of time too often to be tried again")
        inputs = {"_lab_tokens": list(given.tokens), "_lab_prompt": given.prompt, "_lab_value": value}
        modules = {"string": monty.ExternalModule({name: getattr(string, name) for name in _STRING_CONSTANTS})}
        try:
            with self._pool.checkout(limits=_LIMITS, os_policy=_REPEATABLE, external_modules=modules) as session:
                for code in (PRELUDE, self._code):
                    session.feed_run(code, print_callback=_discard)
                return session.feed_run(call, inputs=inputs, print_callback=_discard)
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


def program_input(example: Example, tokenizer: Tokenizer) -> Input:
    return Input([tokenizer.piece(token) for token in example.prompt], example.text)


def require_runs(sandbox: Sandbox, inputs: dict[int, Input]) -> None:
    """Refuse a program that fails on one of these rows, given by their numbers."""
    for row, given in inputs.items():
        result = sandbox.predict(given)
        if isinstance(result, Failure):
            raise GlassboxError(
                "bad_program", f"{result.message}, on row {row} ({given.prompt[-80:]!r}). Mend it; nothing was spent."
            )


def _discard(stream: str, text: str) -> None:
    """Drop what a program prints, since standard output belongs to the MCP protocol."""
