"""Finds llama.cpp's library, and binds the little of its C interface that is needed.

Its parameter structs change between builds, and a wrong offset is a crash. So fields are found by landmarks in the
default values, never by a build's number.
"""

import ctypes as c
import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from glassbox.backends.registry import install_command
from glassbox.core.errors import GlassboxError
from glassbox.core.trust import user_path

_LIBRARIES = ("libllama.so", "libllama.dylib", "llama.dll")
_COMPANIONS = ("libggml.so", "libggml-base.so", "libggml.dylib", "libggml-base.dylib", "ggml.dll", "ggml-base.dll")
_ERROR_LEVEL = 4


class Params(c.Structure):
    """A buffer large enough for either of llama.cpp's parameter structs."""

    _fields_ = (("ints", c.c_int32 * 128),)


class Node(c.Structure):
    """A `ggml_tensor`. Its sizes run from the innermost axis outwards."""


Node._fields_ = (
    ("type", c.c_int),
    ("buffer", c.c_void_p),
    ("sizes", c.c_int64 * 4),
    ("strides", c.c_size_t * 4),
    ("op", c.c_int),
    ("op_params", c.c_float * 16),
    ("flags", c.c_int32),
    ("sources", c.POINTER(Node) * 10),
    ("view", c.c_void_p * 2),
    ("data", c.c_void_p),
    ("name", c.c_char * 64),
)


class Batch(c.Structure):
    _fields_ = (
        ("count", c.c_int32),
        *((name, c.c_void_p) for name in ("tokens", "embeddings", "positions", "owner_counts", "owners", "outputs")),
    )


EvalCallback = c.CFUNCTYPE(c.c_bool, c.POINTER(Node), c.c_bool, c.c_void_p)
_LogCallback = c.CFUNCTYPE(None, c.c_int, c.c_char_p, c.c_void_p)
_P, _I, _TEXT, _NODE = c.c_void_p, c.c_int32, c.c_char_p, c.POINTER(Node)
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "llama_backend_init": (None,),
    "llama_log_set": (None, _LogCallback, _P),
    "llama_max_devices": (c.c_size_t,),
    "llama_supports_gpu_offload": (c.c_bool,),
    "llama_model_default_params": (Params,),
    "llama_context_default_params": (Params,),
    "llama_model_load_from_file": (_P, _TEXT, Params),
    "llama_model_meta_val_str": (_I, _P, _TEXT, _TEXT, c.c_size_t),
    "llama_model_chat_template": (_TEXT, _P, _TEXT),
    "llama_model_get_vocab": (_P, _P),
    "llama_init_from_model": (_P, _P, Params),
    "llama_free": (None, _P),
    "llama_get_memory": (_P, _P),
    "llama_memory_clear": (None, _P, c.c_bool),
    "llama_decode": (_I, _P, Batch),
    "llama_get_logits": (c.POINTER(c.c_float), _P),
    "llama_tokenize": (_I, _P, _TEXT, _I, _P, _I, c.c_bool, c.c_bool),
    "llama_token_to_piece": (_I, _P, _I, _TEXT, _I, _I, c.c_bool),
    "llama_vocab_get_add_bos": (c.c_bool, _P),
    "llama_vocab_is_eog": (c.c_bool, _P, _I),
    **dict.fromkeys(("llama_vocab_type", "llama_vocab_n_tokens", "llama_vocab_bos", "llama_vocab_eos"), (_I, _P)),
    **{f"llama_model_n_{name}": (_I, _P) for name in ("embd", "head", "head_kv", "layer", "ctx_train")},
    "ggml_backend_load_all_from_path": (None, _TEXT),
    "ggml_backend_reg_by_name": (_P, _TEXT),
    "ggml_backend_unload": (None, _P),
    "ggml_backend_reg_count": (c.c_size_t,),
    "ggml_backend_tensor_get": (None, _NODE, _P, c.c_size_t, c.c_size_t),
    "ggml_backend_tensor_set": (None, _NODE, _P, c.c_size_t, c.c_size_t),
    "ggml_get_name": (_P, _NODE),
    "ggml_is_contiguous": (c.c_bool, _NODE),
    "ggml_op_name": (_TEXT, c.c_int),
}


