"""Right answers from plain transformers: hand-written hooks, one prompt at a time, and no code of glassbox's.

A run records these, each `[pos, d]`, and `change` may map any of them to a function that alters it:

    resid{l}   z{l} (the heads side by side)   attn{l}   neurons{l}   mlp{l}   pattern{l} (`[head, query, key]`)

`shift` adds to one reader's own view of the stream: `mlp{l}.in`, or `{l}.{h}.q`, `.k` or `.v`.
"""

import sys
from contextlib import ExitStack
from unittest.mock import patch

import torch
import transformers

LLAMA = {
    "blocks": "model.layers",
    "final": "model.norm",
    "attention": "self_attn",
    "out": "self_attn.o_proj",
    "attn_write": "self_attn.o_proj",
    "down": "mlp.down_proj",
    "mlp_write": "mlp",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
}
POST_NORM = {"attn_write": "post_attention_layernorm", "mlp_write": "post_feedforward_layernorm"}
LINEAR_ATTENTION = {"out": "linear_attn.out_proj", "attn_write": "linear_attn.out_proj"}
LAYOUTS = {
    "gpt2": LLAMA
    | {"blocks": "transformer.h", "final": "transformer.ln_f", "attention": "attn", "out": "attn.c_proj"}
    | {"attn_write": "attn.c_proj", "down": "mlp.c_proj", "attn_norm": "ln_1", "mlp_norm": "ln_2"},
    "gpt_neox": LLAMA
    | {"blocks": "gpt_neox.layers", "final": "gpt_neox.final_layer_norm", "attention": "attention"}
    | {"out": "attention.dense", "attn_write": "attention.dense", "down": "mlp.dense_4h_to_h"},
    "bloom": LLAMA
    | {"blocks": "transformer.h", "final": "transformer.ln_f", "attention": None, "out": "self_attention.dense"}
    | {"attn_write": "self_attention.dense", "down": "mlp.dense_4h_to_h", "mlp_write": "mlp.dense_4h_to_h"},
    "gemma2": LLAMA | POST_NORM | {"mlp_norm": "pre_feedforward_layernorm"},
    "gemma3_text": LLAMA | POST_NORM | {"mlp_norm": "pre_feedforward_layernorm"},
    "olmo2": LLAMA | POST_NORM | {"attn_norm": None, "mlp_norm": None},
    "mixtral": LLAMA | {"down": None},
}


