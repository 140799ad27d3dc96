"""Background threads that repeat a step while it finds work, and record its errors."""

import logging
import threading
import traceback
from collections.abc import Callable

from cascade_hqp.core.errors import InputError

_POLL_INTERVAL_SECONDS = 1.0
_RETRY_INTERVAL_SECONDS = 10.0

logger = logging.getLogger(__name__)


class Workers:
    """A set of threads.

    Attributes:
        errors: The message of each task whose last run failed.
    """

    def __init__(self) -> None:
        self.errors: dict[str, str] = {}
        self.stop_event = threading.Event()
        self._wake_events: dict[threading.Thread, threading.Event] = {}

    def run_repeatedly(self, task: str, step: Callable[[], bool]) -> None:
        """Call `step`, which returns whether it found work, until `stop_all`. A failed step is retried."""
        wake_event = threading.Event()

        def run_loop() -> None:
            while not self.stop_event.is_set():
                wake_event.clear()
                found_work = self.run_step(task, step)
                if task in self.errors:
                    self.stop_event.wait(_RETRY_INTERVAL_SECONDS)
                elif not found_work:
                    wake_event.wait(_POLL_INTERVAL_SECONDS)

        thread = threading.Thread(target=run_loop, name=task, daemon=True)
        thread.start()
        self._wake_events[thread] = wake_event

    def run_once(self, task: str, step: Callable[[], object]) -> None:
        """Start a step that may take minutes, such as a download. `stop_all` does not wait for it."""
        threading.Thread(target=self.run_step, args=(task, step), name=task, daemon=True).start()

    def run_step(self, task: str, step: Callable[[], object]) -> object:
        """Return the result of `step` on this thread, or record its error and return None."""
        try:
            result = step()
        except Exception as error:  # Manual labelling must survive any failure of a model.
            message = f"{task} failed. {error}"
            if self.errors.get(task) != message:
                is_expected = isinstance(error, InputError | OSError)
                logger.warning("%s", message if is_expected else f"{message}\n{traceback.format_exc()}")
            self.errors[task] = message
            return None
        self.errors.pop(task, None)
        return result

    def wake_all(self) -> None:
        for wake_event in list(self._wake_events.values()):
            wake_event.set()

    def stop_all(self) -> None:
        """Wait for each repeating thread to finish its step."""
        self.stop_event.set()
        self.wake_all()
        for thread in list(self._wake_events):
            thread.join()
