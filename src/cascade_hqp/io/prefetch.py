"""Prefetching of batches in threads, with bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

from cascade_hqp.core.batching import THREAD_COUNT


def read_in_batches[Source, Item](
    read: Callable[[Source], Item],
    sources: Iterable[Source],
    batch_size: int,
    get_size_limit: Callable[[Item], int] | None = None,
) -> Iterator[list[Item]]:
    """Yield `read` of each source in order, while threads read the next batch.

    Args:
        get_size_limit: Given the first item of a batch, returns an upper bound on `batch_size` for that batch.
    """
    sources = iter(sources)
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        pending: deque[Future[Item]] = deque()

        def fill_queue(length: int) -> None:
            free_slot_count = max(length - len(pending), 0)
            pending.extend(executor.submit(read, source) for source in islice(sources, free_slot_count))

        fill_queue(1)
        while pending:
            size = batch_size
            if get_size_limit is not None:
                size = min(size, get_size_limit(pending[0].result()))
            fill_queue(2 * size)
            yield [pending.popleft().result() for _ in range(min(size, len(pending)))]
