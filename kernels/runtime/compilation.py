"""The decorators that compile and cache kernels."""

import hashlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import numba
from numba.core import event

# Without Numba's runtime a kernel cannot allocate, so it passes arrays without reference counting.
# Fast-math is off: sums keep their source order, so a result does not depend on the index of its row.
_JIT_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

_SOURCE_HASH = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
).hexdigest()[:12]


def _call_off_main_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` on a thread that does not receive SIGINT.

    Python discards a `KeyboardInterrupt` that is raised inside one of the compiler's many callbacks.
    """
    if threading.current_thread() is not threading.main_thread():
        return function(*arguments)
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *arguments).result()


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on its first call from Python, and cache the machine code on disk."""
    # Numba invalidates the cache when the kernel's file changes, but not when a helper's file does. The
    # cache file is named after the function, so a name with the hash of all sources is never stale.
    function.__qualname__ += f"_{_SOURCE_HASH}"
    dispatcher = numba.njit(**_JIT_OPTIONS)(function)
    with suppress(RuntimeError):  # No cache directory is writable: run without a cache.
        dispatcher.enable_caching()
        # Numba would first register all its implementations, which takes 0.3 s. Only compiling needs them.
        dispatcher._cache.load_overload = dispatcher._cache._load_overload
    dispatcher.compile = partial(_call_off_main_thread, dispatcher.compile)
    return cast(Function, dispatcher)


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` into the kernels that call it. It is not callable from Python."""
    return cast(Function, numba.njit(forceinline=True, no_cpython_wrapper=True, **_JIT_OPTIONS)(function))


@contextmanager
def watch_compilation(callback: Callable[[], None]) -> Iterator[None]:
    """Within the block, call `callback` whenever Numba starts to compile a function after a cache miss."""

    class CompileListener(event.Listener):
        def on_start(self, _: event.Event) -> None:
            callback()

        def on_end(self, _: event.Event) -> None:
            pass

    with event.install_listener("numba:compile", CompileListener()):
        yield
