import os
import shutil
import sys

import pytest
from datasets import load_dataset
from PIL import Image

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.loading import load_detection_dataset
from cascade_hqp.data.schema import class_names
from cascade_hqp.detector import Detector
from cascade_hqp.labeling.verifier import ClassVerifier
from cascade_hqp.synthesis import label
from cascade_hqp.synthesis.label import label_photos
from tests.support.scenes import ColorDetector, save_scene
from tests.support.tiny import create_noise_image, save_tiny_checkpoint


@pytest.fixture
def image_directory(tmp_path):
    directory = tmp_path / "photos"
    (directory / "trip").mkdir(parents=True)
    for seed, name in enumerate(["a.jpg", "a.PNG", "trip/a.jpg"]):
        create_noise_image(60, 40, seed).save(directory / name)
    return directory


def test_output_loads_with_datasets_and_own_reader(image_directory, owl, cli, tmp_path):
    output_directory = tmp_path / "out"
    options = ["--classes", "cat, tvmonitor,", "--annotator", owl, "--threshold", 0.1]

    result = cli("label", image_directory, "--out", output_directory, *options)

    assert "holds 3 images" in result.stdout
    dataset = load_dataset(str(output_directory))["train"]
    assert dataset["file_name"] == ["a.PNG", "a.jpg", "trip/a.jpg"]
    assert dataset[0]["image"].tobytes() == create_noise_image(60, 40, 1).tobytes()
    assert dataset[0]["prompt"] == "cat, television"
    assert all(min(objects["score"]) >= 0.1 for objects in dataset["objects"])
    assert class_names(load_detection_dataset(output_directory)["train"]) == ["cat", "tvmonitor"]
    card = (output_directory / "README.md").read_text()
    assert "labels are model-made" in card
    assert owl not in card


def test_keeps_images_without_detections(image_directory, dino, read_rows, tmp_path):
    summary = label_photos(image_directory, ["cat"], tmp_path / "out", annotator=dino, threshold=1)

    assert (summary.images, summary.boxes, summary.events) == (3, 0, {"Kept with nothing found": 3})
    assert [row["objects"]["bbox"] for row in read_rows(tmp_path / "out")] == [[], [], []]


def test_exif_rotated_image_gets_upright_boxes(owl, read_rows, tmp_path):
    (tmp_path / "photos").mkdir()
    upright, exif = create_noise_image(60, 40), Image.Exif()
    exif[274] = 6
    upright.save(tmp_path / "photos/upright.png")
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photos/turned.png", exif=exif)

    label_photos(tmp_path / "photos", "cat", tmp_path / "out", annotator=owl, threshold=0)

    rotated, upright_row = read_rows(tmp_path / "out")
    assert (rotated["width"], rotated["height"]) == (60, 40)
    assert rotated["objects"]["bbox"] == upright_row["objects"]["bbox"] != []


def test_unreadable_files_are_reported_and_removable(image_directory, owl, cli, read_rows, caplog, tmp_path):
    (image_directory / "cut.jpg").write_bytes((image_directory / "a.jpg").read_bytes()[:-400])
    (image_directory / "gone.jpg").symlink_to("nowhere.jpg")
    command = [
        "label",
        image_directory,
        "--classes",
        "cat",
        "--annotator",
        owl,
        "--verifier",
        "none",
        "--out",
        "out",
    ]

    result = cli(*command)

    assert result.exit_code == 1
    assert "Skipped as unreadable: 2" in result.stdout
    assert all(name in caplog.text + result.output for name in ("cut.jpg", "gone.jpg"))
    assert len(read_rows(tmp_path / "out")) == 3
    (image_directory / "cut.jpg").unlink()
    (image_directory / "gone.jpg").unlink()
    assert cli(*command).exit_code == 0


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems have no such names.")
def test_latin_1_names_are_labelled_and_may_be_renamed(read_rows, tmp_path):
    first, _ = (
        save_scene(tmp_path / os.fsdecode(name), "red") for name in (b"p/caf\xe8.png", b"p/caf\xe9.png")
    )

    label_photos("p", out="out", annotator=ColorDetector())

    assert [row["file_name"] for row in read_rows(tmp_path / "out")] == ["caf%E8.png", "caf%E9.png"]
    first.rename("p/cafe.png")
    assert label_photos("p", out="out", annotator=ColorDetector()).boxes == 2


def test_trained_detector_needs_no_classes_and_skips_drawn_outputs(color_detector, cli, read_rows, tmp_path):
    save_scene(tmp_path / "photos/a.png", "red", "lime")
    cli("detect", "photos", "--out", "photos/found")
    assert (tmp_path / "photos/found/a.png").exists()

    result = cli("label", "photos", "--annotator", "runs/model", "--out", "out")

    (row,) = read_rows(tmp_path / "out")
    assert row["objects"]["bbox"] == [[16, 16, 40, 40], [72, 8, 40, 40]]
    assert row["objects"]["score"] == pytest.approx([0.9, 0.6])
    assert result.stdout.split("\n")[-4].split() == ["red", "1", "0", "0.300"]


