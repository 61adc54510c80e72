"""Defer SIGINT and SIGTERM during steps that must not be interrupted."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def defer_signals() -> Iterator[None]:
    """Record SIGINT and SIGTERM during the block, and raise the first of them when it ends."""
    received: list[int] = []
    try:
        with ExitStack() as stack:
            # Python runs signal handlers on the main thread only.
            is_main_thread = threading.current_thread() is threading.main_thread()
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                if is_main_thread and callable(signal.getsignal(signal_number)):
                    previous_handler = signal.signal(signal_number, lambda number, _: received.append(number))
                    stack.callback(signal.signal, signal_number, previous_handler)
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
