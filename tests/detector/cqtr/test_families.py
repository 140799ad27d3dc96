import copy

import pytest
import torch
from torchvision import ops
from transformers import DetrModel, YolosConfig, YolosForObjectDetection

from cascade_hqp.core.errors import InputError
from cascade_hqp.detector.base import Detector
from cascade_hqp.detector.cqtr.detector import CqtrDetector
from cascade_hqp.detector.cqtr.tracer import Tracer
from cascade_hqp.structures.views import View
from tests.support.tiny import create_noise_image
from tests.support.tiny_detrs import FAMILIES, create_tiny_detector

IMAGE = create_noise_image(90, 60)


@pytest.fixture(scope="module", params=FAMILIES)
def tracer(request):
    return CqtrDetector(*create_tiny_detector(request.param), dtype=torch.float32).tracer


def assert_ends_with(trajectories, outputs, softmax):
    scores = outputs.logits[0].softmax(-1)[:, :-1] if softmax else outputs.logits[0].sigmoid()
    boxes = ops.box_convert(outputs.pred_boxes[0].clamp(min=0), "cxcywh", "xyxy") * torch.tensor(
        IMAGE.size * 2
    )
    torch.testing.assert_close(trajectories.scores[-1], scores, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(trajectories.boxes_xyxy[-1], boxes, atol=1e-2, rtol=1e-3)


@torch.no_grad()
def test_last_layer_equals_model_output(tracer):
    trajectories = tracer.trace_native_view(IMAGE).trajectories

    outputs = tracer.detector.model(**tracer.detector.image_processor(images=IMAGE, return_tensors="pt"))
    assert_ends_with(trajectories, outputs, tracer.detector.model.config.model_type == "detr")
    assert len(trajectories.scores) == len(trajectories.boxes_xyxy) == 3
    assert (trajectories.scores.diff(dim=0).abs().amax((1, 2)) > 1e-6).all()
    assert (trajectories.boxes_xyxy.diff(dim=0).abs().amax((1, 2)) > 1e-4).all()


@torch.no_grad()
def test_second_input_size_is_applied_without_side_effects(tracer):
    native = tracer.trace_native_view(IMAGE).view
    width, height = tracer.input_constraints.scale_size(native.size, 1.5)

    first, second, repeated = (
        tracer.trace_view(IMAGE, view).trajectories
        for view in (native, View(native.window, (width, height)), native)
    )

    unpinned = copy.deepcopy(tracer.detector.model)
    unpinned.config.anchor_image_size = None
    inputs = tracer.detector.image_processor(
        images=IMAGE, size={"height": height, "width": width}, return_tensors="pt"
    )
    assert inputs["pixel_values"].shape[-1] == width > native.size[0]
    assert_ends_with(second, unpinned(**inputs), tracer.detector.model.config.model_type == "detr")
    assert not torch.equal(first.scores, second.scores)
    assert torch.equal(first.scores, repeated.scores)
    assert torch.equal(first.boxes_xyxy, repeated.boxes_xyxy)


def test_detection_leaves_model_unchanged(tracer):
    model = copy.deepcopy(tracer.detector.model).train()
    processor = tracer.detector.image_processor

    def capture_state():
        modules = [(module.training, len(module._forward_hooks)) for module in model.modules()]
        return modules, model.config.to_dict(), processor.to_dict()

    before = capture_state()
    options = {"rescale": True, "max_windows": 1, "min_demand": 1e-6}
    (detections,) = CqtrDetector(model, processor, **options)([IMAGE])

    assert capture_state() == before
    torch.testing.assert_close(model.state_dict(), tracer.detector.model.state_dict(), atol=0, rtol=0)
    (in_eval_mode,) = CqtrDetector(tracer.detector.model, processor, **options)([IMAGE])
    assert len(detections)
    torch.testing.assert_close(vars(detections), vars(in_eval_mode))


@pytest.mark.parametrize("family", ["detr-auxiliary", "conditional", "dab", "rf-detr"])
@torch.no_grad()
def test_earlier_layer_equals_truncated_decoder_output(family):
    tracer = Tracer(Detector(*create_tiny_detector(family)))
    tracer.detector.model.config.auxiliary_loss = False
    logits, boxes = tracer.run_model(tracer.detector.image_processor(images=IMAGE, return_tensors="pt"))

    decoder = tracer.detector.model.model.decoder
    decoder.layers = decoder.layers[:2]
    decoder.num_layers = 2
    outputs = tracer.detector.model(**tracer.detector.image_processor(images=IMAGE, return_tensors="pt"))
    torch.testing.assert_close(logits[1], outputs.logits[0], atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(boxes[1], outputs.pred_boxes[0], atol=1e-4, rtol=1e-3)


def test_unsupported_model_error_lists_supported_types():
    config = YolosConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=[32, 32])
    with pytest.raises(InputError, match=r"YolosForObjectDetection.*rt_detr"):
        CqtrDetector(YolosForObjectDetection(config), None)
    with pytest.raises(InputError, match="DetrModel"):
        CqtrDetector(DetrModel(create_tiny_detector("detr")[0].config), None)


def test_result_without_extra_views_equals_plain_detector(tracer):
    plain = tracer.detector

    (detections,) = CqtrDetector(plain, shrink=False, zoom=False)(IMAGE)

    torch.testing.assert_close(vars(detections), vars(plain(IMAGE)[0]), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "size_multiple"), [("deimv2-lite", 32), ("rf-detr-nano", 32), ("patch-14", 14)]
)
def test_smallest_views_satisfy_released_checkpoint_constraints(family, size_multiple):
    detector = CqtrDetector(*create_tiny_detector(family), view_scale=0.33, min_demand=1e-9, max_windows=1)

    _, *extras = detector.trace_image(IMAGE)

    assert extras
    assert {side % size_multiple for trace in extras for side in trace.view.size} == {0}
    assert all(trace.trajectories.scores.isfinite().all() for trace in extras)
