"""Other libraries read what `save_detection_dataset` writes."""

import json

import numpy as np
import pytest
import supervision as sv
import yaml
from datasets import Dataset
from matplotlib import pyplot
from PIL import Image
from pycocotools.coco import COCO
from torchvision.datasets import CocoDetection, VOCDetection

from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import create_detection_features, get_coco_category_ids
from cascade_hqp.data.writers import save_detection_dataset

NAMES = ["red fox", "dog"]
# The label and the xyxy box of the white rectangle in each upright 80 x 120 image.
EXPECTED = {"plain": (0, [10, 70, 40, 110]), "rotated 1.2": (1, [20, 10, 60, 50])}


def build_dataset(directory, *, suffix=".jpg", bbox=None, names=NAMES, **feature_options):
    rows = []
    for image_id, (stem, (label, (x0, y0, x1, y1))) in enumerate(EXPECTED.items()):
        image, exif = Image.new("RGB", (80, 120)), Image.Exif()
        image.paste("white", (x0, y0, x1, y1))
        if stem != "plain":
            image, exif[274] = image.transpose(Image.Transpose.ROTATE_90), 6
        path = directory / f"{stem}{suffix}"
        image.save(path, exif=exif, quality=95)
        box = {"bbox": bbox or [x0, y0, x1 - x0, y1 - y0], "category": label, "area": 1}
        objects = {key: [value] for key, value in (box | {"iscrowd": False, "difficult": False}).items()}
        row = {"image": str(path), "image_id": image_id, "file_name": path.name, "objects": objects}
        rows.append(row | {"width": 80, "height": 120})
    return Dataset.from_list(rows, create_detection_features(names, **feature_options))


def find_white_box(pixels):
    return list(Image.fromarray(np.asarray(pixels)[..., 1] > 128).getbbox())


def test_pycocotools_finds_every_key_that_it_uses(tmp_path):
    save_detection_dataset(build_dataset(tmp_path), tmp_path / "out", to="coco")

    coco = COCO(tmp_path / "out/annotations/instances_train.json")

    assert {id_: category["name"] for id_, category in coco.cats.items()} == {1: "red fox", 2: "dog"}
    assert coco.getCatIds(supNms=["animal"]) == []
    pyplot.switch_backend("agg")
    coco.showAnns(list(coco.anns.values()), draw_bbox=True)
    assert [len(collection.get_paths()) for collection in pyplot.gca().collections] == [2, 2]
    pyplot.close()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".avif"])
def test_torchvision_reads_coco_boxes_on_upright_pixels(tmp_path, suffix):
    save_detection_dataset(build_dataset(tmp_path, suffix=suffix), tmp_path / "out", to="coco")

    samples = CocoDetection(tmp_path / "out/images/train", tmp_path / "out/annotations/instances_train.json")

    for index, (label, box) in enumerate(EXPECTED.values()):
        image, (annotation,) = samples[index]
        x, y, width, height = annotation["bbox"]
        assert annotation["category_id"] == label + 1
        assert [x, y, x + width, y + height] == find_white_box(image) == box


def test_torchvision_reads_voc_with_integer_corners(tmp_path):
    save_detection_dataset(build_dataset(tmp_path), tmp_path / "VOCdevkit/VOC2012", to="voc")

    samples = VOCDetection(tmp_path, image_set="train")

    for index, (label, box) in enumerate(EXPECTED.values()):
        image, target = samples[index]
        (entry,) = target["annotation"]["object"]
        assert entry["name"] == NAMES[label]
        assert list(map(int, entry["bndbox"].values())) == find_white_box(image) == box


@pytest.mark.parametrize(
    ("to", "paths"),
    [
        ("coco", ["images/train", "annotations/instances_train.json"]),
        ("voc", ["JPEGImages", "Annotations"]),
        ("yolo", ["images/train", "labels/train", "data.yaml"]),
    ],
)
def test_supervision_reads_each_format(tmp_path, to, paths):
    save_detection_dataset(build_dataset(tmp_path), tmp_path / "out", to=to)
    load = getattr(sv.DetectionDataset, "from_pascal_voc" if to == "voc" else f"from_{to}")

    dataset = load(*(str(tmp_path / "out" / path) for path in paths))

    samples = sorted(dataset, key=lambda sample: sample[0])
    origin = [1, 1, 0, 0] if to == "voc" else 0  # supervision takes VOC's xmin and ymin as 1-based.
    for (_, pixels, detections), (label, box) in zip(samples, EXPECTED.values(), strict=True):
        assert [dataset.classes[index] for index in detections.class_id] == [NAMES[label]]
        assert detections.xyxy[0] + origin == pytest.approx(box, abs=1e-3)
        assert find_white_box(pixels) == box


