"""A program's outputs and its steps' values, as types."""

import numpy as np
import pytest

from glassbox.methods.model_output import ForcedChoice, ModelOutput
from glassbox.programs.outputs import matches, parse_output
from glassbox.programs.source import Program
from glassbox.programs.values import encoding_axes, step_value

YEAR = ModelOutput((7,), "42", 0, 1, frozenset({"42"}), frozenset({"10"}), 3, None)
VERB = ModelOutput(
    (1,), " are", 0, 1, frozenset({" are"}), frozenset({" is"}), 1, ForcedChoice({" are": (1,), " is": (2,)}, 1)
)


@pytest.mark.parametrize(
    ("returned", "said", "expected"),
    [
        ("42", YEAR, True),
        ("43", YEAR, False),
        ({"42": 2, "43": 1}, YEAR, True),
        ({"42": 1, "43": 2}, YEAR, False),
        (["42", "43", "44"], YEAR, True),
        (["42", "43", "44", "45"], YEAR, False),  # Larger than the row's set of answers.
        (["42", "10"], YEAR, False),  # Contains a wrong answer.
        ([], YEAR, False),
        (None, YEAR, False),
        ([" are", " were", " have"], VERB, True),  # A word class may have any size.
        ([" are", " is"], VERB, False),
        ([" is", " was"], VERB, False),
        ([" go", " run"], VERB, False),
    ],
)
def test_whether_an_output_matches_the_model(returned, said, expected):
    assert matches(parse_output(returned), said) == expected


def test_values_are_equal_up_to_rounding_and_the_order_of_a_set():
    assert step_value(0.1 + 0.2) == step_value(0.3) != step_value(0.31)
    assert len({step_value({"a": [1, 2], "b": {3, 4}}), step_value({"b": {4, 3}, "a": (1, 2)})}) == 1
    assert step_value("1") != step_value(1)


def test_a_number_gets_one_direction_and_classes_get_the_span_of_their_means():
    generator = np.random.default_rng(0)
    numbers, direction = generator.normal(size=400), np.eye(16)[3]
    activations = 5 + np.outer(numbers, direction) + 0.2 * generator.normal(size=(400, 16))
    slope = np.polyfit(numbers, activations, 1)[0]
    (axis,) = encoding_axes(list(map(step_value, numbers.tolist())), activations)
    assert abs(axis @ slope) / np.linalg.norm(slope) == pytest.approx(1) and abs(axis @ direction) > 0.99

    classes = np.arange(400) % 3
    axes = encoding_axes(list(map(step_value, classes.tolist())), np.eye(16)[classes])
    assert axes.shape == (2, 16) and np.allclose(axes[:, 3:], 0)


def test_a_saved_name_is_no_word_that_a_program_branches_on():
    source = (
        'def predict(tokens, prompt):\n    return "yes" if lookup("cue.score", "not") > 0 else promote("cue", "no")\n'
    )
    assert sorted(Program(source).words) == ["no", "not", "yes"]
