"""The rows on which an experiment runs. Filtering them returns new rows, which remember what was dropped and why."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from glassbox.core.errors import GlassboxError, listed
from glassbox.core.sites import Position, position_name
from glassbox.core.tokenizer import Tokens, shared_prefix
from glassbox.data.dataset import Dataset
from glassbox.data.rows import Example, SetAside

MetricName = Literal["logit_diff", "logprob", "prob_diff", "kl", "accuracy"]


@dataclass(frozen=True)
class Dropped:
    """The rows that one filter dropped, by their numbers in the dataset."""

    rows: tuple[int, ...]
    out_of: int
    reason: str

    @property
    def note(self) -> str:
        return f"Set aside {len(self.rows)} of {self.out_of} rows, in which {self.reason}: {listed(self.rows, 5)}."


@dataclass(frozen=True)
class Rows:
    """Some of a dataset's examples, with the corruption and the metric under which they are used.

    A primitive narrows them to those that it can use, and returns them in its `Result`. So the record always says
    which rows, corruption and metric gave its numbers, and which rows were dropped and why.
    """

    dataset: Dataset
    examples: tuple[Example, ...]
    corruption: str | None
    metric: MetricName
    dropped: tuple[Dropped, ...] = ()
    spare: tuple[Example, ...] = ()
    """If these rows are a sample, further rows that replace any that are dropped."""

    @classmethod
    def working(cls, dataset: Dataset, corruption: str | None) -> "Rows":
        """Return all of a dataset's working rows, with its default metric."""
        has_wrong_answers = any(row.wrong not in (None, []) for row in dataset.rows)
        metric: MetricName = "logit_diff" if has_wrong_answers else "logprob"
        return cls(dataset, tuple(dataset.working), dataset.corruption(corruption), metric)

    def __iter__(self) -> Iterator[Example]:
        return iter(self.examples)

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> Example:
        return self.examples[index]

    # Narrowing

    def where(self, test: Callable[[Example], object], lack: str, remedy: str) -> "Rows":
        """Return the rows that pass a test, with the others in `dropped`. If none passes, that is an error.

        `lack` says what is wrong with a row that fails, as in "there is no answer", and `remedy` is a sentence.
        """
        kept, spare = (tuple(filter(test, examples)) for examples in (self.examples, self.spare))
        if not (kept or spare):
            raise GlassboxError("bad_dataset", f"In every row of '{self.dataset.name}', {lack}. {remedy}")
        missing = len(self) - len(kept)
        if not missing:
            return replace(self, spare=spare) if self.spare else self
        if spare:
            kept = tuple(sorted((*kept, *spare[:missing]), key=lambda row: row.row))
        dropped = Dropped(tuple(row.row for row in self if not test(row)), len(kept) + missing, lack)
        return replace(self, examples=kept, dropped=(*self.dropped, dropped), spare=spare[missing:])

    def scorable(self) -> "Rows":
        """Return the rows that have the answers which the metric needs."""
        rows = self
        if self.metric != "kl":
            rows = rows.where(
                lambda row: row.answers,
                "there is no answer",
                "Add an answer column, or start from a single prompt, or use the metric kl.",
            )
        if self.metric in ("logit_diff", "prob_diff"):
            rows = rows.where(lambda row: row.wrongs, "there is no wrong answer", "Add one, or use the metric logprob.")
        return rows

    def having(self, positions: Iterable[Position]) -> "Rows":
        """Return the rows that have all of these positions."""
        rows = self
        names = listed(self.dataset.position_names, 20) or "none"
        for position in dict.fromkeys(positions):
            if position is not None:
                rows = rows.where(
                    partial(_has_position, position),
                    f"there is no position {position_name(position)}",
                    f"Use end, an index inside the prompts, or a named position ({names}). For one inside the answer, "
                    "set answer_token.",
                )
        return rows

    def with_corrupt(self) -> "Rows":
        return self.where(self.has_corrupt, "there is no corrupt prompt", 'Add a corrupt column, or use pair: "rows".')

    def paired(self, positions: Iterable[Position]) -> "Rows":
        """Return the rows whose corrupt prompt has a counterpart for each of these positions."""
        wanted = list(dict.fromkeys(positions))

        def lines_up(row: Example) -> bool:
            corrupt = self.corrupt_prompt(row)
            if None in wanted:
                return len(corrupt) == len(row.prompt)
            in_corrupt = counterparts(row, corrupt)
            return all(in_corrupt[row.index_of(position)] >= 0 for position in wanted if position is not None)

        rows = self.having(wanted).with_corrupt()
        return rows.where(
            lines_up,
            "the clean and corrupt prompts differ in length and do not line up",
            "Make them equally long, or patch at a position that both have, as SITE@end.",
        )

    def at_answer_token(self, index: int) -> "Rows":
        """Return rows whose prompt extends up to one token of the answer, and whose answer is that token.

        A wrong answer is kept if it first differs from the answer at that token.
        """
        rows = self.where(lambda row: len(row.answers) == 1, "there is no single answer", "Give each row one.")
        rows = rows.where(
            lambda row: -len(row.answers[0]) <= index < len(row.answers[0]),
            f"the answer has no token {index}",
            "Count from 0; tokens shows the answers' tokens.",
        )
        examples = tuple(_continued(row, index % len(row.answers[0])) for row in rows)
        spare = tuple(_continued(row, index % len(row.answers[0])) for row in rows.spare)
        metric = rows.metric if any(row.wrongs for row in examples) else "logprob"
        return replace(rows, examples=examples, metric=metric, spare=spare)

    def with_examples(self, examples: Iterable[Example]) -> "Rows":
        """Return these examples instead, such as a sample or a half. Nothing counts as dropped by that."""
        return replace(self, examples=tuple(examples), spare=())

    def with_metric(self, metric: MetricName) -> "Rows":
        return replace(self, metric=metric)

    # What was dropped

    @property
    def notes(self) -> list[str]:
        return [dropped.note for dropped in self.dropped]

    @property
    def set_aside(self) -> list[SetAside]:
        return [SetAside(row=row, reason=dropped.reason) for dropped in self.dropped for row in dropped.rows]

    # Prompts and positions

    def has_corrupt(self, row: Example) -> bool:
        return self.corruption in row.corrupt

    def corrupt_prompt(self, row: Example) -> Tokens:
        return row.corrupt[self.corruption or ""]

    def each_position(self) -> list[int | str]:
        """List indices if all prompts are equally long, or else the named positions, or else indices from the end."""
        lengths = {len(row.prompt) for row in self}
        if len(lengths) == 1:
            return [*range(min(lengths) - 1), -1]
        return [*(self.named_positions() or range(-min(lengths), -1)), -1]

    def named_positions(self) -> list[str]:
        """List the position names that every row has, in order of their mean index."""
        names = [name for name in self[0].positions if all(name in row.positions for row in self)]
        return sorted(names, key=lambda name: sum(row.positions[name] for row in self))


