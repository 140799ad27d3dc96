"""Labels every frame of the project's videos. The user's labels take precedence over the model's."""

import json
import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import torch
from PIL import Image

from cascade_hqp.data.formats.project import BoxLabel, ImageRecord
from cascade_hqp.detector import Detector
from cascade_hqp.drawing import draw_detections
from cascade_hqp.io.file_names import escape_file_name
from cascade_hqp.io.output_names import UniqueNameAllocator, sanitize_stem
from cascade_hqp.io.sources import VISUALIZATION_TAG
from cascade_hqp.io.video import FrameTimestamp, open_video_writer, read_frames
from cascade_hqp.proposals.cache import disable_cache_writes
from cascade_hqp.structures.boxes import to_box_tensor
from cascade_hqp.structures.detections import Detections
from cascade_hqp.teach.job_requests import JobResult, ProgressCallback, VideoRequest
from cascade_hqp.teach.models import convert_to_labels
from cascade_hqp.teach.suggestions import filter_suggestions, get_score

LABELS_NAME = "labels.jsonl"


def label_videos(
    request: VideoRequest, checkpoint: Path, output_directory: Path, report_progress: ProgressCallback
) -> JobResult:
    """Write a line of `LABELS_NAME` for each frame, and a copy of each video with the boxes drawn."""
    labeler = _FrameLabeler(request, Detector.from_pretrained(checkpoint, request.device))
    total_count = sum(map(_count_frames, request.video_paths.values()))
    files = {"Labels": LABELS_NAME}
    file_names = UniqueNameAllocator()
    frame_count = 0
    with (output_directory / LABELS_NAME).open("w", encoding="utf-8") as labels_file, disable_cache_writes():
        for video_id, path in request.video_paths.items():
            file_name = file_names.allocate_name(sanitize_stem(escape_file_name(path.stem)), ".mp4")
            files["Video" if len(request.video_paths) == 1 else file_name] = file_name
            with ExitStack() as stack:
                for timestamp, image in read_frames(path):
                    report_progress("Labelling the frames", frame_count, total_count)
                    if timestamp.index == 0:
                        writer = open_video_writer(
                            output_directory / file_name, image.size, timestamp.rate, VISUALIZATION_TAG
                        )
                        write_frame = stack.enter_context(writer)
                    record = labeler.label_frame(video_id, timestamp, image)
                    labels_file.write(_format_line(request.video_names[video_id], timestamp, record, request))
                    write_frame(_draw_labels(image, record.labels, request.class_names), timestamp.seconds)
                    frame_count += 1
    return JobResult(kind="video", files=files, image_count=frame_count)


class _FrameLabeler:
    def __init__(self, request: VideoRequest, detector: Detector) -> None:
        self._request = request
        self._detector = detector
        class_ids = {name: class_id for class_id, name in request.class_names.items()}
        self._class_ids = [class_ids.get(name) for name in detector.class_names]
        self._edited_images = {
            (image.frame.video_id, image.frame.index): image for image in request.images if image.frame
        }

    def label_frame(self, video_id: str, timestamp: FrameTimestamp, image: Image.Image) -> ImageRecord:
        record = self._edited_images.get((video_id, timestamp.index), ImageRecord(name=video_id))
        if record.confirmed:
            return record
        (detections,) = self._detector(image)
        labels = convert_to_labels(detections, self._class_ids)
        confident = [label for label in labels if get_score(label) >= self._request.score_threshold]
        predicted = filter_suggestions(record, confident, self._request.nesting_classes)
        return record.model_copy(update={"predicted": tuple(predicted)})


def _count_frames(path: Path) -> int:
    """Return the number of frames, rounded up to the stride, which spares converting most of them."""
    stride = 10
    return stride * sum(1 for _ in read_frames(path, stride))


def _format_line(
    video_name: str, timestamp: FrameTimestamp, record: ImageRecord, request: VideoRequest
) -> str:
    boxes = [
        {"label": request.class_names[label.category], "xyxy": label.xyxy, "score": label.score}
        for label in record.labels
    ]
    line = {
        "video": video_name,
        "frame": timestamp.index,
        "seconds": round(timestamp.seconds, 3),
        "confirmed": record.confirmed,
        "boxes": boxes,
    }
    return json.dumps(line, ensure_ascii=False) + "\n"


def _draw_labels(image: Image.Image, labels: list[BoxLabel], class_names: Mapping[int, str]) -> Image.Image:
    label_indices = {class_id: index for index, class_id in enumerate(class_names)}
    detections = Detections(
        to_box_tensor([label.xyxy for label in labels]),
        torch.tensor([math.nan if label.score is None else label.score for label in labels]),
        torch.tensor([label_indices[label.category] for label in labels], dtype=torch.long),
    )
    return draw_detections(image, detections, list(class_names.values()))
