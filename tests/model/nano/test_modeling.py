import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection, pipeline

from cascade_hqp.model.nano.network import STRIDES
from tests.support.nano import create_tiny_nano, save_tiny_nano


def create_image(width, height):
    pixels = torch.randint(256, (6, 6, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return Image.fromarray(pixels.numpy()).resize((width, height))


def test_zero_log_distances_give_boxes_of_two_strides_around_each_cell():
    model, _ = create_tiny_nano()
    for head in model.model.heads:
        torch.nn.init.zeros_(head.distances.weight)
        torch.nn.init.zeros_(head.distances.bias)

    boxes = model(torch.rand(1, 3, 32, 64)).pred_boxes[0] * torch.tensor([64, 32, 64, 32])

    expected = [
        [(column + 0.5) * stride, (row + 0.5) * stride, 2 * stride, 2 * stride]
        for stride in STRIDES
        for row in range(32 // stride)
        for column in range(64 // stride)
    ]
    torch.testing.assert_close(boxes, torch.tensor(expected))


def test_anchors_in_the_padding_are_masked():
    model, processor = create_tiny_nano()

    outputs = model(**processor([create_image(96, 64), create_image(96, 96)]))

    assert outputs.query_mask.sum(1).tolist() == [12 * 8 + 6 * 4 + 3 * 2, 12 * 12 + 6 * 6 + 3 * 3]


def test_new_classes_start_as_the_mean_and_known_ones_keep_their_logits():
    model, _ = create_tiny_nano()
    pixels = torch.rand(1, 3, 64, 64)
    before = model(pixels).logits

    model.set_classes(["blue", "green", "red"], [1, None, 0])

    expected = torch.stack([before[..., 1], before.mean(2), before[..., 0]], dim=2)
    torch.testing.assert_close(model(pixels).logits, expected, atol=1e-4, rtol=0)


def test_auto_classes_and_pipeline_load_a_saved_model(tmp_path):
    checkpoint, image = save_tiny_nano(tmp_path / "nano"), create_image(200, 150)
    model, processor = create_tiny_nano()
    outputs = model(**processor(image))
    (expected,) = processor.post_process_object_detection(outputs, 0.02, [(150, 200)])

    reloaded = AutoModelForObjectDetection.from_pretrained(checkpoint)
    inputs = AutoImageProcessor.from_pretrained(checkpoint)(image)
    detections = pipeline("object-detection", model=str(checkpoint))(image, threshold=0.02)

    assert torch.equal(reloaded(**inputs).logits, outputs.logits)
    assert detections[0]["score"] == pytest.approx(float(expected["scores"][0]), abs=0.05)
