import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from torchvision import ops

from cascade_hqp.core.errors import InputError
from cascade_hqp.detector.base import Detector
from cascade_hqp.detector.cqtr.detector import CqtrDetector
from cascade_hqp.detector.cqtr.settings import CqtrSettings
from cascade_hqp.detector.cqtr.tracer import Tracer
from cascade_hqp.io.images import LoadedImage
from cascade_hqp.structures.detections import Proposals
from tests.support.scenes import ColorDetector
from tests.support.tiny import BASE, create_noise_image, save_tiny_checkpoint
from tests.support.tiny_detrs import create_tiny_detector

IMAGE = create_noise_image(90, 60)
NO_EXTRA_VIEWS = CqtrSettings(shrink=False, zoom=False)
DOT = [1501, 303, 1521, 323]


@pytest.fixture(scope="module")
def detr():
    return create_tiny_detector("detr")


@pytest.fixture(scope="module")
def hqp_detector(tmp_path_factory):
    return Detector.from_pretrained(save_tiny_checkpoint(tmp_path_factory.mktemp("cqtr") / "model"), "cpu")


class DotTracer(Tracer):
    """Detects white dots in the resized view, with a score that grows with their pixel area."""

    def run_model(self, inputs):
        red = inputs["pixel_values"][0, 0]
        spots = ndimage.find_objects(ndimage.label(red.numpy() > -0.4)[0])
        size = tuple(red.shape[::-1])
        corners = torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in spots] + [[0, 0, 1, 1.0]])
        logits = torch.full((len(corners), 4), -20.0)
        logits[:, 3] = 0
        logits[:-1, 0] = (ops.box_area(corners[:-1]) / 64).log()
        return logits[None], ops.box_convert(corners / torch.tensor(size * 2), "xyxy", "cxcywh")[None]


def create_dot_detector(detr, **changes):
    processor = type(detr[1])(size={"height": 320, "width": 640})
    detector = CqtrDetector(detr[0], processor, **changes)
    detector.tracer = DotTracer(detector.detector)
    return detector


def create_dot_image():
    image = Image.new("RGB", (2000, 1000))
    image.paste("white", DOT)
    return image


def test_zoom_refines_small_box_and_raises_score(detr):
    (frozen,) = create_dot_detector(detr, settings=NO_EXTRA_VIEWS)([create_dot_image()])
    (zoomed,) = create_dot_detector(detr)([create_dot_image()])

    assert frozen.scores[0] < 0.5 < 0.7 < zoomed.scores[0]
    assert zoomed.scores[1] < 1e-3
    assert zoomed.boxes_xyxy[0].tolist() == pytest.approx(DOT, abs=1)


def test_downscaled_image_gets_boxes_in_original_pixels(detr):
    (detections,) = create_dot_detector(detr)(LoadedImage(create_dot_image(), 4000, 2000))
    assert detections.boxes_xyxy[0].tolist() == pytest.approx([2 * edge for edge in DOT], abs=2)


@pytest.mark.parametrize(
    ("changes", "views"),
    [
        ({}, [(2000, 480, True), (500, 480, True)]),
        ({"zoom": False}, [(2000, 480, True)]),
        ({"shrink": False, "mirror": False}, [(500, 480, False)]),
        ({"settings": CqtrSettings.paper()}, [(2000, 1280, False)]),
        ({"settings": CqtrSettings.paper(rescale=False)}, []),
    ],
)
def test_settings_select_views(detr, changes, views):
    traces = create_dot_detector(detr, **changes).trace_image(create_dot_image())
    assert [(view.window_size[0], view.size[0], view.horizontal_flip) for view, *_ in traces] == [
        (2000, 640, False),
        *views,
    ]


def test_paper_settings_drop_native_boxes_only_when_downscaled(detr):
    for threshold, expected in [(0.5, False), (0.1, True)]:
        detector = create_dot_detector(detr, settings=CqtrSettings.paper(keep_native_above=threshold))
        (detections,) = detector(create_dot_image())
        # Each view adds one empty query, one input pixel wide: 2000 / 640 in the native view.
        assert (
            any(width == pytest.approx(3.125) for width in detections.boxes_xyxy[:, 2].tolist()) == expected
        )


@pytest.mark.parametrize(
    ("name", "is_flipped"), [("turn_left", False), ("KeepRight", False), ("7", False), ("bright light", True)]
)
def test_flip_sensitive_class_names_disable_flip(detr, monkeypatch, name, is_flipped):
    monkeypatch.setitem(detr[0].config.id2label, 1, name)
    assert CqtrDetector(*detr).trace_image(IMAGE)[1][0].horizontal_flip == is_flipped


