import json
from pathlib import Path

import pytest
import torch

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.pairing import ClassMapping
from cascade_hqp.data.schema import get_ground_truths
from cascade_hqp.data.writers import save_detection_dataset
from cascade_hqp.evaluation import evaluate_detector, evaluate_results
from cascade_hqp.io.provenance import compute_image_digests, save_training_images
from cascade_hqp.structures.boxes import to_box_tensor
from cascade_hqp.structures.detections import Detections
from tests.support.scenes import (
    MARKUP_NAME,
    SQUARES,
    ColorDetector,
    ParsedPage,
    run_cli,
    save_scene,
    write_coco,
)


def load_train_split(path):
    return load_detection_dataset(path)["train"]


def run_evaluate(*arguments):
    result = run_cli("evaluate", *arguments, "--json", "scores.json", "--overwrite")
    assert result.exit_code == 0, result.output
    return json.loads(Path("scores.json").read_text())


def test_ground_truths_follow_row_selection():
    ground_truths = get_ground_truths(load_train_split(write_coco(Path("data"))).select([2, 1]))

    assert [ground_truth.boxes_xyxy.tolist() for ground_truth in ground_truths] == [
        [],
        [list(SQUARES["red"]), list(SQUARES["blue"])],
    ]


def test_scores_held_out_split_by_default():
    splits = load_detection_dataset(write_coco(Path("data")))
    splits["validation"] = splits["train"].select([1])

    assert evaluate_detector(ColorDetector(), splits).scores["images"] == 1


def test_ap_includes_detections_below_threshold(color_detector):
    scores = run_evaluate("colours", write_coco(Path("data")))

    assert [scores["ap"], scores["voc07_map50"], scores["per_class"]["blue"]["ap"]] == pytest.approx(
        [1, 1, 1]
    )
    assert scores["at_threshold"]["recall"] == 0.75
    assert scores["at_threshold"]["miss_causes"]["low_score"] == 1


def test_matches_classes_by_name_and_lists_unmatched(color_detector):
    color_detector.class_names = ["Motorcycle", "dining table", "truck"]
    labels = write_coco(Path("data"), names=["motorbike", "diningtable", "car"])

    plain, mapped = (
        run_evaluate("colours", labels),
        run_evaluate("colours", labels, "--class-map", "truck = car"),
    )

    assert plain["unmatched_classes"] == {"dataset": ["car"], "model": ["truck"]}
    assert (plain["ap"], plain["per_class"]["car"]["ap"]) == (pytest.approx(1), None)
    assert mapped["per_class"]["car"]["ap"] == pytest.approx(1)
    assert "(see --class-map): car" in run_cli("evaluate", "colours", labels).output
    assert run_cli("evaluate", "colours", labels, "--class-map", "truck").exit_code == 2


def test_rejects_model_without_shared_class():
    with pytest.raises(InputError, match="--class-map"):
        evaluate_detector(ColorDetector(["x", "y", "z"]), load_train_split(write_coco(Path("data"))))


def test_merged_classes_deduplicate_boxes():
    duplicates = Detections(
        to_box_tensor([SQUARES["red"]] * 2), torch.tensor([0.9, 0.8]), torch.tensor([1, 0])
    )

    merged = ClassMapping(["car", "truck"], ["bus", "car"], {"truck": "car"}).remap_labels(duplicates)

    assert (merged.labels.tolist(), merged.scores.tolist()) == ([1], [pytest.approx(0.9)])


def test_each_results_format_scores_like_model(color_detector):
    labels = write_coco(Path("data"))
    expected = run_evaluate("colours", labels, "--save-results", "named.json")["per_class"]
    run_cli("detect", "data", "--model", "colours", "--threshold", 0, "--out", "out")
    rows = json.loads(Path("named.json").read_text())
    plain = [{key: row[key] for key in ("image_id", "category_id", "bbox", "score")} for row in rows]
    Path("ids.json").write_text(json.dumps(plain), encoding="utf-8-sig")
    # A COCO file whose ids mean other things than the dataset's.
    coco = {
        "images": [{"id": 150 - id_, "file_name": f"C:\\photos\\photo{id_}.png"} for id_ in (70, 80)],
        "categories": [{"id": 9 - row["category_id"], "name": row["category_name"]} for row in rows],
        "annotations": [
            r | {"image_id": 150 - r["image_id"], "category_id": 9 - r["category_id"]} for r in plain
        ],
    }
    Path("coco.json").write_text(json.dumps(coco))

    for file in ("named.json", "ids.json", "coco.json", "out/detections.jsonl"):
        assert run_evaluate(file, labels)["per_class"] == expected
    assert run_evaluate("ids.json", labels, "--limit", 1)["images"] == 1


