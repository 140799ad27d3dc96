import json
import os
from xml.etree import ElementTree

import datasets
import pytest
from datasets import List, Value
from PIL import Image
from pycocotools.coco import COCO
from typer.testing import CliRunner

from cascade_hqp.cli import app
from cascade_hqp.core.errors import InputError
from cascade_hqp.data import problems
from cascade_hqp.data.classes import category_ids
from cascade_hqp.data.formats.parquet import get_shard_path, write_card, write_shard
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import (
    BOXES_FEATURE,
    class_names,
    create_detection_features,
    find_model_labelled_rows,
)
from cascade_hqp.data.writers import save_detection_dataset
from tests.support.files import format_coco_json, get_labels, get_labels_by_split, write_file, write_image

FORMATS = ["coco", "voc", "yolo", "parquet"]
CLASSES = {1: "zebra", 3: "no", 7: "unused", 90: "<b>R&D: 猫</b>"}


@pytest.fixture
def source(tmp_path):
    splits = {
        "train": {
            "a.jpg": [(90, (10, 20, 30, 25)), (1, (0, 0, 100, 50)), (1, (5, 5, 0, 0))],
            "b.png": [],
        },
        "val": {"c é.JPG": [(3, (99, 49, 1, 1))]},
    }
    for split, boxes in splits.items():
        for name in boxes:
            write_image(tmp_path / "source" / split / name)
        write_file(tmp_path / "source" / f"{split}.json", format_coco_json(boxes, CLASSES))
    return tmp_path / "source"


def row(file_name="a.png", **objects):
    one = {"bbox": [[1, 2, 3, 4]], "category": [0], "area": [12], "iscrowd": [False], "difficult": [False]}
    image = Image.new("RGB", (100, 50))
    return {
        "image": image,
        "image_id": 1,
        "file_name": file_name,
        "width": 100,
        "height": 50,
        "objects": one | objects,
    }


def stored(directory, rows, features=None):
    write_shard(get_shard_path(directory, "train", 0), rows, features or create_detection_features(["cat"]))
    return load_detection_dataset(directory)["train"]


@pytest.mark.parametrize("to", FORMATS)
def test_preserves_labels_in_round_trip(source, tmp_path, to):
    result = CliRunner().invoke(app, ["convert", str(source), "--to", to, "--out", str(tmp_path / "out")])

    assert result.exit_code == 0, result.exception
    before, after = load_detection_dataset(source), load_detection_dataset(tmp_path / "out")
    assert get_labels_by_split(after) == get_labels_by_split(before)
    assert class_names(after["validation"]) == list(CLASSES.values())
    assert after["train"][0]["image"].tobytes() == before["train"][0]["image"].tobytes()
    if to in ("coco", "parquet"):
        assert category_ids(after["train"]) == list(CLASSES)
        assert after["train"]["image_id"][:] == [10, 20]
    if to == "parquet":
        assert problems.label_problems(after["train"]) == {problems.NO_AREA: 1}


def test_writes_files_that_other_libraries_read(source, tmp_path):
    for to in ("coco", "parquet"):
        save_detection_dataset(load_detection_dataset(source), tmp_path / to, to=to)
    (source / "train" / "a.jpg").unlink()

    coco = COCO(tmp_path / "coco/annotations/instances_train.json")
    reference_model = datasets.load_dataset(str(tmp_path / "parquet"))

    assert (coco.anns[1]["bbox"], coco.anns[1]["category_id"]) == ([10, 20, 30, 25], 90)
    assert reference_model["train"][0]["image"].size == (100, 50)
    assert category_ids(reference_model["validation"]) == list(CLASSES)


@pytest.mark.parametrize("to", FORMATS)
def test_preserves_supported_flags(tmp_path, to):
    duplicated = {key: values * 2 for key, values in row()["objects"].items()}
    flags = {"iscrowd": [True, False], "difficult": [False, True]}
    save_detection_dataset(stored(tmp_path / "in", [row(**duplicated | flags)]), tmp_path / "out", to=to)

    objects = load_detection_dataset(tmp_path / "out")["train"][0]["objects"]

    assert {key: objects[key] for key in flags} == (
        flags if to != "yolo" else {key: [False] for key in flags}
    )


