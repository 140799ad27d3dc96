"""The whole server over HTTP, with models that classify by color."""

import io
import json
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import ExifTags, Image

from cascade_hqp.core.errors import InputError
from cascade_hqp.data.formats.project import BoxLabel
from cascade_hqp.teach.suggestions import Predictions
from tests.support.teaching import (
    ColorModels,
    TeachClient,
    create_box,
    run_teach_server,
    wait_until,
    write_coco,
    write_images,
)

RED_BOX, OTHER_RED_BOX, BLUE_BOX = (10, 10, 50, 40), (70, 10, 110, 40), (10, 70, 50, 110)


def read_directory_state(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*")}


def download_archive(client, kind):
    status, body = client.call_api("GET", f"downloads/{client.post('downloads', kind=kind)}")
    assert status == 200
    return zipfile.ZipFile(io.BytesIO(body))


def test_drafts_affect_suggestions_but_not_the_checkpoint(image_directory):
    before = read_directory_state(image_directory)
    with run_teach_server(image_directory, models=ColorModels(phrases=["red", "blue"])) as client:
        ids = client.get_image_ids()
        client.post(f"images/{ids['0.png']}/edits", put=[create_box("a", RED_BOX)])
        wait_until(lambda: client.get_suggested_boxes(ids["0.png"]) == [(1, *OTHER_RED_BOX)])
        wait_until(
            lambda: client.get_suggested_boxes(ids["1.png"]) == [(1, 11, 10, 51, 40), (1, 71, 10, 111, 40)]
        )
        assert b"no model yet" in client.call_api("POST", "downloads", {"kind": "model"})[1]

        client.post(
            f"images/{ids['1.png']}/edits", put=[create_box("a", (11, 70, 51, 110), 2)], confirmed=True
        )
        client.post("auto-labeling", confidence=0.5)
        wait_until(lambda: client.get("status")["states"] == {"confirmed": 1, "model": 3})
        assert client.get_image_names(category=1) == ["0.png"]
        coco = json.loads(download_archive(client, "coco").read("annotations/instances_train.json"))
        assert sorted(
            (a["category_id"], a["bbox"][0], round(a["score"], 3)) for a in coco["annotations"]
        ) == [
            (1, 10, 1),
            *[(2, 10, 0.9), (2, 11, 1), (2, 12, 0.9), (2, 13, 0.9)],
        ]
        yolo = download_archive(client, "yolo").read("labels/train/1.txt").split()
        assert list(map(float, yolo)) == pytest.approx([1, 31 / 200, 90 / 120, 40 / 200, 40 / 120], abs=1e-6)
        assert json.loads(download_archive(client, "model").read("config.json"))["images"] == ["1.png"]

        client.put("classes/2", name="navy")
        client.post(f"images/{ids['2.png']}/edits", confirmed=True)
        assert client.get_image_names(only="empty") == ["2.png"]
    # Stopping brings the checkpoint up to date.
    checkpoint = json.loads(Path("project/model/config.json").read_text())
    assert checkpoint == {"classes": ["red", "navy"], "images": ["1.png", "2.png"]}
    assert read_directory_state(image_directory) == before


def test_flags_imported_label_issues_and_persists_corrections(tmp_path):
    source = write_coco(tmp_path / "data", 9)
    document = json.loads((source / "labels.json").read_text())
    document["annotations"][0]["category_id"] = 7
    del document["annotations"][5], document["annotations"][-3:], document["images"][-1]
    document["annotations"][-1]["iscrowd"] = 1
    (source / "labels.json").write_text(json.dumps(document))
    before = read_directory_state(source)
    with run_teach_server(source) as client:
        wait_until(lambda: not client.get("status")["importing"])
        wait_until(lambda: client.get_image_names(only="flagged") == ["0.png", "1.png"])
        ids = client.get_image_ids()
        assert client.get("first") == ids["8.png"]
        assert client.get(f"images/{ids['0.png']}")["label_issues"] == {"b0": 3}
        wait_until(lambda: client.get_suggested_boxes(ids["1.png"]) == [(7, 11, 70, 51, 110)])
        client.post(f"images/{ids['0.png']}/edits", put=[create_box("b0", RED_BOX, 3)])
        client.post(f"images/{ids['1.png']}/edits", reviewed=True)
        assert client.get_image_names(only="flagged") == []
    with run_teach_server(source) as client:
        wait_until(lambda: not client.get("status")["importing"])
        client.post(f"images/{ids['8.png']}/edits", confirmed=True)
        coco = json.loads(download_archive(client, "coco").read("annotations/instances_train.json"))
    assert [image["id"] for image in coco["images"]] == list(range(100, 109))
    assert [a["category_id"] for a in coco["annotations"][:3]] == [3, 3, 7]
    assert coco["annotations"][-1]["iscrowd"] == 1
    assert read_directory_state(source) == before


def test_suggests_model_labels_until_their_class_is_established(tmp_path):
    source = write_coco(tmp_path / "data", 6, score=0.4)
    with run_teach_server(source) as client:
        wait_until(lambda: client.get("status")["states"] == {"model": 6})
        ids = client.get_image_ids()
        assert not client.get("status")["trainable"]
        assert client.get_suggested_boxes(ids["0.png"]) == [
            (3, *RED_BOX),
            (3, *OTHER_RED_BOX),
            (7, *BLUE_BOX),
        ]
        for number in range(1, 6):  # They call the blue objects red, and leave the red ones out.
            client.post(
                f"images/{ids[f'{number}.png']}/edits", put=[create_box("a", BLUE_BOX, 3)], confirmed=True
            )
        wait_until(lambda: client.get_suggested_boxes(ids["0.png"]) == [(3, *BLUE_BOX)])


def test_uses_initial_model_and_reports_load_failure(image_directory):
    class InitialDetector:
        def detect(self, path):
            return Predictions([BoxLabel(**create_box("f", RED_BOX), score=0.2)], threshold=0.1)

    with run_teach_server(image_directory, models=ColorModels(InitialDetector(), ["red"])) as client:
        first = client.get("first")
        client.post(f"images/{first}/focus")
        assert wait_until(lambda: client.get_suggested_boxes(first)) == [(1, *RED_BOX)]

    class OfflineModels(ColorModels):
        def load_models(self):
            raise InputError("No connection.")

    with run_teach_server(image_directory, models=OfflineModels()) as client:
        assert wait_until(lambda: client.get("status")["problems"]) == [
            "Loading the models failed. No connection."
        ]
        assert client.post(f"images/{first}/edits", put=[create_box("a", RED_BOX)])["state"] == "draft"


def test_skips_unreadable_images_and_applies_exif_orientation(tmp_path):
    image_directory = write_images(tmp_path / "source", 1)
    (image_directory / "cut.png").write_bytes((image_directory / "0.png").read_bytes()[:150])
    (image_directory / "empty.jpg").touch()
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "Someone"})
    Image.new("RGB", (40, 20)).save(image_directory / "turned.jpg", exif=exif)
    with run_teach_server(image_directory) as client:
        wait_until(lambda: client.get_image_names(state="damaged") == ["cut.png", "empty.jpg"])
        ids = client.get_image_ids()
        assert "cut.png: cannot read" in client.get(f"images/{ids['cut.png']}")["read_error"]
        assert client.call_api("POST", f"images/{ids['cut.png']}/edits", {"confirmed": True})[0] == 400
        assert client.get(f"images/{ids['0.png']}")["next"] == ids["turned.jpg"]
        served = Image.open(io.BytesIO(client.call_api("GET", f"images/{ids['turned.jpg']}/image")[1]))
        assert list(served.size) == client.get(f"images/{ids['turned.jpg']}")["size"] == [20, 40]
        assert not served.getexif()


