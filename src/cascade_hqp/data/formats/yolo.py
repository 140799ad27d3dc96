"""YOLO text labels, described by a `data.yaml`, by Darknet's `.data` file, or by their directories alone."""

import logging
from pathlib import Path

from cascade_hqp.data.annotations import NO_LABEL_FILE, AnnotationSet, BoxAnnotation, ImageAnnotation
from cascade_hqp.data.directories import DatasetDirectory
from cascade_hqp.data.formats.yolo_config import YoloConfig, read_yolo_config
from cascade_hqp.data.formats.yolo_files import LabelFileIndex, list_split_images
from cascade_hqp.data.formats.yolo_rows import read_yolo_boxes

logger = logging.getLogger(__name__)


def read_yolo(
    directory: DatasetDirectory,
    config_file: Path | None,
    box_format: str | None,
    *,
    is_discovered: bool = False,
) -> dict[str, AnnotationSet]:
    """Read every image of every split. One without a label file, or with an empty one, has no objects.

    `is_discovered` means that the user did not pass `config_file`, so a second set of label files is an error.
    """
    config = read_yolo_config(directory, config_file)
    labels = LabelFileIndex(directory)
    images = _list_images_by_split(directory, config, labels)
    all_images = [image for split_images in images.values() for image in split_images]
    files = labels.match_images(all_images, is_discovered=is_discovered)
    boxes = read_yolo_boxes(directory, config, files.values(), box_format)
    classes = _build_class_ids(directory, config, boxes)

    def build_sample(image: Path) -> ImageAnnotation:
        if image not in files:
            return ImageAnnotation(image, [], image_id=image.stem, problems=[NO_LABEL_FILE])
        return ImageAnnotation(image, boxes[files[image]], image_id=image.stem)

    samples = {split: list(map(build_sample, part)) for split, part in images.items()}
    return {
        split: AnnotationSet(config.source, items, classes, "cxcywh-normalized")
        for split, items in samples.items()
    }


def _list_images_by_split(
    directory: DatasetDirectory, config: YoloConfig, labels: LabelFileIndex
) -> dict[str, list[Path]]:
    images: dict[str, list[Path]] = {}
    for split, locations in config.splits.items():
        split_images = [
            image for location in locations for image in list_split_images(location, labels, split)
        ]
        images[split] = list(dict.fromkeys(split_images))
    if not images:
        # `image_directories` may also contain unrelated images, so those count only if they have a label file.
        local_images = set(directory.local_images)
        for image in directory.image_index.files:
            if image in local_images or labels.find_label_file(image):
                images.setdefault(directory.infer_split(image) or "train", []).append(image)
    # Ultralytics requires `val`, so an unsplit dataset repeats `train` there. Scores on it would be inflated.
    for split in ("validation", "test"):
        if images.get(split) and set(images[split]) == set(images.get("train", ())):
            del images[split]
    return images


def _build_class_ids(
    directory: DatasetDirectory, config: YoloConfig, boxes: dict[Path, list[BoxAnnotation]]
) -> dict[str, int]:
    names = config.names
    if names is None:
        logger.warning("%s has no data.yaml or classes.txt, so classes are named by number.", directory.root)
        used_ids = {int(box.name) for file_boxes in boxes.values() for box in file_boxes}
        names = {id_: str(id_) for id_ in sorted(used_ids)}
    classes: dict[str, int] = {}
    for id_, name in names.items():
        if classes.setdefault(name, id_) != id_:
            logger.warning("%s: several classes are named '%s'. They become one.", config.source, name)
    return classes
