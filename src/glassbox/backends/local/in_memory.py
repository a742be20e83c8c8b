"""Wraps a model in memory, from transformers or TransformerLens's bridge, without modifying it."""

import copy
from contextlib import suppress
from typing import Any

import torch
import transformers
from torch import nn

from glassbox.backends.local.checkpoints import Loaded, open_tokenizer, require_adapter_in_modules
from glassbox.backends.local.quantization import Quantization, quantization_of
from glassbox.backends.local.research import research_model
from glassbox.backends.tokenizers import HubTokenizer, NumberTokenizer
from glassbox.core.errors import GlassboxError
from glassbox.core.tokenizer import Tokenizer

_WRAPPED = "._original_component"


def from_memory(model: Any, tokenizer: Any) -> Loaded:
    if hasattr(model, "tl_parameters"):
        model, tokenizer = _unbridged(model), tokenizer or model.tokenizer
    elif hasattr(model, "get_base_model"):  # peft's wrapper. Its adapters sit inside the base model's modules.
        require_adapter_in_modules([config.to_dict() for config in model.peft_config.values()])
        model = model.get_base_model()
    if not isinstance(model, nn.Module) or getattr(model, "get_output_embeddings", lambda: None)() is None:
        raise GlassboxError(
            "bad_model",
            f"A {type(model).__name__} is not a causal language model. Give one from AutoModelForCausalLM, or a "
            "TransformerBridge.",
        )
    return Loaded(model, _tokenizer(model, tokenizer), _quantization(model.config))


def _quantization(config: Any) -> Quantization | None:
    """Return the model's quantization. transformers forgets it after dequantizing, so the checkpoint is asked too."""
    stored: dict[str, Any] = {}
    if config.name_or_path:
        with suppress(OSError, ValueError):
            stored, _ = transformers.PretrainedConfig.get_config_dict(config.name_or_path, local_files_only=True)
    return quantization_of(config) or quantization_of(stored)


def _tokenizer(model: Any, given: Any) -> Tokenizer:
    if isinstance(given, transformers.PreTrainedTokenizerBase):
        return HubTokenizer(given)
    if given is not None:
        raise GlassboxError("bad_model", f"A {type(given).__name__} is not a tokenizer. Give one from AutoTokenizer.")
    name = model.config.name_or_path
    if not name:
        return NumberTokenizer()
    try:
        return open_tokenizer(name)
    except (OSError, ValueError):
        raise GlassboxError("bad_model", f"No tokenizer was found at '{name}'. Give one as tokenizer.") from None


def _unbridged(bridge: Any) -> nn.Module:
    """Rebuild the model around a bridge's weights, since the bridge replaces the modules' code with its own."""
    inner = bridge.original_model
    if isinstance(inner, transformers.PreTrainedModel):
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(inner.config), dtype=inner.dtype)
        state = {name.replace(_WRAPPED, ""): value for name, value in inner.state_dict().items()}
        model.load_state_dict({name: state[name] for name in model.state_dict() if name in state}, strict=False)
        model = model.to(inner.device).eval().requires_grad_(False)
    else:
        # The bridge makes up zeros for the MLPs of a model that has none.
        state = {k: v.clone() for k, v in bridge.tl_parameters().items() if not (bridge.cfg.attn_only and ".mlp." in k)}
        model = research_model(vars(bridge.cfg), state)
    ids = torch.arange(min(4, bridge.cfg.n_ctx, bridge.cfg.d_vocab), device=next(model.parameters()).device)[None]
    with torch.no_grad():
        rebuilt = model(input_ids=ids).logits.float()
        bridged = bridge(ids).float()
    tolerance = max(1e-3, 8 * torch.finfo(next(model.parameters()).dtype).eps)
    if rebuilt.shape != bridged.shape or (rebuilt - bridged).norm() > tolerance * bridged.norm():
        raise GlassboxError(
            "unsupported",
            "This bridge computes other logits than its weights give. Remove its hooks, and hand it over without "
            "compatibility mode, which rewrites the weights.",
        )
    return model
