"""Reads files, as people save them, into plain records. It finds the format, and hands the file to its reader."""

import re
from pathlib import Path

from bs4.dammit import UnicodeDammit

from glassbox.core.errors import GlassboxError
from glassbox.data.delimited import delimited_table
from glassbox.data.json_rows import json_records
from glassbox.data.names import WHOLE_LINE, Header
from glassbox.data.sheets import parquet_records, sheet_table
from glassbox.data.table import Table, refusal

MOST_BYTES = 200 * 10**6

_WESTERN = "windows-1252"
_GARBLED = re.compile(r"[ÂÃ][^\0-\x7f]|â€|([^\0-\x7f])(?!\1)[^\0-\x7f]{3}")
"""Other encodings look like this when they are read as Windows-1252, whose own text has few accents in a row."""
_NAME_IT = 'Save it as UTF-8, or name its encoding, as in encoding: "gbk".'
_FENCE = re.compile(r"\A\s*```\w*(\r?\n.*)```\s*\Z", re.DOTALL)
_OPENS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*[\[{"]|\[[\d,\s]+\]\s*$)', re.MULTILINE)


def read_table(path: Path, header: Header, encoding: str | None = None) -> Table:
    data, suffix = _bytes(path), path.suffix.lower()
    if (data.startswith(b"PAR1") and data.endswith(b"PAR1")) or suffix == ".parquet":
        return Table(parquet_records(path), typed=True)
    if data.startswith(b"PK\x03\x04"):
        return sheet_table(path, header)
    text, notes = (_decoded_as(encoding, path, data), []) if encoding else _decoded(path, data)
    text = _FENCE.sub(r"\1", text)
    may_be_json = suffix != ".csv" and header.chosen.get("prompt") != WHOLE_LINE
    if suffix in (".json", ".jsonl", ".ndjson") or (may_be_json and _OPENS_AS_JSON.match(text)):
        table = Table(json_records(path, text, header), typed=True)
    else:
        table = delimited_table(path, text, header)
    return Table(table.records, table.typed, notes + table.notes)


def _bytes(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise GlassboxError("bad_file", f"There is no file '{path}'. Paths start from the working folder.")
        if path.name.startswith("~$"):
            raise refusal(path, f"it is the lock that Excel keeps beside an open workbook. Use '{path.name[2:]}'.")
        if path.stat().st_size > MOST_BYTES:
            raise refusal(path, f"it is over {MOST_BYTES // 10**6} MB. Use a sample of its rows.")
        return path.read_bytes()
    except OSError as error:
        raise refusal(path, f"{error.strerror}. Check its path and its permissions.") from None


def _decoded(path: Path, data: bytes) -> tuple[str, list[str]]:
    """Return the text, and a note if its encoding is a guess.

    This library goes by a byte-order mark, and then by a fixed order. Those that weigh statistics garble some UTF-8.
    """
    if not data:
        return "", []
    decoded = UnicodeDammit(data, user_encodings=["utf-8", _WESTERN])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    if "\0" in text[:4]:
        raise refusal(path, f"it is not text, or is UTF-16 without a byte-order mark. {_NAME_IT}")
    if encoding.startswith("utf") and not decoded.contains_replacement_characters:
        return text, []
    garbled = _GARBLED.search(text)
    if garbled or encoding != _WESTERN:
        example = f", as which it would hold {garbled[0]!r}" if garbled and encoding == _WESTERN else ""
        raise refusal(path, f"it is not all UTF-8, and does not look like Windows-1252{example}. {_NAME_IT}")
    return text, [f"{path.name} is not UTF-8, and was read as Windows-1252. If tokens shows it wrongly, set encoding."]


def _decoded_as(encoding: str, path: Path, data: bytes) -> str:
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise refusal(path, f"line {line} is not {encoding}. Mend that line, or name another encoding.") from None
    except (LookupError, ValueError):
        raise refusal(path, f"there is no encoding '{encoding}'. Use one such as utf-8, cp1252 or gbk.") from None
