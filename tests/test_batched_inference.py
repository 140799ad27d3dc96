"""Batched inference on the simulated GPU: each image gets its CPU result, with few synchronizations."""

from dataclasses import replace

import pytest
import torch

import cascade_hqp as hqp
from cascade_hqp.io.images import load_reduced_image
from cascade_hqp.io.prefetch import read_in_batches
from cascade_hqp.model.network.backbone import FeatureMap, apply_unpadded
from cascade_hqp.processing.inputs import ImageSample, encode_inference_batch
from cascade_hqp.processing.padding import pad_examples
from cascade_hqp.processing.postprocessing import transfer_top_queries
from tests.support.nano import create_tiny_nano
from tests.support.simulated_device import use_simulated_device
from tests.support.tiny import create_noise_image, create_tiny_proposal_settings

SIZES = [(90, 60), (50, 70), (90, 60), (90, 60), (50, 70)]
IMAGES = [create_noise_image(9, 6, seed).resize(size) for seed, size in enumerate(SIZES)]


def assert_records_close(actual, expected):
    assert all(len(record) for record in expected)
    torch.testing.assert_close([vars(x) for x in actual], [vars(x) for x in expected], atol=2e-3, rtol=1e-4)


def test_simulation_counts_synchronizations():
    with use_simulated_device("cuda") as device:
        values = torch.ones(3).to("cuda", non_blocking=True) * 2
        assert device.synchronizations == 0
        values[values > 1].sum().item()
        values.new_tensor([1]).cpu()
        assert device.synchronizations == 4


@pytest.mark.parametrize("finished_score", [None, 0.0])
def test_batched_proposals_equal_sequential_rounds(tmp_path, finished_score):
    settings = create_tiny_proposal_settings(tmp_path, scales=(hqp.Scale(64, 50),), nms_iou=1.0)
    settings = replace(settings, finished_score=finished_score, max_proposals=200)
    expected = [hqp.SamProposer(settings, cache=False)(image)[0] for image in IMAGES]
    with use_simulated_device("cuda") as device:
        proposer = hqp.SamProposer(settings, cache=False)
        proposer.sam.clear_embedding_cache()
        device.synchronizations = 0
        proposals = proposer(IMAGES)
    assert device.synchronizations == 4 * len(set(SIZES))
    assert_records_close(proposals, expected)


@pytest.mark.parametrize("zoom", [1.0, 2.0])
def test_nano_result_does_not_depend_on_batch(zoom):
    model, processor = create_tiny_nano(zoom=zoom)
    expected = [detections[:5] for detections in hqp.Detector(model, processor, dtype=torch.float32)(IMAGES)]
    with use_simulated_device("cuda") as device:
        detector = hqp.Detector(model.to("cuda"), processor, dtype=torch.float32)
        device.synchronizations = 0
        results = detector(IMAGES)
        assert detector.default_batch_size == (128 if zoom == 1 else 4)
    assert zoom > 1 or device.synchronizations == 2 * len(set(SIZES))
    assert_records_close([detections[:5] for detections in results], expected)


def test_inference_batch_equals_padded_examples():
    samples = [
        ImageSample.from_annotations(load_reduced_image(image), None, torch.tensor(boxes))
        for image, boxes in zip(IMAGES, [[[1, 2, 30, 40], [5, 5, 9, 9]], []], strict=False)
    ]
    mean, std = [0.4, 0.5, 0.6], [0.1, 0.2, 0.3]
    batch = encode_inference_batch(samples, mean, std, torch.device("cpu"))
    torch.testing.assert_close(batch, pad_examples([sample.to_model_inputs(mean, std) for sample in samples]))
    assert batch["pixel_values"][0, 2, 0, 0] == pytest.approx(
        (IMAGES[0].getpixel((0, 0))[2] / 255 - 0.6) / 0.3
    )


def test_equal_sizes_share_one_call():
    maps = [torch.rand(2, *shape) for shape in [(3, 4), (5, 2), (3, 4)]]
    shapes = []

    def negate_values(values):
        shapes.append(values.shape)
        return -values

    torch.testing.assert_close(apply_unpadded(negate_values, FeatureMap.from_maps(maps)), [-x for x in maps])
    assert shapes == [(2, 2, 3, 4), (1, 2, 5, 2)]


@pytest.mark.parametrize(("max_count", "expected"), [(None, [0, 2, 3]), (2, [0, 3])])
def test_transfer_keeps_valid_queries_that_reach_min_score(max_count, expected):
    outputs = {
        "logits": torch.tensor([[[2.0, -9], [-1, -1], [-9, 0], [1, 3], [9, 9]], [[-9, -9]] * 5]),
        "pred_boxes": torch.arange(5.0)[None, :, None].expand(2, -1, 4),
        "query_mask": torch.tensor([[1, 1, 1, 1, 0]] * 2),
    }
    transferred = transfer_top_queries(outputs, 0.5, max_count)
    assert transferred["pred_boxes"][0, :, 0].tolist() == expected
    assert torch.equal(transferred["logits"][0], outputs["logits"][0, expected])
    assert transferred["query_mask"].sum(1).tolist() == [len(expected), 0]


def test_first_item_limits_batch_size():
    batches = read_in_batches(int, "2999199999", 4, get_size_limit=lambda item: item)
    assert list(batches) == [[2, 9], [9, 9, 1, 9], [9, 9, 9, 9]]
