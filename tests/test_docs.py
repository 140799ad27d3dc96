"""The docs' Python snippets run, and every name that released docs have shown still imports.

A page's snippets run in order, in one namespace, beside the `FILES` that they name, against a mock Hub of
random models. A snippet that needs something else gets an entry in `FILES` or `REPOSITORIES`.
"""

import ast
import pkgutil
import re
import shutil
from fractions import Fraction
from pathlib import Path

import pytest
import transformers as hf

import cascade_hqp as hqp
from cascade_hqp.io.video import open_video_writer
from cascade_hqp.proposals.dataset import remove_proposals
from cascade_hqp.proposals.sam import identity
from tests.support import tiny_checkpoints
from tests.support.mock_hub import MockRepository, serve_mock_hub
from tests.support.tiny import (
    create_noise_image,
    create_rectangle_dataset,
    create_tiny_sam,
    save_tiny_checkpoint,
)
from tests.support.tiny_detrs import create_tiny_detector

ROOT = Path(__file__).parents[1]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# These arguments are lowered, to keep the test quick.
ARGUMENT_LIMITS = {"count": 2, "epochs": 1, "num_train_epochs": 1}

RELEASED_NAMES = """
    CascadeHqpTrainer CqtrDetector.calibrate CqtrDetector.draw_trajectories CqtrDetector.load_calibration
    CqtrDetector.save_calibration CqtrSettings.paper DetectionCollator DetectionMetrics Detector.from_pretrained
    InputError ProposalSettings SamProposer.from_preset Scale TrainingSettings add_proposals augmented
    create_detector generate_dataset load_detection_dataset load_image read_recipe starter_checkpoint train_detector
    CascadeHqpImageProcessor.post_process_object_detection CascadeHqpImageProcessor.proposer
    CascadeHqpImageProcessor.refine CascadeHqpImageProcessor.to
    data.classes.category_ids data.loading.load_detection_dataset data.problems.check_images
    data.problems.label_problems data.splits.combine data.writers.save_detection_dataset detector.Detector
    drawing.draw_detections evaluation.evaluate_detector hub.publish metrics.detection_ap prediction.find_inputs
    prediction.predict_files report.write_evaluation_report synthesis.generate.generate_dataset
    synthesis.recipe.read_recipe synthesis.label.label_photos synthesis.paste.dataset.paste_objects
    synthesis.signs.draw_road_signs
"""


def write_image(path):
    create_noise_image(12, 9).resize((160, 120)).save(path)


def write_images(directory):
    directory.mkdir()
    for seed in range(2):
        create_noise_image(80, 60, seed).save(directory / f"{seed}.jpg")


def write_video(path):
    with open_video_writer(path, (64, 48), Fraction(10)) as write:
        for frame in range(3):
            write(create_noise_image(64, 48), frame / 10)


def write_dataset(directory, to="parquet"):
    splits = {
        "train": create_rectangle_dataset([1, 2, 3]),
        "validation": create_rectangle_dataset([2, 1], seed=1),
    }
    hqp.save_detection_dataset({name: remove_proposals(x) for name, x in splits.items()}, directory, to=to)


def write_dinov2_small(directory):
    """The pretrained layers in the package fit only a backbone of the real size."""
    hf.Dinov2Model(hf.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)).save_pretrained(
        directory
    )
    hf.BitImageProcessor().save_pretrained(directory)


def write_detr(directory):
    for part in create_tiny_detector("detr"):
        part.save_pretrained(directory)


# Patterns for the start of a string in a snippet.
FILES = {
    r"(photo|street|aerial)\.jpg": write_image,
    r"(clip|video|street|traffic)\.mp4": write_video,
    r"(more-|new-)?photos": write_images,
    r"my-data-parquet": write_dataset,
    r"(my-)?data(?!\w|-)": lambda directory: write_dataset(directory, to="coco"),
    r"(demo|runs)/model(?!\w|-)": save_tiny_checkpoint,
    r"(runs/)?exported": lambda directory: shutil.copytree(ROOT / "tests/stored/export-2", directory),
    r"nano-onnx": lambda directory: shutil.copytree(ROOT / "tests/stored/export-4-yolo", directory),
}
REPOSITORIES = {
    ("model", "facebook/sam-vit-base"): lambda directory: create_tiny_sam(512).save_pretrained(directory),
    ("model", "facebook/dinov2-small"): write_dinov2_small,
    ("model", "facebook/detr-resnet-50"): write_detr,
    ("model", "google/owlvit-base-patch32"): tiny_checkpoints.save_tiny_owl,
    ("model", "me/my-detector"): save_tiny_checkpoint,
    ("dataset", "me/my-dataset"): write_dataset,
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with serve_mock_hub() as hub, pytest.MonkeyPatch.context() as patch:
        # What is assembled from these random models must not reach other tests.
        patch.setenv("CASCADE_HQP_CACHE", str(tmp_path_factory.mktemp("cache")))
        for key, write in REPOSITORIES.items():
            directory = tmp_path_factory.mktemp("repository") / "files"
            write(directory)
            files = filter(Path.is_file, directory.rglob("*"))
            hub.repos[key] = MockRepository(
                files={x.relative_to(directory).as_posix(): x.read_bytes() for x in files}
            )
        yield hub
    identity._resolve_hub_commit.cache_clear()


def parse_snippets(page):
    """Parse each snippet at its own lines, so that a traceback points into the page."""
    text = page.read_text(encoding="utf-8")
    return [ast.parse("\n" * text.count("\n", 0, x.start(1)) + x[1], page) for x in SNIPPET.finditer(text)]


@pytest.mark.usefixtures("hub")
@pytest.mark.parametrize("page", list(filter(parse_snippets, PAGES)), ids=lambda page: page.name)
def test_snippets_run(page):
    snippets = parse_snippets(page)
    for node in (node for snippet in snippets for node in ast.walk(snippet)):
        match node:
            case ast.Constant(value=str(text)):
                for pattern, write in FILES.items():
                    name = re.match(pattern, text)
                    if name and not Path(name[0]).exists():
                        write(Path(name[0]).absolute())
            case ast.keyword(arg=argument, value=ast.Constant(value=int(number))) if (
                argument in ARGUMENT_LIMITS
            ):
                node.value.value = min(number, ARGUMENT_LIMITS[argument])

    namespace = {"__name__": "__main__"}
    for snippet in snippets:
        exec(compile(snippet, page, "exec"), namespace)


def test_documented_names_import():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    for name in sorted({*RELEASED_NAMES.split(), *re.findall(r"(?<![\w/])cascade_hqp\.([\w.]*\w)", text)}):
        assert pkgutil.resolve_name(f"cascade_hqp.{name}") is not None
