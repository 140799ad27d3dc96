"""A CUDA or MPS device that computes on the CPU, and raises where the real one would.

It shows that tensors are moved where they are needed, and that the branches for a GPU run. It says nothing of a
real device's kernels, memory or speed.
"""

import os
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from accelerate.state import AcceleratorState
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from cascade_hqp.proposals.sam.model import _load_cached_sam

CPU = torch.device("cpu")
_INDEXING_OPERATIONS = {"__getitem__", "__setitem__", "index_put_"}
# These take tensors from anywhere, or only their shapes and types.
_CROSS_DEVICE_OPERATIONS = {
    "copy_",
    "_has_compatible_shallow_copy_type",
    "__set__",
    "expand_as",
    "view_as",
    "reshape_as",
}
_CREATION_OPERATIONS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_SYNCHRONIZING_OPERATIONS = {
    "item",
    "tolist",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "nonzero",
    "nms",
}
_CUDA_RETURN_VALUES = {
    "_lazy_init": None,
    "set_device": None,
    "_exchange_device": 0,
    "_maybe_exchange_device": 0,
    "get_arch_list": ["sm_80"],
    "get_device_capability": (8, 0),
    "is_bf16_supported": True,
    "mem_get_info": (40 * 2**30, 40 * 2**30),
}


def _is_on_device(value):
    has_storage = isinstance(value, Tensor) and value.layout == torch.strided
    return has_storage and getattr(value.untyped_storage(), "is_simulated", False)


def _waits_for_device(name, args, kwargs, result):
    """Return whether CUDA would block the host: to read a value or an output's size, or for a blocking copy."""
    source = args[0] if args else None
    if name in ("to", "cpu", "cuda"):
        return _is_on_device(source) != _is_on_device(result) and not kwargs.get("non_blocking")
    if name in _CREATION_OPERATIONS:
        return _is_on_device(result) and (name == "new_tensor" or not _is_on_device(source))
    if name in _INDEXING_OPERATIONS and _is_on_device(source):
        indices = [index for index in tree_leaves(args[1]) if isinstance(index, Tensor)]
        return any(index.dtype == torch.bool or not _is_on_device(index) for index in indices)
    return name in _SYNCHRONIZING_OPERATIONS and _is_on_device(source)


class SimulatedDevice(TorchFunctionMode):
    """Tags the storages that are on `device`.

    Attributes:
        operations: The number of results on the device, including views.
        synchronizations: The number of calls that would wait for the device.
    """

    def __init__(self, kind):
        super().__init__()
        self.device = torch.device(kind, 0)
        self.operations = 0
        self.synchronizations = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        result = self._call(function, name, args, dict(kwargs or {}))
        self.synchronizations += _waits_for_device(name, args, kwargs or {}, result)
        return result

    def _call(self, function, name, args, kwargs):
        inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        is_on_device = any(map(_is_on_device, inputs))
        if name == "__get__" and is_on_device:
            kind = self.device.type
            attribute_values = {"device": self.device, "is_cpu": False, f"is_{kind}": True}
            if function.__self__.__name__ in attribute_values:
                return attribute_values[function.__self__.__name__]
        elif name in ("to", "cpu", "cuda", "type_as"):
            return self._move(name, args, kwargs)
        elif name in ("numpy", "__array__") and is_on_device and not kwargs.get("force"):
            raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
        elif name in _CREATION_OPERATIONS or kwargs.get("device") is not None:
            is_on_device = _is_on_device(args[0]) if args else False
        elif name in _CROSS_DEVICE_OPERATIONS or (name in _INDEXING_OPERATIONS and _is_on_device(args[0])):
            if name == "__setitem__":
                self._check_devices(name, [args[0], args[2]])
            is_on_device = _is_on_device(args[0])
        elif is_on_device:
            self._check_devices(name, inputs)

        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            is_on_device = torch.device(kwargs["device"]).type != "cpu"
            kwargs["device"] = CPU
        if is_on_device and getattr(kwargs.get("generator"), "device", None) == CPU:
            raise RuntimeError(f"Expected a '{self.device.type}' device type for generator but found 'cpu'")
        result = function(*args, **kwargs)
        if (
            name in _CREATION_OPERATIONS
            and isinstance(result, Tensor)
            and _is_on_device(result) != is_on_device
        ):
            result = result.clone()  # It may share its memory with its source.
        return tree_map(self._tag, result) if is_on_device else result

    def _move(self, name, args, kwargs):
        tensor = args[0]
        copy = kwargs.pop("copy", False)
        reference = next(iter(args[1:]), None)
        if isinstance(reference, Tensor):
            target, dtype = self.device if _is_on_device(reference) else reference.device, reference.dtype
        elif name == "to":
            target, dtype, _, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
        else:
            target, dtype = torch.device(name), None
        if target is not None and target.type == "meta":
            return tensor.to(target, dtype)
        is_on_device = _is_on_device(tensor) if target is None else target.type != "cpu"
        layout = kwargs.get("memory_format") or torch.preserve_format
        moved = tensor.to(
            dtype=dtype, copy=copy or is_on_device != _is_on_device(tensor), memory_format=layout
        )
        return self._tag(moved) if is_on_device else moved

    def _check_devices(self, name, values):
        # A CPU tensor without dimensions counts as a number.
        if any(isinstance(x, Tensor) and x.ndim and not _is_on_device(x) for x in values):
            raise RuntimeError(f"{name}: expected all tensors on one device, but found {self.device} and cpu")

    def _tag(self, value):
        if isinstance(value, Tensor):
            if self.device.type == "mps" and value.dtype == torch.float64:
                raise TypeError("The MPS framework doesn't support float64.")
            value.untyped_storage().is_simulated = True
            self.operations += 1
        return value


@contextmanager
def use_real_gpu():
    """Make this machine's CUDA card the default device. Like the simulated one, it counts its `operations`."""
    gpu = SimpleNamespace()
    before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    with (
        mock.patch.dict(os.environ, ACCELERATE_USE_CPU="false"),
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
    ):
        _reset_device_state()
        try:
            yield gpu
        finally:
            _reset_device_state()
    gpu.operations = torch.cuda.memory_stats()["allocation.all.allocated"] - before


@contextmanager
def use_simulated_device(kind):
    """Make a `cuda` or `mps` device the default one. Other threads see its tensors as the CPU's."""
    enter_autocast = torch.autocast.__init__

    def autocast_on_the_cpu(self, device_type, dtype=None, *args, **kwargs):
        enter_autocast(
            self, "cpu", dtype or (None if device_type == "cpu" else torch.float16), *args, **kwargs
        )

    device = SimulatedDevice(kind)
    environment = {"ACCELERATE_TORCH_DEVICE": str(device.device), "ACCELERATE_USE_CPU": "false"}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, environment))
        stack.enter_context(mock.patch.object(torch.autocast, "__init__", autocast_on_the_cpu))
        stack.enter_context(mock.patch("transformers.training_args.is_torch_bf16_gpu_available"))
        for name, return_value in _CUDA_RETURN_VALUES.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, return_value=return_value))
        _reset_device_state()
        stack.callback(_reset_device_state)
        yield stack.enter_context(device)


def _reset_device_state():
    AcceleratorState._reset_state(reset_partial_state=True)
    _load_cached_sam.cache_clear()
