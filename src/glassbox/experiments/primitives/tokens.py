"""Shows how the rows were tokenized."""

import time
from typing import Any

import numpy as np
from pydantic import Field

from glassbox.core.plan import Plan, Top
from glassbox.core.tokenizer import Tokens
from glassbox.execution.context import ExperimentContext
from glassbox.execution.datasets import overview
from glassbox.execution.rows import Rows
from glassbox.experiments.primitive import Params, Primitive, Result
from glassbox.records.charts import TokenChart, TokenStrip

_SHOWN_ROWS = 2
_SHOWN_SET_ASIDE = 5
_PLOTTED_ROWS = 8
_MAX_TOKENS = 40
_TIMED_TOKENS = (128, 1024)
_LONG_ENOUGH = 0.2


class TokensParams(Params):
    timed: bool = Field(False, description="Also time the model on random tokens, for the record's tokens_per_second.")


def tokens(context: ExperimentContext, rows: Rows, params: TokensParams) -> Result:
    """Shows how the working rows were tokenized, and which rows were set aside and why. It is free."""

    def pieces(ids: Tokens) -> list[str]:
        return [context.tokenizer.piece(token) for token in ids]

    per_row: dict[str, list[Any]] = {
        "tokens": [pieces(row.prompt) for row in rows],
        "text": [row.text for row in rows],
        "ids": [row.prompt for row in rows],
        "corrupt": [pieces(rows.corrupt_prompt(row)) if rows.has_corrupt(row) else None for row in rows],
        "answer": [list(map(pieces, row.answers)) for row in rows],
        "wrong": [list(map(pieces, row.wrongs)) for row in rows],
        "label": [row.label for row in rows],
        "positions": [row.positions for row in rows],
        "template": [row.template for row in rows],
    }
    examples = []
    for index, row in enumerate(rows.examples[:_SHOWN_ROWS]):
        columns = {name: per_row[name][index] for name in ("tokens", "corrupt", "answer", "wrong")}
        shortened = {name: value[-_MAX_TOKENS:] for name, value in columns.items() if value}
        cut = [f"{name} has {len(value):,}" for name, value in columns.items() if len(value or ()) > _MAX_TOKENS]
        told = f"Only the last {_MAX_TOKENS} items are shown, and {' and '.join(cut)}. per_row has them all."
        examples.append({"row": row.row, "positions": row.positions, **shortened, **({"cut": told} if cut else {})})

    lengths = [len(row.prompt) for row in rows]
    unequal = [row.row for row in rows if rows.has_corrupt(row) and len(rows.corrupt_prompt(row)) != len(row.prompt)]
    summary = {
        **overview(rows.dataset).model_dump(),
        "lengths": [min(lengths), max(lengths)],
        "distinct_prompts": len({row.prompt for row in (*rows.dataset.working, *rows.dataset.sealed)}),
        "templates": len({row.template for row in rows}),
        "pairs_of_unequal_length": len(unequal),
        "first_set_aside": rows.dataset.set_aside[:_SHOWN_SET_ASIDE],
        "examples": examples,
    }
    strips = [
        TokenStrip(row=row.row, tokens=pieces(row.prompt[:_MAX_TOKENS]), positions=row.positions)
        for row in rows.examples[:_PLOTTED_ROWS]
    ]
    is_cut = any(len(row.prompt) > _MAX_TOKENS for row in rows.examples[:_PLOTTED_ROWS])
    title = f"The first {_MAX_TOKENS} tokens" if is_cut else "Tokens"
    chart = TokenChart(title=f"{title} of {rows.dataset.name}", strips=strips)
    details = {"unequal_pairs": unequal, "tokens_per_second": _speed(context, max(lengths)) if params.timed else None}
    return Result(rows, summary, chart, per_row=per_row, details=details)


def _speed(context: ExperimentContext, length: int) -> float:
    """Time passes over rows that no cache can hold, larger each time, until one takes long enough to tell."""
    generator = np.random.default_rng()
    for count in _TIMED_TOKENS:
        ids = generator.integers(context.architecture.d_vocab, size=(max(1, count // length), length))
        read = Top(np.arange(len(ids)), np.full(len(ids), length - 1))
        started = time.perf_counter()
        context.run(Plan(list(map(tuple, ids.tolist())), [read]), "timing the model")
        seconds = time.perf_counter() - started
        if seconds > _LONG_ENOUGH:
            break
    return ids.size / seconds


PRIMITIVE = Primitive(tokens, TokensParams, needs=(), example={}, cost=0)
