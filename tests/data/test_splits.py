import pickle
from pathlib import PurePath

import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from cascade_hqp.core.errors import InputError
from cascade_hqp.data import problems
from cascade_hqp.data.classes import category_ids, match_classes, reindex_classes
from cascade_hqp.data.formats.parquet import get_shard_path, write_shard
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import (
    BOXES_FEATURE,
    class_names,
    create_detection_features,
    find_model_labelled_rows,
    get_coco_category_ids,
    get_image_ids,
    iterate_undecoded_rows,
)
from cascade_hqp.data.splits import combine, infer_split_from_directory, select_split, training_splits
from tests.support.files import format_coco_json, get_labels, write_file, write_image

BOX = (10, 20, 30, 25)


def create_class_dataset(directory, categories, count=1):
    """Each image has one object of every class."""
    boxes = {f"{n}.jpg": [(id_, BOX) for id_ in categories] for n in range(count)}
    for name in boxes:
        write_image(directory / name)
    return load_detection_dataset(write_file(directory / "a.json", format_coco_json(boxes, categories)))[
        "train"
    ]


@pytest.mark.parametrize(
    ("directory", "split"),
    [
        ("images/val2017", "validation"),
        ("obj_Train_data", "train"),
        ("Test Images", "test"),
        ("valimages", "validation"),
        ("test_tubes", None),
        ("interval", None),
    ],
)
def test_infers_split_from_directory(directory, split):
    assert infer_split_from_directory(PurePath(directory)) == split


def test_selects_split():
    splits = {"train": "T", "validation": "V"}

    assert select_split(splits, "val", preferred_splits=["train"]) == "V"
    assert select_split(splits, None, preferred_splits=["test", "validation"]) == "V"
    assert select_split(splits, None, preferred_splits=["test"]) == "T"
    with pytest.raises(InputError, match="train, validation"):
        select_split(splits, "test", preferred_splits=["train"])


def test_holds_out_seeded_validation_split(tmp_path, caplog):
    dataset = create_class_dataset(tmp_path, {1: "cat"}, count=30)

    def get_validation_rows(seed):
        return [part["image_id"][:] for part in training_splits({"train": dataset, "test": None}, seed)]

    train, validation = get_validation_rows(0)

    assert sorted(train + validation) == dataset["image_id"][:]
    assert len(validation) == 3
    assert get_validation_rows(0) == [train, validation] != get_validation_rows(1)
    assert "holding out 3 of the 30" in caplog.text
    with pytest.raises(InputError, match="never trained on"):
        training_splits({"test": dataset})


def test_matches_classes_by_name():
    model = ["motorbike", "Potted_Plant", "tvmonitor", "owl", "kitty"]
    dataset = ["tv", "potted plant", "motorcycle", "cat"]

    assert match_classes(model, dataset) == [2, 1, 0, None, None]
    assert match_classes(model, dataset, {"Kitty": "cat"}) == [2, 1, 0, None, 3]
    with pytest.raises(InputError, match="'lion', which the dataset"):
        match_classes(model, dataset, {"kitty": "lion"})


def test_keeps_classes_that_differ_in_case_or_sign():
    assert match_classes(["a", "A", "-1", "_"], ["A", "1", "-"]) == [None, 0, None, None]


@given(st.lists(st.text("aAb -", min_size=1, max_size=3), unique=True).flatmap(st.permutations))
def test_matches_permuted_class_list(names):
    assert match_classes(names, sorted(names)) == [sorted(names).index(name) for name in names]


def test_reindexes_selection_and_drops_other_classes(tmp_path):
    dataset = create_class_dataset(tmp_path, {1: "cat", 3: "dog", 90: "owl"}, count=3).select([2, 0])

    result = reindex_classes(dataset, ["Owl", "bee", "cat"])

    assert list(get_labels(result).items()) == [
        (name, [("cat", *BOX), ("Owl", *BOX)]) for name in ("2.jpg", "0.jpg")
    ]
    assert category_ids(result) == [90, 91, 1]


