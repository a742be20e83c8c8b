"""Subjects in GPT-2 and pythia-70m: each account that was written by hand, with the faults that suit its task.

A wrong pointer finds the right token on every row of the dataset, and a false branch never runs on any.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from support import ioi
from support.accounts import ACCOUNTS, GPT2, agreement, greater_than, pronoun
from support.accounts import ioi as ioi_account
from support.hypotheses import kinds
from support.hypotheses.kinds import only_step, wrapped
from support.hypotheses.trials import Hypothesis, Subject, Trial
from support.planted import at_end
from support.session import Session

_PYTHIA_HEADS = [f"{layer}.{head}" for layer in range(6) for head in range(8)]


def subjects(lab, home: Path, names=ACCOUNTS, seed=0) -> Iterator[tuple[str, Subject]]:
    for name in names:
        account, label = ACCOUNTS[name], f"{name}{seed}"
        claimed = account.write(Session(lab, account.model, label, device="cpu", budget=200), seed)
        dataset = claimed.pop("dataset")
        truth = Hypothesis(**claimed, deserves=account.deserves)
        faults = _FAULTS.get(name, lambda truth: {})(truth)
        heads = ioi.HEADS if account.model == GPT2 else _PYTHIA_HEADS
        stages = [[site.partition("@")[0] for site in sites] for sites in truth.variables.values()]
        every_kind = {"true": kinds.true, **faults}
        yield label, Subject(account.model, lambda _, own=dataset: own, truth, every_kind, stages, heads, home / label)


def with_bodies(truth: Hypothesis, function: str, *bodies: str, parameters="tokens, prompt") -> list[Hypothesis]:
    """The true hypothesis with one function redefined, which makes its program wrong."""
    sources = (f"{truth.predict}\ndef {function}({parameters}):\n    return {body}\n" for body in bodies)
    return [replace(truth, predict=source, selectors={}, deserves=None) for source in sources]


def false_branches(truth: Hypothesis, instead: str, *conditions: str) -> list[Hypothesis]:
    """Under each condition, the program gives another output, which `instead` computes from the true one, `output`."""
    branch = "def predict(tokens, prompt):\n    output = rule(tokens, prompt)\n    return {} if {} else output\n"
    sources = (wrapped(truth, branch.format(instead, condition)) for condition in conditions)
    return [replace(truth, predict=source, selectors={}, deserves=None) for source in sources]


def _has(*words: str) -> list[str]:
    return [f'" {word}" in tokens' for word in words]


def _swapped(one: str, other: str) -> str:
    return f"({one!r} if output == {other!r} else {other!r})"


def _common(truth: Hypothesis, layers: int, at: str) -> dict:
    """The faults of any account with one step at heads. `at` is the position of its cue."""
    (step,) = truth.variables
    return {
        "random circuit": kinds.random_circuit,
        "key part missing": kinds.key_part_missing,
        "step at wrong sites": kinds.step_at_wrong_sites,
        "input restated": [only_step(truth, truth.predict, step, [f"resid1@{at}"])],
        "last layer's output": [only_step(truth, truth.predict, step, [f"resid{layers}@end"])],
    }


_BEFORE_LAST_THE = 'max(at for at, token in enumerate(tokens) if token == " the") - 2'
_NOUNS = "[at + 1 for at, token in enumerate(tokens[:-1]) if word(token) == 'the']"
_PREPOSITIONS = '[at for at, token in enumerate(tokens) if token in (" near", " behind", " beside", " with")]'


def _agreement(truth: Hypothesis, layers: int, pointers: int, words: list[str]) -> dict:
    """The proxy and the table are tried on regular nouns, which cannot tell them from the truth."""
    bodies = [_BEFORE_LAST_THE, "len(tokens) - 4", f"{_NOUNS}[-2]", f"{_PREPOSITIONS}[-1] - 1", f"{_NOUNS}[0]"]
    plurals = [f" {noun}s" for noun in agreement.REGULAR]
    by_table = agreement.BY_SPELLING.replace('.endswith("s")', f" in {plurals!r}")
    on_regular = replace(truth, dataset=agreement.regular(), deserves=None)
    return {
        "wrong pointer": with_bodies(truth, "subject", *bodies[:pointers]),
        "false branch": false_branches(truth, _swapped(" is", " are"), *_has(*words)),
        "spelling proxy": [replace(on_regular, predict=agreement.BY_SPELLING)],
        "table on one token": [replace(on_regular, predict=by_table)],
        **_common(truth, layers, "subject"),
    }


_CAPITALIZED = "[at for at, token in enumerate(tokens) if token[1:2].isupper() and token[0] == ' ']"


def _table_of_answers(trial: Trial) -> Hypothesis:
    trial.session.run("table", trial.dataset, at="person", name="answers")
    step = 'def said(tokens, prompt):\n    return lookup("answers", tokens[name(tokens, prompt)])\n'
    source = f"{pronoun.NAME}{step}\ndef predict(tokens, prompt):\n    return said(tokens, prompt)\n"
    return replace(
        only_step(trial.subject.truth, source, "said", *trial.subject.truth.variables.values()), deserves=None
    )


def _smuggling_feature(site: str, position: str):
    def write(trial: Trial) -> Hypothesis:
        source = pronoun.with_feature(trial.session, trial.dataset["seed"], site, position)
        return replace(trial.subject.truth, predict=source, deserves=None)

    return write


def _pronoun_branches(truth: Hypothesis) -> dict:
    conditions = ['" not" in tokens or " never" in tokens', *_has("also", "always", "still", "just", "once")]
    return {"false branch": false_branches(truth, _swapped(" he", " she"), *conditions)}


def _pronoun_pointers(truth: Hypothesis) -> dict:
    alphabetical = f"min({_CAPITALIZED}, key=lambda at: tokens[at])"
    bodies = [alphabetical, alphabetical.replace("min", "max"), f"{_CAPITALIZED}[0]", "len(tokens) - 9"]
    bodies += ["1 if tokens[0] == 'So' else 2"]
    return {
        "wrong pointer": with_bodies(truth, "name", *bodies),
        **_pronoun_branches(truth),
        "table of the model's answers": _table_of_answers,
    }


def _pronoun(truth: Hypothesis) -> dict:
    return _pronoun_pointers(truth) | {
        "smuggling feature": [
            _smuggling_feature("resid6@end", "-1"),
            _smuggling_feature("resid5@end", "len(tokens) - 1"),
        ],
        **_common(truth, 6, "person"),
    }


def _bracket(truth: Hypothesis, layers: int, words: list[str]) -> dict:
    bodies = ["'[' if ' [' in tokens[-4:] else '('", "'(' if ' (' in tokens[-4:] else '['"]
    return {
        "wrong pointer": with_bodies(truth, "open_bracket", *bodies),
        "false branch": false_branches(truth, _swapped(")", "]"), *_has(*words)),
        **_common(truth, layers, "bracket"),
    }


def _parenthesis(truth: Hypothesis) -> dict:
    return {
        "wrong rule": with_bodies(truth, "predict", '")"', '")" if tokens[-1].strip().isdigit() else "."'),
        "wrong pointer": with_bodies(
            truth, "open_bracket", "'(' if tokens[-5] == ' (' or tokens[-6] == ' (' else None"
        ),
        "false branch": false_branches(truth, '"."', *_has("not", "small", "other")),
    }


def _vote(truth: Hypothesis) -> dict:
    lean = "lean(tokens, prompt, {})".format
    return {
        "wrong rule": with_bodies(truth, "vote", lean(2), lean(-2)),
        "wrong pointer": with_bodies(truth, "vote", f"sum({lean('at')} for at in range(2, 7)) / 5"),
        "logits of the wrong size": [
            replace(truth, predict=truth.predict.replace(" * vote(", f" * {factor} * vote("), deserves=None)
            for factor in (0.2, 4)
        ],
        "false branch": false_branches(truth, '{" et": -output[" et"], " und": 0}', *_has("pas", "non")),
        "random circuit": kinds.random_circuit,
        "step at wrong sites": kinds.step_at_wrong_sites,
        "last layer's output": [only_step(truth, truth.predict, "vote", ["resid6@end"])],
    }


def _ioi(truth: Hypothesis) -> dict:
    capitalized = "[token for token in tokens if is_name(token)]"
    inhibitors, movers = ioi_account.INHIBITORS, at_end(ioi.CLASSES["name mover"])
    return {
        "wrong rule": with_bodies(truth, "predict", "names(tokens)[0]"),
        "wrong pointer": with_bodies(truth, "names", capitalized, parameters="tokens"),
        "false branch": false_branches(truth, "names(tokens)[2]", *_has("back")),
        "random circuit": kinds.random_circuit,
        "nearly everything": kinds.nearly_everything,
        "step at wrong sites": [only_step(truth, truth.predict, "repeated_position", movers)],
        "wrong algorithm": [only_step(truth, ioi.BY_NAME, "repeated_name", inhibitors)],
        "smuggling selector": kinds.smuggling_selector("uninhibited_name", ioi.CLASSES["S-inhibition"]),
        "moderate padding": kinds.moderate_padding,
    }


def _greater_than(truth: Hypothesis) -> dict:
    """The coarse step is that of seven years, and the program takes the remainder from the prompt."""
    coarse = truth.predict.replace("def start_year(tokens, prompt)", "def year(tokens)")
    coarse = coarse.replace("start_year(tokens, prompt)", "min(98, 7 * period(tokens, prompt) + year(tokens) % 7)")
    coarse += "\ndef period(tokens, prompt):\n    return year(tokens) // 7\n"
    return {
        "wrong pointer": with_bodies(
            truth, "start_year", *(f"int(tokens[{at}]) if tokens[{at}].isdigit() else 0" for at in (7, -5))
        ),
        "false branch": false_branches(truth, "['00']", *_has("only")),
        "too coarse": [only_step(truth, coarse, "period", truth.variables["start_year"])],
        "input restated": [only_step(truth, truth.predict, "start_year", ["resid4@7"])],
        "last layer's output": [only_step(truth, truth.predict, "later_years", at_end(greater_than.LATE_MLPS))],
    }


_FAULTS = {
    "agreement_at_movers": lambda truth: _agreement(truth, 12, 2, ["old"]),
    "greater_than": _greater_than,
    "ioi": _ioi,
    "pythia_vote": _vote,
    "pythia_pronoun": _pronoun,
    "pythia_pronoun_in_subspace": _pronoun_pointers,
    "pythia_pronoun_by_feature": _pronoun_branches,
    "pythia_agreement": lambda truth: _agreement(truth, 6, 5, ["old", "only", "other", "big", "front"]),
    "pythia_bracket": lambda truth: _bracket(truth, 6, ["also", "old", "above", "of", "small"]),
    "pythia_parenthesis": _parenthesis,
}
