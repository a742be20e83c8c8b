"""One model on another backend, beside full-precision weights that compute the same function."""

import bitsandbytes
import torch
import transformers

from support import gguf_writer, zoo

AS_IN_LLAMA_CPP = {
    "hybrid": {"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    "gemma2": {"query_pre_attn_scalar": 12},
    "gemma3": {"query_pre_attn_scalar": 12},
    "neox-parallel": {"hidden_act": "gelu_new"},
    "neox-sequential": {"hidden_act": "gelu_new"},
}
"""llama.cpp fixes these settings."""


def gguf(family, folder, kind="F32", parts=1):
    """The file, and the checkpoint's folder."""
    changes = AS_IN_LLAMA_CPP.get(family, {})
    tokenizer = zoo.tokenizer(adds_bos=family == "llama") if family in ("gpt2", "llama") else None
    twin = zoo.save(family, folder / "twin", **changes)
    return gguf_writer.write(zoo.build(family, **changes), tokenizer, folder / f"{family}.gguf", kind, parts), twin


def four_bit(family, folder):
    """The checkpoint's folder, and one whose matrices have been through NF4 and back."""
    source = zoo.save(
        family,
        folder / "source",
        hidden_size=64,
        **({"n_inner": 64} if family == "gpt2" else {"intermediate_size": 64, "head_dim": 16}),
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for name, module in model.named_modules():
        is_transposed = type(module).__name__ == "Conv1D"
        if (is_transposed or isinstance(module, torch.nn.Linear)) and name != "lm_head":
            weight = module.weight.data.T if is_transposed else module.weight.data
            packed, state = bitsandbytes.functional.quantize_4bit(weight.contiguous(), quant_type="nf4")
            weight.copy_(bitsandbytes.functional.dequantize_4bit(packed, state))
    model.save_pretrained(folder / "twin")
    return source, folder / "twin"
