"""What a `FakeClock` needs of a system: to know when only time can move it on."""

import contextlib
import time
from collections.abc import Callable, Generator

from ...eventlog.errors import GraphError
from ..protocol import messages as m
from ..runtime.fake_clock import FakeClock
from ..store.client import StoreClient
from .durable import attempt_of
from .run import Run, RunWrapper


def follow(
    clock: FakeClock,
    store: StoreClient,
    tell: Callable[[m.Message], None],
    run_ticks: Callable[[], float | None],
    is_local: bool,
) -> RunWrapper:
    """Until the store ends. The wrapper lets it see into the runs of this process."""
    runs: dict[tuple[str, str], Run] = {}

    @contextlib.contextmanager
    def watch(run: Run, step: str | None) -> Generator[None]:
        runs[key := (run.graph_id, run.work_id)] = run
        try:
            yield
        finally:
            if step is None:
                runs.pop(key, None)

    def await_rest(timeout: float) -> float | None:
        deadline, earlier = time.monotonic() + timeout, None
        with contextlib.suppress(GraphError, TimeoutError):
            while time.monotonic() <= deadline:
                tick, reply = run_ticks(), store.replies.new()
                tell(m.AwaitRest(reply))
                rest: m.Rest = reply.result(max(deadline - time.monotonic(), 0.0))
                waiting = rest.waiting.items() if is_local else ()
                is_idle = all(key in runs and _is_idle(runs[key], asks) for key, asks in waiting)
                # A run may have gone on since the coordinator answered, so look twice.
                seen = (rest, store.log.position) if is_idle else None
                if not waiting or (seen and seen == earlier):
                    return min(filter(None, [tick, *rest.dues]), default=None)
                earlier = seen
                time.sleep(0.0 if is_idle else 0.001)
        if store.replies.ended_with is None:
            busy = ", ".join(sorted({repr(graph_id) for graph_id, _ in runs.copy()})) or "some work"
            raise TimeoutError(f"the clock cannot advance: {busy} still runs after {timeout:g} s")
        return None

    clock.systems.append(await_rest)
    store.replies.new().add_done_callback(lambda _: clock.systems.remove(await_rest))
    return watch


def _is_idle(run: Run, asks: list[str]) -> bool:
    """Whether it waits in place, for delays or for those steps' permits, and does nothing else."""
    pacer = attempt_of(run).steps.pacer
    with pacer.lock:
        turns = pacer.turns
        waits = [*turns.parked, *(turn for turn in turns.running if turn.name in asks)]
        names = {name for turn in waits for name in (turn.name, *turn.within)}
        return (
            bool(asks or None in turns.parked.values())
            and not turns.queued
            and all(turn.name in names for turn in turns.running)
            and (turns.last is None or any(turn.job == turns.last.job for turn in waits))
        )
