"""Whether an agent's tasks and threads can still do something, as far as their frames show.

asyncio and threading have no call for this, so it reads a few of their private attributes. What it
does not recognise counts as working, which only makes an attempt wait longer.
"""

import asyncio
import gc
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextvars import Context
from types import FrameType
from typing import Any, cast

# It waits for other tasks or threads; for a lock, a queue or a time limit; or for anything else.
JOINED, BLOCKED, WORKING = range(3)

Belongs = Callable[[Context], bool]

_JOINS = ("asyncio.tasks", "asyncio.taskgroups")
_LOCKS = ("asyncio.locks", "asyncio.queues", "anyio._backends._asyncio")
# What `async for` and `async with` await. Each refers first to its generator.
_GENERATOR_STEPS = ("async_generator_asend", "async_generator_athrow", "anext_awaitable")
_POOL = "concurrent.futures.thread"


def has_callbacks(loop: asyncio.AbstractEventLoop, belongs: Belongs) -> bool | None:
    """Whether the loop is about to run some of the agent's code. None if it does not show that."""
    handles: Any = getattr(loop, "_ready", None)
    return None if handles is None else any(belongs(each._context) for each in handles.copy())


def of_tasks(
    loop: asyncio.AbstractEventLoop, belongs: Belongs, skipped: Container[object], on_threads: int
) -> int:
    """A task that awaits a thread counts as `on_threads`."""
    if has_callbacks(loop, belongs):
        return WORKING
    timers: Any = getattr(loop, "_scheduled", None)
    has_timer = timers is None or any(
        not each.cancelled() and belongs(each._context) for each in timers.copy()
    )
    tasks = [task for task in tasks_of(loop, belongs) if task not in skipped]
    return max([BLOCKED if has_timer else JOINED, *(_of_task(t, on_threads) for t in tasks)])


def tasks_of(loop: asyncio.AbstractEventLoop, belongs: Belongs) -> "list[asyncio.Task[Any]]":
    return [task for task in asyncio.all_tasks(loop) if belongs(_context_of(task))]


def of_threads(threads: Iterable[int]) -> int:
    frames = sys._current_frames()  # pyright: ignore[reportPrivateUsage]
    return max((_of_thread(frames[each]) for each in threads if each in frames), default=JOINED)


def possible_threads(earlier: Container[threading.Thread] | None) -> set[int]:
    """Threads that an agent may have set to work: those of pools, and those started since."""
    return {
        thread.ident
        for thread in threading.enumerate()
        if thread.ident is not None
        and not thread.name.startswith("graphfold")
        and (
            getattr(getattr(thread, "_target", None), "__module__", None) == _POOL
            or (earlier is not None and thread not in earlier)
        )
    }


def has_left_its_job(error: BaseException) -> bool:
    """Whether nothing caught it before a thread pool did."""
    traceback = error.__traceback__
    while traceback is not None and _module_of(traceback.tb_frame) != _POOL:
        traceback = traceback.tb_next
    return traceback is not None


def _context_of(task: "asyncio.Task[Any]") -> Context:
    if sys.version_info >= (3, 12):
        return task.get_context()
    # Of the objects that a task refers to, its context comes first.
    found = (each for each in gc.get_referents(task) if isinstance(each, Context))
    return getattr(task, "_context", None) or next(found, Context())


def _of_task(task: "asyncio.Task[Any]", on_threads: int) -> int:
    waiter: Any = getattr(task, "_fut_waiter", None)
    if waiter is None or waiter.done():
        return WORKING
    if isinstance(waiter, asyncio.Task) or hasattr(waiter, "_children"):  # That is a `gather`.
        return JOINED
    if "_call_check_cancel" in repr(waiter._callbacks):  # It wraps a thread's future.
        return on_threads
    frames = [(_module_of(frame), frame.f_code.co_name) for frame in _awaiting(task.get_coro())]
    module, name = frames[-1] if frames else ("", "")
    if module in _JOINS and name != "sleep":
        return JOINED
    if module in _LOCKS and name in ("__aexit__", "wait", "acquire", "get", "put", "join"):
        # `as_completed` waits on a queue of its own.
        return JOINED if ("asyncio.tasks", "_wait_for_one") in frames else BLOCKED
    return WORKING


def _awaiting(coroutine: Any) -> Iterator[FrameType]:
    while True:
        if type(coroutine).__name__ in _GENERATOR_STEPS:
            coroutine = gc.get_referents(coroutine)[0]
        elif (frame := getattr(coroutine, "cr_frame", None)) is not None:
            yield frame
            coroutine = coroutine.cr_await
        elif (frame := getattr(coroutine, "ag_frame", None)) is not None:
            yield frame
            coroutine = coroutine.ag_await
        else:
            return


def _of_thread(top: FrameType) -> int:
    module, name = _module_of(top), top.f_code.co_name
    if module == _POOL and name == "_worker":
        return JOINED if top.f_locals["work_queue"].empty() else WORKING
    if module == "selectors":  # An event loop, which is judged by its tasks.
        return JOINED
    if module != "threading" or name not in ("wait", "join", "_wait_for_tstate_lock"):
        return WORKING
    found = top.f_locals
    if name == "wait" and found.get("waiter") not in getattr(found["self"], "_waiters", ()):
        return WORKING  # It was notified, and has yet to run.
    caller: FrameType | None = top
    while caller is not None and _module_of(caller) == "threading":
        caller = caller.f_back
    is_join = name != "wait" or (
        caller is not None and _module_of(caller).startswith("concurrent.futures")
    )
    return JOINED if is_join and found.get("timeout") in (None, -1) else BLOCKED


def _module_of(frame: FrameType) -> str:
    return cast("str", frame.f_globals.get("__name__", ""))
