from glassbox.core.tokenizer import Tokens
from glassbox.lab.bench import Bench
from glassbox.lab.primitive import Params, Primitive, Result

_SHOWN = 2
_PLOTTED = 8
_MOST_TOKENS = 40


def tokens(bench: Bench, params: Params) -> Result:
    """How the working rows were tokenized, and which rows were set aside and why. Free."""
    dataset, rows = bench.dataset, bench.rows

    def pieces(ids: Tokens | None) -> list[str] | None:
        return None if ids is None else [bench.backend.tokenizer.piece(token) for token in ids]

    per_row = {
        "tokens": [pieces(row.prompt) for row in rows],
        "text": [row.text for row in rows],
        "ids": [row.prompt for row in rows],
        "corrupt": [pieces(row.corrupt.get(bench.corruption or "")) for row in rows],
        "answer": [[pieces(member) for member in row.answers] for row in rows],
        "wrong": [[pieces(member) for member in row.wrongs] for row in rows],
        "label": [row.label for row in rows],
        "positions": [row.positions for row in rows],
        "template": [row.template for row in rows],
    }
    unequal = [row.row for row in rows if len(row.corrupt.get(bench.corruption or "", row.prompt)) != len(row.prompt)]
    shown = ("tokens", "corrupt", "answer", "wrong")
    summary = {
        **{key: value for key, value in dataset.overview().items() if key != "notes"},
        "lengths": [min(len(row.prompt) for row in rows), max(len(row.prompt) for row in rows)],
        "templates": len({row.template for row in rows}),
        "pairs_of_unequal_length": len(unequal),
        "first_set_aside": [each.model_dump() for each in dataset.set_aside[:5]],
        "examples": [
            {"row": row.row, "positions": row.positions}
            | {name: per_row[name][index][-_MOST_TOKENS:] for name in shown if per_row[name][index]}  # type: ignore[index]
            for index, row in enumerate(rows[:_SHOWN])
        ],
    }
    strips = [
        {"row": row.row, "tokens": pieces(row.prompt[:_MOST_TOKENS]), "positions": row.positions}
        for row in rows[:_PLOTTED]
    ]
    chart = {"kind": "tokens", "title": f"Tokens of {dataset.name}", "strips": strips}
    return Result(summary, chart, per_row=per_row, details={"unequal_pairs": unequal})


PRIMITIVE = Primitive(tokens, Params, needs=(), example={}, cost=0)
