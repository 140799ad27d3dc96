import os
import time
from random import Random

import pytest
import torch

from cascade_hqp import InputError
from cascade_hqp.io import caches
from cascade_hqp.io.atomic import write_file
from cascade_hqp.io.tensor_cache import TensorCache

TENSORS = {"values": torch.arange(2500.0), "empty": torch.empty(0, 4)}  # 10 kB.


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CASCADE_HQP_CACHE", str(tmp_path))


def get_directory(index, calls=None):
    def fill(directory):
        (calls if calls is not None else []).append(index)
        write_file(directory / "rows", bytes([index]) * 100_000)

    return caches.get_or_create_cache_directory("datasets", f"{index:016x}", fill)


def flip_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, (1, 1))


DAMAGES = {
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:5000]),
    "empty": lambda path: path.write_bytes(b""),
    "deleted": os.unlink,
    "flipped": flip_byte,
    "emptied directory": lambda path: [file.unlink() for file in path.parent.iterdir()],
}


def test_counts_and_clears_only_cache_entries(tmp_path, cli):
    user_files = [tmp_path / "datasets" / name for name in ("birds/a.jpg", "ab/notes.txt", f"{'a' * 32}.jpg")]
    for path in user_files:
        write_file(path, "mine")
    for section in ("proposals", "features"):
        write_file(TensorCache(section).get_path("ab" * 32), bytes(100_000))
    for section in ("datasets", "starter", "starter"):
        caches.get_or_create_cache_directory(
            section, "cd" * 8, lambda directory: write_file(directory / "file", bytes(500_000))
        )
    write_file(tmp_path / "datasets" / ".partial-killed" / "rows.arrow", bytes(300_000))

    assert "5 entries, 1.5 MB" in cli("cache").stdout
    assert "deleted 5 entries, 1.5 MB" in cli("cache", "--clear").stdout
    assert {path for path in tmp_path.rglob("*") if path.is_file()} == set(user_files)


@pytest.mark.parametrize("damage", DAMAGES)
def test_rebuilds_corrupt_directory_entry(damage):
    calls = []
    DAMAGES[damage](get_directory(7, calls) / "rows")

    for _ in range(2):
        assert (get_directory(7, calls) / "rows").read_bytes() == b"\7" * 100_000
    assert calls == [7, 7]


def test_keeps_entry_with_changed_mtime():
    calls = []
    os.utime(get_directory(7, calls) / "rows", (1, 1))
    get_directory(7, calls)
    assert calls == [7]


@pytest.mark.parametrize("damage", DAMAGES)
def test_treats_corrupt_tensor_entry_as_miss(damage):
    cache, digest = TensorCache("features"), "ab" * 32
    cache.write_tensors(digest, TENSORS)
    torch.testing.assert_close(cache.read_tensors(digest), TENSORS)

    DAMAGES[damage](cache.get_path(digest))

    assert cache.read_tensors(digest) is None


def test_evicts_least_recently_used_tensors(monkeypatch):
    monkeypatch.setenv("CASCADE_HQP_CACHE_FEATURES_GB", str(256 * 25_000 / 1e9))  # Two entries a bucket.
    cache, digests = TensorCache("features"), [f"{index:064x}" for index in range(3)]
    for index, digest in enumerate(digests[:2]):
        cache.write_tensors(digest, TENSORS)
        os.utime(cache.get_path(digest), (index, index))

    cache.read_tensors(digests[0])
    cache.write_tensors(digests[2], TENSORS)

    assert [cache.get_path(digest).exists() for digest in digests] == [True, False, True]


def test_enforces_section_size_limit(monkeypatch):
    monkeypatch.setenv("CASCADE_HQP_CACHE_PROPOSALS_GB", "0.003")
    cache, random = TensorCache("proposals"), Random(0)
    for _ in range(400):  # 4 MB.
        cache.write_tensors(random.randbytes(32).hex(), TENSORS)
    assert 1_500_000 < caches.get_cache_usage("proposals")[1] <= 3_000_000


def test_evicts_only_unleased_directory_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("CASCADE_HQP_CACHE_DATASETS_GB", "0.00035")  # Three entries.
    write_file(tmp_path / "datasets" / "birds" / "a.jpg", "mine")
    directories = [get_directory(index) for index in range(3)]
    for index, directory in enumerate(directories):
        if index:
            del caches._leases[directory]  # As when the process that used it has exited.
        os.utime(directory, (index, index))

    directories.append(get_directory(3))

    assert [directory.exists() for directory in directories] == [True, False, True, True]
    assert (tmp_path / "datasets" / "birds" / "a.jpg").exists()


def test_deletes_only_stale_partial_entries(tmp_path):
    abandoned, recent = (tmp_path / "datasets" / f".partial-{name}" for name in ("abandoned", "recent"))
    abandoned.mkdir(parents=True)
    recent.mkdir()
    with caches.create_temporary_directory() as scratch:
        for directory in (abandoned, scratch.parent):
            os.utime(directory, (time.time() - 2 * 86_400,) * 2)
        get_directory(0)
        assert [directory.exists() for directory in (abandoned, recent, scratch)] == [False, True, True]


def test_rejects_invalid_size_limit(monkeypatch):
    monkeypatch.setenv("CASCADE_HQP_CACHE_DATASETS_GB", "5GB")
    with pytest.raises(InputError, match=r"CASCADE_HQP_CACHE_DATASETS_GB .* got '5GB'"):
        get_directory(0)
