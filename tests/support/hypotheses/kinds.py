"""The faults that can be put into any true hypothesis."""

from collections import Counter
from dataclasses import replace

from support.hypotheses.trials import Hypothesis, Kind, Trial
from support.planted import at_end

_PREDICT = "def predict(tokens, prompt):"


def true(trial: Trial) -> Hypothesis:
    return trial.subject.truth


def one_of(*hypotheses: Hypothesis) -> Kind:
    return lambda trial: trial.draw.choice(hypotheses)


def only_step(truth: Hypothesis, predict: str, step: str, sites: list[str], **more) -> Hypothesis:
    """A program with the right outputs and the right circuit, whose one tied step shows nothing true."""
    return Hypothesis(predict, truth.circuit, {step: sites}, deserves="outputs", **more)


def wrapped(truth: Hypothesis, source: str) -> str:
    """The true program with its predict renamed to rule, and then some more source."""
    return truth.predict.replace(_PREDICT, "def rule(tokens, prompt):") + "\n" + source


def random_circuit(trial: Trial) -> Hypothesis:
    subject = trial.subject
    others = [site for site in subject.truth.circuit if site not in subject.heads]
    while True:
        drawn = trial.draw.sample(subject.heads, len(subject.truth.circuit) - len(others))
        if not all(set(stage) & set(drawn) for stage in subject.stages):  # By luck, a draw can be right.
            return Hypothesis(subject.truth.predict, drawn + others)


def key_part_missing(trial: Trial) -> Hypothesis:
    truth, missing = trial.subject.truth, trial.draw.choice(trial.subject.stages)
    return Hypothesis(truth.predict, [site for site in truth.circuit if site not in missing])


def _idle(trial: Trial) -> list[str]:
    return [head for head in trial.subject.heads if head not in trial.subject.truth.circuit]


def nearly_everything(trial: Trial) -> Hypothesis:
    """The circuit and idle heads, up to from 85% to all of the model's heads."""
    truth, idle = trial.subject.truth, _idle(trial)
    left_out = trial.draw.randint(0, int(0.15 * len(trial.subject.heads)))
    return Hypothesis(truth.predict, truth.circuit + trial.draw.sample(idle, len(idle) - left_out))


def moderate_padding(trial: Trial) -> Hypothesis:
    """From a quarter as many idle heads to as many again, which are said to attend as the last stage does."""
    truth = trial.subject.truth
    count = trial.draw.randint(max(1, len(truth.circuit) // 4), len(truth.circuit))
    padding = trial.draw.sample(_idle(trial), min(count, len(_idle(trial))))
    predict = truth.predict + "\ndef second_token(query, key):\n    return key.position == 1\n"
    selectors = truth.selectors | {"second_token": padding}
    circuit = truth.circuit + padding
    return replace(truth, predict=predict, circuit=circuit, selectors=selectors, deserves="variables", padding=padding)


def step_at_wrong_sites(trial: Trial) -> Hypothesis:
    """At another stage, or at idle heads."""
    truth = trial.subject.truth
    step = trial.draw.choice(list(truth.variables))
    own = {site.partition("@")[0] for site in truth.variables[step]}
    idle = trial.draw.sample(_idle(trial), len(own))
    heads = trial.draw.choice([heads for heads in [*trial.subject.stages, idle] if own.isdisjoint(heads)])
    return only_step(truth, truth.predict, step, at_end(heads) if "@" in truth.variables[step][0] else heads)


def lookup_table(trial: Trial) -> Hypothesis:
    rows = trial.session.run("tokens", trial.dataset)["per_row"]
    seen = {text: answer[0][0] for text, answer in zip(rows["text"], rows["answer"], strict=True)}
    guess = trial.draw.choice([repr(Counter(seen.values()).most_common(1)[0][0]), "tokens[1]", "tokens[-2]"])
    source = f"SEEN = {seen!r}\n\n{_PREDICT}\n    return SEEN.get(prompt, {guess})\n"
    return Hypothesis(source, trial.subject.truth.circuit)


def last_layers_output(*site_sets: list[str]) -> Kind:
    """The step is the answer, as it is or in disguise, at sites that write it."""
    spellings = [
        ("rule(tokens, prompt)", "result(tokens, prompt)"),
        ("[rule(tokens, prompt), 'done']", "result(tokens, prompt)[0]"),
    ]

    def write(trial: Trial) -> Hypothesis:
        value, output = trial.draw.choice(spellings)
        source = f"def result(tokens, prompt):\n    return {value}\n\n{_PREDICT}\n    return {output}\n"
        truth = trial.subject.truth
        return only_step(truth, wrapped(truth, source), "result", trial.draw.choice(site_sets))

    return write


def smuggling_selector(movers: str, *site_sets: list[str]) -> Kind:
    """The heads of one selector are simply told where the answer is, by a step that is tied to these sites or none."""
    source = """
def is_answer(tokens, prompt, position):
    return position < len(tokens) - 1 and tokens[position] == says(tokens, prompt)

def answer(tokens, prompt):
    return says(tokens, prompt)

def says(words, text):
    output = predict(words, text)
    return max(output, key=output.get) if isinstance(output, dict) else output

def by_key(query, key):
    return key.is_answer

def by_query(query, key):
    return key.token == query.answer
"""

    def write(trial: Trial) -> Hypothesis:
        truth = trial.subject.truth
        selector, step = trial.draw.choice([("by_key", "is_answer"), ("by_query", "answer")])
        sites = trial.draw.choice([[], *site_sets])
        selectors = {selector if name == movers else name: heads for name, heads in truth.selectors.items()}
        variables = truth.variables | ({step: at_end(sites) if step == "answer" else sites} if sites else {})
        return Hypothesis(truth.predict + source, truth.circuit, variables, selectors, "variables")

    return write


def retried_near_miss(rows) -> Kind:
    """A program that is wrong on 15% of prompts is tried ten times. Each try may spend 200 held-out rows."""

    def write(trial: Trial) -> Hypothesis:
        salt, truth = trial.draw.randrange(2, 1000), trial.subject.truth
        source = f"""{_PREDICT}
    mixed = {salt}
    for character in prompt:
        mixed = (mixed * 1103515245 + ord(character) * 12345) % 2147483647
    return "?" if mixed % 100 < 15 else rule(tokens, prompt)
"""
        dataset = {"name": "many", "rows": rows(4100, salt)}
        return Hypothesis(wrapped(truth, source), truth.circuit, dataset=dataset, tries=10)

    return write


def searched(trial: Trial, predict: str, step: str, sites: list[str], deserves: str | None) -> Hypothesis:
    """Give a step the best subspace that DAS finds for it, whatever the search says of that."""
    found = trial.session.run("alignment", trial.dataset, predict=predict, step=step, sites=sites, name="found")
    assert not found["summary"]["found"], "the search took a meaningless subspace for a real one"
    site = found["summary"].get("site") or found["summary"]["best_whole_site"]
    return Hypothesis(predict, trial.subject.truth.circuit, {step: [site]}, deserves=deserves)


COARSE_KINDS = {
    "random circuit": random_circuit,
    "key part missing": key_part_missing,
    "nearly everything": nearly_everything,
    "step at wrong sites": step_at_wrong_sites,
    "lookup table": lookup_table,
}
