import json
import re
from pathlib import Path

from datasets import Dataset

from cascade_hqp.data.schema import create_detection_features
from cascade_hqp.report import summarize_dataset, write_dataset_report
from tests.support.scenes import ParsedPage, create_scene, run_cli, write_coco


def create_model_labelled_dataset(scores_by_image):
    rows = [
        {
            "image": create_scene("red"),
            "image_id": index,
            "file_name": f"photo{index}.png",
            "width": 128,
            "height": 96,
            "objects": {
                "bbox": [[16 + i, 16, 40, 40] for i in range(len(scores))],
                "score": scores,
                **{key: [0] * len(scores) for key in ("category", "area")},
                "iscrowd": [score < 0.1 for score in scores],
                "difficult": [False] * len(scores),
            },
        }
        for index, scores in enumerate(scores_by_image)
    ]
    return Dataset.from_list(rows, create_detection_features(["red"], with_scores=True))


def test_reports_counts_and_problems_despite_corrupt_image():
    labels = write_coco(Path("data"))
    coco = json.loads(labels.read_text())
    first = coco["annotations"][0]
    boxes = [first["bbox"], [5, 5, 0, 9], [5, 5, 2, 9]]
    coco["annotations"] += [first | {"id": 10 + i, "bbox": box} for i, box in enumerate(boxes)]
    labels.write_text(json.dumps(coco))
    Path("data/photo80.png").write_bytes(Path("data/photo80.png").read_bytes()[:100])
    Path("inspect.html").write_text("mine")

    output = run_cli("inspect", labels).stdout

    assert re.search(r"red +4\b", output)
    assert re.search(r"Images with no object +1\b", output)
    for problem in (
        "no area, dropped: 1",
        "under 4 pixels wide or high: 1",
        "same class: 1",
        "photo80.png: cannot",
    ):
        assert problem in output
        assert problem in ParsedPage("inspect-2.html").text
    assert Path("inspect.html").read_text() == "mine"


def test_gallery_orders_empty_images_then_lowest_scores():
    summary = summarize_dataset(
        {"train": create_model_labelled_dataset([[0.9, 0.01], [], [0.95, 0.2], [0.5], [0.05]])}
    )

    write_dataset_report(summary, Path("page.html"))

    assert re.findall(r'alt="photo(\d)', Path("page.html").read_text()) == list("14230")
    assert summary.problems == ["train: images where the model labelled nothing: 2, photo1.png, photo4.png"]
    assert (summary.totals["Objects"], summary.totals["Ignore regions"]) == ([4], [2])


def test_writes_report_for_dataset_without_boxes():
    write_dataset_report(summarize_dataset({"train": create_model_labelled_dataset([[]])}), Path("page.html"))

    assert "classes with no object: red" in ParsedPage("page.html").text
