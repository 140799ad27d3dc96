"""Results in the forms that Ultralytics and YOLOv5 write."""

import json
from pathlib import Path

import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import STRING_ID_COLUMN
from cascade_hqp.evaluation import evaluate_results
from tests.support.files import format_coco_json, write_file, write_image
from tests.support.scenes import run_cli

# Pixel xywh in images of 100 x 50, by class index.
BOXES = [(10, 20, 30, 25), (60, 5, 20, 10), (45, 30, 10, 10)]


def format_row(label):
    x, y, width, height = BOXES[label]
    return f"{label} {(x + width / 2) / 100} {(y + height / 2) / 50} {width / 100} {height / 50}"


def write_yolo(labels_by_stem, split="val", names=("cat", "dog", "owl")):
    for stem, labels in labels_by_stem.items():
        write_image(Path(f"data/images/{split}/{stem}.jpg"))
        write_file(Path(f"data/labels/{split}/{stem}.txt"), "\n".join(map(format_row, labels)))
    splits = "".join(f"{path.name}: images/{path.name}\n" for path in Path("data/images").iterdir())
    write_file(Path("data/data.yaml"), f"{splits}names: {list(names)}")
    return load_detection_dataset("data")


def write_predictions(labels_by_stem, ids, *, has_file_names=False):
    results = [
        {"image_id": int(stem) if stem.isdecimal() else stem, "category_id": ids[label], "bbox": BOXES[label]}
        | {"score": 0.05}
        | ({"file_name": f"{stem}.jpg"} if has_file_names else {})
        for stem, labels in labels_by_stem.items()
        for label in labels
    ]
    return write_file(Path("run/predictions.json"), json.dumps(results))


@pytest.mark.parametrize("stems", [("a", "b.2"), ("0007", "12"), ("1", "a")])
@pytest.mark.parametrize(("first_id", "has_file_names"), [(0, False), (0, True), (1, False), (1, True)])
def test_detects_first_class_id(stems, first_id, has_file_names):
    labels = dict(zip(stems, [[0, 1], [2]], strict=True))
    path = write_predictions(labels, range(first_id, 4), has_file_names=has_file_names)

    evaluation = evaluate_results(path, write_yolo(labels))

    assert evaluation.scores["ap"] == pytest.approx(1)
    assert any("indices from 1" in note for note in evaluation.notes) == (first_id == 1)


@pytest.mark.parametrize(
    ("categories", "ids"),
    [
        ({1: "cat", 2: "dog", 3: "owl"}, [0, 1, 2]),
        ({5: "cat", 17: "dog", 90: "owl"}, [0, 1, 2]),
        ({5: "cat", 17: "dog", 90: "owl"}, [1, 2, 3]),
        ({0: "unused parent", 1: "cat", 2: "dog", 3: "owl"}, [0, 1, 2]),
    ],
)
def test_class_indices_are_scored_against_a_coco_file(categories, ids):
    labels = {"a": [0, 1, 2], "b": [0, 1, 2]}
    boxes = {
        write_image(Path(f"data/{stem}.jpg")).name: list(zip(list(categories)[-3:], BOXES, strict=True))
        for stem in labels
    }
    dataset = load_detection_dataset(
        write_file(Path("data/labels.json"), format_coco_json(boxes, categories))
    )

    evaluation = evaluate_results(write_predictions(labels, ids), dataset)

    assert evaluation.scores["ap"] == pytest.approx(1)
    assert "shifted" in evaluation.notes[0]


def test_coco_ids_with_gaps_are_scored_against_eighty_yolo_classes():
    write_yolo({"a": [0]}, names=[f"class{index}" for index in range(80)])
    write_file(Path("data/labels/val/a.txt"), format_row(0) + "\n79" + format_row(1)[1:])
    dataset = load_detection_dataset("data")

    assert evaluate_results(write_predictions({"a": [0, 1]}, [1, 90]), dataset).scores["ap"] == pytest.approx(
        1
    )


@pytest.mark.parametrize(
    ("image_count", "expected_ap", "note"), [(1, 0, "may be shifted"), (3, 1, "are shifted")]
)
def test_shifts_ambiguous_class_ids_only_with_enough_evidence(image_count, expected_ap, note):
    labels = {stem: [0, 1] for stem in "abc"[:image_count]}

    evaluation = evaluate_results(write_predictions(labels, [1, 2]), write_yolo(labels))

    assert evaluation.scores["ap"] == pytest.approx(expected_ap)
    assert note in evaluation.notes[0]
    assert "indices from 1" in evaluation.notes[0]


def test_swapped_classes_are_not_shifted():
    labels = {stem: [0, 1] for stem in "abcdef"}

    evaluation = evaluate_results(write_predictions(labels, [1, 0]), write_yolo(labels, names=["cat", "dog"]))

    assert (evaluation.scores["ap"], evaluation.scores["class_id_note"]) == (0, None)


def test_extra_detector_class_is_not_shifted():
    dataset = write_yolo({"a": [1]}, names=["cat", "dog"])

    scores = evaluate_results(write_predictions({"a": [1, 2]}, [0, 1, 2]), dataset).scores

    assert (scores["ap"], scores["unmatched_classes"]["model"]) == (pytest.approx(1), ["id 2"])


def test_string_image_ids_are_read_and_saved():
    dataset = write_yolo({"a": [0], "b": [1]})["validation"].add_column(STRING_ID_COLUMN, ["b", "img 1"])

    evaluation = evaluate_results(write_predictions({"b": [0], "img 1": [1]}, [0, 1]), dataset)
    evaluation.save_results(Path("saved.json"))

    assert evaluation.scores["ap"] == pytest.approx(1)
    saved = json.loads(Path("saved.json").read_text())
    assert [(result["image_id"], result["category_id"]) for result in saved] == [("b", 1), ("img 1", 2)]


@pytest.mark.parametrize("path", ["predict", "predict/labels", "run"])
def test_cli_accepts_run_directory_and_finds_split(path):
    labels = {"a.1": [0, 1], "b": [2], "c": []}
    write_yolo({"d": [0]}, split="test")
    write_yolo(labels)
    write_predictions(labels, [0, 1, 2])
    for stem in ("a.1", "b"):
        write_file(
            Path(f"predict/labels/{stem}.txt"),
            "".join(f"{format_row(label)} 0.9\n" for label in labels[stem]),
        )

    output = run_cli("evaluate", path, "data", "--json", "scores.json").output

    assert "(validation), 3 images" in output
    assert json.loads(Path("scores.json").read_text())["ap"] == pytest.approx(1)
    with pytest.raises(InputError, match="Check --split"):
        run_cli("evaluate", path, "data", "--split", "test")


@pytest.mark.parametrize(
    ("row", "message"),
    [(format_row(0), "expected 6 numbers, got 5.*save_conf"), ("0 10 20 40 45 0.9", "fractions")],
)
def test_rejects_malformed_text_rows(row, message):
    write_file(Path("predict/a.txt"), row)

    with pytest.raises(InputError, match=f"a.txt:1: .*{message}"):
        evaluate_results("predict", write_yolo({"a": [0]}))


def test_rejects_ambiguous_stem():
    dataset = write_yolo({"day/a": [0], "night/a": [0]})

    with pytest.raises(InputError, match="several images of this split have the stem a"):
        evaluate_results(write_predictions({"a": [0]}, [0]), dataset)
