"""Run a function over blocks of an index range on a thread pool.

Kernels release the GIL, so no OpenMP runtime is needed, the load balances itself, and an interrupt waits for
at most one block. Where results are summed, the block boundaries never depend on the thread count.
"""

import operator
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, reduce
from typing import Self

import numpy as np
from threadpoolctl import ThreadpoolController

_VALUES_PER_BLOCK = 1 << 19
_MIN_ROWS_PER_BLOCK = 64
_SLOW_STEP_SECONDS = 1.0
# Only on a worker thread does this have a `cancel_event`: that of the block being run.
_worker_state = threading.local()


def get_available_thread_count() -> int:
    """Return the number of cores that this process may use. A job scheduler can restrict it."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@lru_cache(1)
def _get_executor(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Return a cached executor, because starting threads takes as long as a small kernel.

    `process_id` is part of the cache key, because a forked process does not inherit the threads.
    """
    return ThreadPoolExecutor(thread_count, "oracle-worker")


@cache
def _get_blas_controller() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


class _BlasLimit:
    """The process-wide limit, which the first of overlapping users sets and the last one lifts."""

    def __init__(self) -> None:
        self._lock, self._user_count, self._limiter = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                self._limiter.enter_context(_get_blas_controller().limit(limits=1))
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._limiter.close()


_BLAS_LIMIT = _BlasLimit()


def limit_blas_threads() -> AbstractContextManager[None]:
    """Return a context manager that limits BLAS to one thread.

    BLAS threads would compete with the workers, and their number would change the order of summation.
    """
    return _BLAS_LIMIT


def raise_if_cancelled() -> None:
    """Raise `CancelledError` if the result of the current block is no longer needed. For long blocks."""
    cancel_event = getattr(_worker_state, "cancel_event", None)
    if cancel_event and cancel_event.is_set():
        raise CancelledError


@dataclass(frozen=True)
class WorkerPool:
    """A thread count, and the callbacks that receive the completed fraction of a step.

    Args:
        thread_count: The number of worker threads.
        progress: Called after each block.
        slow_step_progress: Called after each block of a step without `progress`, after its first second.
    """

    thread_count: int = field(default_factory=get_available_thread_count)
    progress: Callable[[float], None] | None = None
    slow_step_progress: Callable[[float], None] | None = None

    def without_progress(self) -> Self:
        """Return this pool without its `progress` callback."""
        return replace(self, progress=None) if self.progress else self

    def with_progress_range(self, start: float, stop: float) -> Self:
        """Return this pool for a step that advances the progress from `start` to `stop`."""
        progress = self.progress
        if progress is None:
            return self
        return replace(self, progress=lambda fraction: progress(start + fraction * (stop - start)))

    def map_blocks[Result](
        self, function: Callable[[int, int], Result], item_count: int, block_size: int
    ) -> Iterator[Result]:
        """Yield the result of each block in order. Closing the iterator cancels the remaining blocks.

        Args:
            function: Called with the start and stop index of a block.
            item_count: The length of the index range.
            block_size: The number of items per block.
        """
        bounds = [(start, min(start + block_size, item_count)) for start in range(0, item_count, block_size)]
        cancel_event, start_time = threading.Event(), time.monotonic()

        def run_on_worker(start: int, stop: int) -> Result:
            _worker_state.cancel_event = cancel_event
            return function(start, stop)

        # A worker that waited for other workers could deadlock.
        is_nested = hasattr(_worker_state, "cancel_event")
        is_serial = self.thread_count == 1 or len(bounds) <= 1 or is_nested
        futures: deque[Future[Result]] = deque()
        try:
            if not is_serial:
                executor = _get_executor(self.thread_count, os.getpid())
                futures.extend(executor.submit(run_on_worker, start, stop) for start, stop in bounds)
            for start, stop in bounds:
                raise_if_cancelled()
                if is_serial:
                    yield function(start, stop)
                else:
                    yield futures[0].result()
                    futures.popleft()
                is_slow = not is_nested and time.monotonic() - start_time > _SLOW_STEP_SECONDS
                if self.progress:
                    self.progress(stop / item_count)
                elif self.slow_step_progress and is_slow:
                    self.slow_step_progress(stop / item_count)
        finally:
            cancel_event.set()
            if started_futures := [future for future in futures if not future.cancel()]:
                wait(started_futures)

    def run_blocks(self, function: Callable[[int, int], object], item_count: int, block_size: int) -> None:
        """Run `map_blocks` with the same arguments, and discard the results."""
        for _ in self.map_blocks(function, item_count, block_size):
            pass

    def iter_slices(self, item_count: int, block_size: int) -> Iterator[slice]:
        """Yield slices of `block_size` of `item_count` items, for a serial loop without `progress`."""
        return replace(self, thread_count=1, progress=None).map_blocks(slice, item_count, block_size)

    def sum_blocks(
        self, function: Callable[[int, int], np.ndarray], item_count: int, block_size: int
    ) -> np.ndarray:
        """Run `map_blocks` with the same arguments, and sum the results in block order."""
        if item_count <= block_size:
            return function(0, item_count)
        return reduce(operator.iadd, self.without_progress().map_blocks(function, item_count, block_size))

    def map_rows(
        self, function: Callable[..., np.ndarray], *arrays: np.ndarray, block_size: int | None = None
    ) -> np.ndarray:
        """Compute `function(*arrays)` in blocks of rows.

        Args:
            function: Returns one output row per input row.
            arrays: Arrays with the same number of rows.
            block_size: The number of rows per block. By default, rows are divided evenly among the threads.
        """
        row_count = len(arrays[0])
        width = arrays[0].size // row_count
        # Waking the threads takes longer than a pass over two blocks.
        if row_count <= (block_size or 2 * _VALUES_PER_BLOCK // width):
            return function(*arrays)
        block_size = block_size or self._choose_block_size(row_count, width)

        def map_block(start: int, stop: int) -> np.ndarray:
            return function(*(array[start:stop] for array in arrays))

        results = self.without_progress().map_blocks(map_block, row_count, block_size)
        for start, result in zip(range(0, row_count, block_size), results, strict=True):
            if start == 0:
                output = np.empty((row_count, *result.shape[1:]), result.dtype)
            output[start : start + block_size] = result
        return output

    def _choose_block_size(self, row_count: int, width: int) -> int:
        max_block_size = max(_MIN_ROWS_PER_BLOCK, _VALUES_PER_BLOCK // width)
        blocks_per_thread = divide_round_up(row_count, self.thread_count * max_block_size)
        return divide_round_up(row_count, self.thread_count * blocks_per_thread)


def divide_round_up(dividend: int, divisor: int) -> int:
    """Return `dividend / divisor`, rounded up."""
    return -(-dividend // divisor)