def test_rejects_unauthorized_and_invalid_requests(image_directory):
    with run_teach_server(image_directory, models=ColorModels(phrases=["red"])) as client:
        image_id, query = client.get("first"), f"?token={client.token}"
        assert client.host.startswith("127.0.0.1:")
        for path in ("/", "/api/status", f"/api/images/{image_id}/image"):
            assert client.send_request("GET", path + query)[0] == 200
            assert {
                client.send_request("GET", path + end)[0] for end in ("", "?token=%C3%A9", query[:-1])
            } == {403}
        for headers in ({"Host": "example.com"}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}):
            assert client.send_request("POST", f"/api/classes{query}", '{"name": "x"}', headers)[0] == 403
        for path in ("/static/../server.py", "/api/images/..%2Fproject.json/image", "/api/downloads/.."):
            assert client.send_request("GET", path + query)[0] == 404
        assert "default-src 'self'" in client.send_request("GET", f"/{query}")[2]["Content-Security-Policy"]

        for invalid_edit, message in [
            ({"put": [create_box("a", (0, 0, float("nan"), 9))]}, "finite"),
            ({"put": [create_box("a", RED_BOX), create_box("b", (300, 0, 400, 9))]}, "no area inside"),
            ({"put": [create_box("a", RED_BOX, 9)]}, "no class with the id 9"),
            ({"put": [create_box(str(n), RED_BOX) for n in range(5001)]}, "5,000 boxes"),
        ]:
            status, body = client.call_api("POST", f"images/{image_id}/edits", invalid_edit)
            assert (status, message in body.decode()) == (400, True)
        status = client.get("status")
        assert (status["states"], len(status["classes"])) == ({"new": 4}, 1)