def test_combines_datasets_with_different_columns(tmp_path):
    real = create_class_dataset(tmp_path / "real", {1: "motorcycle", 3: "dog"}, count=2)
    features = create_detection_features(["owl", "motorbike"], with_scores=True)
    features["proposals"] = {"bbox": BOXES_FEATURE, "score": features["objects"]["score"]}
    row = next(iterate_undecoded_rows(real))
    row |= {"objects": {**row["objects"], "score": [0.5, 0.5]}, "proposals": {"bbox": [], "score": []}}
    write_shard(get_shard_path(tmp_path / "made", "train", 0), [row], features)
    created = load_detection_dataset(tmp_path / "made")["train"]

    both = pickle.loads(pickle.dumps(combine([real.select([1, 0]), created])))

    assert (class_names(both), category_ids(both)) == (["motorcycle", "dog", "owl"], [1, 3, 4])
    assert list(get_labels(both)) == ["1.jpg", "0.jpg", "2/0.jpg"]
    assert get_labels(both)["2/0.jpg"] == [("owl", *BOX), ("motorcycle", *BOX)]
    assert both["image_id"][:] == [20, 10, 21]
    assert both[2]["image"].size == (100, 50)
    assert problems.label_problems(both) == {}
    assert len(combine([created, real])) == 3
    assert {"proposals"} <= set(combine([created, created]).column_names) - set(both.column_names)


def build_dataset(score_lists, **feature_options):
    """One row for each list of box scores. The scores are stored only with `with_scores=True`."""
    features = create_detection_features(["cat", "dog"], **feature_options)
    rows = []
    for index, scores in enumerate(score_lists):
        box = {"bbox": BOX, "category": 0, "area": 750, "iscrowd": False, "difficult": False}
        objects = {key: [value] * len(scores) for key, value in box.items()}
        if "score" in features["objects"]:
            objects["score"] = scores
        row = {"image": f"{index}.jpg", "image_id": index, "file_name": f"{index}.jpg", "objects": objects}
        rows.append(row | {"width": 100, "height": 50})
    return Dataset.from_list(rows, features)


def test_preserves_label_sources_when_combining():
    human = build_dataset([[1], [], [1, 1]]).select([2, 1])
    model = build_dataset([[0.5, 0.25], []], with_scores=True)

    combined = combine([human, model])

    assert [row["objects"]["score"] for row in iterate_undecoded_rows(combined)] == [
        [1, 1],
        [],
        [0.5, 0.25],
        [],
    ]
    assert find_model_labelled_rows(combined).tolist() == [False, False, True, True]
    assert find_model_labelled_rows(combined.select([3, 1])).tolist() == [True, False]
    nested = combine([model, combined, human])
    assert find_model_labelled_rows(nested).tolist() == [True, True, False, False, True, True, False, False]
    assert "score" not in combine([human, human]).features["objects"]


@pytest.mark.parametrize(
    ("score_lists", "expected"),
    [([[1, 1], [1, 0.5], []], [False, True, True]), ([[1], []], [False, False]), ([[]], [True])],
)
def test_detects_model_labelled_rows_by_score(score_lists, expected):
    assert find_model_labelled_rows(build_dataset(score_lists, with_scores=True)).tolist() == expected


@pytest.mark.parametrize(
    ("ids", "from_coco", "expected"),
    [(None, False, [1, 2]), ([0, 7], False, [1, 8]), ([3, 90], False, [3, 90]), ([0, 1], True, [0, 1])],
)
def test_shifts_category_ids_unless_from_coco(ids, from_coco, expected):
    dataset = build_dataset([[1]], ids=ids, from_coco=from_coco)

    assert get_coco_category_ids(dataset) == expected
    assert category_ids(dataset) == (ids or [0, 1])
    assert len(combine([dataset, build_dataset([[1]])])) == 2


def test_prefers_string_image_ids():
    dataset = build_dataset([[1], [1]])

    assert get_image_ids(dataset) == [0, 1]
    assert get_image_ids(dataset.add_column("string_image_id", ["a", "007"])) == ["a", "007"]
