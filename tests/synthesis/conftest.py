import pytest

from cascade_hqp.synthesis import run


@pytest.fixture(autouse=True)
def disable_garbage_collection(monkeypatch):
    """With PyTorch loaded a collection takes longer than a tiny model's whole stage."""
    monkeypatch.setattr(run, "release_memory", lambda: None)
