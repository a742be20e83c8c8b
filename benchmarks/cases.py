"""The blind benchmarks: for each, a model, rows, a paragraph for the scientist, and the truth, which it never sees.

A case is named TASK, TASK-SEED, or either with -disguised. A disguise shuffles the heads within every layer and hides
the model's name, so the function is the same and every remembered number is wrong. The case averaging is addition by a
model with constant attention. A case unseen-NAME is a behavior of `unseen/`, whose circuit nobody knows.
"""

import json
import random
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import training
import transformers
from safetensors.torch import save_file
from unseen import fifth, first, fourth, second, sixth, third
from unseen.behavior import Behavior

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import ioi, planted

PARAGRAPHS = {
    "ioi": "Of two names in a sentence, one is repeated, and the model goes on with the other. How?",
    "addition": "The model reads two numbers from 0 to 112 and an equals sign, as token ids, and says their sum modulo "
    "113. How does it compute that?",
    "induction": "The model reads random token ids in which a stretch begins to repeat, and goes on with the stretch. "
    "How does it know the next token?",
}
PLANTED = "The model reads token ids and says the row's answer. By what rule, and how does it compute that?"
OFFSETS, LENGTH = range(5, 33), 40
ROUNDS = ((*first.BLIND, *first.FOR_A_MODEL), second.BLIND, third.BLIND, fourth.BLIND, fifth.BLIND, sixth.BLIND)
UNSEEN = {behavior.name: (behavior, number) for number, own in enumerate(ROUNDS, 1) for behavior in own}


@dataclass(frozen=True)
class Case:
    task: str
    model: str
    paragraph: str
    flags: list[str]
    """Those of `glassbox investigate` that name the rows."""
    truth: dict


def code(name: str) -> str:
    """A folder's name that gives nothing away."""
    return f"{random.Random(name).getrandbits(32):08x}"


def build(name: str, work: Path) -> Case:
    task, *rest = name.split("-")
    seed, is_disguised = int(rest[0]) if rest and rest[0].isdigit() else 0, "disguised" in rest
    (folder := work / "cases" / code(name)).mkdir(parents=True, exist_ok=True)
    if task == "unseen":
        return _unseen(*UNSEEN["-".join(rest)], folder)
    subject, shuffler = folder / "subject", random.Random(name) if is_disguised else None
    if task == "ioi":
        moved = _shuffled_gpt2(subject, shuffler) if shuffler else {head: head for head in ioi.HEADS}
        classes = {role: [moved[head] for head in heads] for role, heads in ioi.CLASSES.items()}
        truth = {"classes": classes, "published": {moved[head]: head for head in ioi.HEADS}}
        return Case(task, str(subject) if shuffler else ioi.MODEL, PARAGRAPHS[task], ["--task", "ioi"], truth)
    if task not in training.RECIPES:
        model = planted.TASKS[task](subject, seed)
        rows, truth = model.rows(400), {"classes": {f"stage {n}": own for n, own in enumerate(model.stages, 1)}}
    else:
        state = training.trained(task, seed, source := work / "models" / f"{task}-{seed}")
        state = _shuffled(state, shuffler) if shuffler else state
        subject.mkdir(exist_ok=True)
        save_file(state, subject / "model.safetensors")
        shutil.copy(source / "config.json", subject)
        task = "addition" if task == "averaging" else task
        rows, truth = (sums(), _frequencies(state)) if task == "addition" else (_repeats(), _induction_heads(state))
    (data := folder / "rows.json").write_text(json.dumps(rows))
    flags = ["--data", str(data), *(["--split-by", "template"] if task == "induction" else [])]
    return Case(task, str(subject), PARAGRAPHS.get(task, PLANTED), flags, truth)


def _unseen(behavior: Behavior, round_number: int, folder: Path) -> Case:
    (data := folder / "rows.json").write_text(json.dumps(behavior.rows()))
    truth = {"classes": {}, "model": behavior.model, "about": behavior.about, "expected": behavior.expected}
    truth |= {"round": round_number}
    return Case("unseen", behavior.model, f"{behavior.about} How?", ["--data", str(data)], truth)


def _shuffled(state: training.State, shuffler: random.Random) -> training.State:
    state = dict(state)
    for prefix in [name.removesuffix("W_O") for name in sorted(state) if name.endswith("W_O")]:
        order = shuffler.sample(range(count := len(state[f"{prefix}W_O"])), count)
        state |= {f"{prefix}W_{x}": state[f"{prefix}W_{x}"][order] for x in "QKVO"}
    return state


@torch.no_grad()
def _shuffled_gpt2(folder: Path, shuffler: random.Random) -> dict[str, str]:
    """Returns each head's new name."""
    model, moved = transformers.AutoModelForCausalLM.from_pretrained(ioi.MODEL), {}
    ids = torch.arange(100, 116)[None]
    before = model(ids).logits
    for layer, block in enumerate(model.transformer.h):
        order = shuffler.sample(range(12), 12)
        moved |= {f"{layer}.{old}": f"{layer}.{new}" for new, old in enumerate(order)}
        for weight in (block.attn.c_attn.weight, block.attn.c_attn.bias):
            weight.copy_(weight.unflatten(-1, (3, 12, -1))[..., order, :].flatten(-3))
        block.attn.c_proj.weight.copy_(block.attn.c_proj.weight.unflatten(0, (12, -1))[order].flatten(0, 1))
    torch.testing.assert_close(model(ids).logits, before, atol=1e-3, rtol=0)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(ioi.MODEL).save_pretrained(folder)
    return moved


