"""The nano branch of Cascade HQP-DETR."""

import pytest
import torch
from PIL import Image
from transformers import AutoModelForObjectDetection

import cascade_hqp as hqp
from cascade_hqp.model.fusion import ScoredBoxes, fuse_boxes
from cascade_hqp.structures.boxes import cxcywh_to_xyxy
from tests.support.nano import create_tiny_fused_model, create_tiny_nano
from tests.support.tiny import BASE, create_noise_image, create_tiny_model

PROCESSOR = hqp.CascadeHqpImageProcessor(size={"shortest_edge": 64}, size_divisor=32, use_sam=False)
IMAGES = [create_noise_image(96, 64), create_noise_image(64, 128, seed=1)]


def create_model(**options):
    return create_tiny_fused_model(create_tiny_model(**BASE), PROCESSOR, **options)


def create_boxes(scores, boxes):
    return ScoredBoxes(torch.tensor([scores]), torch.tensor([boxes]))


def test_matching_boxes_are_averaged_and_others_are_discounted():
    kernel = create_boxes([[0.8, 0.0], [0.0, 0.6]], [[0.2, 0.2, 0.2, 0.2], [0.7, 0.2, 0.1, 0.1]])
    nano = create_boxes([[0.4, 0.0], [0.0, 0.9]], [[0.2, 0.2, 0.2, 0.23], [0.7, 0.7, 0.1, 0.1]])

    fused = fuse_boxes(kernel, nano, torch.tensor([0.25, 0.25]), torch.tensor([0.5, 0.5]))

    # 0.75 * 0.8 + 0.25 * 0.4; 0.75 * 0.6; the first pair again; 0.25 * 0.9.
    expected_scores = [[0.7, 0], [0, 0.45], [0.7, 0], [0, 0.225]]
    torch.testing.assert_close(fused.scores[0], torch.tensor(expected_scores))
    averaged_box = [0.2, 0.2, 0.2, (0.8 * 0.2 + 0.4 * 0.23) / 1.2]
    expected_boxes = [averaged_box, [0.7, 0.2, 0.1, 0.1], averaged_box, [0.7, 0.7, 0.1, 0.1]]
    torch.testing.assert_close(fused.boxes[0], torch.tensor(expected_boxes))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("weight", [0, 1])
def test_an_extreme_weight_returns_one_network_unchanged(seed, weight):
    torch.manual_seed(seed)
    sets = [ScoredBoxes(torch.rand(2, 20, 3), 0.3 + 0.2 * torch.rand(2, 20, 4)) for _ in range(2)]
    weights = torch.full((3,), float(weight))

    fused = fuse_boxes(*sets, weights, weights)

    rows = slice(20 * weight, 20 * weight + 20)
    torch.testing.assert_close(fused.scores[:, rows], sets[weight].scores)
    torch.testing.assert_close(fused.boxes[:, rows], sets[weight].boxes)
    assert (fused.scores.amax(1) <= sets[weight].scores.amax(1) + 1e-6).all()


@torch.no_grad()
def test_the_branch_finds_what_the_nano_model_finds(monkeypatch):
    monkeypatch.setattr("cascade_hqp.model.fusion.vote_boxes", lambda logits, boxes, valid: boxes)
    nano, nano_processor = create_tiny_nano(input_size=64)
    image = create_noise_image(64, 64)
    expected = nano(**nano_processor(image))
    best_score, best_anchor = expected.logits[0].sigmoid().amax(1).max(0)

    boxes = create_model(input_size=64).model.nano(PROCESSOR(image)["pixel_values"])

    assert boxes.scores[0, 0].max().item() == pytest.approx(best_score.item(), abs=1e-4)
    expected_box = cxcywh_to_xyxy(expected.pred_boxes[0, best_anchor]).clamp(0, 1)
    torch.testing.assert_close(cxcywh_to_xyxy(boxes.boxes[0, 0]), expected_box, atol=1e-3, rtol=0)


@torch.no_grad()
def test_a_wide_image_gives_the_boxes_of_its_letterbox(monkeypatch):
    monkeypatch.setattr("cascade_hqp.model.fusion.vote_boxes", lambda logits, boxes, valid: boxes)
    branch = create_model().model.nano
    letterbox = Image.new("RGB", (96, 96))
    letterbox.paste(IMAGES[0])

    boxes = branch(PROCESSOR(IMAGES[0])["pixel_values"])

    expected = branch(PROCESSOR(letterbox, size={"shortest_edge": 96})["pixel_values"])
    expected_xyxy = (cxcywh_to_xyxy(expected.boxes[0]) * torch.tensor([1, 1.5, 1, 1.5])).clamp(0, 1)
    match = (expected.scores[0] - boxes.scores[0, 0]).abs().sum(1).argmin()
    torch.testing.assert_close(boxes.scores[0, 0], expected.scores[0, match], atol=1e-4, rtol=0)
    torch.testing.assert_close(cxcywh_to_xyxy(boxes.boxes[0, 0]), expected_xyxy[match], atol=1e-3, rtol=0)


@torch.no_grad()
def test_padding_saving_and_labels_leave_the_predictions_unchanged():
    model = create_model(input_size=64)
    model.save_pretrained("saved")
    batch = PROCESSOR(IMAGES, [{"bbox": [[5, 5, 30, 30]], "category": [1]}] * 2)

    outputs = AutoModelForObjectDetection.from_pretrained("saved")(**batch)

    for index, image in enumerate(IMAGES):
        expected = model(**PROCESSOR(image))
        torch.testing.assert_close(
            outputs.logits[index].sigmoid(), expected.logits[0].sigmoid(), atol=1e-3, rtol=0
        )


def test_training_leaves_the_branch_frozen():
    model = create_model().train()
    before = {name: values.clone() for name, values in model.model.nano.state_dict().items()}

    model(**PROCESSOR(IMAGES, [{"bbox": [[5, 5, 30, 30]], "category": [1]}] * 2)).loss.backward()

    assert not any(parameter.requires_grad for parameter in model.model.nano.parameters())
    torch.testing.assert_close(model.model.nano.state_dict(), before)


def test_the_branch_keeps_old_classes_and_ignores_new_ones():
    model = create_model()
    old_weights = model.model.nano.network.classifier.weight.clone()

    model.set_classes(["green", "blue"], [None, 1])

    assert model.model.nano.score_weights.tolist() == pytest.approx([0, 0.4])
    torch.testing.assert_close(model.model.nano.network.classifier.weight[1], old_weights[1])
    model.set_classes(["cat"])
    assert model.config.nano is None
