import csv
import json
import shutil
from pathlib import Path, PureWindowsPath

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_masks

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.results_paths import read_model_name
from cascade_hqp.drawing import get_class_color
from cascade_hqp.io.sources import find_input_images, find_inputs, to_absolute_path
from cascade_hqp.prediction import predict_files
from cascade_hqp.prediction.visualization import get_visualization_paths
from cascade_hqp.structures.masks import Masks
from tests.support.scenes import (
    MARKUP_NAME,
    SQUARES,
    ColorDetector,
    create_scene,
    read_json_lines,
    run_cli,
    save_scene,
    write_coco,
)
from tests.support.videos import create_noise_frames, write_video


@pytest.fixture
def detect(color_detector):
    return lambda *arguments: run_cli("detect", "--model", ColorDetector.name, *arguments)


def test_prints_draws_and_saves_to_new_directory(detect):
    save_scene(Path("photo.png"), "red", "blue")

    first, second = detect("photo.png"), detect(".")

    assert "red  0.90  [16, 16, 56, 56]" in first.output
    assert "blue" not in first.output
    assert Image.open("detections/photo.png").getpixel((16, 50)) == get_class_color(0)
    detection = {"label": "red", "category_id": 1, "score": 0.9, "box_xyxy": [16, 16, 56, 56]}
    expected = [{"file": "photo.png", "width": 128, "height": 96, "detections": [detection]}]
    assert read_json_lines(Path("detections/detections.jsonl")) == expected
    assert read_json_lines(Path("detections-2/detections.jsonl")) == expected
    assert read_model_name(Path("detections/detections.jsonl")) == ColorDetector.name
    assert first.exit_code == second.exit_code == 0


def test_threshold_overrides_checkpoint_threshold(detect):
    save_scene(Path("a.png"), *SQUARES)

    assert "1 red, 1 lime, 1 blue" in detect("a.png", "--threshold", 0, "--no-draw").output
    assert not Path("detections/a.png").exists()


def test_reports_unreadable_files_and_continues(detect):
    for name in "abd":
        save_scene(Path(f"in/{name}.jpg"), "red")
    Path("in/b.jpg").write_bytes(Path("in/b.jpg").read_bytes()[:700])
    Path("in/c.mp4").write_text("not a video")
    Path("in/._a.jpg").write_text("a resource fork")

    result = detect("in", "--out", "out")

    assert result.exit_code == 1
    assert all(part in result.stderr for part in ("b.jpg", "c.mp4", "2 of 4"))
    assert [row["file"] for row in read_json_lines(Path("out/detections.jsonl"))] == ["in/a.jpg", "in/d.jpg"]


def test_equal_file_names_do_not_collide(detect):
    names = ["x/a.jpg", "x/a.PNG", "y/a.jpg", "y/a.bmp", "y/a.bmp.jpg"]
    for name in names:
        save_scene(Path(name), "red")

    detect("x", "y", "x/../y/a.jpg", "--out", "out")

    assert len(list(Path("out").glob("[xy]/*"))) == len(read_json_lines(Path("out/detections.jsonl"))) == 5


DIRECTORIES, FILES = (
    ["", "../", "x/", "X/"],
    ["a.jpg", "a.JPG", "a-2.jpg", "a.bmp", "a.bmp.jpg", "a.avi", "a.avi.mp4"],
)


@given(
    st.lists(st.sampled_from([directory + file for directory in DIRECTORIES for file in FILES]), min_size=1)
)
def test_visualization_paths_are_unique_and_relative(paths):
    names = get_visualization_paths([to_absolute_path(Path(path)) for path in paths])

    assert len({str(name).casefold() for name in names}) == len(names)
    assert not any(name.is_absolute() or ".." in name.parts for name in names)


def test_overwrite_is_required_and_protects_inputs(detect):
    original = save_scene(Path("in/a.png"), "red").read_bytes()
    save_scene(Path("out/a.png"), "blue")

    with pytest.raises(InputError, match="already exists"):
        detect("in", "--out", "out")
    with pytest.raises(InputError, match="would replace the input"):
        detect("in", "--out", "in", "--overwrite")
    detect("in", "--out", "out", "--overwrite")

    assert Path("in/a.png").read_bytes() == original
    assert Image.open("out/a.png").getpixel((40, 40)) == (255, 0, 0)


