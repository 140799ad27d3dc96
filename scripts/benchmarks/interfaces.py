"""Time and peak memory of each interface, on a typical input and on far larger ones, beside the nearest baseline.

python -m scripts.benchmarks.interfaces VOC2007 [--only pipeline step]

Each figure is a median, from processes of its own with empty caches. A call is timed after one warm-up, on photos that
it has not seen. A command's time includes starting Python. Readers and metrics have their own scripts.
"""

import argparse
import contextlib
import multiprocessing
import os
import resource
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as tf

import cascade_hqp as hqp
from cascade_hqp.core.devices import get_fastest_dtype, resolve_device
from cascade_hqp.data.schema import get_ground_truths
from cascade_hqp.data.splits import select_split
from cascade_hqp.proposals.dataset import iterate_image_sources
from cascade_hqp.synthesis.signs import draw_road_signs
from cascade_hqp.training.incremental import IncrementalTrainer, LabeledImage

Call = Callable[[Path], Any]
Timing = tuple[list[float], int]  # Each run's seconds, and the peak memory in KiB.

DETR = "facebook/detr-resnet-50"
EXPORT = "-m cascade_hqp export starter --out exported"
SIZES = {"VGA": (640, 480), "4K": (3840, 2160), "50MP": (8160, 6120)}
CALLS = 5
RUNS = 3
# A call or a command is not repeated once it has taken this long in all.
CALL_SECONDS = 4
COMMAND_SECONDS = 45


def build_processor_call(name: str | None) -> Call:
    processor = (
        tf.AutoImageProcessor.from_pretrained(name) if name else hqp.CascadeHqpImageProcessor(use_sam=False)
    )
    return lambda image_path: processor(str(image_path), return_tensors="pt")


def build_proposer_call() -> Call:
    return hqp.SamProposer.from_preset("fast")


def build_pipeline_call(name: str | None) -> Call:
    detect = tf.pipeline("object-detection", model=name or str(hqp.starter_checkpoint()))
    return lambda image_path: detect(str(image_path))


def build_detector_call(name: str, **options: Any) -> Call:
    return hqp.Detector.from_pretrained(name, **options)


def build_mask_call() -> Call:
    detect = hqp.Detector.from_pretrained("starter")
    return lambda image_path: list(detect.predict(image_path, masks=True))


def build_refit_call() -> Call:
    """Return what `teach` does with 20 confirmed photos, each time that the boxes of one change."""
    dataset = hqp.load_detection_dataset("data-100")["train"].take(20)
    paths = (image["path"] for image in iterate_image_sources(dataset))
    examples = [LabeledImage(*pair) for pair in zip(paths, get_ground_truths(dataset), strict=True)]
    trainer = IncrementalTrainer()

    def refit(_: Path) -> float:
        ground_truth = examples[0].ground_truth
        examples[0] = LabeledImage(examples[0].image, ground_truth.with_boxes(ground_truth.boxes_xyxy + 1))
        return trainer.fit_detector(examples, hqp.class_names(dataset)).score_threshold

    return refit


def create_model_and_batch(
    is_baseline: bool, class_count: int, object_count: int, image_count: int
) -> tuple[Any, dict[str, Any]]:
    """Return our `base` preset with 180 proposals an image, or DAB-DETR, and a random batch of 392 px."""
    names = [str(index) for index in range(class_count)]
    boxes = 0.05 + torch.rand(image_count, object_count + 180, 4) * torch.tensor([0.9, 0.9, 0.2, 0.2])
    labels = {
        "class_labels": torch.randint(class_count, (image_count, object_count)),
        "boxes": boxes[:, :object_count],
    }
    batch = {"pixel_values": torch.randn(image_count, 3, 392, 392)}
    if is_baseline:
        label_dicts = [{key: values[index] for key, values in labels.items()} for index in range(image_count)]
        resnet = tf.AutoConfig.from_pretrained("microsoft/resnet-50", out_indices=[4])
        config = tf.DabDetrConfig(
            backbone_config=resnet, num_labels=class_count, auxiliary_loss=True, dropout=0.0
        )
        return tf.DabDetrForObjectDetection(config), batch | {"labels": label_dicts}
    return hqp.create_detector(names, "base")[0], batch | {
        "proposal_boxes": boxes[:, object_count:],
        "labels": labels,
    }


