"""Every sentence that a report prints under the algorithm is checked, or is marked as unchecked."""

import re
from pathlib import Path

import pytest
from support import planted
from support.session import Session

from glassbox import Lab
from glassbox.notebook.investigation import Investigation
from glassbox.notebook.sentences import Passage, SentenceChecker
from glassbox.records.claims import Claim, Statement


@pytest.fixture(scope="module")
def studied(plant, tmp_path_factory):
    """An investigation of the pointer model with one experiment of each kind, and the names of three of its heads."""
    model, home = plant("pointer"), tmp_path_factory.mktemp("home")
    session, rows = Session(Lab(home), model.folder), {"name": "rows", "rows": model.rows(200)}
    finder, mover = (stage[0] for stage in model.stages)
    idle, untested = [head for head in model.heads[:8] if head not in model.circuit][:2]
    session.run("attention", rows, sites=[finder, mover, idle])
    session.run("path_patching", rows, senders=[finder, idle], receivers=[f"{mover}.q"], direction="noise")
    session.run("logit_attribution", rows)
    session.run(
        "interchange", rows, predict=model.program, step="slot", sites=planted.at_end([*model.stages[0], idle]), rows=32
    )
    session.run("activation_patching", rows, sites=[finder, idle], positions=[0, "end"], rows=16)
    session.run("activation_patching", rows, sites=[idle], rows=16)
    names = {"finder": finder, "mover": mover, "idle": idle, "untested": untested}
    return session, SentenceChecker(Investigation(home, session.name)), names


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("Head {finder} attends from end to position 0 (e1), and feeds the queries of the movers (e2).", "checked"),
        ("Mover heads {mover} attend from end to the answer's token (e1), and write the answer (e3).", "checked"),
        ("{finder}@end carries the step slot (e4).", "checked"),
        ("Head {finder} acts at end (e5).", "checked"),
        ("Head {finder} acts at 0 (e5).", "shows no such effect"),
        ("Head {finder} attends from end to position 3 (e1).", "does not show that attention"),
        ("Head {finder} attends from 2 to position 0 (e1).", "does not show that attention"),
        ("Head {finder} feeds the keys of the movers (e2).", "does not patch just keys"),
        ("Heads {finder}, {idle} feed the queries of the movers (e2).", "for {idle}, e2 shows no effect"),
        ("Heads {finder} and {untested} feed the queries of the movers (e2).", "{untested} was not tested in e2"),
        ("Head {mover} feeds head {finder}.", "backwards in layer"),
        ("{finder}@end feeds the queries of {mover}@2 (e2).", "backwards in position"),
        (
            "Head {mover} acts at 2. Head {finder} attends from end to 0 (e1), and feeds the movers (e2).",
            "backwards in",
        ),
        ("Head {mover} writes against the answer (e3).", "no direct effect of that sign"),
        ("Head {finder} writes the answer (e3).", "no direct effect of that sign"),
        ("Head {mover} writes the answer (e1).", "does not measure what is written"),
        ("{finder}@end carries the step other (e4).", "does not confirm that step there"),
        ("Head {mover} writes the answer (e9).", "e9 is not an experiment"),
        ("Head {finder} feeds {mover}.q (e2).", "checked"),
        ("Head {finder} feeds {mover}.k (e2).", "does not patch those receivers"),
        ("Head {finder} feeds the MLPs (e2).", "does not patch just MLPs"),
        ("Head {idle} is needed (e6).", "shows no such effect"),
        ("{mover}@0 writes the answer (e3).", "no direct effect"),
        ("{finder}@2 attends to position 0 (e1).", "does not show that attention"),
        ("Heads {mover} and 9.9 write the answer (e3).", "9.9 is not a site of this model"),
        ("{idle}@end carries the step slot (e4).", "does not confirm that step there"),
        ("Head {finder} feeds the movers and stores the capital of France (e2).", "unchecked"),
        ("{mover} and {untested} attend from end to the answer's token (e1).", "unchecked"),
        ("Head {mover} writes the answer (e3), and the other heads write the answer (e3).", "unchecked"),
        (
            "Head {mover} writes the answer (e3), head {finder} acts at end (e5), and writes the answer (e3).",
            "unchecked",
        ),
        ("Carried by {finder}@end, which also sorts the words (e4).", "unchecked"),
        ("Head {mover} writes the answer.", "unchecked"),
        ("Head {mover} writes the answer because it is wise (e3).", "unchecked"),
        ("Head {idle} does not write the answer (e3).", "unchecked"),
        ("The model is right on 0.7 of rows (e3).", "unchecked"),
    ],
)
def test_a_sentence_is_checked_only_if_its_experiments_show_all_of_it(studied, text, outcome):
    _, checker, names = studied
    ((*_, sentence),) = checker.check([Passage(text.format(**names))])
    if outcome in ("checked", "unchecked"):
        assert (sentence.status, sentence.problems) == (outcome, [])
    else:
        assert (sentence.status, outcome.format(**names) in " ".join(sentence.problems)) == ("unsupported", True)