@pytest.mark.parametrize(("path", "message"), [("nowhere.jpg", "does not exist"), (".", "holds no images")])
def test_rejects_missing_input_before_writing(detect, path, message):
    with pytest.raises(InputError, match=message):
        detect(path)
    assert not list(Path().iterdir())


def test_names_are_escaped(detect, color_detector):
    color_detector.class_names[0] = MARKUP_NAME
    save_scene(Path("in/\x1b[2J.png"), "red")

    result = detect("in", "--out", "out")

    assert "\x1b" not in result.output
    assert "<script>" in result.output
    assert read_json_lines(Path("out/detections.jsonl"))[0]["detections"][0]["label"] == MARKUP_NAME
    assert sorted(path.name for path in Path().iterdir()) == ["in", "out"]


def test_coco_results_use_training_or_dataset_ids(detect):
    def read_ids(directory):
        return [
            (row["image_id"], row["category_id"])
            for row in json.loads(Path(directory, "detections.json").read_text())
        ]

    save_scene(Path("000139.png"), "red", "lime")
    labels = write_coco(Path("data"))

    detect("000139.png", "--format", "coco", "--out", "own")
    detect("data", "--ids-from", labels, "--out", "theirs")

    assert read_ids("own") == [(139, 1), (139, 3)]
    assert read_ids("theirs") == [(70, 7), (70, 5), (80, 7)]
    with pytest.raises(InputError, match="no id for 000139"):
        detect("000139.png", "--ids-from", labels)


def test_video_keeps_colors_and_timestamps(detect):
    write_video("12:30.mkv", [create_scene("red", size=(129, 97))] * 5)

    detect("12:30.mkv", "--out", "out", "--stride", 2)

    rows = read_json_lines(Path("out/detections.jsonl"))
    assert [(row["frame"], row["seconds"]) for row in rows] == [(0, 0), (2, 0.2), (4, 0.4)]
    assert [[detection["label"] for detection in row["detections"]] for row in rows] == [["red"]] * 3
    with av.open("out/12:30.mkv.mp4") as container:
        frames = list(container.decode(video=0))
        assert container.duration / av.time_base == pytest.approx(0.6, abs=0.01)
    assert [frame.time for frame in frames] == pytest.approx([0, 0.2, 0.4])
    assert frames[1].to_image().getpixel((36, 40)) == pytest.approx((255, 0, 0), abs=12)


def test_truncated_video_keeps_valid_frames_and_is_reported(detect):
    write_video("cut.mp4", create_noise_frames(20))
    Path("cut.mp4").write_bytes(Path("cut.mp4").read_bytes()[:-20_000])

    result = detect("cut.mp4", "--out", "out")

    assert result.exit_code == 1
    assert "cut.mp4" in result.stderr
    assert 0 < len(read_json_lines(Path("out/detections.jsonl"))) < 20


def test_prefetches_two_batches():
    files = iter([save_scene(Path("a.png"), "red")] * 100)

    next(predict_files(ColorDetector(), files, batch_size=4))

    assert len(list(files)) == 92


def test_boxes_of_reduced_image_use_original_pixels(detect):
    image = Image.new("RGB", (4200, 200))
    image.paste("red", (4000, 40, 4100, 160))
    image.save("wide.png")

    detect("wide.png", "--out", "out")

    assert read_json_lines(Path("out/detections.jsonl"))[0]["detections"][0]["box_xyxy"] == [
        4000,
        40,
        4100,
        160,
    ]
    assert Image.open("out/wide.png").getpixel((2001, 70)) == get_class_color(0)


def test_windows_drives_get_separate_directories():
    files = [PureWindowsPath(path) for path in (r"C:\in\a.jpg", r"D:\in\a.jpg", r"\\nas\photos\a.jpg")]

    assert get_visualization_paths(files) == [Path("C/in/a.jpg"), Path("D/in/a.jpg"), Path("nasphotos/a.jpg")]


def test_find_inputs_skips_moved_visualizations(detect, caplog):
    inputs = [save_scene(Path(f"in/a.{kind}"), "red") for kind in ("jpg", "png")]
    inputs.append(write_video("in/b.mp4", [create_scene("red")]))
    detect("in", "--out", "out")
    for path in inputs:
        Path("out", path.name).rename(f"in/moved-{path.name}")
    Path("in/old").mkdir()
    shutil.copy("in/moved-a.jpg", "in/old/a.jpg")
    Path("in/raw.cr2").touch()

    assert find_inputs(["in"]) == inputs
    assert "4 drawn by `detect` (moved-a.jpg, ...); 1 of other types (raw.cr2)" in caplog.text
    assert find_input_images(Path("in")) == inputs[:2]
    assert find_inputs(["in/moved-a.jpg"]) == [Path("in/moved-a.jpg")]
    with pytest.raises(InputError, match="no images, only these files: 1 drawn"):
        find_input_images(Path("in/old"))


