"""`post_process_object_detection` at its defaults."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel, AutoModelForObjectDetection, pipeline

from cascade_hqp import CascadeHqpImageProcessor, Detector, InputError
from tests.support.tiny import create_noise_image, create_tiny_model, save_tiny_checkpoint

STORED = Path(__file__).parents[1] / "stored"


def test_processor_pipeline_and_detector_apply_the_checkpoints_threshold(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # All three in float32.
    checkpoint, image = str(save_tiny_checkpoint(tmp_path / "model")), create_noise_image(80, 50)
    detector = Detector.from_pretrained(checkpoint)
    scores = detector(image)[0].scores
    detector.model.config.score_threshold = float(scores[:2].mean())
    detector.model.save_pretrained(checkpoint)
    processor = AutoImageProcessor.from_pretrained(checkpoint)

    outputs = AutoModel.from_pretrained(checkpoint)(**processor(image))

    assert len(processor.post_process_object_detection(outputs)[0]["scores"]) == 1
    assert len(pipeline("object-detection", checkpoint)(image)) == 1
    assert len(next(Detector.from_pretrained(checkpoint).predict(image))) == 1


@pytest.mark.parametrize("version", [1, 4])
def test_a_stored_checkpoint_passes_its_threshold_to_the_processor(version):
    model = AutoModelForObjectDetection.from_pretrained(STORED / f"checkpoint-{version}")
    processor = AutoImageProcessor.from_pretrained(STORED / f"checkpoint-{version}")
    outputs = model(**processor(create_noise_image(80, 50), proposals=[torch.tensor([[0.0, 0, 20, 20]])]))
    threshold = model.config.score_threshold
    outputs["logits"] = torch.tensor([[[threshold + 0.01], [threshold - 0.01]]]).logit()
    outputs["pred_boxes"] = torch.tensor([[[0.2, 0.2, 0.1, 0.1], [0.8, 0.8, 0.1, 0.1]]])
    outputs["query_mask"] = torch.ones(1, 2)

    (result,) = processor.post_process_object_detection(outputs)

    assert result["scores"].tolist() == pytest.approx([threshold + 0.01])
    with pytest.raises(InputError, match="no `score_threshold`"):
        processor.post_process_object_detection({key: outputs[key] for key in ("logits", "pred_boxes")})


def test_tiles_give_one_result_an_image_with_or_without_target_sizes():
    processor = CascadeHqpImageProcessor(size={"height": 32, "width": 32}, zoom=3)
    images = [Image.new("RGB", (400, 200)), Image.new("RGB", (100, 300))]
    proposals = [torch.tensor([[40.0, 20, 60, 40]]), torch.tensor([[50.0, 150, 60, 165]])]
    # An untrained model returns its proposals, and the whole tile where a tile has none.
    outputs = create_tiny_model(["thing"], trained=False)(**processor(images, proposals=proposals))
    assert len(outputs.logits) > 10

    for target_sizes, expected_boxes in [
        (None, [[0.1, 0.1, 0.15, 0.2], [0.5, 0.5, 0.6, 0.55]]),
        ([(200, 400), (600, 200)], [[40, 20, 60, 40], [100, 300, 120, 330]]),
    ]:
        results = processor.post_process_object_detection(outputs, 0, target_sizes)
        for result, expected in zip(results, expected_boxes, strict=True):
            assert ((result["boxes"] - torch.tensor(expected)).abs().amax(1) < 1e-3).sum() == 1
    with pytest.raises(InputError, match="Got 1 target sizes"):
        processor.post_process_object_detection(outputs, 0, [(200, 400)])


def test_with_settings_leaves_the_original_unchanged():
    original = CascadeHqpImageProcessor().to("cpu")
    changed = original.with_settings(size={"height": 64, "width": 32})
    assert changed.create_view((0, 0, 9, 9)).size == (32, 64)
    assert original.create_view((0, 0, 9, 9)).size == (392, 392)
    with pytest.raises(InputError, match="no setting zom"):
        original.with_settings(zom=2)
