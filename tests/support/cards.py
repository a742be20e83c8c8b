"""GPUs that are only labels on the processor's tensors. As on real ones, tensors of two devices cannot be mixed."""

from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GB = 10**9
_ACROSS = ("copy_", "__set__", "_has_compatible_shallow_copy_type", "grad", "view_as", "expand_as", "is_set_to")


def place_of(tensor):
    return "meta" if tensor.is_meta else getattr(tensor.untyped_storage(), "card", "cpu")


def placed(result, device):
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
            tensor.untyped_storage().card = device
    return result


def named(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return f"cuda:{device.index or 0}" if device.type == "cuda" else device.type


class _Cards(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.copied = 0
        """This counts the weights that were copied from one device to another."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__" and func.__self__.__name__ in ("device", "is_cpu"):
            device = torch.device(place_of(args[0]))
            return device if func.__self__.__name__ == "device" else device.type == "cpu"
        if name in ("to", "cpu"):
            return self._moved(*(args if name == "to" else (args[0], "cpu")), **kwargs)
        if name == "numpy" and place_of(args[0]) != "cpu":
            raise TypeError("can't convert a cuda tensor to numpy")
        if name == "grad":
            return tuple(placed(g, place_of(x)) for g, x in zip(func(*args, **kwargs), args[1], strict=True))
        if kwargs.get("device") is not None and (device := named(kwargs["device"])) != "meta":
            return placed(func(*args, **kwargs | {"device": "cpu"}).clone(), device)

        operands = [each for each in tree_leaves([args, kwargs]) if isinstance(each, torch.Tensor)]
        if name in ("__getitem__", "__setitem__"):  # An index may be on the processor, and a slice takes any value.
            is_slice = not any(hasattr(each, "__len__") for each in tree_leaves(args[1]))
            indices = [each for each in tree_leaves(args[1]) if isinstance(each, torch.Tensor)]
            values = [each for each in args[2:] if isinstance(each, torch.Tensor) and not is_slice]
            operands = [args[0], *values, *(index for index in indices if place_of(index) != "cpu")]
        devices = {place_of(each) for each in operands if each.ndim or place_of(each) != "cpu"} - {"meta"}
        if name in _ACROSS or name == "_parse_to":
            return func(*args, **kwargs)
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found {sorted(devices)}")
        return placed(func(*args, **kwargs), devices.pop()) if devices else func(*args, **kwargs)

    def _moved(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], torch.Tensor):
            args = place_of(args[0]), args[0].dtype
        if args and isinstance(args[0], int):
            args = named(args[0]), *args[1:]
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = named(kwargs["device"])
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        device = place_of(tensor) if device is None else named(device)
        if "meta" in (device, place_of(tensor)):
            return tensor.to("cpu" if device.startswith("cuda") else device, dtype)
        moves = device != place_of(tensor)
        self.copied += tensor.numel() * moves
        return placed(tensor.to(dtype or tensor.dtype, copy=copy or moves), device)


def free_memory(patch, *cards, cpu=64):
    """Make torch report cards with these free gigabytes."""
    patch.setattr(torch.cuda, "device_count", lambda: len(cards))
    patch.setattr(torch.cuda, "mem_get_info", lambda card: [cards[torch.device(named(card)).index] * GB] * 2)
    patch.setattr("glassbox.backends.devices.available_memory", lambda: int(cpu * GB))


@contextmanager
def simulated(*cards):
    with pytest.MonkeyPatch.context() as patch, _Cards() as mode:
        free_memory(patch, *cards)
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # A mode holds in its own thread alone.
        patch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *_, **__: None)
        patch.setattr("accelerate.big_modeling.check_cuda_p2p_ib_support", lambda: True)
        yield mode
