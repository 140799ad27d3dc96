"""A prediction as a record of `detections.jsonl`."""

from collections.abc import Sequence

from cascade_hqp.detector import Prediction
from cascade_hqp.prediction.results_file import JsonRecord


def to_jsonl_record(prediction: Prediction, category_ids: Sequence[int]) -> JsonRecord:
    """Return the record of `detections.jsonl` for one image or frame."""
    assert prediction.path is not None
    arrays = prediction.arrays
    columns = (arrays.labels.tolist(), arrays.scores.tolist(), arrays.boxes_xyxy.tolist())
    frame = prediction.frame
    return {
        "file": prediction.path.as_posix(),
        **({"frame": frame.index, "seconds": round(frame.seconds, 4)} if frame else {}),
        "width": prediction.loaded_image.width,
        "height": prediction.loaded_image.height,
        "detections": [
            {
                "label": prediction.class_names[label],
                "category_id": category_ids[label],
                "score": round(score, 6),
                "box_xyxy": [round(value, 2) for value in box],
                **mask,
            }
            for label, score, box, mask in zip(*columns, serialize_masks(prediction), strict=True)
        ],
    }


def serialize_masks(prediction: Prediction) -> list[JsonRecord]:
    if prediction.masks is None:
        return [{}] * len(prediction)
    return [{"segmentation": rle} for rle in prediction.masks.to_coco()]
