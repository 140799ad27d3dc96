"""The graph around the network restates the image processor. These tests compare the two."""

import numpy as np
import pytest
import torch
from onnxscript import FLOAT, UINT8, ir, script
from onnxscript import opset20 as op
from PIL import Image

from cascade_hqp.export import operators
from cascade_hqp.export.graph import build_detector_graph, create_view_size_script
from cascade_hqp.processing.image_processing import CascadeHqpImageProcessor as Processor
from tests.support.tiny import create_noise_image

onnxruntime = pytest.importorskip("onnxruntime")

KEEP_ASPECT_RATIO = {"keep_aspect_ratio": True, "size_divisor": 14}
_RANDOM = np.random.default_rng(0)
SIZES = [(1, 1), (1, 900), (9000, 2), (392, 392), (640, 480), (40000, 30000)]
SIZES += np.exp(_RANDOM.uniform(0, 9, (150, 2))).astype(int).tolist()
CLASS_COUNT = 5
LOGIT_PHASES, BOX_PHASES = (_RANDOM.uniform(1, 9, (300, n)).astype(np.float32) for n in (CLASS_COUNT, 4))


@script()
def generate_predictions(pixels: UINT8[1, None, None, 3]) -> tuple[FLOAT[300, CLASS_COUNT], FLOAT[300, 4]]:
    """A stub network: overlapping boxes of all sizes, seeded by the pixels."""
    seed = op.ReduceMean(op.Cast(pixels, to=FLOAT.dtype), keepdims=0)
    fractions = op.Abs(op.Sin(seed * BOX_PHASES) + op.Sin(seed * BOX_PHASES * 1.7)) / 2
    return 3 * op.Sin(seed * LOGIT_PHASES) * op.Sin(LOGIT_PHASES), op.Pow(fractions, [1.0, 1.0, 1.5, 1.5])


def to_array(value):
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == float else array


def create_runner(model):
    proto = ir.to_proto(model) if isinstance(model, ir.Model) else model.to_model_proto(ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    names = [x.name for x in session.get_inputs()]
    return lambda *values: session.run(None, dict(zip(names, map(to_array, values), strict=True)))


@pytest.mark.parametrize(
    "settings",
    [
        KEEP_ASPECT_RATIO,
        KEEP_ASPECT_RATIO | {"size": {"height": 300, "width": 555}},
        {"size": {"height": 64, "width": 100}},
        {"size": {"shortest_edge": 800, "longest_edge": 1333}},
        {"size": {"shortest_edge": 100}, "size_divisor": 8},
    ],
)
def test_view_sizes_match_processor(settings):
    processor = Processor(**settings)
    compute_view_size = create_runner(create_view_size_script(processor))
    for size in SIZES:
        (actual,) = compute_view_size(np.float32(size))
        expected = np.array(processor.create_view((0, 0, *size)).size)
        # A length exactly between two multiples, such as 100 for 8, rounds either way in the processor's float64.
        is_tie = (actual + expected) / 2 == settings.get("size", {}).get("shortest_edge")
        assert ((actual == expected) | is_tie).all(), size


@pytest.mark.parametrize("zoom", [1.3, 2.0, 5.7, 17.0])
def test_tiles_match_processor(zoom):
    processor, build_tiles = (
        Processor(zoom=zoom, **KEEP_ASPECT_RATIO),
        create_runner(operators.build_tile_pyramid),
    )
    for size in SIZES:
        (tiles,) = build_tiles(np.float32(size), np.float32(processor.create_view((0, 0, *size)).size), zoom)
        expected = [(*tile.window, tile.min_box_size) for tile in processor.get_tiles(tuple(size))]
        np.testing.assert_allclose(tiles, expected, rtol=1e-6, err_msg=str(size))


@pytest.mark.parametrize("size", [(1, 1), (5, 3), (56, 42), (56, 90), (90, 42), (700, 500), (3000, 2)])
def test_resize_matches_pillow(size):
    image = create_noise_image(*size)
    (pixels,) = create_runner(operators.resize_image)(image, [56.0, 42.0])
    expected = image.resize((56, 42), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(pixels[0].astype(int), np.asarray(expected), atol=1)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"overlapping_classes": [[0, 3]]},
        {"nms_threshold": 1.0, "nesting_penalty": 0.0},
        {"zoom": 4.5, "overlapping_classes": [], "nms_threshold": 0.3, "nesting_penalty": 1.0},
    ],
)
def test_detections_match_processor(settings):
    processor = Processor(size={"height": 56, "width": 56}, **KEEP_ASPECT_RATIO, **settings)
    network, resize_image = create_runner(generate_predictions), create_runner(operators.resize_image)
    detect = create_runner(
        build_detector_graph(
            ir.from_proto(generate_predictions.to_model_proto()), processor, CLASS_COUNT, min_score=0
        )
    )
    for size in [(3, 2), (40, 30), (300, 200), (20, 700)]:
        image, tiles = create_noise_image(*size), processor.get_tiles(size)
        views = [
            resize_image(image.crop(x.window), np.float32(processor.create_view(x.window).size))
            for x in tiles
        ]
        logits, boxes = (torch.tensor(np.stack(x)) for x in zip(*(network(*x) for x in views), strict=True))
        expected = processor.merge_candidates(
            processor.select_candidates({"logits": logits, "pred_boxes": boxes}, tiles)
        )

        boxes, scores, labels = map(torch.from_numpy, detect(image))

        torch.testing.assert_close(scores, expected.scores)
        rows = torch.cat([boxes, scores[:, None], labels[:, None]], 1)
        expected_rows = torch.cat(
            [expected.boxes_xyxy, expected.scores[:, None], expected.labels[:, None]], 1
        )
        assert torch.cdist(expected_rows, rows, p=torch.inf).amin(1).max() < 1e-3  # Equal scores may swap.
