import gc
from concurrent.futures import Future
from contextlib import closing

from cascade_hqp.serve.batching import Batcher

BATCH_SIZE = 4
BATCH_COUNT = 50


def test_live_futures_stay_bounded_while_the_queue_never_empties():
    future_counts = []
    finished = Future()

    class RefillingDetector:
        batch_count = 0

        def predict(self, images, threshold, batch_size):
            self.batch_count += 1
            if self.batch_count in (5, BATCH_COUNT):
                future_counts.append(sum(type(value) is Future for value in gc.get_objects()))
            if self.batch_count == BATCH_COUNT:
                finished.set_result(None)
            elif self.batch_count < BATCH_COUNT:
                for _ in range(BATCH_SIZE):
                    batcher.submit_image("image", None)
            return images

    with closing(Batcher(RefillingDetector(), BATCH_SIZE)) as batcher:
        batcher.submit_image("image", None)
        finished.result(timeout=30)

    assert future_counts[1] <= future_counts[0]