def test_warns_about_undetected_class(tmp_path, caplog):
    save_scene(tmp_path / "photos/a.png", "red", "blue")

    summary = label_photos("photos", annotator=ColorDetector())

    assert [counts.boxes for counts in summary.classes.values()] == [1, 0, 0]
    assert "found nothing of lime, blue" in caplog.text
    assert "cascade-hqp teach" in caplog.text


def test_warns_about_class_confirmed_only_by_verifier(image_directory, owl, siglip, caplog):
    detector = Detector.from_pretrained(owl, classes="cat")
    detector.score_threshold = 0.75  # The tiny model peaks at 0.64.

    summary = label_photos(image_directory, annotator=detector, verifier=siglip)

    assert summary.boxes
    assert "barely sees cat" in caplog.text


def test_classes_select_and_rename_trained_classes(read_rows, tmp_path):
    save_scene(tmp_path / "photos/a.png", "red", "lime")

    summary = label_photos("photos", "green=Lime", "out", annotator=ColorDetector())

    assert list(summary.classes) == ["green"]
    objects = read_rows(tmp_path / "out")[0]["objects"]
    assert (objects["bbox"], objects["category"]) == ([[72, 8, 40, 40]], [0])
    with pytest.raises(InputError, match=r"'pink'\. It knows red, lime, blue"):
        label_photos("photos", "red,pink", "other", annotator=ColorDetector())
    with pytest.raises(InputError, match="--classes"):
        label_photos("photos", out="other")


def test_local_checkpoint_is_identified_by_weights(image_directory, cli, tmp_path):
    save_tiny_checkpoint(tmp_path / "model")
    assert "holds 3 images" in cli("label", image_directory, "--annotator", "model", "--out", "out").stdout
    assert class_names(load_detection_dataset("out")["train"]) == ["red", "blue"]

    shutil.copytree("model", "moved")
    assert label_photos(image_directory, out="out", annotator="moved").images == 3
    save_tiny_checkpoint(tmp_path / "model", trained=False)
    with pytest.raises(InputError, match="annotator was"):
        label_photos(image_directory, out="out", annotator="model")


def test_labels_are_independent_of_sharding_and_regeneration(
    image_directory, owl, siglip, read_rows, tmp_path, monkeypatch
):
    def label_into(output_directory):
        label_photos(image_directory, "cat,dog", output_directory, annotator=owl, verifier=siglip)
        return read_rows(tmp_path / output_directory)

    unsharded = label_into("whole")
    monkeypatch.setattr(label, "_SHARD_SIZE", 1)

    assert label_into("sharded") == unsharded
    (tmp_path / "sharded/data/train-00001.parquet").unlink()
    assert label_into("sharded") == unsharded
    assert all(row["objects"]["bbox"] for row in unsharded)


def test_tiled_detections_are_verified(image_directory, owl, siglip, cli, monkeypatch):
    verify_boxes = ClassVerifier.__call__
    verified = []

    def record_box_count(verifier, image, boxes):
        verified.append(len(boxes))
        return verify_boxes(verifier, image, boxes)

    monkeypatch.setattr(ClassVerifier, "__call__", record_box_count)

    cli(
        "label",
        image_directory,
        "--classes=cat,dog",
        "--annotator",
        owl,
        "--verifier",
        siglip,
        "--tile-size=32",
        "--out=out",
    )

    assert len(verified) == 3
    assert min(verified) > 1


def test_unloadable_verifier_raises_error(image_directory, owl, tmp_path):
    with pytest.raises(InputError, match=r"(?s)google/siglip.*--verifier none"):
        label_photos(image_directory, "cat", "out", annotator=owl)
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match="must be SigLIP"):
        label_photos(image_directory, "cat", "other", annotator=owl, verifier=owl)


def test_rejects_directory_without_images(owl, tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="holds no images"):
        label_photos(tmp_path, "cat", tmp_path / "out", annotator=owl, verifier=None)
    assert not (tmp_path / "out").exists()


def test_changed_images_or_class_order_prevent_resume(image_directory, owl, tmp_path):
    label_photos(image_directory, "cat,dog", tmp_path / "out", annotator=owl, verifier=None)
    with pytest.raises(InputError, match="classes was"):
        label_photos(image_directory, "dog,cat", tmp_path / "out", annotator=owl, verifier=None)
    create_noise_image(60, 40, 9).save(image_directory / "a.PNG")
    with pytest.raises(InputError, match="photos was"):
        label_photos(image_directory, "cat,dog", tmp_path / "out", annotator=owl, verifier=None)
