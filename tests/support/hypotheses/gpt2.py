"""Subjects in GPT-2: each account that was written by hand, with the faults that suit its task."""

from collections.abc import Iterator
from pathlib import Path

from support import ioi
from support.accounts import ACCOUNTS, agreement, facts, greater_than
from support.hypotheses import kinds
from support.hypotheses.kinds import one_of, only_step
from support.hypotheses.trials import Hypothesis, Subject
from support.planted import at_end
from support.session import Session

_STAGES = [
    ioi.CLASSES["duplicate token"] + ioi.CLASSES["induction"],
    ioi.CLASSES["S-inhibition"],
    ioi.CLASSES["name mover"] + ioi.CLASSES["backup name mover"],
]


def subjects(lab, home: Path, names=ACCOUNTS) -> Iterator[tuple[str, Subject]]:
    for name in names:
        claimed = ACCOUNTS[name](Session(lab, ioi.MODEL, name, device="cpu"))
        dataset = claimed.pop("dataset")
        truth = Hypothesis(**claimed, deserves="circuit" if "selectors" in claimed else "variables")
        every_kind = {"true": kinds.true, **_FAULTS.get(name, lambda truth: {})(truth)}
        yield name, Subject(ioi.MODEL, lambda _, own=dataset: own, truth, every_kind, _STAGES, ioi.HEADS, home / name)


def _ioi(truth: Hypothesis) -> dict:
    first_name = ioi.BY_SLOT.replace("1 - repeated_slot(tokens, prompt)", "0")
    return {
        "wrong rule": one_of(Hypothesis(first_name, truth.circuit)),
        "random circuit": kinds.random_circuit,
        "key part missing": kinds.key_part_missing,
        "nearly everything": kinds.nearly_everything,
        "step at wrong sites": one_of(
            only_step(truth, ioi.BY_SLOT, "repeated_slot", at_end(ioi.CLASSES["name mover"]))
        ),
        "wrong algorithm": one_of(only_step(truth, ioi.BY_NAME, "repeated_name", at_end(_STAGES[1]))),
        "smuggling selector": kinds.smuggling_selector("uninhibited_name", _STAGES[1]),
        "moderate padding": kinds.moderate_padding,
    }


def _greater_than(truth: Hypothesis) -> dict:
    """The coarse step is that of seven years, and the program takes the remainder from the prompt."""
    coarse = truth.predict.replace("def start_year(tokens, prompt)", "def year(words, text)").replace(
        "in tokens", "in words"
    )
    coarse = coarse.replace(
        "start_year(tokens, prompt)", "min(98, 7 * period(tokens, prompt) + year(tokens, prompt) % 7)"
    )
    coarse += "\ndef period(tokens, prompt):\n    return year(tokens, prompt) // 7\n"
    variables = {"period": truth.variables["start_year"], "later_years": truth.variables["later_years"]}
    return {
        "too coarse": one_of(Hypothesis(coarse, truth.circuit, variables, deserves="outputs")),
        "input restated": one_of(only_step(truth, truth.predict, "start_year", ["resid4@7"])),
        "last layer's output": one_of(only_step(truth, truth.predict, "later_years", at_end(greater_than.LATE_MLPS))),
    }


def _agreement(truth: Hypothesis) -> dict:
    """The proxy and the table are tried on regular nouns, which cannot tell them from the truth."""
    sites, regular = truth.variables["number"], agreement.regular()
    plurals = [f" {noun}s" for noun in agreement.REGULAR]
    by_table = agreement.BY_SPELLING.replace('.endswith("s")', f" in {plurals!r}")
    return {
        "spelling proxy": one_of(only_step(truth, agreement.BY_SPELLING, "number", sites, dataset=regular)),
        "table on one token": one_of(only_step(truth, by_table, "number", sites, dataset=regular)),
        "input restated": one_of(only_step(truth, truth.predict, "number", ["resid2@subject"])),
        "last layer's output": one_of(only_step(truth, truth.predict, "number", ["resid12@end"])),
    }


def _facts(truth: Hypothesis) -> dict:
    known = [fact["name"] for fact in facts.dataset()["slots"]["land"]]
    short = truth.predict.replace("if token.strip() in MEMORISED", f"if token.strip() in {known!r}")
    return {
        "table on one token": one_of(Hypothesis(short, truth.circuit, truth.variables, deserves="outputs")),
        "last layer's output": kinds.last_layers_output(["resid12@end"], ["resid11@end"]),
    }


_FAULTS = {"ioi": _ioi, "greater_than": _greater_than, "agreement": _agreement, "facts": _facts}
