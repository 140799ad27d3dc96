"""Perceptual hashes of labelled images, which find re-encoded, resized or shifted copies and adjacent video frames.

A hash of the whole image cannot tell a copy from another frame of a fixed camera. So two images match only if most of
their labelled objects match too, in appearance and in relative position. A signature holds no pixels.
"""

import hashlib
from collections.abc import Iterable

import numpy as np
from PIL import Image

from cascade_hqp.io.images import ImageSource, load_reduced_image

_THUMBNAIL_SIZE, _HASH_BITS = 8, 128
_STORED_OBJECTS, _COMPARED_OBJECTS = 16, 8
_CROP_SCALES = (1.15, 2.5)  # The object, and the object with its context.
_SCENE_SIZE = 0.85  # Excludes the border, which a shift fills with padding.
_COLOR_WEIGHT = 0.3
# Hamming distances. The expected distance is _HASH_BITS * arccos(correlation) / pi.
_MAX_SCENE_DISTANCE, _MAX_EMPTY_SCENE_DISTANCE, _MAX_OBJECT_DISTANCE = 44, 16, 26
_MAX_SHIFT = 0.1  # As a fraction of the image size.
_MAX_SIZE_RATIO = 1.3
# Checkpoints store signatures, so the projection must not depend on a library's random number generator.
_PROJECTION_BYTES = hashlib.shake_128(b"signature").digest(_HASH_BITS * 3 * _THUMBNAIL_SIZE**2)
_PROJECTION = np.frombuffer(_PROJECTION_BYTES, np.uint8).reshape(_HASH_BITS, -1).astype(np.float32) - 127.5

_OBJECT = np.dtype([("center", "<f2", 2), ("size", "<f2", 2), ("hashes", "<u8", (len(_CROP_SCALES), 2))])
_SIGNATURE = np.dtype([("scene", "<u8", 2), ("object_count", "u1"), ("objects", _OBJECT, _STORED_OBJECTS)])


def compute_signature(source: ImageSource, boxes_xyxy: np.ndarray) -> bytes:
    """Hash an image and the largest of its objects, whose `boxes_xyxy` are in pixels."""
    loaded = load_reduced_image(source)
    corners = (boxes_xyxy.reshape(-1, 2, 2) / (loaded.width, loaded.height)).clip(0, 1)
    centers, sizes = corners.mean(1), corners[:, 1] - corners[:, 0]
    largest = np.argsort(-sizes.prod(1), kind="stable")[:_STORED_OBJECTS]

    signature = np.zeros((), _SIGNATURE)
    signature["scene"] = _hash_region(loaded.image, np.full(2, 0.5), np.full(2, _SCENE_SIZE))
    signature["object_count"] = len(largest)
    for rank, index in enumerate(largest):
        hashes = [_hash_region(loaded.image, centers[index], scale * sizes[index]) for scale in _CROP_SCALES]
        signature["objects"][rank] = centers[index], sizes[index], hashes
    return signature.tobytes().rstrip(b"\0")


class SignatureIndex:
    """Searches a list of signatures for near copies."""

    def __init__(self, signatures: Iterable[bytes]) -> None:
        self._signatures = _parse_signatures(signatures)

    def find_near_copies(self, signature: bytes) -> np.ndarray:
        """Return the indices of the signatures that match `signature`."""
        (query,) = _parse_signatures([signature])
        scene_distances = _count_different_bits(self._signatures["scene"], query["scene"])
        if not query["object_count"]:
            is_empty = self._signatures["object_count"] == 0
            return np.flatnonzero(is_empty & (scene_distances <= _MAX_EMPTY_SCENE_DISTANCE))

        candidates = np.flatnonzero(scene_distances <= _MAX_SCENE_DISTANCE)
        objects = query["objects"][: min(query["object_count"], _COMPARED_OBJECTS)]
        others = self._signatures[candidates]
        matches = _match_objects(objects, others["objects"])
        required_counts = others["object_count"].clip(len(objects), _COMPARED_OBJECTS) // 2 + 1
        is_copy = matches.any(2).sum(1) >= required_counts
        for index in np.flatnonzero(is_copy):
            aligned_count = _count_aligned_objects(objects, others["objects"][index], matches[index])
            is_copy[index] = aligned_count >= required_counts[index]
        return candidates[is_copy]


def _parse_signatures(signatures: Iterable[bytes]) -> np.ndarray:
    size = _SIGNATURE.itemsize
    return np.frombuffer(
        b"".join(signature[:size].ljust(size, b"\0") for signature in signatures), _SIGNATURE
    )


def _hash_region(image: Image.Image, center: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return the signs of random projections of a region's thumbnail (SimHash). The arguments are fractions."""
    image_size = np.array(image.size)
    start = ((center - size / 2) * image_size).clip(0, image_size - 1)
    end = ((center + size / 2) * image_size).clip(start + 1, image_size)
    thumbnail = image.resize(
        (_THUMBNAIL_SIZE,) * 2, Image.Resampling.BILINEAR, (*start, *end), reducing_gap=4
    )
    pixels = np.asarray(thumbnail, np.float32)
    color = pixels.mean((0, 1))
    # At full weight, the mean color would make all objects on one background match.
    centered = pixels - color + _COLOR_WEIGHT * (color - color.mean())
    return np.packbits(_PROJECTION @ centered.ravel() > 0).view("<u8")


def _count_different_bits(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.bitwise_count(first ^ second).sum(-1)


def _match_objects(objects: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return which of `objects` resemble which of `(images, count)` `others`, as `(images, objects, count)`."""
    first, second = objects[None, :, None], others[:, None]
    shifts = first["center"].astype(np.float32) - second["center"].astype(np.float32)
    sizes, other_sizes = first["size"].astype(np.float32), second["size"].astype(np.float32)
    is_near = (abs(shifts) <= _MAX_SHIFT).all(-1)
    size_limits = _MAX_SIZE_RATIO * np.minimum(sizes, other_sizes)
    has_same_size = (np.maximum(sizes, other_sizes) < size_limits).all(-1)
    matches = is_near & has_same_size
    images, rows, columns = matches.nonzero()
    distances = _count_different_bits(objects["hashes"][rows], others["hashes"][images, columns])
    matches[images, rows, columns] = (distances <= _MAX_OBJECT_DISTANCE).all(-1)
    return matches


def _count_aligned_objects(objects: np.ndarray, others: np.ndarray, matches: np.ndarray) -> int:
    """Return the largest number of `objects` that one common shift moves onto their matches."""
    rows, columns = matches.nonzero()
    shifts = objects["center"][rows] - others["center"][columns]
    agreements = (abs(shifts[:, None] - shifts) <= objects["size"][rows] / 2).all(-1)
    return max(len(set(rows[agreement])) for agreement in agreements)
