"""Builds small research models from a state dict in TransformerLens's layout and its configuration.

They may lack norms, MLPs and a tokenizer. The modules go by the names that transformers' families use, so the same
executor runs them.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from pydantic import AliasChoices, BaseModel, Field
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.modeling_outputs import CausalLMOutput

from glassbox.backends.hooked.attention import attend
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.schema import Json, parse


class _SoLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * x.softmax(-1)


_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "gelu_new": partial(nn.GELU, "tanh"),
    "gelu_fast": partial(nn.GELU, "tanh"),
    "silu": nn.SiLU,
    "solu": _SoLU,
    "solu_ln": _SoLU,
}
_UNSUPPORTED = (
    "gated_mlp",
    "num_experts",
    "parallel_attn_mlp",
    "post_embedding_ln",
    "scale_attn_by_inverse_layer_idx",
    "use_local_attn",
    "use_normalization_before_and_after",
    "use_qk_norm",
    "attn_scores_soft_cap",
    "output_logits_soft_cap",
)
"""Settings that would change the model's function. False, None and a negative number all mean off."""
_BUFFERS = (".mask", ".IGNORE")


class Settings(BaseModel):
    """The settings that cannot be inferred from the weights' shapes, with TransformerLens's names and defaults."""

    n_layers: int = Field(ge=1)
    normalization_type: Literal["LN", "LNPre", "RMS", "RMSPre"] | None = Field(
        "LN", validation_alias=AliasChoices("normalization_type", "normalization")
    )
    act_fn: str | None = None
    eps: float = Field(1e-5, validation_alias=AliasChoices("eps", "ln_eps"))
    positional_embedding_type: Literal["standard", "shortformer"] = "standard"
    shortformer_pos: bool = False
    attention_dir: Literal["causal"] = "causal"
    use_attn_scale: bool = True
    attn_scale: float = -1
    final_rms: bool = False


def research_model(config: Json, state: Mapping[str, Tensor]) -> nn.Module:
    asked = [name for name in _UNSUPPORTED if (config.get(name) or 0) > 0]
    if asked:
        raise GlassboxError("unsupported", f"A research model cannot have {listed(asked)}. Use a transformers model.")
    weights = _Weights(state)
    model = _Model(parse(Settings, config, "config.json", "bad_model"), weights)
    if weights.left:
        raise GlassboxError(
            "bad_model", f"config.json has no place for the weights {listed(weights.left, 3)}. Check that it is theirs."
        )
    return model.eval().requires_grad_(False)


class _Weights:
    """Hands out each weight once, so that one left over is noticed."""

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self.left = {name: value for name, value in state.items() if not name.endswith(_BUFFERS)}

    def take(self, name: str) -> Tensor:
        if name not in self.left:
            raise GlassboxError("bad_model", f"The state dict lacks {name}. Check config.json, or use a whole one.")
        return self.left.pop(name).detach()

    def linear(self, matrix: Tensor, bias: str) -> nn.Linear:
        """Make a linear module from a `matrix` that is `[in, out]`."""
        module = nn.Linear(1, 1, bias=bias in self.left, device="meta")
        module.in_features, module.out_features = matrix.shape
        module.weight = nn.Parameter(matrix.T.contiguous())
        if bias in self.left:
            module.bias = nn.Parameter(self.take(bias).flatten())
        return module

    def norm(self, name: str, kind: str | None, width: int, eps: float) -> nn.Module | None:
        if kind is None:
            return None
        learned = not kind.endswith("Pre")
        module = (nn.LayerNorm if kind.startswith("LN") else nn.RMSNorm)(width, eps, learned)
        if learned:
            module.weight = nn.Parameter(self.take(f"{name}.w"))
        if kind == "LN":
            module.bias = nn.Parameter(self.take(f"{name}.b"))
        return module


class _Attention(nn.Module):
    def __init__(self, settings: Settings, weights: _Weights, prefix: str) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (
            weights.linear(weights.take(f"{prefix}.W_{x}").transpose(0, 1).flatten(1), f"{prefix}.b_{x}") for x in "QKV"
        )
        out = weights.take(f"{prefix}.W_O")
        if out.ndim != 3:
            raise GlassboxError(
                "bad_model",
                f"{prefix}.W_O has the shape {list(out.shape)}, which does not tell the heads' side from the residual "
                "stream's. Save it as [n_heads, d_head, d_model]. For [d_model, n_heads * d_head], that is "
                "W_O.T.reshape(n_heads, d_head, d_model).",
            )
        self.o_proj = weights.linear(out.flatten(0, 1), f"{prefix}.b_O")
        self.heads, width, _ = out.shape
        scale = settings.attn_scale if settings.attn_scale > 0 else width**0.5
        self.scaling = 1 / scale if settings.use_attn_scale else 1.0

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None, position_embeddings: Any = 0, **more: Any
    ) -> Tensor:
        placed = hidden_states + position_embeddings
        q, k, v = (
            projected.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for projected in (self.q_proj(placed), self.k_proj(placed), self.v_proj(hidden_states))
        )
        return self.o_proj(attend(self, q, k, v, attention_mask, scaling=self.scaling, **more)[0].flatten(2))