def test_exposes_wrapped_detector_attributes(hqp_detector):
    detector = CqtrDetector.from_pretrained(hqp_detector.name, "cpu")

    (detections,) = detector.predict(IMAGE, threshold=0)

    assert (detector.name, detector.class_names) == (hqp_detector.name, hqp_detector.class_names)
    assert detector.proposal_settings == hqp_detector.proposal_settings
    torch.testing.assert_close(vars(detections.detections), vars(CqtrDetector(hqp_detector)(IMAGE)[0]))


def test_hqp_model_keeps_containment_penalty_without_extra_views(hqp_detector):
    nested = [
        Proposals(torch.tensor([[10.0, 10, 80, 50], [20, 20, 40, 40], [22, 22, 30, 30]]), torch.ones(3))
    ]

    exact = Detector(hqp_detector.model, hqp_detector.image_processor, dtype=torch.float32)

    (detections,) = CqtrDetector(exact, settings=NO_EXTRA_VIEWS)(IMAGE, nested)

    torch.testing.assert_close(vars(detections), vars(exact(IMAGE, nested)[0]), atol=1e-4, rtol=0)


def test_unsupported_detector_error_suggests_tiling():
    with pytest.raises(InputError, match=r"ColorDetector.*Tiling works"):
        CqtrDetector(ColorDetector())


@pytest.mark.parametrize("size", [(1, 1), (8, 800), (300, 3), (3000, 1)])
def test_extreme_image_sizes_give_finite_clipped_boxes(detr, hqp_detector, size):
    for model, processor in (detr, (hqp_detector.model, hqp_detector.image_processor)):
        (detections,) = CqtrDetector(model, processor, rescale=True)(Image.new("L", size, 128))
        assert detections.scores.isfinite().all()
        assert ((detections.boxes_xyxy >= 0) & (detections.boxes_xyxy <= torch.tensor(size * 2))).all()


def test_exif_rotated_file_gives_upright_result(detr):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    IMAGE.transpose(Image.Transpose.ROTATE_90).save(file, "png", exif=exif)

    rotated, upright = CqtrDetector(*detr)([file.getvalue(), np.asarray(IMAGE)])
    torch.testing.assert_close(vars(rotated), vars(upright))


@pytest.fixture
def untrained(tmp_path, monkeypatch):
    """A detector that returns its proposals unmoved, and the sizes of the images that SAM was shown."""
    plain = Detector.from_pretrained(save_tiny_checkpoint(tmp_path / "model", trained=False), "cpu")
    sam_image_sizes = []

    def generate_proposals(images):
        sam_image_sizes.extend((image.width, image.height) for image in images)
        return [Proposals(torch.tensor([[1.0, 2, 5, 6]]), torch.ones(1))]

    monkeypatch.setattr(plain, "generate_proposals", generate_proposals)
    return plain, sam_image_sizes


def mock_query_scores(detector, score):
    """Make every query of `detector` score `score` for its first class, and nothing for the others."""
    run = detector.tracer.run_model

    def run_model_with_score(inputs):
        logits, boxes = run(inputs)
        logits[:] = -20
        logits[..., 0] = torch.tensor(score).logit()
        return logits, boxes

    detector.tracer.run_model = run_model_with_score
    return detector


def test_flipped_window_gets_own_and_contained_proposals(untrained):
    plain, sam_image_sizes = untrained
    boxes = torch.tensor([[70.0, 10, 74, 14], [2, 40, 40, 58]])

    traces = mock_query_scores(CqtrDetector(plain), 0.5).trace_image(IMAGE, Proposals(boxes, torch.ones(2)))

    _, top, right, _ = traces[2].view.window
    in_window = torch.tensor([[right - 5.0, top + 2, right - 1, top + 6], [70, 10, 74, 14]])
    detections = [trace.trajectories.boxes_xyxy[-1] for trace in traces]
    torch.testing.assert_close(detections, [boxes, boxes, in_window], atol=0.01, rtol=0)
    assert sam_image_sizes == [traces[2].view.window_size]


@pytest.mark.parametrize(("score", "windows"), [(0.04, 0), (0.3, 1)])
def test_low_score_fragments_select_no_window(untrained, score, windows):
    corners = torch.cartesian_prod(torch.arange(5.0, 25, 3), torch.arange(5.0, 20, 3))
    fragments = Proposals(torch.cat([corners, corners + 2], dim=1), torch.ones(len(corners)))

    traces = mock_query_scores(CqtrDetector(untrained[0], shrink=False), score).trace_image(IMAGE, fragments)

    assert len(traces) - 1 == windows


