import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cascade_hqp.core.errors import InputError
from cascade_hqp.detector.cqtr.crowded_images import is_crowded, select_detail_windows
from cascade_hqp.detector.cqtr.fusion import fuse_boxes, merge_with_nms
from cascade_hqp.detector.cqtr.reliability import compute_conflict, reweight_by_evidence, suppress_conflicts
from cascade_hqp.detector.cqtr.routing import CqtrCalibration
from cascade_hqp.detector.cqtr.scaling import (
    InputConstraints,
    compute_zoom_window_size,
    create_counterfactual_view,
)
from cascade_hqp.detector.cqtr.settings import CqtrSettings
from cascade_hqp.detector.cqtr.trajectories import Trajectories, ViewCandidates, ViewTrace
from cascade_hqp.detector.cqtr.zoom import compute_query_priorities, select_zoom_windows
from cascade_hqp.structures.detections import Detections
from cascade_hqp.structures.views import View

SIZE = (4000, 1000)
FULL_VIEW = View((0, 0, *SIZE), SIZE)
MERGES = [
    lambda view_detections: merge_with_nms(view_detections, SIZE, iou_threshold=0.6),
    lambda view_detections: fuse_boxes(view_detections, SIZE, iou_threshold=0.6, power=1),
]


def create_detections(*rows):
    """Each row is `x0, y0, x1, y1, score, label`."""
    table = torch.tensor(rows).reshape(-1, 6)
    return Detections(table[:, :4].float(), table[:, 4].float(), table[:, 5].long())


def test_evidence_matches_hand_calculation():
    boxes = torch.tensor([[0, 0, 10, 10], [0, 0, 10, 5], [0, 0, 10, 5], [0, 0, 10, 4.0]])[:, None]
    scores = torch.tensor([[0.1, 0.8], [0.5, 0.2], [0.6, 0.1], [0.4, 0.1]])[:, None]
    trajectories = Trajectories(boxes, scores)

    assert trajectories.compute_convergence().item() == pytest.approx((0.5 + 1 + 0.8) / 3)
    assert trajectories.compute_persistence()[0].tolist() == pytest.approx([0.5, 0.125])
    assert trajectories.compute_evidence()[0, 0].item() == pytest.approx((2.3 / 3 * 0.5) ** 0.5)
    assert Trajectories(boxes[:1], scores[:1]).compute_evidence()[0, 1] == 1


def test_evidence_scales_odds_relative_to_median():
    candidates = ViewCandidates(
        create_detections(*[(0, 0, 1, 1, 0.5, 0)] * 3), torch.tensor([0.25, 0.5, 1]), 0.5
    )
    assert reweight_by_evidence(candidates, strength=1).scores.tolist() == pytest.approx(
        [1 / 3, 1 / 2, 2 / 3]
    )


def test_conflict_needs_other_class_and_respects_floor():
    native = create_detections((0, 0, 10, 10, 0.8, 0))
    extra = create_detections(
        (0, 0, 10, 5, 1, 1), (0, 0, 10, 10, 1, 1), (0, 0, 10, 10, 1, 0), (20, 20, 30, 30, 1, 1)
    )

    assert suppress_conflicts(extra, native, strength=1, floor=0.3).scores.tolist() == pytest.approx(
        [0.6, 0.3, 1, 1]
    )
    two_classes = create_detections((0, 0, 10, 10, 0.8, 0), (0, 0, 10, 10, 0.3, 1))
    assert compute_conflict(two_classes, two_classes).tolist() == pytest.approx([0, 0.5])


@pytest.mark.parametrize(
    ("evidence", "label", "route", "expected_statistics"),
    [
        ([0.5, 1], 0, "trajectory", (0.25, 0)),
        ([1.0, 1], 0, "conflict", (0, 0)),
        ([0.5, 1], 1, "conflict", (0.25, 0.9)),
    ],
)
def test_routing_follows_evidence_spread_and_conflict(evidence, label, route, expected_statistics):
    extra = ViewCandidates(create_detections(*[(0, 0, 9, 9, 0.7, label)] * 2), torch.tensor(evidence), 1.0)
    calibration = CqtrCalibration.from_views([(extra, create_detections((0, 0, 9, 9, 0.9, 0)))], "detr")

    assert calibration.route == route
    assert (calibration.evidence_spread, calibration.mean_conflict) == pytest.approx(expected_statistics)


@pytest.mark.parametrize(("image_size", "expected"), [(320, 896), (1024, 1024), (5000, 1280)])
def test_counterfactual_scale_follows_downscaling(image_size, expected):
    native = View((0, 0, image_size, image_size), (640, 640))
    assert create_counterfactual_view(native, CqtrSettings(), InputConstraints()).size == (expected, expected)


def test_counterfactual_view_respects_max_pixels():
    native = View((0, 0, 5000, 5000), (640, 640))
    assert create_counterfactual_view(native, CqtrSettings(max_pixels=1020**2), InputConstraints()).size == (
        992,
        992,
    )
    assert create_counterfactual_view(native, CqtrSettings(max_pixels=600**2), InputConstraints()) is None


@pytest.mark.parametrize(("image_size", "expected"), [(680, 300), (1280, 480), (6400, 1600)])
def test_zoom_restores_image_resolution_within_limits(image_size, expected):
    native = View((0, 0, image_size, image_size), (640, 640))
    assert compute_zoom_window_size(native, (480, 480), CqtrSettings()) == (expected, expected)


