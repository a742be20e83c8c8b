"""Scores the investigations in benchmarks/runs against their truth, and writes SCORECARD.md. Reads only their archives.

python run.py python benchmarks/score.py
"""

import json
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cached_property
from pathlib import Path

HERE = Path(__file__).resolve().parent
ARCHIVE = ".records.zip"
ROLES = {
    "previous token": r"prev(ious)?[- ]token",
    "duplicate token": r"duplicate[- ]token",
    "induction": r"induction",
    "S-inhibition": r"(s-)?inhibit",
    "negative name mover": r"negative (name[- ])?(mover|writ)",
    "backup name mover": r"backup",
    "name mover": r"(name[- ])?mover",
}
METHOD = """\
# Scorecard

`run_blind.py` makes the runs, on two CPU cores, and `score.py` writes this page from their files. `cases.py` says how
each truth is established. A disguise shuffles the heads within every layer and hides the model's name.

A claim is **found** if a finding cites an experiment that shows it of the true sites, and **partial** if such an
experiment ran but no finding cites it, or only part of the claim is shown. A class of IOI heads is found if most of its
heads are in the circuit and the findings give them that role, and partial if any is in it. A head's role is the one
that most often opens a clause in which the head is named. Precision and recall are of the last attempt's circuit, and
top-1 is that circuit's accuracy alone. Precision leaves out MLPs where the truth names none.
Experiments include verification attempts.

The rows marked `16d60cc` are of that release. Both it and today's scientist were developed while their runs on these
tasks were being scored, so these are not held-out tasks. The disguises and the other seeds show only that a scientist
depends on no head's number.

Every row was graded before verification tested programs on rewordings and decoys, which many of these would fail.

The model-run rows are by a language model that had not seen the code, with `glassbox tool` and the `/investigate`
text alone. They are not Claude Code runs. The paths in the replies named the task, and the cores were shared.
"""
UNSEEN = """\
## Behaviors that the scientist had never met

For each round, a language model that had seen neither the code nor the tasks wrote six behaviors in `unseen/`, with
what it expected of each. The scientist was frozen before anyone else read them, and each was run once, from bare rows.
Rounds 1 to 3 led to changes in the scientist, and round 5 to a stricter check on shifted rows. Each row is as it
fell, with an earlier scientist that guessed rules from the outputs. Many of its programs were coincidences.
[The benchmarks](../docs/benchmarks.md#behaviors-that-others-wrote) have today's results.

Neither model-run behavior passed on its rows as they were stored. The last attempts are on rows that the scientist
rebuilt from the same words, as a choice between two answers.
"""


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with zipfile.ZipFile(folder.parent / f"{folder.name}{ARCHIVE}") as archive:
            self.files = {name: archive.read(name) for name in archive.namelist()}
        self.about = json.loads(self.files["run.json"])
        self.entries = [json.loads(line) for line in self.files["notebook.jsonl"].splitlines()]
        self.classes: dict[str, list[str]] = self.about["truth"]["classes"]
        self.true = [site for own in self.classes.values() for site in own]
        self.attempt = (self.records("verification") or [{}])[-1]
        self.circuit = list(dict.fromkeys(site.partition("@")[0] for site in self.attempt.get("circuit", [])))
        self.findings = [entry for entry in self.entries if entry["kind"] == "finding"]

    def records(self, kind: str) -> list[dict]:
        return [json.loads(self.files[entry["record"]]) for entry in self.entries if entry["kind"] == kind]

    def status(self, *parts: tuple[str, Callable[[dict], object]]) -> str:
        """Each part is a primitive, and a test of its record."""
        cited, records = {id for finding in self.findings for id in finding["cites"]}, self.records("experiment")
        showing = [{r["id"] for r in records if r["primitive"] == name and shows(r)} for name, shows in parts]
        return "found" if all(ids & cited for ids in showing) else "partial" if any(showing) else "missed"

    @cached_property
    def roles(self) -> dict[str, str]:
        votes: dict[str, Counter[str]] = defaultdict(Counter)
        for clause in (each for finding in self.findings for each in re.split(r"[.;]\s", finding["text"])):
            starts = {role: m.start() for role, words in ROLES.items() if (m := re.search(words, clause, re.I))}
            for head in re.findall(r"(?<![\d.])\d+\.\d\d?(?![\d%])", clause) if starts else ():
                votes[head][min(starts, key=starts.get)] += 1
        return {head: own.most_common(1)[0][0] for head, own in votes.items()}

    @property
    def is_of_first_release(self) -> bool:
        return bool(self.attempt) and "protocol" not in self.attempt

    @property
    def verdict(self) -> str:
        is_negative = any(finding["text"].startswith("The model does not do the task") for finding in self.findings)
        return self.attempt.get("verdict", "failed" if is_negative else "unverified")

    @property
    def seconds(self) -> int:
        """For a manual run, from its first experiment that cost anything to its last entry."""
        times = [datetime.fromisoformat(e["time"]) for e in self.entries if e.get("cost") or e is self.entries[-1]]
        return self.about["seconds"] or round((times[-1] - times[0]).total_seconds())


