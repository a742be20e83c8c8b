"""Declares one example as it goes through a program and through the model. It illustrates, and decides nothing."""

from glassbox.records.base import Record


class Change(Record):
    """A step's sites were given their activations on another prompt, where the step has this value."""

    source: str
    value: str
    predicted: str
    says: str
    probability: float
    follows: bool


class WalkedStep(Record):
    name: str
    value: str | None
    """This is None for a step that has a value at every position."""
    values: list[str] | None
    tokens: dict[str, list[int]]
    """This gives the tokens at which each of its sites stands."""
    change: Change | None


class Walkthrough(Record):
    row: int
    tokens: list[str]
    positions: dict[str, int]
    """These are the names that the dataset and the program give to positions."""
    says: str
    probability: float
    choice: str | None
    """In a dataset of candidates, the model prefers this one."""
    predicted: str | None
    steps: list[WalkedStep]
