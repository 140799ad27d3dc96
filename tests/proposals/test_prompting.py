from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torchvision.transforms.v2 import functional as TF
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from cascade_hqp import InputError, SamProposer
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.proposals.sam import model as sam
from cascade_hqp.proposals.sam.masks import compute_stability, masks_to_boxes
from tests.support.tiny import create_noise_image, create_tiny_proposal_settings, create_tiny_sam

IMAGE = create_noise_image(200, 150)
WINDOW = (100, 30, 164, 94)


@pytest.fixture(scope="module")
def proposer(tmp_path_factory):
    return SamProposer(create_tiny_proposal_settings(tmp_path_factory.mktemp("sam")))


@torch.no_grad()
def run_reference_sam(**prompts):
    pixels = TF.normalize(
        TF.pil_to_tensor(IMAGE.crop(WINDOW)) / 255, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
    )
    outputs = [
        create_tiny_sam()(pixels[None], multimask_output=multimask, **prompts) for multimask in (False, True)
    ]
    return (torch.cat([output[name][0, 0] for output in outputs]) for name in ("iou_scores", "pred_masks"))


def test_point_prompt_in_window_matches_sam_model(proposer):
    predicted_iou, logits = run_reference_sam(input_points=torch.tensor([[[[20.0, 10]]]]))
    scores = predicted_iou * compute_stability(logits)

    proposals = proposer.embed(IMAGE, WINDOW).boxes_at(120, 40)

    assert proposals.scores[0].item() == pytest.approx(scores.max().item(), abs=1e-4)
    expected = 4 * masks_to_boxes(logits[scores.argmax()]) + torch.tensor([100, 30, 100, 30])
    torch.testing.assert_close(proposals.boxes_xyxy[0], expected, atol=0.01, rtol=0)


def test_box_prompt_in_window_matches_sam_model(proposer):
    _, logits = run_reference_sam(input_boxes=torch.tensor([[[5.0, 10, 50, 40]]]))
    expected = torch.nn.functional.interpolate(logits[None, :1], (64, 64), mode="bilinear")[0, 0] > 0
    embedded = proposer.embed(IMAGE, WINDOW)

    mask = embedded.crop_mask(
        embedded.predict_mask_logits(torch.tensor([[105.0, 40, 150, 70]]))[0], (103, 37, 153, 75)
    )

    assert 0 < mask.mean() < 1
    assert mask.tolist() == expected[7:45, 3:53].tolist()


def test_downscaled_image_uses_original_coordinates(proposer):
    expected = proposer.embed(IMAGE, WINDOW).boxes_at(120, 40)
    proposals = proposer.embed(
        LoadedImage(IMAGE, 2000, 1500), tuple(10 * output for output in WINDOW)
    ).boxes_at(1200, 400)
    torch.testing.assert_close(proposals.boxes_xyxy, 10 * expected.boxes_xyxy)


def test_threads_share_embedding_without_encoding(proposer, monkeypatch):
    clicks = [(10 * step, 7 * step) for step in range(12)]
    expected = [proposer.embed(IMAGE).boxes_at(*click).scores.tolist() for click in clicks]
    embedded = proposer.embed(IMAGE)
    monkeypatch.setattr(sam, "encode_pixels", None)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda click: embedded.boxes_at(*click).scores.tolist(), clicks)) == expected


def test_window_is_clipped_and_rejected_outside_image(proposer):
    assert proposer.embed(IMAGE, (-20, 99.6, 300, 400)).window == (0, 100, 200, 150)
    with pytest.raises(InputError, match="no part of a 200 x 150 image"):
        proposer.embed(IMAGE, (200, 0, 300, 100))