def _continued(row: Example, length: int) -> Example:
    start, token = row.answers[0][:length], row.answers[0][length]
    wrongs = [wrong[length] for wrong in row.wrongs if wrong[:length] == start and len(wrong) > length]
    changes = {
        "prompt": row.prompt + start,
        "corrupt": {name: prompt + start for name, prompt in row.corrupt.items()},
        "answers": ((token,),),
        "wrongs": tuple((wrong,) for wrong in dict.fromkeys(wrongs) if wrong != token),
        "positions": {**row.positions, "prompt_end": len(row.prompt) - 1},
    }
    return row.model_copy(update=changes)


def _has_position(position: int | str, row: Example) -> bool:
    return row.index(position) is not None


def counterparts(example: Example, other: Tokens) -> list[int]:
    """Give each position of the prompt the other prompt's position that plays the same part, or -1.

    Prompts of one length line up by index. Otherwise only their common start and end do, their last tokens, and the
    ends of the stretch in which they differ if a named position marks it.
    """
    prompt = example.prompt
    if len(prompt) == len(other):
        return list(range(len(prompt)))
    shortest = min(len(prompt), len(other))
    suffix = max(1, shared_prefix(prompt[::-1], other[::-1]))
    if suffix < shortest and len(prompt) - suffix - 1 in example.positions.values():
        suffix += 1
    prefix = min(shared_prefix(prompt, other), shortest - suffix)
    between = [-1] * (len(prompt) - prefix - suffix)
    return [*range(prefix), *between, *range(len(other) - suffix, len(other))]


def nearest_counterparts(example: Example, other: Tokens) -> list[int]:
    """Give every position a counterpart. Where the prompts differ in length, that stretch lines up from its end."""
    exact = counterparts(example, other)
    shift = len(other) - len(example.prompt)
    start = exact.index(-1) if -1 in exact else 0
    # The first token's activation is an outlier, so it stands in for no other.
    earliest = min(max(start, 1), len(other) - 1)
    return [at if at >= 0 else max(index + shift, earliest) if index else 0 for index, at in enumerate(exact)]