def build_forward_call(is_baseline: bool, class_count: int) -> Call:
    model, batch = create_model_and_batch(is_baseline, class_count, 1, 1)
    device = resolve_device()
    inputs = {key: values.to(device) for key, values in batch.items() if key != "labels"}
    run = torch.no_grad()(torch.autocast(device.type, get_fastest_dtype(device))(model.to(device).eval()))
    return lambda _: run(**inputs).logits.cpu()


def build_training_step_call(is_baseline: bool, class_count: int, object_count: int) -> Call:
    model, batch = create_model_and_batch(is_baseline, class_count, object_count, 4)
    device = resolve_device()
    use_bf16 = get_fastest_dtype(device) != torch.float32
    arguments = tf.TrainingArguments(
        use_cpu=device.type == "cpu", bf16=use_bf16, report_to=[], output_dir="step"
    )
    trainer = tf.Trainer(model, arguments)
    trainer.current_gradient_accumulation_steps = 1
    model, optimizer = trainer.accelerator.prepare(model, trainer.create_optimizer())

    def run_step(_: Path) -> float:
        loss = trainer.training_step(model, dict(batch))
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return run_step


def list_calls() -> Iterator[tuple[str, str, Callable[[], Call], Callable[[], Call] | None]]:
    """Yield a name, the size of its photos, our call and the baseline's."""
    for size in SIZES:
        yield (
            f"processor without SAM, {size}",
            size,
            partial(build_processor_call, None),
            partial(build_processor_call, DETR),
        )
        yield f"`SamProposer`, `fast`, {size}", size, build_proposer_call, None
        yield (
            f"`pipeline`, {size}",
            size,
            partial(build_pipeline_call, None),
            partial(build_pipeline_call, DETR),
        )
        yield (
            f"`Detector`, {size}",
            size,
            partial(build_detector_call, "starter"),
            partial(build_detector_call, DETR),
        )
        yield f"`Detector` with masks, {size}", size, build_mask_call, None
        yield (
            f"`Detector` with SAM, {size}",
            size,
            partial(build_detector_call, "starter", use_sam=True),
            None,
        )
        yield f"`Detector` of the ONNX file, {size}", size, partial(build_detector_call, "exported"), None
    yield "`teach`'s solve after one of 20 photos changes", "VGA", build_refit_call, None
    yield "`forward`", "VGA", *(partial(build_forward_call, is_baseline, 20) for is_baseline in (False, True))
    for class_count, object_count in ((20, 5), (1000, 5), (20, 500)):
        name = f"Trainer step of 4, {class_count} classes, {object_count} objects"
        yield (
            name,
            "VGA",
            *(
                partial(build_training_step_call, is_baseline, class_count, object_count)
                for is_baseline in (False, True)
            ),
        )


def list_commands() -> Iterator[tuple[str, str]]:
    """Yield a name, and the arguments to Python."""
    cli = "-m cascade_hqp"
    yield "`--help`", f"{cli} --help"
    yield "`cache`", f"{cli} cache"
    for counts, command in (
        ((1, 10), "detect photos-{0} --out out"),
        ((1, 10), "detect photos-{0} --masks --out out"),
        ((1, 10), "propose photos-{0}"),
        ((1, 10), "label photos-{0} --classes cat,dog --out out"),
        ((5, 50), "train data-100 --limit {0} --quick --out out"),
        ((10, 100), "evaluate starter data-{0} --include-training-images --html out.html"),
        ((100, 1000), "inspect data-{0}"),
        ((100, 1000), "convert data-{0} --out out"),
        ((100, 1000), "synthesize --objects signs --count {0} --out out"),
    ):
        for count in counts:
            name = " ".join(word for word in command.split() if word in (command.split()[0], "--masks"))
            yield f"`{name}`, {count} images", f"{cli} {command.format(count)}"