def test_the_report_prints_no_claim_without_its_standing(studied, plant):
    (session, _, names), model = studied, plant("pointer")
    docstring = (
        '"""\n1. Head {mover} writes the answer (e3).\n2. Head {idle} writes the answer (e3).\n3. It is élan.\n"""\n'
    )
    source = docstring.format(**names) + model.program.replace(
        "% 4", "% 4  # Carried by {idle}@end (e4).".format(**names)
    )
    session.verify("rows", source + "# An idle remark.\n", model.circuit)
    note = session.lab.notebook_append(
        "Head {idle} writes the answer.".format(**names), kind="finding", cites=["e3"], investigation="test"
    )
    assert "no direct effect" in note["unsupported"][0]

    report = Path(session.lab.write_report(investigation="test")["report"]).read_text("utf-8")
    code = re.search(r"```python\n(.*?)```", report, re.DOTALL)[1]
    assert code == model.program + "# An idle remark.\n"
    checked, unsupported, unchecked = re.split(
        "do not support:|are the scientist's unchecked words:", report.split("The circuit\n")[1].split("<details>")[0]
    )
    assert (names["mover"] in checked, names["idle"] in checked) == (True, False)
    assert (unsupported.count("Not supported"), "slot: Carried by" in unsupported) == (2, True)
    assert "It is élan." in unchecked
    assert "Not supported" in report.split("Findings")[1].split("##")[0]


def test_a_statement_is_checked_from_its_data_and_its_wording_parses_to_the_same_result(studied):
    session, by_parsing, names = studied
    attends = Claim(kind="attends", position="end", keys=["0"], cites=["e1"])
    feeds = Claim(kind="feeds", receiver="q", receiver_role="mover heads", cites=["e2"])
    expected = [
        ([attends, feeds], "checked"),
        ([Claim(kind="matters", position="end", cites=["e5"])], "checked"),
        ([attends.model_copy(update={"keys": ["0", "3"]})], "unsupported"),
        ([feeds.model_copy(update={"receiver": "k"})], "unsupported"),
        ([Claim(kind="writes", cites=["e3"])], "unsupported"),
        ([Claim(kind="prose", prose="store the capital of France", cites=["e1"])], "unchecked"),
    ]
    statements = [Statement(role="finding heads", sites=[names["finder"]], claims=claims) for claims, _ in expected]
    session.lab.notebook_append("An account.", statements=statements, investigation=session.name)
    by_data = SentenceChecker(by_parsing._investigation)
    passages = [Passage(statement.text) for statement in statements]
    for checker in (by_parsing, by_data):
        assert [sentence.status for (sentence,) in checker.check(passages)] == [status for _, status in expected]

    # The parser knows no such role, so only the data can show that the sentence holds.
    odd = Statement(role="pointer readers", sites=[names["finder"]], claims=[attends])
    session.lab.notebook_append("Another.", statements=[odd], investigation=session.name)
    checkers = by_parsing, SentenceChecker(by_parsing._investigation)
    assert [checker.check([Passage(odd.text)])[0][0].status for checker in checkers] == ["unchecked", "checked"]
