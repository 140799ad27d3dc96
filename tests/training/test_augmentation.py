from random import Random

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from cascade_hqp import Augmentation, CascadeHqpImageProcessor
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.processing.inputs import ImageSample
from cascade_hqp.structures.boxes import scale_boxes
from cascade_hqp.training.dataset import TrainingDataset
from cascade_hqp.training.features import FeatureCache
from tests.support.tiny import create_rectangle_dataset, create_tiny_model

PROCESSOR = CascadeHqpImageProcessor(size={"height": 32, "width": 32}, use_sam=False)


@given(st.integers(0, 10_000), st.sampled_from([1, 3]), st.sampled_from([1, 2]))
def test_transforms_boxes_and_proposals_with_pixels(seed, reduction, zoom):
    image = Image.new("RGB", (120, 90))
    image.paste((255, 0, 0), (20, 30, 50, 70))
    objects = {"bbox": [[20 * reduction, 30 * reduction, 30 * reduction, 40 * reduction]], "category": [1]}
    box = torch.tensor([[20.0, 30, 50, 70]]) * reduction
    sample = ImageSample.from_annotations(LoadedImage(image, 120 * reduction, 90 * reduction), objects, box)
    processor = CascadeHqpImageProcessor(size={"height": 96, "width": 96}, keep_aspect_ratio=True, zoom=zoom)

    view = Augmentation(colour=0, blur=0)(sample, processor, Random(seed))

    torch.testing.assert_close(
        view.proposals.boxes_xyxy, view.ground_truth.boxes_xyxy[~view.ground_truth.iscrowd]
    )
    view_image = view.loaded_image.image
    rows, columns = np.nonzero(np.asarray(view_image)[..., 0] > 127)
    boxes = scale_boxes(
        view.ground_truth.boxes_xyxy, view_image.width / view.size[0], view_image.height / view.size[1]
    )
    if len(rows):
        expected = torch.tensor([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]).float()
        torch.testing.assert_close(boxes, expected, atol=1.5, rtol=0)
    else:
        assert (boxes[:, 2:] - boxes[:, :2]).amin(1).le(2).all()


def create_counting_cache(directory):
    model = create_tiny_model()
    calls = []
    model.model.backbone.register_forward_hook(lambda *_: calls.append(1))
    return FeatureCache(model.model.backbone, directory), calls


def test_cycles_through_views_and_computes_features_once(tmp_path):
    cache, calls = create_counting_cache(tmp_path)
    dataset = TrainingDataset(
        create_rectangle_dataset([2]), PROCESSOR, cache=cache, augmentation=Augmentation(), view_count=2
    )
    examples = []
    for epoch in range(4):
        dataset.epoch = epoch
        examples.append(dataset[0])

    assert len(calls) == 2
    first_features = examples[0]["backbone_features"]
    assert [torch.equal(first_features, example["backbone_features"]) for example in examples] == [
        True,
        False,
        True,
        False,
    ]
    expected = cache.backbone(examples[0]["pixel_values"][None]).feature_maps[0][0]
    torch.testing.assert_close(first_features.float(), expected, atol=0.1, rtol=0)


def test_inserting_image_keeps_other_cached_features(tmp_path):
    cache, calls = create_counting_cache(tmp_path)
    for rows in ([1, 2], [0, 2, 1]):
        examples = TrainingDataset(
            create_rectangle_dataset([2] * 3).select(rows),
            PROCESSOR,
            cache=cache,
            augmentation=Augmentation(),
        )
        for index in range(len(rows)):
            assert "backbone_features" in examples[index]
    assert len(calls) == 3
