"""Device and precision selection."""

import functools
import logging
import os
import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env
from torch import Tensor

from cascade_hqp.core.errors import InputError

logger = logging.getLogger(__name__)

Device = str | int | torch.device


def get_process_state() -> PartialState:
    """Return this process's rank and device. `PartialState` is a singleton, fixed by its first construction."""
    # Without cpu=True, Accelerate treats each CPU process of a launch as rank 0.
    return PartialState(cpu=parse_flag_from_env("ACCELERATE_USE_CPU") or not _has_usable_gpu())


def resolve_device(device: Device | None = None) -> torch.device:
    """Return `device`, or by default this process's GPU, if it has one that PyTorch can use."""
    if device is None:
        return get_process_state().device
    try:
        resolved = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"The device '{device}' is not available here. Choose another, such as 'cpu'."
        ) from error
    if resolved.type == "cuda":
        problem = _describe_missing_kernels(resolved.index)
        if problem:
            raise InputError(f"{problem} Or choose the device 'cpu'.")
    return resolved


def upload_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a pageable host `tensor` to `device`. On CUDA, `Tensor.to` would also wait for all queued kernels."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Return an autocast context for `dtype`. float32 disables an enclosing autocast."""
    if dtype == torch.float32 and not torch.is_autocast_enabled(device.type):
        return nullcontext()  # `torch.export` would split the graph at a disabled autocast.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return the half-precision type that `device` multiplies in hardware, or else float32."""
    if device.type != "cpu":
        return torch.float16
    # Emulated bfloat16 is several times slower than float32.
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


@functools.cache
def _has_usable_gpu() -> bool:
    if not torch.cuda.is_available():
        return torch.accelerator.is_available()
    problem = _describe_missing_kernels(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if problem:
        logger.warning(f"{problem} Until then, this runs on the CPU.")
    return problem is None


def _describe_missing_kernels(index: int) -> str | None:
    """Return a message if PyTorch has no kernels for CUDA device `index`, which `is_available` does not check."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not builds:  # ROCm names its architectures differently.
        return None
    capability = torch.cuda.get_device_capability(index)
    # A cubin runs on later devices of the same major version, and PTX on every later device.
    for kind, major, minor in builds:
        if (int(major), int(minor)) <= capability and (kind == "compute" or int(major) == capability[0]):
            return None
    return (
        f"PyTorch {torch.__version__} was not built for the {torch.cuda.get_device_name(index)} (compute capability "
        f"{capability[0]}.{capability[1]}). Install a build that was, from https://pytorch.org/get-started/locally/."
    )
