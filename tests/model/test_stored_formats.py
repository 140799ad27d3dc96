"""What users stored with each format version must open in every later release. Never regenerate these files."""

import json
from pathlib import Path

import pytest
import torch

import cascade_hqp as hqp
from cascade_hqp.data.classes import category_ids
from cascade_hqp.proposals.column import proposals_from_cell

STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5])
def test_stored_checkpoint_gives_recorded_detections(version):
    dataset = hqp.load_detection_dataset(STORED / "dataset-1")["train"]
    assert (hqp.class_names(dataset), category_ids(dataset)) == (["red", "blue"], [3, 90])
    assert [len(objects["bbox"]) for objects in dataset["objects"]] == [2, 0]

    detector = hqp.Detector.from_pretrained(STORED / f"checkpoint-{version}", dtype=torch.float32)
    (detections,) = detector(dataset[0]["image"], [proposals_from_cell(dataset[0]["proposals"])])
    detections = (
        detections[:12] if version >= 3 else detections
    )  # The rest score too nearly alike to have a stable order.
    expected = json.loads((STORED / f"detections-{version}.json").read_text())
    torch.testing.assert_close(
        vars(detections), {name: torch.tensor(values) for name, values in expected.items()}, atol=1e-3, rtol=0
    )


def test_version_1_checkpoint_keeps_weights_when_resaved(tmp_path):
    old = hqp.CascadeHqpForObjectDetection.from_pretrained(STORED / "checkpoint-1")
    old.save_pretrained(tmp_path)
    new = hqp.CascadeHqpForObjectDetection.from_pretrained(tmp_path)
    assert (new.config.format_version, new.config.learned_maps) == (5, False)
    torch.testing.assert_close(new.state_dict(), old.state_dict())


def test_stored_nano_checkpoint_gives_recorded_detections():
    image = hqp.load_detection_dataset(STORED / "dataset-1")["train"][0]["image"]

    (detections,) = hqp.Detector.from_pretrained(STORED / "nano-1", dtype=torch.float32)(image)

    recorded = json.loads((STORED / "nano-1.json").read_text())
    expected = {name: torch.tensor(values) for name, values in recorded.items()}
    torch.testing.assert_close(vars(detections[:5]), expected, atol=1e-2, rtol=0)
