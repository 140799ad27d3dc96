"""The tests that need PyTorch in a new process. They share a file, so that one worker starts one fork server."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import pipeline

import cascade_hqp as hqp
from cascade_hqp.synthesis.paste.dataset import paste_objects
from cascade_hqp.synthesis.paste.scenes import SceneSettings
from tests.support.processes import run_distributed_script, run_script
from tests.support.tiny import COLORS, create_noise_image, create_rectangle_dataset, save_tiny_checkpoint
from tests.support.trainers import train_one_step_and_evaluate

IMAGES = [create_noise_image(80, 50), create_noise_image(30, 90, seed=1)]

AUTO_CLASSES_SCRIPT = """
import sys, torch
from transformers import AutoConfig, AutoImageProcessor, AutoModel, AutoModelForObjectDetection, pipeline
from transformers.utils.logging import disable_progress_bar
disable_progress_bar()
assert "cascade_hqp" not in sys.modules
directory, output_directory, mode = sys.argv[1:]
options = {"trust_remote_code": True} if mode == "remote" else {}
if mode == "import":
    import cascade_hqp
    assert not {"datasets", "diffusers", "matplotlib"} & set(sys.modules)
detect = pipeline("object-detection", model=directory, **options)
detections = detect([f"{output_directory}/0.png", f"{output_directory}/1.png"], threshold=0, batch_size=2)
autos = AutoConfig, AutoModel, AutoModelForObjectDetection, AutoImageProcessor
loaded = [auto.from_pretrained(directory, **options) for auto in autos]
_, base, model, processor = loaded
inputs = processor(f"{output_directory}/0.png")
model.save_pretrained(f"{output_directory}/again")
processor.save_pretrained(f"{output_directory}/again")
names = [type(x).__name__ for x in loaded]
results = [names, detections, model.state_dict(), model(**inputs).logits, base(**inputs).logits]
torch.save(results, f"{output_directory}/result.pt")
"""

DISTRIBUTED_SCRIPT = """
import os, sys, torch
from accelerate import PartialState
import cascade_hqp as hqp
from cascade_hqp.cli import app
from tests.support.tiny import create_rectangle_dataset
from tests.support.trainers import train_one_step_and_evaluate
checkpoint, directory = sys.argv[1:]
os.chdir(directory)
app(["synthesize", "--objects=objects", "--count=132", "--size=64", "--out=scenes"], standalone_mode=False)
result = train_one_step_and_evaluate("trainer", per_device_train_batch_size=2)
proposer = hqp.CascadeHqpImageProcessor.from_pretrained(checkpoint).proposer
proposer.cache = None
dataset = hqp.add_proposals(create_rectangle_dataset([1] * 5).remove_columns("proposals"), proposer, batch_size=2)
splits = {"train": create_rectangle_dataset([1, 0, 2] * 3), "validation": create_rectangle_dataset([1, 0, 2])}
hqp.train_detector(splits, "run", hqp.TrainingSettings(init=checkpoint, epochs=2))
state = PartialState()
torch.save([state.num_processes, *result, dataset["proposals"][:]], f"{state.process_index}.pt")
state.destroy_process_group()
"""


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return str(save_tiny_checkpoint(tmp_path_factory.mktemp("model") / "tiny"))


@pytest.fixture(scope="module")
def distributed_directory(checkpoint, tmp_path_factory):
    """The output of `DISTRIBUTED_SCRIPT` in two processes."""
    directory = tmp_path_factory.mktemp("distributed")
    (directory / "objects").mkdir()
    Image.new("RGBA", (20, 20), "red").rotate(30).save(directory / "objects/red.png")
    run_distributed_script(DISTRIBUTED_SCRIPT, checkpoint, directory, process_count=2)
    return directory


@pytest.mark.parametrize("mode", ["import", "remote"])
def test_new_process_loads_runs_and_saves_without_output(checkpoint, tmp_path, mode):
    for index, image in enumerate(IMAGES):
        image.save(tmp_path / f"{index}.png")
    assert run_script(AUTO_CLASSES_SCRIPT, checkpoint, tmp_path, mode) == [""]

    names, detections, weights, logits, base_logits = torch.load(tmp_path / "result.pt", weights_only=True)
    local_pipeline = pipeline("object-detection", model=checkpoint)
    assert names == [
        f"CascadeHqp{suffix}" for suffix in ("Config", "Model", "ForObjectDetection", "ImageProcessor")
    ]
    assert detections == local_pipeline(IMAGES, threshold=0, batch_size=2)
    torch.testing.assert_close(weights, local_pipeline.model.state_dict(), atol=0, rtol=0)
    torch.testing.assert_close(
        [logits, base_logits], [local_pipeline.model(**local_pipeline.image_processor(IMAGES[0])).logits] * 2
    )
    assert {path.name for path in (tmp_path / "again").iterdir()} == {
        path.name for path in Path(checkpoint).iterdir()
    }
    assert (
        pipeline("object-detection", model=str(tmp_path / "again"))(IMAGES, threshold=0, batch_size=2)
        == detections
    )


def test_training_in_two_processes_matches_one_process(checkpoint, distributed_directory, tmp_path):
    weights, scores = train_one_step_and_evaluate(tmp_path, per_device_train_batch_size=4)
    proposer = hqp.CascadeHqpImageProcessor.from_pretrained(checkpoint).proposer
    dataset = hqp.add_proposals(create_rectangle_dataset([1] * 5).remove_columns("proposals"), proposer)
    for rank in range(2):
        process_count, rank_weights, rank_scores, rank_proposals = torch.load(
            distributed_directory / f"{rank}.pt", weights_only=True
        )
        assert process_count == 2
        torch.testing.assert_close(rank_weights, weights, atol=1e-5, rtol=0)
        assert rank_scores == pytest.approx(scores)
        assert rank_proposals == dataset["proposals"][:]
    assert hqp.Detector.from_pretrained(distributed_directory / "run").class_names == list(COLORS)


def test_synthesis_in_two_processes_matches_one_process(distributed_directory, read_rows, tmp_path):
    paste_objects(distributed_directory / "objects", tmp_path, count=132, settings=SceneSettings(size=64))

    assert (distributed_directory / "scenes/.cascade-hqp/process-1.lock").exists()
    assert read_rows(distributed_directory / "scenes") == read_rows(tmp_path)
