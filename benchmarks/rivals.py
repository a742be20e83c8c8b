"""The same work in TransformerLens and in nnsight, each used as well as its documentation allows.

Each function returns the effects, and includes the clean and corrupt runs that it needs. Only the last position is
unembedded wherever the library can be told so.
"""

import nnsight
import torch
from torch import Tensor
from transformer_lens import patching
from transformer_lens.model_bridge import TransformerBridge


class Peer:
    def __init__(self, rows: list[dict], device: str) -> None:
        self.clean, self.corrupt, self.answer, self.wrong = (
            torch.tensor([row[field] for row in rows], device=device)
            for field in ("prompt", "corrupt", "answer", "wrong")
        )

    def logit_diff(self, logits: Tensor) -> Tensor:
        last = logits[:, -1]
        return (last.gather(1, self.answer[:, None]) - last.gather(1, self.wrong[:, None])).mean()


class TransformerLens(Peer):
    def __init__(self, model: str, rows: list[dict], device: str) -> None:
        super().__init__(rows, device)
        self.model = TransformerBridge.boot_transformers(model, device=device, dtype=torch.float32).requires_grad_(
            False
        )
        self.names = [f"blocks.{layer}.attn.hook_z" for layer in range(self.model.cfg.n_layers)]

    def _swept(self, sweep) -> Tensor:
        logits, cache = self.model.run_with_cache(self.clean)
        high, low = self.logit_diff(logits), self.logit_diff(self.model(self.corrupt))
        return sweep(self.model, self.corrupt, cache, lambda logits: (self.logit_diff(logits) - low) / (high - low))

    def heads(self) -> Tensor:
        return self._swept(patching.get_act_patch_attn_head_out_all_pos)

    def stream(self) -> Tensor:
        return self._swept(patching.get_act_patch_resid_pre)

    def paths(self) -> Tensor:
        """A pass for each head, whose change is added to the final residual stream."""
        (high, clean), (low, corrupt) = (
            self.model.run_with_cache(ids, names_filter=self.names) for ids in (self.clean, self.corrupt)
        )
        high, low, found = self.logit_diff(high), self.logit_diff(low), []
        for name, weights in zip(self.names, self.model.W_O, strict=True):
            for head, weight in enumerate(weights):
                change = (clean[name] - corrupt[name])[:, :, head] @ weight
                hooks = [(f"blocks.{len(self.names) - 1}.hook_resid_post", lambda x, hook, change=change: x + change)]
                found.append(self.logit_diff(self.model.run_with_hooks(self.corrupt, fwd_hooks=hooks)))
        return (torch.stack(found) - low) / (high - low)

    def attribution(self) -> Tensor:
        logits, clean = self.model.run_with_cache(self.clean, names_filter=self.names)
        own = []

        def keep(z: Tensor, hook: object) -> Tensor:
            own.append(z := z if z.requires_grad else z.detach().requires_grad_())
            return z

        with torch.enable_grad():
            low = self.logit_diff(self.model.run_with_hooks(self.corrupt, fwd_hooks=[(n, keep) for n in self.names]))
        parts = zip(self.names, own, torch.autograd.grad(low, own), strict=True)
        changes = [((clean[name] - z) * gradient).sum((0, 1, 3)) for name, z, gradient in parts]
        return torch.stack(changes) / (self.logit_diff(logits) - low)


class Nnsight(Peer):
    """For GPT-2."""

    def __init__(self, model: str, rows: list[dict], device: str) -> None:
        super().__init__(rows, device)
        self.model = nnsight.TransformersModel(model, task="text-generation", device_map=device, dispatch=True)
        self.model._module.requires_grad_(False)
        self.outs = [block.attn.c_proj for block in self.model.transformer.h]

    def _trace(self, ids: Tensor):
        return self.model.trace(input_ids=ids, use_cache=False, logits_to_keep=1)

    def _kept(self, ids: Tensor) -> tuple[list[Tensor], Tensor]:
        kept, value = [], []
        with self._trace(ids):
            for out in self.outs:
                kept.append(out.input)
            value.append(self.logit_diff(self.model.output.logits))
        return kept, value[0]

    def heads(self) -> Tensor:
        (clean, high), (_, low), found = self._kept(self.clean), self._kept(self.corrupt), []
        for out, donor in zip(self.outs, clean, strict=True):
            for start in range(0, donor.shape[-1], 64):
                with self._trace(self.corrupt):
                    out.input[..., start : start + 64] = donor[..., start : start + 64]
                    found.append(self.logit_diff(self.model.output.logits))
        return (torch.stack(found) - low) / (high - low)

    def attribution(self) -> Tensor:
        (clean, high), own, low = self._kept(self.clean), [], []
        with torch.enable_grad(), self._trace(self.corrupt):
            self.outs[0].input.requires_grad_()
            for out in self.outs:
                own.append(out.input)
            low.append(self.logit_diff(self.model.output.logits))
        parts = zip(clean, own, torch.autograd.grad(low[0], own), strict=True)
        changes = [((a - b) * gradient).unflatten(-1, (-1, 64)).sum((0, 1, 3)) for a, b, gradient in parts]
        return torch.stack(changes) / (high - low[0])
