"""Mask AP of `--masks`, beside Transformers' `SamModel` at full size, given the same boxes.

python -m scripts.benchmarks.masks instances_val2017.json val2017 --odd-ids --limit 30

The boxes are the true ones, or with --model a detector's. Times are CPU time, so set OMP_NUM_THREADS=1.
"""

import argparse
import contextlib
import io
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor
from transformers import SamModel, SamProcessor

import cascade_hqp as hqp
from cascade_hqp.detector.masks import segment_boxes
from cascade_hqp.proposals.sam.masks import masks_to_boxes
from cascade_hqp.structures.boxes import compute_iou_and_giou, to_box_tensor, xywh_to_xyxy

# An image and its boxes, to the RLE masks of one method or more.
Segment = Callable[[Image.Image, Tensor], dict[str, list[dict[str, Any]]]]


def segment_with_hqp(image: Image.Image, boxes_xyxy: Tensor) -> dict[str, list[dict[str, Any]]]:
    return {"Ours": segment_boxes(image, boxes_xyxy, device="cpu").to_coco()}


def load_full_size_sam() -> Segment:
    """Return SAM at 1,024 pixels in float32: as its documentation runs it, and with our choice among its masks."""
    name = hqp.ProposalSettings().model
    model = SamModel.from_pretrained(name)
    processor = SamProcessor.from_pretrained(name)

    @torch.no_grad()
    def segment(image: Image.Image, boxes_xyxy: Tensor) -> dict[str, list[dict[str, Any]]]:
        inputs = processor(image, input_boxes=[boxes_xyxy.tolist()], return_tensors="pt")
        embeddings = model.get_image_embeddings(inputs["pixel_values"])
        prompts = {"image_embeddings": embeddings, "input_boxes": inputs["input_boxes"]}
        outputs = [model(**prompts, multimask_output=is_multimask) for is_multimask in (False, True)]
        logits = torch.cat([output.pred_masks for output in outputs], 2)
        predicted_iou = torch.cat([output.iou_scores for output in outputs], 2)
        (masks,) = processor.post_process_masks(
            logits, inputs["original_sizes"], inputs["reshaped_input_sizes"]
        )
        box_ious = compute_iou_and_giou(masks_to_boxes(masks.float() - 0.5), boxes_xyxy[:, None])[0]
        best = masks[torch.arange(len(masks)), (box_ious * predicted_iou[0]).argmax(1)]
        methods = {"`SamModel` at 1,024 px": masks[:, 0], "The same, with the best of its four masks": best}
        return {
            name: [rle.encode(np.asfortranarray(x.numpy())) for x in method_masks]
            for name, method_masks in methods.items()
        }

    return segment


def get_ground_truth_boxes(coco: COCO, image_id: int) -> hqp.Detections:
    """Return an image's objects, all scoring 1, with their category ids as labels."""
    objects = [entry for entry in coco.imgToAnns[image_id] if not entry["iscrowd"]]
    boxes = xywh_to_xyxy(to_box_tensor([entry["bbox"] for entry in objects]))
    return hqp.Detections(boxes, torch.ones(len(objects)), torch.tensor([x["category_id"] for x in objects]))


def compute_mask_ap(coco: COCO, image_ids: list[int], results: list[dict[str, Any]]) -> np.ndarray:
    """Return AP, AP50, AP75, and the AP of small, medium and large objects."""
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = COCOeval(coco, coco.loadRes(results), "segm")
        evaluation.params.imgIds = image_ids
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[:6]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("annotations", help="a COCO file with segmentations")
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", help="a detector whose category ids are those of the annotations")
    parser.add_argument("--odd-ids", action="store_true", help="exclude the images used for tuning")
    parser.add_argument("--limit", type=int)
    args = parser.parse_args()

    coco = COCO(args.annotations)
    image_ids = [image_id for image_id in sorted(coco.imgs) if image_id % 2 or not args.odd_ids][: args.limit]
    paths = {image_id: args.images / coco.imgs[image_id]["file_name"] for image_id in image_ids}
    if args.model:
        detector = hqp.Detector.from_pretrained(args.model)
        predictions = (
            prediction.detections for prediction in detector.predict(paths.values(), threshold=0.05)
        )
        category_ids = torch.tensor(detector.category_ids)
        detections = [hqp.Detections(x.boxes_xyxy, x.scores, category_ids[x.labels]) for x in predictions]
    else:
        detections = [get_ground_truth_boxes(coco, image_id) for image_id in image_ids]

    print(f"{len(image_ids)} photos, {sum(map(len, detections))} boxes\n")
    print("| Masks | AP | AP50 | AP75 | Small | Medium | Large | CPU seconds a photo |\n|---|" + "--:|" * 7)
    segment_with_hqp(Image.new("RGB", (64, 48)), to_box_tensor([8, 8, 32, 32]))  # Loads the weights.
    for segment in (segment_with_hqp, load_full_size_sam()):
        results = defaultdict(list)
        start = time.process_time()
        for (image_id, path), boxes in zip(paths.items(), detections, strict=True):
            methods = segment(hqp.load_image(path), boxes.boxes_xyxy) if len(boxes) else {}
            for name, masks in methods.items():
                results[name] += [
                    {"image_id": image_id, "category_id": label, "score": score, "segmentation": mask}
                    for label, score, mask in zip(
                        boxes.labels.tolist(), boxes.scores.tolist(), masks, strict=True
                    )
                ]
        seconds = (time.process_time() - start) / len(image_ids)
        for name, method_results in results.items():
            scores = (f"{score:.1f} |" for score in compute_mask_ap(coco, image_ids, method_results))
            print(f"| {name} |", *scores, f"{seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
