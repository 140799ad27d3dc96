import shutil

import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.writers import save_detection_dataset
from tests.support.files import (
    format_coco_json,
    format_voc_object,
    format_voc_xml,
    get_labels_by_split,
    write_file,
    write_image,
)

BOX = (10, 20, 30, 25)
EXPECTED = {"train": {"a.jpg": [("cat", *BOX)]}}


def write_coco(directory, name="labels.json", box=BOX):
    write_image(directory / "a.jpg")
    return write_file(directory / name, format_coco_json({"a.jpg": [(1, box)]}, {1: "cat"}))


@pytest.fixture
def converted(tmp_path):
    save_detection_dataset(
        load_detection_dataset(write_coco(tmp_path / "old", box=(1, 1, 5, 5))), tmp_path / "parquet"
    )
    return tmp_path / "parquet"


def test_selects_format_by_name(tmp_path):
    write_coco(tmp_path)
    write_file(tmp_path / "a.xml", format_voc_xml(format_voc_object("dog")))
    write_file(tmp_path / "a.txt", "7 0.25 0.65 0.3 0.5")

    with pytest.raises(InputError, match=r"several sets.*labels.json.*a.xml.*a.txt.*:coco"):
        load_detection_dataset(tmp_path)
    for choice, name in (("coco", "cat"), ("voc", "dog"), ("yolo", "7")):
        assert get_labels_by_split(load_detection_dataset(f"{tmp_path}:{choice}")) == {
            "train": {"a.jpg": [(name, *BOX)]}
        }


def test_reports_parquet_copy_as_second_label_set(tmp_path, converted):
    write_coco(tmp_path / "set")
    shutil.copytree(converted, tmp_path / "set" / "data" / "old")

    with pytest.raises(InputError, match=r"several sets.*labels.json.*old/data/train-00000"):
        load_detection_dataset(tmp_path / "set")


def test_rejects_multiple_dataset_versions(tmp_path, converted):
    for version in ("v1", "v2"):
        shutil.copytree(converted, tmp_path / "sets" / version)
        write_coco(tmp_path / "coco" / version)
    for name in ("train-00000", "train-00000 copy"):
        write_file(
            tmp_path / "copies" / f"{name}.parquet", (converted / "data/train-00000.parquet").read_bytes()
        )

    for directory, message in (("sets", "v1.*v2"), ("coco", "v1.*v2"), ("copies", "00000 copy")):
        with pytest.raises(InputError, match=message):
            load_detection_dataset(tmp_path / directory)


def test_selects_shards_from_card(converted, caplog):
    write_file(
        converted / "data/old/train-00000.parquet", (converted / "data/train-00000.parquet").read_bytes()
    )

    assert len(load_detection_dataset(converted)["train"]) == 1
    assert "old/train-00000.parquet" in caplog.text


def test_accepts_consistent_combined_annotation_file(tmp_path):
    write_coco(tmp_path, "train.json")
    write_coco(tmp_path, "all.json")
    assert get_labels_by_split(load_detection_dataset(tmp_path)) == EXPECTED

    write_coco(tmp_path, "all.json", box=(1, 1, 5, 5))
    with pytest.raises(InputError, match=r"train.json and .*all.json both label"):
        load_detection_dataset(tmp_path)


def test_rejects_two_yolo_label_directories(tmp_path):
    write_image(tmp_path / "images" / "a.jpg")
    write_file(tmp_path / "classes.txt", "cat")
    write_file(tmp_path / "labels" / "a.txt", "0 0.5 0.5 0.1 0.1")
    write_file(tmp_path / "labels_v2" / "a.txt", "0 0.25 0.65 0.3 0.5")

    with pytest.raises(InputError, match=r"several sets.*labels/a.txt.*labels_v2/a.txt"):
        load_detection_dataset(tmp_path)
    assert get_labels_by_split(load_detection_dataset(tmp_path / "labels_v2")) == EXPECTED


def test_warns_of_unrelated_files(tmp_path, caplog):
    write_coco(tmp_path)
    write_image(tmp_path / "forgotten.jpg")
    others = {"test.json": '{"images": ["a.jpg"]}', "pom.xml": "<project/>", "results.csv": "epoch,loss\n1,2"}
    others["detections.csv"] = "\ufefffile,frame,seconds,label,xmin,ymin,xmax,ymax\na.jpg,,,cat,1,2,3,4"
    for name, text in others.items():
        write_file(tmp_path / name, text)

    assert get_labels_by_split(load_detection_dataset(tmp_path)) == EXPECTED
    assert "Ignoring 4 files" in caplog.text
    assert "Leaving out 1 images" in caplog.text


def test_warns_of_duplicate_images_across_splits(tmp_path, caplog):
    for name, color in (("train/a", "red"), ("train/b", "blue"), ("val/c", "red"), ("val/d", "green")):
        write_file(
            write_image(tmp_path / "set" / f"{name}.bmp", color=color).with_suffix(".xml"),
            format_voc_xml(format_voc_object()),
        )

    save_detection_dataset(load_detection_dataset(tmp_path / "set"), tmp_path / "parquet")
    load_detection_dataset(tmp_path / "parquet")

    warning = "1 images of the validation split are also in the train split, which inflates its scores"
    assert caplog.messages == [f"{warning}: c.bmp (as a.bmp)."] * 2


def test_labels_survive_two_conversions(cli, tmp_path):
    cli("convert", write_coco(tmp_path / "a"), "--out", tmp_path / "b")
    cli("convert", tmp_path / "b", "--out", tmp_path / "c")

    assert get_labels_by_split(load_detection_dataset(tmp_path / "c")) == EXPECTED
