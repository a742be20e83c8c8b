"""One investigation, driven through the public tools."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from glassbox import GlassboxError


class Session:
    def __init__(self, lab, model, name="test", **options):
        self.lab, self.name = lab, name
        self.loaded = lab.load_model(str(model) if isinstance(model, Path) else model, investigation=name, **options)
        self._datasets = {}

    def dataset(self, rows, **options):
        """Rows as a dataset with none sealed. Anything but a list is a dataset already."""
        if not isinstance(rows, list):
            return rows
        name = self._datasets.setdefault(json.dumps([rows, options]), f"rows{len(self._datasets)}")
        return {"name": name, "rows": rows, "holdout": 0, **options}

    def run(self, primitive, rows, /, **params):
        """The whole record."""
        return record(self.lab.run_experiment(primitive, self.dataset(rows), params, investigation=self.name))

    def verify(self, dataset, predict, circuit, **more):
        return self.lab.verify_hypothesis(dataset, predict, circuit, investigation=self.name, **more)


def record(reply):
    return json.loads(Path(reply["record"]).read_text("utf-8"))


def pairs(lengths=(3, 7, 7, 12, 12), vocabulary=400, seed=0):
    """Rows of token ids. Each corrupt prompt differs from about its middle on."""
    draw = random.Random(seed)
    rows = []
    for length in lengths:
        ids = draw.sample(range(2, vocabulary), length + 4)
        prompt, (other, last, answer, wrong) = ids[:length], ids[length:]
        corrupt = [*prompt[: length // 2], other, *prompt[length // 2 + 1 : -1], last]
        rows.append({"prompt": prompt, "corrupt": corrupt, "answer": answer, "wrong": wrong})
    return rows


def close(found, expected, within=1e-4):
    if isinstance(expected, dict):
        found, expected = [found[key] for key in expected], list(expected.values())
    np.testing.assert_allclose(np.asarray(found, float), np.asarray(expected, float), rtol=0, atol=within)


def refusal(call, *args, **kwargs):
    """The error that a call must raise, which is one line."""
    with pytest.raises(GlassboxError) as caught:
        call(*args, **kwargs)
    assert "\n" not in caught.value.message
    return caught.value
