"""Lets a `@step` find its run from a thread that the run has set to work.

Python gives a new thread, and a pool's job, no context variables. Such a step would silently be the
plain function, and repeat its effect in each attempt. So the first `@step` wraps `Thread.start` and
`ThreadPoolExecutor.submit`. Outside runs they do as before, and nothing but a `@step` can tell.
"""

import contextlib
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from ..runtime.callers import running_run
from .steps import current_try
from .turns import Try

# The run, and the try within it.
_Place = tuple[object, Try | None]

_inherited: ContextVar[_Place | None] = ContextVar("graphfold_inherited", default=None)


@contextlib.contextmanager
def inherited_run() -> Generator[None]:
    """Make the run current that this thread works for, if there is one."""
    run, step = _place() or (None, None)
    run_token, try_token = running_run.set(run), current_try.set(step)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # The collector closes a coroutine in any context.
            running_run.reset(run_token)
            current_try.reset(try_token)


@cache
def let_threads_inherit() -> None:
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    @wraps(start)
    def start_thread(thread: Any) -> None:
        # A pool's thread goes on to work for others.
        module = getattr(getattr(thread, "_target", None), "__module__", None)
        is_shared = module == ThreadPoolExecutor.__module__ or thread.name.startswith("graphfold")
        if not is_shared and (place := _place()) is not None:
            thread.run = _inheriting(place, thread.run)
        start(thread)

    @wraps(submit)
    def submit_job(pool: ThreadPoolExecutor, job: Any, /, *args: Any, **kwargs: Any) -> Any:
        place = _place()
        return submit(pool, job if place is None else _inheriting(place, job), *args, **kwargs)

    threading.Thread.start, ThreadPoolExecutor.submit = start_thread, submit_job  # pyright: ignore


def _place() -> _Place | None:
    run = running_run.get()
    return _inherited.get() if run is None else (run, current_try.get())


def _inheriting(place: _Place, job: Callable[..., object]) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        token = _inherited.set(place)
        try:
            return job(*args, **kwargs)
        finally:
            _inherited.reset(token)

    return call
