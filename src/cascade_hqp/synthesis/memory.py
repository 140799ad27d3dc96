"""Weight dtype and CPU offloading for the large generative models."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch

Offload = Literal["auto", "none", "model", "sequential"]

_GIB = 2**30
# An estimate of an image model's activations: a fraction of the weights on the GPU, with a minimum.
_ACTIVATION_FRACTION = 0.3
_MIN_ACTIVATION_GIB = 4
_DECODING_GIB = 3  # A chat model's activations and key-value cache.


def get_weights_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16, which these models were trained in, unless the GPU would only emulate it, as a T4 does."""
    is_before_ampere = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if is_before_ampere else torch.bfloat16


def measure_component_sizes(components: Iterable[object]) -> list[int]:
    """Return the bytes of each network among a pipeline's `components`."""
    networks = [component for component in components if isinstance(component, torch.nn.Module)]
    return [
        sum(tensor.nbytes for tensor in (*network.parameters(), *network.buffers())) for network in networks
    ]


def resolve_image_model_offload(
    device: torch.device, offload: Offload, component_sizes: Sequence[int]
) -> Offload:
    """Resolve `auto` to the fastest mode in which networks of `component_sizes` bytes fit on `device`."""
    if device.type == "cpu":
        return "none"
    if offload != "auto":
        return offload
    free_bytes = _get_free_memory(device)
    if _add_activations(sum(component_sizes)) <= free_bytes:
        return "none"
    return "model" if _add_activations(max(component_sizes)) <= free_bytes else "sequential"


def _add_activations(weight_bytes: int) -> float:
    return weight_bytes + max(_ACTIVATION_FRACTION * weight_bytes, _MIN_ACTIVATION_GIB * _GIB)


def _get_free_memory(device: torch.device) -> int:
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()
    return torch.get_device_module(device).mem_get_info(device)[0]


def get_language_model_placement(device: torch.device, offload: Offload) -> dict[str, Any]:
    """Return `from_pretrained` options that offload to the CPU the layers that exceed the free GPU memory."""
    if device.type != "cuda" or offload == "none":
        return {"device_map": device}
    available_bytes = _get_free_memory(device) - _DECODING_GIB * _GIB
    # Only this process's GPU is named: the others belong to the other processes of a launch.
    return {
        "device_map": "auto",
        "max_memory": {device.index or 0: max(available_bytes, 0), "cpu": sys.maxsize},
    }