class _Mlp(nn.Module):
    def __init__(self, settings: Settings, weights: _Weights, prefix: str) -> None:
        super().__init__()
        if settings.act_fn not in _ACTIVATIONS:
            raise GlassboxError(
                "bad_model", f"The act_fn {settings.act_fn} is not offered, only {listed(_ACTIVATIONS)}."
            )
        self.up_proj = weights.linear(weights.take(f"{prefix}.W_in"), f"{prefix}.b_in")
        self.act = _ACTIVATIONS[settings.act_fn]()
        self.inner_norm = None
        if settings.act_fn == "solu_ln":
            kind = "LN" if f"{prefix}.ln.w" in weights.left else "LNPre"
            self.inner_norm = weights.norm(f"{prefix}.ln", kind, self.up_proj.out_features, settings.eps)
        self.down_proj = weights.linear(weights.take(f"{prefix}.W_out"), f"{prefix}.b_out")

    def forward(self, hidden_states: Tensor) -> Tensor:
        neurons = self.act(self.up_proj(hidden_states))
        return self.down_proj(self.inner_norm(neurons) if self.inner_norm else neurons)


class _Block(nn.Module):
    def __init__(self, settings: Settings, weights: _Weights, prefix: str, width: int) -> None:
        super().__init__()
        norm = partial(weights.norm, kind=settings.normalization_type, width=width, eps=settings.eps)
        self.ln1 = norm(f"{prefix}.ln1")
        self.attn = _Attention(settings, weights, f"{prefix}.attn")
        self.mlp = _Mlp(settings, weights, f"{prefix}.mlp") if f"{prefix}.mlp.W_in" in weights.left else None
        self.ln2 = norm(f"{prefix}.ln2") if self.mlp else None

    def forward(self, hidden_states: Tensor, **arguments: Any) -> Tensor:
        resid = hidden_states + self.attn(self.ln1(hidden_states) if self.ln1 else hidden_states, **arguments)
        return resid + self.mlp(self.ln2(resid) if self.ln2 else resid) if self.mlp else resid


class _Positions(nn.Embedding):
    """A learned positional embedding with the call signature of a rotary embedding."""

    def forward(self, resid: Tensor, positions: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(positions)


class _Model(nn.Module):
    def __init__(self, settings: Settings, weights: _Weights) -> None:
        super().__init__()
        self.embed = nn.Embedding.from_pretrained(weights.take("embed.W_E"))
        table = weights.take("pos_embed.W_pos")
        positions = _Positions(len(table), table.shape[1], _weight=table)
        # A shortformer's positions go to the queries and keys alone, and never into the residual stream.
        is_short = settings.shortformer_pos or settings.positional_embedding_type == "shortformer"
        self.stream_positions = None if is_short else positions
        self.query_positions = positions if is_short else None
        width, kind = self.embed.embedding_dim, settings.normalization_type
        blocks = [_Block(settings, weights, f"blocks.{layer}", width) for layer in range(settings.n_layers)]
        self.blocks = nn.ModuleList(blocks)
        final = kind.replace("LN", "RMS") if kind and settings.final_rms else kind
        self.norm = weights.norm("ln_final", final, width, settings.eps)
        self.unembed = weights.linear(weights.take("unembed.W_U"), "unembed.b_U")
        shape: Json = {"num_attention_heads": blocks[0].attn.heads, "max_position_embeddings": len(positions.weight)}
        shape["research_settings"] = settings.model_dump()  # They are part of the model's identity.
        self.config = PretrainedConfig(**shape)

    def get_input_embeddings(self) -> nn.Module:
        return self.embed

    def get_output_embeddings(self) -> nn.Module:
        return self.unembed

    def forward(self, input_ids: Tensor, use_cache: bool = False) -> CausalLMOutput:
        resid = self.embed(input_ids)
        positions = torch.arange(input_ids.shape[1], device=resid.device)
        later = resid.new_full((len(positions), len(positions)), torch.finfo(resid.dtype).min).triu(1)
        arguments = {"attention_mask": later}
        if self.stream_positions:
            resid = resid + self.stream_positions(resid, positions)
        if self.query_positions:
            arguments["position_embeddings"] = self.query_positions(resid, positions)
        for block in self.blocks:
            resid = block(resid, **arguments)
        return CausalLMOutput(logits=self.unembed(self.norm(resid) if self.norm else resid))