def test_rejects_invalid_arguments_without_creating_a_project(cli, image_directory, tmp_path):
    (tmp_path / "nothing").mkdir()
    for arguments, message in [
        (("missing", "--out", "new"), "doesn't exist"),
        (("nothing", "--out", "new"), "has no images"),
        ((image_directory, "--out", image_directory), "already exists and has files"),
        ((image_directory, "--out", "new", "--classes", "cat,Cat"), "same name"),
    ]:
        with pytest.raises(InputError, match=message):
            cli("teach", *arguments, "--no-browser")
    with run_teach_server(image_directory) as client:
        with pytest.raises(InputError, match="Another run is writing"), run_teach_server(image_directory):
            pass
        with pytest.raises(InputError, match="Cannot listen on port"):
            cli(
                "teach",
                image_directory,
                "--out",
                "new",
                "--port",
                client.host.partition(":")[2],
                "--no-browser",
            )
    assert not Path("new").exists()


def test_the_command_serves_without_pytorch_and_resumes_after_a_kill(image_directory):
    program = "import sys; sys.modules['torch'] = None; from cascade_hqp.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        program,
        "teach",
        image_directory,
        "--out",
        image_directory / "project",
        "--classes",
        "red",
    ]
    for stop_signal in (signal.SIGKILL, signal.SIGTERM):
        with subprocess.Popen(
            [*command, "--port", "0", "--no-browser"], stdout=subprocess.PIPE, text=True
        ) as process:
            try:
                client = TeachClient(process.stdout.readline().strip())
                assert client.get_image_names() == ["0.png", "1.png", "2.png", "3.png"]
                image = client.post(
                    f"images/{client.get('first')}/edits", put=[create_box(stop_signal.name, RED_BOX)]
                )
            finally:
                process.send_signal(stop_signal)
    assert process.returncode == 0
    assert [box["id"] for box in image["boxes"]] == ["SIGKILL", "SIGTERM"]

    # A copy without hidden files, and without the images that it came from, opens as well.
    shutil.copytree(image_directory / "project", "copy", ignore=shutil.ignore_patterns(".*"))
    with run_teach_server("copy", "copy") as client:
        assert client.get(f"images/{client.get('first')}")["boxes"] == image["boxes"]


def test_no_score_is_shown_or_recorded_unless_an_image_was_held_out(image_directory):
    with run_teach_server(image_directory, models=ColorModels(phrases=["red"])) as client:
        ids = client.get_image_ids()
        client.post(f"images/{ids['0.png']}/edits", put=[create_box("a", RED_BOX)], confirmed=True)
        assert "near copies" in wait_until(lambda: client.get("status")["score_note"])
        assert (client.get("status")["scores"], client.get("status")["history"]) == (None, [])

        client.post(f"images/{ids['1.png']}/edits", put=[create_box("a", RED_BOX)], confirmed=True)
        assert wait_until(lambda: client.get("status")["history"]) == [[2, 0.75]]
        wait_until(lambda: not client.get("status")["review"]["running"])
        status = client.get("status")
        assert (status["score_note"], status["review"]["unchecked_classes"]) == (None, [1])
