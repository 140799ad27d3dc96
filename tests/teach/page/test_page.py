"""The page in a real Chromium: the main workflows, the gallery, the classes and the layout."""

import re

from playwright.sync_api import expect

from tests.support.teaching import ColorModels, get_objects, run_teach_server, wait_until, write_coco


def test_one_box_leads_to_labels_for_every_image(editor, image_directory):
    page = editor.page
    models = ColorModels(loaded=False)
    with run_teach_server(image_directory, models=models) as client:
        editor.open_image(client)
        expect(page.locator("#activity")).to_contain_text("Loading the models")
        editor.drag_pointer(10, 10, 50, 40)
        editor.enter_class_name("red")
        editor.expect_saved([("red", 10, 10, 50, 40)])

        # A click waits for the models to load.
        editor.press_keys("c")
        editor.enter_class_name("blue")
        editor.click_at(30, 90)
        models.load_event.set()
        editor.expect_box_counts(own=2, suggested=1)
        editor.confirm_image()
        editor.expect_saved([("blue", 10, 70, 50, 110), ("red", 10, 10, 50, 40), ("red", 70, 10, 110, 40)])

        # The second red box scores 0.6, so a confidence of 65% excludes it.
        editor.expect_box_counts(own=0, suggested=3)
        second_name = page.locator("#image-name").inner_text()
        editor.set_confidence(65)
        page.get_by_role("button", name="Confirm 2 boxes").click()
        first_red, _, blue = (xyxy for _, xyxy in get_objects(int(second_name[0])))
        editor.expect_saved([("blue", *blue), ("red", *first_red)], second_name)
        expect(page.locator("#score strong")).to_have_text("75%")

        editor.press_keys("e")
        page.get_by_role("button", name="Label 2 images").click()
        expect(page.locator("#labeling-result")).to_have_text("Done: the model has processed 2 images.")
        expect(page.locator("#totals")).to_have_text("2 of 4 confirmed, 2 model-labelled")
        page.get_by_label("Include model-labelled images").uncheck()
        expect(page.locator("#labels-text")).to_contain_text("2 confirmed images")
        with page.expect_download() as download, page.expect_request("**/downloads?*") as request:
            page.get_by_role("button", name="Model", exact=True).click()
        assert request.value.post_data_json == {"kind": "model", "include_model_labels": False}
        assert download.value.suggested_filename == "project-model.zip"
        assert download.value.path().read_bytes().startswith(b"PK")


def test_classes_are_renamed_and_merged_and_names_stay_text(editor, tmp_path):
    page = editor.page
    markup = "<img src=x onerror=alert(1)>"
    source = write_coco(tmp_path / "data", 2)
    (source / "<i>broken.jpg").write_bytes(b"not an image")
    with run_teach_server(source) as client:
        wait_until(lambda: not client.get("status")["importing"])
        editor.open_image(client)
        page.get_by_role("button", name="Change red").click()
        page.get_by_label("Name", exact=True).fill(markup)
        editor.press_keys("Enter")
        expect(page.locator("#classes .name")).to_have_text([markup, "blue"])
        expect(page.locator(".tag").first).to_have_text(markup)

        page.get_by_role("button", name="Change blue").click()
        page.locator("#merge-target").select_option(label=markup)
        page.get_by_role("button", name="Merge", exact=True).click()
        expect(page.locator("#toast")).to_contain_text("Merged")
        expect(page.locator("#classes .count")).to_have_text(["6"])
        editor.press_keys("Control+z")
        expect(page.locator("#classes .count")).to_have_text(["4", "2"])

        editor.press_keys("g")
        expect(page.locator(".card .name")).to_have_text(["0.png", "1.png", "<i>broken.jpg"])
        page.get_by_text("Label probably wrong").click()
        expect(page.locator("#review-note")).to_contain_text(
            f"cannot judge these classes yet: {markup}, blue"
        )
        page.get_by_text("Any labels").click()
        page.get_by_label("State").select_option("damaged")
        page.locator(".card", has_text="broken").click()
        expect(page.locator("#placeholder")).to_contain_text(
            re.compile("This image is damaged.*<i>broken.jpg")
        )
        expect(page.locator("img[src=x], #placeholder i, .card i")).to_have_count(0)


def test_undo_passes_a_class_that_was_removed_and_added_again(editor, image_directory):
    page = editor.page
    with run_teach_server(image_directory) as client:
        editor.open_image(client)
        editor.drag_pointer(130, 50, 170, 90)
        editor.enter_class_name("red\N{IDEOGRAPHIC SPACE}car")
        editor.expect_saved([("red car", 130, 50, 170, 90)])
        editor.press_keys("c")
        page.get_by_label("Class name").fill("red\N{IDEOGRAPHIC SPACE}car")
        expect(page.locator("#picker").get_by_role("option")).to_have_text(["red car"])
        editor.press_keys("Escape")

        page.get_by_role("button", name="Change red car").click()
        page.locator("#remove-class").click()
        expect(page.locator("#class-editor")).to_be_hidden()
        editor.press_keys("c")
        editor.enter_class_name("red car")
        editor.press_keys("Control+z", "Control+z")
        editor.wait_for_boxes([("red car", 130, 50, 170, 90)])
        editor.press_keys("Control+z")
        editor.wait_for_boxes([])
        editor.expect_saved([])
        expect(editor.alerts).to_be_empty()
    editor.press_keys("Control+z")
    expect(editor.alerts).to_contain_text("The undo failed. The server has stopped.")


def test_settings_survive_a_reload_and_the_bars_fit_a_narrow_window(editor, image_directory):
    page = editor.page
    with run_teach_server(image_directory, models=ColorModels(phrases=["a", "b"])) as client:
        editor.open_image(client)
        editor.press_keys("2", "]", "]")
        editor.reload_page()
        expect(page.locator("#confidence-value")).to_have_text("60%")
        expect(page.locator("#classes .current .name")).to_have_text("b")

        page.set_viewport_size({"width": 900, "height": 640})
        editor.press_keys("b", "ArrowRight", "ArrowDown", "b", "ArrowDown")  # The longest hint.
        for selector in ("header", "#editor .bar", "#hint"):
            overflows = page.locator(selector).evaluate_all(
                "all => all.map(e => e.scrollWidth - e.clientWidth)"
            )
            assert set(overflows) == {0}, selector
