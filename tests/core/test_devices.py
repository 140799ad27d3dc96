import pytest
import torch

from cascade_hqp import InputError
from cascade_hqp.core import devices

# What a CUDA 13 build reports.
BUILDS = ["sm_75", "sm_80", "sm_90a", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def install_gpu(monkeypatch):
    def install_mock_gpu(capability, builds=BUILDS):
        answers = {"is_available": True, "device_count": 1, "get_device_name": "Tesla V100"}
        for name, answer in (
            answers | {"get_arch_list": builds, "get_device_capability": capability}
        ).items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        monkeypatch.delenv("ACCELERATE_USE_CPU")
        monkeypatch.setattr(devices, "PartialState", lambda cpu: "cpu" if cpu else "gpu")
        devices._has_usable_gpu.cache_clear()

    yield install_mock_gpu
    devices._has_usable_gpu.cache_clear()


@pytest.mark.parametrize(
    ("capability", "builds", "expected"),
    [
        ((6, 1), BUILDS, "cpu"),
        ((7, 0), BUILDS, "cpu"),
        ((7, 5), BUILDS, "gpu"),
        ((8, 9), BUILDS, "gpu"),
        ((13, 0), BUILDS, "gpu"),
        ((12, 0), ["sm_70", "sm_90"], "cpu"),
        ((9, 0), ["gfx90a"], "gpu"),
    ],
)
def test_selects_gpu_only_with_compatible_kernels(install_gpu, caplog, capability, builds, expected):
    install_gpu(capability, builds)
    assert devices.get_process_state() == expected
    assert ("was not built for the Tesla V100" in caplog.text) == (expected == "cpu")


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "hpu"])
def test_rejects_unavailable_device(name):
    with pytest.raises(InputError, match=f"'{name}' is not available"):
        devices.resolve_device(name)
