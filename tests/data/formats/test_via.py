import csv
import io
import json
import math

import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.data import problems
from cascade_hqp.data.loading import load_detection_dataset
from tests.support.files import get_labels, write_file, write_image

RECTANGLE = {"name": "rect", "x": 10, "y": 20, "width": 30, "height": 25}
XYWH = (10, 20, 30, 25)


def build_entry(file_name, regions):
    regions = [{"shape_attributes": shape, "region_attributes": attributes} for shape, attributes in regions]
    return {"filename": file_name, "size": 9, "regions": regions, "file_attributes": {}}


def load_regions(directory, *regions):
    write_image(directory / "a.jpg")
    write_file(directory / "via.json", json.dumps({"a.jpg9": build_entry("a.jpg", regions)}))
    return load_detection_dataset(directory)["train"]


def format_csv(first_heading, delimiter):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows(
        [
            [first_heading, "file_size", "region_id", "region_shape_attributes", "region_attributes"],
            ["a.jpg", 9, 0, json.dumps(RECTANGLE), '{"animal": "cat"}'],
            ["b.jpg", 9, 0, "{}", "{}"],
        ]
    )
    return stream.getvalue()


ENTRIES = {
    "a.jpg9": build_entry("a.jpg", [(RECTANGLE, {"animal": "cat"})]),
    "b.jpg9": build_entry("b.jpg", []),
}
VERSION_1 = {key: entry | {"regions": dict(enumerate(entry["regions"]))} for key, entry in ENTRIES.items()}


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("export.json", json.dumps(ENTRIES)),
        ("version1.json", json.dumps(VERSION_1)),
        ("project.json", json.dumps({"_via_settings": {}, "_via_img_metadata": ENTRIES})),
        ("export.csv", format_csv("filename", ",")),
        ("version1.csv", format_csv("#filename", ",")),
        ("excel.csv", "\ufeff" + format_csv("File Name", ";")),
    ],
    ids=lambda value: value[:13],
)
def test_reads_each_export_format(tmp_path, file_name, text):
    write_image(tmp_path / "a.jpg")
    write_image(tmp_path / "b.jpg")
    file = write_file(tmp_path / file_name, text)

    for source in (tmp_path, file):
        assert get_labels(load_detection_dataset(source)["train"]) == {"a.jpg": [("cat", *XYWH)], "b.jpg": []}


def test_converts_via_shapes_to_bounding_boxes(tmp_path, caplog):
    shapes = [
        {"name": "polygon", "all_points_x": [10, 40, 20], "all_points_y": [20, 30, 45]},
        {"name": "circle", "cx": 50, "cy": 25, "r": 5},
        {"name": "ellipse", "cx": 50, "cy": 25, "rx": 20, "ry": 5, "theta": math.pi / 2},
        {"name": "point", "cx": 1, "cy": 1},
    ]

    train = load_regions(tmp_path, *((shape, {}) for shape in shapes))

    assert get_labels(train) == {
        "a.jpg": [("object", *XYWH), ("object", 45, 20, 10, 10), ("object", 45, 5, 10, 40)]
    }
    assert problems.label_problems(train) == {problems.NOT_A_BOX: 1}
    assert "no region attributes" in caplog.text


def test_selects_class_attribute_by_name(tmp_path):
    checkboxes = {"pose": "sitting", "label": {"cat": True, "dog": False}}

    train = load_regions(tmp_path, (RECTANGLE, checkboxes), (RECTANGLE, {"pose": "lying", "label": ""}))

    assert get_labels(train) == {"a.jpg": [("cat", *XYWH)]}
    assert problems.label_problems(train) == {problems.NO_CLASS: 1}


def test_rejects_ambiguous_class_attributes(tmp_path):
    with pytest.raises(InputError, match=r"via.json.*animal, pose could each be the class"):
        load_regions(tmp_path, (RECTANGLE, {"animal": "cat", "pose": "sitting"}))
