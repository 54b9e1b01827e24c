"""Whether an agent's tasks and threads can still do something, as far as their frames show.

asyncio and threading have no call for this, so it reads a few of their private attributes. What it
does not recognise counts as working, which only makes an attempt wait longer.
"""

import asyncio
import contextlib
import gc
import itertools
import math
import os
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextvars import Context
from pathlib import Path
from queue import SimpleQueue
from types import FrameType, FunctionType, MethodType
from typing import Any, cast

from ..runtime.loop import is_on_a_loop
from .history import Lane, Task

# It waits for other tasks or threads; for a slot that only waiting turns hold; for a lock, a queue
# or a time limit; or for anything else. Or it is a thread that was woken, and is yet to get on.
JOINED, CROWDED, BLOCKED, WORKING, WAKING = range(5)

Loop = asyncio.AbstractEventLoop
Belongs = Callable[[Context], bool]

_JOINS = ("asyncio.tasks", "asyncio.taskgroups")
_LOCKS = ("asyncio.locks", "asyncio.queues", "anyio._backends._asyncio")
# What `async for` and `async with` await. Each refers first to its generator.
_GENERATOR_STEPS = ("async_generator_asend", "async_generator_athrow", "anext_awaitable")
_MACHINERY = ("threading", "concurrent", "asyncio", "selectors")
_POOL = "concurrent.futures.thread"
_RUNNERS = (
    "threading",
    _POOL,
    "multiprocessing.pool",
    "anyio._backends._asyncio",
    f"{__package__}.inheritance",
)


_collector_lock = threading.RLock()
os.register_at_fork(
    before=_collector_lock.acquire,
    after_in_parent=_collector_lock.release,
    after_in_child=_collector_lock.release,
)


def is_main_task(task: Task) -> bool:
    """Whether it is that of an `asyncio.run`, and so acts for the thread that called that."""
    callbacks: Any = getattr(task, "_callbacks", None) or ()
    return any(getattr(each, "__name__", "") == "_run_until_complete_cb" for each, _ in callbacks)


def current_lane() -> Lane:
    return (asyncio.current_task() if is_on_a_loop() else None) or threading.get_ident()


def outermost_lane() -> Lane:
    """The main task of an `asyncio.run` acts for the thread that called that."""
    lane = current_lane()
    return lane if isinstance(lane, int) or not is_main_task(lane) else threading.get_ident()


def current_job() -> FrameType | None:
    """The frame of the function that this thread, or its pool, was given to call."""
    job, frame = None, cast("FrameType | None", sys._getframe())  # pyright: ignore[reportPrivateUsage]
    while frame is not None:
        job, frame = job if _module_of(frame) in _RUNNERS else frame, frame.f_back
    return job


def has_left_its_job(error: BaseException) -> bool:
    """Whether nothing caught it before a thread pool did."""
    traceback = error.__traceback__
    while traceback is not None and _module_of(traceback.tb_frame) not in _RUNNERS:
        traceback = traceback.tb_next
    return traceback is not None


def cancel(tasks: Iterable[Task]) -> None:
    for task in tasks:
        with contextlib.suppress(RuntimeError):  # Its loop is closed.
            task.get_loop().call_soon_threadsafe(task.cancel, context=Context())


def forgive(task: Task) -> None:
    """Nobody may be left to await it, and its error is no fault to warn of."""
    task.add_done_callback(lambda done: done.cancelled() or done.exception())


def forgive_all(loop: Loop, belongs: Belongs) -> None:
    for task in tasks_of(loop, belongs):
        forgive(task)


def has_callbacks(loop: Loop, belongs: Belongs) -> bool | None:
    """Whether the loop is about to run some of the agent's code. None if it does not show that."""
    handles: Any = getattr(loop, "_ready", None)
    if getattr(loop, "_stopping", False):  # Its thread goes on from `asyncio.run`.
        return True
    if not handles:
        return None if handles is None else False
    return any(belongs(each._context) for each in handles.copy())


def has_timers(loop: Loop, belongs: Belongs) -> bool | None:
    """Whether the agent has set a timer that is still to fire. None if the loop does not show."""
    return any(_timers_of(loop, belongs)) if hasattr(loop, "_scheduled") else None


def next_timer(loop: Loop, belongs: Belongs) -> float:
    """When the first of the agent's timers is due, on the loop's clock."""
    return min((each.when() for each in _timers_of(loop, belongs)), default=math.inf)


def _timers_of(loop: Loop, belongs: Belongs) -> Iterator[asyncio.TimerHandle]:
    timers: Any = getattr(loop, "_scheduled", []).copy()
    return (each for each in timers if not each.cancelled() and belongs(each._context))


