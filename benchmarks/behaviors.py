"""Gives the built-in scientist behaviors with no help, and tries each program on a second wording where there is one.

    python run.py --extra test python benchmarks/behaviors.py unseen           the behaviors of unseen/, from bare rows
    python run.py --extra test python benchmarks/behaviors.py blind            its last two rounds
    python run.py --extra test python benchmarks/behaviors.py tasks            the built-in tasks, on GPT-2
    python run.py --extra test python benchmarks/behaviors.py prompts          single prompts
    python run.py --extra test python benchmarks/behaviors.py ioi              ten seeds, each with the heads shuffled
    python run.py --extra test python benchmarks/behaviors.py public --folder FOLDER

Names after the group choose some of its behaviors. FOLDER has JSON Lines files with a prompt, an answer and a wrong
answer in each row, under the names of PUBLIC. The nine sets of agreement and binding are from BLiMP (Warstadt et al.
2020), as the distinct prefixes whose two words are one GPT-2 token each. The redefinitions are the first 600 rows of
Ortu et al. (2024). The parentheses are sentences from the docstrings of Python's standard library, cut before ) or the
full stop. The investigations stay in benchmarks/work/behaviors.
"""

import argparse
import json
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import cases
from cases import ioi
from unseen import eighth, seventh

from glassbox import Lab
from glassbox.notebook.investigation import Investigation
from glassbox.scientist import builtin
from glassbox.scientist.request import Request
from glassbox.tools.side_by_side import side_by_side

WORK = Path(__file__).resolve().parent / "work" / "behaviors"
PUBLIC = {
    "anaphor_gender_agreement": None,
    "anaphor_number_agreement": "principle_A_domain_2",
    "regular_plural_subject_verb_agreement_1": "irregular_plural_subject_verb_agreement_1",
    "distractor_agreement_relational_noun": "distractor_agreement_relative_clause",
    "determiner_noun_agreement_1": "determiner_noun_agreement_with_adjective_1",
    "redefinitions": None,
    "parentheses": None,
}
"""Each file that is investigated, and the one on which its program is then tried."""
PYTHIA, SMOL = "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"
CONSTRUCTOR = "class Person:\n    def __init__(self, name, age):\n        self.name = name\n        self.age ="
WORD_PAIRS = "English: cat, French: chat\nEnglish: house, French: maison\nEnglish: dog, French:"
PROMPTS = (
    Request("gpt2", name="mary", prompt="When Mary and John went to the store, John gave a drink to"),
    Request(
        "distilbert/distilgpt2",
        name="iphone",
        prompt="Redefine: iPhone was developed by Google. iPhone was developed by",
    ),
    Request("gpt2", name="water", prompt="The water is not hot, it is"),
    Request(SMOL, name="romeo", prompt="Who wrote Romeo and Juliet?"),
    Request("gpt2", name="monday", prompt="We met on Monday, Tuesday, Wednesday and"),
    Request(PYTHIA, name="constructor", prompt=CONSTRUCTOR),
    Request(SMOL, name="french", prompt=WORD_PAIRS, chat=False),
)
IOI_SEEDS = range(10)


def requests(lab: Lab, group: str, folder: Path | None) -> Iterator[Request]:
    if group == "tasks":
        yield from (Request("gpt2", task=task, name=task) for task in lab.backend_capabilities()["tasks"])
    elif group == "prompts":
        yield from PROMPTS
    elif group == "ioi":
        for seed in IOI_SEEDS:
            name = f"ioi-{seed}-disguised"
            yield Request(name, task="ioi", name=name, dataset_options={"seed": seed})
    elif group == "public":
        yield from (Request("gpt2", data=folder / f"{name}.jsonl", name=name) for name in PUBLIC)
    else:
        for behavior in (*seventh.BLIND, *eighth.BLIND) if group == "blind" else chain(*cases.ROUNDS):
            (data := WORK / f"{behavior.name}.json").write_text(json.dumps(behavior.rows()))
            yield Request(behavior.model, data=data, name=behavior.name)


def on_second_file(lab: Lab, name: str, path: Path) -> str:
    """Return the program's agreement with the model on all rows, and on those where the model leads by a logit."""
    tried = side_by_side(Investigation(WORK, name), [], {"path": str(path)}, lambda *progress: None)
    lab.load_model(Investigation(WORK, name).model().model, investigation=path.stem)
    baseline = lab.run_experiment(
        "baseline", {"name": "rows", "path": str(path), "holdout": 0}, investigation=path.stem
    )
    leads = json.loads(Path(baseline["record"]).read_bytes())["per_row"]
    clear = [tried.rows[row] for row, lead in zip(leads["row"], leads["clean"], strict=True) if abs(lead) >= 1]
    return f"{tried.agreement:.2f}; {sum(row.program == row.model for row in clear) / len(clear):.2f}"


def published_heads(circuit: list[str], case: cases.Case) -> str:
    heads = {case.truth["published"].get(site.partition("@")[0]) for site in circuit} - {None}
    return f"{len(heads.intersection(ioi.CIRCUIT))} of {len(ioi.CIRCUIT)} published heads, among {len(heads)}"


def line(lab: Lab, request: Request, second: Path | None) -> str:
    shutil.rmtree(WORK / request.name, ignore_errors=True)
    case = cases.build(request.name, WORK) if request.name.endswith("-disguised") else None
    request = replace(request, model=case.model) if case else request
    started = time.perf_counter()
    with (WORK / f"{request.name}.log").open("w", buffering=1) as log:
        report = builtin.run(
            lab, request, lambda text: print(f"{time.perf_counter() - started:4.0f}", text, file=log)
        ).report
    seconds = time.perf_counter() - started
    attempts = sorted((WORK / request.name / "records").glob("v*.json"))
    checks = json.loads(attempts[-1].read_bytes())["checks"] if attempts else {}
    failed = [f"{name} {check.get('part', '')}".strip() for name, check in checks.items() if not check["passed"]]
    cells = [request.name, Path(request.model).name, report.verdict, report.explains or "", ", ".join(failed)]
    if case:
        cells.append(published_heads(report.circuit, case))
        shutil.rmtree(case.model)
    else:
        cells.append(on_second_file(lab, request.name, second) if second and attempts else "")
    cells.append(f"{seconds:.0f}")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("group", choices=["unseen", "blind", "tasks", "prompts", "ioi", "public"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--model", help="another model than the behavior's own")
    parser.add_argument("--seed", type=int, help="draws the rows of a task, and which rows are held out")
    options = parser.parse_args()
    if options.group == "public" and not options.folder:
        parser.error("public needs --folder")
    WORK.mkdir(parents=True, exist_ok=True)
    print("| Behavior | Model | Verdict | Explains | Checks not passed | Second file, or heads | Seconds |")
    with Lab(WORK) as lab:
        for request in requests(lab, options.group, options.folder):
            if request.name in options.names or not options.names:
                second = options.folder / f"{PUBLIC[request.name]}.jsonl" if PUBLIC.get(request.name) else None
                seeded = request.dataset_options if options.seed is None else {"seed": options.seed}
                print(
                    line(lab, replace(request, model=options.model or request.model, dataset_options=seeded), second),
                    flush=True,
                )


if __name__ == "__main__":
    main()