def test_windows_cover_only_small_uncertain_queries():
    uncertain = [900, 50, 930, 80]
    certain = [50, 50, 80, 80]
    large = [0, 400, 600, 990]
    empty = [900, 900, 930, 930]
    boxes = torch.tensor([uncertain, certain, large, empty]).float().expand(2, -1, -1)
    scores = torch.tensor([0.5, 0.99, 0.5, 0.01]).expand(2, -1)[..., None]
    priorities = compute_query_priorities(Trajectories(boxes, scores), View((0, 0, 1000, 1000), (500, 500)))

    (window,) = select_zoom_windows(
        boxes[-1], priorities, (1000, 1000), (300, 300), limit=5, min_priority=0.15
    )

    assert window[0] < 900 < 930 < window[2] == window[0] + 300
    assert window[1] < 50 < 80 < window[3] == window[1] + 300


@pytest.mark.parametrize("merge", MERGES)
def test_duplicates_at_large_coordinates_are_merged(merge):
    duplicates = [create_detections((3500, 100, 3540, 140, score, 79)) for score in (0.9, 0.8)]
    assert merge([(FULL_VIEW, duplicate) for duplicate in duplicates]).boxes_xyxy.round().tolist() == [
        [3500, 100, 3540, 140]
    ]


@pytest.mark.parametrize("merge", MERGES)
def test_small_box_inside_large_box_is_kept(merge):
    view_detections = [
        (FULL_VIEW, create_detections((0, 0, 200, 200, 0.9, 0))),
        (FULL_VIEW, create_detections((50, 50, 60, 60, 0.8, 0))),
    ]
    assert merge(view_detections).boxes_xyxy.tolist() == [[0, 0, 200, 200], [50, 50, 60, 60]]


def test_fusion_averages_matches_and_downweights_unmatched_box():
    first = create_detections((100, 0, 200, 100, 0.9, 0), (500, 0, 600, 100, 0.8, 0))
    fused = fuse_boxes(
        [(FULL_VIEW, first), (FULL_VIEW, create_detections((112, 0, 212, 100, 0.3, 0)))],
        SIZE,
        iou_threshold=0.6,
        power=1,
    )

    torch.testing.assert_close(
        vars(fused), vars(create_detections((103, 0, 203, 100, 0.6, 0), (500, 0, 600, 100, 0.4, 0)))
    )


def test_window_has_no_weight_on_outside_or_truncated_boxes():
    window = View((0, 0, 500, 500), (1000, 1000))
    native = create_detections((450, 100, 520, 150, 0.8, 0), (900, 100, 950, 150, 0.7, 0))
    fused = fuse_boxes(
        [(FULL_VIEW, native), (window, create_detections((450, 100, 500, 150, 1, 0)))],
        SIZE,
        iou_threshold=0.6,
        power=2,
    )

    torch.testing.assert_close(vars(fused), vars(native))


ROWS = st.tuples(*[st.integers(0, 60)] * 4, st.floats(0, 1, width=32), st.integers(0, 2)).map(
    lambda row: (row[0], row[1], row[0] + row[2], row[1] + row[3], *row[4:])
)


@given(st.lists(ROWS, max_size=8), st.lists(ROWS, max_size=8))
def test_fused_boxes_stay_within_input_bounds(first, second):
    window = View((10, 10, 100, 100), (200, 200), horizontal_flip=True)
    fused = fuse_boxes(
        [(FULL_VIEW, create_detections(*first)), (window, create_detections(*second))],
        SIZE,
        iou_threshold=0.6,
        power=2,
    )

    rows = first + second
    assert len(fused) <= len(rows)
    assert fused.scores.tolist() == sorted(fused.scores.tolist(), reverse=True)
    for box, score, label in zip(fused.boxes_xyxy, fused.scores, fused.labels, strict=True):
        sources = torch.tensor([row[:5] for row in rows if row[5] == label])
        assert 0 <= score <= sources[:, 4].max() + 1e-5
        assert ((box >= sources[:, :4].amin(0) - 1e-3) & (box <= sources[:, :4].amax(0) + 1e-3)).all()


@pytest.mark.parametrize(
    "invalid_settings",
    [{"correction": "both"}, {"merge_iou": 60}, {"view_scale": float("nan")}, {"min_zoom": 4}],
)
def test_invalid_setting_error_names_setting(invalid_settings):
    with pytest.raises(InputError, match=next(iter(invalid_settings))):
        CqtrSettings(**invalid_settings)


def test_detail_window_covers_truncated_object():
    truncated, contained = [400, 100, 600, 300], [100, 100, 200, 200]
    trajectories = Trajectories(torch.tensor([[truncated, contained]]).float(), torch.full((1, 2, 1), 0.9))
    traces = [
        ViewTrace(view, trajectories, create_detections())
        for view in (FULL_VIEW, View((0, 0, 500, 500), (480, 480)))
    ]

    assert select_detail_windows(traces, (200, 200), limit=3, min_priority=0.15) == [(350, 50, 650, 350)]


@pytest.mark.parametrize(
    ("confident_count", "size", "expected"), [(30, 500, True), (20, 500, False), (30, 1000, False)]
)
def test_crowded_needs_downscaling_and_high_occupancy(confident_count, size, expected):
    scores = (torch.arange(100) < confident_count).float().view(1, -1, 1)
    native = ViewTrace(
        View((0, 0, 1000, 1000), (size, size)),
        Trajectories(torch.zeros(1, 100, 4), scores),
        create_detections(),
    )
    assert is_crowded(native) == expected