def record_inputs(monkeypatch, detector, *, fail_after=None, error=KeyboardInterrupt):
    """Return a list to which each later input image of `detector` is appended."""
    input_images = []

    def detect(images, proposals):
        if len(input_images) == fail_after:
            raise error
        input_images.extend(images)
        return ColorDetector.detect(detector, images, proposals)

    monkeypatch.setattr(detector, "detect", detect)
    return input_images


def read_result_stems(directory):
    text = next(Path(directory).glob("detections.*")).read_text()
    if text.startswith("\ufeff"):
        return [Path(row["file"]).stem for row in csv.DictReader(text[1:].splitlines())]
    rows = json.loads(text) if text.startswith("[") else map(json.loads, text.splitlines())
    return [Path(row.get("file") or row["file_name"]).stem for row in rows]


@pytest.mark.parametrize("results_format", ["jsonl", "coco", "csv"])
@pytest.mark.parametrize(
    ("modify_files", "reprocessed_count"),
    [
        (lambda: None, 2),
        (lambda: save_scene(Path("in/b.png"), "lime"), 4),
        (lambda: Path("out/c.png").unlink(), 3),
        (lambda: next(Path("out").glob("detections.*")).unlink(), 5),
    ],
    ids=["nothing", "input-edited", "copy-deleted", "results-deleted"],
)
def test_interrupted_run_keeps_results_and_resumes(
    detect, color_detector, monkeypatch, results_format, modify_files, reprocessed_count
):
    for name in "abcde":
        save_scene(Path(f"in/{name}.png"), "red")
    command = ["in", "--out", "out", "--format", results_format, "--batch-size", 1]
    record_inputs(monkeypatch, color_detector, fail_after=3)

    assert detect(*command).exit_code == 130
    assert read_result_stems("out") == list("abc")

    modify_files()
    input_images = record_inputs(monkeypatch, color_detector)

    assert "Found 5 " in detect(*command).output
    assert (read_result_stems("out"), len(input_images)) == (list("abcde"), reprocessed_count)


def test_resume_rejects_other_settings_and_reports_truncation_again(detect, color_detector, monkeypatch):
    cut = write_video("a.mkv", create_noise_frames(20))
    cut.write_bytes(cut.read_bytes()[:-20_000])
    command = [cut, write_video("b.mkv", create_noise_frames(20)), "--out", "out", "--batch-size", 1]
    record_inputs(monkeypatch, color_detector, fail_after=20, error=MemoryError)
    with pytest.raises(MemoryError):
        detect(*command)
    record_inputs(monkeypatch, color_detector)

    assert len(read_result_stems("out")) == 20
    with pytest.raises(InputError, match="threshold was None"):
        detect(*command, "--threshold", 0.9)
    assert "a.mkv is cut short" in detect(*command).stderr
    assert read_result_stems("out").count("b") == 20


def test_overwrite_replaces_results_but_not_labels(detect):
    labels = write_coco(Path("data")).rename("data/detections.json")
    original, command = labels.read_bytes(), ["data/photo70.png", "--ids-from", labels, "--overwrite"]

    with pytest.raises(InputError, match="would replace the input"):
        detect(*command, "--out", "data", "--no-draw")

    assert [detect(*command, "--out", "data/found").exit_code for _ in range(2)] == [0, 0]
    assert labels.read_bytes() == original


def test_masks_are_drawn_and_saved_with_their_boxes(detect, monkeypatch):
    def fill_boxes(image, boxes, *_):
        crops = [(np.ones((40, 40), bool), box[:2]) for box in boxes.int().tolist()]
        return Masks.from_crops((image.width, image.height), crops)

    monkeypatch.setattr("cascade_hqp.detector.masks.segment_boxes", fill_boxes)
    labels = write_coco(Path("data"), names=["other", "lime", "blue"])

    detect("data/photo70.png", "--masks", "--out", "lines")
    detect("data/photo70.png", "--masks", "--out", "coco", "--ids-from", labels)

    detections = read_json_lines(Path("lines/detections.jsonl"))[0]["detections"]
    detections += json.loads(Path("coco/detections.json").read_text())
    boxes = [coco_masks.toBbox(row["segmentation"]).tolist() for row in detections]
    assert boxes == [[16, 16, 40, 40], [72, 8, 40, 40], [72, 8, 40, 40]]
    assert Image.open("lines/photo70.png").getpixel((36, 40)) != (255, 0, 0)


