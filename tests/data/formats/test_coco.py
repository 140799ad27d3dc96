import json

import numpy as np
import pytest
from pycocotools.coco import COCO

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.classes import category_ids
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import class_names, get_coco_category_ids, get_image_ids, iterate_undecoded_rows
from tests.support.files import format_coco_json, get_labels, write_file, write_image

BOX = (10, 20, 30, 25)


@pytest.mark.parametrize(
    ("annotations", "images"),
    [
        ("annotations/instances_{}2017.json", "{}2017"),  # Official
        ("annotations/instances_{}.json", "images/{}"),  # CVAT
        ("{}/_annotations.coco.json", "{}"),  # Roboflow
        ("{}/labels.json", "{}/data"),  # FiftyOne
    ],
)
def test_reads_common_layouts_with_repeated_file_names(tmp_path, annotations, images):
    for split, size in (("train", (100, 50)), ("val", (200, 80))):
        write_image(tmp_path / images.format(split) / "a.jpg", size)
        write_file(
            tmp_path / annotations.format(split), format_coco_json({"a.jpg": [(1, BOX)]}, {1: "cat"}, size)
        )
    write_file(tmp_path / "annotations/captions_val2017.json", '{"images": [], "annotations": []}')

    dataset = load_detection_dataset(tmp_path)
    single = load_detection_dataset(tmp_path / annotations.format("val"))

    train_directory = images.format("train").removeprefix("images/")  # Names stay distinct across splits.
    assert {split: d["width"][:] for split, d in dataset.items()} == {"train": [100], "validation": [200]}
    assert [d["width"][:] for d in single.values()] == [[200]]
    assert get_labels(dataset["train"]) == {f"{train_directory}/a.jpg": [("cat", *BOX)]}


def test_matches_pycocotools(tmp_path):
    rng = np.random.default_rng(0)
    boxes = {f"{n}.jpg": [(int(rng.choice([1, 3])), rng.uniform(1, 24, 4).tolist())] * n for n in range(4)}
    document = json.loads(format_coco_json(boxes, {1: "cat", 3: "dog"}))
    for n, annotation in enumerate(document["annotations"]):
        annotation.update(id=n, iscrowd=n % 2, area=n + 0.5, segmentation=[[1, 1, 2, 2, 3, 1]])
    for name in boxes:
        write_image(tmp_path / name)
    reference = COCO(write_file(tmp_path / "a.json", json.dumps(document)))

    train = load_detection_dataset(tmp_path)["train"]

    assert train["image_id"][:] == reference.getImgIds()
    for row in iterate_undecoded_rows(train):
        expected, objects = reference.imgToAnns[row["image_id"]], row["objects"]
        np.testing.assert_allclose(objects["bbox"], [a["bbox"] for a in expected], atol=1e-4)
        assert [category_ids(train)[c] for c in objects["category"]] == [a["category_id"] for a in expected]
        assert objects["area"] == [a["area"] for a in expected]
        assert objects["iscrowd"] == [a["iscrowd"] for a in expected]


@pytest.mark.parametrize("ids", [[0, 1], [1, 2], [1, 3, 90]])
def test_preserves_category_ids_through_select_and_map(tmp_path, ids):
    categories = {id_: f"class {id_}" for id_ in reversed(ids)}  # The first id is a parent that nothing uses.
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.json", format_coco_json({"a.jpg": [(ids[-1], BOX)]}, categories))

    train = load_detection_dataset(tmp_path)["train"].select([0]).map(lambda row: {"extra": 1})

    assert category_ids(train) == ids
    assert class_names(train) == [f"class {id_}" for id_ in ids]
    assert get_labels(train) == {"a.jpg": [(f"class {ids[-1]}", *BOX)]}


def test_merges_unused_parent_category(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.json", format_coco_json({"a.jpg": [(1, BOX)]}, {0: "cat", 1: "cat"}))

    train = load_detection_dataset(tmp_path)["train"]

    assert (class_names(train), category_ids(train)) == (["cat"], [1])


def test_matches_split_classes_by_name(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_image(tmp_path / "b.jpg")
    write_file(tmp_path / "train.json", format_coco_json({"a.jpg": [(1, BOX)]}, {1: "cat", 2: "dog"}))
    write_file(
        tmp_path / "val.json",
        format_coco_json({"b.jpg": [(1, BOX), (3, BOX)]}, {1: "Dog", 2: "cat", 3: "owl"}),
    )

    train, validation = load_detection_dataset(tmp_path).values()

    assert class_names(train) == class_names(validation) == ["cat", "dog", "owl"]
    assert get_labels(validation) == {"b.jpg": [("dog", *BOX), ("owl", *BOX)]}
    assert (category_ids(train), category_ids(validation)) == ([1, 2, 3], [2, 1, 3])


def test_reads_loosely_typed_values(tmp_path):
    write_image(tmp_path / "images" / "x" / "é.jpg")
    write_image(tmp_path / "images" / "y" / "é.jpg", size=(60, 60))
    document = {
        "images": [{"id": "7", "file_name": "D:\\work\\x\\é.jpg"}],
        "categories": [{"id": 1.0, "name": "cat"}],
        "annotations": [
            {
                "image_id": 7,
                "category_id": "1",
                "bbox": ["10", 20, 30, 25],
                "attributes": {"difficult": True},
            },
            {"image_id": 7, "category_id": 1, "bbox": [], "segmentation": [[10, 20, 40, 30, 15, 45]]},
        ],
    }
    write_file(
        tmp_path / "result.JSON", json.dumps(document, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    )

    train = load_detection_dataset(tmp_path)["train"]

    assert get_labels(train) == {"é.jpg": [("cat", *BOX)] * 2}
    assert (train[0]["image_id"], train[0]["width"], train[0]["objects"]["difficult"]) == (
        7,
        100,
        [True, False],
    )


def test_requires_box_format_for_xyxy_boxes(tmp_path):
    write_image(tmp_path / "a.jpg")
    write_file(tmp_path / "a.json", format_coco_json({"a.jpg": [(1, (60, 20, 90, 45))] * 10}, {1: "cat"}))

    with pytest.raises(InputError, match=r"look like xyxy.*--box-format"):
        load_detection_dataset(tmp_path)
    train = load_detection_dataset(tmp_path, box_format="xyxy")["train"]

    assert get_labels(train)["a.jpg"][0] == ("cat", 60, 20, 30, 25)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_coco_json({"a.jpg": [(1, BOX), (5, BOX)]}, {1: "cat"}), r"annotations\[1\].*no id 5"),
        (format_coco_json({"a.jpg": [(1, (1, 2, 3))]}, {1: "cat"}), r"annotations\[0\].*'bbox'"),
        (format_coco_json({"a.jpg": [(1, (1, 2, 3, float("nan")))]}, {1: "cat"}), r"annotations\[0\]"),
        (
            format_coco_json({"a.jpg": [], "gone.jpg": []}, {1: "cat"}),
            "1 of its 2 images were not found: gone.jpg",
        ),
        ('{"images": [\n\n{"id": 1,}]}', r"a.json:3: not valid JSON"),
        ('[{"image_id": 1, "score": 0.5}]', "not a file of results"),
    ],
)
def test_reports_invalid_entry(tmp_path, text, message):
    write_image(tmp_path / "a.jpg")

    with pytest.raises(InputError, match=message):
        load_detection_dataset(write_file(tmp_path / "a.json", text))


