"""The `local-gguf` backend: opens a GGUF file in llama.cpp, inside a worker process."""

import hashlib
from pathlib import Path

import gguf
import torch

from glassbox.backends.file_states import WeightFiles
from glassbox.backends.gguf.files import parts_of
from glassbox.backends.gguf.host import GgufHost
from glassbox.backends.gguf.library import Library
from glassbox.backends.gguf.tokenizer import tokenizer_of
from glassbox.backends.identity import Identity
from glassbox.backends.portable.backend import PortableBackend
from glassbox.backends.portable.kernel import run_job
from glassbox.backends.protocol import ModelSource, Stamp
from glassbox.core.errors import GlassboxError

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DEVICES = ("auto", "cpu", "cuda", "mps")
"""The last two both mean whichever GPU the build of llama.cpp reaches."""
_JOB_TOKENS = 2**17


class LocalGguf(PortableBackend):
    def __init__(self, source: ModelSource) -> None:
        if source.device not in _DEVICES:
            raise GlassboxError(
                "bad_argument",
                f"local-gguf has no device '{source.device}'. Use auto or cpu, and choose GPUs with gpu_layers and "
                "tensor_split.",
            )
        torch.set_num_threads(1)  # The cores are llama.cpp's.
        parts, library = parts_of(Path(str(source.model))), Library()
        if source.device in ("cuda", "mps") and not library.llama_supports_gpu_offload():
            raise GlassboxError(
                "bad_argument",
                "This llama.cpp reaches no GPU. Use the device auto, or set GLASSBOX_LLAMA_DIR to a GPU build.",
            )
        fingerprint = WeightFiles(parts).fingerprint(lambda: _hashed(parts), list(map(str, parts)))
        gpu_layers = 0 if source.device == "cpu" else source.gpu_layers
        host = GgufHost(library, parts[0], gpu_layers, source.tensor_split)
        self.tokenizer = tokenizer_of(library, host.model)
        self.device = "gpu" if library.llama_supports_gpu_offload() and gpu_layers != 0 else "cpu"

        # The tensors' types decide, whatever the file calls itself. Quantized products round activations to 8 bits.
        types = [gguf.GGMLQuantizationType(node.type).name for node in host.weights.values() if node.sizes[1] > 16]
        quantized = [name for name in types if name not in _FLOATS]
        narrowest = max((_FLOATS.get(name, torch.bfloat16) for name in types), key=lambda dtype: torch.finfo(dtype).eps)
        precision = _quantization(host, quantized) if quantized else str(narrowest).removeprefix("torch.")
        self.identity = Identity(fingerprint)
        self.stamp = Stamp("local-gguf", precision, "screening" if quantized else "full", fingerprint)
        super().__init__(
            host.architecture, narrowest, lambda job, progress: run_job(job, host, progress), _JOB_TOKENS, True
        )
        self.check(source)
        if (source.gpu_layers or source.tensor_split) and not library.llama_supports_gpu_offload():
            self.notes.append(
                "This llama.cpp reaches no GPU, so all runs on the CPU. Set GLASSBOX_LLAMA_DIR to one that does."
            )


def _quantization(host: GgufHost, types: list[str]) -> str:
    names = {str(file_type.value): file_type.name.partition("_")[2] for file_type in gguf.LlamaFileType}
    stated = names.get(host.setting("general.file_type"), "")
    return stated if "Q" in stated or "FP4" in stated else max(sorted(set(types)), key=types.count)


def _hashed(parts: list[Path]) -> str:
    digests = []
    for part in parts:
        with part.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
