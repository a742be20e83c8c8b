"""Finds the direction that decides whether a model goes on in English or in French, in any GGUF file.

    python run.py --extra gguf python demos/language.py FILE.gguf [NAME]

Every prompt ends with a comma, so its last token says nothing of its language. The metric is log p(" et") - log
p(" and") on French prompts, and the reverse on English ones: steering that works makes it fall.
"""

import itertools
import json
import random
import sys
from pathlib import Path

from glassbox import Lab

SUBJECTS = {
    "My brother": "Mon frère",
    "Our neighbour": "Notre voisin",
    "The doctor": "Le médecin",
    "My mother": "Ma mère",
    "This child": "Cet enfant",
    "The teacher": "Le professeur",
    "Your sister": "Votre sœur",
    "The old man": "Le vieil homme",
    "My father": "Mon père",
    "That woman": "Cette femme",
    "The driver": "Le chauffeur",
    "His daughter": "Sa fille",
}
DEEDS = {
    "wants to leave": "veut partir",
    "likes the sea": "aime la mer",
    "works a lot": "travaille beaucoup",
    "knows the town": "connaît la ville",
    "is very hungry": "a très faim",
    "reads the letter": "lit la lettre",
    "looks for the key": "cherche la clé",
    "has a big house": "a une grande maison",
    "speaks slowly": "parle lentement",
    "waits for the train": "attend le train",
    "would like to come": "voudrait venir",
    "opens the door": "ouvre la porte",
}
NEXT = {"English": " and", "French": " et"}
WORDS = {
    "English": [" the ", " and ", " is ", " he ", " she ", " to ", " but ", " of ", " I "],
    "French": [" le ", " la ", " et ", " il ", " elle ", " mais ", " est ", " de ", " qui ", " je "],
}
STRENGTHS, HELD = [0.2, 0.35, 0.5], 0.9
PROGRAM = f"""\
def language(tokens, prompt):
    return "French" if prompt.split()[0] in {sorted({each.split()[0] for each in SUBJECTS.values()})} else "English"


def predict(tokens, prompt):
    return {NEXT}[language(tokens, prompt)]
"""


def dataset(name: str, half: slice, count: int, holdout: int) -> dict:
    """Sentences in both languages, each with its translation as the corrupt prompt. The halves share no phrase."""
    phrases = itertools.product(list(SUBJECTS)[half], list(DEEDS)[half])
    rows = []
    for subject, deed in random.Random(0).sample(list(phrases), count):
        texts = {"English": f"{subject} {deed},", "French": f"{SUBJECTS[subject]} {DEEDS[deed]},"}
        rows += [
            {"prompt": texts[own], "corrupt": texts[other], "answer": NEXT[own], "wrong": NEXT[other], "label": own}
            for own, other in itertools.permutations(texts)
        ]
    return {"name": name, "rows": rows, "holdout": holdout, "candidates": True}


def main(model: str, name: str = "language") -> None:
    lab = Lab()
    question = "Which direction decides the language that the model goes on in?"
    depth = lab.load_model(model, backend="local-gguf", question=question, investigation=name)["layers"]
    working = dataset("working", slice(0, None, 2), 24, holdout=0)

    def run(primitive: str, rows: dict, **params: object) -> dict:
        print(f"Running {primitive}", file=sys.stderr)
        return json.loads(Path(lab.run_experiment(primitive, rows, params, investigation=name)["record"]).read_bytes())

    def find(text: str, record: dict) -> None:
        text = text.replace("{.", f"{{{record['id']}.")
        print(lab.notebook_append(text, kind="finding", investigation=name)["text"])

    def steer(rows: dict, language: str, sites: list[str], strengths: list[float], **more: object) -> dict:
        signed = [strength if language == "English" else -strength for strength in strengths]
        return run("steering", rows, direction="french", label=language, sites=sites, strengths=signed, **more)

    find("The model prefers the prompt's own language on {.summary.prefers:%} of rows.", run("baseline", working))
    find(
        "A probe reads the language at the last token with accuracy {.effects[resid1]} after one layer, and at best "
        "{.summary.best}; from that token's embedding, {.summary.embedding}; and with shuffled labels, "
        "{.summary.shuffled}.",
        run("probe", working, sites="resid", target="label"),
    )
    saved = run("direction", working, name="french", positive="French", negative="English")

    # Chosen on the working rows: the weakest strength that turns both languages, where it most beats the control.
    layers = sorted({max(1, round(depth * sixth / 6)) for sixth in range(1, 6)})
    sites = [f"resid{layer}" for layer in layers if f"resid{layer}" in saved["vectors"]]
    english, french = (steer(working, own, sites, STRENGTHS, each=True, generate=0) for own in NEXT)

    def merit(choice: tuple[str, float]) -> tuple[float, float]:
        site, strength = choice
        sides = (english, f"{site} {strength:+g}"), (french, f"{site} {-strength:+g}")
        turns = all(each["summary"]["before"] + each["effects"][key] < 0 for each, key in sides)
        return turns / strength, min(each["effects"][f"control {key}"] - each["effects"][key] for each, key in sides)

    site, strength = max(itertools.product(sites, STRENGTHS), key=merit)

    # Until the last token holds the language, later layers fetch it again from the other tokens.
    moved = run("activation_patching", working, sites=[f"resid{layer}@end" for layer in range(depth + 1)])
    holder = next(name for name, share in moved["effects"].items() if share >= HELD)
    find(f"The last token's residual stream restores {{.effects[{holder}]}} of the choice at {holder}.", moved)
    circuit, unseen = [holder.replace("@", ":french@")], dataset("held_out", slice(1, None, 2), 36, holdout=1)
    options = {"variables": {"language": circuit}, "ablation": "resample", "investigation": name}
    verdict = lab.verify_hypothesis(unseen, PROGRAM, circuit, **options)
    failed = [check for check, outcome in verdict["checks"].items() if not outcome["passed"]]
    print(f"{circuit[0]}, on held-out rows: {verdict['verdict']}; failed: {failed or 'none'}")

    unseen = dataset("held_out_steering", slice(1, None, 2), 16, holdout=0)
    for own, other in itertools.permutations(NEXT):
        key = f"{strength if own == 'English' else -strength:+g}"
        steered = steer(unseen, own, [site], [strength], generate=10, examples=3, match=WORDS[other])
        find(
            f"On held-out {own} prompts, steering at {site} moves the logit difference from {{.summary.before}} by "
            f"{{.effects[{key}]}}, and the control by {{.effects[control {key}]}}. The text holds a common {other} "
            f"word on {{.summary.matching[before].value:%}} of rows before, {{.summary.matching[{key}].value:%}} "
            f"steered and {{.summary.matching[control {key}].value:%}} under the control. The damage on neutral text "
            f"is {{.summary.damage[{key}]}} nats a token.",
            steered,
        )
        for row in range(len(steered["examples"])):
            texts = (f"{{.examples[{row}].text[{each}]}}" for each in ("before", key, f"control {key}"))
            find(
                f'"{{.examples[{row}].prompt}}" goes on: ' + '"{}"; steered: "{}"; control: "{}"'.format(*texts),
                steered,
            )
    print(lab.write_report(investigation=name)["report"])


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else sys.exit(__doc__)