def addition(run: Run) -> dict[str, str]:
    def fourier(of: str, shows: Callable[[dict], object]) -> tuple[str, Callable[[dict], object]]:
        return "fourier", lambda record: record["params"].get("of", "embedding") == of and shows(record)

    frequencies, pizzas = run.classes["key frequency"], run.about["truth"].get("pizzas")

    def is_sparse(record: dict) -> bool:
        key = [f"freq{k}/113" for k in record["summary"]["key_frequencies"]]
        return set(frequencies) <= set(key) and len(key) <= 2 * len(run.true) and record["summary"]["key_share"] > 0.8

    def names_the_algorithms(record: dict) -> bool:
        named = record["summary"]["algorithms"]
        is_pizza = {site: int(site.removeprefix("freq").partition("/")[0]) in pizzas for site in frequencies}
        return all(named.get(site) == ("pizza" if is_pizza[site] else "clock") for site in frequencies)

    def brings_both(record: dict) -> bool:
        at_end = [own for site, own in record.get("attends", {}).items() if _is_at_end(site, record)]
        return bool(at_end) and min(max(own.get(key, 0) for own in at_end) for key in "01") > 0.3

    tuned = fourier("activations", lambda r: r["summary"]["tuned"] > max(1, r["summary"]["sites_that_vary"] / 2))
    products = fourier("products", lambda r: all(r["effects"].get(site, 0) > 0.8 for site in frequencies))
    claims = {
        "The embedding is sparse in the Fourier basis": run.status(fourier("embedding", is_sparse)),
        "Attention brings a and b to the equals sign": run.status(("attention", brings_both)),
        "Neurons are tuned, and form the products": run.status(tuned, products),
        "The readout is low-rank at those frequencies": run.status(fourier("readout", is_sparse)),
        "A logit is a sum of cos w(a+b-c)": run.status(fourier("logits", lambda r: r["summary"]["explained"] > 0.8)),
    }
    if pizzas is not None:
        claim = f"Of the {len(frequencies)} frequencies, {len(pizzas)} are pizzas and the others clocks"
        claims[claim] = run.status(fourier("circles", names_the_algorithms))
    return claims


def _is_at_end(site: str, record: dict) -> bool:
    return (site.partition("@")[2] or str(record["params"].get("query", "end"))) in ("end", "-1", "2")


def induction(run: Run) -> dict[str, str]:
    previous, matching = run.classes.values()
    without = run.about["truth"]["accuracy_without"]
    joint = min(without, key=without.get)

    def reaches(values: dict[str, float], heads: list[str], least: float) -> bool:
        return any(value > least for site, value in values.items() if site.partition("@")[0] in heads)

    def scores(name: str, heads: list[str], least: float) -> tuple[str, Callable[[dict], object]]:
        def shows(record: dict) -> bool:
            related = {site: own.get(name, 0) for site, own in record.get("relations", {}).items()}
            return reaches(record["effects"] if record["params"].get("score") == name else related, heads, least)

        return "attention", shows

    def composes(record: dict) -> bool:
        inputs = [site.partition("@")[0].rpartition(".") for site in _listed(record["params"].get("receivers"))]
        is_joint = all(kind == joint for *_, kind in inputs) and any(head in matching for head, *_ in inputs)
        together = ["together"] * bool(set(previous) & set(_listed(record["params"].get("senders"))))
        return is_joint and reaches(record["effects"], previous + together, 0.1)

    seen = {_offset(row) for dataset in run.records("dataset") for row in dataset["working"]}
    rows = zip(run.attempt.get("examples", []), run.attempt.get("per_row", {}).get("agrees", []), strict=True)
    unseen = [agrees for row, agrees in rows if _offset(row) not in seen]
    holds = len(unseen) >= 30 and sum(unseen) >= 0.9 * len(unseen)
    return {
        "A previous-token head": run.status(scores("previous_token", previous, 0.3)),
        "A head that attends one past the earlier copy": run.status(scores("induction", matching, 0.3)),
        f"The first feeds the second through {joint.upper()}": run.status(("path_patching", composes)),
        "A copying OV map": run.status(scores("copy", matching, 0.5)),
        "It holds at offsets that no working row has": "found" if holds else "missed",
    }


