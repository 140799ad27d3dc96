import io
import json

import datasets
import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, List, Value
from PIL import Image

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.classes import category_ids
from cascade_hqp.data.ignore_regions import get_stored_features
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import create_detection_features
from tests.support.files import get_labels, get_labels_by_split, write_file, write_image

BOX, LABEL = List(Value("float32")), ClassLabel(names=["cat", "dog"])
# Only `xywh` fits the first box, since its height is less than its y.
BOXES = [[10, 30, 30, 15], [5, 5, 20, 20]]
EXPECTED = [[("dog", *BOXES[0]), ("cat", *BOXES[1])], []]


def create_hub_dataset(columns, features=None, image="image"):
    buffer = io.BytesIO()
    Image.new("RGB", (100, 50)).save(buffer, "PNG")
    rows = Dataset.from_dict(columns, features=features and Features(features))
    images = Dataset.from_dict({image: [buffer.getvalue()] * len(rows)}).cast_column(image, datasets.Image())
    return datasets.concatenate_datasets([images, rows], axis=1)


def create_single_image_dataset(boxes, **more):
    return create_hub_dataset({"objects": [{"bbox": boxes, "category": ["cat"] * len(boxes), **more}]})


@pytest.mark.parametrize(
    ("columns", "features"),
    [
        (
            {"objects": [{"bbox": BOXES, "category": [1, 0]}, {"bbox": [], "category": []}]},
            {"objects": {"bbox": List(BOX), "category": List(LABEL)}},
        ),
        (
            {"objects": [[{"bbox": BOXES[0], "label": 1}, {"bbox": BOXES[1], "label": 0}], []]},
            {"objects": List({"bbox": BOX, "label": LABEL})},
        ),
        ({"objects": [{"bbox": BOXES, "categories": ["dog", "cat"]}, None]}, None),
        ({"boxes": [BOXES, []], "labels": [[1, 0], []]}, {"boxes": List(BOX), "labels": List(LABEL)}),
    ],
)
def test_reads_common_layouts(tmp_path, columns, features):
    dataset = create_hub_dataset(columns, features, image="img")
    dataset.to_parquet(tmp_path / "data" / "val-00000-of-00001.parquet")

    for source in (DatasetDict(valid=dataset), tmp_path):
        loaded = load_detection_dataset(source)
        assert get_labels_by_split(loaded) == {"validation": {"000000.png": EXPECTED[0], "000001.png": []}}
        assert loaded["validation"][0]["image"].size == (100, 50)


@pytest.mark.parametrize(
    ("boxes", "more", "expected"),
    [
        ([[60, 20, 90, 45]], {}, (60, 20, 30, 25)),
        ([[0.9, 0.8, 0.2, 0.4]], {}, (80, 30, 20, 20)),
        ([[10, 10, 30, 20]], {"area": [200]}, (10, 10, 20, 10)),
        ([[10, 10, 30, 20]], {"area": [600]}, (10, 10, 30, 20)),
    ],
)
def test_infers_unambiguous_box_format(boxes, more, expected):
    assert get_labels(load_detection_dataset(create_single_image_dataset(boxes, **more))["train"]) == {
        "000000.png": [("cat", *expected)]
    }


def test_requires_box_format_if_ambiguous():
    dataset = create_single_image_dataset([[10, 10, 30, 20]])

    with pytest.raises(InputError, match=r"xywh or xyxy.*--box-format.*box_format="):
        load_detection_dataset(dataset)
    declared = load_detection_dataset(dataset, box_format="yxyx")["train"]

    assert get_labels(declared) == {"000000.png": [("cat", 10, 10, 10, 20)]}


def test_infers_box_format_across_splits():
    splits = DatasetDict(
        train=create_single_image_dataset([[60, 20, 90, 45]]),
        test=create_single_image_dataset([[10, 10, 30, 20]]),
    )

    assert get_labels(load_detection_dataset(splits)["test"]) == {"000000.png": [("cat", 10, 10, 20, 10)]}


def test_reads_image_directory_with_integer_classes(tmp_path):
    write_image(tmp_path / "train" / "a.jpg")
    row = {"file_name": "a.jpg", "objects": {"bbox": BOXES, "categories": [10, 2]}}
    write_file(tmp_path / "train" / "metadata.jsonl", json.dumps(row) + "\n\n")

    train = load_detection_dataset(tmp_path)["train"]

    assert get_labels(train) == {"a.jpg": [("10", *BOXES[0]), ("2", *BOXES[1])]}
    assert category_ids(train) == [2, 10]


def test_loads_hub_id(monkeypatch):
    hub = {"owner/set": DatasetDict(train=create_single_image_dataset(BOXES))}
    monkeypatch.setattr("cascade_hqp.data.loading.load_dataset", hub.__getitem__)

    assert len(get_labels(load_detection_dataset("owner/set")["train"])["000000.png"]) == 2


def test_loads_saved_dataset_and_rejects_one_without_boxes(tmp_path):
    create_single_image_dataset(BOXES).save_to_disk(tmp_path / "saved")

    assert len(load_detection_dataset(tmp_path / "saved")["train"][0]["objects"]["bbox"]) == 2
    with pytest.raises(InputError, match="row 0: found no 'bbox' among label"):
        load_detection_dataset(create_hub_dataset({"label": [1]}))


def test_selects_hub_configuration(tmp_path, monkeypatch):
    for config in ("mini", "full"):
        create_single_image_dataset(BOXES[: 1 if config == "mini" else 2]).to_parquet(
            tmp_path / "set" / config / "train.parquet"
        )
    configs = "".join(f"- config_name: {name}\n  data_files: {name}/*\n" for name in ("mini", "full"))
    write_file(tmp_path / "set" / "README.md", f"---\nconfigs:\n{configs}---\n")
    monkeypatch.setattr(
        "cascade_hqp.data.loading.load_dataset",
        lambda _, *config: datasets.load_dataset(
            str(tmp_path / "set"), *config, cache_dir=tmp_path / "cache"
        ),
    )

    for source in ("owner/set", tmp_path / "set"):
        assert len(load_detection_dataset(f"{source}:full")["train"][0]["objects"]["bbox"]) == 2
        for invalid_value in (source, f"{source}:large"):
            with pytest.raises(InputError, match=rf"mini.*full.*{source}:"):
                load_detection_dataset(invalid_value)


def test_merges_stored_ignore_regions(tmp_path):
    def build_cell(iscrowd, score):
        return {
            "bbox": [[10, 20, 30, 25]],
            "category": [0],
            "area": [750],
            "iscrowd": [iscrowd],
            "difficult": [False],
            "score": [score],
        }

    features = get_stored_features(create_detection_features(["cat"], with_scores=True))
    row = {
        "image": str(write_image(tmp_path / "a.jpg")),
        "image_id": 1,
        "file_name": "a.jpg",
        "width": 100,
        "height": 50,
    }
    row |= {"objects": build_cell(False, 0.75), "ignore_regions": build_cell(True, 0.25)}

    (objects,) = load_detection_dataset(Dataset.from_list([row], features))["train"]["objects"]

    assert (objects["iscrowd"], objects["score"]) == ([False, True], [0.75, 0.25])
