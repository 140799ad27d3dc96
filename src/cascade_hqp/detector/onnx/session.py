"""Creation of ONNX Runtime sessions, and the selection of their execution provider."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cascade_hqp.core.errors import InputError, require_extra

CPU_PROVIDER = "CPUExecutionProvider"
_CUDA_PROVIDER = "CUDAExecutionProvider"
# In order of preference. Like PyTorch, `cuda` also names an AMD GPU.
_PROVIDERS_BY_DEVICE = {
    "cpu": (CPU_PROVIDER,),
    "cuda": (_CUDA_PROVIDER, "MIGraphXExecutionProvider", "ROCMExecutionProvider"),
    "dml": ("DmlExecutionProvider",),
    "mps": ("CoreMLExecutionProvider",),
}
# Every macOS build has Core ML, which compiles a model at each start and lacks operators, so it is opt-in.
_DEFAULT_DEVICES = ("cuda", "dml", "cpu")
_DEVICES_WITH_INDEX = ("cuda", "dml")


def select_provider(device: object, available_providers: Sequence[str]) -> tuple[str, dict[str, int]]:
    """Return the provider for `device` and its options.

    Args:
        device: A name such as `cuda:1`, a `torch.device` or a GPU's index. None prefers a GPU.
    """
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    match = re.fullmatch(r"(\w+)(?::(\d+))?", name)
    device_type, index = match.groups() if match else (name, None)
    for candidate_type in _DEFAULT_DEVICES if device is None else [device_type]:
        for provider in _PROVIDERS_BY_DEVICE.get(candidate_type, ()):
            if provider in available_providers:
                has_index = index is not None and candidate_type in _DEVICES_WITH_INDEX
                return provider, {"device_id": int(index or 0)} if has_index else {}
    raise InputError(
        f"The device '{name}' is not available in this ONNX Runtime, which has {', '.join(available_providers)}. "
        "For an NVIDIA GPU, install onnxruntime-gpu in place of onnxruntime. Or choose the device 'cpu'."
    )


def open_session(file: Path, constants: Mapping[str, np.ndarray], device: object = "cpu") -> Any:
    """Load `file` on `device`, replacing the initializers that are named in `constants`."""
    with require_extra("onnx", "Running an exported model"):
        import onnx
        import onnxruntime

    if not file.is_file():
        raise InputError(f"{file} does not exist. Give the file or the directory that `export` wrote.")
    provider, provider_options = select_provider(device, onnxruntime.get_available_providers())
    providers: list[Any] = [CPU_PROVIDER]
    if provider != CPU_PROVIDER:
        providers.insert(0, (provider, provider_options))
    if provider == _CUDA_PROVIDER:
        onnxruntime.preload_dlls()  # Finds CUDA and cuDNN in the wheels that PyTorch depends on.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _get_thread_count()
    # Spinning threads would take the cores from decoding the next image.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        model = onnx.load(file, "protobuf")
        for initializer in model.graph.initializer:
            if initializer.name in constants:
                replacement = onnx.numpy_helper.from_array(constants[initializer.name], initializer.name)
                initializer.CopyFrom(replacement)
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
    except Exception as error:  # Their errors share no base class.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"ONNX Runtime cannot load {file}: {cause}\nCopy or export it again.") from error
    # ONNX Runtime logs the cause and falls back to the CPU if a provider fails to start.
    if device is not None and provider not in session.get_providers():
        raise InputError(f"ONNX Runtime cannot start {provider} for the device '{device}'. Choose 'cpu'.")
    return session


def _get_thread_count() -> int:
    """Return the limit that the user set for this process, or 0 for a thread on each physical core."""
    if "torch" in sys.modules:
        return sys.modules["torch"].get_num_threads()
    requested_count = os.environ.get("OMP_NUM_THREADS", "")
    if requested_count.isdecimal():
        return int(requested_count)
    if not hasattr(os, "sched_getaffinity"):
        return 0
    usable_count = len(os.sched_getaffinity(0))  # ONNX Runtime's default ignores CPU affinity.
    return 0 if usable_count == os.cpu_count() else usable_count
