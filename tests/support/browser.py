"""A driver for the `teach` page in a real Chromium."""

import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import Error, expect, sync_playwright

from cascade_hqp.data.formats.project import read_image_records, read_manifest
from tests.support.teaching import SIZE, ColorModels, wait_until

TIMEOUT_MILLISECONDS = 60_000
expect.set_options(timeout=TIMEOUT_MILLISECONDS)

PROJECT_DIRECTORY = Path("project")
# In order of preference. The headless shell takes half the CPU time of the others.
_BROWSER_COMMANDS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")

_READ_BOXES = """([width, height]) => {
  const getColor = (element) => element.style.getPropertyValue("--color");
  const rows = [...document.querySelectorAll("#classes li")];
  const names = new Map(rows.map((row) => [getColor(row), row.querySelector(".name").textContent]));
  return [...document.querySelectorAll("#boxes .box:not(.suggested, .draft)")].map((box) => {
    const [x, y, w, h] = ["left", "top", "width", "height"].map((name) => parseFloat(box.style[name]) / 100);
    const xyxy = [x * width, y * height, (x + w) * width, (y + h) * height];
    return [names.get(getColor(box)), ...xyxy.map(Math.round)];
  });
}"""


@contextmanager
def launch_browser():
    path = next(filter(None, map(shutil.which, _BROWSER_COMMANDS)), None)
    with sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(
                executable_path=path, channel=None if path else "chrome", args=["--disable-gpu"]
            )
        except Error:
            if path:
                raise
            pytest.skip("Neither Chromium nor Chrome is installed.")
        with browser:
            yield browser


class BlockingModels(ColorModels):
    """Stand-in models whose SAM answers only while `sam_ready` is set. `regions` logs each click's window."""

    def __init__(self, **options):
        super().__init__(**options)
        self.sam_ready = threading.Event()
        self.regions = []

    def find_boxes_at_point(self, path, x, y, window):
        self.sam_ready.wait(60)
        self.regions.append(window)
        return super().find_boxes_at_point(path, x, y, window)


def read_stored_image(name="0.png"):
    images = [image for _, image in read_image_records(PROJECT_DIRECTORY) if image.name == name]
    return images[0] if images else None


def read_stored_boxes(name="0.png"):
    """Return an image's boxes on disk as sorted `(class name, x0, y0, x1, y1)`, in whole pixels."""
    image = read_stored_image(name)
    manifest = read_manifest(PROJECT_DIRECTORY)
    boxes = image.remap_classes(manifest.class_id_map).boxes if image else ()
    return sorted((manifest.names[box.category], *map(round, box.xyxy)) for box in boxes)


class Editor:
    """Drives one tab. Coordinates are pixels of an image of `image_size`."""

    def __init__(self, context):
        self.page = context.new_page()
        self.page.on("dialog", lambda dialog: dialog.accept())
        # The first listener enables interception asynchronously. If `expect_file_chooser` adds it, a key press
        # can open the native dialog first, and no event fires.
        self.page.on("filechooser", lambda _: None)
        self.image_size = SIZE
        self.alerts = self.page.get_by_role("alert")

    def open_tab(self):
        return Editor(self.page.context)

    def open_image(self, client, name="0.png"):
        url = f"{client.url}#{client.get_image_ids()[name]}"
        if self.page.url.startswith(client.url):  # A URL that differs only in its fragment loads nothing.
            self.page.goto("about:blank")
        self.page.goto(url)
        self.expect_image(name)

    def reload_page(self, name="0.png"):
        self.page.reload()
        self.expect_image(name)

    def expect_image(self, name):
        expect(self.page.locator("#image-name")).to_have_text(name)
        expect(self.page.locator("#placeholder")).to_be_hidden()

    def to_screen(self, x, y):
        plane = self.page.evaluate("document.getElementById('plane').getBoundingClientRect().toJSON()")
        width, height = self.image_size
        return plane["x"] + x * plane["width"] / width, plane["y"] + y * plane["height"] / height

    def hover_at(self, x, y):
        self.page.mouse.move(*self.to_screen(x, y))

    def click_at(self, x, y):
        self.page.mouse.click(*self.to_screen(x, y))

    def drag_pointer(self, x0, y0, x1, y1):
        self.hover_at(x0, y0)
        self.page.mouse.down()
        self.hover_at(x1, y1)
        self.page.mouse.up()

    def press_keys(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def enter_class_name(self, name):
        self.page.get_by_label("Class name").fill(name)
        self.press_keys("Enter")
        expect(self.page.locator("#picker")).to_be_hidden()

    def set_confidence(self, percent):
        slider = self.page.get_by_label("Confidence")
        slider.fill(str(percent))
        slider.blur()

    def confirm_image(self):
        expect(self.page.locator("#confirm")).to_be_enabled()
        self.press_keys("Enter")

    def read_boxes(self):
        """Return the user's boxes on screen, in the format of `read_stored_boxes`."""
        return sorted(map(tuple, self.page.evaluate(_READ_BOXES, list(self.image_size))))

    def expect_box_counts(self, *, own, suggested):
        expect(self.page.locator("#boxes .box:not(.suggested, .draft)")).to_have_count(own)
        expect(self.page.locator("#boxes .box.suggested")).to_have_count(suggested)

    def expect_save_state(self, text):
        expect(self.page.locator("#saving")).to_have_text(text)

    def expect_saved(self, expected, name="0.png"):
        """The disk must hold `expected` as soon as the page says "Saved"."""
        self.expect_save_state("Saved")
        assert read_stored_boxes(name) == sorted(expected)

    def wait_for_boxes(self, expected):
        wait_until(lambda: self.read_boxes() == sorted(expected))
