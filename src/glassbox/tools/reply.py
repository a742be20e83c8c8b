"""What a tool returns in Python: a dict that shows its plot in Jupyter, and gives its numbers as a data frame."""

import json
from pathlib import Path
from typing import Any, Literal

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.report.exports import table_of


class Reply(dict[str, Any]):
    def to_frame(self, by: Literal["estimate", "row"] = "estimate") -> Any:
        """An experiment's or an attempt's whole record, for pandas: a line for each estimate, or for each row."""
        if "record" not in self or by not in ("estimate", "row"):
            raise GlassboxError(
                "bad_argument", "to_frame takes a reply of run_experiment or verify_hypothesis, by estimate or row."
            )
        try:
            import pandas
        except ImportError:
            raise GlassboxError("unsupported", "A data frame needs pandas. Run pip install pandas.") from None
        record = json.loads(Path(self["record"]).read_bytes())
        return pandas.DataFrame(table_of(record) if by == "estimate" else _columns(record["per_row"]))

    def _repr_png_(self) -> tuple[bytes, Json] | None:
        path = Path(self.get("plot") or self.get("path") or "")
        if path.suffix != ".png" or not path.is_file():
            return None
        image = path.read_bytes()
        return image, {"width": int.from_bytes(image[16:20]) // 2}  # It is drawn at twice its size.


def _columns(per_row: Json) -> Json:
    columns: Json = {}
    for name, values in per_row.items():
        columns |= {f"{name}[{k}]": own for k, own in values.items()} if isinstance(values, dict) else {name: values}
    return columns
