"""The function runs in `annotate_task`, which validates it. Only the CVAT server is replaced."""

import io
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from cvat_sdk import auto_annotation
from PIL import Image

from cascade_hqp.serve import cvat
from tests.support.scenes import ColorDetector
from tests.support.serving import encode_rotated_scene, encode_scene

LABEL_IDS = {"blue": 30, "lime": 20, "red": 10}


@pytest.fixture
def annotate_task(monkeypatch):
    """Return a function that annotates two frames, and returns the shapes that the SDK uploads."""
    samples = []
    for index, content in enumerate([encode_scene("lime", "blue"), encode_rotated_scene("red")]):
        media = Mock(**{"load_image.return_value": Image.open(io.BytesIO(content))})
        samples.append(SimpleNamespace(frame_index=index, frame_name=str(index), media=media))
    labels = [
        SimpleNamespace(name=name, id=label_id, type="any", attributes=[], sublabels=[])
        for name, label_id in LABEL_IDS.items()
    ]
    dataset = SimpleNamespace(labels=labels, samples=samples, iter_samples=lambda: nullcontext(samples))
    monkeypatch.setattr(auto_annotation.driver, "TaskDataset", lambda *_, **__: dataset)

    def upload_shapes(function, **options):
        client = Mock()
        auto_annotation.annotate_task(client, 1, function, clear_existing=True, **options)
        return client.tasks.api.update_annotations.call_args.kwargs["labeled_data_request"].shapes

    return upload_shapes


@pytest.mark.usefixtures("color_detector")
def test_uploads_upright_rectangles_with_the_task_labels(annotate_task):
    shapes = annotate_task(cvat.create("any-model"))

    assert [(shape.frame, shape.label_id, shape.type.value, shape.points) for shape in shapes] == [
        (0, 20, "rectangle", [72, 8, 112, 48]),
        (1, 10, "rectangle", [16, 16, 56, 56]),
    ]
    assert [shape.score for shape in shapes] == pytest.approx([0.6, 0.9])


@pytest.mark.parametrize(("threshold", "expected_label_ids"), [(0, [20, 30, 10]), (0.7, [10])])
def test_conf_threshold_overrides_the_model_threshold(annotate_task, threshold, expected_label_ids):
    shapes = annotate_task(cvat.CvatFunction(ColorDetector()), conf_threshold=threshold)

    assert [shape.label_id for shape in shapes] == expected_label_ids


def test_repeated_class_names_share_a_label():
    function = cvat.CvatFunction(ColorDetector(["N/A", "lime", "N/A"]))

    assert [label.name for label in function.spec.labels] == ["N/A", "lime"]
