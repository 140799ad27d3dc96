import pytest
import torch

from cascade_hqp.training.kernel_head.flipping import FlipSample, is_flip_safe


def create_samples(flipped_labels, sample_count=6):
    """One object of each class in each sample. Flipped, class `i` has the embedding of `flipped_labels[i]`."""
    generator = torch.Generator().manual_seed(0)
    prototypes = torch.eye(len(flipped_labels), 8)
    noise = 0.1 * torch.randn(sample_count, 2, *prototypes.shape, generator=generator)
    labels = torch.arange(len(flipped_labels))
    return [
        FlipSample(labels, prototypes + original_noise, prototypes[flipped_labels] + flipped_noise)
        for original_noise, flipped_noise in noise
    ]


@pytest.mark.parametrize(("flipped_labels", "expected"), [([0, 1, 2, 3, 4], True), ([0, 1, 2, 4, 3], False)])
def test_rejects_flip_that_swaps_two_classes(flipped_labels, expected):
    assert is_flip_safe(create_samples(flipped_labels), range(6)) is expected


def test_returns_none_without_held_out_objects():
    assert is_flip_safe(create_samples([0, 1], sample_count=1), [None]) is None
