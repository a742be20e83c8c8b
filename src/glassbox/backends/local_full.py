"""The `local-full` backend: a checkpoint's own weights and code, in this process."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from glassbox.backends.devices import choose_device, is_out_of_memory, unused_gpu, working_memory
from glassbox.backends.hooked.selfcheck import checked_executor
from glassbox.backends.protocol import Precision, Stamp
from glassbox.backends.tokenizers import HubTokenizer, NumberTokenizer
from glassbox.core.errors import GlassboxError, listed
from glassbox.core.plan import Array, Plan
from glassbox.core.tokenizer import Tokenizer

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tokenizer_config.json")


class LocalFull:
    def __init__(self, model: nn.Module, tokenizer: Tokenizer) -> None:
        embedding = next(model.parameters())
        weights = sum(parameter.nbytes for parameter in model.parameters())
        self._executor, self.notes = checked_executor(model, working_memory(embedding.device, weights))
        self.architecture = self._executor.anatomy.architecture
        self.tokenizer = tokenizer
        self.device = str(embedding.device)
        self.epsilon = torch.finfo(embedding.dtype).eps
        if idle := unused_gpu(embedding.device):
            self.notes.append(idle)
        precision = str(embedding.dtype).removeprefix("torch.")
        if quantization := _quantization(model):
            self.stamp = Stamp("local-full", f"{quantization} in {precision}", "screening", _fingerprint(model))
        else:
            self.stamp = Stamp("local-full", precision, "full", _fingerprint(model))

    def run(self, plan: Plan, report: Callable[[float], None] = lambda done: None) -> list[Array]:
        return self._executor.run(plan, report)


def open_checkpoint(name: str, device: str, precision: Precision) -> LocalFull:
    """`name` is a folder or a name on the Hugging Face Hub. No code that a checkpoint ships is run."""
    target = choose_device(device)
    if name.lower().endswith(".gguf"):
        raise GlassboxError("bad_model", f"local-full cannot open '{name}'. Name the checkpoint that it was made from.")
    try:
        with _quiet():
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                name,
                dtype=getattr(torch, precision),
                device_map=target,
                trust_remote_code=False,
                output_loading_info=True,
            )
            tokenizer = _tokenizer(name)
    except Exception as error:  # transformers has no error type of its own, and lets every library's through.
        raise _refusal(name, error) from None
    model, loading = loaded
    if missing := sorted(loading["missing_keys"]):
        raise GlassboxError(
            "bad_model", f"'{name}' lacks weights, which would be random: {listed(missing, 3)}. Use a whole checkpoint."
        )
    return LocalFull(model.eval().requires_grad_(False), tokenizer)


def _tokenizer(name: str) -> Tokenizer:
    if Path(name).is_dir() and not any((Path(name) / file).exists() for file in _TOKENIZER_FILES):
        return NumberTokenizer()
    return HubTokenizer(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False))


def _refusal(name: str, error: Exception) -> GlassboxError:
    if is_out_of_memory(error):
        return GlassboxError(
            "out_of_memory", f"'{name}' does not fit. Set precision to bfloat16, or use a smaller one."
        )
    cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200].rstrip(".")
    return GlassboxError(
        "bad_model",
        f"Cannot load '{name}': {cause}. Give a causal language model's hub name or folder; list_models shows some.",
    )


@contextmanager
def _quiet() -> Iterator[None]:
    """What transformers would warn of is checked here, and comes back as an error or a note."""
    logging: Any = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def _quantization(model: Any) -> str | None:
    settings = getattr(model.config, "quantization_config", None)
    if settings is None:
        return None
    method = settings.get("quant_method") if isinstance(settings, dict) else settings.quant_method
    return str(getattr(method, "value", method))


def _fingerprint(model: nn.Module) -> str:
    """A hash of every weight. Names are left out, since they change between versions of transformers."""
    digests = (
        hashlib.sha256(parameter.detach().contiguous().cpu().reshape(-1).view(torch.uint8).numpy().data).digest()
        for parameter in model.parameters()
    )
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
