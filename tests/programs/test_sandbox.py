import pytest

from glassbox.programs.sandbox import Failure, Input, sandboxed
from glassbox.programs.source import Program

GIVEN = Input([" a", " b", " a", " c"], " a b a c")


def outcome(body, times=1):
    source = "def predict(tokens, prompt):\n" + "".join(f"    {line}\n" for line in body.splitlines())
    with sandboxed(Program(source)) as sandbox:
        result = [sandbox.predict(GIVEN) for _ in range(times)][-1]
    return result if isinstance(result, Failure) else result.dump()


@pytest.mark.parametrize(
    "body",
    [
        "return next(t for t in tokens if tokens.count(t) == 1)",
        "return next((t for t in tokens if t == 'z'), tokens[1])",
        "counts = {t: tokens.count(t) for t in tokens}\nreturn min(counts, key=counts.get)",
        "from collections import Counter\nreturn Counter(tokens).most_common()[1][0]",
        "from collections import defaultdict\nd = defaultdict(list)\nd[0].append(tokens[1])\nreturn d[0][0]",
        "import re\nreturn re.search(r'( \\w) a', prompt).group(1)",
        "import math, string\nreturn ' ' + string.ascii_lowercase[int(math.sqrt(1))]",
        "return ' ' + list(map(str.strip, tokens))[1]",
        "copy = list(tokens)\ndel copy[0]\nreturn copy[0]",
        "first, *rest = tokens\nprint(first)\nreturn f'{rest[0]}'",
        "return sorted(set(tokens), key=lambda t: t)[1]",
        "for i, (x, y) in enumerate(zip(tokens, tokens[1:])):\n    if x == tokens[-2]:\n        return y",
        "import itertools\nreturn list(itertools.chain(tokens, tokens))[5]",
    ],
)
def test_ordinary_idioms_work(body, capfd):
    assert outcome(body) == " b"
    assert capfd.readouterr().out == ""


def test_files_the_environment_and_the_network_are_out_of_reach(tmp_path, monkeypatch):
    monkeypatch.setenv("PLANTED", "secret")
    (tmp_path / "planted").write_text("secret")
    for body in (
        f"return open({str(tmp_path / 'planted')!r}).read()",
        f"from pathlib import Path\nreturn Path({str(tmp_path / 'planted')!r}).read_text()",
        f"open({str(tmp_path / 'new')!r}, 'w').write('x')\nreturn 'x'",
        "import os\nreturn os.environ['PLANTED']",
        "import socket\nreturn 'x'",
        "import subprocess\nreturn 'x'",
    ):
        assert isinstance(outcome(body), Failure), body
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("while True:\n    pass", "TimeoutError"),
        ("return 'x' * 10**10", "MemoryError"),
        ("return predict(tokens, prompt)", "RecursionError"),
        ("x = 1\nreturn tokens[9]", "line 3: IndexError"),
        ("return 5", "not a token as text"),
    ],
)
def test_a_failure_says_what_and_where(body, message):
    assert message in outcome(body).message


def test_nothing_is_carried_from_one_row_to_the_next():
    with sandboxed(Program("seen = []\ndef predict(t, p):\n    seen.append(1)\n    return str(len(seen))")) as sandbox:
        assert [sandbox.predict(GIVEN).text for _ in range(2)] == ["1", "1"]


def test_renaming_and_comments_leave_a_program_the_same():
    first = Program("def a(t, p):\n    return 1\ndef predict(t, p):\n    return t[a(t, p)]")
    again = Program('def b(x, y):\n    """New."""\n    return 1  # so\n\ndef predict(x, y):\n    return x[b(x, y)]')
    assert first.identity("a") == again.identity("b")
    assert first.identity() != Program(first.source.replace("1", "2")).identity()
