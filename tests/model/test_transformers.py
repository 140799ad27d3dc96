"""The Auto classes and `pipeline`."""

import json
from pathlib import Path

import pytest
import torch
from transformers import (
    AutoImageProcessor,
    AutoModelForObjectDetection,
    DetrConfig,
    DetrForObjectDetection,
    DetrImageProcessor,
    ObjectDetectionPipeline,
    pipeline,
)

from cascade_hqp import InputError
from tests.support.tiny import create_noise_image, create_tiny_resnet_config, save_tiny_checkpoint

IMAGES = [create_noise_image(80, 50), create_noise_image(30, 90, seed=1), create_noise_image(64, 64, seed=2)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return str(save_tiny_checkpoint(tmp_path_factory.mktemp("model") / "tiny"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_mixed_size_batch_equals_single_calls(checkpoint, dtype):
    detect = pipeline("object-detection", model=checkpoint, dtype=dtype, device="cpu")
    assert detect.model.dtype == dtype
    for image, batch_result in zip(IMAGES, detect(IMAGES, threshold=0, batch_size=2), strict=True):
        single_result = detect(image, threshold=0)
        assert (batch_result[0]["label"], batch_result[0]["box"]) == (
            single_result[0]["label"],
            single_result[0]["box"],
        )
        assert batch_result[0]["score"] == pytest.approx(
            single_result[0]["score"], rel=1e-4 if dtype == torch.float32 else 0.05
        )


def test_pipeline_sets_sam_device_and_uses_checkpoint_threshold(checkpoint):
    detect = pipeline("object-detection", model=checkpoint, device="cpu")
    detect.image_processor.to("meta")
    all_detections = detect(IMAGES[0], threshold=0)
    assert detect.image_processor.proposer.device == torch.device("cpu")
    detect.model.config.score_threshold = (all_detections[0]["score"] + all_detections[1]["score"]) / 2
    assert detect(IMAGES[0]) == all_detections[:1]


def test_casting_batch_keeps_boxes_in_float32(checkpoint):
    inputs = AutoImageProcessor.from_pretrained(checkpoint)(IMAGES).to(torch.bfloat16)
    assert (inputs["pixel_values"].dtype, inputs["proposal_boxes"].dtype) == (torch.bfloat16, torch.float32)


def test_saved_processor_excludes_sam_and_device(checkpoint):
    processor = AutoImageProcessor.from_pretrained(checkpoint, sam_refinement=True)
    before = processor.to_json_string()
    processor.to(torch.device("cpu"))(IMAGES)
    assert processor.to_json_string() == before
    assert json.loads(before)["sam_refinement"] is True


def test_other_models_use_stock_pipeline():
    sizes = {
        "d_model": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
        "encoder_ffn_dim": 8,
        "decoder_ffn_dim": 8,
    }
    model = DetrForObjectDetection(
        DetrConfig(backbone_config=create_tiny_resnet_config(), num_queries=3, **sizes)
    ).eval()
    components = {"model": model, "image_processor": DetrImageProcessor(size={"height": 32, "width": 32})}
    expected = ObjectDetectionPipeline(**components)(IMAGES[0], threshold=0)
    assert len(expected) == 3
    assert pipeline("object-detection", **components)(IMAGES[0], threshold=0) == expected


def test_rejects_newer_checkpoint_format(checkpoint, tmp_path):
    config = json.loads(Path(checkpoint, "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"format_version": 99}))
    with pytest.raises(InputError, match="newer cascade-hqp"):
        AutoModelForObjectDetection.from_pretrained(tmp_path)