def test_notes_report_empty_or_thresholded_results():
    dataset = load_train_split(write_coco(Path("data")))
    Path("none.json").write_text("[]")
    Path("cut.json").write_text(
        '[{"image_id": 70, "category_id": 7, "bbox": [16, 16, 40, 40], "score": 0.8}]'
    )

    empty, thresholded = evaluate_results("none.json", dataset), evaluate_results("cut.json", dataset)

    assert empty.scores["ap"] == 0
    assert "Never detected, so scored 0" in empty.notes[0]
    assert "The lowest score is 0.80" in thresholded.notes[-1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "r.json",
            '[{"image_id": 70, "category_id": 7, "bbox": [0, 0, 1, 1]}]',
            "result 1.*'score' is missing",
        ),
        ("r.json", '[{"image_id": 70, "category_id": 7, "bbox": [0, 0, 1, 1], "score": NaN}]', "not finite"),
        (
            "r.json",
            '[{"image_id": 1, "category_id": 7, "bbox": [0, 0, 1, 1], "score": 1}]',
            "ids 1 are not in",
        ),
        ("r.json", "[" * 100_000, "nested too deeply"),
        ("r.json", "7", "cannot read these detections"),
        ("r.jsonl", '\n{"file": "a.png"}', "r.jsonl:2"),
        ("r.jsonl", '{"file": "other.png", "detections": []}', "none of its images"),
    ],
    ids=range(7),
)
def test_rejects_malformed_results_file(name, content, message):
    Path(name).write_text(content)

    with pytest.raises(InputError, match=message):
        evaluate_results(name, load_train_split(write_coco(Path("data"))))


def write_two_splits():
    """Each split has its own `0000.png`, with one square."""
    for split, color in (("train", "red"), ("val", "lime")):
        save_scene(Path(f"data/{split}/images/0000.png"), color)
        Path(f"data/{split}/labels").mkdir()
        Path(f"data/{split}/labels/0000.txt").write_text(f"0 {92 / 128} {28 / 96} {40 / 128} {40 / 96}")
    Path("data/data.yaml").write_text("train: train/images\nval: val/images\nnames: [lime]")


