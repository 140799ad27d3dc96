"""Saving across failures, reloads, restarts and tabs."""

import copy
import errno
import json
import random
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from cascade_hqp.teach import store
from tests.support.browser import BlockingModels, read_stored_boxes, read_stored_image
from tests.support.teaching import ColorModels, get_objects, run_teach_server


def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_an_edit_on_a_full_disk_survives_a_reload_or_is_discarded(editor, image_directory, monkeypatch):
    with run_teach_server(image_directory, models=ColorModels(phrases=["a"])) as client:
        editor.open_image(client)
        with monkeypatch.context() as patch:
            patch.setattr(store, "write_file", raise_disk_full)
            editor.drag_pointer(130, 50, 170, 90)
            editor.page.get_by_role("button", name="Discard unsaved edits").click()
            expect(editor.alerts).to_be_empty()
            editor.drag_pointer(10, 10, 50, 40)
            expect(editor.alerts).to_contain_text("The disk is full")
            editor.reload_page()
            editor.expect_save_state("Not saved")
            assert editor.read_boxes() == [("a", 10, 10, 50, 40)]
            assert read_stored_boxes() == []
        editor.expect_saved([("a", 10, 10, 50, 40)])
        expect(editor.alerts).to_be_empty()

        # Version 0.6 stored unsaved edits in this format.
        key = f"teach {client.get('status')['id']} 1700000000000 000000000 uuid"
        edit = {"put": [{"id": "old", "xyxy": [130, 50, 170, 90], "category": 1}], "confirmed": True}
        value = json.dumps({"photo": client.get_image_ids()["0.png"], "edit": edit})
        editor.page.evaluate("([key, value]) => localStorage.setItem(key, value)", [key, value])
        editor.reload_page()
        editor.expect_saved([("a", 10, 10, 50, 40), ("a", 130, 50, 170, 90)])
        assert read_stored_image().confirmed


def test_edits_of_two_tabs_merge_and_undo_keeps_the_other_tabs_change(editor, image_directory):
    with run_teach_server(image_directory, models=ColorModels(phrases=["a", "b"])) as client:
        other_tab = editor.open_tab()
        editor.open_image(client)
        other_tab.open_image(client)
        editor.drag_pointer(120, 10, 160, 40)
        other_tab.drag_pointer(150, 60, 190, 100)
        editor.drag_pointer(100, 60, 140, 100)
        unchanged_boxes = [("a", 120, 10, 160, 40), ("a", 150, 60, 190, 100)]
        other_tab.wait_for_boxes([*unchanged_boxes, ("a", 100, 60, 140, 100)])

        other_tab.click_at(120, 80)
        other_tab.press_keys("2")
        other_tab.expect_save_state("Saved")
        editor.press_keys("Control+z")
        expect(editor.alerts).to_contain_text("Another tab has saved a newer change")
        editor.expect_saved([*unchanged_boxes, ("b", 100, 60, 140, 100)])
        editor.press_keys("Control+z")
        editor.expect_saved([("a", 150, 60, 190, 100), ("b", 100, 60, 140, 100)])


def test_a_stale_edit_from_before_a_restart_does_not_overwrite_a_newer_one(editor, image_directory):
    with run_teach_server(image_directory, models=ColorModels(phrases=["a", "b"])) as client:
        editor.open_image(client)
        editor.drag_pointer(100, 60, 140, 100)
        editor.expect_save_state("Saved")
    with run_teach_server(image_directory, port=urlsplit(client.url).port) as client:
        new_tab = editor.open_tab()
        new_tab.open_image(client)
        editor.click_at(120, 80)
        editor.press_keys("2", "Enter")
        editor.expect_save_state("Not saved")
        new_tab.click_at(110, 70)
        new_tab.drag_pointer(120, 80, 140, 80)
        new_tab.expect_save_state("Saved")

        new_tab.reload_page()
        expect(new_tab.alerts).to_contain_text("An edit of 0.png was not saved")
        new_tab.expect_saved([("a", 120, 60, 160, 100)])
        assert not read_stored_image().confirmed


IMAGE_NAMES = ("0.png", "1.png")
EMPTY_REGIONS = ((130, 10, 170, 40), (70, 70, 110, 110), (130, 70, 170, 110))
# Delays each API response by up to 30 ms, and drops an edit's response after `window.dropNextResponse` is set.
UNRELIABLE_FETCH = """
const originalFetch = window.fetch;
let randomState = SEED;
window.fetch = async (url, options) => {
  const response = await originalFetch(url, options);
  randomState = (randomState * 48271) % 2147483647;
  await new Promise((resolve) => setTimeout(resolve, randomState % 30));
  if (url.includes("/edits") && window.dropNextResponse) {
    window.dropNextResponse = false;
    throw new TypeError("Failed to fetch");
  }
  return response;
};
"""


