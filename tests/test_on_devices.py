"""The CUDA and MPS paths, on a simulated device and on a real GPU if there is one: each matches the CPU."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import pipeline

import cascade_hqp as hqp
from cascade_hqp.core.devices import resolve_device
from cascade_hqp.detector.masks import segment_boxes
from cascade_hqp.proposals.dataset import remove_proposals
from tests.support.simulated_device import use_real_gpu, use_simulated_device
from tests.support.tiny import (
    BASE,
    create_noise_image,
    create_rectangle_dataset,
    create_tiny_proposal_settings,
    save_tiny_checkpoint,
)
from tests.support.tiny_detrs import create_tiny_detector

IMAGES = [create_noise_image(90, 60), create_noise_image(50, 70, seed=1)]
BOXES = torch.tensor([[10.0, 5, 60, 40], [30, 30, 40, 50]])


REQUIRES_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no CUDA device.")


@pytest.fixture(params=["cuda", "mps", pytest.param("real-cuda", marks=REQUIRES_CUDA)])
def on_device(request, tmp_path, monkeypatch):
    """Call a function on the device, with an empty cache, and check that it has computed something there."""

    def run_on_device(function):
        context = use_real_gpu() if request.param == "real-cuda" else use_simulated_device(request.param)
        with monkeypatch.context() as patch, context as device:
            patch.setenv("CASCADE_HQP_CACHE", str(tmp_path / "device-cache"))
            result = function()
        assert device.operations > 100
        return result

    return run_on_device


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return create_tiny_proposal_settings(tmp_path_factory.mktemp("sam"))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return str(save_tiny_checkpoint(tmp_path_factory.mktemp("model") / "tiny"))


def convert_to_numpy(records):
    """Go through NumPy, as users do, which fails for a tensor that was left on the device."""
    return [{name: column.numpy() for name, column in vars(record).items()} for record in records]


def assert_matches_cpu(on_device, function, tolerance=1e-3):
    torch.testing.assert_close(on_device(function), function(), atol=tolerance, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "operation", "message"),
    [
        ("cuda", lambda x: x + torch.ones(2), "one device"),
        ("cuda", lambda x: torch.ones(2)[x > 0], "one device"),
        ("cuda", lambda x: torch.nn.Linear(2, 2)(x), "one device"),
        ("cuda", lambda x: x[:1].numpy(), "to numpy"),
        ("mps", lambda x: x.double(), "float64"),
    ],
)
def test_simulation_raises_device_errors(kind, operation, message):
    with use_simulated_device(kind):
        values = torch.ones(2).to(kind)
        assert (values * torch.tensor(2))[torch.tensor([0])].cpu().numpy() == 2
        with pytest.raises((RuntimeError, TypeError), match=message):
            operation(values)


@pytest.mark.parametrize("method", ["ranked", "reference"])
def test_proposals(on_device, settings, method):
    settings = replace(
        settings, method=method, scales=(hqp.Scale(64, 20), hqp.Scale(64, 1, tiles=2)), finished_score=0.2
    )
    assert_matches_cpu(on_device, lambda: convert_to_numpy(hqp.SamProposer(settings)(IMAGES)))


def test_point_prompts_refinement_and_masks(on_device, settings):
    def run_prompts():
        proposer = hqp.SamProposer(settings)
        clicked = convert_to_numpy([proposer.embed(IMAGES[0], (10, 10, 70, 50)).boxes_at(30, 30)])
        return (
            clicked,
            proposer.refine_boxes(IMAGES[0], BOXES),
            segment_boxes(IMAGES[0], BOXES, settings).areas,
        )

    assert_matches_cpu(on_device, run_prompts)


def test_half_precision_proposal_scores_are_close(on_device, settings):
    (results,) = on_device(lambda: hqp.SamProposer(replace(settings, precision="fast"))(IMAGES[0]))
    (exact,) = hqp.SamProposer(settings)(IMAGES[0])
    assert 0 < abs(results.scores[0] - exact.scores[0]) < 0.03


@pytest.mark.parametrize("options", [{}, {"use_sam": False}])
def test_hqp_detector(on_device, tmp_path, options):
    directory = save_tiny_checkpoint(tmp_path / "model", proposal_head=True)
    assert_matches_cpu(
        on_device,
        lambda: convert_to_numpy(
            hqp.Detector.from_pretrained(directory, dtype=torch.float32, **options)(IMAGES)
        ),
    )


def test_nano_branch(on_device):
    checkpoint = Path(__file__).parent / "stored" / "checkpoint-5"

    def detect():
        detector = hqp.Detector.from_pretrained(checkpoint, use_sam=False, dtype=torch.float32)
        return convert_to_numpy(results[:5] for results in detector(IMAGES))

    assert_matches_cpu(on_device, detect)


def test_pipeline(on_device, checkpoint):
    def get_top_score():
        detect = pipeline("object-detection", checkpoint, device=resolve_device())
        return detect(IMAGES[0], threshold=0.0)[0]["score"]

    assert_matches_cpu(on_device, get_top_score, tolerance=0.03)


@pytest.mark.parametrize("family", ["cascade-hqp", "detr", "rt-detr"])
def test_other_detectors_and_cqtr(on_device, family):
    def detect():
        model, processor = create_tiny_detector(family)
        model = model.to(resolve_device())
        detectors = (kind(model, processor, dtype=torch.float32) for kind in (hqp.Detector, hqp.CqtrDetector))
        return [convert_to_numpy(results[:5] for results in detector(IMAGES[:1])) for detector in detectors]

    assert_matches_cpu(on_device, detect)


@pytest.mark.parametrize("annotator", ["owl", "dino"])
def test_open_vocabulary_detectors(on_device, request, annotator):
    directory = request.getfixturevalue(annotator)

    def detect():
        detector = hqp.Detector.from_pretrained(directory, classes=["cat", "hot dog"], dtype=torch.float32)
        return [results.scores[:5].numpy() for results in detector(IMAGES)]

    assert_matches_cpu(on_device, detect)


@pytest.mark.filterwarnings("ignore:'pin_memory' argument")
@pytest.mark.usefixtures("skip_training_curves")
def test_commands_in_half_precision(on_device, owl, cli, tmp_path):
    save_tiny_checkpoint(tmp_path / "base", ["object"], **BASE)
    save_tiny_checkpoint(tmp_path / "plain")
    data = {"train": create_rectangle_dataset([2, 3]), "validation": create_rectangle_dataset([2], seed=1)}
    hqp.save_detection_dataset({name: remove_proposals(x) for name, x in data.items()}, "data", to="coco")
    commands = [
        "train data --out tuned --epochs 1 --init plain",
        "train data --out model --quick --init base",
        "evaluate model data --json scores.json",
        "detect data/images/val --model model --out found --threshold 0 --masks",
        "label data/images/val --classes cat --out labelled --threshold 0 --annotator OWL",
    ]
    for command in commands:
        arguments = [owl if argument == "OWL" else argument for argument in command.split()]
        assert on_device(lambda arguments=arguments: cli(*arguments)).exit_code == 0

    for directory in ("tuned", "model"):
        assert all(
            weight.isfinite().all() for weight in hqp.Detector.from_pretrained(directory).model.parameters()
        )
    assert len(hqp.load_detection_dataset("labelled")["train"]) == 1
