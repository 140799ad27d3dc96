"""A prediction as COCO results, with the ids of the training data or of another dataset."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from datasets import Dataset

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.results import to_coco_results
from cascade_hqp.data.pairing import ClassMapping, match_files_to_rows
from cascade_hqp.data.problems import format_truncated_list
from cascade_hqp.data.schema import class_names, get_coco_category_ids, get_image_ids
from cascade_hqp.detector import Detector, Prediction
from cascade_hqp.io.image_frames import is_frame_sequence
from cascade_hqp.io.sources import is_video, to_absolute_path
from cascade_hqp.prediction.results_file import JsonRecord
from cascade_hqp.prediction.serialization import serialize_masks

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CocoIds:
    """The ids that COCO results give to input files and to classes."""

    image_ids: Mapping[Path, int | str]
    names: Sequence[str]
    category_ids: Sequence[int]
    class_mapping: ClassMapping | None = None

    @classmethod
    def from_detector(cls, files: Sequence[Path], detector: Detector) -> Self:
        """Use the ids of the model's training data, and numeric file names or else indices from 1."""
        _reject_videos(files)
        numbers = [int(file.stem) for file in files if file.stem.isdecimal() and len(file.stem) < 19]
        ids = numbers if len(set(numbers)) == len(files) else range(1, len(files) + 1)
        return cls(dict(zip(files, ids, strict=True)), detector.class_names, detector.category_ids)

    @classmethod
    def from_dataset(
        cls,
        files: Sequence[Path],
        detector: Detector,
        splits: Sequence[Dataset],
        class_map: Mapping[str, str] | None = None,
    ) -> Self:
        """Use the ids that a dataset's `splits` have for these files and for classes of the same names."""
        _reject_videos(files)
        pairs = match_files_to_rows([str(to_absolute_path(file)) for file in files], splits)
        unmatched_files = [str(file) for index, file in enumerate(files) if index not in pairs]
        if unmatched_files:
            raise InputError(
                f"The dataset has no id for {format_truncated_list(unmatched_files)}. "
                "Check --split, or leave these files out."
            )
        ids = [id_ for split in splits for id_ in get_image_ids(split)]
        image_ids = {files[index]: ids[row_index] for index, row_index in pairs.items()}
        names = class_names(splits[0])
        return cls(
            image_ids,
            names,
            get_coco_category_ids(splits[0]),
            ClassMapping(detector.class_names, names, class_map),
        )

    def to_records(self, prediction: Prediction) -> list[JsonRecord]:
        """Return one COCO result for each detection whose class has an id."""
        assert prediction.path is not None
        detections = prediction.arrays
        masks = serialize_masks(prediction)
        if self.class_mapping:
            masks = [masks[index] for index in self.class_mapping.get_kept_indices(detections).tolist()]
            detections = self.class_mapping.remap_labels(detections)
        image_id = self.image_ids[prediction.path]
        file_name = prediction.path.as_posix()
        results = to_coco_results(image_id, file_name, detections, self.names, self.category_ids)
        return [result | mask for result, mask in zip(results, masks, strict=True)]


def _reject_videos(files: Sequence[Path]) -> None:
    multi_frame_files = list(filter(is_video, files))
    for file in multi_frame_files:
        if not is_frame_sequence(file):
            raise InputError(f"{file}: COCO results have no place for video frames. Use --format jsonl.")
    if multi_frame_files:
        logger.warning(
            "COCO results hold only the first frame of %s. For every frame, use --format jsonl.",
            format_truncated_list([str(file) for file in multi_frame_files]),
        )
