"""DAS in pyvene, of one direction of one token's residual stream, for a variable that has two values.

It follows pyvene's own tutorial of DAS, with batches as large as glassbox's. Only the last position is unembedded.
"""

import random

import pyvene
import torch
import transformers
from torch import Tensor

BATCH = 16
LEARNING_RATES = (0.1, 0.02, 0.005)
MAX_STEPS = 96
CHECK_EVERY = 4


class Pairs:
    """Each base has one source with the other value, and one with its own."""

    def __init__(self, rows: list[dict]) -> None:
        draw, self.items = random.Random(0), []
        for base in rows:
            for changes in (True, False):
                sources = [row for row in rows if row is not base and (row["value"] != base["value"]) == changes]
                sides = (base["wrong"], base["answer"]) if changes else (base["answer"], base["wrong"])
                self.items.append((base["prompt"], draw.choice(sources)["prompt"], sides, changes))

    def shuffled(self) -> "Pairs":
        shuffled, sources = Pairs([]), [source for _, source, *_ in self.items]
        random.Random(0).shuffle(sources)
        shuffled.items = [(base, source, *rest) for (base, _, *rest), source in zip(self.items, sources, strict=True)]
        return shuffled


class Pyvene:
    def __init__(self, model: str, layer: int, position: int) -> None:
        self.model = transformers.AutoModelForCausalLM.from_pretrained(model).eval().requires_grad_(False)
        self.layer, self.position = layer, position

    def fresh(self) -> pyvene.IntervenableModel:
        torch.manual_seed(0)
        site = {"layer": self.layer, "component": "block_input", "low_rank_dimension": 1}
        config = pyvene.IntervenableConfig([site], pyvene.LowRankRotatedSpaceIntervention)
        return pyvene.IntervenableModel(config, self.model)

    def leads(self, patched: pyvene.IntervenableModel, items: list) -> Tensor:
        """The expected answer's logit less the other's. Prompts are padded on the left, so all end at one position."""
        bases, sources, sides, _ = zip(*items, strict=True)
        size = max(map(len, bases + sources))

        def inputs(prompts: tuple) -> dict:
            mask = torch.tensor([[0] * (size - len(prompt)) + [1] * len(prompt) for prompt in prompts])
            ids = torch.tensor([[0] * (size - len(prompt)) + prompt for prompt in prompts])
            return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(0)}

        with self.model.lm_head.register_forward_pre_hook(lambda _, given: (given[0][:, -1:],)):
            _, output = patched(inputs(bases), [inputs(sources)], {"sources->base": size + self.position})
        expected, other = output.logits[:, -1].gather(1, torch.tensor(sides)).T
        return expected - other

    @torch.no_grad()
    def accuracy(self, patched: pyvene.IntervenableModel, pairs: Pairs) -> float:
        """The worse of the two kinds of pair, as in glassbox."""
        follows = (self.leads(patched, pairs.items) > 0).float()
        changes = torch.tensor([item[-1] for item in pairs.items])
        return min(follows[changes].mean().item(), follows[~changes].mean().item())

    def with_direction(self, direction: Tensor) -> pyvene.IntervenableModel:
        patched = self.fresh()
        (intervention,) = patched.interventions.values()
        intervention.rotate_layer.weight = direction.reshape(-1, 1).clone()
        return patched

    def training(self, pairs: Pairs, rate: float):
        """Yield the model after every few steps."""
        patched, draw = self.fresh(), random.Random(0)
        optimizer = torch.optim.Adam(patched.get_trainable_parameters(), lr=rate)
        for step in range(1, MAX_STEPS + 1):
            with torch.enable_grad():
                torch.nn.functional.softplus(-self.leads(patched, draw.sample(pairs.items, BATCH))).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % CHECK_EVERY == 0:
                yield step, patched