def test_hqp_near_duplicates_across_views_are_suppressed(untrained):
    detector = mock_query_scores(CqtrDetector(untrained[0], zoom=False), 0.9)
    native, shrunken = detector.trace_image(
        IMAGE, Proposals(torch.tensor([[10.0, 10, 50, 50]]), torch.ones(1))
    )
    moved = shrunken.detections.boxes_xyxy + torch.tensor([10, 0, 10, 0])  # IoU 0.6: too little to be fused.

    detections = detector.merge_traces(
        [native, shrunken._replace(detections=shrunken.detections.with_boxes(moved))]
    )

    assert int((detections.scores > 0.01).sum()) == 1


def test_tiling_checkpoint_keeps_tiles_and_scale(tmp_path):
    plain = Detector.from_pretrained(save_tiny_checkpoint(tmp_path / "model", **BASE), "cpu", use_sam=False)
    plain.image_processor = plain.image_processor.with_settings(zoom=3)
    image = create_noise_image(600, 600)

    (detections,) = CqtrDetector(plain, settings=NO_EXTRA_VIEWS)(image)
    _, window = CqtrDetector(plain, min_demand=1e-9, max_windows=1).trace_image(image)

    torch.testing.assert_close(vars(detections), vars(plain(image)[0]))
    assert window.view.magnification == pytest.approx(64 / 200, rel=0.02)


def test_saved_calibration_routes_another_detector(detr, tmp_path):
    first, second = CqtrDetector(*detr), CqtrDetector(*detr)
    calibration = first.calibrate(create_noise_image(90, 60, seed) for seed in range(2))
    first.save_calibration(tmp_path / "calibration.json")
    assert second.load_calibration(tmp_path / "calibration.json") == calibration

    scores = {}
    for route in ("trajectory", "conflict"):
        text = (tmp_path / "calibration.json").read_text().replace(f'"{calibration.route}"', f'"{route}"')
        (tmp_path / "edited.json").write_text(text)
        second.load_calibration(tmp_path / "edited.json")
        scores[route] = second(IMAGE)[0].scores
        assert torch.equal(scores[route], CqtrDetector(*detr, correction=route)(IMAGE)[0].scores)
    assert not torch.equal(*scores.values())


def test_rejects_invalid_calibration_usage(detr, hqp_detector, tmp_path):
    detector, path = CqtrDetector(*detr), tmp_path / "calibration.json"
    with pytest.raises(InputError, match="no calibration"):
        detector.save_calibration(path)
    with pytest.raises(InputError, match="at least one"):
        detector.calibrate([])
    detector.calibrate([IMAGE])
    detector.save_calibration(path)
    with pytest.raises(InputError, match="already exists"):
        detector.save_calibration(path)
    with pytest.raises(InputError, match="made for a detr model"):
        CqtrDetector(hqp_detector.model, hqp_detector.image_processor).load_calibration(path)
    for text in ("", "[]", "{}", '{"route": "both"}'):
        path.write_text(text)
        with pytest.raises(InputError, match=r"calibration\.json: cannot read"):
            detector.load_calibration(path)


def test_plot_has_subplot_per_layer_and_ends_on_model_boxes(detr):
    figure = CqtrDetector(*detr).draw_trajectories(IMAGE, max_side=1)

    *panels, _ = figure.axes
    assert [len(panel.lines[0].get_xdata()) for panel in panels] == [1, 2, 3]
    drawn = sorted(box.get_x() for box in panels[-1].patches)
    assert drawn == pytest.approx(sorted(Detector(*detr)(IMAGE)[0].boxes_xyxy[:, 0].tolist()), abs=1e-3)


def create_crowded_image():
    image = Image.new("RGB", (2000, 1000))
    for left in range(40, 2000, 200):
        for top in range(40, 1000, 250):
            image.paste("white", (left, top, left + 40, top + 40))
    return image


def test_crowded_image_gets_smaller_windows_and_no_duplicates(detr):
    detector = create_dot_detector(detr)
    traces = detector.trace_image(create_crowded_image())

    assert all(view.window_size[0] < 1000 and view.size[0] <= 384 for view, *_ in traces[1:])
    assert len(traces) - 1 > CqtrSettings().max_windows
    detections = detector.merge_traces(traces)
    corners = detections.boxes_xyxy[detections.scores > 0.5, :2].div(10).round().mul(10).tolist()
    assert sorted(corners) == [[left, top] for left in range(40, 2000, 200) for top in range(40, 1000, 250)]