class RandomUser:
    """Acts on the page, and applies each action at once to `labels`, a plain model of the expected result."""

    def __init__(self, editor, source, seed, exit_stack):
        self.editor, self.source, self.exit_stack = editor, source, exit_stack
        self.random = random.Random(seed)
        self.models = BlockingModels(phrases=["a", "b"])
        self.labels = {name: {} for name in IMAGE_NAMES}
        self.confirmed_names = set()
        self.class_name = "a"
        self.start_server(port=0)
        editor.set_confidence(100)

    def start_server(self, port):
        self.client = self.exit_stack.enter_context(
            run_teach_server(self.source, models=self.models, port=port)
        )
        self.exit_stack.callback(self.models.sam_ready.set)
        self.load_page()

    def load_page(self):
        self.image_name = self.random.choice(IMAGE_NAMES)
        self.undo_states, self.redo_states = [], []
        self.editor.open_image(self.client, self.image_name)

    def toggle_box(self):
        """Click an object or draw a box, or delete the box that is there."""
        boxes = self.labels[self.image_name]
        objects = [xyxy for _, xyxy in get_objects(IMAGE_NAMES.index(self.image_name))]
        xyxy = self.random.choice([*objects, *objects, *EMPTY_REGIONS])
        center = (xyxy[0] + 20, xyxy[1] + 15)
        self.undo_states.append(copy.copy(boxes))
        self.redo_states.clear()
        if boxes.pop(xyxy, None):
            self.editor.hover_at(*center)
            self.editor.press_keys("x")
            return
        boxes[xyxy] = self.class_name
        if xyxy in objects:
            self.editor.click_at(*center)
        else:
            self.editor.drag_pointer(*xyxy)

    def choose_class(self):
        self.class_name = self.random.choice("ab")
        self.editor.press_keys("1" if self.class_name == "a" else "2")

    def restore_state(self, key, source_states, target_states):
        if source_states:
            target_states.append(self.labels[self.image_name])
            self.labels[self.image_name] = source_states.pop()
        self.editor.press_keys(key)

    def undo_edit(self):
        self.restore_state("Control+z", self.undo_states, self.redo_states)

    def redo_edit(self):
        self.restore_state("Control+y", self.redo_states, self.undo_states)

    def toggle_sam(self):
        if self.models.sam_ready.is_set():
            self.models.sam_ready.clear()
        else:
            self.models.sam_ready.set()

    def drop_response(self):
        self.editor.page.evaluate("window.dropNextResponse = true")

    def confirm_and_reload(self):
        self.toggle_box()  # An edit enables Enter at once.
        self.editor.press_keys("Enter")
        self.confirmed_names.add(self.image_name)
        self.load_page()

    def restart_server(self):
        self.exit_stack.close()
        self.toggle_box()
        self.start_server(urlsplit(self.client.url).port)

    def check_disk(self):
        self.models.sam_ready.set()
        self.editor.expect_save_state("Saved")
        for name, boxes in self.labels.items():
            expected = sorted((class_name, *xyxy) for xyxy, class_name in boxes.items())
            assert read_stored_boxes(name) == expected
            assert getattr(read_stored_image(name), "confirmed", False) == (name in self.confirmed_names)
        assert self.editor.read_boxes() == read_stored_boxes(self.image_name)
        expect(self.editor.alerts).to_be_empty()
        self.models.sam_ready.clear()


@pytest.mark.parametrize("seed", [1, 2])
def test_the_disk_equals_the_page_after_random_actions_delays_reloads_and_restarts(
    editor, image_directory, seed
):
    editor.page.add_init_script(UNRELIABLE_FETCH.replace("SEED", str(seed)))
    with ExitStack() as exit_stack:
        user = RandomUser(editor, image_directory, seed, exit_stack)
        action_counts = {
            user.toggle_box: 22,
            user.choose_class: 6,
            user.undo_edit: 8,
            user.redo_edit: 5,
            user.toggle_sam: 5,
            user.drop_response: 1,
            user.load_page: 1,
            user.confirm_and_reload: 1,
            user.restart_server: 1,
            user.check_disk: 3,
        }
        actions = [action for action, count in action_counts.items() for _ in range(count)]
        user.random.shuffle(actions)
        for action in actions:
            action()
        user.check_disk()