def time_left(task: Task, belongs: Belongs, ours: Container[object]) -> float | None:
    """The seconds until an `asyncio.timeout` or `wait_for` around the task cancels it."""
    loop, limits = task.get_loop(), list[tuple[float, Any]]()
    if not has_timers(loop, belongs):
        return None
    for timer in cast("Any", loop)._scheduled:
        limit = getattr(timer._callback, "__self__", None)
        if isinstance(limit, asyncio.Timeout) and limit not in ours:
            limits.append((timer.when(), vars(limit)["_task"]))
    for each in tasks_of(loop, belongs):  # In Python 3.11, `wait_for` has a timer of its own.
        found = _locals_in_asyncio(each)
        if "fut" in found and "timeout_handle" in found:
            limits.append((found["timeout_handle"].when(), found["fut"]))
    ends = [end for end, inner in limits if _leads_to(inner, task)]
    return min(ends) - loop.time() if ends else None


def _leads_to(future: Any, task: Task) -> bool:
    """Whether that task or `gather` is the task, or waits for it."""
    inner = [*getattr(future, "_children", ())]
    if isinstance(future, asyncio.Task) and future is not task:
        found = _locals_in_asyncio(cast("Task", future))
        inner += [
            getattr(cast("Task", future), "_fut_waiter", None),
            found.get("fut"),
            *found.get("fs", ()),
        ]
        inner += getattr(found.get("self"), "_tasks", ())
    return future is task or any(_leads_to(each, task) for each in inner)


def _locals_in_asyncio(task: Task) -> Mapping[str, Any]:
    """Those of the function in which it waits for other tasks."""
    frames = [frame for _, frame in _awaiting(task)][-1:]
    return frames[0].f_locals if frames and _module_of(frames[0]) in _JOINS else {}


def is_unretrieved(task: Task) -> bool:
    """Whether it has ended with an error that nobody has asked it for."""
    return getattr(task, "_log_traceback", False)


def tasks_of(loop: Loop, belongs: Belongs) -> list[Task]:
    return [task for task in asyncio.all_tasks(loop) if belongs(_context_of(task))]


def of_tasks(loop: Loop, belongs: Belongs, waiting: Container[Lane], on_threads: bool) -> int:
    """With `on_threads`, a task that awaits a thread is judged by that thread."""
    if has_callbacks(loop, belongs):
        return WORKING
    has_timer = has_timers(loop, belongs) is not False
    level, locks = JOINED, set[object]()
    for task in tasks_of(loop, belongs):
        if (
            task not in waiting
            and (level := max(level, _of_task(task, on_threads, locks))) == WORKING
        ):
            return level
    if locks:  # Other runs may share a lock, and then its turn will come.
        holders = [task for task in asyncio.all_tasks(loop) if _holds(task, locks)]
        is_shared = not all(belongs(_context_of(task)) for task in holders)
        level = max(level, WORKING if is_shared else CROWDED if holders else BLOCKED)
    return BLOCKED if has_timer and level == JOINED else level


def of_threads(threads: Iterable[object]) -> dict[object, int]:
    """Leaves out this thread, and whatever is not the id of a live one."""
    frames = _top_frames()
    del frames[threading.get_ident()]
    return {each: _of_thread(each, frames[each]) for each in threads if each in frames}


def of_pools(threads: Iterable[int], waiting: Container[Lane]) -> int:
    """Whether a job waits for one of those threads, which itself waits for the pacer."""
    pools = (_pool_of(thread) for thread in threads if thread in waiting)
    return CROWDED if any(pool is not None and not pool.empty() for pool in pools) else JOINED


def with_their_pools(threads: set[int]) -> set[int]:
    pools = {_pool_of(thread) for thread in threads} - {None}
    return threads.union(
        each for each in _all_threads().copy() if pools and _pool_of(each) in pools
    )


def are_in_this_pool(threads: Iterable[int]) -> bool:
    """Whether each is this thread, or another of its pool."""
    here = threading.get_ident()
    pool = _pool_of(here)
    return all(each == here or (pool is not None and _pool_of(each) is pool) for each in threads)


def possible_threads(earlier: Container[threading.Thread] | None) -> set[int]:
    """Threads that an agent may have set to work: those of pools, and those started since."""
    return {
        ident
        for ident, thread in _all_threads().copy().items()
        if not thread.name.startswith("graphfold")
        and (_pool_of(ident) is not None or (earlier is not None and thread not in earlier))
    }


def is_alive(thread: threading.Thread) -> bool:
    """`Thread.is_alive` takes a lock that a `join` waits for."""
    return _all_threads().get(thread.ident or 0) is thread


def is_delayed(ident: object) -> bool:
    """Whether another thread is still in our code or, as far as Linux says, could be running."""
    thread = _all_threads().get(cast("int", ident))
    if thread is not None and ident != threading.get_ident():
        if (top := _top_frames().get(ident)) and _module_of(top).startswith("graphfold."):
            return top.f_code.co_qualname != "ThreadGate.result"
        with contextlib.suppress(OSError):
            status = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
            return status.rpartition(b")")[2].startswith(b" R")
    return False


def _top_frames() -> dict[object, FrameType]:
    """A collection within that call deadlocks all of Python 3.11 (CPython's gh-106883)."""
    with _collector_lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return cast("Any", sys)._current_frames()
        finally:
            if was_enabled:
                gc.enable()


def _all_threads() -> dict[int, threading.Thread]:
    return cast("Any", threading)._active


