import evaluate
import pytest
import torch

from cascade_hqp.metrics import detection_ap

LEFT, RIGHT = [0, 0, 40, 40], [100, 0, 140, 40]


def test_metric_accepts_tensors_lists_and_empty_images(tmp_path):
    metric = evaluate.load(detection_ap.__file__, cache_dir=tmp_path)

    metric.add(
        prediction={
            "boxes": torch.tensor([LEFT]),
            "scores": torch.tensor([0.02]),
            "labels": torch.tensor([0]),
        },
        reference={"boxes": [LEFT, RIGHT], "labels": [0, 0], "difficult": [False, True]},
    )
    empty_prediction = {"boxes": torch.zeros(0, 4), "scores": [], "labels": []}
    references = [{"boxes": [], "labels": []}, {"boxes": [RIGHT], "labels": [1]}]
    scores = metric.compute(
        predictions=[empty_prediction, empty_prediction], references=references, names=["cat", "dog"]
    )

    assert [row["ap"] for row in scores["per_class"].values()] == pytest.approx([1, 0])
    assert [scores["ap"], scores["voc07_map50"]] == pytest.approx([0.5, 0.5])


def test_class_names_default_to_labels(tmp_path):
    scores = detection_ap.DetectionAp(cache_dir=tmp_path).compute(
        predictions=[{"boxes": [LEFT], "scores": [0.9], "labels": [1]}],
        references=[{"boxes": [LEFT], "labels": [1]}],
    )

    assert scores["per_class"]["1"]["ap"] == pytest.approx(1)