def test_rejects_image_from_another_split(tmp_path):
    write_image(tmp_path / "valid" / "a.jpg")
    write_file(tmp_path / "train" / "_annotations.coco.json", format_coco_json({"a.jpg": []}, {1: "cat"}))

    with pytest.raises(InputError, match="not found"):
        load_detection_dataset(tmp_path)


@pytest.mark.parametrize(
    ("fields", "box"),
    [
        ({"bbox": [40, 5, 20, 40], "attributes": {"rotation": 90.0}}, (30, 15, 40, 20)),
        # By hand: a square of side 20 has the diagonal 28.28.
        ({"bbox": [40, 15, 20, 20], "attributes": {"rotation": 315}}, (35.86, 10.86, 28.28, 28.28)),
        ({"bbox": [0, 0, 0, 0], "area": 0, "segmentation": [[10, 20, 40, 30, 15, 45]]}, BOX),
        # Runs go down the columns of 50 pixels: rows 3 to 6 of columns 2 and 3.
        ({"bbox": None, "segmentation": {"size": [50, 100], "counts": [103, 4, 46, 4, 4843]}}, (2, 3, 2, 4)),
    ],
)
def test_reads_rotated_boxes_and_masks_without_bbox(tmp_path, fields, box):
    write_image(tmp_path / "a.jpg")
    document = json.loads(format_coco_json({"a.jpg": [(1, BOX)]}, {1: "cat"}))
    document["annotations"][0] |= fields
    write_file(tmp_path / "a.json", json.dumps(document))

    assert get_labels(load_detection_dataset(tmp_path)["train"]) == {"a.jpg": [("cat", *box)]}


@pytest.mark.parametrize("lists", [True, False])
def test_splits_single_file_by_lists_or_directories(tmp_path, lists):
    names = ["a.jpg", "b.jpg"] if lists else ["train/a.jpg", "val/b.jpg"]
    for name, split in zip(names, ("train", "val"), strict=True):
        write_image(tmp_path / name)
        if lists:
            write_file(tmp_path / f"{split}.txt", name)
    write_file(tmp_path / "labels.json", format_coco_json({name: [(1, BOX)] for name in names}, {1: "cat"}))

    actual = {split: rows["file_name"][:] for split, rows in load_detection_dataset(tmp_path).items()}

    assert actual == {"train": ["a.jpg"], "validation": ["b.jpg"]}


def test_preserves_string_image_ids_and_zero_category_id(tmp_path):
    for split, image_id in (("train", "img_a"), ("val", "007"), ("test", 5)):
        write_image(tmp_path / f"{split}.jpg")
        document = json.loads(format_coco_json({f"{split}.jpg": [(0, BOX)]}, {0: "cat"}))
        document["images"][0]["id"] = document["annotations"][0]["image_id"] = image_id
        write_file(tmp_path / f"{split}.json", json.dumps(document))

    splits = load_detection_dataset(tmp_path)

    assert [get_image_ids(split) for split in splits.values()] == [["img_a"], ["007"], [5]]
    assert get_coco_category_ids(splits["train"]) == [0]


def test_reads_ignore_flags_and_ignore_regions(tmp_path):
    write_image(tmp_path / "a.jpg")
    document = json.loads(format_coco_json({"a.jpg": [(1, BOX)] * 2}, {1: "cat"}))
    document["ignore_regions"] = [document["annotations"][0] | {"iscrowd": 1, "score": 0.25}]
    document["annotations"][1]["ignore"] = 1

    (objects,) = load_detection_dataset(write_file(tmp_path / "a.json", json.dumps(document)))["train"][
        "objects"
    ]

    assert objects["difficult"] == [False, True, False]
    assert objects["iscrowd"] == [False, False, True]
    assert objects["score"] == [1, 1, 0.25]
