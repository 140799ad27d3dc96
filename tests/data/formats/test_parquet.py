import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cascade_hqp.data.formats import parquet
from cascade_hqp.data.ignore_regions import merge_ignore_regions
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import create_detection_features
from cascade_hqp.io import caches, shards
from tests.support.tiny import create_noise_image

STORED = Path(__file__).parents[2] / "stored" / "dataset-1"


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CASCADE_HQP_CACHE", str(tmp_path / "cache"))


def create_dataset(sizes):
    objects = {key: [] for key in ("bbox", "category", "area", "iscrowd", "difficult")}
    cells = {"file_name": "a.jpg", "width": 1, "height": 1, "objects": objects}
    rows = [
        {"image": {"bytes": bytes([index]) * size, "path": None}, "image_id": index, **cells}
        for index, size in enumerate(sizes)
    ]
    return datasets.Dataset.from_list(rows, create_detection_features(["cat"]))


def get_row_group_sizes(shard):
    metadata = pq.read_metadata(shard)
    return [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]


def test_limits_row_group_and_shard_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "ROW_GROUP_BYTES", 10_000)
    monkeypatch.setattr(parquet, "_SHARD_BYTES", 30_000)

    parquet.write_parquet({"train": create_dataset([6000] * 7 + [50_000] + [1] * 60)}, tmp_path / "out")

    assert list(map(get_row_group_sizes, sorted(tmp_path.glob("out/data/*")))) == [[2, 2, 2], [2], [50, 10]]


def test_loads_shards_from_overflow_directories_in_order(tmp_path, monkeypatch):
    for name, value in {"ROW_GROUP_BYTES": 1, "_SHARD_BYTES": 1, "_SHARDS_PER_DIRECTORY": 2}.items():
        monkeypatch.setattr(parquet, name, value)
    output_directory = tmp_path / "out"

    parquet.write_parquet(
        {"train": create_dataset([1] * 5), "test": create_dataset([1] * 3)}, output_directory
    )

    assert [path.name for path in output_directory.glob("data/train_002/*")] == ["train-00004.parquet"]
    for loaded in (load_detection_dataset(output_directory), datasets.load_dataset(str(output_directory))):
        assert (loaded["train"]["image_id"][:], loaded["test"]["image_id"][:]) == ([0, 1, 2, 3, 4], [0, 1, 2])


def test_reads_large_row_group_in_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "ROW_GROUP_BYTES", 25_000)
    pq.write_table(pa.table({"image": [bytes([n]) * 10_000 for n in range(5)]}), tmp_path / "a.parquet")

    assert list(map(len, shards.read_batches(tmp_path / "a.parquet"))) == [2, 2, 1]


def test_reuses_cache_after_rename_or_chmod(tmp_path):
    directory = shutil.copytree(STORED, tmp_path / "first")
    rows = load_detection_dataset(directory)["train"].to_dict()
    usage = caches.get_cache_usage("datasets")

    directory = directory.rename(tmp_path / "second")
    (directory / "data" / "train-00000.parquet").chmod(0o400)

    assert load_detection_dataset(directory)["train"].to_dict() == rows
    assert (len(rows["image"]), usage[0], caches.get_cache_usage("datasets")) == (2, 1, usage)


def test_rebuilds_truncated_cache_entry(tmp_path):
    expected = load_detection_dataset(STORED)["train"].to_dict()
    (arrow_file,) = tmp_path.glob("cache/datasets/*/rows.arrow")
    arrow_file.write_bytes(arrow_file.read_bytes()[:3000])

    assert load_detection_dataset(STORED)["train"].to_dict() == expected


# A label, a true crowd and a doubtful box.
SCORED_OBJECTS = {
    "bbox": [[1, 2, 3, 4], [5, 6, 7, 8], [9, 9, 2, 2]],
    "category": [0, 1, 1],
    "area": [12, 56, 4],
    "iscrowd": [False, True, True],
    "difficult": [False] * 3,
    "score": [0.75, 1.0, 0.25],
}
SCORED_FEATURES = create_detection_features(["cat", "dog"], with_scores=True)


def create_scored_row(index):
    cells = {"image_id": index, "file_name": f"{index}.png", "width": 20, "height": 20}
    return {**cells, "image": create_noise_image(20, 20, index), "objects": SCORED_OBJECTS}


def test_stores_ignore_regions_outside_objects(tmp_path):
    parquet.write_shard(
        parquet.get_shard_path(tmp_path / "out", "train", 0), [create_scored_row(0)], SCORED_FEATURES
    )
    parquet.write_card(tmp_path / "out")

    stored_dataset = datasets.load_dataset(str(tmp_path / "out"))["train"]

    assert (stored_dataset[0]["objects"]["score"], stored_dataset[0]["ignore_regions"]["bbox"]) == (
        [0.75, 1],
        [[9, 9, 2, 2]],
    )
    for dataset in (load_detection_dataset(tmp_path / "out")["train"], merge_ignore_regions(stored_dataset)):
        assert dataset.features == SCORED_FEATURES
        assert dataset[0]["objects"] == SCORED_OBJECTS


def test_reads_shards_with_and_without_ignore_regions(tmp_path):
    old_shard = parquet.get_shard_path(tmp_path / "out", "train", 0)
    parquet.write_shard(
        parquet.get_shard_path(tmp_path / "out", "train", 1), [create_scored_row(1)], SCORED_FEATURES
    )
    datasets.Dataset.from_list([create_scored_row(0)], SCORED_FEATURES).to_parquet(old_shard)

    assert merge_ignore_regions(parquet.read_shards([old_shard]))["objects"][:] == [SCORED_OBJECTS]
    assert load_detection_dataset(tmp_path / "out")["train"]["objects"][:] == [SCORED_OBJECTS] * 2


def test_reads_stored_dataset_with_ignore_regions():
    assert load_detection_dataset(STORED.with_name("dataset-2"))["train"]["objects"][:] == [SCORED_OBJECTS]