@pytest.mark.parametrize("to", FORMATS[:3])
def test_sanitizes_output_file_names(tmp_path, to):
    names = [
        "a.png",
        "A.PNG",
        "x/a.png",
        "../../up.png",
        str(tmp_path / "abs.png"),
        "..",
        ".hidden.png",
        "#\n.sh",
    ]
    rows = [row(name, bbox=[[n, 2, 3, 4]]) | {"image_id": n} for n, name in enumerate([*names, "é" * 300])]

    save_detection_dataset(stored(tmp_path / "in", rows), tmp_path / "out", to=to)

    loaded = get_labels(load_detection_dataset(tmp_path / "out")["train"])
    assert sorted(boxes[0][1] for boxes in loaded.values()) == list(range(9))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


def test_preserves_extra_columns(tmp_path):
    features = create_detection_features(["cat"], with_scores=True)
    features.update(
        proposals={"bbox": BOXES_FEATURE, "score": List(Value("float32"))},
        prompt=Value("string"),
        seed=Value("int64"),
    )
    extras = {"proposals": {"bbox": [[1, 1, 2, 2]], "score": [0.25]}, "prompt": "a cat", "seed": 7}
    train = stored(tmp_path / "in", [row(score=[0.5]) | extras], features)
    for to in ("parquet", "coco"):
        save_detection_dataset(train, tmp_path / to, to=to)

    repeated, coco = (load_detection_dataset(tmp_path / to)["train"][0] for to in ("parquet", "coco"))

    assert {key: repeated[key] for key in extras} == extras
    assert repeated["objects"]["score"] == coco["objects"]["score"] == [0.5]


def test_repairs_invalid_boxes_in_native_schema(tmp_path):
    features = create_detection_features(["cat"], ids=[5])
    features["seed"] = Value("int64")

    train = stored(tmp_path, [row(bbox=[[90, 2, 30, 4]]) | {"seed": 7}], features)

    assert get_labels(train) == {"a.png": [("cat", 90, 2, 10, 4)]}
    assert (train[0]["seed"], category_ids(train)) == (7, [5])


def test_invalidates_cache_for_rewritten_shards(tmp_path):
    directory = tmp_path / "set"
    for x in (1, 2):
        shard = get_shard_path(directory, "train", 0)
        write_shard(shard, [row(bbox=[[x, 2, 3, 4]])], create_detection_features(["cat"]))
        write_shard(get_shard_path(directory, "train", 5), [], create_detection_features(["cat"]))
        os.utime(shard, (0, 0))
        write_card(directory)

        for dataset in (load_detection_dataset(directory), datasets.load_dataset(str(directory))):
            assert dataset["train"][0]["objects"]["bbox"] == [[x, 2, 3, 4]]


def test_writes_atomically_without_overwriting(source, tmp_path, monkeypatch):
    dataset = load_detection_dataset(source)
    with pytest.raises(InputError, match="already exists"):
        save_detection_dataset(dataset, source, to="coco")

    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("shutil.copyfile", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save_detection_dataset(dataset, tmp_path / "out", to="voc")

    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_writes_ignore_regions_separately(tmp_path, caplog):
    objects = {key: values * 3 for key, values in row()["objects"].items()}
    objects |= {"iscrowd": [True, True, False], "score": [0.25, 1, 0.75]}
    train = stored(tmp_path / "in", [row(**objects)], create_detection_features(["cat"], with_scores=True))
    for to in FORMATS[:3]:
        save_detection_dataset(train, tmp_path / to, to=to)

    coco = json.loads((tmp_path / "coco/annotations/instances_train.json").read_text())
    voc = ElementTree.parse(tmp_path / "voc/Annotations/a.xml")
    assert [(entry["iscrowd"], entry["score"]) for entry in coco["annotations"]] == [(1, 1), (0, 0.75)]
    assert [entry["score"] for entry in coco["ignore_regions"]] == [0.25]
    assert [score.text for score in voc.findall("object/score")] == ["1", "0.75"]
    assert [score.text for score in voc.findall("ignore_region/score")] == ["0.25"]
    assert len((tmp_path / "yolo/labels/train/a.txt").read_text().splitlines()) == 1
    assert (tmp_path / "yolo/labels/train/a.scores").read_text() == "0.75\n"
    assert "2 crowd or doubtful regions are omitted" in caplog.text


@pytest.mark.parametrize("to", FORMATS)
def test_preserves_model_labelled_rows(tmp_path, to):
    rows = [row("a.png", score=[0.75]), row("b.png", score=[1]) | {"image_id": 2}]
    train = stored(tmp_path / "in", rows, create_detection_features(["cat"], with_scores=True))

    save_detection_dataset(train, tmp_path / "out", to=to)

    assert find_model_labelled_rows(load_detection_dataset(tmp_path / "out")["train"]).tolist() == [
        True,
        False,
    ]
