"""A file gives the same rows however it was saved, or a message that names the cause."""

import csv
import io
import json

import openpyxl
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.session import refusal

from glassbox.data.columns import names_prompt, to_rows
from glassbox.data.files import read_table

ROWS = [("Café, then ", " NA"), ('He said "007"', "None")]
CSV = 'prompt,answer\n"Café, then ", NA\n"He said ""007""",None\n'
LINES = [json.dumps({"prompt": prompt, "answer": answer}) for prompt, answer in ROWS]


def read(path, data, columns=None, numbers=None):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    table = read_table(path, lambda cells: names_prompt(cells, columns or {}))
    return [(row.prompt, row.answer) for row in to_rows(table, columns or {}, numbers, {})]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", CSV),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", CSV.encode("utf-16")),
        ("a.csv", CSV.encode("cp1252")),
        ("a.csv", "My prompts\n\n" + CSV.replace("prompt,answer", " Clean ,CORRECT") + ",\n"),
        ("a.csv", ';prompt;answer\n0;Café, then ; NA\n1;"He said ""007""";None\n'),
        ("a.tsv", 'prompt\tanswer\nCafé, then \t NA\nHe said "007"\tNone\n'),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.csv", 'prompt, answer\n"Café, then ", " NA"\n"He said ""007""", None\n'),
        ("a.jsonl", "\n\n".join(LINES)),
        ("a.json", "\n".join(LINES)),
        ("a.json", f"[{','.join(LINES)}]"),
        ("a.json", f'{{"version": 1, "data": [{",".join(LINES)}]}}'),
    ],
)
def test_ways_of_saving(tmp_path, name, data):
    assert read(tmp_path / name, data) == ROWS


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", "prompt,answer\nOne, two, three\n", "line 2 has 3 cells"),
        ("a.csv", "prompt,answer\n1+1=,2\n", "text or token ids"),
        ("a.csv", "question,answer\na,b\n", "Name it with columns"),
        ("a.csv", "clean,text\na,b\n", "Choose with columns"),
        ("a.csv", "prompt,prompt\na,b\n", "two columns"),
        ("a.csv", b"\x1f\x8b\0\0", "not text"),
        ("a.csv", "", "no rows"),
        ("a.jsonl", LINES[0] + "\n{oops\n", "line 2 is not JSON"),
        ("a.jsonl", '{"prompt": "a", "answer": 1.5}', "Row 0"),
    ],
)
def test_a_doubt_or_a_fault_is_named(tmp_path, name, data, cause):
    assert cause in refusal(read, tmp_path / name, data).message


def test_numbers_are_what_the_user_or_the_column_says(tmp_path):
    path = tmp_path / "a.csv"
    assert read(path, "prompt,answer\na,52\n", numbers="text") == [("a", "52")]
    assert read(path, "prompt,answer\na,52\n", numbers="ids") == [("a", 52)]
    assert read(path, "clean,correct_idx\na,52\n") == [("a", 52)]
    assert read(path, "q,answer\na,007\n", {"prompt": "q"}) == [("a", "007")]


TEXTS = st.text(st.sampled_from([*"ab é日,;|\"'\t\n"]), max_size=8).map(lambda text: text + "x")


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_a_csv_writer_wrote_reads_back(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("prompt", "answer"), *rows])
    assert read(tmp_path_factory.getbasetemp() / "written.csv", text.getvalue()) == rows


@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=4))
def test_what_a_parquet_writer_wrote_reads_back(tmp_path_factory, rows):
    table = pyarrow.table({"__index_level_0__": range(len(rows)), "Prompt": [p for p, _ in rows]})
    pyarrow.parquet.write_table(table.append_column("answer", [[a for _, a in rows]]), data := io.BytesIO())
    assert read(tmp_path_factory.mktemp("parquet") / "rows.parquet", data.getvalue()) == rows


def test_a_workbook_with_a_cover_a_title_gaps_and_padded_numbers(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About these rows"])
    sheet = book.create_sheet("Data")
    for line in (["My prompt list"], [], [None, "Prompt", "ANSWER"], [0, "Agent ", 7], [], [1, " NA", "None"]):
        sheet.append(line)
    sheet["C4"].number_format = "000"
    book.save(data := io.BytesIO())
    assert read(tmp_path / "rows.xlsx", data.getvalue()) == [("Agent ", "007"), (" NA", "None")]


@pytest.mark.parametrize(("name", "data"), [("a.xlsx", b"PK\x03\x04cut"), ("a.parquet", b"PAR1cut")])
def test_a_cut_table_is_named(tmp_path, name, data):
    assert "not a whole" in refusal(read, tmp_path / name, data).message
