import base64
import json

import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.data import problems
from cascade_hqp.data.loading import load_detection_dataset
from tests.support.files import get_labels, get_labels_by_split, write_file, write_image

CAT = ("cat", 10, 20, 30, 25)


def create_shape(kind="rectangle", points=((40, 45), (10, 20)), group=None):
    return {"label": "cat", "points": points, "group_id": group, "shape_type": kind, "flags": {}}


def write_labelme_file(path, shapes, image="a.jpg", data=None):
    document = {"version": "5.5.0", "shapes": shapes, "imagePath": image, "imageData": data}
    write_file(path, json.dumps({**document, "imageHeight": 50, "imageWidth": 100}))


@pytest.mark.parametrize(
    ("shapes", "box"),
    [
        ([create_shape()], CAT),
        ([create_shape("polygon", [(10, 20), (40, 30), (15, 45)])], CAT),
        (
            [
                create_shape("polygon", [(10, 20), (12, 25)], 0),
                create_shape("polygon", [(30, 30), (40, 45)], 0),
            ],
            CAT,
        ),
        ([create_shape("mask", [(10, 20), (39, 44)])], CAT),
        ([create_shape("circle", [(20, 20), (23, 24)])], ("cat", 15, 15, 10, 10)),
    ],
)
def test_converts_shapes_to_boxes(tmp_path, shapes, box):
    write_image(tmp_path / "images" / "a.jpg")
    write_labelme_file(
        tmp_path / "labels" / "a.json", [*shapes, create_shape("point", [(1, 1)])], "..\\images\\a.jpg"
    )

    for source in (tmp_path, tmp_path / "labels"):
        train = load_detection_dataset(source)["train"]
        assert get_labels(train) == {"a.jpg": [box]}
        assert problems.label_problems(train) == {problems.NOT_A_BOX: 1}


def test_reads_renamed_files_in_split_directories(tmp_path):
    for split, name in (("train", "b"), ("val", "c")):
        write_image(tmp_path / split / f"{name}.jpg")
        write_labelme_file(tmp_path / split / f"{name}.json", [create_shape()], "IMG_1.jpg")

    expected = {"train": {"b.jpg": [CAT]}, "validation": {"c.jpg": [CAT]}}
    assert get_labels_by_split(load_detection_dataset(tmp_path)) == expected


def test_uses_embedded_image_instead_of_external_file(tmp_path):
    embedded = base64.b64encode(write_image(tmp_path / "kept.png", color="blue").read_bytes()).decode()
    write_image(tmp_path / "private" / "a.png")
    write_labelme_file(tmp_path / "set" / "a.json", [create_shape()], "../private/a.png", embedded)

    train = load_detection_dataset(tmp_path / "set")["train"]

    assert get_labels(train) == {"a.png": [CAT]}
    assert train[0]["image"].getpixel((0, 0)) == (0, 0, 255)


def test_reports_invalid_shape(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_labelme_file(tmp_path / "a.json", [create_shape(), create_shape(points=[])])

    with pytest.raises(InputError, match=r"a.json: shapes\[1\]"):
        load_detection_dataset(tmp_path)


def test_excludes_reserved_labels_from_classes(tmp_path):
    write_image(tmp_path / "a.jpg")
    reserved_shapes = [create_shape() | {"label": label} for label in ("__ignore__", "_background_")]
    write_labelme_file(tmp_path / "a.json", [*reserved_shapes, create_shape()])

    train = load_detection_dataset(tmp_path)["train"]

    assert get_labels(train) == {"a.jpg": [CAT, CAT]}
    assert train[0]["objects"]["iscrowd"] == [False, True]
    assert problems.label_problems(train) == {problems.BACKGROUND_REGION: 1}
