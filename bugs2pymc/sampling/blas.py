"""A limit on the BLAS thread count that concurrent sampling runs can share."""

import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import lru_cache

from threadpoolctl import ThreadpoolController


@lru_cache(maxsize=1)
def _find_blas_libraries(module_count: int) -> ThreadpoolController:
    """Search the process, which takes milliseconds. A library arrives with an import, so `module_count` is the key."""
    return ThreadpoolController().select(user_api="blas")


def _set_thread_limit() -> AbstractContextManager[object]:
    return _find_blas_libraries(len(sys.modules)).limit(limits=1)


class _SharedLimit:
    """A process-wide limit that the last holder restores.

    threadpoolctl lets only the thread that set a limit restore it, so a dedicated thread does both.
    """

    def __init__(self) -> None:
        self._lock, self._limits, self._holder_count = threading.Lock(), ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._holder_count:
                self._executor = ThreadPoolExecutor(1)
            # Each holder applies a limit, because a BLAS library may have been loaded since the first one.
            self._executor.submit(lambda: self._limits.enter_context(_set_thread_limit())).result()
            self._holder_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._holder_count -= 1
            if not self._holder_count:
                self._executor.submit(self._limits.close)
                self._executor.shutdown()


_SHARED_LIMIT = _SharedLimit()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, as the chains already use the cores. An OpenMP build has a limit for each thread."""
    with _SHARED_LIMIT, _set_thread_limit():
        yield
