"""The calls of Transformers' object-detection task guide and example script, on both of our models."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForObjectDetection,
    DetrImageProcessor,
    Trainer,
    TrainingArguments,
)

from cascade_hqp import CascadeHqpImageProcessor, Detections, InputError
from cascade_hqp.metrics.scores import score_detections
from cascade_hqp.structures.boxes import cxcywh_to_xyxy, scale_boxes
from cascade_hqp.structures.detections import GroundTruth
from tests.support.nano import create_tiny_nano, save_tiny_nano
from tests.support.tiny import BASE, create_noise_image, create_rectangle_dataset, create_tiny_model

ID2LABEL = {0: "red", 1: "blue"}
CLASS_OPTIONS = {"id2label": ID2LABEL, "label2id": {"red": 0, "blue": 1}}
SCRIPT_SIZES = {
    "do_resize": True,
    "size": {"max_height": 100, "max_width": 100},
    "do_pad": True,
    "pad_size": {"height": 100, "width": 100},
}
IMAGES = [create_noise_image(100, 200), create_noise_image(200, 100, seed=1)]
OBJECTS = [{"bbox": [[10, 20, 50, 100], [0, 0, 30, 30]], "category": [1, 0]}, {"bbox": [], "category": []}]


def to_coco(objects, image_id=0):
    rows = [
        {"category_id": category, "bbox": list(box), "area": box[2] * box[3], "iscrowd": 0}
        for box, category in zip(objects["bbox"], objects["category"], strict=True)
    ]
    return {"image_id": image_id, "annotations": rows}


def transform_rows(rows, processor):
    images = [np.array(image) for image in rows["image"]]
    annotations = [to_coco(*pair) for pair in zip(rows["objects"], rows["image_id"], strict=True)]
    inputs = processor(images=images, annotations=annotations, return_tensors="pt")
    inputs.pop("pixel_mask")
    return inputs


def collate_examples(examples):
    pixel_values = torch.stack([example["pixel_values"] for example in examples])
    return {"pixel_values": pixel_values, "labels": [example["labels"] for example in examples]}


def compute_metrics(evaluation, processor):
    detections, ground_truths = [], []
    for predictions, labels in zip(evaluation.predictions, evaluation.label_ids, strict=True):
        outputs = SimpleNamespace(
            logits=torch.tensor(predictions[1]), pred_boxes=torch.tensor(predictions[2])
        )
        sizes = torch.tensor(np.array([image_labels["orig_size"] for image_labels in labels]))
        for result in processor.post_process_object_detection(outputs, threshold=0.0, target_sizes=sizes):
            detections.append(Detections(result["boxes"], result["scores"], result["labels"]))
        for image_labels, (height, width) in zip(labels, sizes.tolist(), strict=True):
            boxes = scale_boxes(cxcywh_to_xyxy(image_labels["boxes"]), width, height)
            ground_truths.append(GroundTruth.from_arrays(boxes, image_labels["class_labels"]))
    return {"ap50": score_detections(detections, ground_truths, list(ID2LABEL.values()))["ap50"]}


def save_tiny_base(directory, class_names):
    create_tiny_model(class_names, trained=False, **BASE).save_pretrained(directory)
    # The SAM does not exist, so running it fails the test.
    CascadeHqpImageProcessor(
        size={"height": 64, "width": 64},
        keep_aspect_ratio=True,
        size_divisor=8,
        sam={"model": "missing.pth"},
        use_sam_for_coco_annotations=False,
    ).save_pretrained(directory)


@pytest.mark.parametrize(("save_checkpoint", "sizes"), [(save_tiny_base, {}), (save_tiny_nano, SCRIPT_SIZES)])
def test_recipe_learns_new_classes(save_checkpoint, sizes, tmp_path):
    save_checkpoint(tmp_path, class_names=["object"])
    config = AutoConfig.from_pretrained(tmp_path, **CLASS_OPTIONS)
    model = AutoModelForObjectDetection.from_pretrained(tmp_path, config=config, ignore_mismatched_sizes=True)
    processor = AutoImageProcessor.from_pretrained(tmp_path, **sizes)
    dataset = create_rectangle_dataset([2, 3, 0, 2]).with_transform(
        partial(transform_rows, processor=processor)
    )
    arguments = TrainingArguments(
        tmp_path / "run",
        max_steps=25,
        learning_rate=5e-3,
        max_grad_norm=0.01,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        remove_unused_columns=False,
        eval_do_concat_batches=False,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = Trainer(
        model=model,
        args=arguments,
        train_dataset=dataset,
        eval_dataset=dataset,
        processing_class=processor,
        data_collator=collate_examples,
        compute_metrics=partial(compute_metrics, processor=processor),
    )

    initial_ap = trainer.evaluate()["eval_ap50"]
    trainer.train()
    final_ap = trainer.evaluate()["eval_ap50"]
    trainer.save_model()

    assert initial_ap < 0.2
    assert final_ap > 0.5
    assert AutoImageProcessor.from_pretrained(tmp_path / "run").to_dict() == processor.to_dict()
    assert AutoModelForObjectDetection.from_pretrained(tmp_path / "run").config.id2label == ID2LABEL


@pytest.mark.parametrize("model_type", ["detr", "nano"])
def test_recipe_batch_gives_the_results_of_a_complete_batch(model_type):
    if model_type == "nano":
        model, processor = create_tiny_nano()
        proposals = None
    else:
        model = create_tiny_model()
        processor = CascadeHqpImageProcessor(size={"shortest_edge": 40, "longest_edge": 88})
        proposals = [torch.tensor([[10.0, 20, 60, 120], [0, 0, 90, 50]]), torch.tensor([[50.0, 10, 150, 90]])]
    expected = model(**processor(IMAGES, OBJECTS, proposals))
    inputs = processor(IMAGES, [to_coco(objects) for objects in OBJECTS], proposals).to("cpu")

    outputs = model(inputs["pixel_values"], labels=inputs["labels"])

    assert not expected.query_mask.all()
    torch.testing.assert_close(outputs.loss, expected.loss)
    without_mask = SimpleNamespace(logits=outputs.logits, pred_boxes=outputs.pred_boxes)
    torch.testing.assert_close(
        processor.post_process_object_detection(without_mask, 0.0),
        processor.post_process_object_detection(expected, 0.0),
    )


def test_labels_equal_those_of_detrs_processor():
    annotations = [to_coco(objects, index) for index, objects in enumerate(OBJECTS)]
    size = {"max_height": 100, "max_width": 100}
    inputs = CascadeHqpImageProcessor(size=size, use_sam=False, zoom=2)(IMAGES, annotations)
    for image, annotation, labels in zip(IMAGES, annotations, inputs["labels"], strict=True):
        (expected,) = DetrImageProcessor(size=size)(image, annotations=annotation, return_tensors="pt")[
            "labels"
        ]
        assert labels.keys() == set(expected)
        for name in ("class_labels", "boxes", "iscrowd", "size", "orig_size", "image_id"):
            torch.testing.assert_close(labels[name], expected[name], check_dtype=False)


def test_rounding_stays_within_pad_size():
    sizes = {"size": {"max_height": 600, "max_width": 600}, "pad_size": {"height": 600, "width": 600}}
    processor = CascadeHqpImageProcessor(size_divisor=14, use_sam=False, **sizes)
    inputs = processor(IMAGES[0])
    assert inputs["pixel_values"].shape == (1, 3, 600, 600)
    assert inputs["pixel_mask"].sum() == 588 * 294  # 600 is nearest to 43 patches, which are 602 pixels.
    assert processor.with_settings(do_pad=False)(IMAGES[0])["pixel_values"].shape == (1, 3, 588, 294)
    with pytest.raises(InputError, match="pad_size has height 500"):
        processor.with_settings(pad_size={"height": 500, "width": 600})(IMAGES[0])


def test_nano_keeps_named_classes_and_starts_new_ones_as_their_mean(tmp_path):
    stored_weight = create_tiny_nano()[0].model.classifier.weight
    model = AutoModelForObjectDetection.from_pretrained(
        save_tiny_nano(tmp_path),
        id2label=dict(enumerate(["new", "blue", "red"])),
        ignore_mismatched_sizes=True,
    )
    expected = torch.stack([stored_weight.mean(0), stored_weight[1], stored_weight[0]])
    torch.testing.assert_close(model.model.classifier.weight, expected)


def test_rejects_label_dict_without_boxes():
    with pytest.raises(InputError, match=r"labels\[0\] must be a dict with `class_labels` and `boxes`"):
        create_tiny_model()(torch.zeros(1, 3, 32, 32), labels=[{"class_labels": torch.tensor([0])}])
