"""The attribute names that transformers' model families use for their parts. To add a family, extend these lists.

Only names are listed. Where the norms stand, and whether a block is parallel, is observed in a forward pass.
"""

BLOCKS = ("layers", "h", "blocks")
FINAL_NORM = ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f")
ROTARY = ("rotary_emb", "query_positions")

ATTENTION = ("self_attn", "attn", "attention", "self_attention")
RECURRENT = ("linear_attn",)
INNER_ATTENTION = ("attention",)
"""GPT-Neo wraps its attention once more."""
ATTENTION_OUT = ("o_proj", "c_proj", "dense", "out_proj")

MLP = ("mlp", "block_sparse_moe", "feed_forward")
MLP_OUT = ("down_proj", "c_proj", "dense_4h_to_h", "fc_out", "fc2")
INLINE_MLP = ("fc1", "activation_fn", "fc2")
"""OPT's block holds its MLP's parts itself."""
BESIDE_MLP = ("experts", "per_layer_projection")
"""Gemma 4's block may have such parts after attention. They count as part of its MLP."""

WRITE_MULTIPLIER = ("residual_multiplier",)
CARRY = ("layer_scalar",)
"""Attributes by which a block scales the whole residual stream."""

LOGIT_MULTIPLIER = ("logit_scale",)
LOGIT_DIVISOR = ("logits_scaling",)
LOGIT_CAP = ("final_logit_softcapping",)
LOCAL_ATTENTION = ("attention_chunk_size", "window_size")
"""These settings limit attention without telling the attention function. Only the model's own mask is right then."""
