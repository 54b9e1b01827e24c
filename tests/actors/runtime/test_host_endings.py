"""A host that ends in its own way: by SIGTERM, or by a loop that stops without a close."""

import pytest
from support.hosting import drive, events_of

from graphfold.actors import Work

PAYING = """
    def leave(*_):
        threading.Timer(0.1, told.set).start()
        sys.exit(143)

    def pay(run):
        print("started")
        told.wait()
        return "paid"

    told = threading.Event()
    signal.signal(signal.SIGTERM, leave)
    plan = [Work("w", "pay", replay="confirm")]
"""
SYNC_HOST = """
    with System(LOG, {"pay": pay}) as system:
        system.graph("g").schedule_update(plan)
        system.graph("g").reconcile_and_wait()
"""
ASYNC_HOST = """
    async def main():
        async with AsyncSystem(LOG, {"pay": pay}) as system:
            await system.graph("g").schedule_update(plan)
            await asyncio.sleep(0.05)
            print("idle")
            await asyncio.Event().wait()

    asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("source", "lines"), [(SYNC_HOST, 1), (ASYNC_HOST, 2)], ids=["sync", "async"]
)
def test_an_exit_on_sigterm_gives_runs_their_grace(start_host, open_system, source, lines):
    host = start_host(PAYING + source)
    for _ in range(lines):
        host.line()
    host.process.terminate()
    assert host.wait() == 143
    graph = open_system({"pay": lambda run: "paid twice"}).graph("g")
    assert (drive(graph).status, graph.output("w")) == ("reconciled", "paid")


UNCLOSED = """
    async def slow(run):
        started.set()
        if sys.argv[2] == "exit in the task":
            signal.raise_signal(signal.SIGTERM)
        await asyncio.sleep(600)

    async def main():
        global system
        agents = {"slow": slow, "first": lambda run: started_first.set() or ended.wait()}
        system = await AsyncSystem(LOG, agents).open()
        if sys.argv[2] == "not begun":
            plan = [Work("first", "first"), Work("w", "slow", after=["first"])]
            await system.graph("g").schedule_update(plan)
            await asyncio.to_thread(started_first.wait)
        else:
            await system.graph("g").schedule_update([Work("w", "slow")])
            await started.wait()
            await asyncio.sleep(600 * (sys.argv[2] == "exit in the task"))

    started, started_first, ended = asyncio.Event(), threading.Event(), threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        asyncio.run(main())
    except SystemExit:
        pass
    ended.set()
    while True:  # The system closes by itself, and so lets go of the log.
        try:
            ControlStore.open(LOG).close()
            break
        except Exception:
            time.sleep(0.01)
"""


@pytest.mark.parametrize("moment", ["running", "not begun", "exit in the task"])
def test_a_loop_that_ends_unclosed_only_interrupts(start_host, open_system, moment):
    start_host(UNCLOSED, moment).output()
    graph = open_system({"slow": lambda run: run.attempt}).graph("g")
    assert (drive(graph).status, graph.output("w")) == ("reconciled", 2)
    assert events_of(graph, "failed") == []


def test_a_supervisor_whose_loop_ends_is_called_again_by_the_next_system(start_host, open_system):
    source = """
        async def supervisor(turn):
            called.set()
            await asyncio.sleep(600)

        async def main():
            system = await AsyncSystem(LOG, {"a": str}, supervisor=supervisor).open()
            await system.graph("g").schedule_update([Work("w", "a")])
            await called.wait()

        called = asyncio.Event()
        asyncio.run(main())
        time.sleep(0.2)
    """
    start_host(source).output()
    turns = []
    result = drive(open_system({"a": str}, supervisor=turns.append).graph("g"), Work("w", "a"))
    assert (result.supervisor_error, len(turns)) == (None, 1)
