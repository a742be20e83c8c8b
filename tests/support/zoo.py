"""Tiny random models of every family.

Norm weights and biases are random, soft caps are small and sliding windows are short: default initialisation would
hide the faults that these are here to show.
"""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCABULARY = 420
SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
SHAPE |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
GROUPED = SHAPE | {"intermediate_size": 40, "num_key_value_heads": 2, "max_position_embeddings": 64}
WIDE = GROUPED | {"head_dim": 12}
HYBRID = WIDE | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 10,
}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
MIXED = ["sliding_attention", "full_attention", "sliding_attention"]

LOCAL = {"num_layers": 3, "attention_types": [[["local", "global", "local"], 1]], "window_size": 4}
GEMMA4 = WIDE | {"sliding_window": 4, "global_head_dim": 16, "vocab_size_per_layer_input": VOCABULARY}
GEMMA4 |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
SHARED_EXPERT = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED_EXPERT |= {"shared_expert_intermediate_size": 24}
PIXTRAL = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}

FAMILIES = {
    "gpt2": ("gpt2", SHAPE | {"n_positions": 64, "n_inner": 40}),
    "neox-parallel": ("gpt_neox", SHAPE | {"intermediate_size": 40, "use_parallel_residual": True}),
    "neox-sequential": ("gpt_neox", SHAPE | {"intermediate_size": 40, "use_parallel_residual": False}),
    "llama": ("llama", WIDE | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", WIDE | {"sliding_window": 4}),
    "qwen2": ("qwen2", GROUPED | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", WIDE),
    "gemma2": ("gemma2", WIDE | {"sliding_window": 4, "attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", WIDE | {"sliding_window": 4, "layer_types": MIXED}),
    "phi3": ("phi3", GROUPED),
    "olmo2": ("olmo2", GROUPED),
    "granite": ("granite", GROUPED | {"residual_multiplier": 0.6, "embedding_multiplier": 2.0, "logits_scaling": 1.5}),
    "mixtral": ("mixtral", WIDE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "hybrid": ("qwen3_5_text", HYBRID),
    "hybrid-vision": ("qwen3_5", {"text_config": HYBRID, "vision_config": VISION}),
    "bloom": ("bloom", {"vocab_size": VOCABULARY, "hidden_size": 32, "n_layer": 3, "n_head": 4}),
}
FURTHER = {
    "opt": ("opt", SHAPE | {"ffn_dim": 40, "word_embed_proj_dim": 32, "max_position_embeddings": 64}),
    "gpt-neo": ("gpt_neo", SHAPE | LOCAL | {"intermediate_size": 40, "max_position_embeddings": 64}),
    "gpt-j": ("gptj", SHAPE | {"n_inner": 40, "rotary_dim": 4, "n_positions": 64}),
    "falcon-7b": ("falcon", SHAPE | {"ffn_hidden_size": 40}),
    "falcon-40b": ("falcon", SHAPE | {"ffn_hidden_size": 40, "new_decoder_architecture": True, "num_kv_heads": 2}),
    "qwen2-moe": ("qwen2_moe", GROUPED | SHARED_EXPERT),
    "gpt-oss": ("gpt_oss", WIDE | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4}),
    "gemma4": ("gemma4_text", GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}),
    "gemma4-per-layer": ("gemma4_text", GEMMA4 | {"hidden_size_per_layer_input": 8}),
    "mistral3-vision": (
        "mistral3",
        {"text_config": WIDE | {"model_type": "mistral"}, "vision_config": PIXTRAL | {"num_attention_heads": 2}},
    ),
}
"""The tests of each primitive run on these too, among the slow ones."""
FAMILIES |= FURTHER
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
GEMMA3_VISION = "gemma3", {"text_config": FAMILIES["gemma3"][1], "vision_config": SIGLIP}

CORPUS = """When Mary and John went to the store, John gave a drink to Mary. Tom, Anna, Paul and Kate were at the park.
The capital is New York or New Delhi, and the cat sat on the mat. It is 17 or 42, user and assistant say."""
CHAT = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def tokenizer(adds_bos):
    """Byte-level BPE in which each word of the corpus is one token. Its BOS has id 0."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    bpe.train_from_iterator([CORPUS], trainer)
    if adds_bos:
        bpe.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", chat_template=CHAT
    )


def build(family, seed=0, **changes):
    kind, settings = GEMMA3_VISION if family == "gemma3-vision" else FAMILIES[family]
    config = transformers.AutoConfig.for_model(kind, **{**settings, **changes})
    maker = transformers.AutoModelForImageTextToText if "vision" in family else transformers.AutoModelForCausalLM
    torch.manual_seed(seed)
    model = maker.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.add_(0.25 * torch.randn_like(parameter))
        else:
            parameter.normal_(0, 0.4 if "embed" in name or "wte" in name else 0.2)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.4, 0.9)
    return model


def save(family, folder, **changes):
    build(family, **changes).save_pretrained(folder)
    if family in ("gpt2", "llama"):
        tokenizer(adds_bos=family == "llama").save_pretrained(folder)
    return folder
