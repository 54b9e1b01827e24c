"""Lets a thread that a run has set to work know the run, and the step that it is within.

Python gives a new thread, and a pool's job, no context variables. A `@step` there would silently be
the plain function, and a `run.step` would not count as part of the step around it. So the first run
wraps `Thread.start` and `ThreadPoolExecutor.submit`. Outside runs they do as before.
"""

import contextlib
import threading
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from ..runtime.callers import running_run
from .turns import Try

current_try: ContextVar[Try | None] = ContextVar("graphfold_step", default=None)
# Apart from `running_run`, which also says that the thread has the rest of the run's context.
_inherited: ContextVar[object] = ContextVar("graphfold_inherited", default=None)


@contextlib.contextmanager
def inherited_run() -> Generator[None]:
    """Make the run current that this thread works for, if there is one."""
    token = running_run.set(running_run.get() or _inherited.get())
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):  # The collector closes a coroutine in any context.
            running_run.reset(token)


@cache
def let_threads_inherit() -> None:
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit

    @wraps(start)
    def start_thread(thread: Any) -> None:
        # A pool's thread goes on to work for others.
        module = getattr(getattr(thread, "_target", None), "__module__", None)
        is_shared = module == ThreadPoolExecutor.__module__ or thread.name.startswith("graphfold")
        if not is_shared and (job := _inheriting(thread.run)) != thread.run:
            thread.run = job
        start(thread)

    @wraps(submit)
    def submit_job(pool: ThreadPoolExecutor, job: Any, /, *args: Any, **kwargs: Any) -> Any:
        return submit(pool, _inheriting(job), *args, **kwargs)

    threading.Thread.start, ThreadPoolExecutor.submit = start_thread, submit_job  # pyright: ignore


def _inheriting(job: Callable[..., object]) -> Callable[..., object]:
    run, step = running_run.get() or _inherited.get(), current_try.get()

    def call(*args: object, **kwargs: object) -> object:
        run_token, try_token = _inherited.set(run), current_try.set(step)
        try:
            return job(*args, **kwargs)
        finally:
            _inherited.reset(run_token)
            current_try.reset(try_token)

    return job if run is None and step is None else call
