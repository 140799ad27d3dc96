"""Actions that the user makes while a click is waiting for SAM."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import BlockingModels, read_stored_image
from tests.support.teaching import run_teach_server

FIRST_RED = (10, 10, 50, 40)
SECOND_RED = (70, 10, 110, 40)
BLUE = (10, 70, 50, 110)


@pytest.fixture
def models(editor, image_directory, request):
    """Open the first image with SAM blocked and suggestions off. The parameter lists the classes."""
    models = BlockingModels(phrases=getattr(request, "param", ["a", "b"]))
    with run_teach_server(image_directory, models=models) as client:
        editor.open_image(client)
        editor.set_confidence(100)
        yield models
        models.sam_ready.set()


def test_clicks_keep_their_class_view_and_order_and_enter_waits_for_them(editor, models):
    editor.click_at(30, 25)
    editor.press_keys("2", "w", "+", "+")
    editor.click_at(90, 38)
    editor.press_keys("f", "1")
    editor.drag_pointer(130, 50, 170, 90)
    editor.press_keys("Enter", "Enter")
    editor.expect_save_state("Saving")
    assert read_stored_image() is None

    models.sam_ready.set()
    editor.expect_saved([("a", 5, 5, 55, 45), ("b", *SECOND_RED), ("a", 130, 50, 170, 90)])
    image = read_stored_image()
    assert image.confirmed
    assert [round(box.xyxy[0]) for box in image.boxes] == [5, 70, 130]
    assert [region is None for region in models.regions] == [True, False]
    expect(editor.page.locator("#image-name")).not_to_have_text("0.png")


@pytest.mark.parametrize("models", [[]], indirect=True)
def test_all_clicks_before_the_first_class_get_its_name(editor, models):
    editor.click_at(30, 25)
    editor.page.keyboard.type("th")
    editor.click_at(90, 25)
    editor.click_at(30, 90)
    models.sam_ready.set()
    expect(editor.page.locator(".box.draft")).to_have_count(3)
    editor.page.keyboard.type("ing\n")
    editor.expect_saved([("thing", *xyxy) for xyxy in (FIRST_RED, SECOND_RED, BLUE)])


def test_a_repeated_click_adds_one_box_and_undo_cancels_a_pending_click(editor, models):
    editor.drag_pointer(130, 50, 170, 90)
    editor.click_at(30, 90)
    editor.press_keys("Control+z")
    editor.expect_saved([("a", 130, 50, 170, 90)])

    editor.click_at(30, 25)
    editor.click_at(40, 30)
    models.sam_ready.set()
    editor.expect_saved([("a", 130, 50, 170, 90), ("a", *FIRST_RED)])
    editor.press_keys("Control+z")
    editor.expect_saved([("a", 130, 50, 170, 90)])


def test_a_failed_click_cancels_the_confirmation_and_the_others_survive_a_reload(editor, models):
    editor.click_at(30, 25)
    editor.click_at(170, 100)
    editor.press_keys("Enter")
    editor.reload_page()
    expect(editor.page.locator(".pending")).to_have_count(2)

    models.sam_ready.set()
    editor.expect_saved([("a", *FIRST_RED)])
    expect(editor.alerts).to_contain_text("SAM found no object at the click")
    expect(editor.alerts).to_contain_text("The image was not confirmed")
    assert not read_stored_image().confirmed
    editor.press_keys("Escape")
    expect(editor.alerts).to_be_empty()
