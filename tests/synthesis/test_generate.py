import io
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import load_dataset
from PIL import Image

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.detector.open_vocabulary.detector import OpenVocabularyDetector
from cascade_hqp.io.cards import format_credits_table
from cascade_hqp.synthesis import generate
from cascade_hqp.synthesis.diffusion import ImageGenerator
from cascade_hqp.synthesis.generate import generate_dataset
from cascade_hqp.synthesis.prompts import PromptGenerator, mentions_all_phrases
from cascade_hqp.synthesis.recipe import Recipe
from tests.support.mock_hub import MockRepository, serve_mock_hub
from tests.support.tiny_checkpoints import save_tiny_flux

CPU = torch.device("cpu")
CLASSES = {"cat": "cat", "dog": "dog", "hot dog": "hot dog", "tvmonitor": "television", "bird": "bird"}


@pytest.fixture
def recipe(flux, dino):
    sizes = {"count": 4, "width": 34, "height": 24, "steps": 1, "threshold": 0.0}
    return Recipe(CLASSES, language_model=None, image_model=flux, annotator=dino, **sizes)


def test_cli_generates_dataset_from_recipe(llama, flux, dino, cli, tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        "title: Pets\ncard: about.md\nclasses: [cat, dog, hot dog, tvmonitor, bird]\nwidth: 34\nheight: 24\n"
    )
    (tmp_path / "about.md").write_text("# Old title\n\nAll about pets.")
    models = ["--language-model", llama, "--image-model", flux, "--annotator", dino, "--threshold", 0]

    result = cli("synthesize", tmp_path, "--count", 4, "--out", tmp_path / "out", "--device", "cpu", *models)

    assert "holds 4 images" in result.stdout
    dataset = load_dataset(str(tmp_path / "out"))["train"]
    for row in dataset:
        assert row["image"].size == (row["width"], row["height"]) == (32, 24)  # A width of 34 was requested.
        assert set() < set(row["objects"]["category"]) <= set(row["prompt_classes"])
        assert mentions_all_phrases(
            row["prompt"], [list(CLASSES.values())[label] for label in row["prompt_classes"]]
        )
    assert not all(prompt.startswith("A realistic") for prompt in dataset["prompt"])
    assert len(load_detection_dataset(tmp_path / "out")["train"]) == 4
    card = (tmp_path / "out/README.md").read_text()
    assert "# Pets\n\nAll about pets.\n\nThe images and the labels are model-made" in card


def test_rows_depend_on_seed_but_not_batch_size(recipe, read_rows, tmp_path, monkeypatch):
    monkeypatch.setattr(generate, "resolve_batch_size", lambda device, size: size)  # As on a GPU.
    generate_images = ImageGenerator.__call__
    sizes = []

    def record_batch_size(generator, prompts, seeds):
        sizes.append(len(prompts))
        return generate_images(generator, prompts, seeds)

    monkeypatch.setattr(ImageGenerator, "__call__", record_batch_size)
    for name, seed, batch_size in [("one", 0, 1), ("three", 0, 3), ("other", 1, 4)]:
        generate_dataset(replace(recipe, seed=seed), tmp_path / name, batch_size=batch_size, device="cpu")

    assert sizes == [1, 1, 1, 1, 3, 1, 4]
    rows, batched, other = (read_rows(tmp_path / name) for name in ("one", "three", "other"))
    assert [row["prompt"] for row in rows] == [row["prompt"] for row in batched]
    assert np.abs(decode_grayscale(rows) - decode_grayscale(batched)).mean() < 0.5
    assert np.abs(decode_grayscale(rows) - decode_grayscale(other)).mean() > 3
    generator = ImageGenerator(recipe.image_model, CPU, size=(34, 24), steps=1)
    regenerated = generator([row["prompt"] for row in rows], [row["seed"] for row in rows])
    distances = np.abs(to_grayscale(regenerated)[:, None] - decode_grayscale(rows)).mean(axis=(2, 3))
    assert distances.diagonal().max() < 3 < distances[0, 1:].min()


