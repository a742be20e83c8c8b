import functools
import gc
import os

import hypothesis
import pytest
import torch
import transformers
from support import planted, zoo
from support.oracle import Oracle
from support.session import Session
from typer.testing import CliRunner

from glassbox import Lab
from glassbox.cli import app

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
hypothesis.settings.load_profile("seeded")
transformers.utils.logging.disable_progress_bar()


def pytest_addoption(parser):
    group = parser.getgroup("the contract suite, on weights of your own")
    group.addoption("--model", help="a hub name, a folder or a GGUF file")
    group.addoption("--backend", default="local-full")
    group.addoption("--options", default="{}", help="more arguments of load_model, as JSON")
    group.addoption("--twin", help="a full-precision checkpoint that should give the same numbers")
    group.addoption("--within", type=float, default=1e-3, help="how far two logit differences may be apart")


def pytest_configure(config):
    os.environ["GLASSBOX_WORKER"] = "0"  # Its own tests start one, and end it.
    if not config.getoption("model"):  # Only a test that is asked to may reach the user's own NDIF.
        for name in ("NDIF_HOST", "NDIF_API_KEY"):
            os.environ.pop(name, None)
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)  # The workers share the cores.


def pytest_collection_finish():
    gc.freeze()  # Each collection would otherwise walk through all that torch and transformers have imported.


@pytest.fixture(scope="session", autouse=True)
def without_llama_cpp_on_windows():
    """The extra has no library there."""
    with pytest.MonkeyPatch.context() as patch:
        if os.name == "nt" and "GLASSBOX_LLAMA_DIR" not in os.environ:
            patch.setattr("glassbox.backends.gguf.library.library_path", lambda: pytest.skip("no llama.cpp"))
        yield


@pytest.fixture(scope="session")
def plant(tmp_path_factory):
    """A model with a known circuit, by its task's name."""
    return functools.cache(lambda task: planted.TASKS[task](tmp_path_factory.mktemp(task)))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """A family's folder, by its name in the zoo."""
    return functools.cache(lambda family: zoo.save(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(
    scope="session", params=[pytest.param(f, marks=[pytest.mark.slow] * (f in zoo.FURTHER)) for f in zoo.FAMILIES]
)
def family(request):
    return request.param


@pytest.fixture(scope="session")
def oracle(checkpoint, family):
    return Oracle(checkpoint(family))


@pytest.fixture(scope="session")
def session(checkpoint, family, tmp_path_factory):
    """An investigation of each family in turn."""
    return Session(Lab(tmp_path_factory.mktemp("home")), checkpoint(family))


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path / "home")


@pytest.fixture
def glassbox(tmp_path, monkeypatch):
    """The command line, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GLASSBOX_HOME", raising=False)
    return lambda *arguments, **more: CliRunner().invoke(app, list(arguments), **more)


@pytest.fixture
def gpt2(lab, checkpoint):
    """A new investigation of the zoo's GPT-2, whose tokenizer adds no BOS."""
    return Session(lab, checkpoint("gpt2"))


@pytest.fixture
def llama(lab, checkpoint):
    """A new investigation of the zoo's Llama, whose tokenizer adds a BOS with id 0."""
    return Session(lab, checkpoint("llama"), "llama")


@pytest.fixture(autouse=True)
def undrawn(request, monkeypatch):
    """Drawing a PNG takes longer than an experiment on a tiny model, so only tests marked `plots` draw."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("vl_convert.vegalite_to_png", lambda *_, **__: b"")
