"""Stale and repeated requests, over HTTP."""

import random

from tests.support.teaching import ColorModels, create_box, run_teach_server


def list_classes(client):
    return [(entry["name"], entry["removed"]) for entry in client.get("status")["classes"]]


def test_only_an_edit_of_the_saved_revision_is_applied_across_retries_and_restarts(image_directory):
    rng, revision, left, edits = random.Random(0), 0, None, []
    last_edit = None
    for _ in range(3):
        with run_teach_server(image_directory, models=ColorModels(phrases=["red"])) as client:
            path = f"images/{client.get_image_ids()['0.png']}"
            for _ in range(15):
                base_revision = revision - rng.randrange(2)
                put = [create_box("a", (len(edits), 0, 99, 9))]
                edits.append({"id": f"e{len(edits)}", "base_revision": base_revision, "put": put})
                edit = rng.choice([edits[-1], edits[-1], last_edit or edits[-1], rng.choice(edits)])
                if edit["base_revision"] == revision:
                    revision, left, last_edit = revision + 1, edit["put"][0]["xyxy"][0], edit
                assert client.call_api("POST", f"{path}/edits", edit)[0] == (
                    200 if edit is last_edit else 409
                )
                view = client.get(path)
                assert view["revision"] == revision
                assert [label["xyxy"][0] for label in view["boxes"]] == ([left] if revision else [])
    assert revision > 5


def test_a_class_change_is_idempotent_and_never_reverts_another_tabs(image_directory):
    with run_teach_server(image_directory, models=ColorModels(phrases=["car"])) as client:
        for _ in range(2):
            client.put("classes/1", name="sea\u3000lion", previous={"name": "car"})
        assert client.post("classes", name="\uff33ea\u3000Lion ") == 1
        assert client.call_api("PUT", "classes/1", {"name": "van", "previous": {"name": "car"}})[0] == 409
        client.put("classes/1", name="car", removed=True, previous={"name": "car"})
        assert list_classes(client) == [("sea lion", True)]

        assert client.post("classes", name="sea lion") == 2
        for _ in range(2):
            client.put("classes/1", name="sea lion", previous={"name": "sea lion", "removed": True})
        assert list_classes(client) == [("sea lion (2)", False), ("sea lion", False)]
