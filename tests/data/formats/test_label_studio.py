import base64
import io
import json

import pytest
from PIL import Image

from cascade_hqp.data import problems
from cascade_hqp.data.loading import load_detection_dataset
from tests.support.files import get_labels, write_file, write_image

SIZE = {"original_width": 100, "original_height": 50}
RECTANGLE = {"x": 10, "y": 40, "width": 30, "height": 50, "rotation": 0}
LABELLED = {**RECTANGLE, "rectanglelabels": ["cat"]}
CAT = ("cat", 10, 20, 30, 25)


def create_annotation(*values, **more):
    return {"result": [{"id": "r", **SIZE, "from_name": "label", "value": v} for v in values], **more}


def create_task(*annotations, image="a.jpg"):
    return {"id": 1, "annotations": annotations, "data": {"image": image}}


def load_tasks(directory, tasks):
    write_file(directory / "project-1-at-2025-01-01.json", json.dumps(tasks))
    return load_detection_dataset(directory)["train"]


def encode_brush():
    """The RGBA values of `CAT`, as runs of one value with lengths of 16 bits."""
    runs = [(0, 20 * 100 + 10), *[(255, 30), (0, 70)] * 25, (0, 5 * 100 - 10)]
    bits = (
        f"{100 * 50 * 4:032b}{7:05b}" + "1111" * 4 + "".join(f"100{4 * n - 1:016b}{v:08b}" for v, n in runs)
    )
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


def encode_bitmask():
    mask, stream = Image.new("RGBA", (100, 50)), io.BytesIO()
    mask.paste((0, 0, 0, 255), (10, 20, 40, 45))
    mask.save(stream, "PNG")
    return "data:image/png;base64," + base64.b64encode(stream.getvalue()).decode()


# The curve between the first two vertices peaks at 3/4 of its control points' offset: y = 70 - 30.
VERTICES = [
    {"x": 10, "y": 70, "isBezier": True, "controlPoint2": {"x": 10, "y": 30}},
    {"x": 40, "y": 70, "isBezier": True, "controlPoint1": {"x": 40, "y": 30}},
    {"x": 25, "y": 90, "isBezier": False},
]


@pytest.mark.parametrize("is_minimal", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        [LABELLED],
        [{"vertices": VERTICES, "closed": True, "vectorlabels": ["cat"]}],
        [{"imageDataURL": encode_bitmask(), "bitmasklabels": ["cat"]}],
        [RECTANGLE, {**RECTANGLE, "labels": ["cat"]}],
        # From the corner (40, 20), 25 pixels of width point down and 30 of height point left.
        [{**LABELLED, "x": 40, "width": 25, "height": 60, "rotation": 90}],
        [{"points": [[10, 40], [40, 60], [15, 90]], "polygonlabels": ["cat"]}],
        [{"x": 25, "y": 65, "radiusX": 15, "radiusY": 25, "rotation": 0, "ellipselabels": ["cat"]}],
        [{"format": "rle", "rle": encode_brush(), "brushlabels": ["cat"]}],
    ],
)
def test_converts_regions_to_bounding_boxes(tmp_path, values, is_minimal):
    write_image(tmp_path / "a.jpg")
    minimal = {
        "image": "a.jpg",
        "id": 1,
        "label": [{**value, **SIZE} for value in values],
        "annotation_id": 1,
    }

    train = load_tasks(tmp_path, [minimal if is_minimal else create_task(create_annotation(*values))])

    assert (get_labels(train), problems.label_problems(train)) == ({"a.jpg": [CAT]}, {})


@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/3/1a2b3c4d-my_a.jpg",
        "/data/local-files/?d=set%5Cmy%20a.jpg",
        "https://example.com/bucket/my%20a.jpg?signature=1/2",
        "s3://bucket/my a.jpg",
    ],
)
def test_resolves_image_urls(tmp_path, url):
    write_image(tmp_path / "kittens" / "my a.jpg")

    assert get_labels(load_tasks(tmp_path, [create_task(create_annotation(LABELLED), image=url)])) == {
        "my a.jpg": [CAT]
    }


def test_scales_percentages_to_resized_image(tmp_path):
    write_image(tmp_path / "a.jpg", size=(200, 100))

    assert get_labels(load_tasks(tmp_path, [create_task(create_annotation(LABELLED))])) == {
        "a.jpg": [("cat", 20, 40, 60, 50)]
    }


def test_reads_only_completed_annotations(tmp_path, caplog):
    for name in "abcd":
        write_image(tmp_path / f"{name}.jpg")
    tasks = [
        create_task(
            create_annotation(LABELLED, updated_at="2025-02-01"), create_annotation(updated_at="2025-01-01")
        ),
        create_task(create_annotation(), image="b.jpg"),
        create_task(create_annotation(was_cancelled=True), image="c.jpg"),
        create_task(image="d.jpg") | {"predictions": [create_annotation(LABELLED)]},
    ]

    train = load_tasks(tmp_path, tasks)

    assert get_labels(train) == {"a.jpg": [CAT], "b.jpg": []}
    assert problems.label_problems(train) == {problems.MULTIPLE_ANNOTATIONS: 1}
    assert "leaving out 2 tasks" in caplog.text


@pytest.mark.parametrize(
    "value", [{"vertices": VERTICES, "closed": False, "vectorlabels": ["cat"]}, {"unknownlabels": ["cat"]}]
)
def test_reports_regions_without_box(tmp_path, value):
    write_image(tmp_path / "a.jpg")

    assert problems.label_problems(load_tasks(tmp_path, [create_task(create_annotation(value))])) == {
        problems.NOT_A_BOX: 1
    }
