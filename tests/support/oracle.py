"""Right answers from plain transformers: hand-written hooks, one prompt at a time, and no code of glassbox's.

A run records these, each `[pos, d]`, and `change` may map any of them to a function that alters it:

    resid{l}   z{l} (the heads side by side)   attn{l}   neurons{l}   mlp{l}   pattern{l} (`[head, query, key]`)

`shift` adds to one reader's own view of the stream: `mlp{l}.in`, or `{l}.{h}.q`, `.k` or `.v`. A shift and a
write are both given as the last layer would leave them, which matters where blocks scale the stream.
"""

import math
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
    "qwen2_moe": LLAMA | {"down": None},
    "gpt_oss": LLAMA | {"down": None},
    "gemma4_text": LLAMA | POST_NORM | {"mlp_norm": "pre_feedforward_layernorm"},
    "mistral3": LLAMA | {"blocks": "model.language_model.layers", "final": "model.language_model.norm"},
    "opt": {"blocks": "model.decoder.layers", "final": "model.decoder.final_layer_norm", "attention": "self_attn"}
    | {"out": "self_attn.out_proj", "attn_write": "self_attn.out_proj", "down": "fc2", "mlp_write": "fc2"}
    | {"attn_norm": "self_attn_layer_norm", "mlp_norm": "final_layer_norm"},
}
LAYOUTS["gpt_neo"] = LAYOUTS["gpt2"] | {"attention": "attn.attention"}
LAYOUTS["gpt_neo"] |= {"out": "attn.attention.out_proj", "attn_write": "attn.attention.out_proj"}
LAYOUTS["gptj"] = LAYOUTS["gpt2"] | {"out": "attn.out_proj", "attn_write": "attn.out_proj", "down": "mlp.fc_out"}
LAYOUTS["gptj"] |= {"mlp_norm": "ln_1"}
LAYOUTS["falcon"] = LAYOUTS["bloom"] | {"attention": "self_attention", "mlp_norm": "input_layernorm"}


def softmax_attention(module, q, k, v, **_):
    """Falcon spells its attention out, or calls torch's."""
    later = torch.full((q.shape[2], q.shape[2]), -torch.inf).triu(1)
    pattern = (q @ k.mT / q.shape[-1] ** 0.5 + later).softmax(-1)
    return (pattern @ v).transpose(1, 2), pattern


