"""How many actions `teach` saves a simulated user, which label errors it finds, and how long it makes them wait.

    python -m scripts.benchmarks.teach TASKS [--only aquarium signs] [--images 60] [--check 5] [--out results.json]

Each directory in TASKS is a labelled dataset, and `teach` gets only its images. The user takes them in the order
offered, leaves the slider where it starts, and corrects each image's suggestions in one pass. Where six objects or
more are missed, they first draw three and wait for new suggestions. Drawing, deleting, adjusting or relabelling a box
is one action.

Each of the `--check` trials then confirms the true labels, but with one class swapped in an eighth of the images and
one box removed in another eighth. It counts the errors that the label check finds, and the right images that it flags.

`--http` runs the real command and also measures latencies. Its background work takes several times as much CPU time.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any

from cascade_hqp import load_detection_dataset
from cascade_hqp.data.formats.project import BoxLabel
from cascade_hqp.data.schema import class_names, iterate_undecoded_rows
from cascade_hqp.teach.edits import Edit
from cascade_hqp.teach.session import ModelChoice
from cascade_hqp.teach.suggestions import DEFAULT_CONFIDENCE
from scripts.benchmarks.teach_clients import Client, HttpClient, InProcessClient, start_server

# What a user does with a suggestion and a true box, the cheapest first: the least IoU, and whether classes agree.
CORRECTIONS = {"accept": (0.5, True), "relabel": (0.5, False), "adjust": (0.1, True)}
MIN_MISSED_FOR_REFIT = 6
DRAWN_BEFORE_REFIT = 3
IMAGES_PER_ERROR = 8

type GroundTruthByName = dict[str, list[BoxLabel]]


def correct_suggestions(
    suggestions: list[BoxLabel], ground_truth: list[BoxLabel]
) -> tuple[list[BoxLabel], Counter[str]]:
    """Return the boxes that a user ends with, and what they did. An accepted box is kept as it was suggested."""
    boxes, actions = [], Counter[str]()
    suggestions, ground_truth = list(suggestions), list(ground_truth)
    for action, (min_iou, is_same_class) in CORRECTIONS.items():
        pairs = [
            (s, t) for s in suggestions for t in ground_truth if (s.category == t.category) == is_same_class
        ]
        for suggestion, true_box in sorted(
            pairs, key=lambda pair: pair[0].compute_iou(pair[1]), reverse=True
        ):
            if (
                suggestion.compute_iou(true_box) >= min_iou
                and suggestion in suggestions
                and true_box in ground_truth
            ):
                suggestions.remove(suggestion)
                ground_truth.remove(true_box)
                boxes.append(
                    true_box if action == "adjust" else true_box.model_copy(update={"xyxy": suggestion.xyxy})
                )
                actions[action] += 1
    return boxes + ground_truth, actions + Counter(delete=len(suggestions), draw=len(ground_truth))


def get_visible_suggestions(view: Any) -> list[BoxLabel]:
    return [BoxLabel(**box) for box in view["suggestions"] if box["score"] >= DEFAULT_CONFIDENCE]


def label_image(
    client: Client, view: Any, ground_truth: list[BoxLabel]
) -> tuple[list[BoxLabel], Counter[str]]:
    boxes, actions = correct_suggestions(get_visible_suggestions(view), ground_truth)
    if actions["draw"] < MIN_MISSED_FOR_REFIT:
        return boxes, actions
    drawn = boxes[-actions["draw"] :][:DRAWN_BEFORE_REFIT]
    view = client.draw_boxes(view["id"], drawn)
    boxes, actions = correct_suggestions(
        get_visible_suggestions(view), [box for box in ground_truth if box not in drawn]
    )
    return drawn + boxes, actions + Counter(draw=len(drawn))


def label_task(client: Client, ground_truth: GroundTruthByName) -> list[Counter[str]]:
    """Label every image, and return the actions on each."""
    actions_by_image = []
    image_id = client.get_first_image_id()
    while image_id:
        view = client.open_image(image_id)
        boxes, actions = label_image(client, view, ground_truth[view["name"]])
        actions_by_image.append(actions)
        print(f"{len(actions_by_image)} of {len(ground_truth)}: {dict(actions)}", file=sys.stderr, flush=True)
        image_id = client.edit_image(image_id, Edit(put=tuple(boxes), confirmed=True))["next"]
    return actions_by_image


def plant_errors(
    ground_truth: GroundTruthByName, random: Random
) -> tuple[dict[str, BoxLabel], dict[str, BoxLabel]]:
    """Return a box with another class for some images, and a box to remove for as many others."""
    class_ids = sorted({box.category for boxes in ground_truth.values() for box in boxes})
    names = [name for name, boxes in ground_truth.items() if boxes]
    random.shuffle(names)
    count = max(len(ground_truth) // IMAGES_PER_ERROR, 1)
    swapped = {}
    for name in names[:count] if len(class_ids) > 1 else []:
        box = random.choice(ground_truth[name])
        other_id = random.choice([class_id for class_id in class_ids if class_id != box.category])
        swapped[name] = box.model_copy(update={"category": other_id})
    return swapped, {name: random.choice(ground_truth[name]) for name in names[count : 2 * count]}


def run_check_trial(client: Client, ground_truth: GroundTruthByName, random: Random) -> Counter[str]:
    """Confirm the true labels with planted errors, and count what the label check flags."""
    swapped, removed = plant_errors(ground_truth, random)
    image_ids = client.list_image_ids()
    for name, boxes in ground_truth.items():
        planted_boxes = [*boxes, swapped[name]] if name in swapped else boxes
        removed_ids = (removed[name].id,) if name in removed else ()
        client.edit_image(image_ids[name], Edit(put=tuple(planted_boxes), remove=removed_ids, confirmed=True))
    client.wait_for_label_check()
    counts = Counter[str]()
    for name in ground_truth:
        view = client.get_image_view(image_ids[name])
        missing_boxes = [BoxLabel(**box) for box in view["suggestions"]]
        if name in swapped:
            counts.update(swapped=1, swapped_found=swapped[name].id in view["label_issues"])
        elif name in removed:
            is_found = any(box.compute_iou(removed[name]) >= 0.5 for box in missing_boxes)
            counts.update(missing=1, missing_found=is_found)
        else:
            counts.update(right=1, right_flagged=bool(missing_boxes or view["label_issues"]))
    return counts


def copy_images(dataset: Any, image_directory: Path) -> GroundTruthByName:
    """Copy the images without their labels, and return those. The class ids start at 1."""
    image_directory.mkdir()
    ground_truth: GroundTruthByName = {}
    for index, row in enumerate(iterate_undecoded_rows(dataset)):
        name = f"{index}{Path(row['file_name']).suffix}"
        shutil.copyfile(row["image"]["path"], image_directory / name)
        objects = enumerate(zip(row["objects"]["bbox"], row["objects"]["category"], strict=True))
        ground_truth[name] = [
            BoxLabel(id=str(box_index), xyxy=(x, y, x + width, y + height), category=label + 1)
            for box_index, ((x, y, width, height), label) in objects
            if width > 0 and height > 0
        ]
    return ground_truth


@contextmanager
def open_project(dataset: Any, *, use_http: bool) -> Iterator[tuple[Client, GroundTruthByName]]:
    """Create a temporary project with the images and the classes of `dataset`."""
    with tempfile.TemporaryDirectory() as work_directory:
        image_directory, project_directory = Path(work_directory, "images"), Path(work_directory, "project")
        ground_truth = copy_images(dataset, image_directory)
        names = class_names(dataset)
        if use_http:
            with start_server(image_directory, project_directory, names) as client:
                yield client, ground_truth
        else:
            yield InProcessClient(image_directory, project_directory, names, ModelChoice()), ground_truth


def compute_action_rate(actions_by_image: list[Counter[str]]) -> float:
    """Return the actions for each true box. Each such box is either accepted or costs one action."""
    counts = sum(actions_by_image, Counter())
    return (counts.total() - counts["accept"]) / max(counts.total() - counts["delete"], 1)


def measure_task(client: Client, ground_truth: GroundTruthByName, trial_count: int) -> dict[str, Any]:
    actions_by_image = label_task(client, ground_truth)
    trials = [run_check_trial(client, ground_truth, Random(seed)) for seed in range(trial_count)]
    counts = sum(actions_by_image + trials, Counter())
    rates = {
        "actions for each box": compute_action_rate(actions_by_image),
        "in the second half": compute_action_rate(actions_by_image[len(actions_by_image) // 2 :]),
    }
    fractions = {"swapped_found": "swapped", "missing_found": "missing", "right_flagged": "right"}
    rates |= {part: counts[part] / counts[total] for part, total in fractions.items() if counts[total]}
    result = {
        "rates": rates,
        "counts": {"images": len(ground_truth), "boxes": sum(map(len, ground_truth.values())), **counts},
        "by_image": actions_by_image,
    }
    if isinstance(client, HttpClient):
        latencies = client.seconds.items()
        result["median_seconds"] = {kind: round(statistics.median(values), 2) for kind, values in latencies}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("--only", nargs="+", help="The tasks to run. Default: all.")
    parser.add_argument("--split", default="train")
    parser.add_argument("--images", type=int, default=60, help="How many of each task's images to label.")
    parser.add_argument("--check", type=int, default=0, metavar="TRIALS", help="Measure the label check too.")
    parser.add_argument("--http", action="store_true", help="Run the real command, and measure latencies.")
    parser.add_argument("--out", type=Path, help="A JSON file for all results.")
    options = parser.parse_args()
    results, rates = {}, defaultdict(list)
    for name in options.only or sorted(path.name for path in options.tasks.iterdir() if path.is_dir()):
        dataset = load_detection_dataset(options.tasks / name)[options.split]
        dataset = dataset.take(min(options.images, len(dataset)))
        with open_project(dataset, use_http=options.http) as (client, ground_truth):
            result = measure_task(client, ground_truth, options.check)
        results[name] = result
        print(f"{name}:", json.dumps({key: result[key] for key in result if key != "by_image"}), flush=True)
        for rate_name, rate in result["rates"].items():
            rates[rate_name].append(rate)
        if options.out:
            options.out.write_text(json.dumps(results, indent=1))
    for rate_name, values in rates.items():
        print(f"{rate_name}, the mean of {len(values)} tasks: {statistics.mean(values):.3f}")


if __name__ == "__main__":
    main()
