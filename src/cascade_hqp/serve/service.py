"""From an encoded image to its detections, in bounded memory."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from PIL import Image
from starlette.exceptions import HTTPException

from cascade_hqp.detector import Detector, Prediction
from cascade_hqp.io.images import LoadedImage, read_image_size
from cascade_hqp.serve.batching import Batcher
from cascade_hqp.serve.settings import ServerSettings

_DECODING_THREAD_COUNT = 4
_WARM_UP_IMAGE_SIZE = (320, 240)


class DetectionService:
    """What the routes share. `admit_request` and `detect_objects` must run on the server's event loop.

    Attributes:
        prefetch_size: The most decoded images in memory: one batch in the detector, and the next one.
    """

    def __init__(self, detector: Detector, settings: ServerSettings, model_version: str) -> None:
        self.detector = detector
        self.settings = settings
        self.model_version = model_version
        self.prefetch_size = 2 * settings.batch_size
        self._request_count = 0
        self._decoded_images = asyncio.Semaphore(self.prefetch_size)
        self._decoding_executor = ThreadPoolExecutor(_DECODING_THREAD_COUNT, thread_name_prefix="Decoding")
        self._batcher = Batcher(detector, settings.batch_size)

    def warm_up_detector(self) -> None:
        """Run a blank image, so that lazily loaded weights fail at startup and delay no request."""
        image = self.detector.load_input(Image.new("RGB", _WARM_UP_IMAGE_SIZE))
        self._batcher.submit_image(image, self.settings.threshold).result()

    @contextmanager
    def admit_request(self) -> Iterator[None]:
        """Count a request against `queue_size`, or raise the status 503. Enter it before reading the body."""
        if self._request_count >= self.settings.queue_size:
            message = f"The queue is full, with {self.settings.queue_size} requests in progress. Retry later."
            raise HTTPException(503, message, {"Retry-After": "1"})
        self._request_count += 1
        try:
            yield
        finally:
            self._request_count -= 1

    async def detect_objects(self, content: bytes, threshold: float | None = None) -> Prediction:
        """Return the detections in an encoded image. An unreadable image raises before it joins a batch."""
        if threshold is None:
            threshold = self.settings.threshold
        loop = asyncio.get_running_loop()
        async with self._decoded_images:
            image = await loop.run_in_executor(self._decoding_executor, self._decode_image, content)
            return await asyncio.wrap_future(self._batcher.submit_image(image, threshold))

    def close(self) -> None:
        self._decoding_executor.shutdown(cancel_futures=True)
        self._batcher.close()

    def _decode_image(self, content: bytes) -> LoadedImage:
        width, height = read_image_size(content)
        limit = self.settings.max_megapixels
        if width * height > limit * 10**6:
            raise HTTPException(
                413, f"The image, {width} x {height}, is over the limit of {limit} megapixels."
            )
        return self.detector.load_input(content)
