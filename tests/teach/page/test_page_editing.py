"""Editing boxes with the mouse and with the keyboard alone, and what happens to suggestions."""

import pytest
from PIL import Image
from playwright.sync_api import expect

from cascade_hqp.teach.suggestions import Predictions
from tests.support.browser import read_stored_image
from tests.support.teaching import ColorModels, run_teach_server, wait_until, write_coco


def test_each_mouse_edit_is_saved_and_undone(editor, image_directory):
    page = editor.page
    with run_teach_server(image_directory, models=ColorModels(phrases=["a", "b"])) as client:
        editor.open_image(client)
        editor.set_confidence(100)
        states = [[]]

        def expect_next_state(*boxes):
            editor.expect_saved(boxes)
            states.append(boxes)

        editor.click_at(30, 90)
        expect_next_state(("a", 10, 70, 50, 110))
        editor.press_keys("w")
        expect_next_state(("a", 5, 65, 55, 115))
        editor.click_at(20, 80)
        editor.drag_pointer(30, 90, 130, 60)
        expect_next_state(("a", 105, 35, 155, 85))
        expect(page.locator(".handle")).to_have_count(8)
        editor.drag_pointer(155, 85, 204, 100)
        expect_next_state(("a", 105, 35, 200, 100))
        editor.press_keys("2")
        expect_next_state(("b", 105, 35, 200, 100))
        # The second click of this double click lands on the image, and must not reach SAM.
        page.get_by_role("button", name="Delete").dblclick()
        expect_next_state()

        for expected in states[-2::-1]:
            editor.press_keys("Control+z")
            editor.expect_saved(expected)
        editor.press_keys("Control+Shift+z")
        editor.expect_saved(states[1])

        # After a zoom and a pan, a drag still maps to the image's pixels.
        editor.press_keys("+", "+")
        left, top = editor.to_screen(0, 0)
        page.mouse.move(300, 300)
        page.mouse.down(button="right")
        page.mouse.move(340, 320)
        page.mouse.up(button="right")
        assert editor.to_screen(0, 0) == pytest.approx((left + 40, top + 20), abs=1)
        editor.drag_pointer(90, 50, 110, 66)
        editor.expect_saved([*states[1], ("a", 90, 50, 110, 66)])
        expect(editor.alerts).to_be_empty()


def test_the_keyboard_alone_draws_moves_resizes_and_pans(editor, image_directory):
    page = editor.page
    with run_teach_server(image_directory, models=ColorModels(phrases=["a"])) as client:
        editor.open_image(client)
        editor.set_confidence(100)
        # At this scale, about 4, a step is one pixel. The crosshair starts at the center, (100, 60).
        editor.press_keys("Shift+ArrowRight", "b", *["ArrowRight"] * 3, *["ArrowDown"] * 2, "Enter")
        editor.expect_saved([("a", 101, 60, 104, 62)])
        editor.press_keys("ArrowDown", "Shift+ArrowRight", "Shift+ArrowUp", "Control+Shift+ArrowDown")
        editor.expect_saved([("a", 102, 59, 105, 62)])
        editor.expect_image("0.png")

        # A held key accelerates (1, 1, 1, 2, 2 pixels) and is one undo step.
        page.keyboard.down("Shift")
        for _ in range(5):
            page.keyboard.down("ArrowLeft")
        page.keyboard.up("ArrowLeft")
        editor.expect_saved([("a", 95, 59, 98, 62)])
        page.keyboard.up("Shift")
        editor.press_keys("Control+z")
        editor.expect_saved([("a", 102, 59, 105, 62)])

        page.keyboard.down("Shift")
        for _ in range(12):  # 3 * (1 + 2 + 3 + 4) pixels, from (104, 62) to (104, 32).
            page.keyboard.down("ArrowUp")
        page.keyboard.up("ArrowUp")
        page.keyboard.up("Shift")
        editor.press_keys("s")
        editor.expect_saved([("a", 70, 10, 110, 40), ("a", 102, 59, 105, 62)])

        editor.press_keys("+")
        left, top = editor.to_screen(0, 0)
        editor.press_keys("l", "i")
        assert editor.to_screen(0, 0) == pytest.approx((left - 60, top + 60), abs=1)

        # The X key and Ctrl+Z of a Russian layout.
        editor.press_keys("f", "ArrowDown")
        page.dispatch_event("body", "keydown", {"key": "\N{CYRILLIC SMALL LETTER CHE}", "code": "KeyX"})
        editor.expect_saved([("a", 102, 59, 105, 62)])
        undo_event = {"key": "\N{CYRILLIC SMALL LETTER YA}", "code": "KeyZ", "ctrlKey": True}
        page.dispatch_event("body", "keydown", undo_event)
        editor.expect_saved([("a", 70, 10, 110, 40), ("a", 102, 59, 105, 62)])