def test_warns_at_detection_limit(detect, color_detector, monkeypatch):
    (detections,) = color_detector(create_scene("red"))
    monkeypatch.setattr(color_detector, "detect", lambda *_: [detections.concatenate([detections] * 100)])
    save_scene(Path("a.png"), "red")

    monkeypatch.setattr(ColorDetector, "detection_limit", 100)
    assert "raise --max-detections above 100" in detect("a.png").stderr
    monkeypatch.setattr(ColorDetector, "detection_limit", 300)
    assert not detect("a.png").stderr


def test_classes_option_runs_open_vocabulary_model(owl):
    labels = write_coco(Path("data"))

    run_cli("detect", "data/photo70.png", "--model", owl, "--classes", "red,lime=dog", "--threshold", 0)
    run_cli("evaluate", owl, labels, "--classes", "red,lime=dog", "--json", "scores.json")

    detections = read_json_lines(Path("detections/detections.jsonl"))[0]["detections"]
    assert {row["label"] for row in detections} == {"red", "lime"}
    assert json.loads(Path("scores.json").read_text())["unmatched_classes"]["dataset"] == ["blue"]


def test_tiles_option_tiles_image_and_excludes_cqtr(detect, color_detector, monkeypatch):
    create_scene("red", size=(600, 600)).save("a.png")
    input_images = record_inputs(monkeypatch, color_detector)

    assert "a.png: 1 red" in detect("a.png", "--tile-size", 300).output
    assert len(input_images) >= 5
    assert detect("a.png", "--tiles", "--cqtr-paper").exit_code == 2


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png"])
def test_multi_frame_images_are_detected_as_videos(detect, caplog, name):
    create_scene("red").save(name, save_all=True, append_images=[create_scene("lime"), create_scene()])

    detect(name, "--out", "out")
    detect(name, "--out", "coco", "--format", "coco", "--no-draw")

    rows = read_json_lines(Path("out/detections.jsonl"))
    labels = [(row["frame"], [detection["label"] for detection in row["detections"]]) for row in rows]
    assert labels == [(0, ["red"]), (1, ["lime"]), (2, [])]
    with av.open(f"out/{name}.mp4") as container:
        assert len(list(container.decode(video=0))) == 3
    assert [row["category_name"] for row in json.loads(Path("coco/detections.json").read_text())] == ["red"]
    assert f"only the first frame of {name}" in caplog.text


def test_csv_has_row_per_box_and_escapes_formulas(detect, color_detector):
    color_detector.class_names[:2] = ["=1+1", 'Möwe, "grau"']
    save_scene(Path("@a.png"), "red", "lime")
    write_video("b.mkv", [create_scene(), create_scene("red")])

    detect("@a.png", "b.mkv", "--format", "csv", "--no-draw", "--out", "out")

    with Path("out/detections.csv").open(encoding="utf-8-sig", newline="") as stream:
        assert list(map("|".join, csv.reader(stream))) == [
            "file|frame|seconds|width|height|label|category_id|score|xmin|ymin|xmax|ymax",
            "'@a.png|||128|96|'=1+1|1|0.9|16.0|16.0|56.0|56.0",
            '\'@a.png|||128|96|Möwe, "grau"|3|0.6|72.0|8.0|112.0|48.0',
            "b.mkv|1|0.1|128|96|'=1+1|1|0.9|16.0|16.0|56.0|56.0",
        ]


def test_coco_results_keep_string_image_ids(detect):
    labels = write_coco(Path("data"))
    document = json.loads(labels.read_text())
    for image in document["images"]:
        image["id"] = f"img_{image['id']}"
    for annotation in document["annotations"]:
        annotation["image_id"] = f"img_{annotation['image_id']}"
    labels.write_text(json.dumps(document))

    detect("data", "--ids-from", labels, "--no-draw", "--out", "out")

    results = json.loads(Path("out/detections.json").read_text())
    assert [result["image_id"] for result in results] == ["img_70", "img_70", "img_80"]
