"""Checks each backend and device for `glassbox doctor`. Each check returns what it found, or raises with the remedy."""

import subprocess
import sys
from importlib.metadata import version

from glassbox.backends.registry import require_extra
from glassbox.core.errors import GlassboxError

_OPEN_LLAMA = """
from glassbox import GlassboxError
from glassbox.backends.gguf.library import Library
try:
    library = Library()
    library.model_params(None, ())
    library.context_params(1, 256, 256, 1, None)
    print(library.path.name + (", with a GPU" if library.llama_supports_gpu_offload() else ", on the CPU alone"))
except GlassboxError as error:
    raise SystemExit(error.message)
"""


def full() -> str:
    import torch
    import transformers

    from glassbox.backends.devices import choose_devices
    from glassbox.backends.hooked.load import checked_executor

    shape = {"n_embd": 16, "n_head": 2, "n_layer": 2, "vocab_size": 32, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("gpt2", **shape))
    device = choose_devices("auto")[0]
    checked_executor(model.to(device).eval(), 2**24)
    return f"a tiny model passed its check on {device}, with torch {torch.__version__}"


def four_bit() -> str:
    require_extra("4bit", "bitsandbytes", "local-4bit")
    import torch
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    from glassbox.backends.devices import choose_devices

    dequantize_4bit(*quantize_4bit(torch.ones(64, 64, device=choose_devices("auto")[0]), quant_type="nf4"))
    return f"bitsandbytes {version('bitsandbytes')}"


def gguf() -> str:
    """Try llama.cpp in another process, since a wrong build may crash."""
    done = subprocess.run([sys.executable, "-P", "-c", _OPEN_LLAMA], capture_output=True, text=True, check=False)
    if done.returncode:
        crash = ["llama.cpp crashes as it loads. Name another build in GLASSBOX_LLAMA_DIR."]
        raise GlassboxError("unsupported", (done.stderr.splitlines() if done.returncode == 1 else crash)[-1])
    return done.stdout.strip()


def ndif() -> str:
    from glassbox.backends.ndif.service import Service

    require_extra("ndif", "nnsight", "ndif")
    service = Service.required()
    hosted = len(service.deployments())
    if service.key and not service.account()["recognised"]:
        raise GlassboxError("bad_key", f"{service.name} does not recognise the key. Check NDIF_API_KEY.")
    return f"{service.name} has {hosted} models"


def gpu() -> str:
    import torch

    from glassbox.backends.devices import free_memory, unused_gpu

    cards = [f"{name} has {free / 1e9:.0f} GB free" for name, free in free_memory().items() if name != "cpu"]
    if cards:
        return ", ".join(cards)
    raise GlassboxError("unsupported", unused_gpu([torch.device("cpu")]) or "None was found, so models run on the CPU.")
