"""What graphfold does to the process around it: Ctrl-C, exit and logging."""

import logging
import signal

import pytest
from support.hosting import drive

from graphfold.actors import Work

AGENTS = """
    def stubborn(run):
        print("running")
        time.sleep(600)

    async def sleepy(run):
        print("running")
        await asyncio.sleep(600)

    agents = {"quick": lambda run: "kept", "slow": globals()[sys.argv[2]]}
    plan = [Work("a", "quick"), Work("b", "slow", after=["a"])]
"""
SYNC_HOST = """
    with System(LOG, agents) as system:
        system.graph("g").schedule_update(add_work=plan)
        system.graph("g").reconcile_and_wait()
"""
SUBSCRIBING_HOST = """
    graph = System(LOG, agents).graph("g")
    graph.schedule_update(add_work=plan)
    for event in graph.subscribe():
        pass
"""
ASYNC_HOST = """
    async def main():
        async with AsyncSystem(LOG, agents) as system:
            await system.graph("g").schedule_update(add_work=plan)
            await system.graph("g").reconcile_and_wait()

    asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("source", "agent"),
    [
        pytest.param(SYNC_HOST, "stubborn", id="sync host, thread"),
        pytest.param(SYNC_HOST, "sleepy", id="sync host, task"),
        pytest.param(SUBSCRIBING_HOST, "stubborn", id="no close"),
        pytest.param(ASYNC_HOST, "stubborn", id="async host, thread"),
        pytest.param(ASYNC_HOST, "sleepy", id="async host, task"),
    ],
)
def test_ctrl_c_does_not_wait_for_agents_and_the_log_resumes(
    start_host, open_system, source, agent
):
    host = start_host(AGENTS + source, agent)
    assert host.line() == "running"
    assert host.interrupt() == -signal.SIGINT
    assert host.stderr.endswith("KeyboardInterrupt\n")

    graph = open_system({"quick": lambda run: "again", "slow": lambda run: run.attempt}).graph("g")
    assert drive(graph).status == "reconciled"
    assert (graph.output("a"), graph.output("b")) == ("kept", 2)


def test_nothing_is_printed_unless_the_host_asks(start_host):
    source = """
        async def fail(run):
            raise ValueError("bad")

        def supervisor(turn):
            if turn.reason == "failed" and not failed_once:
                failed_once.append(True)
                raise ValueError("worse")

        failed_once = []
        agents = {"fail": fail, "stuck": lambda run: time.sleep(600)}
        with System(LOG, agents, supervisor=supervisor, stop_grace=0.01) as system:
            graph = system.graph("g")
            graph.schedule_update(add_work=[
                Work("f", "fail", retry=Retry(2, delay=0)),
                Work("s", "stuck", timeout=0.2),
            ])
            print(*sorted(graph.reconcile_and_wait().failures))
    """
    for _ in range(2):
        host = start_host(source)
        assert (host.output(), host.stderr) == ("f s\n", "")


def test_a_host_that_asks_hears_of_failures_and_timeouts_but_not_of_content(open_system, caplog):
    caplog.set_level(logging.DEBUG, logger="graphfold")
    agents = {
        "echo": lambda run: run.instruction,
        "fail": lambda run: 1 / 0,
        "wait": lambda run: run.cancelled.wait(),
    }
    system = open_system(agents)
    graph = system.graph("g")
    drive(graph, Work("a", "echo", "private"), Work("b", "fail"), Work("c", "wait", timeout=0.05))
    system.close()
    warnings = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert any("'b'" in text and "ZeroDivisionError" in text for text in warnings)
    assert any("'c'" in text and "TimeoutError" in text for text in warnings)
    assert "private" not in caplog.text
