"""Chooses which device a model runs on, and how much memory there is to work in."""

import shutil
import subprocess

import psutil
import torch

from glassbox.core.errors import GlassboxError

_GIB = 2**30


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


def free_memory() -> dict[str, int]:
    """Return each device's free bytes. Apple's GPU shares the processor's memory."""
    cards = {f"cuda:{index}": torch.cuda.mem_get_info(index)[0] for index in range(torch.cuda.device_count())}
    shared = int(psutil.virtual_memory().available)
    return {**cards, **({"mps": shared} if torch.mps.is_available() else {}), "cpu": shared}


def unused_gpu(device: torch.device) -> str | None:
    """Return a line for a user whose GPU stands idle."""
    if device.type != "cpu":
        return None
    if torch.cuda.is_available() or torch.mps.is_available():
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


def working_memory(device: torch.device, weights: int) -> int:
    """Return the bytes for cached activations. A batch may take as many again.

    On the CPU, memory is shared with the user's other work, so take no more than the model's size calls for.
    """
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 4
    return min(int(psutil.virtual_memory().available) // 4, max(_GIB, 2 * weights))


def is_out_of_memory(error: Exception) -> bool:
    text = str(error).lower()
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in text for sign in ("out of memory", "can't allocate memory", "not enough memory")
    )
