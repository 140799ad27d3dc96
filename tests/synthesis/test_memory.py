from types import SimpleNamespace

import pytest
import torch
from accelerate import infer_auto_device_map
from accelerate.utils import compute_module_sizes
from transformers import LlamaConfig, LlamaForCausalLM

from cascade_hqp import InputError
from cascade_hqp.synthesis import generate
from cascade_hqp.synthesis.memory import (
    get_language_model_placement,
    get_weights_dtype,
    measure_component_sizes,
    resolve_image_model_offload,
)

GIB = 2**30
GPU = torch.device("cuda", 1)
FLUX_SIZES = [int(gib * GIB) for gib in (22.2, 8.9, 0.2, 0.2)]
SMALL_SIZES = [int(gib * GIB) for gib in (1.6, 0.2, 0.2)]


@pytest.mark.parametrize("device", [GPU, torch.device("mps")])
@pytest.mark.parametrize(
    ("sizes", "free_gib", "expected"),
    [
        (FLUX_SIZES, 24, "sequential"),
        (FLUX_SIZES, 32, "model"),
        (FLUX_SIZES, 80, "none"),
        (SMALL_SIZES, 8, "none"),
        ([38 * GIB, 16 * GIB], 48, "sequential"),
    ],
)
def test_offload_mode_follows_model_size(device, sizes, free_gib, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib * GIB, 0))
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: (free_gib + 9) * GIB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 9 * GIB)

    assert resolve_image_model_offload(device, "auto", sizes) == expected
    assert resolve_image_model_offload(device, "model", sizes) == "model"
    assert resolve_image_model_offload(torch.device("cpu"), "model", sizes) == "none"


def test_component_sizes_are_bytes_of_networks():
    assert measure_component_sizes([torch.nn.Linear(10, 5).half(), None, "tokenizer"]) == [2 * (50 + 5)]


def test_error_names_pytorch_build_without_cuda(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(generate, "sys", SimpleNamespace(platform="win32"))
    with pytest.raises(InputError, match="built without CUDA"):
        generate._require_gpu(None)


@pytest.mark.parametrize(("free_gib", "expected_devices"), [(14.5, {1, "cpu"}), (23, {1})])
def test_llama_3_reserves_memory_on_own_gpu(free_gib, expected_devices, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(free_gib * GIB), 0))
    with torch.device("meta"):
        sizes = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
        model = LlamaForCausalLM(LlamaConfig(**sizes)).half()

    limits = get_language_model_placement(GPU, "auto")["max_memory"]
    device_map = infer_auto_device_map(model, limits, no_split_module_classes=["LlamaDecoderLayer"])

    module_sizes = compute_module_sizes(model)
    assert module_sizes[""] / GIB == pytest.approx(14.96, abs=0.01)  # 8.03 billion weights.
    assert set(device_map.values()) == expected_devices
    assert sum(module_sizes[name] for name in device_map if device_map[name] == 1) / GIB < free_gib - 3
    assert get_language_model_placement(GPU, "none") == {"device_map": GPU}


@pytest.mark.parametrize(("capability", "dtype"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_weights_dtype_is_float16_before_ampere(capability, dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)

    assert get_weights_dtype(GPU) == dtype