def test_verified_labels_are_limited_to_prompt_classes(recipe, owl, siglip, read_rows, tmp_path):
    verified = replace(recipe, annotator=owl, verifier=siglip, threshold=None)

    summary = generate_dataset(verified, tmp_path, device="cpu")

    assert summary.images == 4
    assert all(set(row["objects"]["category"]) <= set(row["prompt_classes"]) for row in read_rows(tmp_path))
    assert "| Classes checked | siglip" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("bias", [-100.0, float("nan")])
def test_black_or_nan_images_produce_no_dataset(bias, recipe, tmp_path):
    broken = save_tiny_flux(tmp_path / "flux", decoder_bias=bias)

    with pytest.raises(InputError, match="Rejected as black or not finite: 4"):
        generate_dataset(replace(recipe, image_model=broken), tmp_path / "out", device="cpu")
    assert not (tmp_path / "out/data").exists()


def test_counts_rejections_and_replacements(recipe, llama, read_rows, tmp_path, monkeypatch):
    generate_images, annotate = ImageGenerator.__call__, OpenVocabularyDetector.detect_classes
    is_black, is_empty = iter([False, True, False, False]), iter([True, False, False])
    monkeypatch.setattr(
        PromptGenerator, "_generate_replies", lambda _, scenes, seeds: ["A lawn."] * len(scenes)
    )
    monkeypatch.setattr(
        ImageGenerator, "__call__", lambda *args: [None] if next(is_black) else generate_images(*args)
    )
    monkeypatch.setattr(
        OpenVocabularyDetector, "detect_classes", lambda *args: [annotate(*args)[0][: 1 - next(is_empty)]]
    )

    summary = generate_dataset(replace(recipe, language_model=llama), tmp_path, device="cpu")

    assert summary.events == {
        "Prompts that lost a class, replaced by the template": 4,
        "Rejected as black or not finite": 1,
        "Rejected with no box": 1,
    }
    assert [row["prompt"][:17] for row in read_rows(tmp_path)] == ["A realistic photo"] * 2
    assert "- Images kept: 2 of 4" in (tmp_path / "README.md").read_text()


def test_schnell_defaults_apply_only_to_unguided_flux(flux, tmp_path):
    size = {"width": 32, "height": 32}
    schnell = {"num_inference_steps": 4, "guidance_scale": 0, "max_sequence_length": 256}

    assert ImageGenerator(flux, CPU, size=(32, 32)).options == schnell | size
    assert ImageGenerator(save_tiny_flux(tmp_path, guided=True), CPU, size=(32, 32)).options == size


def test_validates_models_before_generating(recipe, cli, tmp_path, monkeypatch):
    output_directory = tmp_path / "out"
    with pytest.raises(InputError, match="needs a GPU"):
        cli("synthesize", "--classes", "cat,dog", "--out", output_directory)
    with pytest.raises(InputError, match="cannot read 'Katze'"):
        generate_dataset(replace(recipe, classes={"Katze": ""}), output_directory, device="cpu")
    with serve_mock_hub() as hub:
        hub.repos["model", "lab/gated"] = MockRepository(gated=True)
        for role in ("language_model", "image_model", "annotator"):
            with pytest.raises(InputError, match=r"(?s)'lab/gated'.*accept its terms"):
                generate_dataset(replace(recipe, **{role: "lab/gated"}), output_directory, device="cpu")
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(InputError, match=r"install .*\[flux\]"):
        generate_dataset(recipe, output_directory, device="cpu")
    assert not output_directory.exists()


def test_card_reads_licence_from_model_card():
    with serve_mock_hub() as hub:
        card = b"---\nlicense: other\nlicense_name: research-only\n---\n"
        hub.repos["model", "lab/painter"] = MockRepository(files={"README.md": card})
        table = format_credits_table({"Images": "lab/painter", "Boxes": "lab/missing"})

    assert "(https://huggingface.co/lab/painter) | research-only |" in table
    assert "lab/missing) | unknown" in table


def decode_grayscale(rows):
    return to_grayscale(Image.open(io.BytesIO(row["image"]["bytes"])) for row in rows)


def to_grayscale(images):
    return np.stack([np.asarray(image.convert("L"), float) for image in images])
