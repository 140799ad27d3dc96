"""Near copies, and the folds that keep them together."""

import io

import numpy as np
import pytest
from PIL import Image

from cascade_hqp.io.provenance import TrainingRecord, identify_images
from cascade_hqp.structures.detections import GroundTruth
from cascade_hqp.training import folds
from cascade_hqp.training.folds import FoldAssignment, ImageInfo, assign_folds


def create_texture(seed, size):
    pixels = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC)


def create_image_info(background_seed, object_seed, *, corner=(90, 90), shift=0, quality=95, **flags):
    """Paste the texture `object_seed` on the texture `background_seed`, shift the view, and encode it as JPEG."""
    image = create_texture(background_seed, 256)
    image.paste(create_texture(1000 + object_seed, 40), corner)
    encoded = io.BytesIO()
    image.crop((shift, shift, 240 + shift, 240 + shift)).save(encoded, "JPEG", quality=quality)
    left, top = corner[0] - shift, corner[1] - shift
    ground_truth = GroundTruth.from_arrays([[left, top, left + 40, top + 40]], [0])
    (identity,) = identify_images([Image.open(encoded)], [ground_truth])
    return ImageInfo(identity, has_objects=True, **flags)


def get_folds(images):
    return [assignment.fold for assignment in assign_folds(images, TrainingRecord()).assignments]


def test_reencoded_and_shifted_copies_share_a_fold():
    variants = [{}, {"quality": 30}, {"shift": 9}]
    images = [create_image_info(seed, seed, **variant) for seed in range(4) for variant in variants]
    assert get_folds(images) == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert get_folds(images[:3]) == [None] * 3


def test_separates_images_of_fixed_camera_with_different_objects():
    assert get_folds([create_image_info(0, object_seed) for object_seed in range(6)]) == [0, 1, 2, 3, 4, 5]
    assert get_folds([create_image_info(0, 0, corner=(left, 90)) for left in (20, 70, 120)]) == [0, 1, 2]


def test_only_complete_true_labels_of_unseen_images_are_scored(tmp_path):
    TrainingRecord().with_images([create_image_info(0, 0).identity]).save(tmp_path)
    record = TrainingRecord.from_checkpoint(tmp_path)
    images = [
        create_image_info(0, 0, shift=5, quality=50),
        create_image_info(1, 1, is_model_labelled=True),
        create_image_info(2, 2),
        create_image_info(3, 3, is_complete=False),
    ]
    assert assign_folds(images, record).assignments == [
        FoldAssignment(None, is_held_out=False, is_scored=False),
        FoldAssignment(1, is_held_out=True, is_scored=False),
        FoldAssignment(0, is_held_out=True, is_scored=True),
        FoldAssignment(None, is_held_out=False, is_scored=False),
    ]
    all_seen = assign_folds(images, record.with_images([image.identity for image in images]))
    assert not any(assignment.is_scored for assignment in all_seen.assignments)


def test_copy_beyond_max_held_out_gets_fold_of_original():
    images = [
        create_image_info(0, 0),
        create_image_info(1, 1),
        create_image_info(2, 2),
        create_image_info(1, 1, shift=4),
    ]
    assignments = assign_folds(images, TrainingRecord(), max_held_out=2).assignments
    assert [assignment.fold for assignment in assignments] == [0, 1, None, 1]
    assert [assignment.is_held_out for assignment in assignments] == [True, True, False, False]


@pytest.mark.parametrize("frame_count", [20, 100])
def test_segments_frame_chain_without_holding_out_boundary_frames(monkeypatch, frame_count):
    copies = {index: list(range(frame_count))[max(index - 1, 0) : index + 2] for index in range(frame_count)}
    monkeypatch.setattr(folds, "_find_copies", lambda *_: copies)
    assignments = assign_folds([create_image_info(0, 0)] * frame_count, TrainingRecord()).assignments
    held_out = [index for index, assignment in enumerate(assignments) if assignment.is_held_out]
    assert len(held_out) >= 0.8 * frame_count
    assert all(
        assignments[copy].fold == assignments[index].fold for index in held_out for copy in copies[index]
    )