def test_zoom_keeps_the_pointer_and_the_image_consistent(editor, tmp_path):
    page = editor.page
    (tmp_path / "portrait").mkdir()
    editor.image_size = (100, 300)
    Image.new("RGB", editor.image_size).save(tmp_path / "portrait/0.png")
    with run_teach_server(tmp_path / "portrait", models=ColorModels(phrases=["a"])) as client:
        editor.open_image(client)
        editor.drag_pointer(20, 20, 80, 60)
        editor.drag_pointer(20, 90, 80, 110)
        # Two zoom steps about y = 150 put y = 150 - 110 / 2.25 = 101 where y = 40 was.
        editor.hover_at(50, 40)
        editor.press_keys("+", "+", "x", "f")
        editor.expect_saved([("a", 20, 20, 80, 60)])

        anchor = editor.to_screen(5, 290)
        page.mouse.move(*anchor)
        for _ in range(6):
            page.mouse.wheel(0, -120)
        wait_until(lambda: editor.to_screen(100, 0)[0] - editor.to_screen(0, 0)[0] > 400)
        assert editor.to_screen(5, 290) == pytest.approx(anchor, abs=6)


def test_a_second_enter_confirms_nothing(editor, image_directory):
    page = editor.page
    with run_teach_server(image_directory, models=ColorModels(phrases=["a"])) as client:
        editor.open_image(client)
        editor.drag_pointer(130, 50, 170, 90)
        page.get_by_role("button", name="Undo").focus()
        editor.press_keys("Enter", "Enter")
        expect(page.get_by_role("button", name="Undo")).to_be_focused()
        editor.expect_saved([])
        assert not read_stored_image().confirmed

        # Press Enter again at the moment when the next image appears.
        page.evaluate(
            """() => new MutationObserver(() => queueMicrotask(() => {
              document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", bubbles: true }));
              document.body.dataset.pressed = "true";
            })).observe(document.getElementById("image-name"), { childList: true })"""
        )
        page.get_by_role("button", name="Undo").blur()
        editor.confirm_image()
        expect(page.locator("body")).to_have_attribute("data-pressed", "true")
        editor.expect_save_state("Saved")
        assert client.get("status")["states"]["confirmed"] == 1


class ForgetfulModels(ColorModels):
    """Stand-in models that detect nothing once they have learnt from more than one box."""

    def fit_detector(self, examples, names):
        lesson = super().fit_detector(examples, names)
        if sum(len(image.boxes) for _, image in examples) > 1:
            lesson.detect = lambda path: Predictions([], 0.5)
        return lesson


def test_a_visible_suggestion_stays_until_an_edit_contradicts_it(editor, image_directory):
    with run_teach_server(image_directory, models=ForgetfulModels(phrases=["red"])) as client:
        editor.open_image(client)
        editor.drag_pointer(10, 10, 50, 40)
        editor.expect_box_counts(own=1, suggested=1)
        editor.drag_pointer(150, 60, 190, 100)
        wait_until(lambda: client.get_suggested_boxes(client.get_image_ids()["0.png"]) == [])
        editor.drag_pointer(120, 60, 140, 100)  # The response to this edit has no suggestion.
        editor.expect_save_state("Saved")
        editor.expect_box_counts(own=3, suggested=1)

        editor.hover_at(90, 25)
        editor.press_keys("x")
        editor.expect_save_state("Saved")
        editor.expect_box_counts(own=3, suggested=0)
        assert [box.xyxy for box in read_stored_image().rejected] == [(70, 10, 110, 40)]
        editor.press_keys("Control+z")
        editor.expect_box_counts(own=3, suggested=1)
        editor.press_keys("a")
        editor.expect_box_counts(own=4, suggested=0)


def test_enter_accepts_a_missed_object(editor, tmp_path):
    page = editor.page
    with run_teach_server(write_coco(tmp_path / "data", 2)) as client:
        wait_until(lambda: not client.get("status")["importing"])
        missed_box = {"id": "missed", "xyxy": [150, 60, 190, 100], "category": 3, "score": 0.9}

        def add_suggestion(route):
            route.fulfill(json=route.fetch().json() | {"suggestions": [missed_box]})

        page.route("**/suggest?*", add_suggestion)
        editor.open_image(client)
        expect(page.locator(".tag.suggested")).to_have_text("red: missed?")
        page.unroute_all(behavior="wait")
        editor.confirm_image()
        original_boxes = [("blue", 10, 70, 50, 110), ("red", 10, 10, 50, 40), ("red", 70, 10, 110, 40)]
        editor.expect_saved([*original_boxes, ("red", 150, 60, 190, 100)])