class Library:
    """Its attributes are llama.cpp's functions."""

    def __init__(self) -> None:
        self.path = library_path()
        self.errors: list[str] = []
        os.environ["GGML_NO_BACKTRACE"] = "1"  # Otherwise an abort forks a debugger, which can hang.
        companions = [path for path in map(self.path.with_name, _COMPANIONS) if path.exists()]
        try:
            loaded = [c.CDLL(str(path)) for path in (self.path, *companions)]
        except OSError as error:
            raise self.unknown(f"it does not load ({error})") from None
        for name, (result, *arguments) in _SIGNATURES.items():
            function = next((getattr(library, name) for library in loaded if hasattr(library, name)), None)
            if function is None:
                raise self.unknown(f"it lacks {name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        self._logger = _LogCallback(self._log)
        self.llama_log_set(self._logger, None)
        if not self.ggml_backend_reg_count():
            self.ggml_backend_load_all_from_path(os.fsencode(self.path.parent))
        self.llama_backend_init()
        blas = self.ggml_backend_reg_by_name(b"BLAS")
        if blas:
            # It takes only large batches, and does not round activations as small ones do. A null patch would show.
            self.ggml_backend_unload(blas)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    def unknown(self, reason: str) -> GlassboxError:
        return GlassboxError(
            "unsupported",
            f"The llama.cpp in '{self.path.parent}' cannot be used: {reason}. Name another build in "
            "GLASSBOX_LLAMA_DIR, or unset that to use the packaged one.",
        )

    def model_params(self, gpu_layers: int | None, tensor_split: Sequence[float]) -> Params:
        """Set the model's parameters.

        The landmark is four null pointers, from `tensor_split` on, and then the flags.
        """
        params = self.llama_model_default_params()
        words, flags = c.cast(params.ints, c.POINTER(c.c_uint64)), c.cast(params.ints, c.POINTER(c.c_uint8))
        split = next((at for at in range(3, 12) if not any(words[at : at + 4]) and words[at + 4]), None)
        if (
            split is None
            or any(params.ints[:4])
            or params.ints[5] != 1
            or max(flags[8 * split + 32 : 8 * split + 36]) > 1
        ):
            raise self.unknown("its model parameters are laid out in a new way")
        if gpu_layers is not None:
            params.ints[4] = gpu_layers
        if tensor_split:
            self._split = (c.c_float * max(self.llama_max_devices(), len(tensor_split)))(*tensor_split)
            words[split] = c.addressof(self._split)
        for flag in range(2, 8):
            # use_extra_bufts is among these. With repacked weights, equal rows of one batch score differently.
            flags[8 * split + 32 + flag] = 0
        return params

    def context_params(self, sequences: int, length: int, tokens: int, threads: int, callback: Any) -> Params:
        params = self.llama_context_default_params()
        ints = list(params.ints)

        def find(landmark: list[int], start: int = 0) -> int:
            offset = next((at for at in range(start, 64) if ints[at : at + len(landmark)] == landmark), None)
            if offset is None or ints[:4] != [512, 2048, 512, 1]:
                raise self.unknown("its context parameters are laid out in a new way")
            return offset

        workers, modes = find([4, 4]), find([-1, -1, -1, -1])
        hook = find([0, 0, 0, 0, 1, 1], modes)  # The callback and its data, and then the cache's two types.
        params.ints[:4] = sequences * length, tokens, tokens, sequences
        params.ints[workers : workers + 2] = threads, threads
        while ints[modes + 4] == -1:
            modes += 1
        params.ints[modes + 3] = 0  # No flash attention, which has no pattern to read.
        c.cast(params.ints, c.POINTER(c.c_void_p))[hook // 2] = c.cast(callback, c.c_void_p)
        params.ints[hook + 4 : hook + 6] = 0, 0  # Keys and values in float32.
        # Of the flags, clear op_offload: it would put passing copies of the weights in the graph.
        params.ints[find([0x01010100], hook)] = 0x00010100
        return params

    def _log(self, level: int, text: bytes, _: object) -> None:
        if level == _ERROR_LEVEL:
            self.errors.append(text.decode(errors="replace").strip())


def library_path() -> Path:
    folder = os.environ.get("GLASSBOX_LLAMA_DIR")
    if folder:
        places = (user_path(folder) / inner for inner in (".", "lib", "bin", "build/bin", "../lib"))
        libraries = [place / name for place in places for name in _LIBRARIES if (place / name).exists()]
        if libraries:
            return libraries[0].resolve().with_name(libraries[0].name)
        raise GlassboxError(
            "unsupported",
            f"GLASSBOX_LLAMA_DIR is '{folder}', which holds no {' or '.join(_LIBRARIES)}. Name the folder of a "
            "shared build of llama.cpp, or unset it.",
        )
    package = importlib.util.find_spec("xllamacpp")
    if package and package.origin:
        for bundled in Path(package.origin).parent.glob("xllamacpp*.so"):
            return bundled
    raise GlassboxError(
        "unsupported",
        f"local-gguf needs llama.cpp. Run {install_command('gguf')}, or name your own build in GLASSBOX_LLAMA_DIR, as "
        "Windows must.",
    )
