import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.classes import category_ids
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import class_names
from cascade_hqp.data.writers import save_detection_dataset
from tests.support.files import get_labels, get_labels_by_split, write_file, write_image

XYWH = (10, 20, 30, 25)
KITTI_3D = "1.5 1.6 3.9 -0.6 1.7 46.7 -1.59"


def load_rows(directory, text):
    write_image(directory / "images" / "a.jpg")
    write_file(directory / "labels" / "a.txt", text)
    return load_detection_dataset(directory)["train"]


@pytest.mark.parametrize(
    ("text", "class_name"),
    [
        (f"Car 0.00 0 -1.57 10.00 20.00 40.00 45.00 {KITTI_3D}\n", "Car"),
        (f"traffic light -1 -1 -10 10 20 40 45 {KITTI_3D} 1.0\r\n", "traffic light"),
        (f"7 0.0 0 0 10 20 40 45 {KITTI_3D}", "7"),
        (f"Käfer 0,00 0 0,00 10,000 20,0 40,0 45,0 {KITTI_3D}".encode("cp1252"), "Käfer"),
        ("1.0E+01,20.0,30.0,25.0,1.0,4.0,0.0,0.0", "car"),
        ("10,20,30,25,1,4,0,0,\r\n", "car"),
        ("10, 20, 30, 25, 1, 10, 1, 2".encode("utf-16"), "motor"),
        ("imagesource:GoogleEarth\ngsd:null\n20 20 40 30 30 45 10 35 small-vehicle 0", "small-vehicle"),
        ("10.0 20.0 40.0 20.0 40.0 45.0 10.0 45.0 storage tank", "storage tank"),
    ],
)
def test_parses_each_row_syntax(tmp_path, text, class_name):
    write_file(tmp_path / "data.yaml", "names: [unused]")

    assert get_labels(load_rows(tmp_path, text)) == {"a.jpg": [(class_name, *XYWH)]}


def test_distinguishes_long_yolo_rows_from_kitti(tmp_path):
    heptagon = "0 0.1 0.4 0.2 0.4 0.4 0.4 0.4 0.6 0.4 0.9 0.2 0.9 0.1 0.9"

    assert get_labels(load_rows(tmp_path, heptagon)) == {"a.jpg": [("0", *XYWH)]}


def test_reads_kitti_camera_directory_and_split_lists(tmp_path):
    rows = f"Car 0 0 0 10 20 40 45 {KITTI_3D}\nDontCare -1 -1 -10 50 5 60 15 {KITTI_3D}"
    for stem, split, text in (("000000", "train", rows), ("000001", "val", "")):
        write_image(tmp_path / "training" / "image_2" / f"{stem}.png")
        write_image(tmp_path / "training" / "image_3" / f"{stem}.png", color="blue")
        write_image(tmp_path / "testing" / "image_2" / f"{stem}.png", color="green")
        write_file(
            tmp_path / "training" / "calib" / f"{stem}.txt", "P0: 707.0 0 604.0 0 0 707.0 180.5 0 0 0 1 0"
        )
        write_file(tmp_path / "training" / "label_2" / f"{stem}.txt", text)
        write_file(tmp_path / "ImageSets" / f"{split}.txt", stem)

    splits = load_detection_dataset(tmp_path)

    assert get_labels_by_split(splits) == {
        "train": {"000000.png": [("Car", *XYWH), ("Car", 50, 5, 10, 10)]},
        "validation": {"000001.png": []},
    }
    assert splits["train"][0]["image"].getpixel((0, 0)) == (255, 0, 0)
    assert splits["train"][0]["objects"]["iscrowd"] == [False, True]


@pytest.mark.parametrize(
    ("label_directory", "image_directory"), [("label_2", "image_2"), ("labelTxt", "images")]
)
def test_resolves_sibling_images_of_label_directory(tmp_path, label_directory, image_directory):
    write_image(tmp_path / image_directory / "a.png")
    write_file(tmp_path / label_directory / "a.txt", f"Car 0 0 0 10 20 40 45 {KITTI_3D}")

    assert get_labels(load_detection_dataset(tmp_path / label_directory)["train"]) == {
        "a.png": [("Car", *XYWH)]
    }


def test_reads_visdrone_splits_class_ids_and_ignore_regions(tmp_path):
    rows = {"train": "1,1,9,9,0,0,0,0\n10,20,30,25,1,4,0,0\n1,1,9,9,0,11,0,0", "val": "10,20,30,25,1,1,0,1"}
    for split, text in rows.items():
        write_image(tmp_path / f"VisDrone2019-DET-{split}" / "images" / f"{split[0]}.jpg")
        write_file(tmp_path / f"VisDrone2019-DET-{split}" / "annotations" / f"{split[0]}.txt", text)

    splits = load_detection_dataset(tmp_path)

    assert get_labels_by_split(splits) == {
        "train": {"t.jpg": [("car", *XYWH), *[("pedestrian", 1, 1, 9, 9), ("car", 1, 1, 9, 9)] * 2]},
        "validation": {"v.jpg": [("pedestrian", *XYWH)]},
    }
    assert category_ids(splits["train"]) == [1, 4]
    assert splits["train"][0]["objects"]["iscrowd"] == [False, True, True, True, True]


@pytest.mark.parametrize("crowds_as_objects", [False, True])
def test_ignores_detections_of_any_class_in_dont_care_region(tmp_path, crowds_as_objects):
    boxes = {"Car": "10 20 40 45", "Van": "0 0 20 10", "DontCare": "50 5 100 50"}
    write_image(tmp_path / "a.png")
    write_file(tmp_path / "a.txt", "".join(f"{name} 0 0 0 {box} {KITTI_3D}\n" for name, box in boxes.items()))
    train = load_detection_dataset(tmp_path, crowds_as_objects=crowds_as_objects)["train"]
    save_detection_dataset(train, tmp_path / "coco", to="coco")
    ground_truth = COCO(tmp_path / "coco" / "annotations" / "instances_train.json")
    # Each class has one exact detection, outranked by one inside the region. Counting that would halve the AP.
    detections = [
        (1, XYWH, 0.5),
        (2, (0, 0, 20, 10), 0.5),
        (1, (60, 10, 9, 9), 0.9),
        (2, (70, 10, 9, 9), 0.9),
    ]
    results = [
        {"image_id": 0, "category_id": category_id, "bbox": list(bbox), "score": score}
        for category_id, bbox, score in detections
    ]

    evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()

    assert class_names(train) == ["Car", "Van"]
    assert evaluator.stats[0] == pytest.approx(1)


def test_reads_dota_difficult_flag(tmp_path):
    train = load_rows(tmp_path, "".join(f"10 20 40 20 40 45 10 45 ship {flag}\n" for flag in (0, 1)))

    assert train[0]["objects"]["difficult"] == [False, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"Car 0 0 0 10 20 40 45 {KITTI_3D}\nCar 0 0 0 10 20", r"a.txt:2: expected a KITTI row"),
        ("10,20,30,25,1,4,0,0\n10,20,30,25,1,12,0,0", r"a.txt:2: expected a VisDrone row"),
        ("10,20,30,25,1,4,0,0\n#N/A,20,30,25,1,4,0,0", r"a.txt:2: expected a VisDrone row"),
        ("gsd:0.1\n10 20 40 20 40 45 ship 0", r"a.txt:2: expected a DOTA row"),
        ("0.1 0.4 0.4 0.4 0.4 0.9 0.1 0.9 ship 0", "look like .*xyxy-normalized"),
    ],
)
def test_rejects_malformed_rows(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_rows(tmp_path, text)