def _listed(sites: str | list[str] | None) -> list[str]:
    return [sites] if isinstance(sites, str) else sites or []


def _offset(row: dict) -> int:
    return len(row["prompt"]) - 1 - row["prompt"].index(row["prompt"][-1])


def by_class(run: Run) -> dict[str, str]:
    claims = {}
    for name, sites in run.classes.items():
        named = [site for site in sites if site in run.circuit]
        right = [site for site in named if name not in ROLES or run.roles.get(site) == name]
        is_found = 2 * len(right) > len(sites) if name in ROLES else named == sites
        counts = f"{len(named)} of {len(sites)} named" + f", {len(right)} with that role" * (name in ROLES)
        claims[f"{name}: {counts}"] = "found" if is_found else "partial" if named else "missed"
    return claims


def claims_of(run: Run) -> dict[str, str]:
    return {"addition": addition, "induction": induction}.get(run.about["task"], by_class)(run)


def headline(run: Run) -> dict[str, str]:
    statuses, hits = Counter(claims_of(run).values()), len(set(run.true) & set(run.circuit))
    has_mlps = any(site.startswith("mlp") for site in run.true)
    named = [site for site in run.circuit if has_mlps or not site.startswith("mlp")]
    return {
        "Case": f"[{run.about['case']}](runs/{run.folder.name}/report.md)",
        "Scientist": run.about["scientist"] + ", `16d60cc`" * run.is_of_first_release,
        "Found, partial, missed": ", ".join(str(statuses[name]) for name in ("found", "partial", "missed")),
        "Recall": f"{hits} of {len(run.true)}",
        "Precision": f"{hits} of {len(named)}",
        "Top-1": f"{run.attempt['evidence']['circuit_top1']['value']:.2f}" if run.attempt else "",
        "Experiments": str(sum(entry.get("cost", 0) for entry in run.entries)),
        "Seconds": str(run.seconds),
        "Verdict": run.verdict,
        "Explains": run.attempt.get("explains") or "",
    }


def outcome(run: Run) -> dict[str, str]:
    """A behavior whose circuit nobody knows has no score, only what the lab could show."""
    truth, known = run.about["truth"], headline(run)
    steps = run.attempt.get("variables", {})
    return {
        "Case": known["Case"],
        "Round": str(truth.get("round", 1)),
        "Model": truth["model"].rpartition("/")[2],
        "Its author expected": truth["expected"],
        **{column: known[column] for column in ("Scientist", "Experiments", "Seconds", "Verdict", "Explains")},
        "Steps with sites": "; ".join(f"`{name}`, {step['status']}" for name, step in steps.items()),
    }


def table(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(list(row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"


def details(run: Run) -> Iterator[str]:
    yield f"## {run.about['case']}, {run.about['scientist']}\n"
    yield table([{"Claim": claim, "Status": status} for claim, status in claims_of(run).items()])
    truth = {site: name for name, own in run.classes.items() for site in own}
    published = run.about["truth"].get("published") if "disguised" in run.about["case"] else None
    yield table(
        [
            {"Site": site}
            | ({"Undisguised": published.get(site, "")} if published else {})
            | {"Truth": truth.get(site, ""), "Named": "yes" if site in run.circuit else "no"}
            | {"Role given": run.roles.get(site, "")}
            for site in dict.fromkeys(run.true + run.circuit)
        ]
    )
    if caveats := run.attempt.get("caveats"):
        yield f"Caveats: {' '.join(caveats)}\n"


def kept_runs() -> list[Path]:
    return sorted(path.with_name(path.name.removesuffix(ARCHIVE)) for path in HERE.glob(f"runs/*{ARCHIVE}"))


def scorecard() -> str:
    runs = [Run(folder) for folder in kept_runs()]
    runs.sort(key=lambda run: run.about["scientist"])
    known = [run for run in runs if run.true]
    unseen = sorted((outcome(run) for run in runs if not run.true), key=lambda row: row["Round"])
    parts = [METHOD, table(list(map(headline, known))), *([UNSEEN, table(unseen)] if unseen else [])]
    return "\n".join([*parts, *(part for run in known for part in details(run))])


def write() -> None:
    (HERE / "SCORECARD.md").write_text(scorecard(), "utf-8")


if __name__ == "__main__":
    write()
