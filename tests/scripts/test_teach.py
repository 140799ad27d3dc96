import pytest

from cascade_hqp.data.formats.project import BoxLabel
from scripts.benchmarks.teach import correct_suggestions, measure_task
from scripts.benchmarks.teach_clients import HttpClient, InProcessClient
from tests.support.teaching import RED, ColorModels, get_objects, run_teach_server, write_images

IMAGE_COUNT = 9


@pytest.fixture(params=["in_process", "http"])
def client(request, tmp_path, monkeypatch):
    monkeypatch.setattr("cascade_hqp.teach.retraining._DEBOUNCE_SECONDS", 0.2)
    image_directory = write_images(tmp_path / "source", IMAGE_COUNT)
    if request.param == "in_process":
        yield InProcessClient(image_directory, tmp_path / "project", ["red", "blue"], ColorModels())
        return
    with run_teach_server(
        image_directory, tmp_path / "project", ColorModels(phrases=["red", "blue"])
    ) as server:
        yield HttpClient(server.url)


def create_labels(*boxes):
    return [BoxLabel(id=str(x), xyxy=(x, 0, x + 10, 10), category=category) for x, category in boxes]


def test_counts_one_action_for_each_error():
    truths = create_labels((0, 1), (20, 1), (40, 1), (60, 1))
    # By hand: a shift of 1 gives IoU 9/11, of 2 gives 8/12, and of 5 gives 5/15.
    suggestions = create_labels((2, 1), (1, 1), (21, 2), (45, 1), (65, 2))

    boxes, actions = correct_suggestions(suggestions, truths)

    assert actions == {"accept": 1, "relabel": 1, "adjust": 1, "delete": 2, "draw": 1}
    assert [(box.xyxy[0], box.category) for box in boxes] == [(1, 1), (21, 1), (40, 1), (60, 1)]


def test_counts_actions_and_the_planted_errors_that_the_label_check_finds(client):
    ground_truth = {
        f"{image_index}.png": [
            BoxLabel(id=str(index), xyxy=xyxy, category=1 if color == RED else 2)
            for index, (color, xyxy) in enumerate(get_objects(image_index))
        ]
        for image_index in range(IMAGE_COUNT)
    }

    result = measure_task(client, ground_truth, trial_count=1)

    # The first image's three boxes are drawn, and the other 24 are accepted.
    assert result["rates"] == {
        "actions for each box": 3 / 27,
        "in the second half": 0,
        "swapped_found": 1,
        "missing_found": 1,
        "right_flagged": 0,
    }
    assert result["counts"].items() >= {"swapped": 1, "missing": 1, "right": 7}.items()