def _pool_of(ident: object) -> "SimpleQueue[Any] | None":
    """The queue of the `ThreadPoolExecutor` that the thread works for."""
    thread = _all_threads().get(cast("int", ident))
    if getattr(getattr(thread, "_target", None), "__module__", None) != _POOL:
        return None
    arguments: tuple[Any, ...] = getattr(thread, "_args", ())
    return next((each for each in arguments if hasattr(each, "get_nowait")), None)


def _context_of(task: Task) -> Context:
    if sys.version_info >= (3, 12):
        return task.get_context()
    # Of the objects that a task refers to, its context comes first.
    found = (each for each in gc.get_referents(task) if isinstance(each, Context))
    return getattr(task, "_context", None) or next(found, Context())


def _of_task(task: Task, on_threads: bool, locks: set[object]) -> int:
    """Adds the lock or semaphore that it waits for to `locks`."""
    waiter: Any = getattr(task, "_fut_waiter", None)
    if waiter is None or waiter.done():
        return WORKING
    if isinstance(waiter, asyncio.Task) or hasattr(waiter, "_children"):  # That is a `gather`.
        return JOINED
    if any(isinstance(each, asyncio.Task) for each in _shielded_by(waiter)):
        return JOINED
    if "_call_check_cancel" in repr(waiter._callbacks):  # It wraps a thread's future.
        return JOINED if on_threads else WORKING
    frames = [frame for _, frame in _awaiting(task)]
    names = [(_module_of(frame), frame.f_code.co_name) for frame in frames]
    module, name = names[-1] if names else ("", "")
    if name == "shutdown_default_executor":
        return JOINED if on_threads else WORKING
    if module in _JOINS and name != "sleep":
        return JOINED
    if (module, name) == ("asyncio.locks", "acquire"):
        locks.add(frames[-1].f_locals["self"])
        return JOINED
    if module in _LOCKS and name in ("__aexit__", "wait", "acquire", "get", "put", "join"):
        # `as_completed` waits on a queue of its own.
        return JOINED if ("asyncio.tasks", "_wait_for_one") in names else BLOCKED
    return WORKING


def _holds(task: Task, locks: set[object]) -> bool:
    """Whether it is inside an `async with` of one, which keeps the method that will leave it."""
    rows = list(_awaiting(task))
    is_entering = any(frame.f_code.co_name == "__aenter__" for _, frame in rows[-2:])
    kept = gc.get_referents(*(coroutine for coroutine, _ in rows))
    # From Python 3.14 that is a function, with its `self` next to it.
    exits = [
        getattr(each, "__self__", following)
        for each, following in itertools.pairwise([*kept, None])
        if isinstance(each, MethodType | FunctionType) and each.__name__ == "__aexit__"
    ]
    return any(each is lock for each in exits[: -1 if is_entering else None] for lock in locks)


def _shielded_by(waiter: Any) -> Iterator[object]:
    """What the callback that `asyncio.shield` puts on its future refers to."""
    for callback, _ in waiter._callbacks or ():
        if getattr(callback, "__name__", "") == "_outer_done_callback":
            cells = dict(zip(callback.__code__.co_freevars, callback.__closure__, strict=True))
            yield from (cell.cell_contents for name, cell in cells.items() if name == "inner")


def _awaiting(task: Task) -> Iterator[tuple[object, FrameType]]:
    """Its coroutines and generators, outermost first."""
    each: Any = task.get_coro()
    while True:
        if type(each).__name__ in _GENERATOR_STEPS:
            each = gc.get_referents(each)[0]
        elif frame := getattr(each, "cr_frame", None) or getattr(each, "ag_frame", None):
            yield each, frame
            each = each.cr_await if hasattr(each, "cr_await") else each.ag_await
        else:
            return


def _of_thread(ident: object, top: FrameType) -> int:
    module, name = _module_of(top), top.f_code.co_name
    if module == _POOL and name == "_worker":
        return JOINED if (pool := _pool_of(ident)) is None or pool.empty() else WAKING
    if top.f_code.co_qualname == "ThreadGate.result":
        return WAKING if top.f_locals["self"].done() else JOINED
    if (module, name) == ("selectors", "select"):  # An event loop, which is judged by its tasks.
        return WAKING if top.f_locals.get("timeout") == 0 else JOINED
    if module != "threading" or name not in ("wait", "join", "_wait_for_tstate_lock"):
        return WAKING if module.partition(".")[0] in _MACHINERY and module != _POOL else WORKING
    found = top.f_locals
    if name == "wait" and found.get("waiter") not in getattr(found.get("self"), "_waiters", ()):
        return WAKING
    if name != "wait" and not is_alive(found["self"]):
        return WAKING
    caller: FrameType | None = top
    while caller is not None and _module_of(caller) == "threading":
        if caller.f_code.co_name == "start":
            return WAKING
        caller = caller.f_back
    is_join = name != "wait" or (
        caller is not None and _module_of(caller).startswith("concurrent.futures")
    )
    return JOINED if is_join and found.get("timeout") in (None, -1) else BLOCKED


def _module_of(frame: FrameType) -> str:
    return cast("str", frame.f_globals.get("__name__", ""))
