import json
import subprocess
import sys
from pathlib import Path

import pytest

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.evaluation import compare_evaluations, evaluate_detector
from cascade_hqp.io.provenance import compute_image_digests, save_training_images
from tests.support.scenes import ColorDetector, run_cli, write_coco


def write_red_results(name, image_ids):
    results = [
        {"image_id": id_, "category_id": 7, "bbox": [16, 16, 40, 40], "score": 0.05} for id_ in image_ids
    ]
    Path(name).write_text(json.dumps(results))
    return name


def test_compares_on_shared_classes_and_unseen_images():
    dataset = load_detection_dataset(write_coco(Path("data")))
    trained = ColorDetector(["red", "lime", "other"])
    trained.name = "trained"
    Path("trained").mkdir()
    save_training_images(Path("trained"), compute_image_digests([Path("data/photo70.png")]))
    evaluations = {
        "a": evaluate_detector(ColorDetector(), dataset),
        "b": evaluate_detector(trained, dataset),
    }

    comparison = compare_evaluations(evaluations)

    assert (comparison.scores["images"], comparison.scores["classes"]) == (2, ["red"])
    assert comparison.scores["differences"] == {"b": {"ap": 0, "interval": None}}
    assert "Not compared, because a model lacks the class: blue." in comparison.notes


def test_rejects_models_without_shared_class():
    dataset = load_detection_dataset(write_coco(Path("data")))
    models = {"a": ColorDetector(["red", "x", "y"]), "b": ColorDetector(["x", "lime", "y"])}

    with pytest.raises(InputError, match="class that every model has"):
        compare_evaluations({name: evaluate_detector(model, dataset) for name, model in models.items()})


def test_cli_compares_model_with_results_file(color_detector):
    arguments = ["evaluate", "colours", write_red_results("red.json", [70, 80]), write_coco(Path("data"))]

    output = run_cli(*arguments, "--json", "scores.json").output

    # The results find one class of three. A resample without one of the two labelled images has two classes.
    difference = json.loads(Path("scores.json").read_text())["differences"]["red.json"]
    assert [difference["ap"], *difference["interval"]] == pytest.approx([-2 / 3, -2 / 3, -1 / 2])
    assert "red.json minus colours: -66.7 AP (95% interval -66.7 to -50.0)" in output
    assert run_cli(*arguments, "--html", "report.html").exit_code == 2


def test_saved_results_are_scored_without_pytorch():
    write_coco(Path("data"))
    first, second = write_red_results("a.json", [70]), write_red_results("b.json", [70, 80])
    commands = [
        ["evaluate", first, "data", "--html", "report.html", "--save-results", "saved.json"],
        ["evaluate", first, second, "data", "--json", "scores.json"],
        ["evaluate", "starter", "data", "--split", "missing"],
    ]
    script = f"""
import sys
from typer.testing import CliRunner
from cascade_hqp.cli import app
print([CliRunner().invoke(app, command).exit_code for command in {commands}], "torch" in sys.modules)
"""

    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[0, 0, 1] False"