def test_reencodes_only_images_with_exif_orientation(tmp_path):
    save_detection_dataset(build_dataset(tmp_path), tmp_path / "out", to="yolo")

    assert (tmp_path / "out/images/train/plain.jpg").read_bytes() == (tmp_path / "plain.jpg").read_bytes()
    with Image.open(tmp_path / "out/images/train/rotated 1.2.jpg") as image:
        assert (image.size, image.getexif().get(274)) == ((80, 120), None)


@pytest.mark.parametrize(
    ("bbox", "expected"), [([10.2, 19.6, 30, 29.7], [10, 20, 30, 29]), ([79.7, 5.1, 0.3, 0.2], [79, 5, 1, 1])]
)
def test_rounds_voc_boxes_to_nonempty_area(tmp_path, bbox, expected):
    save_detection_dataset(build_dataset(tmp_path, bbox=bbox), tmp_path / "out", to="voc")

    assert load_detection_dataset(tmp_path / "out")["train"][0]["objects"]["bbox"] == [expected]


def test_writes_voc_label_map(tmp_path):
    save_detection_dataset(build_dataset(tmp_path), tmp_path / "plain", to="voc")
    save_detection_dataset(build_dataset(tmp_path, names=["a:b", "#2"]), tmp_path / "special", to="voc")

    assert (tmp_path / "plain/labelmap.txt").read_text() == "red fox:::\ndog:::\n"
    assert json.loads((tmp_path / "special/dataset_meta.json").read_text()) == {"labels": ["a:b", "#2"]}


@pytest.mark.parametrize(
    ("options", "expected", "matches_results"),
    [
        ({}, [1, 2], True),
        ({"ids": [3, 90]}, [3, 90], True),
        ({"ids": [0, 1], "from_coco": True}, [1, 2], False),
        ({"ids": [1, 2, 0], "from_coco": True, "names": [*NAMES, "unused parent"]}, [1, 2, 0], True),
    ],
)
def test_avoids_coco_category_id_zero(tmp_path, caplog, options, expected, matches_results):
    dataset = build_dataset(tmp_path, **options)

    save_detection_dataset(dataset, tmp_path / "out", to="coco")

    assert list(COCO(tmp_path / "out/annotations/instances_train.json").cats) == expected
    assert (get_coco_category_ids(dataset) == expected) == matches_results
    assert ("increased by 1" in caplog.text) != matches_results


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        (["train"], {"train": "images/train", "val": "images/train"}),
        (["train", "test"], {"train": "images/train", "val": "images/train", "test": "images/test"}),
        (["train", "validation"], {"train": "images/train", "val": "images/val"}),
        (["validation"], {"train": "", "val": "images/val"}),
    ],
)
def test_writes_required_ultralytics_keys(tmp_path, caplog, splits, expected):
    save_detection_dataset(dict.fromkeys(splits, build_dataset(tmp_path)), tmp_path / "out", to="yolo")

    assert yaml.safe_load((tmp_path / "out/data.yaml").read_text()) == expected | {
        "names": dict(enumerate(NAMES))
    }
    assert ("no validation split" in caplog.text) == ("validation" not in splits)
    assert list(load_detection_dataset(tmp_path / "out")) == splits


def test_writes_string_image_ids_beside_integer_ids(tmp_path):
    dataset = build_dataset(tmp_path).add_column("string_image_id", ["img_a", "007"])

    save_detection_dataset(dataset, tmp_path / "out", to="coco")

    images = COCO(tmp_path / "out" / "annotations" / "instances_train.json").imgs
    assert {image_id: image["original_id"] for image_id, image in images.items()} == {0: "img_a", 1: "007"}
