"""Starting a thread, and what to do when the operating system has none to give."""

import contextlib
import itertools
import logging
import os
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Protocol

from ...eventlog.errors import GraphError

_RETRY_SECONDS = 0.05
TRIES_BEFORE_WARNING = 100
_REMEDY = "Lower max_concurrency, or raise the process's limit on threads or memory."


def spawn_thread(job: Callable[[], object], name: str = "job") -> threading.Thread:
    """Start a daemon thread, or raise `no_thread`."""
    thread = threading.Thread(target=job, name=f"graphfold-{name}", daemon=True)
    try:
        thread.start()
    except (RuntimeError, MemoryError) as error:
        raise no_thread(error) from error
    return thread


def no_thread(cause: BaseException) -> GraphError:
    return GraphError("no_thread", f"graphfold cannot start a thread ({cause!r}). {_REMEDY}")


class Pool(Protocol):
    def grow(self) -> bool:
        """Start threads for the jobs that wait. False if one was refused."""
        ...

    def shrink(self) -> None:
        """End the idle threads."""
        ...


_pools: set[weakref.ref[Pool]] = set()
_monitors: set["ShortageMonitor"] = set()
# A forked child has none of their threads.
os.register_at_fork(after_in_child=lambda: (_pools.clear(), _monitors.clear()))


def register(pool: Pool) -> None:
    _pools.add(weakref.ref(pool, _pools.discard))


def report_shortage() -> None:
    """A pool was refused a thread, and has jobs waiting for one."""
    for monitor in list(_monitors):
        monitor.alert()


class ShortageMonitor:
    """Gets threads for pools that were refused one, by trying again and by ending idle ones.

    A system starts one as it opens, since there may be no thread for it when it is needed.
    """

    def __init__(self) -> None:
        self._alerted = threading.Event()
        self._closed = threading.Event()
        spawn_thread(self._run, "monitor")
        _monitors.add(self)

    def alert(self) -> None:
        self._alerted.set()

    def close(self) -> None:
        _monitors.discard(self)
        self._closed.set()
        self._alerted.set()

    def _run(self) -> None:
        while not self._closed.is_set() and self._alerted.wait() and not self._closed.is_set():
            # Said directly, as the thread that passes on our log records may be the missing one.
            logging.getLogger("graphfold").warning(
                "a thread could not be started, so work waits for one. %s", _REMEDY
            )
            for tries in itertools.count(1):
                if not self._alerted.is_set() or self._closed.wait(_RETRY_SECONDS):
                    break
                self._alerted.clear()
                self._redistribute()
                if tries == TRIES_BEFORE_WARNING:
                    # A host that has no log handler would otherwise see only a hang.
                    with contextlib.suppress(RuntimeWarning):
                        warnings.warn(
                            f"graphfold is waiting for a thread. {_REMEDY}",
                            RuntimeWarning,
                            stacklevel=1,
                        )

    def _redistribute(self) -> None:
        known = [pool for reference in _pools.copy() if (pool := reference()) is not None]
        if [pool for pool in known if not pool.grow()]:
            for pool in known:
                pool.shrink()
