"""The page with real, tiny models."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from cascade_hqp import Detector
from cascade_hqp.data.formats.project import read_image_records
from cascade_hqp.teach.session import ModelChoice
from tests.support import tiny
from tests.support.teaching import RED, SIZE, get_objects, run_teach_server, wait_until


def test_real_tiny_models_learn_from_the_page_and_save_a_matching_checkpoint(editor, image_directory, cli):
    page = editor.page
    base = tiny.save_tiny_checkpoint("base", ["red"], **tiny.BASE)
    with run_teach_server(
        image_directory, models=ModelChoice(str(base), {"blue": "blue", "red": "red"})
    ) as client:
        for index in range(2):
            editor.open_image(client, f"{index}.png")
            editor.set_confidence(100)
            for color, xyxy in get_objects(index):
                editor.press_keys("2" if color == RED else "1")
                editor.drag_pointer(*xyxy)
            page.get_by_role("button", name="Confirm 3 boxes").click()
            expect(page.locator("#totals")).to_contain_text(f"{index + 1} of 4")
        wait_until(lambda: client.get("status")["model_saved"])

        image_id = client.get_image_ids()["2.png"]
        candidates = client.post(f"images/{image_id}/click", x=30, y=25)
        assert candidates
        assert all(0 <= x0 < x1 <= SIZE[0] and 0 <= y0 < y1 <= SIZE[1] for x0, y0, x1, y1 in candidates)
        client.post("auto-labeling", confidence=0.05)
        wait_until(lambda: client.get("status")["states"].get("model") == 2)
        assert client.get("status")["problems"] == []

    detector = Detector.from_pretrained("project/model")
    assert detector.class_names == ["blue", "red"]
    (detections,) = detector(image_directory / "2.png")
    best_label = dict(read_image_records(Path("project")))[image_id].predicted[0]
    # In half precision, NMS may keep either of two nearly equal boxes.
    assert best_label.xyxy == pytest.approx(detections.boxes_xyxy[0].tolist(), abs=3)
    assert best_label.category == detections.labels[0] + 1
    assert best_label.score == pytest.approx(detections.scores[0].item(), abs=0.06)
    assert cli("convert", "project", "--to", "voc", "--out", "voc").exit_code == 0
    assert len(list(Path("voc/Annotations").iterdir())) == 4
