import threading
from contextlib import closing

import pytest

from cascade_hqp.serve.batching import Batcher
from tests.support.scenes import ColorDetector, create_scene

FAILING_WIDTH = 13


class RecordingDetector(ColorDetector):
    """Blocks until `release` is set, and fails any batch that has an image of `FAILING_WIDTH`."""

    def __init__(self):
        super().__init__()
        self.batch_sizes = []
        self.started = threading.Event()
        self.release = threading.Event()

    def detect(self, images, proposals):
        self.started.set()
        assert self.release.wait(30)
        self.batch_sizes.append(len(images))
        if any(image.width == FAILING_WIDTH for image in images):
            raise RuntimeError("unsupported width")
        return super().detect(images, proposals)


@pytest.fixture
def detector():
    return RecordingDetector()


@pytest.fixture
def submit_image(detector):
    """Yield a function that queues an image while the detector is busy with a first one."""
    with closing(Batcher(detector, batch_size=3)) as batcher:
        batcher.submit_image(detector.load_input(create_scene()), None)
        assert detector.started.wait(30)
        yield lambda image, threshold=None: batcher.submit_image(detector.load_input(image), threshold)


def test_waiting_images_form_batches_of_at_most_batch_size(detector, submit_image):
    colors = ["red", "lime", "lime", "red", "lime"]
    futures = [submit_image(create_scene(color)) for color in colors]
    detector.release.set()

    assert [future.result().names for future in futures] == [[color] for color in colors]
    assert detector.batch_sizes == [1, 3, 2]


def test_failing_image_does_not_fail_its_batch(detector, submit_image):
    images = [create_scene("red"), create_scene(size=(FAILING_WIDTH, 20)), create_scene("lime")]
    first, failing, last = map(submit_image, images)
    detector.release.set()

    assert (first.result().names, last.result().names) == (["red"], ["lime"])
    with pytest.raises(RuntimeError, match="unsupported width"):
        failing.result()


def test_each_image_has_its_own_threshold_and_a_cancelled_one_is_skipped(detector, submit_image):
    low, cancelled, high = (submit_image(create_scene("red", "blue"), score) for score in (0, 0, 0.5))
    cancelled.cancel()
    detector.release.set()

    assert (low.result().names, high.result().names) == (["red", "blue"], ["red"])
    assert sum(detector.batch_sizes) == 3