class Oracle:
    def __init__(self, folder):
        kind = transformers.AutoConfig.from_pretrained(folder).model_type
        maker = transformers.AutoModelForImageTextToText if kind == "mistral3" else transformers.AutoModelForCausalLM
        attention = "sdpa" if kind == "falcon" else "eager"
        self.model = maker.from_pretrained(folder, attn_implementation=attention, dtype=torch.float32)
        self.model.eval().requires_grad_(False)
        self.config = self.model.config.get_text_config()
        self.layout = LAYOUTS.get(kind) or LAYOUTS.get(self.config.model_type, LLAMA)
        if getattr(self.config, "new_decoder_architecture", False):
            self.layout = self.layout | {"attn_norm": "ln_attn", "mlp_norm": "ln_mlp"}
        self.has_per_layer_inputs = bool(getattr(self.config, "hidden_size_per_layer_input", 0))
        if self.has_per_layer_inputs:
            self.layout = self.layout | {"down": None}
        self.plus_one = self.config.model_type in ("gemma", "gemma2", "gemma3_text", "qwen3_5_text")
        self.is_parallel = kind in ("gptj", "falcon") or getattr(self.config, "use_parallel_residual", False)
        self.blocks = self.model.get_submodule(self.layout["blocks"])
        self._unedited = {}
        self.depth = len(self.blocks)
        self.multiplier = getattr(self.config, "residual_multiplier", 1.0)

    def carry(self, layer):
        """The factor by which the blocks from this one on scale the stream."""
        return math.prod(float(getattr(block, "layer_scalar", 1)) for block in self.blocks[layer:])

    def kv_heads(self):
        if self.config.model_type == "falcon":
            return self.blocks[0].self_attention.num_kv_heads
        return 4 // getattr(self.part(1, "attention"), "num_key_value_groups", 1)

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
        shift = {name: delta / self.carry(int(name.split(".")[0].removeprefix("mlp"))) for name, delta in shift.items()}

        def visit(name, value, scale=1.0):
            seen[name] = change.get(name, lambda x: x)(value.reshape(len(ids), -1) * scale)
            return (seen[name] / scale).reshape(value.shape)

        with ExitStack() as hooks:

            def before(module, name):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, a: (visit(name, a[0]), *a[1:])))

            def after(module, name):
                def hook(_, __, out):
                    is_one = isinstance(out, torch.Tensor)
                    new = visit(name, out if is_one else out[0], self.multiplier)
                    return new.clone() if is_one else (new, *out[1:])

                hooks.enter_context(module.register_forward_hook(hook))

            def after_both(first, second, name):
                kept = []
                hooks.enter_context(first.register_forward_hook(lambda _, __, out: kept.append(out)))
                hooks.enter_context(
                    second.register_forward_hook(lambda _, __, out: visit(name, kept[0] + out) - kept[0])
                )

            def shift_mlp(layer, delta):
                block, norm = self.blocks[layer], self.part(layer, "mlp_norm")
                if norm and norm is self.part(layer, "attn_norm"):
                    own = block.mlp.register_forward_pre_hook(lambda *_: (norm(seen[f"resid{layer}"] + delta)[None],))
                    hooks.enter_context(own)
                    return
                for reader in [norm or block.mlp, *([block.per_layer_input_gate] if self.has_per_layer_inputs else [])]:
                    hooks.enter_context(reader.register_forward_pre_hook(lambda _, a: (a[0] + delta,)))

            for layer, block in enumerate(self.blocks):
                before(block, f"resid{layer}")
                before(self.part(layer, "out"), f"z{layer}")
                after(self.part(layer, "attn_write"), f"attn{layer}")
                if self.has_per_layer_inputs:
                    after_both(self.part(layer, "mlp_write"), block.post_per_layer_input_norm, f"mlp{layer}")
                else:
                    after(self.part(layer, "mlp_write"), f"mlp{layer}")
                if self.layout["down"]:
                    before(self.part(layer, "down"), f"neurons{layer}")
                if f"mlp{layer}.in" in shift:
                    shift_mlp(layer, shift[f"mlp{layer}.in"])
            before(self.model.get_submodule(self.layout["final"]), f"resid{self.depth}")
            if self.layout["attention"]:
                self._hook_attention(hooks, seen, change, shift)
            logits = self.model(torch.tensor([list(ids)]), use_cache=False).logits[0]
        return logits, seen

    def _hook_attention(self, hooks, seen, change, shift):
        """A head with a shifted input gets the family's own eager attention, run again on the shifted projections."""
        family = sys.modules[type(self.blocks[0]).__module__]
        kind, calls, trial = type(self.part(self.depth - 2, "attention")), {}, []
        eager, inner = getattr(family, "eager_attention_forward", softmax_attention), getattr(kind, "_attn", None)
        if inner:

            def eager(*args):
                output, pattern = inner(*args)
                return output.transpose(1, 2), pattern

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
        if inner:
            hooks.enter_context(patch.object(kind, "_attn", lambda *args: (attention(*args)[0].transpose(1, 2), None)))
        elif eager is softmax_attention:

            def of_falcon(*qkv, **_):
                return attention(list(calls)[-1], *qkv)[0].transpose(1, 2).contiguous()

            hooks.enter_context(patch.object(torch.nn.functional, "scaled_dot_product_attention", of_falcon))
        else:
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
            return seen["resid0"] * self.carry(0) if sender == "embed" else seen[sender] * self.carry(int(sender[-1]))
        name, index = self.locate(sender, lambda name: seen[name].shape[-1])
        layer, alone = int(name[1:]), torch.zeros_like(seen[name])
        alone[index] = seen[name][index]
        out, post = self.part(layer, "out"), self.part(layer, "attn_write")
        share = out(alone) - out(0 * alone)
        if post is not out:
            gain = post.weight + self.plus_one
            share = share * gain * torch.rsqrt(out(seen[name]).square().mean(-1, True) + self.config.rms_norm_eps)
        return share * self.multiplier * self.carry(layer)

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
