"""Loads a dataset's rows from the source that its description names: files, inline rows or templates."""

from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from glassbox.core.architecture import Architecture
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.text import has_half_a_character
from glassbox.core.tokenizer import Tokenizer
from glassbox.core.trust import user_path
from glassbox.data.cells import require_unambiguous_ids
from glassbox.data.columns import to_rows
from glassbox.data.files import MAX_BYTES, read_table
from glassbox.data.names import SUBJECT, Header, placeholders_in
from glassbox.data.rows import Row
from glassbox.data.spec import MAX_ROWS, DatasetSpec
from glassbox.data.table import Table
from glassbox.data.templates import Drawer

INLINE = "inline rows"
_HALF = "it holds half of a character, as a text does that was cut in the middle of an emoji"


@dataclass
class Source:
    rows: list[Row]
    origin: str
    notes: list[str] = field(default_factory=list)
    broken: dict[int, str] = field(default_factory=dict)
    """The reason why each unusable row was replaced by one with an empty prompt."""
    has_whole_sentences: bool = False


def source_of(spec: DatasetSpec, tokenizer: Tokenizer, architecture: Architecture) -> Source:
    if spec.templates:
        return _drawn(spec, tokenizer)
    if spec.path is None:
        return _of_table(spec, Table(spec.rows or [], typed=True), INLINE, tokenizer, architecture)
    paths = [user_path(path) for path in ([spec.path] if isinstance(spec.path, str) else spec.path)]
    tables = (read_table(path, _header(spec), spec.encoding) for path in paths)
    sources = [
        _of_table(spec, table, path.name, tokenizer, architecture) for path, table in zip(paths, tables, strict=True)
    ]
    return sources[0] if len(sources) == 1 else _as_labels(paths, sources)


def _header(spec: DatasetSpec) -> Header:
    """A file without a prompt column is known by the column that the prompt is made from."""
    for _, _, name in placeholders_in(spec.prompt_template, is_a_template=True):
        return Header({"prompt": spec.columns.get(SUBJECT, name) if name == SUBJECT else name})
    if spec.has_whole_sentences:
        return Header({"prompt": spec.columns["answer"]} if spec.columns.get("answer") else {})
    return Header(spec.columns)


def _drawn(spec: DatasetSpec, tokenizer: Tokenizer) -> Source:
    drawer = Drawer(spec, tokenizer)
    rows, size = [], 0
    for row in islice(drawer.rows(str(spec.seed)), spec.count):
        size += len(repr(row))
        if size > MAX_BYTES:
            raise GlassboxError(
                "bad_dataset",
                f"The templates expand to over {MAX_BYTES // 10**6} MB. Draw fewer rows, as with count: 1000.",
            )
        rows.append(row)
    short = [f"The templates give only {len(rows)} distinct prompts."] if len(rows) < spec.count else []
    return Source(rows, "templates", drawer.notes + short)


def _of_table(spec: DatasetSpec, table: Table, origin: str, tokenizer: Tokenizer, architecture: Architecture) -> Source:
    _require_few(len(table.records))
    rows = to_rows(table, spec.columns, spec.numbers, spec.mark, spec)
    if not spec.numbers:
        require_unambiguous_ids(rows, table, tokenizer, architecture.d_vocab)
    broken = {number: _HALF for number, record in enumerate(table.records) if has_half_a_character(record)}
    return Source(rows, origin, table.notes, broken, has_whole_sentences=table.columns.get("prompt") == "")


def _as_labels(paths: list[Path], sources: list[Source]) -> Source:
    """Join several files. A row without a label of its own gets its file's name."""
    labels = [path.stem for path in paths]
    if len(set(labels)) < max(2, len(labels)):
        raise GlassboxError(
            "bad_dataset", "path: give one file, or several with different names, which are the labels."
        )
    whole = Source([], listed(path.name for path in paths))
    whole.has_whole_sentences = any(source.has_whole_sentences for source in sources)
    for label, source in zip(labels, sources, strict=True):
        whole.broken |= {len(whole.rows) + number: reason for number, reason in source.broken.items()}
        whole.rows += [row.model_copy(update={"label": label}) if row.label is None else row for row in source.rows]
        whole.notes += [note for note in source.notes if note not in whole.notes]
    _require_few(len(whole.rows))
    whole.notes.append(f"A row without a label has its file's name for one: {listed(labels)}.")
    return whole


def _require_few(rows: int) -> None:
    if rows > MAX_ROWS:
        raise GlassboxError("bad_dataset", f"A dataset holds at most {MAX_ROWS:,} rows. Use a sample.")
