"""Chooses a model's device and working memory, and keeps torch's global settings from lowering its precision."""

import re
import shutil
import subprocess
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch

from glassbox.backends.memory import available_memory
from glassbox.core.errors import GlassboxError

_GIB = 2**30
_MODEST = 9 * 10**9
"""A small model may have a cache of twice its weights, while all stays within this many bytes."""


def choose_devices(asked: str) -> list[str]:
    """List the devices that a model may be spread over."""
    if asked == "auto":
        return [name for name in free_memory() if name != "cpu"] or ["cpu"]
    try:
        device = torch.device(asked)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError):
        raise GlassboxError(
            "bad_argument", f"torch {torch.__version__} cannot use the device '{asked}' here. Use auto or cpu."
        ) from None
    return [f"cuda:{device.index or 0}" if device.type == "cuda" else device.type]


def free_memory(devices: Collection[str] | None = None) -> dict[str, int]:
    """Return the free bytes of the CPU and of each usable GPU, or of only these devices.

    Asking a card initializes it. That fails if it is full, or if its driver is too old for torch.
    """
    free = {}
    if devices is None or set(devices) - {"cpu"}:
        empty_caches()
        for index in range(torch.cuda.device_count()):
            if devices is None or f"cuda:{index}" in devices:
                with suppress(RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError):
                    free[f"cuda:{index}"] = torch.cuda.mem_get_info(index)[0]
        if _has_mps():  # Apple's GPU shares the processor's memory.
            free["mps"] = available_memory()
    return {**free, "cpu": available_memory()}


def empty_caches() -> None:
    """Release the GPU memory that torch has cached."""
    torch.cuda.empty_cache()
    if _has_mps():
        torch.mps.empty_cache()


@cache
def _has_mps() -> bool:
    """Try Apple's GPU. A virtual machine may report one that cannot compute."""
    if not torch.mps.is_available():
        return False
    matrix = torch.linspace(-1, 1, 256 * 256).view(256, 256)
    try:
        return torch.allclose((matrix.to("mps") @ matrix.to("mps")).cpu(), matrix @ matrix, atol=1e-3)
    except RuntimeError:
        return False


def unused_gpu(used: Sequence[torch.device]) -> str | None:
    """Return a note if a GPU is available but unused."""
    if any(device.type != "cpu" for device in used):
        return None
    if torch.cuda.is_available() or _has_mps():
        return "A GPU is present but unused. Set device to auto to use it."
    if _has_nvidia_card():
        return (
            f"An NVIDIA GPU is present but unused: torch {torch.__version__} cannot reach it. "
            "Install a CUDA build of torch that suits the driver (python run.py --torch-index URL)."
        )
    return None


def _has_nvidia_card() -> bool:
    program = shutil.which("nvidia-smi")
    if not program:
        return False
    try:
        listing = subprocess.run([program, "-L"], capture_output=True, text=True, timeout=10, stdin=subprocess.DEVNULL)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return listing.stdout.startswith("GPU")


def working_memory(devices: Sequence[torch.device], weights: int) -> int:
    """Return the bytes for cached activations. A batch may take as many again.

    On the CPU, memory is shared with the user's other work, so take no more than the model's size calls for.
    """
    cards = [device for device in devices if device.type == "cuda"]
    if cards:
        empty_caches()
        return min(torch.cuda.mem_get_info(card)[0] for card in cards) // 4
    generous = min(2 * weights, (_MODEST - weights) // 2)
    return min(available_memory() // 4, max(generous, _GIB + weights // 8))


def is_device_failure(error: Exception) -> bool:
    """Return whether a GPU or its libraries failed, whatever the model."""
    return isinstance(error, torch.AcceleratorError) or bool(
        re.search(r"CUDA error|CUBLAS_|CUDNN_|HIP error", str(error))
    )


def is_out_of_memory(error: Exception) -> bool:
    text = str(error).lower()
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in text for sign in ("out of memory", "can't allocate memory", "not enough memory")
    )


_AUTOCAST_DEVICES = ("cpu", "cuda", "mps")


@contextmanager
def exact_numerics() -> Iterator[None]:
    """Turn off autocast, TF32 and inference mode, and use torch's default dtype. Restore the caller's afterwards."""
    backends: Any = torch.backends
    with ExitStack() as undo, torch.inference_mode(False):
        for device in _AUTOCAST_DEVICES:
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        operations = backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.mkldnn.conv
        for operation in operations:
            undo.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # torch has an older switch too, which must agree. It cannot be read once the newer ones have been set.
        with suppress(RuntimeError):
            undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        for operation in operations:
            operation.fp32_precision = "ieee"
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield
