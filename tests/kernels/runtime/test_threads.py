"""Nesting and cancellation in the worker pool."""

from contextlib import ExitStack

import numpy as np
import pytest
from kernel_inputs import WORKERS
from numpy.testing import assert_array_equal

from openset_oracle.kernels.runtime.threads import WorkerPool, _get_blas_controller, limit_blas_threads


def test_nested_calls_do_not_deadlock():
    def negate_rows(rows):
        return WORKERS.map_rows(np.negative, rows, block_size=2)

    assert_array_equal(WORKERS.map_rows(negate_rows, np.arange(40), block_size=8), -np.arange(40))


def test_exception_cancels_remaining_blocks():
    completed_blocks = []

    def run_slow_block(start, _):
        completed_blocks.append(np.sort(np.arange(10**6))[start])

    def raise_interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        WorkerPool(2, progress=raise_interrupt).run_blocks(run_slow_block, 1000, 1)
    assert len(completed_blocks) < 1000


def test_overlapping_blas_limits_restore_the_thread_count():
    def get_thread_counts():
        return {library["num_threads"] for library in _get_blas_controller().info()}

    with _get_blas_controller().limit(limits=2):
        first, second = ExitStack(), ExitStack()
        first.enter_context(limit_blas_threads())
        second.enter_context(limit_blas_threads())
        first.close()
        assert get_thread_counts() == {1}
        second.close()
        assert get_thread_counts() == {2}
