import json

import pytest
from datasets import Dataset

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import iterate_undecoded_rows
from tests.support.files import (
    format_coco_json,
    format_voc_object,
    format_voc_xml,
    get_labels_by_split,
    write_file,
    write_image,
)

BOX = (10, 30, 30, 15)
ROW = "0 0.25 0.75 0.3 0.3"
EXPECTED = {"train": {"a.jpg": [("cat", *BOX)]}}


def write_coco(directory, name):
    write_file(directory / "labels.json", format_coco_json({name: [(1, BOX)]}, {1: "cat"}))


def write_voc(directory, name):
    write_file(
        directory / "a.xml", format_voc_xml(format_voc_object(corners=(10, 30, 40, 45)), filename=name)
    )


def write_table(directory, name):
    write_file(directory / "labels.csv", f"{name},10,30,40,45,cat")


def write_metadata(directory, name):
    write_file(
        directory / "metadata.jsonl", json.dumps({"file_name": name, "bbox": [BOX], "category": ["cat"]})
    )


def write_parquet(directory, name):
    row = {"image": {"bytes": None, "path": name}, "objects": {"bbox": [BOX], "category": ["cat"]}}
    Dataset.from_list([row]).to_parquet(directory / "data" / "train-00000.parquet")


def write_darknet(directory, name):
    write_file(directory / "train.txt", name)
    write_file(directory / "classes.txt", "cat")
    write_file(directory / "labels" / "a.txt", ROW)


def write_ultralytics(directory, name):
    write_file(directory / "data.yaml", f"train: {name.rpartition('/')[0]}\nnames: [cat]")
    write_file(directory / "labels" / "a.txt", ROW)


@pytest.mark.parametrize("method", ["relative", "absolute", "linked file", "linked folder"])
@pytest.mark.parametrize(
    "write_labels",
    [write_coco, write_voc, write_table, write_metadata, write_parquet, write_darknet, write_ultralytics],
)
def test_requires_images_option_for_external_images(tmp_path, write_labels, method):
    outside, root = write_image(tmp_path / "photos" / "a.jpg"), tmp_path / "set"
    root.mkdir()
    if method == "linked file":
        (root / "images").mkdir()
        (root / "images" / "a.jpg").symlink_to(outside)
    elif method == "linked folder":
        (root / "images").symlink_to(outside.parent)
    write_labels(root, {"relative": "../photos/a.jpg", "absolute": str(outside)}.get(method, "images/a.jpg"))

    with pytest.raises(InputError, match="--images"):
        load_detection_dataset(root)
    assert get_labels_by_split(load_detection_dataset(root, images=outside.parent)) == EXPECTED


@pytest.mark.parametrize(
    "write_labels", [write_coco, write_voc, write_table, write_parquet, write_darknet, write_ultralytics]
)
def test_resolves_images_in_images_option(tmp_path, write_labels):
    write_image(tmp_path / "elsewhere" / "a.jpg")
    write_labels(tmp_path / "set", "images/a.jpg")

    assert (
        get_labels_by_split(load_detection_dataset(tmp_path / "set", images=[tmp_path / "elsewhere"]))
        == EXPECTED
    )


def test_searches_siblings_only_for_label_directories(tmp_path):
    write_image(tmp_path / "train" / "images" / "a.jpg")
    for name in ("annotations", "downloaded"):
        write_coco(tmp_path / name, "../train/images/a.jpg")
    write_ultralytics(tmp_path / "project", "../train/images/a.jpg")

    for name in ("annotations", "project"):
        assert get_labels_by_split(load_detection_dataset(tmp_path / name)) == EXPECTED
    with pytest.raises(InputError, match="outside the dataset"):
        load_detection_dataset(tmp_path / "downloaded")


def test_excludes_unlabelled_external_images(tmp_path):
    write_image(tmp_path / "home" / "a.jpg")
    write_image(tmp_path / "home" / "passport.jpg")
    write_file(tmp_path / "set" / "a.txt", ROW)
    write_file(tmp_path / "set" / "classes.txt", "cat")

    assert get_labels_by_split(load_detection_dataset(tmp_path / "set", images=tmp_path / "home")) == EXPECTED


def test_uses_local_images_of_copied_dataset(tmp_path):
    original, own_files = (
        write_image(tmp_path / "old/images/a.jpg"),
        write_image(tmp_path / "new/images/a.jpg", color="blue"),
    )
    write_coco(tmp_path / "new", str(original))

    assert next(iterate_undecoded_rows(load_detection_dataset(tmp_path / "new")["train"]))["image"][
        "path"
    ] == str(own_files)


def test_loads_symlinked_dataset_and_hub_snapshot(tmp_path):
    snapshot = tmp_path / "snapshots" / "abc"
    write_coco(snapshot, "a.jpg")
    (snapshot / "a.jpg").symlink_to(write_image(tmp_path / "blobs" / "0f.jpg"))
    (tmp_path / "link").symlink_to(snapshot)

    assert get_labels_by_split(load_detection_dataset(tmp_path / "link")) == EXPECTED


def test_rejects_local_paths_in_hub_dataset(tmp_path, monkeypatch):
    row = {
        "image": str(write_image(tmp_path / "passport.jpg")),
        "objects": {"bbox": [BOX], "category": ["cat"]},
    }
    monkeypatch.setattr(
        "cascade_hqp.data.loading.load_dataset", lambda _: {"train": Dataset.from_list([row])}
    )

    with pytest.raises(InputError, match="outside the dataset"):
        load_detection_dataset("owner/set")


def test_rejects_external_class_name_file(tmp_path):
    write_image(tmp_path / "set" / "a.jpg")
    write_file(tmp_path / "set" / "a.txt", ROW)
    write_file(tmp_path / "set" / "data.yaml", f"names: {write_file(tmp_path / 'diary.txt', 'private')}")

    with pytest.raises(InputError, match="outside the dataset"):
        load_detection_dataset(tmp_path / "set")
