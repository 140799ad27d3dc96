"""What the training job requests from `train_detector`, and which scores it reports."""

from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from cascade_hqp.teach import training_job
from cascade_hqp.training.checkpoint import FusionSummary
from tests.support import tiny

create_fusion = partial(FusionSummary, score_weight=0.5, box_weight=0.5, score_threshold=0.3)


@pytest.mark.parametrize(
    ("initial_classes", "is_passed"), [(None, True), (["red"], True), (["red", "green"], False)]
)
def test_full_model_gets_unconfirmed_images_unless_it_retains_other_classes(initial_classes, is_passed):
    initial_model = initial_classes and str(
        tiny.save_tiny_checkpoint("initial", initial_classes, **tiny.BASE)
    )
    request = SimpleNamespace(
        kind="full",
        manifest=SimpleNamespace(names={1: "red", 2: "blue"}),
        unlabeled_paths=[Path("a.png")],
        initial_model=initial_model,
    )

    settings = training_job._create_settings(request)

    assert settings.init == initial_model
    assert list(settings.unlabelled) == ([Path("a.png")] if is_passed else [])


@pytest.mark.parametrize(
    ("fusion", "expected_ap50"),
    [
        (None, 0.2),
        (create_fusion(uses_sam=True, scores={"ap50": 0.4}, scores_without_sam={"ap50": 0.3}), 0.3),
        (create_fusion(uses_sam=False, scores={"ap50": 0.4}), 0.4),
    ],
)
def test_full_model_reports_the_score_of_the_exported_network(fusion, expected_ap50):
    summary = SimpleNamespace(scores={"ap50": 0.9}, scores_without_sam={"ap50": 0.2}, fusion=fusion)
    assert training_job._get_export_scores(summary, "full") == {"ap50": expected_ap50}