@pytest.mark.parametrize("data", ["data", "parquet"])
@pytest.mark.parametrize("root", ["data", "/another/computer", "D:\\sets"])
def test_does_not_pair_same_file_name_across_splits(data, root):
    def compute_ap(*splits):
        detection = {"label": "lime", "score": 1, "box_xyxy": SQUARES["lime"]}
        rows = [
            {"file": f"{root}/{split}/images/0000.png", "detections": [detection] * (split == "val")}
            for split in splits
        ]
        Path("r.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return run_evaluate("r.jsonl", data)["ap"]

    write_two_splits()
    save_detection_dataset(load_detection_dataset("data"), "parquet")

    assert compute_ap("val") == compute_ap("train", "val") == pytest.approx(1)
    with pytest.raises(InputError, match="none of its images"):
        compute_ap("train")


def test_pairs_existing_file_by_pixel_content(color_detector):
    labels = write_coco(Path("data"))
    save_scene(Path("copies/photo70.png"), "red", "lime")
    save_scene(Path("others/photo70.png"), "red")
    for directory in ("copies", "others"):
        run_cli("detect", directory, "--model", "colours", "--out", f"{directory}-found")

    assert run_evaluate("copies-found/detections.jsonl", labels)["at_threshold"]["right"] == 2
    with pytest.raises(InputError, match="none of its images"):
        run_evaluate("others-found/detections.jsonl", labels)


def test_rejects_ambiguous_file_match():
    Path("r.jsonl").write_text("\n".join(f'{{"file": "{d}/photo70.png", "detections": []}}' for d in "ab"))

    with pytest.raises(InputError, match="Cannot tell"):
        evaluate_results("r.jsonl", load_train_split(write_coco(Path("data"))))


def test_training_images_are_scored_only_on_request(color_detector):
    labels = write_coco(Path("data"))
    Path("colours").mkdir()
    save_training_images(
        Path("colours"), compute_image_digests([save_scene(Path("renamed.png"), "red", "lime")])
    )

    held_out, first = run_evaluate("colours", labels), run_evaluate("colours", labels, "--limit", 1)
    with_training_images = run_evaluate("colours", labels, "--include-training-images")

    assert (held_out["images"], held_out["training_images"]) == (2, {"left_out": 1, "scored": 0})
    assert [first["per_class"][name]["objects"] for name in SQUARES] == [1, 0, 1]
    assert (with_training_images["images"], with_training_images["training_images"]) == (
        3,
        {"left_out": 0, "scored": 1},
    )
    assert "Left out 1 images that the model was trained on" in run_cli("evaluate", "colours", labels).output

    save_training_images(Path("colours"), compute_image_digests(Path("data").glob("*.png")))
    with pytest.raises(InputError, match=r"(?s)trained on all 3 images.*--include-training-images"):
        run_cli("evaluate", "colours", labels)


def test_rejects_crowd_only_dataset_with_hint(color_detector):
    labels = write_coco(Path("data"))
    labels.write_text(labels.read_text().replace('"bbox"', '"iscrowd": 1, "bbox"'))

    with pytest.raises(InputError, match="--crowds-as-objects"):
        run_cli("evaluate", "colours", labels)
    assert run_evaluate("colours", labels, "--crowds-as-objects")["ap"] == pytest.approx(1)


def test_notes_report_exceeded_max_detections():
    labels = write_coco(Path("data"))
    boxes = [{"image_id": 70, "category_id": 7, "bbox": [i % 15 * 8, i // 15 * 8, 6, 6]} for i in range(150)]
    annotations = [box | {"id": i} for i, box in enumerate(boxes)]
    labels.write_text(json.dumps(json.loads(labels.read_text()) | {"annotations": annotations}))
    Path("r.json").write_text(json.dumps([box | {"score": 0.05} for box in boxes]))

    assert "leave out 50 detections beyond 100" in run_cli("evaluate", "r.json", labels).output
    assert run_evaluate("r.json", labels, "--max-detections", 150)["ap"] == pytest.approx(1)


def test_overwrite_replaces_earlier_scores_but_not_inputs(color_detector):
    labels = write_coco(Path("data"))
    Path("colours").mkdir()
    Path("colours/config.json").write_text("{}")
    outputs = ["--json", "colours/scores.json", "--save-results", "colours/found.json", "--overwrite"]

    for output in (["--json", "colours/config.json"], ["--save-results", labels]):
        with pytest.raises(InputError, match="would replace the input"):
            run_cli("evaluate", "colours", "data", *output, "--overwrite")
    assert [run_cli("evaluate", "colours", "data", *outputs).exit_code for _ in range(2)] == [0, 0]


def test_output_needs_overwrite_and_never_replaces_input(color_detector):
    labels = write_coco(Path("data"))
    Path("mine.html").write_text("mine")

    for command in (["evaluate", "colours", labels], ["inspect", labels]):
        with pytest.raises(InputError, match="already exists"):
            run_cli(*command, "--html", "mine.html")
        with pytest.raises(InputError, match="would replace the input"):
            run_cli(*command, "--html", labels, "--overwrite")
    assert Path("mine.html").read_text() == "mine"


@pytest.mark.parametrize("command", [["evaluate", "colours"], ["inspect"]])
def test_reports_are_self_contained_and_escape_names(color_detector, command):
    color_detector.class_names[2] = MARKUP_NAME

    result = run_cli(
        *command,
        write_coco(Path("<b>data\x1b[2J"), names=["red", "lime", MARKUP_NAME]),
        "--html",
        "page.html",
    )

    page = ParsedPage("page.html")
    assert "\x1b" not in result.output
    assert "[bold]" in result.output
    assert MARKUP_NAME in page.text
    assert "<b>data" in page.text
    assert "script" not in page.tags
    assert {source.partition(";")[0] for source in page.sources} == {"data:image/jpeg", "data:image/svg+xml"}
