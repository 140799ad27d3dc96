import numpy as np
import torch

from cascade_hqp.teach.crop_embedder import compute_color_descriptors, compute_shape_descriptors


def test_color_descriptor_has_a_thumbnail_and_the_histogram_of_the_center():
    pixels = torch.zeros(1, 3, 84, 84)
    pixels[:, 0, :, :42] = 1  # The left half is red, and the right half is black.
    pixels[:, 2, :6] = 1  # This blue border is context, outside the box.

    thumbnail, histogram = compute_color_descriptors(pixels)[0].split([108, 64])

    expected_thumbnail = torch.zeros(3, 6, 6)
    expected_thumbnail[0, :, :3] = 0.5
    torch.testing.assert_close(thumbnail, expected_thumbnail.flatten())
    expected_histogram = torch.zeros(4, 4, 4)
    expected_histogram[[0, 3], 0, 0] = 0.5**0.5
    torch.testing.assert_close(histogram, expected_histogram.flatten())


def test_shape_descriptor_is_independent_of_the_resolution():
    for scale in (1, 8):
        shapes = compute_shape_descriptors(scale * np.array([[10, 10, 50, 20]]), (scale * 400, scale * 100))
        np.testing.assert_allclose(np.exp(shapes), [[0.1, 4]])
