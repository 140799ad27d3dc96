"""Labelled objects, cut out along SAM's masks, for pasting into mosaics."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL import Image

from cascade_hqp.core.devices import Device
from cascade_hqp.detector.masks import segment_boxes
from cascade_hqp.proposals.settings import ProposalSettings
from cascade_hqp.training.nano.mosaics import BOX, IS_IGNORED, LABEL, Cutout, SourceImage

# Each image costs at least one pass through SAM's encoder.
_MAX_IMAGES = 12
_MAX_OBJECTS_PER_CLASS = 2
_MIN_SIZE = 6
# A mask that spans less of its box shows only a part of the object.
_MIN_MASK_EXTENT = 0.8


def create_cutouts(images: Sequence[SourceImage], sam: ProposalSettings, device: Device) -> list[Cutout]:
    """Cut the largest objects of each class out of an even sample of `images`."""
    indices = range(0, len(images), (len(images) - 1) // _MAX_IMAGES + 1)
    return [cutout for index in indices for cutout in _cut_objects(images[index], sam, device)]


def _cut_objects(source: SourceImage, sam: ProposalSettings, device: Device) -> Iterator[Cutout]:
    objects = _select_objects(source)
    masks = segment_boxes(source.image, torch.from_numpy(objects[:, BOX]), sam, device)
    for index, row in enumerate(objects):
        left, top, right, bottom = row[BOX].round().astype(int).tolist()
        mask = masks[index][top:bottom, left:right]
        if min(mask.any(0).mean(), mask.any(1).mean()) < _MIN_MASK_EXTENT:
            continue
        image = source.image.crop((left, top, right, bottom))
        image.putalpha(Image.fromarray(mask))
        width, height = (max(round(length * source.scale), 1) for length in image.size)
        yield Cutout(image.resize((width, height), Image.Resampling.BILINEAR), int(row[LABEL]))


def _select_objects(source: SourceImage) -> np.ndarray:
    """Return objects that are whole and that contain no other object, whose label a paste would lose."""
    objects = source.objects
    corners, far_corners = objects[:, :2], objects[:, 2:4]
    centers = (corners + far_corners) / 2
    contained_counts = ((centers > corners[:, None]) & (centers < far_corners[:, None])).all(2).sum(1)
    is_whole = (corners >= 1).all(1) & (far_corners <= np.subtract(source.image.size, 1)).all(1)
    is_large = (far_corners - corners).min(1) >= _MIN_SIZE
    objects = objects[is_whole & is_large & (contained_counts == 1) & (objects[:, IS_IGNORED] == 0)]
    objects = objects[np.argsort(-(objects[:, 2:4] - objects[:, :2]).prod(1))]
    class_ranks = np.tril(objects[:, LABEL, None] == objects[:, LABEL]).sum(1)
    return objects[class_ranks <= _MAX_OBJECTS_PER_CLASS]
