"""Looks for an input that makes one of glassbox's own parsers raise anything but a GlassboxError. Run it by hand:

    python run.py python -m pip install atheris
    python run.py --extra test python tests/fuzz.py tables -max_total_time=600

The parsers are sites, claims, templates and tables. Further flags go to libFuzzer, which saves an input that crashes.
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris
import transformers
from support import zoo

with atheris.instrument_imports(include=["glassbox.core", "glassbox.data", "glassbox.notebook"]):
    from glassbox import GlassboxError, Lab
    from glassbox.backends.tokenizers import HubTokenizer
    from glassbox.core.schema import parse
    from glassbox.core.site_names import parse_sites
    from glassbox.data.dataset import Model, build
    from glassbox.data.spec import DatasetSpec
    from glassbox.notebook.investigation import Investigation
    from glassbox.notebook.references import check_references
    from glassbox.notebook.sentences import SentenceChecker

SUFFIXES = ["csv", "tsv", "txt", "json"]
OPTIONS = [{}, {"numbers": "text"}, {"columns": {"prompt": "#1"}}, {"columns": {"prompt": "a.0"}, "mark": {"s": "b"}}]
RECIPE = {"slots": {"n": ["Tom", "Paul", "Kate"], "y": [{"a": 1, "b": [2, 3]}, {"a": 2, "b": [4]}]}, "count": 4}
SEEDS = {
    "sites": ["0.1@end", "1.2.q@S+1", "mlp1.3@-1", "0.1->1.0.v", "resid1:d@2", "attn0", "heads", "0.*", "mlp0.freq3"],
    "claims": [
        "Heads 0.1, 1.0 attend from end to S (e2), and write the answer (e3). It is {e1.summary.clean:%}, or 0.5%.",
        "Head 0.1 feeds the queries of head 1.0 (e4). mlp0 copies, and carries the step s (e3): {e3.effects[0.1]}.",
    ],
    "templates": [
        "When {A} and {n2} {{x}} from {y.a}|{A}|{y.b}|A|n1|n3",
        "{n1} 金 {n}| {n1}|x|n1|n|n2",
    ],
    "tables": [
        "title\nprompt,answer,wrong\n\"a, {} b\",4,\"['x', 'y']\"\n",
        'clean\tcorrupt\tlabel\tpositions\n"a b"\tc d\t1\t{"s": "a"}\n',
        '[{"r": {"prompt": "{} is", "subject": "a", "target_true": {"str": "b"}}, "a": ["c"], "b": "c"}]',
        '{"prompt": {"0": "a"}, "answer": {"0": [1, "b"]}}',
        '{"columns": ["messages"], "data": [[[{"role": "user", "content": "\\ud83d"}]]]}',
        '["a", "b"]\n["c", 1]',
    ],
}


class Parsers:
    def __init__(self, home: Path) -> None:
        self.home, self.tokenizer = home, HubTokenizer(zoo.tokenizer(adds_bos=True))
        lab = Lab(home)
        lab.load_model(zoo.build("gpt2"))
        row = {"prompt": [3, 4, 5], "corrupt": [3, 6, 5], "answer": 7, "wrong": 8, "positions": {"S": 1}}
        experiments = {"baseline": {}, "attention": {"key": "S"}, "logit_attribution": {}, "path_patching": {}}
        for primitive, params in experiments.items():
            lab.run_experiment(primitive, {"name": "rows", "rows": [row], "holdout": 0}, params)
        self.investigation = Investigation(home, "default")
        self.architecture = self.investigation.model().architecture
        self.checker = SentenceChecker(self.investigation)

    def sites(self, choice: int, data: bytes) -> None:
        for site in parse_sites(data.decode(errors="ignore"), self.architecture):
            assert parse_sites(site.name, self.architecture) == [site]

    def claims(self, choice: int, data: bytes) -> None:
        text, cites = data.decode(errors="ignore"), [f"e{choice % 4 + 1}"]
        self.checker.problems(text, cites)
        check_references(self.investigation, text, cites, finding=choice < 128)

    def templates(self, choice: int, data: bytes) -> None:
        prompt, answer, wrong, name, variable, other = [*data.decode(errors="ignore").split("|"), *[""] * 5][:6]
        recipe = {"templates": [prompt], "answer": answer, "wrong": wrong, "fill": {name: variable}}
        further = [{}, {"corruptions": {"c": {name: other}}}, {"swap": [[name, other]]}, {"pair": name}]
        self._build(RECIPE | recipe | further[choice % 4])

    def tables(self, choice: int, data: bytes) -> None:
        path = self.home / f"rows.{SUFFIXES[choice % 4]}"
        path.write_bytes(data)
        self._build({"path": str(path)} | OPTIONS[choice // 4 % 4])

    def _build(self, description: dict) -> None:
        spec = parse(DatasetSpec, description | {"name": "rows"}, "dataset")
        dataset = build(
            spec, Model(self.tokenizer, self.architecture, "", lambda pairs: [-len(a) for _, a in pairs], list)
        )
        stored = json.dumps(
            dataset.model_dump(mode="json", exclude_unset=True), allow_nan=False, ensure_ascii=False
        ).encode()
        type(dataset).model_validate(json.loads(stored))


def main(parser: str, *flags: str) -> None:
    transformers.utils.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as corpus:
        run = getattr(Parsers(Path(home)), parser)
        for number, seed in enumerate(SEEDS[parser]):
            for choice in range(4):
                Path(corpus, f"{number}-{choice}").write_bytes(bytes([choice]) + seed.encode())

        def one_input(data: bytes) -> None:
            with suppress(GlassboxError):
                run(data[0] if data else 0, data[1:])

        atheris.Setup([sys.argv[0], corpus, "-timeout=20", "-rss_limit_mb=4000", *flags], one_input)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