def create_inputs(source: str) -> None:
    dataset = select_split(hqp.load_detection_dataset(source), None, preferred_splits=("train",))
    images = [hqp.load_image(image) for image in iterate_image_sources(dataset.take(10))]
    image_sets = {name: [image.resize(size) for image in images[: CALLS + 1]] for name, size in SIZES.items()}
    image_sets |= {"photos-1": images[:1], "photos-10": images}
    image_sets |= {f"signs/{name}": group for name, group in draw_road_signs().items()}
    for name, group in image_sets.items():
        Path(name).mkdir(parents=True)
        for index, image in enumerate(group):
            image.save(f"{name}/{index}.{'png' if image.mode == 'RGBA' else 'jpg'}")
    for count in (10, 100, 1000):
        hqp.save_detection_dataset(
            dataset.select([index % len(dataset) for index in range(count)]), f"data-{count}", to="coco"
        )
    hqp.starter_checkpoint()
    hqp.base_checkpoint()


def time_call(build: Callable[[], Call], size: str) -> Timing:
    call = build()
    times = []
    for image_path in sorted(Path(size).iterdir()):
        start = time.perf_counter()
        call(image_path)
        times.append(time.perf_counter() - start)
        if sum(times[1:]) > CALL_SECONDS:
            break
    return times[1:], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def time_command(arguments: str) -> Timing:
    times: list[float] = []
    peak_memory = 0
    while len(times) < RUNS and sum(times) < COMMAND_SECONDS:
        shutil.rmtree("exported" if arguments == EXPORT else "out", ignore_errors=True)
        Path("out.html").unlink(missing_ok=True)
        use_new_cache()
        seconds, peak_memory = run_command(arguments)
        times.append(seconds)
    return times, peak_memory


def run_command(arguments: str) -> tuple[float, int]:
    # A small process starts the command, because a direct child's peak memory would begin at this process's.
    start = time.perf_counter()
    report = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr); "
    report += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    process = subprocess.run(
        [sys.executable, "-c", report, sys.executable, *shlex.split(arguments)],
        capture_output=True,
        text=True,
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    return time.perf_counter() - start, int(process.stdout)


def use_new_cache() -> None:
    """Empty every cache but that of the pretrained models, which a user fills only once."""
    cache = tempfile.mkdtemp(dir=Path.cwd())
    os.environ["CASCADE_HQP_CACHE"] = cache
    Path("pretrained").mkdir(exist_ok=True)
    Path(cache, "starter").symlink_to(Path("pretrained").resolve())


def run_in_subprocess(task: Callable[..., Any], *arguments: Any) -> Any:
    use_new_cache()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(task, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="a dataset of at least 10 photos of the PASCAL VOC classes")
    parser.add_argument(
        "--only", nargs="+", default=[""], help="run the rows whose names contain one of these"
    )
    args = parser.parse_args()
    rows = [("`export`, to the ONNX file below", [partial(time_command, EXPORT)])]
    for name, size, *builders in list_calls():
        rows.append((name, [partial(time_call, build, size) for build in builders if build is not None]))
    rows += [(name, [partial(time_command, arguments)]) for name, arguments in list_commands()]
    source = str(args.data.resolve())
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        run_in_subprocess(create_inputs, source)
        print("| | Runs | Seconds | Peak GB | Peer's seconds | Peer's peak GB |\n|---|" + "--:|" * 5)
        for name, tasks in rows:
            if any(word in name for word in args.only):
                results = [run_in_subprocess(task) for task in tasks]
                cells = [
                    f"{statistics.median(times):.3g} | {peak_memory / 1e6:.1f} |"
                    for times, peak_memory in results
                ]
                if len(cells) == 1:  # No baseline.
                    cells.append("| |")
                print(f"| {name} | {len(results[0][0])} |", *cells, flush=True)


if __name__ == "__main__":
    main()
