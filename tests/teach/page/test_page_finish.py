"""Training and downloading from the page, videos, and trying the model on a new image."""

import base64
import re
from pathlib import Path

from playwright.sync_api import expect

from tests.support.teaching import ColorModels, run_teach_server, write_images, write_video

DROP_FILE = """([name, content]) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def test_trains_cancels_and_downloads_while_labelling_goes_on(editor, tmp_path, job_outcome_path):
    page = editor.page
    path = write_video(tmp_path / "clip.mp4", [10, 80, 150])
    with run_teach_server(path, models=ColorModels(phrases=["square"])) as client:
        page.goto(f"{client.url}#{client.get_image_ids()['clip.mp4-000001.jpg']}")
        editor.expect_image("clip.mp4 at 0:00.2")
        editor.drag_pointer(80, 10, 100, 30)
        editor.confirm_image()
        expect(page.locator("#totals")).to_contain_text("1 of 3")
        expect(page.locator("#image-name")).not_to_have_text("clip.mp4 at 0:00.2")

        editor.press_keys("e")
        page.get_by_role("button", name="Label every frame").click()
        expect(page.locator("#job-text")).to_contain_text("Video: Training (25%)")
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("#job")).to_be_hidden()
        page.get_by_role("button", name="Train nano").click()
        expect(page.locator("#job-text")).to_contain_text("Nano model")
        editor.press_keys("Escape")
        editor.drag_pointer(120, 60, 140, 100)
        editor.expect_box_counts(own=1, suggested=0)
        job_outcome_path.write_text("success")
        expect(page.locator("#toast")).to_contain_text("Nano model: done")

        editor.press_keys("e")
        expect(page.locator("#export-rows tr > *")).to_have_text(
            ["nano", "1", "63%", "4.2 MB", "12 ms", "ONNX"]
        )
        with page.expect_download() as download:
            page.get_by_role("link", name="ONNX of nano").click()
        assert download.value.suggested_filename == "project-nano-model.onnx"

        editor.press_keys("Escape", "g")
        expect(page.locator(".card img")).to_have_count(3)
        for thumbnail in page.locator(".card img").all():
            expect(thumbnail).to_have_js_property("naturalWidth", 200)


def test_previews_a_dropped_or_chosen_image(editor, image_directory, tmp_path):
    page = editor.page
    new_image = write_images(tmp_path / "new", 6) / "5.png"
    content = base64.b64encode(new_image.read_bytes()).decode()
    with run_teach_server(image_directory, models=ColorModels(phrases=["red"])) as client:
        editor.open_image(client)
        page.evaluate(DROP_FILE, ["5.png", content])
        expect(page.locator("#preview-error")).to_contain_text("There is no model yet")
        editor.press_keys("Escape")
        editor.drag_pointer(10, 10, 50, 40)
        editor.expect_box_counts(own=1, suggested=1)

        with page.expect_file_chooser() as chooser:
            editor.press_keys("t")
        chooser.value.set_files(new_image)
        expect(page.locator("#preview .tag")).to_have_text(["red 90%", "red 60%"])
        expect(page.locator("#preview .box").first).to_have_attribute("style", re.compile("left: 7.5%"))
        expect(page.locator("#preview canvas")).to_have_js_property("width", 200)

        page.evaluate(DROP_FILE, ["notes.txt", base64.b64encode(b"text").decode()])
        expect(page.locator("#preview-error")).to_contain_text("This file: cannot read")
        assert client.get("status")["image_count"] == 4
    assert [path.name for path in Path("project/images").iterdir()] == ["0.png"]
