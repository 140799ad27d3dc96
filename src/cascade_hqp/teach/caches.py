"""A bounded in-memory cache that the workers and the request handlers share."""

import threading

from cachetools import LRUCache

# More than twice the images that a `WorkQueue` can name, so that only images outside it are evicted.
MAX_CACHED_IMAGES = 1024


class ImageCache[Value]:
    """A thread-safe LRU cache with a value for each image id. A membership test counts as a use."""

    def __init__(self) -> None:
        self._values: LRUCache[str, Value] = LRUCache(MAX_CACHED_IMAGES)
        self._lock = threading.Lock()

    def __contains__(self, image_id: object) -> bool:
        return isinstance(image_id, str) and self.get(image_id) is not None

    def __setitem__(self, image_id: str, value: Value) -> None:
        with self._lock:
            self._values[image_id] = value

    def get(self, image_id: str) -> Value | None:
        with self._lock:
            return self._values.get(image_id)

    def list_ids(self) -> list[str]:
        with self._lock:
            return list(self._values)
