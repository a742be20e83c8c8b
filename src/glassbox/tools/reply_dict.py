"""Gives a tool's reply the form that Python callers get: a dict that shows its plot in Jupyter."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, TypeVar

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.records.base import from_stored
from glassbox.records.registry import record_type
from glassbox.records.verification import VerificationRecord
from glassbox.report.exports import table_of


class TypedReply(Protocol):
    def dump(self) -> Json: ...


R = TypeVar("R", bound=TypedReply)
R_co = TypeVar("R_co", bound=TypedReply, covariant=True)


class Reply(dict[str, Any], Generic[R_co]):
    """A reply is a dict of plain JSON. Within glassbox, `typed` gives the object that it was dumped from.

    Drawing takes longer than a small experiment, so the plot is drawn only when `reply["plot"]` is first read.
    """

    _typed: R_co
    _draw: Callable[[], object] | None = None

    def _draw_if_plot(self, key: object = "plot") -> None:
        if self._draw and key == "plot":
            draw, self._draw = self._draw, None
            try:
                draw()
            except GlassboxError as error:  # The result is recorded and paid for, so this is no failure of the call.
                self["plot"] = None
                remarks = super().get("notes", super().get("caveats", []))
                remarks.append(f"The plot was not drawn; get_plot tries again. {error.message}")

    def __getitem__(self, key: str) -> Any:
        self._draw_if_plot(key)
        return super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        """Overriding this makes `dict(reply)` and `**reply` call `__getitem__`, which draws the plot."""
        return super().__iter__()

    def __repr__(self) -> str:
        self._draw_if_plot()
        return super().__repr__()

    def get(self, key: str, default: Any = None, /) -> Any:
        self._draw_if_plot(key)
        return super().get(key, default)

    def pop(self, key: str, /, *default: Any) -> Any:
        self._draw_if_plot(key)
        return super().pop(key, *default)

    def items(self) -> Any:
        self._draw_if_plot()
        return super().items()

    def values(self) -> Any:
        self._draw_if_plot()
        return super().values()

    def to_frame(self, by: Literal["estimate", "row"] = "estimate") -> Any:
        """Return an experiment's or an attempt's whole record for pandas, with a line for each estimate or each row."""
        if "record" not in self or by not in ("estimate", "row"):
            raise GlassboxError(
                "bad_argument", "to_frame takes a reply of run_experiment or verify_hypothesis, by estimate or row."
            )
        try:
            import pandas
        except ImportError:
            raise GlassboxError("unsupported", "A data frame needs pandas. Run pip install pandas.") from None
        # The file is read, since a reply that was pickled has only its JSON.
        stored = json.loads(Path(self["record"]).read_bytes())
        if by == "row":
            return pandas.DataFrame(_columns(stored["per_row"]))
        if "verdict" in self:
            return pandas.DataFrame(table_of(from_stored(VerificationRecord, stored, self["record"])))
        return pandas.DataFrame(table_of(from_stored(record_type(stored), stored, self["record"])))

    def _repr_png_(self) -> tuple[bytes, Json] | None:
        path = Path(self.get("plot") or self.get("path") or "")
        if path.suffix != ".png" or not path.is_file():
            return None
        image = path.read_bytes()
        return image, {"width": int.from_bytes(image[16:20]) // 2}  # It is drawn at twice its size.

    def __getstate__(self) -> None:
        """Pickle and copy the JSON alone."""


def as_reply(value: R) -> Reply[R]:
    reply: Reply[R] = Reply(value.dump())
    reply._typed = value
    reply._draw = getattr(value, "draw", None)
    return reply


def typed(reply: Reply[R]) -> R:
    """Return a reply as its typed object, with whole records: nothing in it is rounded, folded or paged."""
    return reply._typed


def _columns(per_row: Json) -> Json:
    columns: Json = {}
    for name, values in per_row.items():
        if isinstance(values, dict):
            columns |= {f"{name}[{key}]": column for key, column in values.items()}
        else:
            columns[name] = values
    return columns
