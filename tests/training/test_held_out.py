"""Per-class scores, label issues and the HTML report of `train`."""

import json
from dataclasses import replace

import pytest
import torch

import cascade_hqp as hqp
from cascade_hqp.data.schema import get_ground_truths
from cascade_hqp.hub.contents import collect_upload_contents
from cascade_hqp.structures.detections import Detections
from cascade_hqp.training.held_out import evaluate_held_out
from tests.support.tiny import BASE, create_rectangle_dataset, save_tiny_checkpoint

DATASET = create_rectangle_dataset([4] * 10)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("model") / "base", ["object"], **BASE)


def create_exact_detections(ground_truths):
    return [Detections(item.boxes_xyxy, torch.full((len(item),), 0.9), item.labels) for item in ground_truths]


def test_names_images_with_missing_and_swapped_labels():
    ground_truths = get_ground_truths(DATASET)
    detections = create_exact_detections(ground_truths)
    names = hqp.class_names(DATASET)
    missing_names = [names[label] for label in ground_truths[7].labels[2:]]
    ground_truths[7] = ground_truths[7][torch.arange(4) < 2]
    labels = ground_truths[2].labels.clone()
    labels[0] = 1 - labels[0]
    ground_truths[2] = replace(ground_truths[2], labels=labels)

    incomplete, swapped = evaluate_held_out(
        DATASET, detections, 0.7, ground_truths=ground_truths
    ).label_issues

    assert incomplete.file_name == "7.png"
    assert sorted(incomplete.missing.elements()) == sorted(missing_names)
    assert swapped.file_name == "2.png"
    assert swapped.swapped == {(names[labels[0]], names[1 - labels[0]]): 1}


def test_counts_tiles_as_one_image_and_drops_retained_classes():
    ground_truths = get_ground_truths(DATASET)
    masks = [torch.arange(4) < 2, torch.arange(4) >= 2]
    tile_ground_truths = [item[mask] for item in reversed(ground_truths) for mask in masks]
    detections = create_exact_detections(tile_ground_truths)
    detections[-1] = replace(detections[-1], labels=torch.tensor([2, 2]))
    for index in (0, 1):
        tile_ground_truths[index] = tile_ground_truths[index][torch.tensor([True, False])]
    rows = [row for row in reversed(range(10)) for _ in masks]

    held_out = evaluate_held_out(DATASET, detections, 0.3, rows=rows, ground_truths=tile_ground_truths)

    scores = held_out.evaluation.scores
    assert scores["images"] == 10
    assert [scores["at_threshold"][name] for name in ("right", "wrong", "missed")] == [36, 2, 2]
    assert [(image.file_name, image.count) for image in held_out.label_issues] == [("9.png", 2)]


def test_train_names_incomplete_image_and_writes_report_that_is_not_published(base, cli, tmp_path):
    def remove_boxes(objects, index):
        return {"objects": {key: values[: 2 if index == 5 else 4] for key, values in objects.items()}}

    dataset = DATASET.map(remove_boxes, input_columns="objects", with_indices=True)
    hqp.save_detection_dataset({"train": dataset}, tmp_path / "data", to="parquet")
    directory = tmp_path / "out"

    output = cli(
        "train", tmp_path / "data", "--out", directory, "--init", base, "--quick", "--no-flip"
    ).output

    lines = [line.split() for line in output.splitlines() if line.strip()]
    assert [words[0] for words in lines if words[0].endswith(".png:")] == ["5.png:"]
    class_rows = [words for words in lines if words[0] in hqp.class_names(dataset)]
    assert sum(int(words[1]) for words in class_rows) == 38
    expected_ap = json.loads((directory / "training.json").read_text())["scores"]["ap"]
    assert sum(float(words[2]) for words in class_rows) / 2 == pytest.approx(100 * expected_ap, abs=0.1)
    assert "5.png" in (directory / "report.html").read_text()
    assert "report.html" not in collect_upload_contents(directory, "facebook/sam-vit-base").files


def test_evaluates_validation_split_with_same_ap_as_summary(base):
    validation = create_rectangle_dataset([3] * 22, seed=2)
    splits = {"train": DATASET.take(2), "validation": validation}
    result = hqp.train_detector(splits, "out", hqp.TrainingSettings(init=base, quick=True, flip=False))
    scores = result.held_out.evaluation.scores
    assert result.validation_images == scores["images"] >= 20
    assert scores["ap"] == pytest.approx(result.scores["ap"])


@pytest.mark.usefixtures("skip_training_curves")
def test_evaluates_validation_split_after_gradient_training(tmp_path):
    splits = {"train": DATASET.take(2), "validation": create_rectangle_dataset([2] * 3, seed=2)}
    settings = hqp.TrainingSettings(init=save_tiny_checkpoint(tmp_path / "tiny"), epochs=1, flip=False)
    result = hqp.train_detector(splits, "out", settings)
    expected = hqp.evaluate_detector(hqp.Detector.from_pretrained(result.directory), splits["validation"])
    assert result.method == "trained"
    assert result.held_out.evaluation.scores["per_class"] == expected.scores["per_class"]
