"""Our SAM path against Transformers' `SamModel` and Meta's `segment_anything`."""

from functools import partial

import numpy as np
import pytest
import torch
from segment_anything import SamAutomaticMaskGenerator, SamPredictor
from segment_anything.modeling import ImageEncoderViT, MaskDecoder, PromptEncoder, Sam, TwoWayTransformer
from torchvision.ops import box_iou

from cascade_hqp import InputError, SamProposer
from cascade_hqp.proposals.sam import decoder
from cascade_hqp.proposals.sam.encoder import encode_pixels
from cascade_hqp.proposals.sam.weights import load_sam
from cascade_hqp.proposals.settings import Scale
from tests.support.tiny import create_noise_image, create_tiny_sam, create_tiny_vit_config

IMAGE = create_noise_image(5, 4).resize((100, 75))


@pytest.fixture(autouse=True)
def _disable_gradients():
    with torch.no_grad():
        yield


def test_full_canvas_embedding_equals_sam_model():
    sam, pixels = create_tiny_sam(), torch.randn(2, 3, 64, 64)
    torch.testing.assert_close(
        encode_pixels(sam.vision_encoder, pixels), sam.get_image_embeddings(pixels), atol=1e-4, rtol=0
    )


def test_partial_canvas_equals_sam_with_cropped_tables():
    large, small, pixels = create_tiny_sam(96), create_tiny_sam(64), torch.randn(1, 3, 64, 64)
    weights = large.state_dict()
    weights["vision_encoder.pos_embed"] = weights["vision_encoder.pos_embed"][:, :4, :4]
    for axis in "hw":  # Offsets -5 to 5 become -3 to 3.
        weights[f"vision_encoder.layers.1.attn.rel_pos_{axis}"] = weights[
            f"vision_encoder.layers.1.attn.rel_pos_{axis}"
        ][2:-2]
    small.load_state_dict(weights)
    torch.testing.assert_close(
        encode_pixels(large.vision_encoder, pixels), small.get_image_embeddings(pixels), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("prompt", ["points", "boxes"])
def test_mask_logits_and_iou_equal_sam_model(prompt):
    sam, embedding = create_tiny_sam(), torch.randn(1, 32, 4, 4)
    mask_decoder = decoder.MaskDecoder(sam, embedding[0])
    coordinates = 64 * torch.rand(5, 2 if prompt == "points" else 4)
    prompt_inputs = (
        {"input_points": coordinates[None, :, None]}
        if prompt == "points"
        else {"input_boxes": coordinates[None]}
    )
    decoded = (
        mask_decoder.decode_points(coordinates)
        if prompt == "points"
        else mask_decoder.decode_boxes(coordinates)
    )

    for multimask, masks in ((True, slice(1, None)), (False, slice(1))):
        expected = sam(image_embeddings=embedding, multimask_output=multimask, **prompt_inputs)
        torch.testing.assert_close(
            mask_decoder.compute_mask_logits(decoded)[:, masks], expected.pred_masks[0], atol=1e-4, rtol=1e-4
        )
        torch.testing.assert_close(decoded.predicted_iou[:, masks], expected.iou_scores[0], atol=1e-5, rtol=0)


def test_half_precision_tolerates_large_key_bias():
    sam, embedding, points = create_tiny_sam(), torch.randn(32, 4, 4), 64 * torch.rand(5, 2)

    def compute_logits():
        mask_decoder = decoder.MaskDecoder(sam, embedding)
        return mask_decoder.compute_mask_logits(mask_decoder.decode_points(points)).float()

    expected = compute_logits()
    for name, bias in sam.mask_decoder.named_parameters():
        if name.endswith("k_proj.bias") and "self_attn" not in name:
            bias += 2000  # As in SAM's own weights, it changes no softmax.
    sam.mask_decoder.bfloat16().iou_prediction_head.float()
    assert (compute_logits() - expected).norm() < 0.1 * expected.norm()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Meta's classes at their real decoder size, with a tiny encoder, and their `.pth` file."""
    torch.manual_seed(0)
    encoder = ImageEncoderViT(
        embed_dim=8,
        depth=1,
        num_heads=1,
        use_rel_pos=True,
        window_size=14,
        norm_layer=partial(torch.nn.LayerNorm, eps=1e-6),
    )
    masks = MaskDecoder(transformer_dim=256, transformer=TwoWayTransformer(2, 256, 8, 2048))
    sam = Sam(encoder, PromptEncoder(256, (64, 64), (1024, 1024), 16), masks).eval()
    with torch.no_grad():
        masks.iou_prediction_head.layers[-1].bias += 0.8
        # Random masks speckle the whole image. One constant channel lowers them until few specks are left.
        masks.output_upscaling[3].weight[:, 0], masks.output_upscaling[3].bias[0] = 0, 10
        heads = [mlp.layers[-1] for mlp in masks.output_hypernetworks_mlps[1:]]
        for head in heads:
            head.weight[0], head.bias[0] = 0, 0
        predictor = SamPredictor(sam)
        predictor.set_image(np.asarray(IMAGE))
        logits, _, _ = predictor.predict(np.array([[50, 40]]), np.array([1]), return_logits=True)
        for head, mask in zip(heads, logits, strict=True):
            head.bias[0] = -float(np.quantile(mask, 0.998)) / 10
    path = tmp_path_factory.mktemp("meta") / "sam.pth"
    torch.save(sam.state_dict(), path)
    return sam, path


def test_reference_method_equals_segment_anything(original):
    sam, path = original
    no_filters = {"pred_iou_thresh": 0.1, "stability_score_thresh": 0, "box_nms_thresh": 1.0}
    expected = SamAutomaticMaskGenerator(sam, points_per_side=2, **no_filters).generate(np.asarray(IMAGE))
    expected.sort(key=lambda mask: -mask["predicted_iou"])
    expected = [mask for mask in expected if mask["area"]]
    # Its boxes have inclusive corners.
    boxes = torch.tensor([[x, y, x + w + 1, y + h + 1] for x, y, w, h in (mask["bbox"] for mask in expected)])

    settings = {"scales": (Scale(1024, 4),), "min_predicted_iou": 0.1, "min_stability": 0, "nms_iou": 1.0}
    (proposals,) = SamProposer.from_preset("paper", model=path, cache=False, precision="float32", **settings)(
        IMAGE
    )

    assert len(proposals) == len(expected) > 3
    assert proposals.scores.tolist() == pytest.approx([mask["predicted_iou"] for mask in expected], abs=1e-4)
    assert len(boxes.unique(dim=0)) > 2
    assert box_iou(boxes.float(), proposals.boxes_xyxy).amax(1).min() > 0.97


def test_rejects_unusable_models(tmp_path):
    torch.save({"weights": print}, tmp_path / "code.pth")
    create_tiny_vit_config().save_pretrained(tmp_path / "vit")
    for name, message in [
        ("code.pth", "plain weights"),
        ("vit", "is a dinov2 model"),
        ("none.pth", "Cannot load"),
    ]:
        with pytest.raises(InputError, match=message):
            load_sam(str(tmp_path / name))
