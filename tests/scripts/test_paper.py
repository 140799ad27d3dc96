"""`python -m scripts.paper`, on tiny models."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from datasets import ClassLabel
from PIL import Image
from transformers import AutoModel

import cascade_hqp as hqp
from cascade_hqp.model.presets import PRESETS, check_settings
from cascade_hqp.proposals.settings import get_preset_settings
from scripts.paper.class_figures import COCO_CLASS_AP, VOC_OBJECT_COUNTS
from scripts.paper.cli import main
from scripts.paper.data import add_box_noise
from scripts.paper.report import format_results
from scripts.paper.settings import BACKBONES, PAPER_SETTINGS, SMALL_SETTINGS
from scripts.paper.sources import FLUX_COCO, FLUX_VOC
from scripts.paper.tables import TABLES
from tests.support.tiny import SIZES, create_rectangle_dataset, create_tiny_resnet_config, create_tiny_sam


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paper")
    splits = {"train": create_rectangle_dataset([1, 2]), "test": create_rectangle_dataset([2, 2], seed=1)}
    hqp.save_detection_dataset(splits, directory / "data", to="parquet")
    AutoModel.from_config(create_tiny_resnet_config()).save_pretrained(directory / "backbone")
    create_tiny_sam(384).save_pretrained(directory / "sam")
    return directory


@pytest.fixture
def run_table(directory, capsys, monkeypatch):
    # A full garbage collection and a plot each cost more than a tiny model's training.
    monkeypatch.setattr("scripts.paper.runner.release_memory", lambda: None)
    monkeypatch.setattr("cascade_hqp.training.checkpoint._plot_curves", lambda *_: None, raising=False)

    def run_table(*arguments):
        options = {
            "voc2007": "data",
            "train": "data",
            "out": "out",
            "backbone": "backbone",
            "sam-model": "sam",
        }
        model = json.dumps(SIZES | {"encoder_layers": 1, "num_queries": 4})
        paths = [f"--{name}={directory / path}" for name, path in options.items()]
        main([*paths, f"--model={model}", "--proposals=fast", "--epochs=1", "--image-size=32", *arguments])
        return capsys.readouterr().out

    return run_table


def parse_rows(output):
    lines = [line.strip("|").split("|") for line in output.splitlines() if line.startswith("|")]
    return {name.strip(): [cell.strip() for cell in cells] for name, *cells in lines}


def find_run_directories(output):
    return [Path(line.removeprefix("- Run: ")) for line in output.splitlines() if line.startswith("- Run: ")]


def test_table_shows_paper_figures_beside_measured_ones(run_table):
    output = run_table("4")
    rows = parse_rows(output)
    baseline, full_model = find_run_directories(output)
    for name, paper_figure, path in (
        ("DAB-DETR", "44.85", baseline / "test.json"),
        ("Cascade HQP-DETR", "61.01", full_model / "test.json"),
        ("+ SAM refinement", "61.04", full_model / "refined.json"),
    ):
        assert rows[name][:2] == [paper_figure, f"{100 * json.loads(path.read_text())['voc07_map50']:.2f}"]
    assert rows["DINO"] == ["54.55", "not run", "36.80", "not run", "38.81", "not run"]
    assert "Not the paper's settings" in output
    assert "data in place of FluxVOC" in output
    config = hqp.CascadeHqpConfig.from_pretrained(baseline / "checkpoint")
    assert (config.anchors, config.denoising, config.class_loss_weight) == ("learned", "none", 6)


def test_tables_share_finished_runs_unless_settings_differ(run_table, monkeypatch):
    arguments = ("6", "--rows", "cascade")
    output = run_table(*arguments)

    def reject_training(*_):
        raise RuntimeError("train_detector was called")

    monkeypatch.setattr(hqp, "train_detector", reject_training)
    assert run_table(*arguments) == output
    for other_table in (("1", "--rows", "cascade denoising, clean"), ("8", "--rows", "threshold 0.3")):
        assert find_run_directories(run_table(*other_table)) == find_run_directories(output)
    for changed in (("--epochs=2", *arguments), ("--limit=1", *arguments), ("1", "--rows", "20%")):
        with pytest.raises(RuntimeError, match="train_detector was called"):
            run_table(*changed)


def test_convergence_is_plotted(run_table, directory):
    output = run_table("fig6", "--rows", "cascade")
    assert parse_rows(output)["Cascade HQP-DETR, first epoch"][0] == "41.76"
    assert Image.open(directory / "out" / "fig6.png").size == (768, 456)


def test_proposal_table_prompts_sam_with_each_grid(run_table, monkeypatch):
    (trained,) = find_run_directories(run_table("6", "--rows", "cascade"))
    monkeypatch.setattr(
        hqp, "train_detector", lambda _, path, __: shutil.copytree(trained / "checkpoint", path)
    )
    point_counts = set()

    def add_known_proposals(dataset, proposer):
        if "proposals" in dataset.column_names:
            return dataset
        point_counts.add(proposer.settings.scales[0].points)
        is_train = len(dataset[0]["objects"]["category"]) == 1
        return create_rectangle_dataset([1, 2]) if is_train else create_rectangle_dataset([2, 2], seed=1)

    monkeypatch.setattr(hqp, "add_proposals", add_known_proposals)
    cells = parse_rows(run_table("7", "--max-proposals=1", "--rows", "32"))["SAM(32)"]
    assert point_counts == {32 * 32}
    assert cells[1:8:2] == [
        "0.50",
        "0.50",
        "0.50",
        "1.0",
    ]  # One proposal covers one of an image's two objects.


def test_learning_check_starts_from_initial_weights(run_table):
    rows = parse_rows(run_table("learning", "--learning-rate=0"))
    assert rows["Training images, before"] == rows["Training images, after"]
    assert rows["Unseen images, before"] == rows["Unseen images, after"] != rows["Training images, after"]


def test_generation_uses_recipe_once(tmp_path, monkeypatch, capsys):
    recipes = []

    def generate_dataset(recipe, output_directory):
        recipes.append(recipe)
        dataset = create_rectangle_dataset([3, 4])
        features = dataset.features.copy()
        features["objects"]["category"].feature = ClassLabel(names=["cat", "dog"])
        hqp.save_detection_dataset({"train": dataset.cast(features)}, output_directory, to="parquet")

    monkeypatch.setattr(hqp, "generate_dataset", generate_dataset)
    for _ in range(2):
        main(["2", f"--out={tmp_path}"])
    output = capsys.readouterr().out
    rows = parse_rows(output)
    assert [(recipe.count, recipe.verifier) for recipe in recipes] == [(10_000, None)]
    assert int(rows["cat"][1]) + int(rows["dog"][1]) == 7
    assert rows["person"] == ["10914", "-", "10320", "607"]
    assert "not the authors' dataset" in output


def test_missing_voc_is_reported_before_generation(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(hqp, "generate_dataset", lambda *_: pytest.fail("generate_dataset was called"))
    with pytest.raises(SystemExit):
        main(["4", f"--out={tmp_path}", f"--voc2007={tmp_path / 'missing'}"])
    assert "VOCtest_06-Nov-2007.tar" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["4", "--rows", "DINO"], "matches no row that can run"),
        (["4", "--model=[1]"], "expected a JSON object"),
        (["4", "--epochs=0"], "expected a positive integer"),
        (["9", "--small"], "Name a dataset with --train"),
    ],
)
def test_invalid_options_are_rejected(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err


def test_dry_run_lists_costs_without_importing_torch(tmp_path):
    code = "import sys; from scripts.paper.cli import main; main(); assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", code, "4", "--dry-run", f"--out={tmp_path}"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
    hours = [cells[0] for cells in list(parse_rows(output).values())[2:]]
    # Generation is 10,000 x 2 s, and SAM 10,000 and 4,952 x 0.8144 s. The runs are 30 and 12 x 10,000 x 0.05 s,
    # plus 16,952 x 0.03 s of scoring. Refinement is 4,952 x 0.23 s.
    assert hours == ["5.6", "2.3", "1.1", "4.3", "1.8", "0.3"]
    assert output.count("Gated") == 2
    for expected in ("and 15 GPU-hours", "VOCtest_06-Nov-2007.tar", "sam-vit-huge", "not measured"):
        assert expected in output
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", TABLES)
def test_every_table_is_valid(name, capsys):
    table = TABLES[name]
    assert len({row.name for row in table.rows}) == len(table.rows)
    for row in table.rows:
        assert len(row.paper_figures) == len(table.columns)
        if row.run is not None and row.class_name is None:
            check_settings(row.run.model)
    main([name, "--dry-run"])
    assert ("The settings are the paper's" in capsys.readouterr().out) == (name != "learning")


def test_repeated_constants_match_package():
    assert {name: PRESETS[name].backbone for name in BACKBONES} == BACKBONES
    for settings in (PAPER_SETTINGS, SMALL_SETTINGS):
        assert settings.sam_name == get_preset_settings(settings.proposals).model
    for source, figures in ((FLUX_VOC, VOC_OBJECT_COUNTS), (FLUX_COCO, COCO_CLASS_AP)):
        recipe = hqp.read_recipe(source.recipe)
        assert (recipe.count, set(recipe.classes)) == (source.image_count, set(figures))


def test_seeds_are_averaged():
    scores = {"Threshold 0.1": [{"voc07_map50": 0.25}, {"voc07_map50": 0.5}]}
    assert parse_rows(format_results(TABLES["8"], scores))["Threshold 0.1"] == [
        "60.25",
        "37.50 (25.00, 50.00)",
    ]


def test_label_noise_has_requested_deviation():
    clean = create_rectangle_dataset([4] * 100)
    noisy = add_box_noise(clean, percent=10, seed=0)
    before, after = (np.array([row["bbox"] for row in x["objects"]]).reshape(-1, 4) for x in (clean, noisy))
    assert (after - before)[:, :2].std(0) == pytest.approx([2.8, 2.4], rel=0.15)  # Boxes are 28 x 24.
