"""Hits on the model's default answer do not hide that a program's other cases fail."""

from glassbox.data.rows import Example
from glassbox.methods.model_output import ModelOutput
from glassbox.programs.outputs import TextOutput
from glassbox.programs.shifted import ShiftedRow
from glassbox.records.verification import Count
from glassbox.verify.explains import shifted_result


def rows(output, hits, misses, shift="unseen values"):
    example, slot = Example(row=0, text="", prompt=(0,), template=""), "1" if shift == "unseen values" else None
    answers = [output] * hits + ["other"] * misses
    outputs = [ModelOutput((0,), text, 0, frozenset({text}), frozenset(), 1, None) for text in answers]
    return [ShiftedRow(shift, slot, example, said, TextOutput(output)) for said in outputs]


def test_an_output_that_is_wrong_for_unseen_values_fails_though_the_whole_agrees():
    result = shifted_result(rows("usual", 26, 0) + rows("rare", 0, 6) + rows("rare", 26, 0, "other lengths"), [])
    assert result.agreement.value > 0.8
    assert (result.passed, result.failing_outputs) == (False, {"'rare'": Count(hits=0, count=6)})


def test_as_many_misses_pass_when_they_are_spread_over_the_outputs():
    assert shifted_result(rows("usual", 13, 3) + rows("rare", 13, 3), []).passed


def test_one_of_many_outputs_needs_more_misses_to_fail():
    """Three misses of three have a chance of 0.008, which counts among two outputs and not among thirty."""
    assert not shifted_result(rows("usual", 29, 0) + rows("rare", 0, 3), []).passed
    assert shifted_result([row for name in range(29) for row in rows(str(name), 1, 0)] + rows("rare", 0, 3), []).passed


def test_a_failed_output_is_not_cleared_by_an_attempt_that_hardly_meets_it():
    failed = shifted_result(rows("usual", 26, 0) + rows("rare", 0, 6), [])
    luckier = rows("usual", 31, 0) + rows("rare", 0, 1)
    assert shifted_result(luckier, []).passed
    assert not shifted_result(luckier, [failed]).passed