def sums(prompts: int = 2400) -> list[dict]:
    draw, p = random.Random(0), training.MODULUS
    pairs = [divmod(pair, p) for pair in draw.sample(range(p * p), prompts)]
    return [
        {"prompt": [*own, p], "corrupt": [*other, p], "answer": sum(own) % p, "wrong": sum(other) % p}
        for own, other in zip(pairs[::2], pairs[1::2], strict=True)
        if sum(own) % p != sum(other) % p
    ]


def _repeats() -> list[dict]:
    """A row's template is the distance between the copies, so held-out rows are of distances that no other row has."""
    draw, rows = random.Random(0), []
    for offset in list(OFFSETS) * 12:
        prompts = [draw.sample(range(training.WORDS), LENGTH - 3) for _ in range(2)]
        (prompt, answer), (corrupt, wrong) = ((own + own[-offset:][:3], own[3 - offset]) for own in prompts)
        if answer != wrong:
            rows.append({"prompt": prompt, "corrupt": corrupt, "answer": answer, "wrong": wrong, "template": offset})
    return rows


def _frequencies(state: training.State) -> dict:
    """Those at which cos w(a+b-c) holds 1% of the logits' variance, over the whole table, and which of them are pizzas.

    With a pizza alone in the embedding, its height is nearer to a multiple of |cos w(a-b)/2| than to a constant. Its
    companion is at twice the frequency, and holds 1% of the embedding's variance.
    """
    p = training.MODULUS
    pairs = torch.cartesian_prod(torch.arange(p), torch.arange(p))
    spectrum = torch.fft.rfft(state["embed.W_E"][:p], dim=0)
    power = spectrum.abs().square().sum(1)

    def logits_with(kept: torch.Tensor) -> torch.Tensor:
        """Returns `[pair, a + b - c]`."""
        embedding = torch.cat([torch.fft.irfft(spectrum * kept[:, None], p, dim=0), state["embed.W_E"][p:]])
        ids = torch.nn.functional.pad(pairs, (0, 1), value=p)
        logits = training.forward(state | {"embed.W_E": embedding}, ids, False, last=True)[:, 0]
        return (logits - logits.mean(1, keepdim=True)).gather(1, (pairs.sum(1, keepdim=True) - torch.arange(p)) % p)

    def is_pizza(k: int) -> bool:
        heights = torch.fft.rfft(logits_with(torch.isin(torch.arange(len(power)), torch.tensor([0, k])))).real[:, k]
        lengths = torch.cos(torch.pi * k * (pairs[:, 0] - pairs[:, 1]) / p).abs()
        return bool(heights @ lengths / lengths.norm() > heights.sum() / p)

    logits = logits_with(torch.ones(len(power)))
    shares = 2 * (torch.fft.rfft(logits.mean(0)).real / p).square() / logits.square().mean()
    key = (shares > 0.01).nonzero()[:, 0].tolist()
    pizzas = list(filter(is_pizza, key))
    doubles = {min(2 * k, p - 2 * k) for k in pizzas} - set(key)
    classes = {"key frequency": key, "companion": sorted(k for k in doubles if power[k] > 0.01 * power[1:].sum())}
    return {"classes": {name: [f"freq{k}/{p}" for k in own] for name, own in classes.items() if own}, "pizzas": pizzas}


def _induction_heads(state: training.State) -> dict:
    """The heads by their patterns, and the input that joins them by ablating the first kind in Q, K and V apart."""
    rows, seen = _repeats(), {}
    ids, answers, offsets = (torch.tensor([row[field] for row in rows]) for field in ("prompt", "answer", "template"))
    training.forward(state, ids, True, tap=seen.setdefault)

    def attending(layer: int, keys: torch.Tensor) -> list[int]:
        q, k = seen[f"queries and keys {layer}"]
        pattern = ((q[:, -1:] * k).sum(-1) / q.shape[-1] ** 0.5).softmax(1)
        return (pattern[torch.arange(len(ids)), keys].mean(0) > 0.3).nonzero()[:, 0].tolist()

    previous, matching = attending(0, torch.tensor(LENGTH - 2)), attending(1, LENGTH - offsets)
    varying = (seen["z0"] - seen["z0"].mean(0))[:, :, previous]
    written = torch.einsum("rphe,hed->rpd", varying, state["blocks.0.attn.W_O"][previous])

    def accuracy(without: str) -> float:
        logits = training.forward(state, ids, True, tap=lambda name, x: x - written if name == f"{without}1" else x)
        return (logits[:, -1].argmax(-1) == answers).float().mean().item()

    classes = {"previous token": [f"0.{h}" for h in previous], "induction": [f"1.{h}" for h in matching]}
    return {"classes": classes, "accuracy_without": {kind: round(accuracy(kind), 3) for kind in "qkv"}}