class Oracle:
    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", dtype=torch.float32
        )
        self.model.eval().requires_grad_(False)
        self.config = self.model.config.get_text_config()
        self.layout = LAYOUTS.get(self.config.model_type, LLAMA)
        self.blocks = self.model.get_submodule(self.layout["blocks"])
        self._unedited = {}
        self.depth = len(self.blocks)
        self.multiplier = getattr(self.config, "residual_multiplier", 1.0)

    def is_linear(self, layer):
        return hasattr(self.blocks[layer], "linear_attn")

    def has_patterns(self, layer):
        return bool(self.layout["attention"]) and not self.is_linear(layer)

    def heads(self, layer):
        return self.config.linear_num_value_heads if self.is_linear(layer) else self.config.num_attention_heads

    def part(self, layer, role):
        name = (self.layout | LINEAR_ATTENTION if self.is_linear(layer) else self.layout)[role]
        return name and self.blocks[layer].get_submodule(name)

    def run(self, ids, change=None, shift=None):
        """The logits `[pos, vocabulary]`, and the activations."""
        if change or shift:
            return self._run(ids, change or {}, shift or {})
        if tuple(ids) not in self._unedited:
            self._unedited[tuple(ids)] = self._run(ids, {}, {})
        return self._unedited[tuple(ids)]

    def _run(self, ids, change, shift):
        seen = {}

        def visit(name, value, scale=1.0):
            seen[name] = change.get(name, lambda x: x)(value.reshape(len(ids), -1) * scale)
            return (seen[name] / scale).reshape(value.shape)

        with ExitStack() as hooks:

            def before(module, name):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, a: (visit(name, a[0]), *a[1:])))

            def after(module, name):
                hooks.enter_context(module.register_forward_hook(lambda _, __, out: visit(name, out, self.multiplier)))

            for layer, block in enumerate(self.blocks):
                before(block, f"resid{layer}")
                before(self.part(layer, "out"), f"z{layer}")
                after(self.part(layer, "attn_write"), f"attn{layer}")
                after(self.part(layer, "mlp_write"), f"mlp{layer}")
                if self.layout["down"]:
                    before(self.part(layer, "down"), f"neurons{layer}")
                if (delta := shift.get(f"mlp{layer}.in")) is not None:
                    reader = self.part(layer, "mlp_norm") or block.mlp
                    hooks.enter_context(reader.register_forward_pre_hook(lambda _, a, d=delta: (a[0] + d,)))
            before(self.model.get_submodule(self.layout["final"]), f"resid{self.depth}")
            if self.layout["attention"]:
                self._hook_attention(hooks, seen, change, shift)
            logits = self.model(torch.tensor([list(ids)]), use_cache=False).logits[0]
        return logits, seen

    def _hook_attention(self, hooks, seen, change, shift):
        """A head with a shifted input gets the family's own eager attention, run again on the shifted projections."""
        family = sys.modules[type(self.blocks[0]).__module__]
        eager, calls, trial = family.eager_attention_forward, {}, []
        layers = {self.part(n, "attention"): n for n in range(self.depth) if self.has_patterns(n)}

        def projected(module, stream):
            args, kwargs = calls[module]
            norm = self.part(layers[module], "attn_norm")
            normed = (norm(stream) if norm else stream)[None]
            trial.append({})
            try:
                module.forward(normed, *args[1:], **{k: v for k, v in kwargs.items() if k != "hidden_states"})
            except StopIteration:
                return trial.pop()

        def attention(module, q, k, v, *args, **kwargs):
            if trial:
                trial[-1].update(q=q, k=k, v=v)
                raise StopIteration
            layer = layers[module]
            output, pattern = eager(module, q, k, v, *args, **kwargs)
            seen[f"pattern{layer}"], output = pattern[0], output.clone()
            if f"pattern{layer}" in change:
                values = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
                output = (change[f"pattern{layer}"](pattern[0].clone()) @ values).transpose(1, 2).contiguous()
            for head in range(self.heads(layer)):
                own = {"q": q, "k": k, "v": v}
                for kind in own:
                    if (delta := shift.get(f"{layer}.{head}.{kind}")) is not None:
                        own[kind] = projected(module, seen[f"resid{layer}"] + delta)[kind]
                        output[:, :, head] = eager(module, *own.values(), *args, **kwargs)[0][:, :, head]
            return output, pattern

        for module in layers:
            hook = module.register_forward_pre_hook(lambda m, a, k: calls.update({m: (a, k)}), with_kwargs=True)
            hooks.enter_context(hook)
        hooks.enter_context(patch.object(family, "eager_attention_forward", attention))

    def locate(self, site, width):
        """A site's activation, its positions and its columns. `width` gives an activation's number of columns."""
        stem, _, at = site.partition("@")
        positions = slice(None) if not at else -1 if at == "end" else int(at)
        if stem[0].isdigit():
            layer, head = map(int, stem.split("."))
            size = width(f"z{layer}") // self.heads(layer)
            return f"z{layer}", (positions, slice(head * size, (head + 1) * size))
        if "." in stem:
            layer, neuron = stem[3:].split(".")
            return f"neurons{layer}", (positions, slice(int(neuron), int(neuron) + 1))
        return stem, (positions, slice(None))

    def replacing(self, sites, source):
        """The `change` that gives these sites their values in the activations `source`."""
        places = [self.locate(site, lambda name: source[name].shape[-1]) for site in sites]

        def replace(name, value):
            value = value.clone()
            for index in (index for own, index in places if own == name):
                value[index] = source[name][index]
            return value

        return {name: lambda value, name=name: replace(name, value) for name, _ in places}

    def write(self, sender, seen):
        """What a head, an MLP or the embedding adds to the stream. Behind a norm, a head's part keeps its scale."""
        if not sender[0].isdigit():
            return seen["resid0" if sender == "embed" else sender]
        name, index = self.locate(sender, lambda name: seen[name].shape[-1])
        layer, alone = int(name[1:]), torch.zeros_like(seen[name])
        alone[index] = seen[name][index]
        out, post = self.part(layer, "out"), self.part(layer, "attn_write")
        share = out(alone) - out(0 * alone)
        if post is not out:
            gain = post.weight + ("gemma" in self.config.model_type)
            share = share * gain * torch.rsqrt(out(seen[name]).square().mean(-1, True) + self.config.rms_norm_eps)
        return share * self.multiplier

    def kl_with_attention(self, ids, head, pattern):
        """The KL from the model's next token, when one head attends by a pattern `[query, key]`."""
        layer, number = map(int, head.split("."))
        change = {f"pattern{layer}": lambda own: own.index_copy(0, torch.tensor(number), pattern[None])}
        own, changed = (self.run(ids, each)[0][-1].log_softmax(-1) for each in (None, change))
        return (own.exp() * (own - changed)).sum().item()

    def unembed(self, stream):
        logits = self.model.get_output_embeddings()(self.model.get_submodule(self.layout["final"])(stream))
        logits, cap = logits / getattr(self.config, "logits_scaling", 1), self.cap
        return torch.tanh(logits / cap) * cap if cap else logits

    @property
    def cap(self):
        return getattr(self.config, "final_logit_softcapping", None)

    def logit_diff(self, ids, row, change=None, shift=None):
        logits = self.run(ids, change, shift)[0][-1]
        return logits[row["answer"]] - logits[row["wrong"]]

    def logprob(self, prompt, continuation):
        logprobs = self.run([*prompt, *continuation])[0].log_softmax(-1)
        return sum(logprobs[len(prompt) - 1 + step, token].item() for step, token in enumerate(continuation))
