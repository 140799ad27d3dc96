"""Unlabelled images and video frames, and a teacher's pseudo-labels for them."""

import hashlib
import io
import logging
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

import numpy as np

from cascade_hqp.core.devices import Device
from cascade_hqp.core.errors import InputError
from cascade_hqp.data.classes import match_classes
from cascade_hqp.detector import Detector
from cascade_hqp.detector.loading import is_open_vocabulary
from cascade_hqp.io.atomic import write_file
from cascade_hqp.io.outputs import AnyPath
from cascade_hqp.io.provenance import ImageIdentity, compute_image_digests, identify_images
from cascade_hqp.io.sources import find_inputs, is_video
from cascade_hqp.io.video import read_frames
from cascade_hqp.structures.detections import Detections, GroundTruth
from cascade_hqp.training.nano.mosaics import BOX, LABEL, WEIGHT
from cascade_hqp.training.nano.sources import AnnotatedImage

logger = logging.getLogger(__name__)

MAX_UNLABELLED_IMAGES = 2000
_FRAMES_PER_SECOND = 3
_MIN_LABELLED_FRACTION = 0.3  # Of the images that mosaics draw.
# A pseudo-label's weight rises linearly from 0 to 1 between these multiples of the teacher's threshold.
_MIN_RELATIVE_SCORE, _FULL_RELATIVE_SCORE = 0.5, 1.3


def compute_files_fingerprint(paths: Sequence[AnyPath]) -> str:
    """Identify the images and videos in `paths` by their names and sizes, so that a resumed run has the same."""
    files = [(file.name, file.stat().st_size) for file in find_inputs(paths)]
    return hashlib.sha256(repr(files).encode()).hexdigest()[:16]


def collect_unlabelled_images(
    files: Sequence[Path], frame_directory: Path, labelled_digests: Container[str] = ()
) -> list[Path]:
    """Return at most `MAX_UNLABELLED_IMAGES` image files, evenly spread over the images and videos in `files`.

    Every one is decoded, so that a damaged file is named early. Copies of labelled images are left out.
    """
    images = []
    for number, file in enumerate(files):
        images += _extract_frames(file, frame_directory / str(number)) if is_video(file) else [file]
    if len(images) > MAX_UNLABELLED_IMAGES:
        logger.warning(
            f"Using an even sample of {MAX_UNLABELLED_IMAGES:,} of {len(images):,} unlabelled images."
        )
    count = min(len(images), MAX_UNLABELLED_IMAGES)
    images = [images[index * len(images) // count] for index in range(count)]
    digests = compute_image_digests(images)
    return [image for image, digest in zip(images, digests, strict=True) if digest not in labelled_digests]


def load_teacher(name: AnyPath, class_names: Sequence[str], device: Device) -> Detector:
    """Load any detector. An open-vocabulary one looks for `class_names`."""
    return Detector.from_pretrained(
        name, device, classes=list(class_names) if is_open_vocabulary(name) else None
    )


def match_teacher_classes(teacher: Detector, class_names: Sequence[str]) -> np.ndarray:
    """Return the index into `class_names` of each of the teacher's classes, or -1.

    Raises:
        InputError: If the teacher lacks a class, which its pseudo-labels would then teach as background.
    """
    matches = match_classes(teacher.class_names, class_names)
    missing_names = [name for label, name in enumerate(class_names) if label not in matches]
    if missing_names:
        raise InputError(
            f"The teacher '{teacher.name}' lacks these classes of the data: {', '.join(missing_names)}. "
            "Choose a teacher that has them, or leave out --teacher to fit one on the labels."
        )
    return np.array([-1 if label is None else label for label in matches])


def generate_pseudo_labels(
    teacher: Detector, images: Sequence[Path], class_names: Sequence[str], directory: Path
) -> Iterator[AnnotatedImage]:
    """Yield each image with the teacher's labels. They are saved in `directory`, where a resumed run finds them."""
    label_map = match_teacher_classes(teacher, class_names)
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        saved_file = directory / f"{index}.npy"
        if not saved_file.exists():
            (detections,) = teacher(image)
            detections = teacher.confident(detections, _MIN_RELATIVE_SCORE * teacher.score_threshold)
            buffer = io.BytesIO()
            np.save(buffer, _convert_detections(detections, teacher.score_threshold, label_map))
            write_file(saved_file, buffer.getvalue())
        yield AnnotatedImage(image, np.load(saved_file))


def compute_draw_weights(labelled_count: int, pseudo_labelled_count: int) -> np.ndarray:
    """Return how often mosaics draw each image, the labelled ones first."""
    min_weight = (
        _MIN_LABELLED_FRACTION / (1 - _MIN_LABELLED_FRACTION) * pseudo_labelled_count / labelled_count
    )
    return np.repeat([max(min_weight, 1.0), 1.0], [labelled_count, pseudo_labelled_count])


def identify_pseudo_labelled_images(images: Sequence[AnnotatedImage]) -> list[ImageIdentity]:
    """Return each image's identity, in which its confident pseudo-labels stand for its objects."""
    confident_objects = [image.objects[image.objects[:, WEIGHT] > 0.5] for image in images]
    ground_truths = [GroundTruth.from_arrays(x[:, BOX], x[:, LABEL]) for x in confident_objects]
    return identify_images([image.get_source() for image in images], ground_truths)


def _convert_detections(detections: Detections, threshold: float, label_map: np.ndarray) -> np.ndarray:
    relative_scores = detections.scores.numpy() / max(threshold, 1e-6)
    weights = np.interp(relative_scores, [_MIN_RELATIVE_SCORE, _FULL_RELATIVE_SCORE], [0, 1])
    labels = label_map[detections.labels.numpy()]
    objects = np.column_stack([detections.boxes_xyxy, labels, weights, np.zeros(len(labels))])
    return objects[labels >= 0]


def _extract_frames(video: Path, directory: Path) -> list[Path]:
    """Save evenly spaced frames as JPEG files, and return their paths."""
    first_frame = next(read_frames(video), None)
    if first_frame is None:
        raise InputError(f"{video} has no frames. Replace or remove it.")
    stride = max(round(first_frame[0].rate / _FRAMES_PER_SECOND), 1)
    directory.mkdir(parents=True, exist_ok=True)
    paths: list[Path] = []
    interval = 1
    for number, (timestamp, image) in enumerate(read_frames(video, stride)):
        if number % interval:
            continue
        paths.append(directory / f"{timestamp.index}.jpg")
        image.save(paths[-1], quality=95)
        if len(paths) > MAX_UNLABELLED_IMAGES:  # The length of a video is unknown until its end.
            for path in paths[1::2]:
                path.unlink()
            paths, interval = paths[::2], 2 * interval
    return paths
